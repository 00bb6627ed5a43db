"""`tuned` against Paddle's own layers, on shapes large enough to bring in each rewrite."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness.backends import Target, run_script
from harness.lab import FRAMEWORKS, Lab
from harness.support import tiny_study

pytestmark = pytest.mark.xdist_group("tuned")


def conv(filters, kernel, padding="same", **options):
    return {"conv": {"filters": filters, "kernel": kernel, "padding": padding, **options}}


def pool(size, stride, padding="valid"):
    return {"max_pool": {"size": size, "stride": stride, "padding": padding}}


HEAD = ["flatten", {"dense": {"units": "classes"}}]
BLOCK = {"residual": {"layers": [conv(96, 3, bias=False), "batch_norm"]}}
CASES = {
    "zeros": {
        "shape": (14, 11, 1),
        "layers": [conv(24, 2), "relu", conv(32, 5, l2=0.01), "relu", pool(3, 2, "same"), *HEAD],
        "uses": "Fourier",
        "float32": True,
    },
    "tiny_maps": {
        "shape": (5, 7, 3),
        "layers": [
            conv(96, 3),
            pool(2, 2),
            "batch_norm",
            "relu",
            BLOCK,
            conv(8, 4, stride=2),
            *HEAD,
        ],
        "uses": "taps on padding",
    },
    "frozen_middle": {
        "shape": (13, 12, 2),
        "layers": [conv(32, 3), pool(2, 1), conv(32, 6, 1), "batch_norm", "relu", *HEAD],
        "freeze": ["conv2", "batch_norm1"],
        "uses": "Fourier",
    },
    "windows_wider_than_the_map": {
        "shape": (2, 3, 40),
        "layers": [conv(96, 3, 1), conv(96, 5, 3), conv(8, 7, 2), pool(3, 1, 1), *HEAD],
        "uses": "taps on padding",
        "both_stock": True,
    },
    "bands": {
        "shape": (40, 37, 8),
        "layers": [conv(9, 1), conv(4, 5, 2, stride=2), "relu", pool(2, 3), *HEAD],
        "uses": "batch split",
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("tuned"), {}
    for name, case in CASES.items():
        optimizer = {"name": "adamw", "lr": 0.01, "epsilon": 1e-3, "weight_decay": 0.1}
        study = tiny_study(
            layers=case["layers"], optimizer=optimizer, freeze=case.get("freeze", [])
        )
        setup = Lab(folder).setup(study).model_dump(mode="json", exclude_none=True)
        cases[name] = {"setup": setup, "shape": case["shape"]}
        cases[name] |= {extra: extra in case for extra in ("float32", "both_stock")}
    (folder / "cases.json").write_text(json.dumps(cases))
    for backend in FRAMEWORKS:
        script = Path(__file__).with_name("tuned_worker.py")
        run_script(Target(backend), script, backend, folder, cwd=folder, threads=3)
    return folder


def assert_close(folder, found, expected, tolerance):
    with np.load(folder / f"{found}.npz") as ours, np.load(folder / f"{expected}.npz") as theirs:
        assert sorted(ours) == sorted(theirs)
        for name, value in theirs.items():
            scale = max(np.abs(value).max(), 1e-3)
            np.testing.assert_allclose(ours[name], value, 0, tolerance * scale, err_msg=name)


@pytest.mark.parametrize("backend", FRAMEWORKS)
@pytest.mark.parametrize("case", CASES)
def test_tuned_trains_and_predicts_as_the_stock_layers_do(folder, case, backend):
    uses = CASES[case]["uses"]
    assert uses in (folder / f"{backend}-{case}-tuned.txt").read_text()
    assert_close(folder, f"{backend}-{case}-tuned", f"paddle-{case}-stock", 1e-9)


def test_keras_takes_a_window_that_fits_only_with_its_padding(folder):
    case = "windows_wider_than_the_map"
    assert_close(folder, f"tensorflow-{case}-stock", f"paddle-{case}-stock", 1e-9)


@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_the_fourier_domain_keeps_the_accuracy_of_the_reference_traces(folder, backend):
    assert_close(folder, f"{backend}-zeros-float32", "paddle-zeros-stock", 5e-5)


@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_threads_give_the_same_bits_again(folder, backend):
    assert_close(folder, f"{backend}-zeros-rerun", f"{backend}-zeros-float32", 0)
