"""The three commands on masks, label sets, named fields and the user's own losses."""

import csv
import io
import json
import shutil
from contextlib import chdir

import numpy as np
import pytest
from harness.served_runs import scene, train_own, write_scenes
from harness.support import run
from harness.trained_run import python_of
from PIL import Image
from safetensors.numpy import load_file

from crosstrain.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("own runs")]

ITEMS = np.array([[3, 0, 0], [1, 8, 2], [5, 5, 0], [7, 0, 0], [2, 4, 6], [8, 1, 0]])
EXTRA = np.random.default_rng(0).normal(size=(6, 3))
BASKETS = {"item ids": ITEMS, "extra": EXTRA}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    train_own(folder := tmp_path_factory.mktemp("own"))
    return folder


@pytest.fixture
def cli(runs, monkeypatch, capsys):
    """Run a command among the runs, and give its output, or its message if it is to fail."""
    monkeypatch.chdir(runs)

    def command(*arguments, succeeds=True):
        status, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert (status == 0) == succeeds, printed.err
        return printed.out if succeeds else printed.err

    return command


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def priced(runs, items=ITEMS, extra=EXTRA):
    """`Pricer` in NumPy: the price, and then the spread."""
    weights = load_file(runs / "prices/model.safetensors")
    table, matrix, bias = (
        weights[f"backbone.{n}"] for n in ("items.weight", "head.weight", "head.bias")
    )
    means = [table[row[row > 0]].mean(0) for row in items]
    return np.hstack([means, extra]) @ matrix.T + bias


def test_masks_have_each_images_own_size(cli, tmp_path):
    true = {}
    for name, size in (("wide.jpg", (60, 120)), ("deep/tall.png", (96, 64))):
        pixels, true[name] = scene(*size, seed=5)
        (file := tmp_path / "new" / name).parent.mkdir(exist_ok=True, parents=True)
        # A phone stores a photo on its side, and says so.
        (exif := Image.Exif())[0x0112] = 6
        Image.fromarray(np.rot90(pixels)).save(file, exif=exif, quality=95)
    np.save(tmp_path / "array.npy", scene(48, 48, 1)[0])
    true["array.npy[0]"] = scene(48, 48, 1)[1]
    given = (tmp_path / "new", tmp_path / "array.npy")
    rows = rows_of(cli("predict", "masks", *given, "-o", tmp_path / "out", "--csv"))
    names = [row["mask"].removeprefix(f"{tmp_path}/out/") for row in rows]
    assert sorted(names) == ["array-0.png", "deep/tall.png", "wide.png"]
    for row in rows:
        [mask] = (each for name, each in true.items() if row["input"].endswith(name))
        assert (np.asarray(Image.open(row["mask"])) == mask).mean() > 0.95


def test_a_folder_of_images_and_masks_is_scored(cli, tmp_path):
    write_scenes(tmp_path, 3, 32, 32)
    found = json.loads(cli("evaluate", "masks", "--data", tmp_path, "--json", "-"))["test"]
    assert (found["samples"], found["miou"]) == (3, 1)
    message = cli("evaluate", "masks", "--data", tmp_path / "images", succeeds=False)
    assert "trained on images with masks" in message


def test_every_likely_label_is_listed_and_an_export_can_encode_a_row_alone(cli, tmp_path):
    (table := tmp_path / "new.csv").write_text("town,age\nHull,85\nBath,\nLeeds,12\n")
    rows = rows_of(cli("predict", "tags", table, "--csv"))
    assert {row["class"] for row in rows if row["input"] == rows[0]["input"]} == {
        "old",
        "coastal",
        "any",
    }

    cli("export", "tags", "--format", "onnx", "-o", tmp_path / "out")
    script = """
import json, numpy as np, onnxruntime
about = json.load(open("out/export.json"))
table, vectors = about["table"], []
assert (table["columns"], table["numbers"]) == (["age", "town"], 1)
for town, age in (("Hull", 85), ("Bath", None), ("Leeds", 12)):
    number = ((age or table["medians"][0]) - table["means"][0]) / table["deviations"][0]
    known = table["categories"][0]
    vectors.append([number, *(town == each for each in known), town not in known])
session = onnxruntime.InferenceSession("out/model.onnx")
logits, chances = session.run(None, {"inputs": np.array(vectors, np.float32)})
np.testing.assert_allclose(chances, 1 / (1 + np.exp(-logits)), atol=1e-6)
json.dump([dict(zip(about["classes"], row)) for row in chances.tolist()], open("found.json", "w"))
"""
    run([python_of("onnx"), "-I", "-c", script], cwd=tmp_path)
    names = dict.fromkeys(row["input"] for row in rows)
    for name, chances in zip(names, json.loads((tmp_path / "found.json").read_text()), strict=True):
        listed = {row["class"]: float(row["probability"]) for row in rows if row["input"] == name}
        assert listed == pytest.approx({k: p for k, p in chances.items() if p > 0.5}, abs=1e-5)


def test_a_table_with_categories_is_scored(cli, tmp_path):
    (table := tmp_path / "new.csv").write_text(
        "age,town,old,coastal,any\n85,Hull,1,1,1\n12,Bath,0,0,1"
    )
    found = json.loads(cli("evaluate", "tags", "--data", table, "--json", "-"))["test"]
    assert (found["samples"], found["map"]) == (2, 1)


def test_arrays_are_padded_as_in_training_and_need_no_targets(cli, runs, tmp_path):
    np.savez(tmp_path / "new.npz", **BASKETS)
    np.savez(tmp_path / "one.npz", **{name: each[1] for name, each in BASKETS.items()})
    given = (tmp_path / "new.npz", tmp_path / "one.npz")
    for workers in (1, 2):
        cli("predict", "prices", *given, "-o", tmp_path / "out.npz", "--workers", workers)
        found, expected = np.load(tmp_path / "out.npz"), priced(runs)[[*range(6), 1]]
        np.testing.assert_allclose(found["outputs"], expected[:, 0], atol=1e-5)
        np.testing.assert_allclose(found["outputs_spread"], expected[:, 1:], atol=1e-5)
    assert found["names"][6] == f"{given[1]}[0]"
    assert "no earlier prediction" in cli(
        "predict", "prices", *given, "-o", given[0], succeeds=False
    )


def test_the_users_own_function_gives_examples_with_or_without_targets(cli, runs):
    rows = rows_of(
        cli("predict", "prices", "own_data.py:unpriced", "own_data.py:other_shop", "--csv")
    )
    assert [(row["output"], row["index"]) for row in rows[:3]] == [
        ("outputs", "0"),
        ("outputs_spread", "0"),
        ("outputs_spread", "1"),
    ]
    values = np.array([float(row["value"]) for row in rows]).reshape(10, 3)
    random = np.random.default_rng(2)
    first = priced(runs, [random.integers(1, 9, 1)], [random.normal(size=3)])
    np.testing.assert_allclose(values[[0, 3]], [*first, *first], atol=1e-5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"extra": EXTRA}, 'lacks "item ids"'),
        (BASKETS | {"extra": EXTRA[:2]}, '6 of "item ids", 2 of "extra"'),
        (BASKETS | {"item ids": np.ones((6, 9), int)}, "has the shape (9,), but the model was"),
        (BASKETS | {"item ids": ITEMS / 2}, "holds floats, but the model was trained on whole"),
        (
            BASKETS | {"item ids": ITEMS + 1},
            "the id 9 is outside its table of 9 rows, in example 2",
        ),
        (BASKETS | {"extra": EXTRA * np.nan}, '[0]: the field "extra" holds NaN'),
    ],
)
def test_bad_arrays_are_named(cli, tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    assert message in cli("predict", "prices", tmp_path / "bad.npz", succeeds=False)


def test_the_users_loss_and_metric_are_means_over_batches_of_the_runs_size(cli, runs, tmp_path):
    np.savez(tmp_path / "new.npz", **BASKETS, price=(price := np.arange(6.0)))
    printed = cli("evaluate", "prices", "--data", tmp_path / "new.npz").split()
    errors = np.abs(priced(runs)[:, 0] - price)
    expected = [(4 * errors[:4].max() + 2 * errors[4:].max()) / 6, np.square(errors).mean()]
    assert printed[:6] == ["split", "samples", "worst", "loss", "test", "6"]
    assert list(map(float, printed[6:])) == pytest.approx(expected, abs=1e-4)


def test_a_datasets_own_code_runs_again_for_a_run_without_its_data(cli, runs):
    found = json.loads(cli("evaluate", "prices", "--json", "-"))["test"]
    assert found == pytest.approx(json.loads((runs / "prices/evaluation.json").read_text())["test"])
    assert "test         7" in cli("evaluate", "prices", "--data", "own_data.py:other_shop")


def test_other_examples_of_the_same_shapes_are_not_scored_as_the_runs_own(cli, runs, tmp_path):
    shutil.copytree(runs / "prices", tmp_path / "prices")
    code = (runs / "own_data.py").read_text()
    (tmp_path / "own_data.py").write_text(code.replace("random.normal(", "2 * random.normal("))
    with chdir(tmp_path):
        assert "its source has changed" in cli("evaluate", "prices", succeeds=False)


def test_a_language_model_with_its_own_loss_continues_a_text(cli):
    assert cli("predict", "bigram", "abc", "--tokens", 9) == "abcdeabcdeab\n"


CALLS = {
    "tensorflow": """
import tensorflow as tf
model = tf.saved_model.load("out")
named = {name: tf.constant(x) for name, x in named.items()}
found = model.signatures["serving_default"](**named)
assert np.array_equal(model(**named)["outputs"], found["outputs"])
""",
    "paddle": """
import paddle, paddle.inference as inference
predictor = inference.create_predictor(inference.Config("out/model.json", "out/model.pdiparams"))
assert predictor.get_input_names() == list(named)
found = paddle.jit.load("out/model")(*map(paddle.to_tensor, named.values()))
found = {name: x.numpy() for name, x in zip(about["outputs"], found)}
""",
    "torch": """
import torch
found = torch.export.load("out/model.pt2").module()(*map(torch.from_numpy, named.values()))
""",
    "jax": """
import jax
found = jax.export.deserialize(bytearray(open("out/model.jax", "rb").read())).call(*named.values())
""",
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession("out/model.onnx")
found = dict(zip(about["outputs"], session.run(about["outputs"], named)))
""",
}


@pytest.mark.parametrize("kind", CALLS)
def test_an_export_takes_named_inputs_and_gives_every_output(cli, runs, tmp_path, kind):
    option = "--format" if kind == "onnx" else "--framework"
    cli("export", "prices", option, kind, "-o", tmp_path / "out")
    about = json.loads((tmp_path / "out/export.json").read_text())
    assert [(e["name"], e["field"], e["dtype"], e["shape"], e["pad"]) for e in about["inputs"]] == [
        ("item_ids", "item ids", "int32", [None, 5], 0),
        ("item_ids_length", "item ids_length", "int32", [None], None),
        ("extra", "extra", "float32", [None, 3], None),
    ]
    assert about["output_shapes"] == {"outputs": [None], "outputs_spread": [None, 2]}
    np.savez(tmp_path / "in.npz", np.pad(ITEMS, ((0, 0), (0, 2))), (ITEMS > 0).sum(1), EXTRA)
    script = f"""
import json, numpy as np
about, arrays = json.load(open("out/export.json")), np.load("in.npz").values()
named = {{e["name"]: x.astype(e["dtype"]) for e, x in zip(about["inputs"], arrays)}}
{CALLS[kind]}
np.save("found.npy", np.column_stack([np.asarray(found[name]) for name in about["outputs"]]))
"""
    run([python_of(kind), "-I", "-c", script], cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), priced(runs), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("masks", {"logits": [None, 32, 32, 3], "probabilities": [None, 32, 32, 3]}),
        ("bigram", {"logits": [None, 8, 5]}),
        ("hinge", {"outputs": [None, 3]}),
    ],
)
def test_an_export_leaves_out_the_loss_and_its_labels(cli, tmp_path, name, shapes):
    cli("export", name, "-o", tmp_path)
    about = json.loads((tmp_path / "export.json").read_text())
    assert [each["name"] for each in about["inputs"]] == ["inputs"]
    assert about["output_shapes"] == shapes


def test_an_original_needs_no_loss_and_only_transformers_have_their_format(cli, runs, tmp_path):
    cli("export", "prices", "--original", "-o", tmp_path / "out")
    trained = load_file(runs / "prices/model.safetensors")
    saved = load_file(tmp_path / "out/backbone.safetensors")
    assert {f"backbone.{name}": x.tolist() for name, x in saved.items()} == {
        name: x.tolist() for name, x in trained.items()
    }
    assert "no imported layer" in cli("export", "hinge", "--original", succeeds=False)
    shutil.rmtree(tmp_path / "out")
    refused = cli("export", "prices", "--format", "huggingface", "-o", tmp_path, succeeds=False)
    assert "not a transformers model" in refused and not list(tmp_path.iterdir())
