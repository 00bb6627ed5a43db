import numpy as np
import pytest
from harness.lab import PRESETS, Lab
from harness.support import REPOSITORY, shared, tiny_study, write_npz

from crosstrain.study.document import read_document

pytestmark = pytest.mark.xdist_group("parity")

LAYERS = [
    {"conv": {"filters": 4, "kernel": 4, "padding": "same"}},
    "batch_norm",
    "relu",
    "flatten",
    {"dropout": {"rate": 0.1}},
    {"dense": {"units": "classes", "l2": 1e-5}},
]
DENSE = [{"dense": {"units": 16}}, "relu", {"dense": {"units": "classes"}}]
# Batches of 40 and 5 are trained on, and batches of 20 and 4 evaluated.
SIZES = {"batch_size": 40, "eval_batch_size": 20}
# Each fault, and the quantity, layer and batch size at which it must first be seen.
FAULTS = {
    ("padding_on_the_wrong_side",): ("layer_output", "conv1", 32),
    ("flatten_with_channels_last",): ("logits", "dense1", 32),
    ("dropout_left_unscaled",): ("layer_output", "dropout1", 32),
    ("half_the_l2_term",): ("loss", None, 32),
    ("wrong_batch_norm_momentum",): ("batch_norm_statistics", "batch_norm1", 32),
    ("keras_epsilon",): ("update", "conv1", 32),
    ("float32_gradients_wrong_twice",): ("gradient", "conv1", 32),
    ("gradients_not_finite",): ("gradient", "dense1", 32),
    ("loss_averaged_over_a_full_batch", 32): ("loss", None, 5),
    ("train_at_twice_the_rate",): ("train_update", "conv1", 40),
    ("train_at_twice_the_rate", 5): ("train_update", "conv1", 5),
    ("predict_with_unmoved_statistics",): ("predict_logits", "dense1", 20),
    ("predict_with_unmoved_statistics", 4): ("predict_logits", "dense1", 4),
}
REFERENCE_FAULTS = {
    ("float32_inputs_scaled", 1.01): ("layer_output", "conv1", 32),
    ("gradients_not_finite",): ("gradient", "dense1", 32),
}
ALWAYS_COMPARED = {
    *("logits", "gradient", "update", "logits_float64", "gradient_float64", "update_float64"),
    *("train_loss", "train_update", "predict_logits"),
}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    lab, records = Lab(tmp_path_factory.mktemp("faults")), {}
    write_npz(lab.folder / "data.npz", train=85)
    features = np.random.default_rng(0).standard_normal((120, 6))
    features[:, 5], labels = 1013.2, (features[:, 0] > 0).astype(int)
    np.savez(
        lab.folder / "large.npz",
        x_train=features,
        y_train=labels,
        x_test=features[:30],
        y_test=labels[:30],
    )
    for preset in PRESETS:
        study = tiny_study(layers=LAYERS, execution={"preset": preset}, **SIZES)
        config = lab.config(study)
        probe = lab.probe(config)
        for fault in (*FAULTS, ("float32_gradients_wrong_once",), None):
            records[preset, fault] = lab.against(probe, config, fault)
        for fault in REFERENCE_FAULTS:
            records[preset, "reference", fault] = lab.against(lab.probe(config, fault), config)
    records["explodes"] = lab.compare(lab.config(study, optimizer={"name": "sgd", "lr": 1e30}))
    records["frozen"] = lab.compare(lab.config(study, freeze=["*"], epochs=0))
    records["share"] = lab.compare(
        lab.config(study, distribute={"workers": 2}), patch=["train_at_twice_the_rate", 20]
    )
    large = tiny_study(layers=["batch_norm", *DENSE], batch_size=30, execution={"preset": "stock"})
    config = lab.config(large | {"datasets": {"toy": {"npz": "large.npz"}}})
    probe = lab.probe(config)
    records["large"] = lab.against(probe, config)
    records["large and faulty"] = lab.against(probe, config, ["float32_logits_reversed"])
    lab.run()
    return records


def first_failure(record):
    assert record.outcome == "fails"
    failure = record.failure
    return failure.quantity.removesuffix("_float64"), failure.layer, failure.examples


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_planted_fault_is_caught_at_its_layer_and_shape(records, fault, preset):
    assert first_failure(records[preset, fault]()) == FAULTS[fault]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("fault", REFERENCE_FAULTS, ids=str)
def test_a_fault_in_the_first_framework_is_caught_too(records, fault, preset):
    assert first_failure(records[preset, "reference", fault]()) == REFERENCE_FAULTS[fault]


def test_a_fault_in_the_shape_of_one_workers_share_is_caught(records):
    assert first_failure(records["share"]()) == ("train_update", "conv1", 20)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_same_model_holds_without_a_fault(records, preset):
    record = records[preset, None]()
    assert (record.outcome, record.notes, record.device) == ("holds", (), "cpu")
    assert len(record.comparisons) == 17
    assert {c.tolerance for c in record.comparisons if c.quantity.endswith("64")} == {1e-9}


@pytest.mark.parametrize("preset", PRESETS)
def test_one_steps_float32_gradients_are_left_to_float64_with_a_warning(records, preset):
    record = records[preset, ("float32_gradients_wrong_once",)]()
    assert record.outcome == "holds"
    (note,) = record.notes
    assert "step 1's gradients differ by 0.2 at conv1" in note


def test_a_model_that_loses_precision_holds_with_a_note_but_hides_no_gross_fault(records):
    record = records["large"]()
    assert record.outcome == "holds"
    assert "loses precision in float32" in record.notes[0]
    assert first_failure(records["large and faulty"]()) == ("logits", "dense2", 30)


def test_a_check_that_blows_up_in_both_frameworks_after_a_step_is_inconclusive(records):
    record = records["explodes"]()
    assert record.outcome == "inconclusive"
    assert "blew up in both frameworks after 1 of" in record.reason


def test_a_model_with_nothing_to_train_is_still_compared(records):
    record = records["frozen"]()
    assert record.outcome == "holds"
    assert {"logits_float64", "predict_logits"} <= {each.quantity for each in record.comparisons}


@pytest.mark.slow
def test_the_reference_workloads_raise_no_false_alarm_on_any_seed(tmp_path):
    # `make workloads` covers the transfer study, whose ResNet-50 is too slow for this suite.
    limit = {"train": 200, "test": 10}
    mnist = {"idx": str(shared("data/mnist")), "limit": limit}
    cifar = {"folder": str(shared("data/cifar10-jpeg-subset.tar.xz")), "limit": limit}
    lab, records = Lab(tmp_path), {}
    for name in ("pool-cnn", "convnet", "lenet", "simplecnn"):
        study = read_document(REPOSITORY / f"config/studies/{name}.yaml")
        study["datasets"] = {key: mnist if key == "mnist" else cifar for key in study["datasets"]}
        records |= {(name, seed): lab.compare(lab.config(study), seed) for seed in study["seeds"]}
    lab.run()
    for run, read in records.items():
        record = read()
        assert record.outcome == "holds", (run, record.failure)
        assert {each.quantity for each in record.comparisons} >= ALWAYS_COMPARED, run
