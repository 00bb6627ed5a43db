"""A run of any kind of model is ported, and proven against the graph that it trained."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness import texts
from harness.support import crosstrain, read_rows, run
from harness.trained_run import python_of

from crosstrain.models.model import Model
from crosstrain.port.command import Outcome
from crosstrain.port.runs import PortedRun
from crosstrain.port.source.run_layers import modules_of
from crosstrain.port.source.run_outputs import keys_for, picked
from crosstrain.port.summary import Summary

SOURCES = Path(__file__).parent / "runs"
SAME = "Same: A and B compute the same"
with_runs = pytest.mark.xdist_group("ported runs")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    shutil.copytree(SOURCES, folder := tmp_path_factory.mktemp("kinds"), dirs_exist_ok=True)
    texts.write_all(folder)
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 256, (90, 8, 8, 3), np.uint8), np.arange(90) % 3
    np.savez(folder / "images", x_train=x[:66], y_train=y[:66], x_test=x[66:], y_test=y[66:])
    crosstrain("run", "study.yaml", "--cores", "1", cwd=folder)
    return folder


def run_of(study, name):
    return study / "results/kinds/runs" / name / "torch/seed1"


def ported(study, name, target, folder):
    """Return what the command said, on one line, and the model's code."""
    done = crosstrain("port", run_of(study, name), "--to", target, "-o", "ported", cwd=folder)
    said = " ".join(done.stdout.split())
    assert SAME in said
    return said, (folder / "ported/model.py").read_text("utf-8")


@pytest.mark.slow
@with_runs
def test_repeated_residual_blocks_become_one_class_in_a_loop(study, tmp_path):
    _, code = ported(study, "residual", "keras", tmp_path)
    assert re.findall(r"(?m)^class (\w+)", code) == ["ResidualBlock", "Residual"]
    assert "for block in self.blocks" in code
    assert "self.stem = " in code


@pytest.mark.slow
@with_runs
def test_a_partly_frozen_backbone_trains_with_its_own_loss_as_the_run_did(study, tmp_path):
    said, _ = ported(study, "backbone", "paddle", tmp_path)
    assert "batch x 3 x any x any" in said
    lines = run([python_of("paddle"), tmp_path / "ported/train.py"], cwd=study).stdout
    losses = [float(each) for each in re.findall(r"(?m)^step \d+ loss (\S+)$", lines)]
    steps = read_rows(run_of(study, "backbone") / "steps.csv")
    assert losses == pytest.approx([float(row["loss"]) for row in steps], rel=1e-4)


@pytest.mark.slow
@with_runs
def test_padded_tokens_come_with_a_mask_and_a_summed_bias_with_a_note(study, tmp_path):
    said, _ = ported(study, "reader", "keras", tmp_path)
    assert "`ids` of batch x any and `attention_mask` of batch x any" in said
    assert "the sum of two tensors" in said


@pytest.mark.slow
@with_runs
def test_a_class_token_and_a_transposed_convolution_are_matched(study, tmp_path):
    said, _ = ported(study, "tokens", "paddle", tmp_path)
    assert "Matched 5 of B's 5 tensors" in said


@pytest.mark.slow
@with_runs
def test_a_model_that_ends_in_a_softmax_gives_logits(study, tmp_path):
    _, code = ported(study, "softmax", "flax", tmp_path)
    assert "softmax(" not in code
    assert "backbone" not in code


@pytest.mark.slow
@with_runs
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("torch.tanh", "torch.sigmoid", "computes something else"),
        ("Conv2d(4, 6, 3,", "Conv2d(4, 6, 1,", 'no longer has "top.0.weight"'),
        ("class Backbone", "class Other", "put back what the run used"),
    ],
)
def test_code_that_has_changed_since_the_run_is_refused(study, tmp_path, old, new, said):
    copy = shutil.copytree(study, tmp_path / "study")
    (copy / "in_torch.py").write_text((SOURCES / "in_torch.py").read_text().replace(old, new))
    command = "port", run_of(copy, "backbone"), "--to", "torch", "-o", "ported"
    done = crosstrain(*command, cwd=tmp_path, succeeds=False)
    assert said in " ".join(done.stdout.split())
    assert not (tmp_path / "ported").exists()


@pytest.mark.slow
@with_runs
def test_notes_say_what_a_port_lacks(study, tmp_path):
    source = PortedRun(run_of(study, "residual"))
    source.model = replace(source.model, audit_failure="its logits differ")
    summary = Summary(target="torch", arguments=(), no_recipe_because="the start is gone")
    notes = "\n".join(source.with_recipe(summary, tmp_path, tmp_path).notes)
    for words in ("no train.py, since the start is gone", "failed its audit", "the test alone"):
        assert words in notes
    assert not list(tmp_path.iterdir())


def test_a_run_that_failed_its_audit_is_not_proven():
    assert not Outcome(Summary(target="torch", arguments=()), {}, is_sound=False).is_proven


def paths_of(*layers):
    found = modules_of(Model.model_validate({"layers": layers}))
    return {name: ".".join(own[-1].path) if own else "" for name, own in found.items()}


def test_unnamed_layers_have_the_same_attribute_in_every_block():
    conv = {"conv": {"filters": 4, "kernel": 1}}
    block = {"residual": {"layers": [conv, conv], "shortcut": [conv]}}
    paths = paths_of(conv, block, block, conv)
    assert [paths[f"conv{n}"] for n in range(1, 9)] == [
        "conv1",
        *(f"blocks.{n}.{own}" for n in (0, 1) for own in ("conv1", "conv2", "shortcut.0")),
        "conv8",
    ]


def test_only_a_lone_import_is_the_root():
    layer = {"torch": {"call": "model.py:Net"}}
    assert paths_of(layer) == {"backbone": ""}
    assert paths_of(layer, "flatten")["backbone"] == "backbone"


@pytest.mark.parametrize(("key", "wanted"), [("aux", [1, 2]), (0, [0]), (-1, [1, 2])])
def test_an_output_is_picked_by_key_or_by_index(key, wanted):
    labels = ["outputs/logits", "outputs/aux/0", "outputs/aux/1"]
    assert picked(labels, key) == [labels[n] for n in wanted]


def test_nested_outputs_become_a_flat_tuple():
    assert keys_for(["outputs/logits", "outputs/loss"]) == ["logits", "loss"]
    assert keys_for(["outputs/logits", "outputs/aux/0"]) == [0, 1]
