"""Make one piece of a model's graph from an import's two traces."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from crosstrain.data.roles import graph_input
from crosstrain.errors import CrosstrainError
from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import INPUTS, OUTPUTS, PENALTY, Graph, Node
from crosstrain.graph.operations import NORMS, order_of
from crosstrain.graph.rewrites.modes import for_evaluation, on_stored_statistics
from crosstrain.importers.input_spec import GIVEN, InputSpec
from crosstrain.models.layer import LAYOUT, LayerBuilder, as_float32
from crosstrain.models.layers.imported import Imported
from crosstrain.results.records import Manifest
from crosstrain.study.schema import ExperimentConfig

_SHAPING = ("identity", "reshape", "transpose")
# Some kernels take these as float32, so parity needs all frameworks to have them so.
_FLOAT32_ATTRIBUTES = {"leaky_relu": "slope", **dict.fromkeys((*NORMS, "group_norm"), "epsilon")}


def _last_nodes(graph: Graph) -> list[Node]:
    """List the node that makes the output, and then those that only shape it."""
    found, value = list[Node](), graph.outputs[OUTPUTS]
    while node := graph.producers.get(value):
        found.insert(0, node)
        if node.op not in _SHAPING:
            break
        value = node.inputs[0]
    return found


def with_logits(graph: Graph, is_multi_label: bool) -> Graph:
    """Take the output from before a last softmax, or sigmoid, since the loss takes logits."""
    if not (nodes := _last_nodes(graph)) or nodes[0].op not in (
        "softmax",
        "log_softmax",
        "sigmoid",
    ):
        return graph
    if is_multi_label and nodes[0].op != "sigmoid":
        raise CrosstrainError(
            "it ends in a softmax, and an example may have several labels; leave the softmax out"
        )
    if nodes[0].op == "sigmoid" and not is_multi_label:
        raise CrosstrainError(
            "it ends in a sigmoid, and classification takes one logit for each class; leave the "
            "sigmoid out"
        )
    if not graph.figures:
        last = nodes[0]
        plain = rewritten(graph, lambda _, e, names: names[e.inputs[0]] if e is last else None)
        return with_logits(plain, is_multi_label)
    # The user's own figures still get what the model returns.
    builder = Builder()
    names = builder.copy(graph)
    x = names[nodes[0].inputs[0]]
    for node in nodes[1:]:
        x = builder.node(node.op, x, **node.attributes)
    outputs = {label: names[value] for label, value in graph.outputs.items()}
    return with_logits(builder.finish(outputs | {OUTPUTS: x}), is_multi_label)


def frozen(graph: Graph, tensors: Collection[str]) -> Graph:
    """As in any other layer, a frozen batch norm uses its stored statistics."""

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> tuple[str, ...] | None:
        if node.op != "batch_norm_training" or not set(tensors) & {node.inputs[1], node.inputs[3]}:
            return None
        return on_stored_statistics(builder, node, names)

    graph = rewritten(graph.with_frozen(tensors), rule)
    return replace(graph, updates={n: value for n, value in graph.updates.items() if n != value})


def attach(
    builder: Builder, given: Mapping[str, str], training: Graph | None, evaluation: Graph
) -> dict[str, str]:
    """Add the import to a model, and return its outputs. `given` stands in for its inputs.

    Without a graph for training, it always runs as in evaluation.
    """
    # Scoring leaves the state alone, so that it changes neither the training nor a later score.
    name, evaluation = builder.layer, replace(evaluation, updates={}).computing(evaluation.outputs)

    def add(graph: Graph) -> dict[str, str]:
        names = builder.copy(graph, _rounded, given)
        return {label: names[value] for label, value in graph.outputs.items()}

    if training is None:
        ends = [add(evaluation)]
    elif for_evaluation(training).structure == evaluation.structure:
        ends = [add(training)]
    else:
        # A tensor that only evaluation reads cannot be trained.
        unread = evaluation.with_frozen(evaluation.parameters).parameters
        parameters = {name: training.parameters.get(name, each) for name, each in unread.items()}
        ends = [add(training), add(replace(evaluation, parameters=parameters))]
    builder.layer, joined = name, {}
    for label, value in ends[0].items():
        # Only training adds the penalty. A further output must be there in both modes.
        forms = [value] if label == PENALTY else [each.get(label) for each in ends]
        if all(forms) and (label == OUTPUTS or len({builder.types[str(x)] for x in forms}) == 1):
            joined[label] = builder.node(
                "by_mode" if len(forms) > 1 else "identity", *map(str, forms)
            )
    return joined


def _rounded(builder: Builder, node: Node, names: Mapping[str, str]) -> tuple[str, ...] | None:
    if not (key := _FLOAT32_ATTRIBUTES.get(node.op)):
        return None
    attributes = node.attributes | {key: as_float32(node.attributes[key])}
    return builder.node(node.op, *(names[value] for value in node.inputs), **attributes)


def entering(
    builder: LayerBuilder, x: str, layer: Imported, config: ExperimentConfig, manifest: Manifest
) -> tuple[InputSpec, Graph]:
    """Return what an imported layer takes, and the graph that gives it all in its own layout."""
    is_raw = x == INPUTS and manifest.fields and not manifest.has_images
    x = x if is_raw else _in_layout(builder, x, LAYOUT, layer.layout)
    spec = InputSpec.of(config, manifest, builder.layer, builder.shape(x)[1:])
    given = {OUTPUTS: x}
    for each in spec.further:
        if (role := each.name.removeprefix(GIVEN)) not in builder.types:
            builder.declare(graph_input(manifest, role))
        is_image = each.kind == "image"
        given[each.name] = _in_layout(builder, role, LAYOUT, layer.layout) if is_image else role
    return spec, builder.finish(given)


def leaving(builder: LayerBuilder, y: str, layer: Imported, spec: InputSpec) -> str:
    """What goes on to a layer or an objective takes their layout."""
    return _in_layout(builder, y, layer.layout, LAYOUT) if spec.needs_one_output else y


def _in_layout(builder: LayerBuilder, x: str, old: str, new: str) -> str:
    is_image = len(builder.shape(x)) == len(old)
    return builder.transpose(x, order=order_of(old, new)) if is_image and old != new else x
