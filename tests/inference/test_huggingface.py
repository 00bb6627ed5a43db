"""`export --format huggingface`, as transformers' own pipelines read it."""

import json
import shutil

import pytest
from harness.served_runs import train_transformers
from harness.support import run
from harness.trained_run import command, probabilities_in, python_of

from crosstrain.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers runs")]

ALONE = """
import importlib.util, json, transformers
assert importlib.util.find_spec("crosstrain") is None
pairs = transformers.pipeline("text-classification", "pairs-out", top_k=None)
photos = transformers.pipeline("image-classification", "photos-run-out")
writer = transformers.pipeline("text-generation", "gpt-out")
assert writer.model.lm_head.weight is writer.model.transformer.wte.weight
assert writer.model.config.use_cache
found = {
    "pairs": pairs({"text": "owl elk", "text_pair": "cod"}),
    "photos": photos("photos/bee/00.png"),
    "gpt": writer("abc", max_new_tokens=5, do_sample=False)[0]["generated_text"],
}
json.dump(found, open("found.json", "w"))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    train_transformers(folder := tmp_path_factory.mktemp("transformers"))
    return folder


@pytest.fixture(scope="module")
def found(runs):
    for name in ("pairs", "photos-run", "gpt"):
        command("export", name, "--format", "huggingface", "-o", f"{name}-out", cwd=runs)
    run([python_of("torch-import"), "-I", "-c", ALONE], cwd=runs)
    return json.loads((runs / "found.json").read_text())


def predicted(runs, classes, *arguments):
    printed = command("predict", *arguments, "--top", "9", "--csv", cwd=runs).stdout
    [probabilities] = probabilities_in(printed, classes).values()
    return list(probabilities)


def test_a_trained_head_keeps_its_rows_and_a_pair_its_token_types(runs, found):
    scores = {each["label"]: each["score"] for each in found["pairs"]}
    assert scores.keys() == {"same", "unsure", "other"}
    expected = predicted(runs, ("same", "other"), "pairs", "owl elk", "cod")
    assert scores["same"] / (1 - scores["unsure"]) == pytest.approx(expected[0], abs=1e-5)


def test_a_new_head_has_the_datasets_classes_and_images_are_scaled_as_in_training(runs, found):
    scores = {each["label"]: each["score"] for each in found["photos"]}
    expected = predicted(runs, ("ant", "bee", "cod"), "photos-run", "photos/bee/00.png")
    # The two libraries' resizing rounds differently.
    assert [scores[name] for name in ("ant", "bee", "cod")] == pytest.approx(expected, abs=0.02)


def test_a_called_model_keeps_its_tied_weights_and_gets_a_tokenizer_of_characters(runs, found):
    assert found["gpt"] == "abcdeabc"


def test_a_pair_is_exported_with_its_token_types(runs, tmp_path):
    command("export", "pairs", "--format", "onnx", "-o", tmp_path, cwd=runs)
    inputs = json.loads((tmp_path / "export.json").read_text())["inputs"]
    assert [each["name"] for each in inputs] == ["inputs", "token_type_ids"]


def test_typed_layers_are_never_lost(runs, tmp_path, capsys):
    copy = shutil.copytree(runs / "pairs", tmp_path / "run")
    record = json.loads((copy / "run.json").read_text())
    record["setup"]["model"]["layers"].append({"relu": {"name": "last"}})
    (copy / "run.json").write_text(json.dumps(record))
    assert main(["export", str(copy), "--format", "huggingface", "-o", str(tmp_path / "out")]) == 1
    assert "would be lost" in capsys.readouterr().err
