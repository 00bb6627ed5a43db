import copy
import json
from pathlib import Path

import pytest
from harness.support import REPOSITORY, tiny_study

from crosstrain.errors import CrosstrainError
from crosstrain.results.records import as_written
from crosstrain.study.loading import load_study, resolve_study
from crosstrain.study.schema import ExperimentConfig
from crosstrain.study.sweeps import set_value

BUNDLED = sorted((REPOSITORY / "config").rglob("*.yaml"))


def resolve(changes=(), **experiments):
    study = copy.deepcopy(tiny_study(frameworks=("tensorflow", "paddle")))
    study["experiments"] |= experiments
    for key, value in dict(changes).items():
        set_value(study, key, value, key)
    return {config.name: config for config in resolve_study(study, Path("study.yaml")).configs}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("seed", [0], 'seed: unknown key; did you mean "seeds"?'),
        ("seeds", [1, 1], "seeds: a seed is listed twice"),
        ("seeds", [], "seeds: cannot be empty"),
        ("frameworks", ["tensorflw"], 'frameworks[0]: unknown framework "tensorflw"; did you mean'),
        ("name", "../up", "name: a name becomes a folder"),
        ("datasets.toy.idx", "x", "datasets.toy: give exactly one of"),
        ("experiments.base.optimiser", {}, 'base.optimiser: unknown key; did you mean "optimizer"'),
        ("experiments.base.optimizer.name", "adamm", 'optimizer.name: unknown name "adamm"; did'),
        ("experiments.base.optimizer.momentum", 0.9, "base.optimizer.momentum: unknown key"),
        ("experiments.base.optimizer.lr", -1, "base.optimizer.lr: should be greater than or"),
        ("experiments.base.optimizer.lr", float("nan"), "base.optimizer.lr: should be a finite"),
        ("experiments.base.optimizer", {"name": "sgd"}, "base.optimizer.lr: this key is required"),
        ("experiments.base.epochs", True, "base.epochs: expected a number, not true"),
        ("experiments.base.batch_size", 1.5, "base.batch_size: should be a valid integer"),
        ("experiments.base.model", "nett", 'base.model: "nett" is not in this study; did you'),
        ("experiments.base.frameworks", ["jax"], 'base.frameworks: "jax" is not in this study'),
        ("experiments.base.extends", "base", "cycle: base -> base"),
        ("experiments.base.checkpoint_every", 0, "base.checkpoint_every: must be more than zero"),
        ("experiments.base.checkpoint_every", {"epoch": 1}, "every.epoch: unknown key; did you"),
        ("experiments.base.sweep", {"optimizer.lrr": [1]}, "optimizer.lrr: unknown key; did you"),
        ("experiments.base.sweep", {"model.conv9.filters": [1]}, 'no layer is named "conv9"'),
        ("experiments.base.sweep", {"batch_size": [8, 0]}, "base,batch_size=0.batch_size: should"),
        ("experiments.base.sweep", {"epochs": [0] * 101, "max_steps": [0] * 100}, "the limit is"),
        (
            "models.net.layers.1",
            "rellu",
            'net.layers[1]: unknown layer "rellu"; did you mean "relu"',
        ),
        ("models.net.layers.1", "dense", "net.layers[1].dense.units: this key is required"),
        ("models.net.layers.0.conv.filter", 1, "layers[0].conv.filter: unknown key; did you mean"),
        ("models.net.layers.0.conv.padding", "full", "padding: expected valid, same or a number"),
        ("models.net.layers.0.conv.init", {"norml": 1}, "conv.init.norml: unknown key; did you"),
        ("models.net.layers.0.kernel", 3, "check the indentation"),
    ],
)
def test_a_mistake_is_named_with_its_place(key, value, message):
    with pytest.raises(CrosstrainError) as caught:
        resolve({key: value})
    assert message in str(caught.value)


def test_extends_merges_mappings_replaces_lists_and_removes_nulls():
    base = {"experiments.base.freeze": ["a", "b"], "experiments.base.optimizer.epsilon": 0.1}
    child = {"extends": "base", "freeze": ["c"], "optimizer": {"name": "sgd", "epsilon": None}}
    configs = resolve(base, child=child, grandchild={"extends": "child", "epochs": 7})
    experiment = configs["grandchild"].experiment
    assert (experiment.optimizer.name, experiment.optimizer.lr) == ("sgd", 0.01)
    assert (experiment.freeze, experiment.epochs, experiment.batch_size) == (("c",), 7, 16)
    assert configs["base"].experiment.optimizer.epsilon == 0.1


def test_a_sweep_names_each_combination_with_its_keys_sorted():
    sweep = {"optimizer.lr": [0.1, 1e-5], "batch_size": [64]}
    configs = resolve(grid={"extends": "base", "sweep": [sweep, {"epochs": [9]}, sweep]})
    assert list(configs)[1:] == [
        "grid,batch_size=64,optimizer.lr=0.1",
        "grid,batch_size=64,optimizer.lr=1e-05",
        "grid,epochs=9",
    ]
    assert configs["grid,batch_size=64,optimizer.lr=1e-05"].experiment.optimizer.lr == 1e-5
    assert configs["grid,epochs=9"].experiment.batch_size == 16


def test_a_sweep_reaches_layers_and_dataset_options_of_its_own_experiments_only():
    sweep = {"model.conv1.filters": [5], "dataset.limit.train": [10]}
    base, swept = resolve(grid={"extends": "base", "sweep": sweep}).values()
    assert (swept.model.layers[0].conv.filters, swept.dataset.limit.train) == (5, 10)
    assert (base.model.layers[0].conv.filters, base.dataset.limit.train) == (4, None)


def test_a_batch_size_per_worker_grows_with_the_workers():
    weak = {"extends": "base", "batch_size_per_worker": 8, "sweep": {"distribute.workers": [1, 3]}}
    assert [each.experiment.batch_size for each in resolve(weak=weak).values()] == [16, 8, 24]


@pytest.mark.parametrize("file", BUNDLED, ids=lambda file: file.name)
def test_a_bundled_study_is_valid_and_survives_being_stored(file):
    for config in load_study(file).configs:
        assert ExperimentConfig.model_validate_json(json.dumps(as_written(config))) == config
