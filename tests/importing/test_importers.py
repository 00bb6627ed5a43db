"""Each importer on models as users write them: proofs, refusals, planted faults and training."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness.lab import PRESETS, Lab, assert_same_training
from harness.support import run, tiny_study, write_npz
from harness.trained_run import python_of
from safetensors.numpy import load_file

from crosstrain.bundle import BACKENDS
from crosstrain.graph.graph import Graph
from crosstrain.results.records import ImportRecord

ORIGINALS = Path(__file__).with_name("originals")
SOUND = {
    "keras": ["branches", "Subclassed"],
    "paddle": ["Branches"],
    "torch": ["Branches", "Varied"],
}
REFUSED = {
    "keras": {
        "with_sigmoid": "it ends in a sigmoid, and classification takes one logit for each class",
    },
    "paddle": {},
    "torch": {
        "WritingThroughWindows": "mul_: it writes in place through `unfold`",
        "Looping": "it loops over the examples of a batch",
        "DrawingOnTheHost": "it draws from Python's or NumPy's generator as it runs",
    },
}
# Each fault, with the quantity, module and step at which the proof must first see it.
FAULTS = {
    ("import_misreads", "batch_norm_training", "momentum", 0.5): (
        "batch_norm_statistics",
        "norm",
        0,
    ),
    ("import_misreads", "layer_norm", "epsilon", 0.01): ("layer_output", "layer_norm", 0),
    ("import_misreads", "batch_norm", "epsilon", 0.01): ("predict_layer_output", "norm", 0),
    # That module's weight starts at zero, so only other weights can show this.
    ("import_doubles", "scaled"): ("layer_output", "scaled", 1),
}


def study_of(kind, name, **experiment):
    args = {"classes": "classes"} if name in SOUND[kind] or name.startswith("with_") else {}
    layers = [{kind: {"call": f"in_{kind}.py:{name}", "args": args}}]
    optimizer = {"name": "sgd", "lr": 0.005, "momentum": 0.9}
    return tiny_study(layers=layers, optimizer=optimizer, batch_size=12, epochs=1, **experiment)


def kinds():
    for kind in SOUND:
        marks = [pytest.mark.slow] if kind == "torch" else []
        yield pytest.param(kind, marks=[*marks, pytest.mark.xdist_group(f"import-{kind}")])


@pytest.fixture(scope="module", params=list(kinds()))
def imported(request, tmp_path_factory):
    kind, lab = request.param, Lab(tmp_path_factory.mktemp("imports"))
    shutil.copy(ORIGINALS / f"in_{kind}.py", lab.folder)
    write_npz(lab.folder / "data.npz", train=40, shape=(8, 8, 3))
    first, files = SOUND[kind][0], {}
    for fault in FAULTS:
        files[fault] = lab.import_model(lab.config(study_of(kind, first)), patch=fault)
    for name in (*SOUND[kind], "Unsupported", "Branching", *REFUSED[kind]):
        files[name] = lab.import_model(lab.config(study_of(kind, name)), seeds=(0, 1))
    for name, freeze in (("partly", ["backbone.norm", "*.head?bias"]), ("wholly", ["backbone"])):
        files[name] = lab.import_model(lab.config(study_of(kind, first, freeze=freeze)))
    return SimpleNamespace(kind=kind, lab=lab, files=files, printed=lab.run())


def record_of(imported, name):
    assert imported.files[name].record.exists(), imported.printed
    return ImportRecord.read(imported.files[name].record)


def graph_of(imported, name=None):
    return Graph.read(imported.files[name or SOUND[imported.kind][0]].folder / "graph.json")


def test_the_proof_holds_in_both_modes_and_each_seed_has_its_own_weights(imported):
    for name in SOUND[imported.kind]:
        record = record_of(imported, name)
        assert record.proof(name).failure is None
        compared = {each.quantity.removesuffix("_float64") for each in record.comparisons}
        assert compared >= {"logits", "gradient", "predict_logits", "predict_gradient"}
        assert len(set(record.weights.values())) == 2
        assert list(record.sources) == [Path(f"in_{imported.kind}.py")]


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_fault_planted_in_the_importer_is_caught_at_its_module(imported, fault):
    failure = record_of(imported, fault).proof("").failure
    quantity, module, step = FAULTS[fault]
    found = failure.quantity, failure.layer, failure.step
    assert found == (f"{quantity}_float64", f"backbone.{module}", step)


def test_it_means_what_it_means_in_its_own_framework(imported):
    graph = graph_of(imported)
    idle = {each.layer for each in graph.parameters.values() if not each.trainable}
    assert idle == {"backbone.stem", "backbone.norm"}
    assert list(graph.penalties.values()) == (
        [] if imported.kind == "torch" else [pytest.approx(0.01)]
    )
    assert (
        sum(each.shape == (8, 8) and "gate" not in n for n, each in graph.parameters.items()) == 1
    )
    [norm] = graph.of_op("batch_norm_training")
    assert norm.attributes["unbiased"] == (imported.kind == "torch")
    assert not any(graph.of_op("softmax", "log_softmax"))
    assert {"gelu", "silu", "layer_norm"} <= {node.op for node in graph.nodes}


def test_an_unbind_stays_one_operation(imported):
    graph = graph_of(imported)
    assert (1,) * 4 in [node.attributes["lengths"] for node in graph.of_op("split")]
    assert not any(graph.of_op("slice"))


def test_freeze_takes_modules_and_tensors_and_a_wholly_frozen_import_runs_as_in_evaluation(
    imported,
):
    partly, wholly = graph_of(imported, "partly"), graph_of(imported, "wholly")
    held = set(graph_of(imported).trainable) - set(partly.trainable)
    assert sorted(partly.parameters[name].layer for name in held) == [
        "backbone.head",
        *["backbone.norm"] * 2,
    ]
    assert (partly.updates, "draws" in partly.inputs) == ({}, True)
    assert (wholly.updates, wholly.trainable, list(wholly.inputs)) == ({}, (), ["inputs"])


def line_of(imported, comment):
    lines = (ORIGINALS / f"in_{imported.kind}.py").read_text().splitlines()
    [number] = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))
    return f"in_{imported.kind}.py:{number}"


def test_all_that_cannot_be_carried_is_refused_at_once_with_its_line(imported):
    lines = imported.printed.lower().splitlines()
    for comment, cause in (
        ("first", "erfinv"),
        ("second", "i0"),
        ("decides", "control flow that depends on the data"),
    ):
        assert any(line_of(imported, comment) in e and cause in e for e in lines), imported.printed
    for name, message in REFUSED[imported.kind].items():
        assert message in imported.printed
        assert not imported.files[name].record.exists()
    assert not imported.files["Unsupported"].record.exists()
    shape = "8x8x3" if imported.kind == "keras" else "3x8x8"
    command = f"crosstrain diff in_{imported.kind}.py:Unsupported OTHER --input {shape}"
    assert command in imported.printed


@pytest.mark.slow
def test_it_trains_alike_in_every_framework_and_preset_with_its_dropout(imported):
    lab, outcomes = imported.lab, {}
    for name in SOUND[imported.kind]:
        configs = [
            lab.config(study_of(imported.kind, name, execution={"preset": p})) for p in PRESETS
        ]
        outcomes[name] = [lab.train(config, each) for config in configs for each in BACKENDS]
    printed = lab.run()
    for first, *others in outcomes.values():
        assert first.files.record.exists(), printed
        assert np.isfinite(first.losses).all()
        for other in others:
            assert_same_training(other, first.losses, first.weights)


SAVING = """
import keras
images = keras.Input((8, 8, 3))
x = keras.applications.resnet.preprocess_input(images * 255) if {preprocesses} else images
x = keras.layers.BatchNormalization()(keras.layers.Conv2D(2, 3, name="conv")(x))
model = keras.Model(images, keras.layers.Dense(3)(keras.layers.Flatten()(x)))
model.get_layer("conv").bias.assign([5, 7])
model.save("{file}")
"""


@pytest.mark.slow
def test_a_saved_keras_model_comes_with_its_weights_and_its_preprocessing(tmp_path):
    lab, names = Lab(tmp_path), ("model.keras", "model.h5")
    write_npz(tmp_path / "data.npz", shape=(8, 8, 3))
    script = "".join(SAVING.format(file=n, preprocesses=n.endswith("keras")) for n in names)
    run([python_of("tensorflow"), "-c", script], cwd=tmp_path)
    configs = (lab.config(tiny_study(layers=[{"keras": {"file": name}}])) for name in names)
    folders = list(map(lab.import_model, configs))
    printed = lab.run()
    for files in folders:
        assert files.record.exists(), printed
        record = ImportRecord.read(files.record)
        assert record.proof("").failure is None
        weights = load_file(files.weights(record.weights[0]))
        assert weights["backbone.conv/bias"].tolist() == [5, 7]
