"""The backends and devices that a test runs on. A backend joins them by having a folder."""

import os
import sys
from importlib.util import find_spec
from typing import NamedTuple

import pytest

from crosstrain.backends.info import KernelOptions
from crosstrain.bundle import BACKENDS
from crosstrain.environments.interpreter import environment_of
from crosstrain.launch.specs import kernel_settings
from crosstrain.study.document import read_document
from crosstrain.study.schema import Framework
from harness.support import IMPORT_PATH, REPOSITORY, run

# `make test` installs only the frameworks of the default study.
QUICK = read_document(REPOSITORY / "config/config.yaml")["frameworks"]
# tests/gpu/run sets these two: for a machine's own frameworks, and for a rehearsal.
OWN_PYTHON = sys.executable if os.getenv("CROSSTRAIN_TEST_OWN_PYTHON") else None
GPU = os.getenv("CROSSTRAIN_TEST_DEVICE", "gpu")
PRESENT = [backend for backend in BACKENDS if not OWN_PYTHON or find_spec(backend)]


class Target(NamedTuple):
    backend: str
    device: str = "cpu"


def framework_of(backend):
    return Framework(name=backend, backend=backend, python=OWN_PYTHON)


def targets(group, *, devices=("cpu", "gpu"), quick=QUICK):
    """List them as parameters. The tests of one `group` and target share a process."""
    found = []
    for backend in PRESENT:
        for device in devices:
            marks = [pytest.mark.xdist_group(f"{group}-{backend}-{device}")]
            marks += [pytest.mark.gpu] if device == "gpu" else []
            marks += [] if backend in quick else [pytest.mark.slow]
            target = Target(backend, GPU if device == "gpu" else device)
            found.append(pytest.param(target, marks=marks, id=f"{backend}-{device}"))
    return found


def run_script(target, script, *arguments, cwd, threads=2, settings=None, lock=None):
    """Run it in the target's environment, with the variables that a worker gets."""
    environment = environment_of(
        framework_of(target.backend).model_copy(update={"lock": lock}), target.device
    )
    environment.build()
    if settings is None:
        settings = kernel_settings(target.backend, KernelOptions(target.device, threads))
    variables = os.environ | settings | environment.cuda_variables() | {"PYTHONPATH": IMPORT_PATH}
    return run([environment.python, script, *arguments], cwd=cwd, env=variables).stdout
