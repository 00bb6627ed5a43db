"""All the frameworks together: parity in each precision, and a run that passes through them."""

import pytest
from harness.backends import GPU, PRESENT
from harness.lab import PRESETS, Lab, assert_same_training
from harness.support import tiny_study, write_npz

from crosstrain.backends import load_info

pytestmark = pytest.mark.slow

LAYERS = [
    {"conv": {"filters": 8, "kernel": 4, "padding": "same", "l2": 1e-3}},
    "batch_norm",
    "relu",
    {"max_pool": {"size": 3, "stride": 2, "padding": "same"}},
    {"residual": {"layers": [{"conv": {"filters": 8, "kernel": 3, "padding": "same"}}, "gelu"]}},
    "flatten",
    {"dropout": {"rate": 0.1}},
    {"dense": {"units": 16}},
    "layer_norm",
    {"dense": {"units": "classes"}},
]
STUDY = tiny_study(layers=LAYERS, batch_size=20)
COMPARED = {"logits", "gradient", "update", "gradient_float64", "train_update", "predict_logits"}
PRECISIONS = ("float32", "tf32", "mixed_float16", "mixed_bfloat16")


def cases():
    for device, marks in (("cpu", []), ("gpu", [pytest.mark.gpu])):
        for precision in PRECISIONS:
            group = pytest.mark.xdist_group(f"together-{device}-{precision}")
            real = GPU if device == "gpu" else device
            yield pytest.param(real, precision, marks=[*marks, group], id=f"{device}-{precision}")


@pytest.mark.parametrize(("device", "precision"), list(cases()))
def test_parity_holds_and_catches_a_fault_in_each_framework(tmp_path, device, precision):
    lab = Lab(tmp_path, device=device)
    write_npz(tmp_path / "data.npz", train=45)
    presets = PRESETS if precision == "float32" else ["tuned"]
    configs = [lab.config(STUDY, precision=precision, execution={"preset": p}) for p in presets]
    able = [name for name in PRESENT if not load_info(name).refusal(configs[0].experiment, device)]
    if len(able) < 2:
        pytest.skip("fewer than two frameworks here have this precision")
    lab.reference, *others = able
    sound = []
    for config in configs:
        probe = lab.probe(config)
        sound += [lab.against(probe, config, framework=name) for name in others]
    faulty = [lab.against(probe, config, ["dropout_left_unscaled"], framework=n) for n in others]
    lab.run()
    for record in (read() for read in sound):
        assert (record.outcome, record.device) == ("holds", device), (
            record.framework,
            record.failure,
        )
        assert {each.quantity for each in record.comparisons} >= COMPARED
    assert [read().failure.layer for read in faulty] == ["dropout1"] * len(others)


def test_one_run_passes_through_every_framework_and_ends_as_an_unbroken_one(tmp_path):
    order = ["tensorflow", "torch", "jax", "paddle"]
    assert sorted(order) == PRESENT
    lab, start = Lab(tmp_path), {}
    write_npz(tmp_path / "data.npz")
    study = tiny_study(layers=[LAYERS[0], *LAYERS[2:]], augment={"flip": True}, batch_size=20)
    unbroken = lab.train(lab.config(study, epochs=3), order[0])
    for leg, framework in enumerate(order, 1):
        outcome = lab.train(lab.config(study, epochs=3, max_steps=3 * leg, **start), framework)
        assert ("resuming from step" in lab.run()) == bool(start)
        start = {"resume_from": str(outcome.checkpoints / f"step-{3 * leg:08d}.safetensors")}
    assert_same_training(outcome, unbroken.losses, unbroken.weights)
