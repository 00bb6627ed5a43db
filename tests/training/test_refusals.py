"""What the check refuses before training: recipes that do not apply, and undividable batches."""

from dataclasses import replace
from pathlib import Path

import pytest
from harness.support import tiny_study

from crosstrain.errors import CrosstrainError
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import OUTPUTS, OWN_LOSS, Scope
from crosstrain.results.records import Manifest
from crosstrain.stages import check
from crosstrain.study.loading import resolve_study
from crosstrain.training.specs import graph_of

COUNTS = {"train": (20, 20), "test": (5, 5)}
IMAGES = Manifest(classes=("a", "b"), shape=(8, 8, 1), class_counts=COUNTS)
VECTORS = IMAGES.model_copy(update={"shape": (5,)})
LAYERS = ["flatten", {"dense": {"units": 2}}]


def checked(manifest=IMAGES, change=lambda graph: graph, **experiment):
    study = tiny_study(layers=LAYERS, **experiment)
    config = resolve_study(study, Path("study.yaml")).configs[0]
    study["experiments"]["base"].pop("loss", None)
    graph = graph_of(resolve_study(study, Path("study.yaml")).configs[0], manifest)
    check.check_experiment(config, manifest, change(graph))


def mixing(graph):
    last = replace(graph.nodes[-1], tags=("mixes",), scope=Scope(line="model.py:7"))
    return replace(graph, nodes=(*graph.nodes[:-1], last))


def with_root_of_a_sum(graph):
    builder = Builder()
    outputs = builder.copy(graph)[graph.outputs[OUTPUTS]]
    loss = builder.sqrt(builder.batch_sum(outputs, axes=(0, 1)))
    return builder.finish({OUTPUTS: outputs, OWN_LOSS: loss})


@pytest.mark.parametrize("recipe", [{"keep": "best"}, {"patience": 2}])
def test_the_test_split_never_chooses_an_epoch(recipe):
    with pytest.raises(CrosstrainError, match=rf"\.{next(iter(recipe))}: needs a validation split"):
        checked(**recipe)
    checked(IMAGES.model_copy(update={"class_counts": COUNTS | {"validation": (2, 2)}}), **recipe)


def test_feature_vectors_can_be_mixed_but_not_cropped():
    checked(VECTORS, augment={"mixup": 0.2})
    with pytest.raises(CrosstrainError, match="augment: needs images"):
        checked(VECTORS, augment={"resized_crop": [0.5, 1]})


def test_mixup_is_refused_where_labels_cannot_be_mixed():
    targets = VECTORS.model_copy(update={"classes": (), "targets": ("x", "y")})
    with pytest.raises(CrosstrainError, match=r"augment\.mixup: .* not for regression"):
        checked(targets, objective="regression", augment={"mixup": 0.2})
    with pytest.raises(CrosstrainError, match=r"augment\.mixup: .* your own loss"):
        checked(loss="paddle.nn:CrossEntropyLoss", augment={"mixup": 0.2})


@pytest.mark.parametrize("augment", [{"mixup": 1}, {"resized_crop": [0.5, 1]}])
def test_augmented_features_are_not_cached(augment):
    with pytest.raises(CrosstrainError, match="cache_features: `augment` makes"):
        checked(augment=augment, cache_features=True)


@pytest.mark.parametrize(
    ("key", "experiment"),
    [
        ("micro_batches", {"micro_batches": 2}),
        ("workers", {"distribute": {"workers": 2}}),
        ("workers", {"distribute": {"workers": "auto"}, "execution": {"resources": {"gpu": 2}}}),
    ],
)
def test_a_model_that_mixes_examples_is_not_divided(key, experiment):
    with pytest.raises(CrosstrainError, match=rf"\.{key}: `\w+` at model\.py:7 mixes the examples"):
        checked(change=mixing, **experiment)


def test_workers_that_each_take_a_whole_batch_may_mix_its_examples(monkeypatch):
    monkeypatch.setattr(check, "visible_gpus", lambda: ["one"])
    checked(change=mixing, distribute={"workers": "auto"})
    checked(change=mixing, distribute={"workers": 2, "strategy": "parameter_server"})


def test_a_loss_that_is_no_mean_takes_workers_but_no_micro_batches():
    checked(change=with_root_of_a_sum, distribute={"workers": 2})
    with pytest.raises(CrosstrainError, match=r"micro_batches: because of `sqrt` .* not a mean"):
        checked(change=with_root_of_a_sum, micro_batches=2)
