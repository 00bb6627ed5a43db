"""The graph's idioms and primitives, as a program's operations.

Each function takes an idiom's arguments, and gives an operation's name and arguments. With None,
what the idiom is made of is noted instead. Kernels are O×I×H×W, and linear weights O×I.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from crosstrain.graph.operations import in_rank, order_of
from crosstrain.graph.symbols import Symbol, Unsupported, compact
from crosstrain.graph.windows import for_each_axis
from crosstrain.importers.operators import registering
from crosstrain.port.program import BROADCASTING, UNARY, Span
from crosstrain.port.source.resizing import kind_of

Found = tuple[str, dict[str, Any]] | None
IDIOMS: dict[str, Callable[..., Found]] = {}
_for = registering(IDIOMS)
_SELU = (1.6732632, 1.050701)


def tidy(number: float) -> float:
    """Give the number that was typed, which a framework may have kept as a float32."""
    short = float(f"{number:.5g}")
    return short if math.isclose(short, number, rel_tol=1e-7) else number


def _number(x: Any) -> Any:
    return np.asarray(x).item() if not isinstance(x, Symbol) and np.ndim(x) == 0 else x


def _unless(x: Any, neutral: float) -> Any:
    return None if isinstance(x, np.ndarray) and (x == neutral).all() else x


def _axes(x: Any, axes: Any) -> tuple[int, ...]:
    return tuple(sorted(int(axis) % x.ndim for axis in np.ravel(list(np.ravel(axes)))))


def _unary(name: str, **options: Any) -> Callable[..., Found]:
    return lambda t, x: (name, {"x": t.cast(x, "float"), **options})


IDIOMS |= {name: _unary(name) for name in ("floor", "log1p", "expm1", "is_nan", "selu", "mish")}
IDIOMS |= {
    "rounded": _unary("round"),
    "lift": lambda t, x: None if isinstance(x, Symbol) else ("identity", {"x": np.asarray(x)}),
    "reshape": lambda t, x, shape: ("reshape", {"x": _tensor(x)}),
    "expand": lambda t, x, shape: ("expand", {"x": _tensor(x), "shape": tuple(map(int, shape))}),
    "not_equal": lambda t, a, b: IDIOMS["elementwise"](t, "not_equal", a, b),
    "clip": lambda t, x, low, high, _: ("clip", {"x": x, "a": _number(low), "b": _number(high)}),
    "softmax": lambda t, x, axis, op: (op, {"x": x, "axis": axis % x.ndim}),
    "argmax": lambda t, x, axis: ("argmax", {"x": t.cast(x, "float"), "axis": axis % x.ndim}),
    "stack": lambda t, xs, axis: ("stack", {"xs": _alike(t, xs), "axis": axis % (xs[0].ndim + 1)}),
    "concat": lambda t, xs, axis: ("concat", {"xs": _alike(t, xs), "axis": axis % xs[0].ndim}),
    "unbind": lambda t, x, axis: ("unbind", {"x": x, "axis": axis % x.ndim}),
    "flip": lambda t, x, axes: ("flip", {"x": x, "axes": _axes(x, axes)}),
    "carry": lambda t, tensor, value: ("assign", {"tensor": tensor, "x": t.cast(value, "float")}),
}


def _tensor(x: Any) -> Any:
    return x if isinstance(x, Symbol) else np.asarray(x)


def _alike(t: Any, xs: Sequence[Any]) -> tuple[Any, ...]:
    xs = [x for x in xs if math.prod(x.shape)]  # An empty piece has no say in the type.
    dtype = "float" if "float" in map(t.dtype, xs) else "int"
    return tuple(t.cast(x, dtype) for x in xs)


@_for("elementwise")
def _elementwise(t: Any, op: str, *xs: Any) -> Found:
    *condition, a, b = xs
    dtype = "float" if op == "divide" or "float" in map(t.dtype, (a, b)) else "int"
    args = {"a": _number(t.cast(a, dtype)), "b": _number(t.cast(b, dtype))}
    return op, ({"condition": _tensor(t.cast(xs[0], "bool"))} if condition else {}) | args


@_for("logical")
def _logical(t: Any, op: str, a: Any, b: Any) -> Found:
    name = "logical_and" if op == "multiply" else "logical_or"
    return name, {"a": _tensor(t.cast(a, "bool")), "b": _tensor(t.cast(b, "bool"))}


@_for("power")
def _power(t: Any, x: Any, exponent: Any, _: bool) -> Found:
    is_number = not isinstance(exponent, Symbol) and np.size(exponent) == 1
    if is_number and t.dtype(x) != "float" and exponent == 2:
        return None
    b = np.asarray(exponent).item() if is_number else t.cast(exponent, "float")
    return "pow", {"a": _number(t.cast(x, "float")), "b": b}


@_for("hard_sigmoid")
def _hard_sigmoid(t: Any, x: Any, slope: float, offset: float) -> Found:
    is_usual = math.isclose(slope, 1 / 6, rel_tol=3e-7) and offset == 0.5
    return ("hard_sigmoid", {"x": x}) if is_usual else None


@_for("elu")
def _elu(t: Any, x: Any, alpha: float, scale: Any, inner: float) -> Found:
    if inner == 1 and scale and np.allclose((alpha, scale), _SELU, 1e-7):
        return "selu", {"x": x}
    return ("elu", {"x": x, "alpha": float(alpha)}) if inner == (scale or 1) == 1 else None


@_for("softplus")
def _softplus(t: Any, x: Any, beta: float, threshold: float) -> Found:
    return ("softplus", {"x": x}) if beta == 1 and threshold >= 20 else None


def _reduced(name: str, t: Any, x: Any, axes: Any, keep: bool, **options: Any) -> Found:
    if not (x.ndim and len(axes)):
        return None
    x = t.cast(x, "bool" if name in ("any", "all") else "float")
    return name, {"x": x, "axes": _axes(x, list(axes)), "keep": bool(keep), **options}


def _spread(name: str, t: Any, x: Any, axes: Any, keep: bool, less: float) -> Found:
    return _reduced(name, t, x, axes, keep, correction=int(less)) if less in (0, 1) else None


IDIOMS |= {
    "reduce": lambda t, op, x, axes, keep: _reduced(op, t, x, axes, keep),
    "at_argmax": lambda t, x, _, axis: _reduced("first_max", t, x, [axis], False),
    "logsumexp": lambda t, x, axes, keep: _reduced("logsumexp", t, x, axes, keep),
    "any_of": lambda t, x, axes, keep, every: _reduced("all" if every else "any", t, x, axes, keep),
    **{name: partial(_spread, name) for name in ("variance", "deviation")},
    "norm": lambda t, x, order, axes, keep: (
        _reduced("norm", t, x, axes, keep) if order == 2 else None
    ),
    "prod": lambda t, x, axes, keep: (
        _reduced("prod", t, x, axes, keep) if len(axes) == 1 and t.dtype(x) == "float" else None
    ),
    "cumsum": lambda t, x, axis, exclusive, reverse: (
        None
        if exclusive or reverse or t.dtype(x) == "bool"
        else ("cumsum", {"x": x, "axis": axis % x.ndim})
    ),
}


def _indexed(x: Any, axis: int, key: Any) -> Found:
    keys = [key if each == axis % x.ndim else Span() for each in range(x.ndim)]
    return "index", {"x": x, "keys": tuple(keys)}


@_for("slice")
def _slice(t: Any, x: Any, axis: int, part: slice) -> Found:
    start, stop, step = (e if e is None else int(e) for e in (part.start, part.stop, part.step))
    span = Span(
        start or None, None if (stop or 0) >= 2**31 - 1 else stop, step if step != 1 else None
    )
    if span == Span() or (step or 1) < 0 or not isinstance(x, Symbol):
        return None
    return _indexed(x, axis, span)


IDIOMS["select"] = lambda t, x, axis, index: _indexed(x, axis, int(index))


@_for("split")
def _split(t: Any, x: Any, axis: int, _: Any) -> Found:
    """The lengths are those of the outputs."""
    return "split", {"x": x, "axis": axis % x.ndim}


@_for("take")
def _take(t: Any, x: Any, index: Any, axis: int, _: bool) -> Found:
    index = t.cast(index, "int") if isinstance(index, Symbol) else np.asarray(index, np.int64)
    if not isinstance(index, Symbol):
        index, length = index % x.shape[axis], x.shape[axis]
        count = index.size // length
        if count > 1 and np.array_equal(index, np.arange(length).repeat(count)):
            return "repeat", {"x": x, "count": count, "axis": axis % x.ndim}
    return "take", {"x": x, "index": index, "axis": axis % x.ndim}


@_for("read")
def _read(t: Any, x: Any, indices: Any, _: bool) -> Found:
    """Only an index along one axis, with the axes before it counted through, stays whole."""
    *counted, (axis, index) = sorted(indices.items(), key=lambda e: isinstance(e[1], Symbol))
    if not isinstance(index, Symbol) or any(isinstance(each, Symbol) for _, each in counted):
        return None
    is_counting = all(np.array_equal(compact(e).ravel(), range(x.shape[n])) for n, e in counted)
    shape = np.broadcast_shapes(*(np.shape(each) for each in indices.values()))
    is_along = all(n < len(shape) and shape[n] == x.shape[n] for n, _ in counted)
    if not (is_counting and is_along and set(indices) == set(range(len(indices)))):
        return None
    if len(shape) == len(indices) or (axis == len(shape) == len(counted)):
        index = t.expand(t.cast(index, "int"), shape)
        index = t.reshape(index, (*shape, *[1] * (x.ndim - len(shape))))
        return "take_along", {"x": x, "index": index, "axis": axis}
    return None


@_for("write")
def _write(t: Any, x: Any, indices: Any, values: Any, join: str, **_: bool) -> Found:
    """Only a write along the last axis, with all the others counted through, stays whole."""
    *counted, index = map(indices.get, range(x.ndim))
    if join != "set" or t.dtype(x) != "float" or not isinstance(index, Symbol):
        return None
    ranges = zip(counted, np.ix_(*map(np.arange, x.shape)), strict=False)
    is_along = all(isinstance(e, np.ndarray) and np.array_equal(e, own) for e, own in ranges)
    if (
        not is_along
        or index.shape[:-1] != x.shape[:-1]
        or np.shape(values) not in ((), index.shape)
    ):
        return None
    given = {"index": t.cast(index, "int"), "values": _number(t.cast(values, "float"))}
    return "put_along", {"x": _tensor(x), **given}


@_for("pad")
def _pad(t: Any, x: Any, widths: Any, mode: Any, value: Any) -> Found:
    own = tuple((int(before), int(after)) for before, after in widths)
    if np.min(own, initial=0) < 0 or mode not in ("constant", "reflect", "edge", "wrap"):
        return None
    if mode != "constant" and (any(own[0]) or x.ndim > 5 or sum(map(any, own)) > x.ndim - 2):
        return None
    fill = (float if t.dtype(x) == "float" else int)(_number(value) or 0)
    return "pad", {"x": x, "widths": own, "mode": mode, "value": fill}


@_for("roll")
def _roll(t: Any, x: Any, shifts: Any, axes: Any) -> Found:
    own = tuple(int(axis) % x.ndim for axis in np.ravel(axes))
    return "roll", {"x": x, "shifts": tuple(np.ravel(shifts).tolist()), "axes": own}


@_for("tile")
def _tile(t: Any, x: Any, counts: Any) -> Found:
    if len(counts) != x.ndim or all(1 in pair for pair in zip(x.shape, counts, strict=True)):
        return None
    return "tile", {"x": x, "counts": tuple(map(int, counts))}


@_for("top_k")
def _top_k(t: Any, x: Any, count: int | None, axis: int, largest: bool) -> Found:
    if not largest or axis % x.ndim != x.ndim - 1:
        return None
    return "top_k", {"x": x, "count": int(count or x.shape[-1])}


def _swapped(t: Any, x: Any, applies: bool) -> Any:
    return t.move(x, -1, -2) if applies else x


@_for("matmul")
def _matmul(t: Any, a: Any, b: Any, transpose_a: bool, transpose_b: bool) -> Found:
    if a.ndim == 1 or b.ndim == 1:
        return None
    if b.ndim == 2 and not transpose_a and all(length % t.batch for length in b.shape):
        return "linear", {"x": a, "weight": _swapped(t, b, not transpose_b), "bias": None}
    return "matmul", {"a": _swapped(t, a, transpose_a), "b": _swapped(t, b, transpose_b)}


@_for("einsum")
def _einsum(t: Any, equation: str, operands: Sequence[Any]) -> Found:
    """A product with a weight is a linear layer, between the reshapes that it is made of."""
    equation = equation.replace(" ", "")
    has_weight = not all(any(n % t.batch == 0 for n in x.shape) for x in operands)
    if "..." in equation or "->" not in equation or (has_weight and len(operands) == 2):
        return None
    return "einsum", {"equation": equation, "xs": tuple(operands)}


@_for("attention")
def _attention(t: Any, qkv: Any, bias: Any, scale: float, rate: float) -> Found:
    if any(each.ndim != 4 or each.shape[:2] != qkv[0].shape[:2] for each in qkv):
        return None
    hidden = np.tri(qkv[0].shape[-2], qkv[1].shape[-2], dtype=bool)
    is_causal = isinstance(bias, np.ndarray) and bias.dtype == bool
    is_causal = is_causal and np.array_equal(compact(bias).squeeze(), hidden)
    args = dict(zip(("query", "key", "value"), qkv, strict=True))
    args |= {"mask": None if is_causal else bias, "causal": bool(is_causal)}
    return "attention", args | {"scale": float(scale), "rate": float(rate)}


@_for("dropout")
def _dropout(t: Any, x: Any, rate: float, shape: Any) -> Found:
    lengths = enumerate(zip(shape or x.shape, x.shape, strict=True))
    shared = tuple(axis for axis, (own, _) in lengths if own == 1 and shape)
    return ("dropout", {"x": x, "rate": float(rate), "shared": shared}) if 0 < rate < 1 else None


def _affine(weight: Any, bias: Any) -> dict[str, Any]:
    return {"weight": _unless(weight, 1), "bias": _unless(bias, 0)}


@_for("batch_norm")
def _batch_norm(t: Any, x: Any, affine: Any, statistics: Any, *options: Any) -> Found:
    axis, epsilon, momentum = options[:3]
    if not all(isinstance(each, Symbol) for each in statistics):
        return None
    args = {"x": x, **_affine(*affine), "mean": statistics[0], "variance": statistics[1]}
    args |= {"channel": axis % x.ndim, "epsilon": float(epsilon), "momentum": momentum}
    return ("batch_norm", args) if t.training or momentum is None else None


@_for("layer_norm")
def _layer_norm(t: Any, x: Any, count: int, weight: Any, bias: Any, epsilon: float) -> Found:
    own = {
        k: e if e is None else t.reshape(e, x.shape[-count:])
        for k, e in _affine(weight, bias).items()
    }
    return "layer_norm", {"x": x, **own, "count": count, "epsilon": float(epsilon)}


@_for("rms_norm")
def _rms_norm(t: Any, x: Any, count: int, weight: Any, epsilon: float) -> Found:
    args = {"x": x, "weight": weight, "count": 1, "epsilon": float(epsilon)}
    return ("rms_norm", args) if count == 1 else None


@_for("group_norm")
def _group_norm(t: Any, x: Any, groups: int, weight: Any, bias: Any, *options: Any) -> Found:
    args = {"x": x, **_affine(weight, bias), "groups": int(groups), "epsilon": float(options[0])}
    return "group_norm", args | {"channel": options[1] % x.ndim}


@_for("prelu")
def _prelu(t: Any, x: Any, weight: Any, axis: int) -> Found:
    args = {"x": x, "weight": t.reshape(weight, (-1,)), "channel": axis % x.ndim}
    return ("prelu", args) if x.ndim > 1 else None


def _window(x: Any, layout: str, pads: Any, **options: Any) -> dict[str, Any]:
    """A sequence's options come as those of an image that is one pixel high."""
    own = tuple(map(int, pads))[-2 * (x.ndim - 2) :]
    args = {"x": x, "channel": 1 if layout[1] == "C" else x.ndim - 1}
    args["pads"] = tuple(zip(own[::2], own[1::2], strict=True))
    return args | {name: for_each_axis(each, x.ndim) for name, each in options.items()}


@_for("conv")
def _conv(t: Any, x: Any, kernel: Any, bias: Any, layouts: Any, *window: Any) -> Found:
    strides, pads, dilations = window
    if x.ndim not in (3, 4, 5) or any(length % t.batch == 0 for length in kernel.shape):
        return None
    own, wanted = (
        in_rank(e, x.ndim)[:].replace("H", "H" * (x.ndim > 3)) for e in (layouts[1], "OIHW")
    )
    weight = t.transpose(kernel, order_of(own, wanted))
    args = _window(x, layouts[0], pads, strides=strides, dilations=dilations)
    groups = x.shape[args["channel"]] // weight.shape[1]
    return "conv", args | {"weight": weight, "bias": bias, "groups": groups}


@_for("conv_transposed")
def _conv_transposed(t: Any, x: Any, kernel: Any, layout: str, *window: Any) -> Found:
    strides, before, area, dilations, groups = window
    args = _window(x, layout, (), strides=strides, dilations=dilations)
    old = [length for axis, length in enumerate(x.shape) if axis not in (0, args["channel"])]
    sides = zip(old, kernel.shape[2:], args["strides"], args["dilations"], strict=True)
    wholes = [(n - 1) * step + (size - 1) * gap + 1 for n, size, step, gap in sides]
    pads = tuple((int(e), int(n - e - new)) for n, e, new in zip(wholes, before, area, strict=True))
    return "conv_transpose", args | {"weight": kernel, "bias": None, "pads": pads, "groups": groups}


@_for("pool")
def _pool(t: Any, op: str, x: Any, layout: str, size: Any, *window: Any, **how: bool) -> Found:
    args = _window(x, layout, window[1], size=size, strides=window[0])
    counts_padding = op == "avg_pool" and bool(how.get("counts_padding"))
    return op, args | {"rounds_up": bool(how.get("rounds_up")), "counts_padding": counts_padding}


def _channel_beside(x: Any, axes: Any) -> int | None:
    """Find the channels' axis, if all the others but the batch's are among these."""
    for channel in (1, x.ndim - 1):
        if set(axes) <= set(range(1, x.ndim)) - {channel} and x.ndim in (3, 4, 5):
            return channel
    return None


@_for("adaptive_pool")
def _adaptive_pool(t: Any, op: str, x: Any, sizes: dict[int, int]) -> Found:
    axes = _axes(x, list(sizes))
    if set(sizes.values()) == {1}:
        return _reduced(op, t, x, axes, True)
    if (channel := _channel_beside(x, axes)) is None or len(axes) != x.ndim - 2:
        return None
    own = tuple(map(int, sizes.values()))
    return "adaptive_pool", {"x": x, "channel": channel, "sizes": own, "how": op}


@_for("resize")
def _resize(t: Any, x: Any, _: str, matrices: dict[int, np.ndarray]) -> Found:
    channel = _channel_beside(x, matrices)
    if channel is None or x.ndim != 4 or not (kinds := kind_of(matrices.values()) & t.resizes):
        return None
    axes = (axis for axis in range(1, x.ndim) if axis != channel)
    sizes = tuple(len(matrices[n]) if n in matrices else x.shape[n] for n in axes)
    return "resize", {"x": x, "channel": channel, "sizes": sizes, "kinds": frozenset(kinds)}


@_for("cross_entropy")
def _cross_entropy(t: Any, logits: Any, labels: Any) -> Found:
    args = {"x": logits, "labels": _tensor(t.cast(labels, "int"))}
    return ("cross_entropy", args) if logits.ndim > 1 else None


@_for("pytorch_cross_entropy")
def _mean_cross_entropy(t: Any, x: Any, labels: Any, weight: Any, *options: Any) -> Found:
    is_mean, ignored, smoothing = options[0] == 1, *options[1:]
    if not is_mean or weight is not None or t.dtype(labels) == "float" or x.ndim < 2:
        return None
    args = {"x": t.move(x, 1, -1), "labels": _tensor(labels), "ignored": int(ignored)}
    return "mean_cross_entropy", args | {"smoothing": float(smoothing)}


@_for("layer")
def _recurrent(
    t: Any, kind: str, x: Any, weights: Any, state: Any, steps: Any, **how: Any
) -> Found:
    if weights.projection is not None:
        raise Unsupported("an LSTM with a projection has no counterpart")
    lengths, mask, repeats_output = steps or (None, None, False)
    args = {"x": x, "kind": kind, "weights": (tuple(weights[:4]),), "state": (tuple(state),)}
    args |= {"lengths": lengths, "mask": mask, "repeats": bool(repeats_output)}
    args |= {"reverse": bool(how.get("reverse")), "activation": how.get("activation", "tanh")}
    return "recurrent", args | {"reset_after": how.get("reset_after", True)}


@_for("apply")
def _primitive(t: Any, op: str, *xs: Any, **options: Any) -> Found:
    x, *others = xs or [None]
    if op in UNARY or op == "identity":
        options.pop("dtype", None)
        return op, {"x": _tensor(x), **options}
    if op in BROADCASTING:
        return _elementwise(t, op, *xs)
    if op not in _PRIMITIVES:
        raise Unsupported(f"`port` has no form for {op}")
    return _PRIMITIVES[op](t, _tensor(x), *others, **options)


def _masked_dropout(t: Any, x: Any, kept: Any, rate: float) -> Found:
    return _dropout(t, x, rate, None if kept.shape == x.shape else kept.shape)


def _norm_of_batch(t: Any, x: Any, *tensors: Any, axis: int, epsilon: float, **how: Any) -> Found:
    return _batch_norm(t, x, tensors[:2], tensors[2:], axis, epsilon, how.get("momentum"))


def _plain_conv(t: Any, x: Any, kernel: Any, bias: Any = None, **how: Any) -> Found:
    window = how["strides"], how["pads"], how["dilations"]
    return _conv(t, x, kernel, bias, (how["layout"], how["kernel_layout"]), *window)


def _plain_pool(op: str) -> Callable[..., Found]:
    return lambda t, x, size, strides, pads, layout: _pool(t, op, x, layout, size, strides, pads)


def _bias_add(t: Any, x: Any, bias: Any, axis: int) -> Found:
    return "add", {"a": x, "b": t.reshape(bias, (-1, *[1] * (x.ndim - axis - 1)))}


def _linear(t: Any, x: Any, weight: Any, bias: Any = None, *, weight_layout: str) -> Found:
    return "linear", {"x": x, "weight": _swapped(t, weight, weight_layout == "IO"), "bias": bias}


def _flatten(t: Any, x: Any, layout: str) -> Found:
    return "reshape", {"x": t.transpose(x, order_of(layout, "NCHW"))}


_PRIMITIVES: dict[str, Callable[..., Found]] = {
    "transpose": lambda t, x, order: ("transpose", {"x": x, "order": order}),
    "reshape": lambda t, x, shape: ("reshape", {"x": x}),
    "flatten": _flatten,
    "slice": lambda t, x, axis, start, stop: _indexed(x, axis, Span(start or None, stop)),
    "pad": lambda t, x, widths, value: _pad(t, x, widths, "constant", value),
    "power": lambda t, x, exponent: ("pow", {"a": x, "b": exponent}),
    "bias_add": _bias_add,
    "linear": _linear,
    "matmul": lambda t, a, b, transpose_a=False, transpose_b=False: (
        "matmul",
        {"a": _swapped(t, a, transpose_a), "b": _swapped(t, b, transpose_b)},
    ),
    **dict.fromkeys(("conv2d", "conv3d"), _plain_conv),
    **{name: _plain_pool(name) for name in ("max_pool", "avg_pool")},
    **dict.fromkeys(("batch_norm", "batch_norm_training"), _norm_of_batch),
    "layer_norm": lambda t, x, weight, bias, epsilon: _layer_norm(t, x, 1, weight, bias, epsilon),
    "dropout": _masked_dropout,
    "global_avg_pool": lambda t, x, layout: _reduced("mean", t, x, order_of(layout, "HW"), False),
    "mean": lambda t, x, axes, keep=False: _reduced("mean", t, x, axes, keep),
    "sum": lambda t, x, axes, keep=False: _reduced("sum", t, x, axes, keep),
    "softmax": lambda t, x: ("softmax", {"x": x, "axis": x.ndim - 1}),
    "cumsum": lambda t, x, axis: ("cumsum", {"x": x, "axis": axis}),
    "arange": lambda t, _, length: ("arange", {"length": length}),
    "batch_range": lambda t, x: ("arange", {"length": t.batch}),
    "batch_size": lambda t, x: ("full", {"shape": (), "value": float(t.batch)}),
    "one_hot": lambda t, x, depth: ("one_hot", {"x": x, "depth": depth}),
    "gather": lambda t, x, index: (
        "take_along",
        {"x": x, "index": t.unsqueeze(index, 2), "axis": 1},
    ),
    "scatter_add": lambda t, x, rows, index: (
        "scatter_add",
        {"x": x, "rows": rows, "index": index},
    ),
    "arg_top_k": lambda t, x, count: ("arg_top_k", {"x": x, "count": count or x.shape[-1]}),
}
