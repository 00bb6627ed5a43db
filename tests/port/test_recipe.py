"""A run's train.py trains as the run did."""

import json
import re
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from harness import texts
from harness.support import TOOLS, crosstrain, read_rows, run, tiny_study
from harness.trained_run import python_of
from PIL import Image

from crosstrain.data.prepared import Examples
from crosstrain.errors import CrosstrainError
from crosstrain.inference.trained import TrainedModel
from crosstrain.port.recipe import check_recipe, train_script
from crosstrain.port.recipe.patterns import patterns_for
from crosstrain.port.summary import Argument, Summary
from crosstrain.results.records import Manifest, WorkerPlacement
from crosstrain.study.loading import resolve_study
from crosstrain.training.batches import Batches
from crosstrain.training.specs import network_spec
from crosstrain.training.transforms import Preprocessing

SOURCES = Path(__file__).parent / "recipe"
ENVIRONMENTS = {"torch": "torch", "keras": "tensorflow", "paddle": "paddle", "flax": "jax-import"}
RECIPES = {
    "torch": ("augmented", "returned_loss"),
    "keras": ("grouped", "own_loss", "regression"),
    "paddle": ("segmentation", "padded"),
    "flax": ("language_model", "multi_label"),
}
LAYERS = [
    {"conv": {"filters": 4, "kernel": 3, "name": "stem"}},
    "batch_norm",
    "global_avg_pool",
    {"dense": {"units": "classes", "name": "head"}},
]
EVERYTHING = {
    "optimizer": {
        "name": "sgd",
        "lr": 0.1,
        "momentum": 0.9,
        "weight_decay": 0.01,
        "weight_decay_on": "matrices",
        "clip_norm": 1,
        "schedule": {"name": "cosine", "warmup": 2},
        "groups": {"head": {"name": "rmsprop", "lr": 0.01}},
    },
    "input": {"mean": [0.3, 0.4, 0.5], "std": 0.25, "size": [10, 6]},
    "augment": {"flip": True, "crop": 1, "resized_crop": [0.4, 1], "mixup": 0.4},
    "label_smoothing": 0.1,
    "class_weights": "balanced",
    "ema": 0.9,
    "keep": "best",
    "patience": 2,
}


def write_study_and_data(folder):
    shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
    texts.write_all(folder)
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 90, p=(0.5, 0.3, 0.2))
    images = rng.integers(0, 160, (90, 8, 8, 3)) + 60 * np.eye(3)[labels, None, None]
    points = rng.normal(size=(90, 4)).astype(np.float32)
    pairs = {"images": (images.astype(np.uint8), labels), "numbers": (points, points[:, :2] + 0.5)}
    for name, (x, y) in pairs.items():
        np.savez(folder / name, x_train=x[:66], y_train=y[:66], x_test=x[66:], y_test=y[66:])
    table = np.hstack([points, points[:, :3] > rng.normal(size=(90, 3))])
    np.savetxt(folder / "flags.csv", table, "%g", ",", header="a,b,c,d,p,q,r", comments="")
    for name, arrays in (("scenes", images), ("masks", rng.choice([0, 1, 2, 255], (24, 8, 8)))):
        (folder / name).mkdir()
        for number, pixels in enumerate(arrays[:24].astype(np.uint8)):
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    write_study_and_data(folder := tmp_path_factory.mktemp("recipes"))
    crosstrain("run", "study.yaml", "--cores", "1", cwd=folder)
    return folder / "results/recipes/runs"


@pytest.mark.slow
@pytest.mark.xdist_group("recipes")
@pytest.mark.parametrize(("target", "name"), [(t, n) for t in RECIPES for n in RECIPES[t]])
def test_the_ported_loop_has_the_runs_losses(runs, tmp_path, target, name):
    source, ported = runs / name / "torch/seed3", tmp_path / "ported"
    crosstrain("port", source, "--to", target, "-o", ported, cwd=tmp_path)
    weights = (ported / "weights.safetensors").read_bytes()
    command = [python_of(ENVIRONMENTS[target]), ported / "train.py", "--log-every", "1"]
    said = run(command, cwd=tmp_path).stdout

    losses = [float(each) for each in re.findall(r"(?m)^step \d+ loss (\S+)$", said)]
    expected = [float(row["loss"]) for row in read_rows(source / "steps.csv")]
    assert losses == pytest.approx(expected, rel=1e-4)
    # Looser, since PyTorch's batch norm stores the unbiased variance.
    scores = json.loads((source / "evaluation.json").read_text())["test"]
    assert float(re.search(r"test loss (\S+)", said)[1]) == pytest.approx(scores["loss"], rel=2e-3)
    assert (ported / "weights.safetensors").read_bytes() == weights
    run([TOOLS / "ruff", "check", "--isolated", "--no-cache", "train.py"], cwd=ported)


def untrained(layers=LAYERS, **experiment):
    """A run of 40 examples that has no files, which is enough to write its recipe."""
    study = resolve_study(tiny_study(layers=layers, **experiment), Path("study.yaml"))
    counts = {"train": (20, 12, 8), "validation": (2, 2, 2), "test": (2, 2, 2)}
    manifest = Manifest(classes=("a", "b", "c"), shape=(8, 8, 3), class_counts=counts)
    return TrainedModel(Path("absent"), study.configs[0], manifest, "paddle", 5, None, None, None)


def script_of(model, target="keras", prefix=""):
    tensors = {prefix + name: (name,) for name in model.graph.parameters}
    arguments = (Argument(name="x", role="inputs"),)
    return train_script(model, Summary(target=target, arguments=arguments, tensors=tensors), Path())


def names_in(text, monkeypatch):
    """Run a Keras script's definitions, with stand-ins for the modules that it imports."""
    for module in ("keras", "tensorflow", "model"):
        monkeypatch.setitem(sys.modules, module, MagicMock())
    exec(text, names := {"__name__": "train", "__file__": "train.py"})
    return names


@pytest.mark.parametrize("target", ENVIRONMENTS)
@pytest.mark.parametrize("options", [{"shuffle": False}, EVERYTHING | {"micro_batches": 2}])
def test_a_script_passes_ruff(tmp_path, target, options):
    (tmp_path / "train.py").write_text(script_of(untrained(**options), target)[0], "utf-8")
    for command in ("format", "check"):
        run([TOOLS / "ruff", command, "--isolated", "--no-cache", "train.py"], cwd=tmp_path)


def test_a_script_has_only_what_its_recipe_needs():
    text, _ = script_of(untrained(shuffle=False, optimizer={"name": "sgd", "lr": 0.1}))
    assert not re.findall(
        r"class |hashlib|augment|GROUPS|learning_rate|validation|average\b(?!\()", text
    )


def test_a_script_makes_the_runs_own_batches(monkeypatch):
    model, rng = untrained(**EVERYTHING), np.random.default_rng(0)
    images = rng.integers(0, 256, (40, 8, 8, 3), np.uint8)
    labels = np.repeat([0, 1, 2], [20, 12, 8])
    config, placement = model.config, WorkerPlacement(device="cpu", threads=1)
    spec = network_spec(config, model.manifest, model.graph, placement)
    examples = Examples({"inputs": images, "labels": labels})
    own = Batches(examples, Preprocessing.of(config), config.experiment, spec, model.seed)

    batches = names_in(script_of(model)[0], monkeypatch)["batches"]
    made = list(batches({"images": images, "labels": labels}, 5))
    assert [len(batch["labels"]) for batch in made] == [16, 16, 8, 16, 16]
    for step, batch in enumerate(made):
        expected = own.at(step).fields
        np.testing.assert_allclose(batch["images"], expected["inputs"], atol=1e-5)
        weights = batch["partner_weights"] / len(batch["labels"])
        np.testing.assert_allclose(weights, expected["mixup/weights"], rtol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ({"name": "linear", "steps": 4, "floor": 0.5}, [2, 1.75, 1.5, 1.25, 1, 1]),
        ({"name": "cosine", "steps": 2, "warmup": 2}, [1, 1, 0, 0, 0, 0]),
        ({"name": "step", "at": [1, {"epochs": 1}], "rate": 0.5}, [2, 1, 1, 0.5, 0.5, 0.5]),
        ({"name": "exponential", "steps": 2, "rate": 0.25}, [2, 1, 0.5, 0.25, 0.125, 0.0625]),
        ({"name": "exponential", "steps": 4, "rate": 0.5, "staircase": True}, [2, 2, 2, 2, 1, 1]),
    ],
)
def test_a_script_follows_its_schedule(monkeypatch, schedule, rates):
    text, _ = script_of(untrained(optimizer={"name": "sgd", "lr": 2, "schedule": schedule}))
    learning_rate = names_in(text, monkeypatch)["learning_rate"]
    assert [learning_rate(step) for step in range(6)] == pytest.approx(rates)


def test_a_tensor_finds_its_group_whatever_its_name_holds(monkeypatch):
    prefix = "'\"\n[a]{b}*"
    group_of = names_in(script_of(untrained(**EVERYTHING), prefix=prefix)[0], monkeypatch)[
        "group_of"
    ]
    groups = [group_of(prefix + name) for name in ("head.bias", "stem.bias", "stem.weight")]
    assert groups == ["head", "no decay", "default"]


def test_many_blocks_need_few_patterns():
    parts = ("norm.weight", "norm.bias", "dense.bias")
    wanted = [f"blocks.{n}.{part}" for n in range(12) for part in parts]
    others = [f"blocks.{n}.dense.weight" for n in range(12)]
    patterns = patterns_for(wanted, others)
    assert len(patterns) == 2
    assert [n for n in wanted + others if any(fnmatchcase(n, p) for p in patterns)] == wanted


def test_notes_name_what_a_script_leaves_out():
    layers = ["flatten", {"dropout": {"rate": 0.5}}, {"dense": {"units": "classes"}}]
    options = {"precision": "mixed_bfloat16", "distribute": {"workers": 2}, "micro_batches": 2}
    notes = "\n".join(script_of(untrained(layers, **options))[1])
    for word in ("--data", "dropout", "precision:", "distribute:", "micro_batches:"):
        assert word in notes


def test_a_model_that_is_all_frozen_has_no_recipe():
    with pytest.raises(CrosstrainError, match=r"experiments\.base\.freeze: .* no trainable tensor"):
        check_recipe(untrained(freeze=["*"], epochs=0))
