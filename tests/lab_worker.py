"""The framework's side of lab.py: do each queued piece of work as `crosstrain worker` would."""

import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import lab_patches

from crosstrain.backends import load_part
from crosstrain.errors import CrosstrainError
from crosstrain.stages.job import WorkerSpec, load_stage

for item in json.loads(Path(sys.argv[1]).read_text()):
    worker_spec = WorkerSpec.model_validate(item["worker_spec"] | {"started_at": time.time()})
    job = worker_spec.job
    backend = load_part(job.framework.backend, "backend")

    perform = load_stage(job.stage).run
    with ExitStack() as stack:
        if item["patch"]:
            name, *arguments = item["patch"]
            stack.enter_context(getattr(lab_patches, name)(backend, *arguments))
        try:
            perform(job, worker_spec, 0)
        except CrosstrainError as error:
            print(f"error: {error}")
