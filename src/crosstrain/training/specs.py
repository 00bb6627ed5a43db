"""From an experiment to what a backend builds."""

from crosstrain.backends.api import Group, NetworkSpec
from crosstrain.models.graph import Graph
from crosstrain.models.names import matching
from crosstrain.results.records import Placement
from crosstrain.study.schema import Setup


def optimizer_groups(setup: Setup, graph: Graph) -> tuple[Group, ...]:
    """The experiment's own optimizer first, with the tensors that no group takes."""
    optimizer, left = setup.experiment.optimizer, list(graph.trainable)
    groups = []
    for glob, other in optimizer.groups.items():
        layers = matching(setup.model, [glob], f"{setup.place}.optimizer.groups")
        groups.append(Group(other, tuple(n for n in left if graph.tensors[n].node.name in layers)))
        left = [name for name in left if name not in groups[-1].tensors]
    return (Group(optimizer, tuple(left)), *groups)


def network_spec(setup: Setup, graph: Graph, placement: Placement, *, trains: bool) -> NetworkSpec:
    execution = setup.experiment.execution
    return NetworkSpec(
        graph,
        optimizer_groups(setup, graph) if trains else (),
        execution.preset,
        setup.experiment.precision,
        placement.device,
        placement.threads,
        execution.xla,
    )


def describe_rewrites(spec: NetworkSpec) -> tuple[str, ...]:
    rewritten = spec.nodes != spec.graph.nodes
    return ("max-pools moved ahead of bias and ReLU",) if rewritten else ()
