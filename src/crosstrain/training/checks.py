"""Find what is wrong with an experiment once its data is known, before anything trains."""

import psutil

from crosstrain.errors import CrosstrainError
from crosstrain.model.graph import Graph, build_graph
from crosstrain.model.weights import given_weights
from crosstrain.study.records import Manifest
from crosstrain.study.schema import Setup
from crosstrain.training.blueprints import optimizer_groups
from crosstrain.training.resuming import given_checkpoint
from crosstrain.training.schedules import Course


def check_experiment(setup: Setup, manifest: Manifest, *, with_files: bool = True) -> None:
    _check_input(setup, manifest)
    graph, experiment = build_graph(setup, manifest), setup.experiment
    course = Course(experiment, manifest.count("train"))
    if course.total_steps and not graph.trainable:
        raise CrosstrainError(
            f"{setup.place}: no tensor is left to train; to score weights as they are, set "
            "`epochs: 0`"
        )
    if experiment.cache_features:
        _check_feature_cache(setup, graph)
    if experiment.distribute.launcher == "local":
        _check_memory(setup, graph)
    if with_files:
        given_checkpoint(setup, graph, optimizer_groups(setup, graph), course)
        given_weights(setup, graph)


def _check_input(setup: Setup, manifest: Manifest) -> None:
    options, augment, channels = (
        setup.experiment.input,
        setup.experiment.augment,
        manifest.shape[-1],
    )
    is_image = len(manifest.shape) == 3
    for key, values in (("mean", options.mean), ("std", options.std)):
        if values is not None and len(values) not in (1, channels):
            raise CrosstrainError(
                f"{setup.place}.input.{key}: {len(values)} values, but the data has {channels} "
                + ("channel(s)" if is_image else "features")
            )
    if not is_image and (options.size or augment.flip or augment.crop):
        key = "input.size" if options.size else "augment"
        raise CrosstrainError(f"{setup.place}.{key}: needs images, and the data is feature vectors")
    if is_image and augment.crop > max(manifest.shape[:2]):
        raise CrosstrainError(f"{setup.place}.augment.crop: is larger than the images")


def _check_feature_cache(setup: Setup, graph: Graph) -> None:
    augment, place = setup.experiment.augment, f"{setup.place}.cache_features"
    if augment.flip or augment.crop:
        raise CrosstrainError(f"{place}: `augment` makes the features differ from step to step")
    if not graph.split_frozen_prefix()[0].tensors:
        raise CrosstrainError(
            f"{place}: the model must start with frozen layers, ahead of any dropout; see `freeze`"
        )


def _check_memory(setup: Setup, graph: Graph) -> None:
    slots = sum(
        len(group.slots) * graph.tensors[name].size
        for group in optimizer_groups(setup, graph)
        for name in group.tensors
    )
    # Weights, gradients and optimizer state, each four bytes. A real run needs more than this.
    needed = 4 * (graph.parameters + graph.trainable_parameters + slots)
    if needed > (memory := psutil.virtual_memory().total):
        raise CrosstrainError(
            f"models.{setup.experiment.model}: its {graph.parameters:,} parameters need at least "
            f"{needed / 2**30:,.0f} GiB of memory to train, and this machine has "
            f"{memory / 2**30:,.0f} GiB"
        )
