"""Write a graph as an ONNX model, and run it in ONNX Runtime, in an environment of their own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from crosstrain.backends.operations import causal_bias
from crosstrain.graph.graph import INPUTS, Graph, Node
from crosstrain.graph.operations import DType, Shape
from crosstrain.graph.rewrites.layouts import Layouts, in_layouts
from crosstrain.graph.rewrites.modes import for_evaluation
from crosstrain.models.weights import Tensors

OPSET = 20
_DTYPES = {"float": "float32", "int": "int64"}
_SAME = "identity abs sign exp log sqrt erf sin cos tanh relu sigmoid add where equal less softmax"
_RENAMED = {
    **{name: name.title() for name in _SAME.split()},
    "stop_gradient": "Identity",
    "negative": "Neg",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "less_equal": "LessOrEqual",
    "hard_swish": "HardSwish",
    "log_softmax": "LogSoftmax",
}


def save(graph: Graph, weights: Tensors, file: Path) -> None:
    graph = in_layouts(for_evaluation(graph), Layouts("NCHW", "OIHW", "IO"))
    writer = _Writer(graph)
    for name, each in graph.parameters.items():
        order = each.order or range(len(each.shape))
        writer.names[name] = writer.constant(weights[name].transpose(order), name=name)
    for node in graph.nodes:
        writer.write(node)
    for label, value in graph.outputs.items():
        writer.nodes.append(helper.make_node("Identity", [writer.names[value]], [label]))
    ends = (
        [_described(name, *graph.types[v]) for name, v in each.items()]
        for each in ({INPUTS: INPUTS}, graph.outputs)
    )
    made = helper.make_graph(writer.nodes, "model", *ends, writer.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    version = helper.find_min_ir_version_for(opsets)
    onnx.save(helper.make_model(made, opset_imports=opsets, ir_version=version), file)


def load_and_run(file: Path, examples: np.ndarray) -> np.ndarray:
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return session.run(None, {INPUTS: examples})[0]


def _element_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(_DTYPES.get(dtype, dtype)))


def _described(name: str, shape: Shape, dtype: DType) -> Any:
    lengths = ["batch" if length < 0 else length for length in shape]
    return helper.make_tensor_value_info(name, _element_type(dtype), lengths)


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.names = graph, {INPUTS: INPUTS}
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def write(self, node: Node) -> None:
        self.shapes = [self.graph.types[name].shape for name in node.inputs]
        inputs = [self.names[name] for name in node.inputs]
        if node.op in _RENAMED:
            made = self(_RENAMED[node.op], *inputs)
        else:
            made = _OPERATIONS[node.op](self, *inputs, **node.attributes)
        self.names.update(zip(node.outputs, [made] if isinstance(made, str) else made, strict=True))

    def __call__(self, op: str, *inputs: Any, count: int | None = None, **attributes: Any) -> Any:
        """An input that is not a value's name becomes a constant."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [f"{op}{len(self.nodes)}:{number}" for number in range(count or 1)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs if count else outputs[0]

    def constant(self, value: Any, dtype: DType | None = None, name: str | None = None) -> str:
        values = np.asarray(value, dtype and _DTYPES.get(dtype, dtype))
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        self.constants.append(numpy_helper.from_array(values, name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def swapped(self, x: str, place: int, wanted: bool = True) -> str:
        """Transpose the last two axes of the node's input at this place."""
        *others, rows, columns = range(len(self.shapes[place]))
        return self("Transpose", x, perm=[*others, columns, rows]) if wanted else x

    def along(self, vector: str, axis: int) -> str:
        return self("Reshape", vector, [-1, *[1] * (len(self.shapes[0]) - axis - 1)])


def _window(strides: Any, pads: Any, **_: Any) -> dict[str, Any]:
    return {"strides": strides, "pads": [*pads[::2], *pads[1::2]]}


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
    return w("MatMul", w("Softmax", w("Add", scores, *bias) if bias else scores), value)


def _matmul(
    w: _Writer, a: str, b: str, transpose_a: bool = False, transpose_b: bool = False
) -> str:
    return w("MatMul", w.swapped(a, 0, transpose_a), w.swapped(b, 1, transpose_b))


def _conv(w: _Writer, *xs: str, dilations: Any, groups: int, **window: Any) -> str:
    return w("Conv", *xs, dilations=dilations, group=groups, **_window(**window))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "constant": lambda w, value, shape, dtype: w.constant(value, dtype),
    "cast": lambda w, x, dtype: w("Cast", x, to=_element_type(dtype)),
    "rsqrt": lambda w, x: w("Reciprocal", w("Sqrt", x)),
    "power": lambda w, x, exponent: w("Pow", x, float(exponent)),
    "remainder": lambda w, a, b: w("Sub", a, w("Mul", w("Floor", w("Div", a, b)), b)),
    "relu6": lambda w, x: w("Clip", x, 0.0, 6.0),
    "leaky_relu": lambda w, x, slope: w("LeakyRelu", x, alpha=float(slope)),
    "silu": lambda w, x: w("Mul", x, w("Sigmoid", x)),
    "gelu": lambda w, x, approximate: w("Gelu", x, approximate="tanh" if approximate else "none"),
    "sum": _reduction("ReduceSum"),
    "mean": _reduction("ReduceMean"),
    "max": _reduction("ReduceMax"),
    "argmax": lambda w, x, axis: w("ArgMax", x, axis=axis, keepdims=0),
    "one_hot": lambda w, x, depth: w("OneHot", x, depth, [0.0, 1.0]),
    "reshape": lambda w, x, shape: w("Reshape", x, np.array([max(n, -1) for n in shape], np.int64)),
    "transpose": lambda w, x, order: w("Transpose", x, perm=order),
    "concat": lambda w, *xs, axis: w("Concat", *xs, axis=axis),
    "split": lambda w, x, axis, lengths: w("Split", x, lengths, axis=axis, count=len(lengths)),
    "slice": lambda w, x, axis, start, stop, step=1: w("Slice", x, [start], [stop], [axis], [step]),
    "pad": lambda w, x, widths, value=0.0: w("Pad", x, np.ravel(widths, "F"), float(value)),
    "take": lambda w, x, index, axis: w("Gather", x, index, axis=axis),
    "matmul": _matmul,
    "linear": _linear,
    "conv2d": _conv,
    "max_pool": lambda w, x, size, **rest: w("MaxPool", x, kernel_shape=size, **_window(**rest)),
    "avg_pool": lambda w, x, size, **rest: w(
        "AveragePool", x, kernel_shape=size, **_window(**rest)
    ),
    "global_avg_pool": lambda w, x, layout: w("Flatten", w("GlobalAveragePool", x)),
    "flatten": lambda w, x, layout: w("Flatten", x),
    "bias_add": lambda w, x, bias, axis: w("Add", x, w.along(bias, axis)),
    "batch_norm": _batch_norm,
    "layer_norm": lambda w, *xs, epsilon: w("LayerNormalization", *xs, epsilon=epsilon),
    "attention": _attention,
}
