"""A pretrained model gets the weights, the labels and the pixels that it was trained with."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness.lab import Lab
from harness.support import IMPORT_PATH, crosstrain, run, tiny_study, write_npz, write_study
from harness.texts import TOPICS, sentences, topic_study, write_table, write_tokenizer
from harness.trained_run import python_of
from safetensors.numpy import load_file

from crosstrain.data.prepared import read_manifest
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, Graph
from crosstrain.importers.labels import labels_of, rows_of
from crosstrain.models.pretrained import IMAGENET_MEAN, IMAGENET_STD
from crosstrain.pipeline.keys import model_key
from crosstrain.results.records import ImportRecord
from crosstrain.stages.check import check_experiment

ORIGINALS = Path(__file__).with_name("originals")


def in_environment(name, folder, *arguments):
    variables = {"PYTHONPATH": f"{IMPORT_PATH}:{ORIGINALS}", "PYTHONDONTWRITEBYTECODE": "1"}
    run([python_of(name), *arguments], cwd=folder, env=os.environ | variables)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize(
    ("classes", "labels", "rows"),
    [
        ("bad good", "good bad", (1, 0)),
        ("very_bad good", "GOOD Very-Bad", (1, 0)),
        ("a A", "A a", (1, 0)),
        ("a c", "c b a", (2, 0)),
        ("LABEL_0 LABEL_2", "LABEL_0 LABEL_1 LABEL_2", (0, 2)),
        ("0 1", "1 0", (1, 0)),
        ("-1 1", "1 -1", (1, 0)),
        ("0.0 1.0", "good bad", (0, 1)),
        ("1 2 3", "poor fair good", (0, 1, 2)),
        ("0 1", "a b c", None),
        ("-1 0 1", "good bad fair", None),
        ("a b", "a c", None),
        ("a A", "a b", None),
        ("crane owl", "crane crane owl", None),
    ],
)
def test_classes_find_their_rows_in_a_head(classes, labels, rows):
    assert rows_of(classes.split(), labels.split()) == rows


def test_a_config_may_name_its_labels_in_label2id_alone():
    assert labels_of({0: "LABEL_0", 1: "LABEL_1"}, {"bad": 1, "good": 0}) == ("good", "bad")


def test_a_mean_for_three_channels_is_refused_on_grey_images(tmp_path):
    lab = Lab(tmp_path)
    write_npz(tmp_path / "data.npz")

    def check(normalisation, **options):
        job = lab.shared(config := lab.config(tiny_study(), input=options), "paddle", 0)
        graph = Graph.read(job["graph"])
        inputs = {INPUTS: replace(graph.inputs[INPUTS], normalisation=normalisation)}
        check_experiment(config, read_manifest(job["data"]), replace(graph, inputs=inputs))

    check(((0.5,) * 3, (0.5,) * 3))
    check((IMAGENET_MEAN, IMAGENET_STD), mean=0.45, std=0.22)
    for options in ({}, {"mean": 0.45}):
        with pytest.raises(CrosstrainError, match="set the dataset's `channels: 3`"):
            check((IMAGENET_MEAN, IMAGENET_STD), **options)


def test_an_import_that_finds_its_own_scaling_is_not_shared_with_one_that_is_told(tmp_path):
    lab, study = Lab(tmp_path), tiny_study(layers=[{"keras": {"file": "saved.keras"}}])
    inputs = ({}, {"std": 0.5}, {"mean": 0.1})
    default, one, other = (model_key(lab.config(study, input=each), "") for each in inputs)
    assert default != one == other


@pytest.mark.parametrize("size", ["small", pytest.param("large", marks=pytest.mark.slow)])
def test_a_keras_model_gets_the_pixels_that_keras_would_give_it(tmp_path, size):
    errors = in_environment("tensorflow", tmp_path, ORIGINALS / "keras_pixels.py", size)
    assert len(errors) >= 10
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=1e-6)


SMALL_VGG = """
import json, keras, numpy as np
from keras import layers
keras.utils.set_random_seed(0)
model = keras.Sequential([
    keras.Input((8, 8, 3)),
    layers.Conv2D(2, 3, name="block1_conv1"),
    layers.Conv2D(2, 3, name="block5_conv3"),
    layers.Flatten(),
    layers.Dense(3),
])
model.save("saved.keras")
data = np.load("data.npz")
pixels = data["x_test"].astype("float32")
inputs = {"told": pixels / 255 - 1, "base": keras.applications.vgg16.preprocess_input(pixels)}
logits = {name: model(x).numpy().tolist() for name, x in inputs.items()}
json.dump(logits, open("found.json", "w"))
"""
ONNX = """
import json, numpy as np, onnxruntime
session = onnxruntime.InferenceSession("exported-onnx/model.onnx")
logits = session.run(["logits"], {"inputs": np.load("data.npz")["x_test"]})[0]
json.dump(logits.tolist(), open("found.json", "w"))
"""


def loss_of(logits, labels):
    logits = np.array(logits)
    return (np.logaddexp.reduce(logits, 1) - logits[np.arange(len(labels)), labels]).mean()


def scores(folder, experiment, framework):
    file = folder / f"results/tiny/runs/{experiment}/{framework}/seed0/evaluation.json"
    return json.loads(file.read_text())["test"]


@pytest.mark.slow
def test_keras_preprocessing_reaches_the_scores_and_the_export_unless_input_is_given(tmp_path):
    write_npz(tmp_path / "data.npz", shape=(8, 8, 3))
    expected = in_environment("tensorflow", tmp_path, "-c", SMALL_VGG)
    study = tiny_study(layers=[{"keras": {"file": "saved.keras"}}], epochs=0)
    study["experiments"]["told"] = {"extends": "base", "input": {"mean": 1}}
    write_study(tmp_path, study)
    printed = crosstrain("run", "study.yaml", "--cores", "1", cwd=tmp_path).stdout
    assert printed.count("as keras.applications prepares them for VGG") == 1
    labels = np.load(tmp_path / "data.npz")["y_test"]
    for name, logits in expected.items():
        found = scores(tmp_path, name, "paddle")["loss"]
        assert found == pytest.approx(loss_of(logits, labels), 1e-4)
    crosstrain("export", "results/tiny/runs/base/paddle/seed0", "--format", "onnx", cwd=tmp_path)
    found = in_environment("onnx", tmp_path, "-c", ONNX)
    np.testing.assert_allclose(found, expected["base"], atol=1e-3)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return in_environment("torch-import", folder, ORIGINALS / "checkpoints.py")


def with_checkpoints(test):
    return pytest.mark.slow(pytest.mark.xdist_group("checkpoints")(test))


@with_checkpoints
def test_a_checkpoint_gives_what_transformers_gives(loaded):
    silent = ("whole", "compiled", "compiled body", "wrapped twice", "wrapped images")
    silent += ("no pooler to read", "own padding")
    scaled = ("usual", "bytes", "factor", "scalars", "defaults", "offset", "flipped")
    for name in (*silent, *scaled, "sorted", "subset", "renamed rows", "unnamed"):
        assert loaded[name].get("error") == pytest.approx(0, abs=1e-5), (name, loaded[name])
    assert {loaded[name]["notes"] for name in (*silent, "timm")} == {""}
    assert "its rows stand for a, b and c" in loaded["unnamed"]["notes"]
    # Stored graphs hold these numbers, so they stay the file's own.
    assert loaded["usual"]["normalisation"] == [[0.485, 0.456, 0.406], [0.5, 0.5, 0.5]]
    # The processor rounds to bytes after each axis, and a byte is 2/255 of this scale.
    for name in ("resized", "cropped"):
        assert loaded[name].get("error") == pytest.approx(0, abs=1.5 * 2 / 255), loaded[name]


@with_checkpoints
def test_a_new_head_is_said_and_its_body_is_the_checkpoints(loaded):
    for name in ("no head", "other size", "other names"):
        assert loaded[name]["error"] == 0
        assert "a new head starts at random" in loaded[name]["notes"]
        assert bool(loaded[name]["must_train"]) == (name == "other names")
    assert "a new head starts at random: fc.weight and fc.bias" in loaded["timm head"]["notes"]


@with_checkpoints
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lacks a layer", "attention.self.key.weight: the checkpoint lacks it"),
        ("lacks a bias", "classifier.bias: the checkpoint lacks it"),
        ("lacks the pooler", "bert.pooler.dense.weight: the checkpoint lacks it"),
        ("head elsewhere", "unused tensors are old.classifier.bias"),
        ("other table", "has the shape [60, 8], and the model [70, 8]"),
        ("half renamed", "unused tensors are bert.stack."),
        ("padded", "it pads an image"),
        ("unknown", "transformers cannot load it"),
        ("timm attention", "the checkpoint lacks layer1.0.se.fc1.weight"),
        ("timm grey", "`channels: 3`"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_its_cause(loaded, name, cause):
    assert cause in loaded[name]["refusal"]


TUNED = """
import json, torch, checkpoints
torch.manual_seed(0)
model = checkpoints.bert(labels=("TREES", "rocks", "BIRDS", "FISH"))
ids, labels = map(torch.tensor, json.load(open("batch.json")))
batch = {"input_ids": ids, "attention_mask": (ids != 1).long()}
"""
TUNING = """
optimizer = torch.optim.Adam(model.parameters(), 0.005)
for _ in range(500):
    optimizer.zero_grad()
    model(**batch, labels=labels).loss.backward()
    optimizer.step()
model.save_pretrained("tuned")
"""
BACK = """
from safetensors.torch import load_file
model.load_state_dict(load_file("exported-original/backbone.safetensors"))
"""
ACCURACY = """
right = model(**batch).logits.argmax(1) == labels
json.dump(right.float().mean().item(), open("found.json", "w"))
"""


@pytest.mark.slow
def test_a_tuned_classifier_keeps_its_labels_through_scores_predictions_and_exports(tmp_path):
    write_table(tmp_path / "table.csv", 45)
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json")
    texts, topics = zip(*sentences(45), strict=True)
    ids = [[*tokenizer.encode(text).ids, *[1] * 24][:24] for text in texts]
    labels = [["trees", "rocks", "birds", "fish"].index(topic) for topic in topics]
    (tmp_path / "batch.json").write_text(json.dumps([ids, labels]))
    assert in_environment("torch-import", tmp_path, "-c", TUNED + TUNING + ACCURACY) == 1
    shutil.copy(tmp_path / "tokenizer.json", tmp_path / "tuned")
    layers = [{"huggingface": {"model": "tuned", "head": "classification"}}]
    study = topic_study(layers, None, optimizer={"name": "sgd", "lr": 1e-4})
    study["datasets"]["toy"]["max_tokens"] = 24
    write_study(tmp_path, study)
    crosstrain("run", "study.yaml", "--cores", "1", cwd=tmp_path)
    assert scores(tmp_path, "base", "paddle")["accuracy"] == 1
    folder = "results/tiny/runs/base/paddle/seed0"
    printed = crosstrain("predict", folder, "oak the", "--csv", cwd=tmp_path).stdout
    assert [name for name in TOPICS if name in printed.splitlines()[1]] == ["trees"]

    crosstrain("export", folder, "--original", cwd=tmp_path)
    assert in_environment("torch-import", tmp_path, "-c", TUNED + BACK + ACCURACY) == 1
    described = json.loads((tmp_path / "exported-original/export.json").read_text())
    assert described["classes"] == ["TREES", "rocks", "BIRDS", "FISH"]


@pytest.mark.slow
def test_a_trained_head_for_other_labels_is_not_scored_and_every_trained_tensor_is_exported(
    tmp_path,
):
    write_table(tmp_path / "table.csv", 45)
    script = "import checkpoints; checkpoints.bert().save_pretrained('tuned')"
    (tmp_path / "found.json").write_text("0")
    in_environment("torch-import", tmp_path, "-c", script)
    write_tokenizer(tmp_path / "tuned/tokenizer.json")
    layers = [{"huggingface": {"model": "tuned", "head": "classification"}}]
    write_study(tmp_path, topic_study([*layers, {"dense": {"units": "classes"}}], None))
    command = ("run", "study.yaml", "--cores", "1")
    printed = crosstrain(*command, "--set", "epochs=0", cwd=tmp_path, succeeds=False).stdout
    assert "a new head that it does not train" in " ".join(printed.split())

    crosstrain(*command, cwd=tmp_path)
    folder = tmp_path / "results/tiny/runs/base/paddle/seed0"
    crosstrain("export", folder, "--original", cwd=tmp_path)
    own = load_file(tmp_path / "exported-original/backbone.safetensors")
    exported = load_file(tmp_path / "exported-original/other-layers.safetensors")
    assert exported.keys() == {"dense1.weight", "dense1.bias"}
    exported |= {f"backbone.{name}": value for name, value in own.items()}
    for name, value in load_file(folder / "model.safetensors").items():
        np.testing.assert_array_equal(exported[name], value)


RESIZING = """
import json, numpy as np, torch, transformers, checkpoints
model = checkpoints.vit(16)
model.save_pretrained("own")
processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, rescale_factor=1 / 200)
processor.save_pretrained("own")
checkpoints.decoder().save_pretrained("decoder")
given = processor(list(np.load("data.npz")["x_test"]), return_tensors="pt")
json.dump(model(**given)[0][:, 0].tolist(), open("found.json", "w"))
"""


@pytest.mark.slow
def test_a_models_own_resizing_and_padding_are_in_its_proven_graph(tmp_path):
    lab, head = Lab(tmp_path, threads=1), {"dense": {"units": "classes"}}
    write_npz(tmp_path / "data.npz", shape=(9, 12, 3))
    features = np.array(in_environment("torch-import", tmp_path, "-c", RESIZING))
    write_table(tmp_path / "table.csv", 45)
    write_tokenizer(tmp_path / "decoder/tokenizer.json")
    own, decoder = ({"model": str(tmp_path / name)} for name in ("own", "decoder"))
    images = lab.config(tiny_study(layers=[{"huggingface": own}, "first_token", head], epochs=0))
    texts = lab.config(topic_study([{"huggingface": decoder | {"head": "classification"}}], None))
    imports = [lab.import_model(each) for each in (images, texts)]
    printed = lab.run()
    for files in imports:
        assert files.record.exists(), printed
        assert ImportRecord.read(files.record).proof("").failure is None
    outcome = lab.train(images, "paddle", evaluate=True)
    lab.run()
    logits = features @ outcome.weights["dense1.weight"].T + outcome.weights["dense1.bias"]
    expected = loss_of(logits, np.load(tmp_path / "data.npz")["y_test"])
    assert outcome.evaluation.test.loss == pytest.approx(expected, 0.01)
