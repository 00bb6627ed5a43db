"""From an experiment to its graph, its starting weights, and what a backend builds."""

from pathlib import Path

from crosstrain.backends.api import Group, NetworkSpec
from crosstrain.data.roles import model_input
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Graph
from crosstrain.graph.operations import describe_shape
from crosstrain.locks import hold
from crosstrain.models.layer import Importer
from crosstrain.models.model import build_graph, matching, matching_tensors
from crosstrain.models.pretrained import pretrained_backbones
from crosstrain.models.weights import Tensors, initial_value, read_weights
from crosstrain.objectives import objective_of
from crosstrain.results.layout import ModelFiles
from crosstrain.results.records import ImportRecord, Manifest, WorkerPlacement
from crosstrain.study.schema import ExperimentConfig


def graph_of(
    config: ExperimentConfig, manifest: Manifest, importer: Importer | None = None
) -> Graph:
    experiment, place = config.experiment, f"models.{config.experiment.model}"
    source, objective = model_input(config, manifest), objective_of(experiment, manifest)
    is_padded = bool(manifest.vocabulary and manifest.vocabulary.padding is not None)
    frozen = matching(config.model, experiment.freeze, f"{config.place}.freeze")
    graph = build_graph(config.model, source, objective.outputs, frozen, place, importer, is_padded)
    matching_tensors(config.model, graph, experiment.freeze, f"{config.place}.freeze")
    if needed := objective.misfit(graph.out_shape):
        raise CrosstrainError(
            f"{place}: its last layer, {graph.last_layer}, gives the shape "
            f'{describe_shape(graph.out_shape)}, but the dataset "{experiment.dataset}" '
            f"has {needed}"
        )
    return graph


def optimizer_groups(config: ExperimentConfig, graph: Graph) -> tuple[Group, ...]:
    """The experiment's own optimizer is first, with the tensors that no group takes."""
    optimizer, left = config.experiment.optimizer, list(graph.trainable)
    groups = []
    for glob, other in optimizer.groups.items():
        own = matching_tensors(config.model, graph, [glob], f"{config.place}.optimizer.groups")
        groups.append(Group(other, tuple(name for name in left if name in own)))
        left = [name for name in left if name not in groups[-1].tensors]
    return tuple(
        part for each in (Group(optimizer, tuple(left)), *groups) for part in _by_decay(each, graph)
    )


def _by_decay(group: Group, graph: Graph) -> tuple[Group, ...]:
    """The tensors that are not to decay become a group of their own."""
    if getattr(group.optimizer, "weight_decay_on", "all") == "all":
        return (group,)
    matrices = tuple(name for name in group.tensors if len(graph.parameters[name].shape) > 1)
    others = tuple(name for name in group.tensors if name not in matrices)
    undecayed = group.optimizer.model_copy(update={"weight_decay": 0.0})
    return Group(group.optimizer, matrices), Group(undecayed, others)


def network_spec(
    config: ExperimentConfig, manifest: Manifest, graph: Graph, placement: WorkerPlacement
) -> NetworkSpec:
    experiment, execution = config.experiment, config.experiment.execution
    # From the study, so that parity's one worker checks the rewrites that will train.
    shares = experiment.micro_batches * experiment.distribute.shares
    return NetworkSpec(
        graph,
        objective_of(experiment, manifest),
        optimizer_groups(config, graph),
        execution.preset,
        experiment.precision,
        placement.device,
        placement.threads,
        execution.is_compiled,
        execution.deterministic,
        experiment.micro_batches > 1,
        -(-experiment.batch_size // shares),
        experiment.ema,
    )


def given_weights(config: ExperimentConfig, graph: Graph) -> Tensors:
    """Read weights from the experiment's `weights`, and then from pretrained backbones."""
    weights: Tensors = {}
    if source := config.experiment.weights:
        skipped = matching_tensors(config.model, graph, source.skip, f"{config.place}.weights.skip")
        wanted = [each for each in graph.parameters.values() if each.name not in skipped]
        try:
            # The user's own file of an imported model's weights lacks the layer's name.
            weights = read_weights(source.file, wanted, prefix=f"{next(iter(graph.imports), '')}.")
        except CrosstrainError as error:
            raise CrosstrainError(
                f"{config.place}.weights: {error}\n"
                "To start some layers afresh, list them: `weights: {file: ..., skip: [layer]}`."
            ) from None
    for backbone in pretrained_backbones(config.model):
        hold(backbone.file)
        inside = (each for each in graph.parameters.values() if each.layer in backbone.layers)
        wanted = [each for each in inside if each.name not in weights]
        weights |= read_weights(backbone.file, wanted, prefix=f"{backbone.name}.")
    return weights


def starting_weights(
    config: ExperimentConfig, graph: Graph, seed: int, stored_at: Path | None = None
) -> Tensors:
    """`stored_at` is the graph's file, beside which an import left its own starting weights."""
    given = given_weights(config, graph)
    if graph.imports and stored_at:
        files, parameters = ModelFiles(stored_at.parent), graph.parameters.values()
        wanted = [
            p for p in parameters if p.init.distribution == "imported" and p.name not in given
        ]
        given |= read_weights(files.weights(ImportRecord.read(files.record).weights[seed]), wanted)
    return {
        name: given[name] if name in given else initial_value(parameter, seed)
        for name, parameter in graph.parameters.items()
    }


def starting_files(config: ExperimentConfig) -> list[tuple[str, Path]]:
    """List the local files that an experiment starts from, each with its place in the study."""
    experiment = config.experiment
    files = [
        (f"{config.place}.weights", experiment.weights.file if experiment.weights else None),
        (f"{config.place}.resume_from", experiment.resume_from),
        *((f"models.{experiment.model}", b.local_file) for b in pretrained_backbones(config.model)),
    ]
    return [(place, file) for place, file in files if file]
