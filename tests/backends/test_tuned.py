"""`tuned` against Paddle's own layers, on shapes large enough to bring in each rewrite."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness.backends import Target, run_script, targets
from harness.lab import Lab
from harness.support import tiny_study

WORKER = Path(__file__).with_name("tuned_worker.py")
TARGETS = targets("tuned", devices=("cpu",))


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
        "uses": ["Fourier"],
        "float32": True,
        "bfloat16": True,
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
        "uses": ["taps on padding"],
    },
    "frozen_middle": {
        "shape": (13, 12, 2),
        "layers": [conv(32, 3), pool(2, 1), conv(32, 6, 1), "batch_norm", "relu", *HEAD],
        "freeze": ["conv2", "batch_norm1"],
        "uses": ["Fourier"],
    },
    "windows_wider_than_the_map": {
        "shape": (2, 3, 40),
        "layers": [conv(96, 3, 1), conv(96, 5, 3), conv(8, 7, 2), pool(3, 1, 1), *HEAD],
        "uses": ["taps on padding"],
        "both_stock": True,
    },
    "bands": {
        "shape": (40, 37, 8),
        "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.9, "clip_norm": 0.5},
        "layers": [conv(9, 1), conv(8, 4), conv(4, 5, 2, stride=2), "relu", pool(2, 3), *HEAD],
        "uses": {
            "tensorflow": ["batch split"],
            "paddle": ["batch split", "gathered patches"],
            "jax": ["1×1", "by comparisons"],
        },
    },
    "separable": {
        "shape": (9, 12, 3),
        "optimizer": {"name": "rmsprop", "lr": 0.01, "epsilon": 1e-3, "momentum": 0.9},
        "layers": [
            conv(8, 3, stride=2),
            conv(8, 3, groups="depthwise"),
            "relu",
            conv(6, 1, stride=2),
            conv(6, 4, stride=2, groups="depthwise"),
            *HEAD,
        ],
        "uses": {"paddle": ["first", "shifted"], "jax": ["first", "shifted", "1×1"]},
    },
    "large": {
        "shape": (24, 24, 3),
        "layers": [
            conv(40, 7),
            "batch_norm",
            "relu",
            {"avg_pool": {"size": 3, "stride": 1, "padding": "same"}},
            conv(80, 3),
            conv(80, 3, stride=3),
            conv(80, 3, stride=2, groups="depthwise"),
            pool(2, 2),
            conv(48, 1),
            "flatten",
            {"dense": {"units": 100, "l2": 0.01}},
            *HEAD[1:],
        ],
        "uses": {"paddle": ["gathered patches", "pools in the layout", "batch norms with"]},
    },
    "volume": {
        "shape": (5, 6, 7),
        "layers": None,
        "uses": {"paddle": ["slice by slice"], "jax": ["slice by slice"]},
    },
    "transformer": {
        "shape": (5, 6),
        "layers": None,
        "uses": {
            "tensorflow": [
                "tokens that are read",
                "joined",
                "over all tokens",
                "batch split",
                "GELU",
            ],
            "paddle": ["tokens that are read", "batch split", "dense layers on", "layer norms on"],
            "torch": ["tokens that are read", "joined"],
            "jax": ["tokens that are read", "over all tokens"],
        },
        "float32": True,
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("tuned"), {}
    for name, case in CASES.items():
        optimizer = {"name": "adamw", "lr": 0.01, "epsilon": 1e-3, "weight_decay": 0.1}
        optimizer = case.get("optimizer", optimizer)
        options = {"optimizer": optimizer, "freeze": case.get("freeze", []), "batch_size": 192}
        config = Lab(folder).config(tiny_study(layers=case["layers"], **options))
        cases[name] = {"config": config.model_dump(mode="json", exclude_none=True)}
        cases[name] |= {extra: extra in case for extra in ("float32", "bfloat16", "both_stock")}
        cases[name]["shape"] = case["shape"]
    (folder / "cases.json").write_text(json.dumps(cases))
    run_script(Target("paddle"), WORKER, "paddle", folder, cwd=folder, threads=3)
    return folder


@pytest.fixture(scope="module", params=TARGETS)
def backend(request, folder):
    if (name := request.param.backend) != "paddle":
        run_script(request.param, WORKER, name, folder, cwd=folder, threads=3)
    return name


def assert_close(folder, found, expected, tolerance):
    with np.load(folder / f"{found}.npz") as ours, np.load(folder / f"{expected}.npz") as theirs:
        assert sorted(ours) == sorted(theirs)
        for name, value in theirs.items():
            scale = max(np.abs(value).max(), 1e-3)
            np.testing.assert_allclose(ours[name], value, 0, tolerance * scale, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_tuned_trains_and_predicts_as_the_stock_layers_do(folder, case, backend):
    uses, notes = CASES[case]["uses"], (folder / f"{backend}-{case}-tuned.txt").read_text()
    for each in uses.get(backend, ()) if isinstance(uses, dict) else uses:
        assert each in notes
    assert_close(folder, f"{backend}-{case}-tuned", f"paddle-{case}-stock", 1e-9)
    if backend == "tensorflow" and "both_stock" in CASES[case]:
        # Keras's own layers would refuse a window that fits only with its padding.
        assert_close(folder, f"{backend}-{case}-stock", f"paddle-{case}-stock", 1e-9)


def test_the_fourier_domain_keeps_the_accuracy_of_the_reference_traces(folder, backend):
    assert_close(folder, f"{backend}-zeros-float32", "paddle-zeros-stock", 5e-5)


def test_the_rewrites_hold_in_16_bits(folder, backend):
    if backend == "paddle":
        pytest.skip("it has 16 bits only on a GPU")
    with (
        np.load(folder / f"{backend}-zeros-bfloat16.npz") as ours,
        np.load(folder / "paddle-zeros-stock.npz") as theirs,
    ):
        error = np.abs(ours["first all"] - theirs["first all"]).max()
        # It has eight bits, and must really have rounded to them.
        assert 2**-14 < error / np.abs(theirs["first all"]).max() < 2**-5
    # PyTorch's own 16-bit kernel is quicker on so small a layer.
    notes = (folder / f"{backend}-zeros-bfloat16.txt").read_text()
    assert ("Fourier" in notes) == (backend != "torch")


@pytest.mark.parametrize("case", ["zeros", "transformer"])
def test_threads_give_the_same_bits_again(folder, backend, case):
    assert_close(folder, f"{backend}-{case}-rerun", f"{backend}-{case}-float32", 0)
