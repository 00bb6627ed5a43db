"""The framework's side of lab.py: do each queued piece of work as `crosstrain worker` would."""

import importlib
import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import lab_patches

from crosstrain.backends import load_backend
from crosstrain.errors import CrosstrainError
from crosstrain.training.work import Assignment

sessions = []
for item in json.loads(Path(sys.argv[1]).read_text()):
    assignment = Assignment.model_validate(item["assignment"] | {"started_at": time.time()})
    work = assignment.work
    backend = load_backend(work.framework.backend)

    def start_once(*arguments, start=backend.start):
        sessions[:] = sessions or [start(*arguments)]
        return sessions[0]

    module, function = work.entry.split(":")
    perform = getattr(importlib.import_module(f"crosstrain.training.{module}"), function)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(backend, "start", start_once))
        if item["patch"]:
            name, *arguments = item["patch"]
            stack.enter_context(getattr(lab_patches, name)(backend, *arguments))
        try:
            perform(work, assignment, 0)
        except CrosstrainError as error:
            print(f"error: {error}")
