"""Every operation, in every backend and on every device, against NumPy: values and gradients."""

from pathlib import Path

import numpy as np
import pytest
from backends.conformance_cases import CASES, differentiable, weighting
from harness.backends import run_script, targets

from crosstrain.graph.operations import RESULTS

# `default` is each composite's default form, in the backend's primitives. Differences give a
# gradient to about 1e-8, so parity's own 1e-9 is asked of the values alone.
WAYS = {
    "stock-float64": (1e-9, 1e-7),
    "default-float64": (1e-9, 1e-7),
    "tuned-float32": (2e-5, 2e-5),
}


@pytest.fixture(scope="module", params=targets("conformance"))
def folder(request, tmp_path_factory):
    target, folder = request.param, tmp_path_factory.mktemp("conformance")
    script = Path(__file__).with_name("conformance_worker.py")
    run_script(target, script, target.backend, target.device, folder, *WAYS, cwd=folder)
    return folder


def results_of(case, inputs):
    results = case.expected(*inputs)
    return list(results) if isinstance(results, list | tuple) else [results]


def gradient_of(case, place):
    """Take central differences of the NumPy form."""
    if case.gradient is not None:
        return case.gradient
    weights = weighting(case, np.shape(results_of(case, case.inputs)[0]))
    x, gradient = case.inputs[place], np.zeros_like(case.inputs[place])
    for index in np.ndindex(x.shape):
        for sign in (1, -1):
            moved = x.copy()
            moved[index] += sign * 1e-5
            inputs = [*case.inputs[:place], moved, *case.inputs[place + 1 :]]
            gradient[index] += sign * (results_of(case, inputs)[0] * weights).sum() / 2e-5
    return gradient


def test_every_operation_has_a_case():
    # No backend is given the first, test_kernels.py has the second, and test_tuned.py the others.
    elsewhere = {"by_mode", "scan", "kernel_planes", "convolve_planes", "max_of_runs"}
    assert {case.op for case in CASES} == set(RESULTS) - elsewhere


@pytest.mark.parametrize("number", range(len(CASES)), ids=[case.op for case in CASES])
def test_an_operation_and_its_gradient_are_right(folder, number):
    case = CASES[number]
    expected = {f"result{n}": x for n, x in enumerate(results_of(case, case.inputs))}
    expected |= {f"gradient{n}": gradient_of(case, n) for n in differentiable(case)}
    for way, (of_values, of_gradients) in WAYS.items():
        failure = folder / f"{way}-{number}.txt"
        assert not failure.exists(), failure.read_text()
        with np.load(folder / f"{way}-{number}.npz") as found:
            for name, value in expected.items():
                is_result = name.startswith("result")
                room = (of_values if is_result else of_gradients) * max(1, np.abs(value).max())
                assert found[name].shape == np.shape(value)
                assert not is_result or tuple(found[f"shape-{name}"]) == np.shape(value)
                np.testing.assert_allclose(
                    found[name], value * 1.0, 0, room, err_msg=f"{way} {name}"
                )
