"""Write a graph as an ONNX model, and run it in ONNX Runtime, in an environment of their own."""

from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from crosstrain.backends.operations import causal_bias
from crosstrain.exporters.signature import Names
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import DType, Shape
from crosstrain.graph.rewrites.exact import in_exact_forms
from crosstrain.graph.rewrites.layouts import Layouts, in_layouts
from crosstrain.graph.rewrites.modes import for_evaluation
from crosstrain.models.weights import Tensors

OPSET = 20
_DTYPES = {"float": "float32", "int": "int64"}
_SAME = """
    identity abs sign exp log sqrt erf sin cos asin acos atan tanh sigmoid add where equal less
    softmax
"""
_RENAMED = {
    **{name: name.title() for name in _SAME.split()},
    "stop_gradient": "Identity",
    "negative": "Neg",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "pow": "Pow",
    "bitwise_and": "BitwiseAnd",
    "less_equal": "LessOrEqual",
    "hard_swish": "HardSwish",
    "log_softmax": "LogSoftmax",
    "straight_through": "Mul",
}
# ONNX Runtime computes on few types. These operations only move values, so they take any.
_MOVES = """
    identity stop_gradient cast reshape transpose split slice take flatten one_hot constant arange
    unsqueeze batch_size batch_range gather scan
"""
# These are exact on integers, and get them in 64 bits. All others get floats.
_EXACT = """
    negative abs sign add subtract multiply remainder maximum where equal less less_equal relu relu6
    sum max argmax concat pad matmul linear bias_add segment_sum sum_of_squares straight_through
    bitwise_and batch_sum scatter_add cumsum arg_top_k
"""
_OWN_TYPE = """
    constant arange cast equal less less_equal argmax arg_top_k one_hot batch_size batch_range scan
"""
# The place and the type of an input that chooses among values.
_SELECTORS: dict[str, tuple[int, DType]] = {
    "where": (0, "bool"),
    "take": (1, "int"),
    "segment_sum": (1, "int"),
    "gather": (1, "int"),
    "scatter_add": (2, "int"),
    "one_hot": (0, "int"),
}


def save(graph: Graph, weights: Tensors, file: Path, inputs: Names | None = None) -> None:
    graph = in_layouts(in_exact_forms(for_evaluation(graph)), Layouts("NCHW", "OIHW", "IO"))
    inputs = inputs or {name: name for name in graph.inputs}
    writer = _Writer(graph, inputs)
    for name, each in graph.parameters.items():
        order = each.order or range(len(each.shape))
        writer.names[name] = writer.constant(weights[name].transpose(order), name=name)
    for node in graph.nodes:
        writer.write(node)
    for label, value in graph.outputs.items():
        result = writer.typed(value, graph.types[value].dtype)
        writer.nodes.append(helper.make_node("Identity", [result], [label]))
    ends = (
        [_described(name, *graph.types[v]) for name, v in each.items()]
        for each in ({name: role for role, name in inputs.items()}, graph.outputs)
    )
    made = helper.make_graph(writer.nodes, "model", *ends, writer.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    version = helper.find_min_ir_version_for(opsets)
    onnx.save(helper.make_model(made, opset_imports=opsets, ir_version=version), file)


def load_and_run(file: Path, *examples: np.ndarray) -> list[np.ndarray]:
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    names = (each.name for each in session.get_inputs())
    return session.run(None, dict(zip(names, examples, strict=True)))


def _element_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(_DTYPES.get(dtype, dtype)))


def _described(name: str, shape: Shape, dtype: DType) -> Any:
    lengths = ["batch" if length < 0 else length for length in shape]
    return helper.make_tensor_value_info(name, _element_type(dtype), lengths)


class _Writer:
    def __init__(self, graph: Graph, inputs: Names, prefix: str = "") -> None:
        """`prefix` keeps the names in a loop's body apart from those round it."""
        self.graph, self.names, self._prefix = graph, dict(inputs), prefix
        self.dtypes = {name: each.dtype for name, each in graph.types.items()}
        """What each value is in the model: the sine of an integer is a float."""
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def write(self, node: Node) -> None:
        self.shapes = [self.graph.types[name].shape for name in node.inputs]
        wanted = self._input_types(node)
        self.dtype: DType = wanted[0] if wanted else "float"
        inputs = list(map(self.typed, node.inputs, wanted))
        if node.op in _RENAMED:
            made = self(_RENAMED[node.op], *inputs)
        else:
            made = _OPERATIONS[node.op](self, *inputs, **node.attributes)
        self.names.update(zip(node.outputs, [made] if isinstance(made, str) else made, strict=True))
        self._settle_types(node, wanted)

    def typed(self, value: str, dtype: DType) -> str:
        name = self.names[value]
        return name if self.dtypes[value] == dtype else self("Cast", name, to=_element_type(dtype))

    def _input_types(self, node: Node) -> list[DType]:
        given = {place: self.dtypes[name] for place, name in enumerate(node.inputs)}
        selector = dict([_SELECTORS[node.op]] if node.op in _SELECTORS else [])
        if node.op not in _MOVES.split():
            are_whole = not any("float" in t for place, t in given.items() if place not in selector)
            common: DType = "int" if are_whole and _is_exact(node) else "float"
            given = dict.fromkeys(given, common)
        return list((given | selector).values())

    def _settle_types(self, node: Node, inputs: list[DType]) -> None:
        if node.op in _OWN_TYPE.split():
            return
        found = inputs[int(node.op == "where")]
        for value in node.outputs:
            declared, self.dtypes[value] = self.dtypes[value], found
            # Narrow integers wrap round, but the frameworks sum them in 64 bits.
            if found == "int" and "float" not in declared and node.op not in ("sum", "batch_sum"):
                self.names[value], self.dtypes[value] = self.typed(value, declared), declared

    def __call__(self, op: str, *inputs: Any, count: int | None = None, **attributes: Any) -> Any:
        """An input that is not a value's name becomes a constant."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [f"{self._prefix}{op}{len(self.nodes)}:{number}" for number in range(count or 1)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs if count else outputs[0]

    def constant(self, value: Any, dtype: DType | None = None, name: str | None = None) -> str:
        values = np.asarray(value, dtype and _DTYPES.get(dtype, dtype))
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        name = name or f"{self._prefix}c:{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(values, name))
        return self.constants[-1].name

    def swapped(self, x: str, place: int, wanted: bool = True) -> str:
        """Transpose the last two axes of the node's input at this place."""
        *others, rows, columns = range(len(self.shapes[place]))
        return self("Transpose", x, perm=[*others, columns, rows]) if wanted else x

    def along(self, vector: str, axis: int) -> str:
        return self("Reshape", vector, [-1, *[1] * (len(self.shapes[0]) - axis - 1)])


def _is_exact(node: Node) -> bool:
    if node.op == "power":
        return float(node.attributes["exponent"]).is_integer() and node.attributes["exponent"] > 0
    return node.op in _EXACT.split()


def _remainder(w: _Writer, a: str, b: str) -> str:
    """The result has the divisor's sign, which ONNX's Mod gives for integers alone."""
    if w.dtype == "int":
        return w("Mod", a, b)
    rest = w("Mod", a, b, fmod=1)
    is_opposite = w("Less", w("Mul", w("Sign", rest), w("Sign", b)), 0.0)
    return w("Where", is_opposite, w("Add", rest, b), rest)


def _power(w: _Writer, x: str, exponent: float) -> str:
    if w.dtype != "int":
        return w("Pow", x, float(exponent))
    # Pow goes through floats, which lose a large integer's last digits.
    return reduce(partial(w, "Mul"), [x] * int(exponent))


def _segment_sum(w: _Writer, x: str, index: str, count: int) -> str:
    shape = w("Concat", [count], w("Shape", x, start=1), axis=0)
    zeros = w("Expand", w.constant(0, w.dtype), shape)
    return w("ScatterND", zeros, w("Unsqueeze", index, [1]), x, reduction="add")


def _scatter_add(w: _Writer, x: str, rows: str, index: str) -> str:
    places = w("Expand", w("Unsqueeze", index, [2]), w("Shape", rows))
    return w("ScatterElements", x, places, rows, axis=1, reduction="add")


def _arg_top_k(w: _Writer, x: str, count: int | None) -> str:
    return w("TopK", x, [count] if count else w("Shape", x, start=-1), count=2)[1]


def _scan(w: _Writer, *xs: str, body: Graph, counts: tuple[int, int], reverse: bool) -> list[str]:
    """A body reads its constants from the graph round it."""
    prefix, looped = f"Scan{len(w.nodes)}/", sum(counts)
    names = {str(n): f"{prefix}{n}" if n < looped else x for n, x in enumerate(xs)}
    inner = _Writer(body, names, prefix)
    for node in body.nodes:
        inner.write(node)
    results = [inner("Identity", inner.names[value]) for value in body.outputs.values()]
    ends = (
        [onnx.ValueInfoProto(name=e) for e in own] for own in ([*names.values()][:looped], results)
    )
    loop = {"body": helper.make_graph(inner.nodes, "step", *ends, inner.constants)}
    loop |= {"num_scan_inputs": counts[1], "scan_input_directions": [int(reverse)] * counts[1]}
    if reverse:
        loop["scan_output_directions"] = [1] * (len(results) - counts[0])
    return w("Scan", *xs[:looped], count=len(results), **loop)


def _rows(w: _Writer, x: str) -> str:
    return w("Gather", w("Shape", x), 0)


def _pad(w: _Writer, x: str, widths: Any, value: float = 0.0) -> str:
    return w("Pad", x, np.ravel(widths, "F"), w.constant(value, w.dtype))


def _window(strides: Any, pads: Any, **_: Any) -> dict[str, Any]:
    return {"strides": strides, "pads": [*pads[::2], *pads[1::2]]}


def _pool(op: str, w: _Writer, x: str, size: Shape, **window: Any) -> str:
    return w(op, x, kernel_shape=size, **_window(**window))


def _reduction(op: str) -> Callable[..., str]:
    return lambda w, x, axes, keep=False: w(op, x, axes, keepdims=int(keep))


def _batch_norm(w: _Writer, x: str, *tensors: str, axis: int, epsilon: float) -> str:
    if axis == 1:
        return w("BatchNormalization", x, *tensors, epsilon=epsilon)
    weight, bias, mean, variance = (w.along(each, axis) for each in tensors)
    scale = w("Div", weight, w("Sqrt", w("Add", variance, epsilon)))
    return w("Add", w("Mul", w("Sub", x, mean), scale), bias)


def _linear(w: _Writer, x: str, weight: str, *bias: str, weight_layout: str) -> str:
    return w("Add", w("MatMul", x, weight), *bias) if bias else w("MatMul", x, weight)


def _attention(
    w: _Writer, query: str, key: str, value: str, *bias: str, scale: float, causal: bool = False
) -> str:
    scores = w("Mul", w("MatMul", query, w.swapped(key, 1)), scale)
    if causal:
        scores = w("Add", scores, causal_bias(w.shapes[0][-2], w.shapes[1][-2]))
    if not bias:
        return w("MatMul", w("Softmax", scores), value)
    is_hidden = w("Equal", w("ReduceMax", *bias, [-1]), -np.inf)
    return w("MatMul", w("Where", is_hidden, 0.0, w("Softmax", w("Add", scores, *bias))), value)


def _log1p(w: _Writer, x: str) -> str:
    """ONNX has none. The second term puts back what the sum rounded away."""
    total = w("Add", x, 1.0)
    lost = w("Div", w("Sub", x, w("Sub", total, 1.0)), total)
    return w("Add", w("Log", total), w("Where", w("IsNaN", lost), 0.0, lost))


def _matmul(
    w: _Writer, a: str, b: str, transpose_a: bool = False, transpose_b: bool = False
) -> str:
    return w("MatMul", w.swapped(a, 0, transpose_a), w.swapped(b, 1, transpose_b))


def _conv(w: _Writer, *xs: str, dilations: Any, groups: int, **window: Any) -> str:
    return w("Conv", *xs, dilations=dilations, group=groups, **_window(**window))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "constant": lambda w, value, shape, dtype: w.constant(value, dtype),
    "arange": lambda w, length: w("Range", 0, length, 1),
    "cast": lambda w, x, dtype: w("Cast", x, to=_element_type(dtype)),
    "log1p": _log1p,
    "expm1": lambda w, x: w("Mul", w("Tanh", w("Mul", x, 0.5)), w("Add", w("Exp", x), 1.0)),
    "rsqrt": lambda w, x: w("Reciprocal", w("Sqrt", x)),
    "power": _power,
    "remainder": _remainder,
    "relu": lambda w, x: w("Max", x, 0) if w.dtype == "int" else w("Relu", x),
    "relu6": lambda w, x: w("Clip", x, w.constant(0, w.dtype), w.constant(6, w.dtype)),
    "leaky_relu": lambda w, x, slope: w("LeakyRelu", x, alpha=float(slope)),
    "silu": lambda w, x: w("Mul", x, w("Sigmoid", x)),
    "gelu": lambda w, x, approximate: w("Gelu", x, approximate="tanh" if approximate else "none"),
    "sum": _reduction("ReduceSum"),
    "batch_sum": _reduction("ReduceSum"),
    "batch_size": lambda w, x: w("Cast", _rows(w, x), to=_element_type("float")),
    "batch_range": lambda w, x: w("Range", 0, _rows(w, x), 1),
    "unsqueeze": lambda w, x, axis: w("Unsqueeze", x, [axis]),
    "mean": _reduction("ReduceMean"),
    "max": _reduction("ReduceMax"),
    "sum_of_squares": lambda w, x: w("ReduceSum", w("Mul", x, x), keepdims=0),
    "argmax": lambda w, x, axis: w("ArgMax", x, axis=axis, keepdims=0),
    "one_hot": lambda w, x, depth: w("OneHot", x, depth, [0.0, 1.0]),
    "reshape": lambda w, x, shape: w("Reshape", x, np.array([max(n, -1) for n in shape], np.int64)),
    "transpose": lambda w, x, order: w("Transpose", x, perm=order),
    "concat": lambda w, *xs, axis: w("Concat", *xs, axis=axis),
    "split": lambda w, x, axis, lengths: w("Split", x, lengths, axis=axis, count=len(lengths)),
    "slice": lambda w, x, axis, start, stop, step=1: w("Slice", x, [start], [stop], [axis], [step]),
    "pad": _pad,
    "take": lambda w, x, index, axis: w("Gather", x, index, axis=axis),
    "segment_sum": _segment_sum,
    "matmul": _matmul,
    "linear": _linear,
    "gather": lambda w, x, index: w("GatherND", x, w("Unsqueeze", index, [2]), batch_dims=1),
    "scatter_add": _scatter_add,
    "cumsum": lambda w, x, axis: w("CumSum", x, axis),
    "arg_top_k": _arg_top_k,
    "scan": _scan,
    **dict.fromkeys(("conv2d", "conv3d"), _conv),
    **dict.fromkeys(("max_pool", "max_pool3d"), partial(_pool, "MaxPool")),
    **dict.fromkeys(("avg_pool", "avg_pool3d"), partial(_pool, "AveragePool")),
    "global_avg_pool": lambda w, x, layout: w("Flatten", w("GlobalAveragePool", x)),
    "flatten": lambda w, x, layout: w("Flatten", x),
    "bias_add": lambda w, x, bias, axis: w("Add", x, w.along(bias, axis)),
    "batch_norm": _batch_norm,
    "layer_norm": lambda w, *xs, epsilon: w("LayerNormalization", *xs, epsilon=epsilon),
    "attention": _attention,
}
