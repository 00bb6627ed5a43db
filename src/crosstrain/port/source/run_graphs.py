"""Give a run's graph the arguments and the outputs of its port, and run it in float64."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from crosstrain.backends.api import Value
from crosstrain.backends.base import Backend
from crosstrain.backends.program import Program, Values
from crosstrain.graph.builder import Builder, rewritten
from crosstrain.graph.graph import INPUTS, PADDING, Graph, Input, Node
from crosstrain.graph.operations import BATCH
from crosstrain.graph.rewrites.exact import in_exact_forms
from crosstrain.graph.rewrites.layouts import Layouts, in_layouts
from crosstrain.graph.rewrites.modes import for_evaluation
from crosstrain.importers.input_spec import GIVEN, MASK
from crosstrain.port.program import inverse
from crosstrain.port.source.run_listener import Order
from crosstrain.port.source.run_tracing import Run
from crosstrain.port.weights import Tensors


def stored_graph(
    run: Run, roles: Sequence[str], outputs: Sequence[tuple[str, Order | None]], training: bool
) -> Graph:
    """Its inputs are named by role, and its outputs are numbered."""
    graph = run.graph.in_mode(training=True) if training else for_evaluation(run.graph)
    builder, given = Builder(), {}
    for role, each in run.fields.items():
        x = builder.declare(Input(role, (BATCH, *run.shapes[role]), each.dtype, "features"))
        given[role] = builder.transpose(x, order=inverse(e)) if (e := run.order(role)) else x
    if MASK in roles:
        # The run's graph marks padding among the tokens themselves.
        padding = builder.constant([[PADDING]], "int")
        given[INPUTS] = builder.where(builder.cast(MASK, dtype="bool"), INPUTS, padding)
    names = builder.copy(graph, given=given)
    ends = ((names[graph.outputs[label]], order) for label, order in outputs)
    return builder.finish(
        {str(n): builder.transpose(y, order=e) if e else y for n, (y, e) in enumerate(ends)}
    )


def by_role(graph: Graph) -> Graph:
    """Name the inputs of a listener's graph as `stored_graph` does."""
    builder = Builder()
    roles = {name: replace(x, name=name.removeprefix(GIVEN)) for name, x in graph.inputs.items()}
    names = builder.copy(graph, given={name: builder.declare(x) for name, x in roles.items()})
    return builder.finish({label: names[value] for label, value in graph.outputs.items()})


def with_given_masks(graph: Graph) -> Graph:
    """Make each dropout's mask an input, in place of the draws that it is computed from."""

    def rule(builder: Builder, node: Node, names: Mapping[str, str]) -> str | None:
        if node.op != "dropout":
            return None
        mask = Input(f"mask/{node.outputs[0]}", *graph.types[node.inputs[1]], "mask")
        return builder.dropout(names[node.inputs[0]], builder.declare(mask), **node.attributes)

    return rewritten(graph, rule)


def is_random(graph: Graph) -> bool:
    return any(each.kind in ("mask", "draws") for each in graph.inputs.values())


def computed(
    backend: Backend,
    layouts: Layouts,
    graph: Graph,
    weights: Tensors,
    fields: Tensors,
    cotangents: Sequence[np.ndarray] = (),
) -> tuple[list[np.ndarray], Tensors]:
    """Give the outputs, and the gradients for any cotangents. A draw that is not given is 1."""
    ops, count = backend.ops, len(fields[INPUTS])
    graph = in_layouts(in_exact_forms(replace(graph, updates={}), ops.has_kernel), layouts)
    orders = {n: each.order or range(len(each.shape)) for n, each in graph.parameters.items()}
    state = {
        name: backend.variable(name, np.array(weights[name].transpose(order), float, order="C"))
        for name, order in orders.items()
    }
    given = {}
    for name, each in graph.inputs.items():
        shape = [-n * count if n < 0 else n for n in each.shape]
        x = fields[name] if name in fields else np.ones(shape, np.int64)
        given[name] = backend.put(x.astype(float) if x.dtype.kind == "f" else x)
    program = Program(graph, ops)
    reached = graph.differentiable_in(graph.trainable) if cotangents else ()
    learning = {name: state[name] for name in graph.trainable if name in reached}
    pairs = zip(graph.outputs.items(), cotangents, strict=False)
    factors = {
        label: backend.put(np.array(x, float))
        for (label, value), x in pairs
        if graph.types[value].dtype == "float"
    }

    def passed(state: Values, given: Values, learning: Values, factors: Values) -> Value:
        def forward(own: Values) -> tuple[Value, Values]:
            (outputs,), _ = program(state | own, [given])
            terms = (ops.reshape(outputs[label] * x, (-1,)) for label, x in factors.items())
            first, *others = (ops.sum(each, (0,)) for each in terms)
            return sum(others, first), outputs

        if learning:
            return backend.differentiate(forward, learning)
        return {}, program(state, [given])[0][0]

    gradients, outputs = backend.at_once(passed, state, given, learning, factors)
    return [backend.fetch(outputs[label]) for label in graph.outputs], {
        name: backend.fetch(x).transpose(np.argsort(orders[name])) for name, x in gradients.items()
    }
