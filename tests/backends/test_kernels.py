"""Each backend's kernels, the default forms and the exports, against PyTorch's own functions."""

import os
from pathlib import Path

import numpy as np
import pytest
from backends.kernel_cases import CASES
from harness.backends import Target, run_script, targets
from harness.support import IMPORT_PATH, run
from harness.trained_run import python_of

from crosstrain.bundle import BACKENDS

pytestmark = pytest.mark.slow
WORKER = Path(__file__).with_name("kernel_worker.py")
WAYS = dict.fromkeys(("stock-float64", "default-float64", "tuned-float64"), 1e-9)
WAYS["stock-float32"] = 2e-5


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pytorch")
    run_script(Target("torch"), WORKER, "torch", "cpu", folder, "pytorch", cwd=folder)
    return {label: read(folder, "pytorch", label) for label in CASES}


@pytest.fixture(scope="module", params=targets("kernels"))
def computed(request, tmp_path_factory):
    target, folder = request.param, tmp_path_factory.mktemp("kernels")
    run_script(target, WORKER, target.backend, target.device, folder, *WAYS, cwd=folder)
    return target, folder


def read(folder, way, label):
    failure = folder / f"{way}-{label}.txt"
    assert not failure.exists(), failure.read_text()
    return dict(np.load(folder / f"{way}-{label}.npz"))


def assert_close(found, wanted, tolerance, what):
    assert found.shape == wanted.shape, what
    room = tolerance * max(1, np.abs(wanted).max())
    np.testing.assert_allclose(found, wanted, 0, room, equal_nan=False, err_msg=what)


@pytest.mark.parametrize("label", CASES)
def test_an_operation_and_its_gradients_are_pytorchs(expected, computed, label):
    target, folder = computed
    for way, tolerance in WAYS.items():
        found = read(folder, way, label)
        for name, value in expected[label].items():
            assert_close(found.get(name, value * 0), value, tolerance, f"{way} {name}")
    if target.device == "cpu":
        assert found["has_kernel"] == (target.backend in CASES[label].kernels.split())


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_exports_in_each_frameworks_format(expected, backend, tmp_path):
    run_script(Target(backend), WORKER, backend, "cpu", tmp_path, "export-float32", cwd=tmp_path)
    for label in CASES:
        for name, value in read(tmp_path, "export-float32", label).items():
            assert_close(value, expected[label][name], 2e-5, f"{label} {name}")


def test_each_exports_to_onnx(expected, tmp_path):
    command = [python_of("onnx"), WORKER, "onnx", "cpu", tmp_path, "onnx"]
    run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": IMPORT_PATH})
    for label in CASES:
        for name, value in read(tmp_path, "onnx", label).items():
            assert_close(value, expected[label][name], 2e-5, f"{label} {name}")
