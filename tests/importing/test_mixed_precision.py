"""Imports in mixed precision, against their originals under autocast."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness.backends import Target, run_script
from harness.lab import Lab
from harness.support import tiny_study
from harness.texts import language_study, running_text

from crosstrain.bundle import import_lock
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.graph.graph import Graph
from crosstrain.graph.rewrites.autocast import autocast
from crosstrain.results.records import ImportRecord

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mixed-precision")]
ORIGINALS = Path(__file__).with_name("originals")
MIXED = ("mixed_float16", "mixed_bfloat16")
# Paddle has these precisions only on a GPU.
FRAMEWORKS = ("torch", "jax", "tensorflow")
PLAIN = {"optimizer": {"name": "sgd", "lr": 1e-6}, "epochs": 1, "shuffle": False}


def lab_with(folder, kind):
    shutil.copy(ORIGINALS / f"sections_{kind}.py", folder)
    x, y = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32), np.arange(24) % 3
    np.savez(folder / "data.npz", x_train=x[:16], y_train=y[:16], x_test=x[16:], y_test=y[16:])
    return Lab(folder, threads=1)


def first_losses(lab, study, frameworks, precisions=MIXED):
    outcomes = {
        (framework, precision): lab.train(lab.config(study, precision=precision), framework)
        for framework in frameworks
        for precision in precisions
    }
    lab.run()
    assert {each.record.status for each in outcomes.values()} == {"ok"}
    return {key: each.losses[0] for key, each in outcomes.items()}


def own_losses(lab, data, count, *arguments, lock=None):
    examples = open_split(data, "train")
    inputs = examples.inputs[:count]
    np.save(lab.folder / "inputs.npy", inputs.astype(np.int64) if arguments else inputs)
    np.save(lab.folder / "labels.npy", examples.labels[:count])
    how = {"cwd": lab.folder, "threads": 1, "lock": lock}
    printed = run_script(Target("torch"), "sections_torch.py", *arguments, **how)
    return json.loads(printed.splitlines()[-1])


def proven(lab, config):
    files = lab.import_model(config)
    printed = lab.run()
    assert files.record.exists(), printed
    assert ImportRecord.read(files.record).proof("").failure is None
    return Graph.read(files.folder / "graph.json")


def test_float32_sections_masks_draws_and_ids_give_the_originals_loss(tmp_path):
    lab = lab_with(tmp_path, "torch")
    study = tiny_study(layers=[{"torch": {"call": "sections_torch.py:Sections"}}], **PLAIN)
    proven(lab, config := lab.config(study))
    theirs = own_losses(lab, lab.shared(config, "torch", 0)["data"], 16)
    for (framework, precision), loss in first_losses(lab, study, FRAMEWORKS).items():
        assert loss == pytest.approx(theirs[precision], rel=3e-3), (framework, precision)


def test_a_llamas_loss_is_within_a_hundredth_of_the_originals(tmp_path):
    lab, lock = lab_with(tmp_path, "torch"), import_lock("torch")
    (tmp_path / "text.txt").write_text(running_text(400), encoding="utf-8")
    args = {"vocabulary": "classes"}
    layer = {"call": "sections_torch.py:llama", "args": args, "lock": str(lock)}
    study = language_study([{"torch": layer}], context=512, batch_size=2, **PLAIN)
    proven(lab, config := lab.config(study))
    data = lab.shared(config, "torch", 0)["data"]
    theirs = own_losses(lab, data, 2, str(read_manifest(data).vocabulary.size), lock=lock)
    for (framework, precision), loss in first_losses(lab, study, FRAMEWORKS).items():
        assert loss == pytest.approx(theirs[precision], rel=0.01), (framework, precision)


def product_types(graph):
    mixed = autocast(graph, "float16")
    found = {node.layer: mixed.types[node.outputs[0]].dtype for node in mixed.of_op("linear")}
    return {layer.removeprefix("backbone."): dtype for layer, dtype in found.items()}


@pytest.mark.parametrize(("kind", "name"), [("keras", "build"), ("paddle", "Sections")])
def test_keras_and_paddle_keep_their_float32_layers_and_casts(tmp_path, kind, name):
    lab = lab_with(tmp_path, kind)
    study = tiny_study(layers=[{kind: {"call": f"sections_{kind}.py:{name}"}}], **PLAIN)
    graph = proven(lab, lab.config(study))
    assert product_types(graph) == {"wide": "float", "narrow": "float16", "head": "float16"}
    full, mixed = first_losses(lab, study, ["torch"], ("float32", "mixed_float16")).values()
    assert mixed == pytest.approx(full, rel=3e-3)


def test_a_restored_keras_model_is_not_taken_to_ask_for_float32(tmp_path):
    lab = lab_with(tmp_path, "keras")
    study = tiny_study(layers=[{"keras": {"call": "sections_keras.py:restored"}}])
    assert list(product_types(proven(lab, lab.config(study))).values()) == ["float16"] * 2
