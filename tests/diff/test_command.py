"""`crosstrain diff` as a user runs it."""

import json
import os
import re
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
from harness.browsing import chromium, opened
from harness.diffs import MODELS
from harness.support import REPOSITORY, TOOLS

from crosstrain.cli import main
from crosstrain.diff.command import environment_for
from crosstrain.diff.sides import Input, parse_side
from crosstrain.environments.interpreter import Interpreter
from crosstrain.environments.virtual import Environment

ODD = "<img src=x onerror=alert(1)>\x1b[31m{{7*7}}`'\"[bold]"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(MODELS, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def diff(line, *more, status=0):
    command = [TOOLS / "crosstrain", "diff", *line.split(), *more]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_a_difference_is_told_on_one_screen_in_json_and_on_a_page_with_names_as_text(folder):
    line = "habits_paddle.py:Two habits_keras.py:oddly_named --input 4 --json d.json --html d.html"
    said = diff(line, "--args-b", json.dumps({"name": ODD}), status=3)
    assert len(said.splitlines()) <= 24 and "\x1b" not in said
    assert "the activation is tanh in A and ReLU in B" in " ".join(said.split())
    assert re.search(r"A: habits_paddle.py:\d+  B: habits_keras.py:\d+", said)
    found = json.loads((folder / "d.json").read_text())
    assert (found["format_version"], found["same"]) == (1, False)
    (each,) = found["differences"]
    assert (each["a"], each["b"], each["stage"]) == ("", ODD, "forward") and each["error"] > 0.1
    with chromium() as browser:
        for width in (1200, 380):
            with opened(browser, folder / "d.html", width) as page:
                assert page.locator("img").count() == 0
                assert "<img src=x onerror=alert(1)>" in page.locator("#verdict").inner_text()
                assert page.locator("figure svg").count() == 3
                assert page.locator("tr.bad td:first-child").all_text_contents() == ["last"] * 2


@pytest.mark.slow
def test_saved_weights_pass_as_a_conversion_and_the_saved_map_reads_back(folder):
    line = "in_paddle.py:ConvNet in_keras.py:ConvNet --input 3x16x20"
    assert "Same" in diff(f"{line} --save a.record --save-map map.yaml --save-weights b.weights.h5")
    assert (
        '"wide/kernel": {"tensor": "fc0.weight", "reshape": [6, 12, 12]'
        in (folder / "map.yaml").read_text()
    )
    (folder / "in_paddle.py").unlink()
    line = "a.record in_keras.py:ConvNet --own-weights"
    assert "Same" in diff(f"{line} --weights b.weights.h5 --map map.yaml")
    assert "as if it was never loaded" in " ".join(diff(line, status=3).split())


@pytest.mark.slow
def test_what_cannot_be_matched_is_listed_with_a_map_to_complete(folder):
    line = "habits_paddle.py:Two habits_paddle.py:Halves --input 4"
    (folder / "diff-map.yaml").write_text("mine")
    said = " ".join(diff(f"{line} --save-weights b.pdparams", status=3).split())
    assert "unmatched in B: low.weight" in said and "complete diff-map-2.yaml" in said
    assert "b.pdparams was not written" in said and not (folder / "b.pdparams").exists()
    assert (folder / "diff-map.yaml").read_text() == "mine"
    text = (folder / "diff-map-2.yaml").read_text()
    for name, rows in (("low", "0:2"), ("high", "2:4")):
        rule = f'{{tensor: first.weight, take: {{0: "{rows}"}}}}'
        text = text.replace(f'"{name}.weight":', f'"{name}.weight": {rule}')
    text = text.replace('"low.bias":  #', '"low.bias": first.bias #')
    (folder / "map.yaml").write_text(text)
    assert "Same" in diff(f"{line} --map map.yaml")
    (folder / "map.yaml").write_text(text.replace("0:2", "1:3"))
    diff(f"{line} --map map.yaml", status=3)


@pytest.mark.slow
def test_what_was_not_compared_ends_with_status_1_until_the_map_ignores_it(folder):
    line = "habits_paddle.py:with_a_spare habits_paddle.py:Two --input examples.npy"
    np.save("examples.npy", np.arange(12, dtype=">f4").reshape(3, 4) / 9)
    assert "not compared: A's `spare.weight`" in diff(line, status=1)
    (folder / "map.yaml").write_text("ignore: {a: [spare.weight, spare.bias]}")
    assert "ignored, as the map asks" in diff(f"{line} --map map.yaml")


def test_a_stored_record_still_stands_in_for_its_model_and_strict_counts_warnings(folder):
    record = REPOSITORY / "tests" / "release" / "two-0.3.record"
    found = json.loads(diff("--json -", str(record), "habits_paddle.py:Two"))
    assert found["same"] and not found["warnings"] and found["side_b"]["tensors"] == 4
    (folder / "wide.py").write_text(
        "import paddle, habits_paddle\n"
        "def Two():\n"
        "    paddle.nn.initializer.set_global_initializer(paddle.nn.initializer.Constant(2))\n"
        "    return habits_paddle.Two()\n"
    )
    assert "the initialiser gives" in diff("--strict", str(record), "wide.py:Two", status=3)


@pytest.mark.slow
def test_one_model_is_both_sides_in_the_interpreters_that_are_named(folder):
    own = Environment.bundled("paddle")
    own.build()
    found = json.loads(
        diff(f"habits_paddle.py:Two --input 4 --dtype-b float32 --json - --python-b {own.python}")
    )
    assert found["same"] and (found["side_a"]["dtype"], found["side_b"]["dtype"]) == (
        "float64",
        "float32",
    )


@pytest.mark.slow
def test_saved_keras_models_are_sides_and_paddle_loads_their_weights(folder):
    diff("habits_keras.py:saved --args-a file=a.keras --args-b file=b.h5 --input 4")
    assert "Same" in diff("a.keras b.h5 --input 4")
    diff("b.h5 habits_paddle.py:Two --input 4 --save-weights b.pdparams")
    assert "Same" in diff(
        "b.h5 habits_paddle.py:Two --input 4 --own-weights --weights-b b.pdparams"
    )
    assert "cannot load it" in diff(
        "habits_paddle.py:deeper --input 4 --weights b.pdparams", status=1
    )


def test_the_python_on_the_path_is_used_if_it_has_the_framework(folder, monkeypatch):
    own = Environment.bundled("paddle")
    own.build()
    monkeypatch.setenv("PATH", f"{own.python.parent}{os.pathsep}{os.environ['PATH']}")
    assert environment_for(parse_side("in_paddle.py:ConvNet")) == Interpreter("paddle", own.python)
    assert environment_for(parse_side("in_keras.py:ConvNet")) == Environment.bundled("tensorflow")


def test_an_error_in_the_model_shows_its_traceback_alone(folder):
    said = diff("habits_paddle.py:failing --input 4", status=1)
    assert said.startswith("error: A, habits_paddle.py:failing: the model's own code failed:")
    assert set(re.findall(r'File "(.*?)"', said)) == {"habits_paddle.py"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in_keras.py:ConvNet", "give --input for each"),
        ("in_keras.py --input 4", "expected FILE.py:NAME"),
        ("absent.py:Net --input 4", "absent.py: No such file"),
        (
            "arrays.py:W --input 4",
            "name no framework; say which the model is in, as in torch:arrays.py:W",
        ),
        ("both.py:Net --input 4", "it imports keras and torch; say which"),
        ("in_keras.py:ConvNet --input 3x0", "expected a shape without the batch"),
        ("in_keras.py:ConvNet --input 4:ids=0", "expected a shape without the batch"),
        ("in_keras.py:ConvNet --input 99999x99999", "an example has at most"),
        ("in_keras.py:ConvNet --input text.npy", "not an array of numbers"),
        ("in_keras.py:ConvNet --input 4 --dtype bf16", "--dtype bf16: "),
        ("in_keras.py:ConvNet --input 4 --device-b tpu", "expected cpu, gpu or gpu:N"),
        ("in_keras.py:ConvNet --input 4 --args 7", "expected KEY=VALUE"),
        ("in_keras.py:ConvNet --input 4 --weights-a absent.h5", "absent.h5: No such file"),
        ("in_keras.py:ConvNet --input 4 --json in_keras.py", "this command uses that file already"),
        ("in_keras.py:ConvNet --input 4 --json x --html x", "this command uses that file already"),
        (
            "in_keras.py:ConvNet --input 4 --save-weights w.pt",
            "B loads a file that ends in .weights.h5",
        ),
        ("in_keras.py:ConvNet --input 4 --map text.npy", "expected `tensors:`"),
        ("in_keras.py:ConvNet text.npy --input 4", "a record stands in for A, so name it first"),
        ("text.npy in_keras.py:ConvNet", "it is not a record from --save"),
        ("later.record in_keras.py:ConvNet", "format version 2 comes from a newer crosstrain"),
        ("later.record in_keras.py:ConvNet --dtype-a float32", "--dtype-a: A is a record"),
    ],
)
def test_bad_arguments_are_refused_before_any_model_runs(line, message, folder, capsys):
    (folder / "both.py").write_text("import torch\nimport keras\n")
    (folder / "text.npy").write_text("words")
    with zipfile.ZipFile("later.record", "w") as archive:
        archive.writestr("record.json", '{"format_version": 2}')
    assert main(["diff", *line.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["3x8x9", "3X8X9", "3×8×9", "3,8,9", "(3, 8, 9)", "[3,8,9]", " 3 x 8 x 9 ", "3 8 9"]
)
def test_a_shape_is_read_however_it_is_typed(text):
    assert Input.parse(text).shape == (3, 8, 9)


def test_the_framework_is_told_by_the_nearest_imports(folder):
    (folder / "outer.py").write_text("from in_paddle import ConvNet\n")
    (folder / "pair.py").write_text("def a():\n    import torch\ndef b():\n    import tensorflow\n")
    sides = (
        "outer.py:ConvNet",
        "outer:ConvNet",
        "pair.py:a",
        "pair.py:b",
        "timm:create_model",
        "keras:pair.py:a",
    )
    assert [parse_side(e).framework for e in sides] == [
        "paddle",
        "paddle",
        "torch",
        "keras",
        "torch",
        "keras",
    ]
