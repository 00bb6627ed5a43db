"""From an experiment to its graph, its starting weights, and what a backend builds."""

from crosstrain.backends.api import Group, NetworkSpec
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, Graph, Input
from crosstrain.graph.operations import BATCH, describe_shape
from crosstrain.locks import hold
from crosstrain.models.model import build_graph, matching
from crosstrain.models.pretrained import pretrained_backbones
from crosstrain.models.weights import Tensors, initial_value, read_weights
from crosstrain.objectives import objective_of
from crosstrain.results.records import Manifest, Placement
from crosstrain.study.schema import Setup


def graph_of(setup: Setup, manifest: Manifest) -> Graph:
    experiment, place = setup.experiment, f"models.{setup.experiment.model}"
    shape, outputs = manifest.shape, objective_of(experiment, manifest).outputs
    if experiment.input.size and manifest.has_images:
        shape = (*experiment.input.size, shape[2])
    source = Input(INPUTS, (BATCH, *shape), "float", "image" if manifest.has_images else "features")
    frozen = matching(setup.model, experiment.freeze, f"{setup.place}.freeze")
    graph = build_graph(setup.model, source, outputs, frozen, place)
    if graph.out_shape != (outputs,):
        raise CrosstrainError(
            f"{place}: its last layer, {graph.nodes[-1].layer}, gives the shape "
            f'{describe_shape(graph.out_shape)}, but the dataset "{experiment.dataset}" has '
            f"{outputs} classes; end it with `dense: {{units: classes}}`"
        )
    return graph


def optimizer_groups(setup: Setup, graph: Graph) -> tuple[Group, ...]:
    """The experiment's own optimizer is first, with the tensors that no group takes."""
    optimizer, left = setup.experiment.optimizer, list(graph.trainable)
    groups = []
    for glob, other in optimizer.groups.items():
        layers = matching(setup.model, [glob], f"{setup.place}.optimizer.groups")
        groups.append(Group(other, tuple(n for n in left if graph.parameters[n].layer in layers)))
        left = [name for name in left if name not in groups[-1].tensors]
    return (Group(optimizer, tuple(left)), *groups)


def network_spec(
    setup: Setup, manifest: Manifest, graph: Graph, placement: Placement
) -> NetworkSpec:
    execution = setup.experiment.execution
    return NetworkSpec(
        graph,
        objective_of(setup.experiment, manifest),
        optimizer_groups(setup, graph),
        execution.preset,
        setup.experiment.precision,
        placement.device,
        placement.threads,
        execution.is_compiled,
        execution.deterministic,
    )


def given_weights(setup: Setup, graph: Graph) -> Tensors:
    """Read weights from the experiment's `weights`, and then from pretrained backbones."""
    weights: Tensors = {}
    if source := setup.experiment.weights:
        skipped = matching(setup.model, source.skip, f"{setup.place}.weights.skip")
        wanted = [each for each in graph.parameters.values() if each.layer not in skipped]
        try:
            weights = read_weights(source.file, wanted)
        except CrosstrainError as error:
            raise CrosstrainError(
                f"{setup.place}.weights: {error}\n"
                "To start some layers afresh, list them: `weights: {file: ..., skip: [layer]}`."
            ) from None
    for backbone in pretrained_backbones(setup.model):
        hold(backbone.file)
        inside = (each for each in graph.parameters.values() if each.layer in backbone.layers)
        wanted = [each for each in inside if each.name not in weights]
        weights |= read_weights(backbone.file, wanted, prefix=f"{backbone.name}.")
    return weights


def starting_weights(setup: Setup, graph: Graph, seed: int) -> Tensors:
    given = given_weights(setup, graph)
    return {
        name: given[name] if name in given else initial_value(parameter, seed)
        for name, parameter in graph.parameters.items()
    }
