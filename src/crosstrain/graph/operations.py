"""Every operation that a graph may hold, with the types of its results and its FLOPs.

backends/operations.py says what each one computes.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Shape = tuple[int, ...]
"""A length of -k is k times the batch's size, which is known only when the graph runs."""
BATCH = -1
DType = Literal["float", "float16", "bfloat16", "int", "int32", "uint8", "bool"]
"""`float` is the type of the weights: float32, or float64 when parity asks."""
Pair = tuple[int, int]
Pads = tuple[int, ...]
"""Two widths for each spatial axis, such as top, bottom, left and right."""


class Type(NamedTuple):
    shape: Shape
    dtype: DType = "float"


def describe_shape(shape: Shape) -> str:
    """Format a shape, leaving out a leading batch axis."""
    return "×".join(map(str, shape[1:] if shape[:1] == (BATCH,) else shape))


def in_rank(layout: str, rank: int) -> str:
    """Give a layout a depth, ahead of its height, for a tensor with five axes."""
    return layout.replace("H", "DH") if rank == 5 and "D" not in layout else layout


def spatial_axes(layout: str) -> list[int]:
    return [layout.index(letter) for letter in "DHW" if letter in layout]


def order_of(old: str, new: str) -> tuple[int, ...]:
    """The transposition from one layout, such as NHWC, to another."""
    return tuple(map(old.index, new))


def same_pads(area: Sequence[int], size: Sequence[int], strides: Sequence[int]) -> Pads:
    """Pad for ceil(length / stride) outputs, with an odd pixel at the bottom and right."""
    totals = (
        max((-(-length // stride) - 1) * stride + window - length, 0)
        for length, window, stride in zip(area, size, strides, strict=True)
    )
    return tuple(width for total in totals for width in (total // 2, total - total // 2))


def edges_of(pads: Pads) -> tuple[Pair, ...]:
    """Give a window's padding as the widths of `pad`, for a map in the layout NHWC."""
    return (0, 0), *zip(pads[::2], pads[1::2], strict=True), (0, 0)


def _broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    lengths = [set(column) - {1} or {1} for column in columns]
    if any(len(each) > 1 for each in lengths):
        raise ValueError(f"the shapes {shapes} do not broadcast")
    return tuple(each.pop() for each in lengths)


def _like_first(x: Type, *_: Type, **__: Any) -> Type:
    return x


def _arithmetic(*inputs: Type, **_: Any) -> Type:
    return Type(_broadcast(*(each.shape for each in inputs)), inputs[-1].dtype)


def _comparison(a: Type, b: Type) -> Type:
    return Type(_broadcast(a.shape, b.shape), "bool")


def _with_length(x: Type, axis: int, length: int) -> Type:
    return Type((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)


def _reduction(x: Type, axes: tuple[int, ...], keep: bool = False) -> Type:
    lengths = (
        1 if axis in axes else n for axis, n in enumerate(x.shape) if keep or axis not in axes
    )
    return Type(tuple(lengths), x.dtype)


def _reshape(x: Type, shape: Shape) -> Type:
    if math.prod(shape) != math.prod(x.shape):
        raise ValueError(f"the shape {x.shape} cannot become {shape}")
    return Type(shape, x.dtype)


def _matmul(a: Type, b: Type, transpose_a: bool = False, transpose_b: bool = False) -> Type:
    rows, columns = a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1]
    return Type((*_broadcast(a.shape[:-2], b.shape[:-2]), rows, columns), a.dtype)


def _slice(x: Type, axis: int, start: int, stop: int, step: int = 1) -> Type:
    return _with_length(x, axis, len(range(start, stop, step)))


def _pad(x: Type, widths: tuple[Pair, ...], value: float = 0.0) -> Type:
    return Type(tuple(n + sum(both) for n, both in zip(x.shape, widths, strict=True)), x.dtype)


def _pool(x: Type, size: Shape, strides: Shape, pads: Pads, layout: str) -> Type:
    for side, axis in enumerate(spatial_axes(layout)):
        padded = x.shape[axis] + sum(pads[2 * side : 2 * side + 2])
        x = _with_length(x, axis, (padded - size[side]) // strides[side] + 1)
    return x


def _conv(
    x: Type,
    kernel: Type,
    *_: Type,
    kernel_layout: str,
    dilations: Shape,
    groups: int,
    **window: Any,
) -> Type:
    filters, axes = kernel.shape[kernel_layout.index("O")], spatial_axes(kernel_layout)
    span = tuple((kernel.shape[a] - 1) * gap + 1 for a, gap in zip(axes, dilations, strict=True))
    return _with_length(_pool(x, span, **window), window["layout"].index("C"), filters)


def _linear(x: Type, weight: Type, *_: Type, weight_layout: str) -> Type:
    return Type((*x.shape[:-1], weight.shape[weight_layout.index("O")]), x.dtype)


def _scan(*inputs: Type, body: Any, counts: Pair, reverse: bool) -> list[Type]:
    ends, steps = [body.types[each] for each in body.outputs.values()], inputs[counts[0]].shape[0]
    return [*inputs[: counts[0]], *(Type((steps, *e.shape), e.dtype) for e in ends[counts[0] :])]


def _keep(x: Type, layout: str, letters: str) -> Type:
    return Type(tuple(x.shape[axis] for axis in order_of(layout, letters)), x.dtype)


_FUNCTIONS = """
    identity stop_gradient negative abs sign exp expm1 log log1p sqrt rsqrt erf sin cos tanh power
    asin acos atan relu relu6 leaky_relu sigmoid silu gelu hard_swish
"""
_ELEMENTWISE: dict[str, Any] = {
    **dict.fromkeys((*_FUNCTIONS.split(), "dropout"), _like_first),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "remainder"), _arithmetic),
    **dict.fromkeys(("maximum", "where", "pow", "bitwise_and"), _arithmetic),
    **dict.fromkeys(("equal", "less", "less_equal"), _comparison),
    "cast": lambda x, dtype: Type(x.shape, dtype),
}
ELEMENTWISE = frozenset(_ELEMENTWISE)
PRODUCTS = ("conv2d", "conv3d", "linear", "matmul", "attention")
NORMS = ("batch_norm", "batch_norm_training", "layer_norm")

RESULTS: dict[str, Callable[..., Type | list[Type]]] = {
    **_ELEMENTWISE,
    **dict.fromkeys(("sum", "mean", "max", "batch_sum"), _reduction),
    **dict.fromkeys(("max_pool", "avg_pool", "max_pool3d", "avg_pool3d"), _pool),
    **dict.fromkeys(("bias_add", "batch_norm", "layer_norm", "straight_through"), _like_first),
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "scatter_add"), _like_first),
    "constant": lambda value, shape, dtype: Type(shape, dtype),
    "arange": lambda length: Type((length,), "int"),
    "batch_size": lambda x: Type(()),
    "batch_range": lambda x: Type(x.shape[:1], "int"),
    "unsqueeze": lambda x, axis: Type((*x.shape[:axis], 1, *x.shape[axis:]), x.dtype),
    "by_mode": _like_first,
    "argmax": lambda x, axis: Type(_reduction(x, (axis,)).shape, "int"),
    "one_hot": lambda x, depth: Type((*x.shape, depth)),
    "reshape": _reshape,
    "transpose": lambda x, order: Type(tuple(x.shape[axis] for axis in order), x.dtype),
    "concat": lambda *xs, axis: _with_length(xs[0], axis, sum(x.shape[axis] for x in xs)),
    "split": lambda x, axis, lengths: [_with_length(x, axis, length) for length in lengths],
    "slice": _slice,
    "pad": _pad,
    "take": lambda x, index, axis: Type(
        (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]), x.dtype
    ),
    "kernel_planes": lambda kernel, window: Type((window.planes, *kernel.shape[2:]), kernel.dtype),
    "convolve_planes": lambda x, kernel, planes, window: Type(
        (*window.out_shape[1::-1], x.shape[2], kernel.shape[3]), x.dtype
    ),
    "max_of_runs": lambda x, starts, count: _with_length(x, 0, count),
    "segment_sum": lambda x, index, count: _with_length(x, 0, count),
    "matmul": _matmul,
    **dict.fromkeys(("conv2d", "conv3d"), _conv),
    "gather": lambda x, index: _with_length(x, 1, index.shape[1]),
    "arg_top_k": lambda x, count: Type((*x.shape[:-1], count or x.shape[-1]), "int"),
    "scan": _scan,
    "linear": _linear,
    "flatten": lambda x, layout: Type((x.shape[0], math.prod(x.shape[1:])), x.dtype),
    "global_avg_pool": lambda x, layout: _keep(x, layout, "NC"),
    "batch_norm_training": lambda x, weight, bias, mean, variance, **_: [x, mean, variance],
    "attention": lambda query, key, value, *_, scale, causal=False: Type(
        (*query.shape[:-1], value.shape[-1]), query.dtype
    ),
    "cross_entropy": lambda logits, labels, smoothing: Type(labels.shape, logits.dtype),
    "sum_of_squares": lambda x: Type((), x.dtype),
}


class HighLevel(NamedTuple):
    """An operation of `high_level.py`, whose types are those of its default form."""

    write: Callable[..., Any]
    default_form: Callable[..., Any]
    """A maker of a graph of the operation alone, whose inputs are named by their position."""
    result: Callable[..., Type | list[Type]]
    is_product: bool
    flops: Callable[..., int] | None
    """A count from the inputs' types, where the default form has products that a kernel lacks."""


HIGH_LEVEL: dict[str, HighLevel] = {}


def results_of(op: str, inputs: Iterable[Type], attributes: Mapping[str, Any]) -> Type | list[Type]:
    return (RESULTS.get(op) or HIGH_LEVEL[op].result)(*inputs, **attributes)


def is_product(op: str) -> bool:
    return op in PRODUCTS or (op in HIGH_LEVEL and HIGH_LEVEL[op].is_product)


def flops(op: str, inputs: Sequence[Type], result: Type, attributes: dict[str, Any]) -> int:
    """Count one example's forward pass. Only convolutions and matrix products count."""
    if op in HIGH_LEVEL and (count := HIGH_LEVEL[op].flops):
        return count(*inputs, **attributes)
    if op in ("conv2d", "conv3d", "linear"):
        layout = attributes["weight_layout" if op == "linear" else "kernel_layout"]
        depth = math.prod(inputs[1].shape) // inputs[1].shape[layout.index("O")]
    elif op == "matmul":
        depth = inputs[0].shape[-2 if attributes.get("transpose_a") else -1]
    elif op == "attention":
        keys, width = inputs[1].shape[-2:]
        depth = keys + keys * width // result.shape[-1]
    else:
        return 0
    return 2 * abs(depth * math.prod(result.shape))
