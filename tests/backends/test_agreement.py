"""Seeded random models and optimizers, on which the backends must agree."""

import os
import random

import pytest
from harness.lab import PRESETS, Lab
from harness.support import tiny_study, write_npz

CASES = range(int(os.environ.get("CROSSTRAIN_TEST_CASES", "10")))

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("agreement")]


def draw_window(rng, side, most_padding):
    size, stride = rng.randint(1, min(side, 5)), rng.choice([1, 1, 2, 3])
    padding = rng.choice(["valid", "same", rng.randint(0, most_padding(size))])
    if padding == "same":
        return size, stride, padding, -(-side // stride)
    return size, stride, padding, (side + 2 * (padding != "valid" and padding) - size) // stride + 1


def draw_weighted(rng):
    return {"bias": rng.random() < 0.7, "l2": rng.choice([0, 0, 0.01])}


def draw_layers(rng, side, channels):
    layers = []
    for kind in ["conv", *rng.choices(["conv", "max_pool", "avg_pool", "residual"], k=3)]:
        if kind == "conv":
            size, stride, padding, side = draw_window(rng, side, lambda size: size)
            groups = rng.choice([1, 1, "depthwise", 2 if channels % 2 == 0 else 1])
            channels = (
                channels * rng.randint(1, 2) if groups == "depthwise" else rng.choice([4, 16])
            )
            shape = {"filters": channels, "kernel": size, "stride": stride, "padding": padding}
            layers.append({"conv": shape | {"groups": groups} | draw_weighted(rng)})
        elif kind == "residual":
            conv = {"conv": {"filters": channels, "kernel": rng.choice([2, 3]), "padding": "same"}}
            shortcut = rng.choice([[], [{"conv": {"filters": channels, "kernel": 1}}]])
            layers.append({"residual": {"layers": [conv, "relu"], "shortcut": shortcut}})
        else:
            size, stride, padding, side = draw_window(rng, side, lambda size: size - 1)
            layers.append({kind: {"size": size, "stride": stride, "padding": padding}})
        layers += draw_elementwise(rng)
    hidden = [{"dense": {"units": 6} | draw_weighted(rng)}, *draw_elementwise(rng)]
    head = {"dense": {"units": "classes"} | draw_weighted(rng)}
    return [*layers, rng.choice(["flatten", "global_avg_pool"]), *rng.choice([[], hidden]), head]


def draw_elementwise(rng):
    norm = {"batch_norm": {"momentum": rng.choice([0.5, 0.9]), "epsilon": rng.choice([1e-5, 1e-3])}}
    chances = (
        (norm, 0.2),
        (rng.choice(["relu", "relu6"]), 0.6),
        ({"dropout": {"rate": 0.3}}, 0.15),
    )
    return [layer for layer, chance in chances if rng.random() < chance]


def draw_optimizer(rng):
    decay = {"weight_decay": rng.choice([0, 0.1])}
    optimizer = rng.choice(
        [
            {"name": "sgd", "momentum": rng.choice([0, 0.9]), **decay},
            {"name": "adam", "beta1": rng.choice([0, 0.9]), "epsilon": rng.choice([1e-8, 1e-3])},
            {"name": "adamw", "beta2": 0.99, **decay},
        ]
    )
    schedule = rng.choice([None, {"name": "exponential", "steps": 2, "rate": 0.5, "warmup": 2}])
    return optimizer | {"lr": rng.choice([0.003, 0.02]), "schedule": schedule}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    lab, records = Lab(tmp_path_factory.mktemp("agreement")), {}
    for case in CASES:
        rng = random.Random(case)
        side, channels = rng.randint(7, 13), rng.choice([1, 3])
        write_npz(lab.folder / f"{case}.npz", shape=(side, side + rng.randint(0, 3), channels))
        groups = rng.choice([{}, {"dense*": draw_optimizer(rng)}])
        study = tiny_study(
            layers=draw_layers(rng, side, channels),
            optimizer=draw_optimizer(rng) | {"groups": groups},
            batch_size=rng.randint(5, 12),
            freeze=rng.choice([[], [], ["conv1"], ["[!d]*"]]),
            label_smoothing=rng.choice([0, 0.1]),
            augment={"flip": True, "crop": 2},
        ) | {"datasets": {"toy": {"npz": f"{case}.npz"}}}
        for preset in PRESETS:
            config = lab.config(study, execution={"preset": preset})
            records[case, preset] = lab.compare(config, seed=case), study
    lab.run()
    return records


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("case", CASES)
def test_backends_agree_on_a_random_model(records, case, preset):
    read, study = records[case, preset]
    record = read()
    assert record.outcome == "holds", (record.failure, study)
    assert not record.notes
    assert {"logits", "gradient_float64", "update_float64", "train_update", "predict_logits"} <= {
        c.quantity for c in record.comparisons
    }


SMOOTH_LAYERS = [
    {"conv": {"filters": 16, "kernel": 3, "dilation": 2, "padding": "same"}},
    "layer_norm",
    "gelu",
    {"conv": {"filters": 32, "kernel": 5, "padding": "same"}},
    {"leaky_relu": {"slope": 0.1}},
    {"max_pool": {"size": 2}},
    {"residual": {"layers": [{"conv": {"filters": 32, "kernel": 5, "padding": 2}}, "hard_swish"]}},
    "batch_norm",
    {"dropout": {"rate": 0.2}},
    {"conv": {"filters": 32, "kernel": 2, "dilation": 3, "stride": 2, "groups": "depthwise"}},
    "silu",
    "flatten",
    {"dense": {"units": 9}},
    {"gelu": {"approximate": True}},
    "layer_norm",
    "tanh",
    "sigmoid",
    {"dense": {"units": "classes"}},
]


def test_backends_agree_on_a_model_of_smooth_layers(tmp_path):
    lab = Lab(tmp_path)
    write_npz(tmp_path / "data.npz", shape=(14, 13, 3))
    study = tiny_study(layers=SMOOTH_LAYERS, batch_size=32)
    configs = [lab.config(study, execution={"preset": p}) for p in PRESETS]
    records, trained = [lab.compare(config) for config in configs], lab.train(configs[0], "paddle")
    lab.run()
    assert [(read().outcome, read().notes) for read in records] == [("holds", ())] * 2
    assert "convolutions as products in the Fourier domain" in trained.record.tuning
