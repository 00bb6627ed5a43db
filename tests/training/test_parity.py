import pytest
from lab import Lab
from support import REPOSITORY, shared, tiny_study, write_npz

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
# Each fault, and the quantity and layer at which it must first be seen.
FAULTS = {
    "padding_on_the_wrong_side": ("layer_output", "conv1"),
    "flatten_with_channels_last": ("layer_output", "flatten1"),
    "dropout_left_unscaled": ("layer_output", "dropout1"),
    "half_the_l2_term": ("loss", None),
    "wrong_batch_norm_momentum": ("batch_norm_statistics", "batch_norm1"),
    "keras_epsilon": ("update", "conv1"),
    "float32_gradients_wrong_twice": ("gradient", "conv1"),
}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("faults"))
    write_npz(lab.folder / "data.npz")
    study = tiny_study(layers=LAYERS, execution={"preset": "stock"})
    records = {fault: lab.compare(lab.setup(study), patch=[fault]) for fault in FAULTS}
    records["tipped"] = lab.compare(lab.setup(study), patch=["float32_gradients_wrong_once"])
    records["none"] = lab.compare(lab.setup(study))
    records["explodes"] = lab.compare(lab.setup(study, optimizer={"name": "sgd", "lr": 1e30}))
    records["frozen"] = lab.compare(lab.setup(study, freeze=["*"], epochs=0))
    lab.run()
    return records


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_at_its_layer(records, fault):
    failure = records[fault]().failure
    assert (failure.quantity.removesuffix("_float64"), failure.layer) == FAULTS[fault]


def test_the_same_model_passes_without_a_fault(records):
    record = records["none"]()
    assert record.failure is None
    assert len(record.comparisons) == 12
    assert {c.tolerance for c in record.comparisons if c.quantity.endswith("64")} == {1e-9}


def test_one_steps_float32_gradients_are_left_to_float64_with_a_warning(records):
    record = records["tipped"]()
    assert record.failure is None
    (note,) = record.notes
    assert "step 1's gradients differ by 0.2 at conv1" in note


def test_a_run_that_blows_up_is_left_for_training_to_report(records):
    record = records["explodes"]()
    assert record.failure is None
    assert "blew up" in record.notes[0]


def test_a_model_with_nothing_to_train_is_still_compared(records):
    record = records["frozen"]()
    assert record.failure is None
    assert "logits_float64" in {each.quantity for each in record.comparisons}


def test_the_reference_workloads_raise_no_false_alarm_on_any_seed(tmp_path):
    # `make workloads` covers the transfer study, whose ResNet-50 is too slow for this suite.
    limit = {"train": 200, "test": 10}
    mnist = {"idx": str(shared("data/mnist")), "limit": limit}
    cifar = {"folder": str(shared("data/cifar10-jpeg-subset.tar.xz")), "limit": limit}
    lab, records = Lab(tmp_path), {}
    for name in ("pool-cnn", "convnet", "lenet", "simplecnn"):
        study = read_document(REPOSITORY / f"config/studies/{name}.yaml")
        study["datasets"] = {key: mnist if key == "mnist" else cifar for key in study["datasets"]}
        records |= {(name, seed): lab.compare(lab.setup(study), seed) for seed in study["seeds"]}
    lab.run()
    assert {run: read().failure for run, read in records.items()} == dict.fromkeys(records)
