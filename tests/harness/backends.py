"""The backends and devices that a test runs on. A backend joins them by having a folder."""

import os
from typing import NamedTuple

import pytest

from crosstrain.backends import BACKENDS, load_info
from crosstrain.environments.virtual import Environment
from crosstrain.machine.description import processor
from crosstrain.study.document import read_document
from crosstrain.study.schema import Framework
from harness.support import IMPORT_PATH, REPOSITORY, run

# `make test` installs only the frameworks of the default study.
QUICK = read_document(REPOSITORY / "config/config.yaml")["frameworks"]


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def framework(self):
        return Framework(name=self.backend, backend=self.backend)


def targets():
    """As parameters, each with its marks."""
    found = []
    for backend in BACKENDS:
        for device in ("cpu", "gpu"):
            marks = [pytest.mark.xdist_group(f"{backend}-{device}")]
            marks += [pytest.mark.gpu] if device == "gpu" else []
            marks += [] if backend in QUICK else [pytest.mark.slow]
            found.append(
                pytest.param(Target(backend, device), marks=marks, id=f"{backend}-{device}")
            )
    return found


def run_script(target, script, *arguments, cwd, preset="tuned", threads=2):
    """Run it in the target's environment, with the variables that a worker gets."""
    environment = Environment.of(target.framework, target.device)
    environment.build()
    settings = load_info(target.backend).variables(preset, target.device, threads, processor())
    variables = os.environ | settings | {"PYTHONPATH": IMPORT_PATH}
    return run([environment.python, script, *arguments], cwd=cwd, env=variables).stdout
