"""The operators of PyTorch's convolutions, pools, resizing, norms and attention."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from crosstrain.graph import functions, indexing, sampling, windows
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.graph.windows import both_sides, for_each_axis
from crosstrain.importers import stateful
from crosstrain.importers.operators import Handler, registering
from crosstrain.importers.torch.float64 import RMS_EPSILON
from crosstrain.importers.tracer import Tracer

OPERATORS: dict[str, Handler] = {
    "layer_norm": lambda t, _, x, shape, *rest: functions.layer_norm(t, x, len(shape), *rest[:3]),
    "group_norm": lambda t, _, x, groups, *rest: functions.group_norm(t, x, groups, *rest[:3]),
}
_for = registering(OPERATORS)


def _batched(t: Tracer, x: Any, rank: int, function: Callable[[Any], Symbol]) -> Symbol:
    """A layer also takes one example, with no axis for the batch."""
    return function(x) if x.ndim == rank else t.select(function(t.unsqueeze(x, 0)), 0, 0)


@_for("conv1d", "conv2d", "conv3d")
def _conv(t: Tracer, _: Any, x: Any, kernel: Any, bias: Any, strides: Any, *rest: Any) -> Symbol:
    padding, dilations, _groups = rest
    pads = both_sides(0 if isinstance(padding, str) else padding, kernel.ndim)
    if padding == "same":
        spans = (np.array(kernel.shape[2:]) - 1) * dilations
        pads = tuple(width for span in spans.tolist() for width in (span // 2, span - span // 2))
    window = ("NCHW", "OIHW"), strides, pads, dilations
    return _batched(t, x, kernel.ndim, lambda x: windows.conv(t, x, kernel, bias, *window))


@_for("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transposed(t: Tracer, made: Any, x: Any, kernel: Any, bias: Any, *rest: Any) -> Symbol:
    strides, padding, _, groups, dilations = rest
    before, area = for_each_axis(padding, kernel.ndim), made.shape[2 - kernel.ndim :]

    def convolve(x: Any) -> Symbol:
        y = windows.conv_transposed(t, x, kernel, "NCHW", strides, before, area, dilations, groups)
        return y if bias is None else t.apply("bias_add", y, bias, axis=1)

    return _batched(t, x, kernel.ndim, convolve)


@_for("convolution")
def _any_conv(t: Tracer, made: Any, *given: Any) -> Symbol:
    *first, dilations, is_transposed, extra, groups = given[:9]
    if is_transposed:
        return _conv_transposed(t, made, *first, extra, groups, dilations)
    return _conv(t, made, *first, dilations, groups)


def _max_pool(rank: int, t: Tracer, made: Any, x: Symbol, size: Any, *rest: Any) -> Any:
    strides, padding, dilations, rounds_up = rest
    size, strides, dilations = (for_each_axis(e, rank) for e in (size, strides or size, dilations))
    pads, wants_places = both_sides(padding, rank), isinstance(made, tuple | list)
    if max(dilations) == 1 and not wants_places:
        window = "NCHW", size, strides, pads
        return _batched(
            t, x, rank, lambda x: windows.pool(t, "max_pool", x, *window, rounds_up=rounds_up)
        )
    area, new = x.shape[2 - rank :], (made[0] if wants_places else made).shape[2 - rank :]
    ends = (np.array(new) - 1) * strides + (np.array(size) - 1) * dilations + 1 - area - pads[::2]
    own = size, strides, tuple(np.ravel([pads[::2], ends], "F")), dilations
    places = windows.patches(t, np.arange(math.prod(area)).reshape(area), *own)
    both = _first_largest(t, windows.patches(t, x, *own, -math.inf), places)
    return both if wants_places else both[0]


def _first_largest(t: Tracer, seen: Symbol, places: Symbol) -> list[Symbol]:
    first = t.unsqueeze(functions.argmax(t, seen, -1), -1)
    with t.tagging("inside"):
        both = (indexing.take_along(t, t.expand(e, seen.shape), first, -1) for e in (seen, places))
        return [t.select(each, -1, 0) for each in both]


def _avg_pool(rank: int, t: Tracer, _: Any, x: Symbol, size: Any, *rest: Any) -> Symbol:
    strides, padding, rounds_up, counts_padding, *divisor = rest
    if any(divisor) and rounds_up:
        raise Unsupported("it has both `divisor_override` and `ceil_mode`")
    how = {"rounds_up": rounds_up, "counts_padding": counts_padding or any(divisor)}
    window = "NCHW", size, strides or size, both_sides(padding, rank)
    y = _batched(t, x, rank, lambda x: windows.pool(t, "avg_pool", x, *window, **how))
    return y * (math.prod(for_each_axis(size, rank)) / divisor[0]) if any(divisor) else y


def _adaptive(op: Any, count: int, t: Tracer, made: Any, x: Symbol, _: Any) -> Any:
    sizes = (made if op == "mean" else made[0]).shape[-count:]
    y = windows.adaptive_pool(t, op, x, dict(zip(range(-count, 0), sizes, strict=True)))
    if op == "mean":
        return y
    places = np.arange(math.prod(area := x.shape[-count:])).reshape(area)
    return [y, _first_largest(t, *(windows.bin_values(t, each, sizes) for each in (x, places)))[1]]


@_for("max_unpool2d", "max_unpool3d")
def _unpool(t: Tracer, made: Any, x: Symbol, places: Any, area: Sequence[int], *_: Any) -> Symbol:
    values, index = (t.reshape(e, (*x.shape[: -len(area)], -1)) for e in (x, places))
    zeros = np.zeros((*values.shape[:-1], math.prod(area)))
    return t.reshape(indexing.write(t, zeros, indexing.along(index, -1), values), made.shape)


def _resize(op: Any, t: Tracer, made: Any, x: Symbol, _: Any, *options: Any) -> Symbol:
    """Resizing is linear, so what PyTorch makes of an identity is its matrix."""
    (*flags, scales), matrices, count = options, {}, x.ndim - 2
    for axis in range(2, x.ndim):
        # An image of one row would take another path, so each line of the identity is a square.
        lines = torch.eye(length := x.shape[axis], dtype=torch.float64)
        images = lines.view(length, 1, length, *[1] * (count - 1)).expand(-1, 1, *[length] * count)
        size = None if scales else [made.shape[axis]] * count
        resized = op(images.contiguous(), size, *flags, scales and [scales[axis - 2]] * count)
        matrices[axis] = resized.reshape(length, made.shape[axis], -1)[..., 0].T.numpy()
    return windows.resize(t, x, re.sub(r"_?upsample_|\dd|\.vec", "", op.__name__), matrices)


@_for("im2col")
def _unfold(t: Tracer, _: Any, x: Symbol, size: Any, *rest: Any) -> Symbol:
    dilations, padding, strides = map(windows.pair, rest)
    window = windows.pair(size), strides, both_sides(padding), dilations
    return _batched(t, x, 4, lambda x: windows.unfold(t, x, *window))


@_for("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(
    t: Tracer, _: Any, x: Any, grid: Any, mode: int, padding: int, aligned: bool
) -> Symbol:
    how = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return sampling.grid_sample(t, t.lift(x), t.lift(grid), *how, aligned)


_RESIZING = ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "upsample_bicubic2d"]
for _count, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _RESIZING += (
        f"{e}{_count}d"
        for e in ("upsample_nearest", "_upsample_nearest_exact", f"upsample_{_linear}")
    )
    OPERATORS |= {
        f"max_pool{_count}d": partial(_max_pool, _count + 2),
        f"max_pool{_count}d_with_indices": partial(_max_pool, _count + 2),
        f"avg_pool{_count}d": partial(_avg_pool, _count + 2),
        f"adaptive_avg_pool{_count}d": partial(_adaptive, "mean", _count),
        f"adaptive_max_pool{_count}d": partial(_adaptive, "max", _count),
    }
for _name in _RESIZING:
    OPERATORS[f"{_name.lstrip('_')}.vec"] = partial(_resize, getattr(torch.ops.aten, _name).vec)


@_for("batch_norm")
def _batch_norm(t: Tracer, _: Any, x: Symbol, weight: Any, bias: Any, *rest: Any) -> Symbol:
    mean, variance, training, momentum, epsilon, _cudnn = rest
    if mean is None and all(length % t.batch for length in x.shape):
        # It is over a weight, as in weight standardisation.
        y = t.move(functions.layer_norm(t, t.move(x, 1, 0), x.ndim - 1, None, None, epsilon), 0, 1)
        y = y if weight is None else y * functions.along(t, weight, x, 1)
        return y if bias is None else y + functions.along(t, bias, x, 1)
    kept = 1 - momentum if training else None
    return stateful.batch_norm(t, x, (weight, bias), (mean, variance), 1, epsilon, kept, True)


@_for("instance_norm")
def _instance_norm(t: Tracer, _: Any, x: Symbol, weight: Any, bias: Any, *rest: Any) -> Symbol:
    mean, variance, uses_input, momentum, epsilon, _cudnn = rest
    if not uses_input:
        return stateful.batch_norm(t, x, (weight, bias), (mean, variance), 1, epsilon, None)
    if mean is not None:
        area = range(2, x.ndim)
        seen = t.reduce("mean", x, area, False), functions.variance(t, x, area, False, 1)
        for old, new in zip((mean, variance), seen, strict=True):
            t.carry(
                old, t.latest(old) * (1 - momentum) + t.reduce("mean", new, [0], False) * momentum
            )
    return functions.group_norm(t, x, x.shape[1], weight, bias, epsilon)


@_for("rms_norm")
def _rms_norm(t: Tracer, _: Any, x: Symbol, shape: list[int], weight: Any, epsilon: Any) -> Symbol:
    return functions.rms_norm(t, x, len(shape), weight, RMS_EPSILON if epsilon is None else epsilon)


@_for("scaled_dot_product_attention")
def _attention(t: Tracer, _: Any, query: Any, key: Any, value: Any, *rest: Any) -> Symbol:
    mask, rate, is_causal, scale, shares_heads = rest
    if shares_heads:
        heads = np.repeat(np.arange(key.shape[-3]), query.shape[-3] // key.shape[-3])
        key, value = (t.take(each, heads, -3) for each in (key, value))
    mask = np.tri(query.shape[-2], key.shape[-2], dtype=bool) if is_causal else mask
    return stateful.attention(t, (query, key, value), mask, scale or query.shape[-1] ** -0.5, rate)


@_for("feature_dropout")
def _channel_dropout(t: Tracer, _: Any, x: Symbol, rate: float, training: bool) -> Symbol:
    return stateful.dropout(t, x, rate, (*x.shape[:2], *[1] * (x.ndim - 2))) if training else x
