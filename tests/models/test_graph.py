from pathlib import Path

import numpy as np
import pytest
from harness.support import REPOSITORY, tiny_study
from safetensors.numpy import save_file
from scipy import stats

from crosstrain.errors import CrosstrainError
from crosstrain.models.model import Model
from crosstrain.results.records import Manifest
from crosstrain.stages.check import check_experiment
from crosstrain.study.loading import load_study, resolve_study
from crosstrain.training.specs import graph_of, starting_weights

HEAD = ["flatten", {"dense": {"units": "classes"}}]


def manifest(shape=(8, 8, 1), classes=10):
    counts = {"train": (5,) * classes, "test": (1,) * classes}
    return Manifest(classes=tuple(map(str, range(classes))), shape=shape, class_counts=counts)


def config_of(layers=None, **experiment):
    return resolve_study(tiny_study(layers=layers, **experiment), Path("study.yaml")).configs[0]


def weights_of(config, seed=0, **data):
    return starting_weights(config, graph_of(config, manifest(**data)), seed)


@pytest.mark.parametrize(
    ("study", "shape", "parameters"),
    [
        ("pool-cnn", (28, 28, 1), 33_580),
        ("convnet", (28, 28, 1), 836_522),
        ("lenet", (28, 28, 1), 3_274_634),
        ("simplecnn", (32, 32, 3), 2_210_112),
        # timm's 25,557,032, with a head for 10 classes in place of 1,000.
        ("transfer", (32, 32, 3), 25_557_032 - 2049 * 990),
    ],
)
def test_workloads_have_the_parameters_of_their_originals(study, shape, parameters):
    config = load_study(REPOSITORY / f"config/studies/{study}.yaml").configs[0]
    assert graph_of(config, manifest(shape)).parameter_count == parameters


def test_unnamed_layers_are_counted_by_kind_depth_first():
    conv = {"conv": {"filters": 1, "kernel": 1}}
    named = {"conv": {"filters": 1, "kernel": 1, "name": "own"}}
    block = {"residual": {"shortcut": [conv], "layers": [named, conv, "relu"]}}
    graph = graph_of(config_of([conv, block, conv, *HEAD]), manifest())
    names = "conv1 own conv2 relu1 conv3 residual1 conv4 flatten1 dense1"
    assert list(graph.layer_outputs) == names.split()


def test_flops_leave_out_the_gradients_that_nothing_needs():
    conv, dense = 2 * 6 * 6 * 4 * 9, 2 * 36 * 10
    assert graph_of(config_of(), manifest()).training_flops == 2 * conv + 3 * dense
    assert graph_of(config_of(freeze=["conv1"]), manifest()).training_flops == conv + 2 * dense


@pytest.mark.parametrize(
    ("layers", "experiment", "message"),
    [
        (
            [{"conv": {"filters": 2, "kernel": 9}}, *HEAD],
            {},
            "layers[0]: conv1 gets the shape 8×8×1",
        ),
        ([{"dense": {"units": 10}}], {}, "put flatten or global_avg_pool before it"),
        (["flatten", {"max_pool": {"size": 2}}], {}, "layers[1]: max_pool1 gets the shape 64"),
        (["flatten", {"dense": {"units": 7}}], {}, "has 10 classes"),
        ([{"conv": {"filters": 2, "kernel": 1, "groups": 2}}, *HEAD], {}, "2 groups must divide"),
        ([{"residual": {"layers": [{"max_pool": {"size": 2}}]}}, *HEAD], {}, "cannot be added"),
        ([{"relu": {"name": "dense1"}}, *HEAD], {}, 'two layers are named "dense1"'),
        (["flatten", {"dense": {"units": 10**10}}, *HEAD], {}, "GiB of memory"),
        (None, {"freeze": ["conv2"]}, 'freeze: "conv2" matches no layer; did you mean "conv1"?'),
        (None, {"freeze": ["*"]}, "no tensor is left to train"),
        (None, {"input": {"mean": [0, 0, 0]}}, "input.mean: 3 values, but the data has 1"),
        (None, {"cache_features": True}, "must start with frozen layers"),
        (None, {"cache_features": True, "freeze": "conv1", "augment": {"flip": True}}, "`augment`"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_place(layers, experiment, message):
    with pytest.raises(CrosstrainError) as caught:
        config = config_of(layers, **experiment)
        check_experiment(config, manifest(), graph_of(config, manifest()))
    assert message in str(caught.value)


def truncated(deviation_after_cut):
    return stats.truncnorm(-2, 2, scale=deviation_after_cut / stats.truncnorm(-2, 2).std())


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ("glorot_uniform", stats.uniform(-((6 / 1728) ** 0.5), 2 * (6 / 1728) ** 0.5)),
        ("he_normal", truncated((2 / 576) ** 0.5)),
        ({"normal": 0.3}, stats.norm(scale=0.3)),
        ({"truncated_normal": 0.1}, stats.truncnorm(-2, 2, scale=0.1)),
        ({"variance_scaling": {"scale": 2, "mode": "fan_avg"}}, truncated((2 / 864) ** 0.5)),
        ({"variance_scaling": {"scale": 3, "mode": "fan_out"}}, truncated((3 / 1152) ** 0.5)),
    ],
)
def test_fresh_weights_follow_their_distribution(init, expected):
    config = config_of([{"conv": {"filters": 128, "kernel": 3, "init": init}}, "batch_norm", *HEAD])
    weights = weights_of(config, shape=(3, 3, 64))
    assert stats.kstest(weights["conv1.weight"].ravel(), expected.cdf).pvalue > 0.01
    starts = {name.partition(".")[2]: set(v) for name, v in weights.items() if "norm" in name}
    assert starts == {"weight": {1}, "bias": {0}, "running_mean": {0}, "running_var": {1}}
    assert not weights["conv1.bias"].any()


def test_skipped_layers_start_afresh_and_the_rest_come_from_the_file(tmp_path):
    other = weights_of(config_of(), seed=1, classes=3)
    save_file(other, tmp_path / "w.safetensors")
    weights = weights_of(config_of(weights={"file": str(tmp_path / "w.safetensors"), "skip": "d*"}))
    np.testing.assert_array_equal(weights["conv1.weight"], other["conv1.weight"])
    np.testing.assert_array_equal(
        weights["dense1.weight"], weights_of(config_of())["dense1.weight"]
    )


def test_a_missing_or_misshapen_tensor_is_named(tmp_path):
    stored = weights_of(config_of(), classes=3)
    del stored["conv1.bias"]
    save_file(stored, tmp_path / "w.safetensors")
    with pytest.raises(CrosstrainError) as caught:
        weights_of(config_of(weights=str(tmp_path / "w.safetensors")))
    assert '"conv1.bias" is missing' in str(caught.value)
    assert '"dense1.weight" has the shape 3×36, but the model needs 10×36' in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "advice"),
    [("softmax", "leave it out"), ("selu", "import it"), ("rellu", 'did you mean "relu"')],
)
def test_an_unknown_layer_is_taken_for_a_typo_only_when_it_is_one(kind, advice):
    with pytest.raises(ValueError, match=advice):
        Model.model_validate({"layers": ["flatten", kind]})
