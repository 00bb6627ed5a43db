"""Paddle's operators, as the graph's. A function takes the tracer, the operator and its inputs."""

from functools import partial
from typing import Any

import numpy as np
import paddle

from crosstrain.graph import draws, functions, indexing, losses, ordering, windows
from crosstrain.graph.operations import DType, Pads, same_pads
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.graph.windows import pair
from crosstrain.importers import stateful
from crosstrain.importers.operators import USUAL_NAMES, Handler, primitive, shared_operators
from crosstrain.importers.tracer import Tracer, dtype_named


def _dtype(op: Any) -> DType:
    return dtype_named(op.result(0).dtype.name.lower())


def _full(t: Tracer, op: Any, value: Any, shape: Any) -> Any:
    return t.cast(np.broadcast_to(np.reshape(value, ()), shape), _dtype(op))


def _with_attributes(function: Handler, *keys: str) -> Handler:
    """Make a handler that passes the operator's inputs, and then these attributes."""
    return lambda t, op, *inputs: function(t, *inputs, *(op.attrs()[key] for key in keys))


def _numbers(given: Any) -> list[Any]:
    values = given if isinstance(given, tuple) else np.ravel(given)
    return [np.asarray(each).item() for each in values]


def _reshape(t: Tracer, op: Any, x: Any, *given: Any) -> Any:
    shape = op.result(0).shape
    if op.name().startswith("pd_op.reshape"):
        # Paddle does not know a length that the model computed.
        shape = [length or x.shape[axis] for axis, length in enumerate(_numbers(given[0]))]
    return t.reshape(x, shape) if isinstance(x, Symbol) else np.reshape(x, shape)


def _expand(t: Tracer, _: Any, x: Any, shape: Any) -> Symbol:
    lengths = _numbers(shape)
    return t.expand(x, [x.shape[a - len(lengths)] if n < 0 else n for a, n in enumerate(lengths)])


def _reduction(name: str, t: Tracer, op: Any, x: Symbol, axes: Any) -> Symbol:
    return t.reduce(name, x, _numbers(axes) or range(x.ndim), op.attrs()["keepdim"])


def _clip(t: Tracer, _: Any, x: Symbol, low: Any, high: Any) -> Symbol:
    """A value that is on a bound keeps its gradient."""
    with t.tagging("exclusive"):
        return t.where(x <= low, low, t.where(x >= high, high, x))


def _scale(t: Tracer, op: Any, x: Any, factor: Any) -> Any:
    options, factor = op.attrs(), np.reshape(factor, ())
    bias, is_after = options["bias"], options["bias_after_scale"]
    y = x * factor if is_after else (x + bias) * factor
    return t.cast(y + bias if is_after and bias else y, _dtype(op))


def _pads(op: Any, x: Any, span: Any) -> Pads:
    options = op.attrs()
    if options["padding_algorithm"] == "SAME":
        area = x.shape[2:] if options["data_format"] == "NCHW" else x.shape[1:3]
        return same_pads(area, pair(span), pair(options["strides"]))
    given = options["paddings"] if options["padding_algorithm"] == "EXPLICIT" else [0, 0]
    return (*pair(given[:2]), *pair(given[2:])) if len(given) == 4 else windows.both_sides(given)


def _conv(t: Tracer, op: Any, x: Any, kernel: Any) -> Symbol:
    options = op.attrs()
    # Paddle takes no dilation with SAME.
    dilations = 1 if options["padding_algorithm"] == "SAME" else options["dilations"]
    window = options["strides"], _pads(op, x, kernel.shape[2:]), dilations
    return windows.conv(t, x, kernel, None, (options["data_format"], "OIHW"), *window)


def _conv_transposed(t: Tracer, op: Any, x: Any, kernel: Any, _: Any) -> Symbol:
    options, layout = op.attrs(), op.attrs()["data_format"]
    if options["groups"] > 1 or options["padding_algorithm"] == "SAME":
        raise Unsupported("it has groups, or SAME padding")
    area = pair([op.result(0).shape[layout.index(letter)] for letter in "HW"])
    window = options["strides"], _pads(op, x, 1)[::2], area, options["dilations"]
    return windows.conv_transposed(t, x, kernel, layout, *window)


def _pool(t: Tracer, op: Any, x: Symbol, size: Any = None) -> Any:
    options = op.attrs()
    layout = options.get("data_format", "NCHW")
    size = options["kernel_size"] if size is None else _numbers(size)
    is_mean = options.get("pooling_type") == "avg"
    if options["adaptive"] or options["global_pooling"]:
        sizes = zip(map(layout.index, "HW"), size if options["adaptive"] else (1, 1), strict=True)
        return windows.adaptive_pool(t, "mean" if is_mean else "max", x, dict(sizes))
    if "padding_algorithm" not in options:
        raise Unsupported("it returns indices")
    how = {
        "rounds_up": options["ceil_mode"],
        "counts_padding": is_mean and not options["exclusive"],
    }
    window = size, options["strides"], _pads(op, x, size)
    return windows.pool(t, "avg_pool" if is_mean else "max_pool", x, layout, *window, **how)


def _batch_norm(t: Tracer, op: Any, x: Symbol, mean: Any, variance: Any, *affine: Any) -> Symbol:
    options = op.attrs()
    is_stored = options["use_global_stats"] or (
        options["is_test"] and not options["trainable_statistics"]
    )
    axis = 1 if options["data_format"] == "NCHW" else -1
    momentum = None if is_stored else options["momentum"]
    return stateful.batch_norm(t, x, affine, (mean, variance), axis, options["epsilon"], momentum)


def _layer_norm(t: Tracer, op: Any, x: Symbol, weight: Any, bias: Any) -> Symbol:
    count = x.ndim - op.attrs()["begin_norm_axis"]
    return functions.layer_norm(t, x, count, weight, bias, op.attrs()["epsilon"])


def _group_norm(t: Tracer, op: Any, x: Symbol, weight: Any, bias: Any) -> Symbol:
    options = op.attrs()
    axis = -1 if options.get("data_format", "NCHW").endswith("C") else 1
    groups = options.get("groups", x.shape[axis])
    y = functions.group_norm(t, t.move(x, axis, 1), groups, weight, bias, options["epsilon"])
    return t.move(y, 1, axis)


def _dropout(t: Tracer, op: Any, x: Symbol, _: Any, rate: Any = None) -> Symbol:
    options = op.attrs()
    rate = float(np.float32(options["p"] if rate is None else _numbers(rate)[0]))
    y = x if options["is_test"] else stateful.dropout(t, x, rate)
    return y if options["mode"] == "upscale_in_train" else y * (1 - rate)


def _uniform(t: Tracer, op: Any, shape: Any, low: Any, high: Any) -> Symbol:
    (low,), (high,) = _numbers(low), _numbers(high)
    return draws.as_uniform(t.draw(_numbers(shape))) * (high - low) + low


def _slice(t: Tracer, op: Any, x: Any, *bounds: Any) -> Any:
    for axis, *part in zip(op.attrs()["axes"], *map(_numbers, bounds), strict=True):
        if isinstance(x, Symbol):
            x = t.slice(x, axis, slice(*part))
        else:
            x = x[(*[slice(None)] * axis, slice(*part))]
    return _reshape(t, op, x)


def _split(t: Tracer, op: Any, x: Symbol, *rest: Any) -> tuple[Symbol, ...]:
    (axis,), parts = _numbers(rest[-1]), op.result(0).type().as_vec_type().as_list()
    return tuple(t.split(x, axis, (each.shape[axis] for each in parts)))


def _pad(t: Tracer, op: Any, x: Symbol, widths: Any) -> Symbol:
    options = op.attrs()
    inner = np.reshape(_numbers(widths), (3, 2))[::-1].tolist()
    pairs = (
        [(0, 0), (0, 0), *inner] if options["data_format"] == "NCDHW" else [(0, 0), *inner, (0, 0)]
    )
    return windows.pad(t, x, pairs, windows.PAD_MODES[options["mode"]], options["pad_value"])


def _resize(mode: str, t: Tracer, op: Any, x: Symbol, *_: Any) -> Symbol:
    """Resizing is linear, so what Paddle makes of an identity is its matrix."""
    options, matrices = op.attrs(), {}
    how = {"mode": mode} | {key: options[key] for key in ("align_corners", "align_mode")}
    for axis in map(options["data_format"].index, "HW"):
        lines = np.eye(x.shape[axis])[:, None, :, None].repeat(x.shape[axis], 3)
        with paddle.base.dygraph.guard():
            size = [op.result(0).shape[axis]] * 2
            resized = paddle.nn.functional.interpolate(paddle.to_tensor(lines), size, **how).numpy()
        matrices[axis] = resized[:, 0, :, 0].T
    return windows.resize(t, x, mode, matrices)


def _prelu(t: Tracer, op: Any, x: Symbol, slope: Any) -> Symbol:
    return functions.prelu(t, x, slope, -1 if op.attrs()["data_format"].endswith("C") else 1)


def _leaky_relu(t: Tracer, op: Any, x: Symbol) -> Symbol:
    """Unlike the graph's, its gradient at 0 is 1."""
    return t.where(x >= 0, x, x * op.attrs()["negative_slope"])


def _embedding(t: Tracer, op: Any, index: Any, table: Any) -> Symbol:
    """Paddle gives zeros for the padding's id, whatever its row holds."""
    rows, padding = t.take(table, index, 0), op.attrs()["padding_idx"]
    return rows if padding < 0 else rows * t.unsqueeze(functions.not_equal(t, index, padding), -1)


def _triangle(is_lower: bool, t: Tracer, op: Any, x: Any) -> Any:
    lower = np.tri(x.shape[-2], x.shape[-1], op.attrs()["diagonal"] - (not is_lower), dtype=bool)
    where = t.where if isinstance(x, Symbol) else np.where
    return t.cast(where(lower == is_lower, x, 0), _dtype(op))


def _axes(op: Any, x: Symbol) -> list[int]:
    options = op.attrs()
    is_whole = options.get("reduce_all") or options.get("asvector") or options["axis"] == []
    return list(range(x.ndim)) if is_whole else _numbers(options["axis"])


def _any(is_all: bool, t: Tracer, op: Any, x: Symbol) -> Symbol:
    return functions.any_of(t, x, _axes(op, x), op.attrs()["keepdim"], is_all)


def _norm(t: Tracer, op: Any, x: Symbol) -> Symbol:
    return functions.norm(t, x, op.attrs()["porder"], _axes(op, x), op.attrs()["keepdim"])


def _extreme(is_largest: bool, t: Tracer, _: Any, a: Any, b: Any) -> Symbol:
    """Equal values share the gradient."""
    with t.tagging("halving"):
        return t.where(a > b if is_largest else a < b, a, b)


def _argmax(is_largest: bool, t: Tracer, op: Any, x: Symbol, axis: Any) -> Symbol:
    x = t.reshape(x, (-1,)) if op.attrs()["flatten"] else x
    return _reshape(t, op, functions.argmax(t, x if is_largest else -x, _numbers(axis)[0]))


def _diagonal(t: Tracer, op: Any, x: Symbol) -> Symbol:
    if op.attrs()["offset"] or x.ndim != 2:
        raise Unsupported("it is not the main diagonal of one matrix")
    return functions.diagonal(t, x)


def _gather_rows(t: Tracer, _: Any, x: Any, index: Any) -> Symbol:
    if index.shape[-1] != 1:
        raise Unsupported("it indexes more than the first axis")
    return t.take(x, t.select(t.lift(index), -1, 0), 0)


_SAME = "abs sign exp log sqrt rsqrt erf sin cos asin acos atan tanh relu relu6 sigmoid silu"
_RENAMED = {"swish": "silu", "hardswish": "hard_swish", "share_data": "stop_gradient"}
OPERATORS: dict[str, Handler] = {
    **shared_operators(
        **USUAL_NAMES,
        subtract="subtract",
        multiply="multiply",
        divide="divide",
        elementwise_pow="power",
        equal="equal",
        not_equal="not_equal",
        less_than="less",
        less_equal="less_equal",
        greater_than="greater",
        greater_equal="greater_equal",
        bmm="matmul",
    ),
    **{name: primitive(_RENAMED.get(name, name)) for name in (*_SAME.split(), *_RENAMED)},
    "full": lambda t, op: _full(t, op, op.attrs()["value"], op.attrs()["shape"]),
    "full_int_array": lambda t, op: np.array(op.attrs()["value"], np.int64),
    "full_like": lambda t, op, x, value: _full(t, op, value, x.shape),
    "full_with_tensor": lambda t, op, value, shape: _full(t, op, value, _numbers(shape)),
    "assign_value": lambda t, op, *_: np.reshape(op.attrs()["values"], op.result(0).shape),
    "arange": lambda t, op, *bounds: np.arange(*(_numbers(each)[0] for each in bounds)),
    **dict.fromkeys(("shape", "shape64"), lambda t, _, x: np.array(x.shape)),
    **{name: partial(_reduction, name) for name in ("sum", "mean")},
    **{f"{mode}_interp": partial(_resize, mode) for mode in ("nearest", "bilinear", "bicubic")},
    "amax": lambda t, op, x: _reduction("max", t, op, x, op.attrs()["axis"]),
    "amin": lambda t, op, x: -_reduction("max", t, op, -x, op.attrs()["axis"]),
    "prod": lambda t, op, x, axes: functions.prod(
        t, x, _numbers(axes) or range(x.ndim), op.attrs()["keepdim"]
    ),
    "add_n": lambda t, _, xs: sum(xs[1:], xs[0]),
    "max": partial(_reduction, "max"),
    **dict.fromkeys(("reshape", "flatten", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("conv2d", "depthwise_conv2d"), _conv),
    **dict.fromkeys(("pool2d", "max_pool2d_with_index"), _pool),
    **dict.fromkeys(("group_norm", "instance_norm"), _group_norm),
    **dict.fromkeys(("slice", "strided_slice"), _slice),
    **dict.fromkeys(("split", "split_with_num"), _split),
    "expand": _expand,
    "mean_all": lambda t, _, x: losses.reduced(t, x, "mean"),
    "min": lambda t, op, x, axes: -_reduction("max", t, op, -x, axes),
    **{name: partial(_any, name == "all") for name in ("any", "all")},
    **{name: partial(_extreme, name == "maximum") for name in ("maximum", "minimum")},
    **{name: partial(_argmax, name == "argmax") for name in ("argmax", "argmin")},
    "bitwise_and": lambda t, _, a, b: functions.bitwise(t, "multiply", a, b),
    "bitwise_or": lambda t, _, a, b: functions.bitwise(t, "add", a, b),
    "bitwise_not": lambda t, _, x: t.elementwise("equal", x, 0) if t.dtype(x) == "bool" else -1 - x,
    "numel": lambda t, _, x: np.array(np.prod(x.shape)),
    "eye": lambda t, _, rows, columns: np.eye(int(_numbers(rows)[0]), int(_numbers(columns)[0])),
    "one_hot": lambda t, _, x, depth: t.cast(functions.one_hot(t, x, _numbers(depth)[0]), "float"),
    "take_along_axis": _with_attributes(indexing.take_along, "axis"),
    "index_sample": lambda t, _, x, index: indexing.take_along(t, x, index, 1),
    "gather": lambda t, _, x, index, axis: t.take(
        x, t.reshape(index, index.shape[:1]), _numbers(axis)[0]
    ),
    "gather_nd": _gather_rows,
    "masked_fill": lambda t, _, x, mask, value: t.where(mask, value, x),
    "logsigmoid": lambda t, _, x: -losses.softplus(t, -x),
    "logsumexp": lambda t, op, x: functions.logsumexp(t, x, _axes(op, x), op.attrs()["keepdim"]),
    **dict.fromkeys(("diag", "diagonal"), _diagonal),
    "topk": lambda t, op, x, count: ordering.top_k(
        t, x, int(_numbers(count)[0]), op.attrs()["axis"], op.attrs()["largest"]
    ),
    "accuracy": lambda t, _, __, indices, labels: losses.reduced(
        t,
        t.reduce("sum", t.elementwise("equal", indices, t.reshape(labels, (-1, 1))), [1], False),
        "mean",
    ),
    "p_norm": _norm,
    "round": lambda t, op, x: functions.rounded(t, x),
    "isnan": lambda t, _, x: functions.is_nan(t, x),
    "expand_as": lambda t, _, x, other: t.expand(x, other.shape),
    "assign": lambda t, _, x: x,
    "cast": lambda t, op, x: t.converted(x, op.result(0).dtype.name.lower()),
    "add": lambda t, _, a, b: a + b,
    "scale": _scale,
    "pow": _with_attributes(functions.power, "y"),
    "tril": partial(_triangle, True),
    "triu": partial(_triangle, False),
    "embedding": _embedding,
    "clip": _clip,
    "gelu": lambda t, op, x: t.apply("gelu", x, approximate=op.attrs()["approximate"]),
    "leaky_relu": _leaky_relu,
    "prelu": _prelu,
    "elu": _with_attributes(functions.elu, "alpha"),
    "selu": _with_attributes(functions.elu, "alpha", "scale"),
    "softplus": _with_attributes(functions.softplus, "beta", "threshold"),
    "hardsigmoid": _with_attributes(functions.hard_sigmoid, "slope", "offset"),
    "softmax": _with_attributes(functions.softmax, "axis"),
    "log_softmax": lambda t, op, x: functions.softmax(t, x, op.attrs()["axis"], "log_softmax"),
    "matmul": _with_attributes(functions.matmul, "transpose_x", "transpose_y"),
    "linear_v2": lambda t, op, x, weight, bias: (
        functions.matmul(t, x, weight, False, op.attrs().get("transpose_weight", False)) + bias
    ),
    # Its other two results are lists for the backward pass, which the program unpacks.
    "einsum": lambda t, op, xs: [functions.einsum(t, op.attrs()["equation"], xs), (), ()],
    "conv2d_transpose": _conv_transposed,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "dropout": _dropout,
    "uniform": _uniform,
    "transpose": lambda t, op, x: t.transpose(x, op.attrs()["perm"]),
    "concat": lambda t, _, xs, axis: t.concat(xs, _numbers(axis)[0]),
    "stack": lambda t, op, xs: (
        t.stack(xs, op.attrs()["axis"])
        if any(isinstance(x, Symbol) for x in xs)
        else np.stack(xs, op.attrs()["axis"])
    ),
    "unbind": lambda t, op, x: tuple(t.unbind(x, op.attrs()["axis"])),
    "index_select": lambda t, op, x, index: t.take(x, index, op.attrs()["axis"], from_end=True),
    "flip": _with_attributes(windows.flip, "axis"),
    "roll": lambda t, op, x, shifts: windows.roll(t, x, _numbers(shifts), op.attrs()["axis"]),
    "tile": lambda t, _, x, counts: windows.tile(
        t, x, [*[1] * x.ndim, *_numbers(counts)][-max(x.ndim, len(counts)) :]
    ),
    "pad": lambda t, op, x, value: windows.pad(
        t, x, np.reshape(op.attrs()["paddings"], (-1, 2)).tolist(), value=_numbers(value)[0]
    ),
    "pad3d": _pad,
}
