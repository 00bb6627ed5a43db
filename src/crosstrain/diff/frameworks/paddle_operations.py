"""What Paddle's functions mean. Each entry's parameters are named as the function's are."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from crosstrain.diff.frameworks.patching import by_name
from crosstrain.diff.tracing import operations as op
from crosstrain.diff.tracing.call import Call
from crosstrain.diff.tracing.operations import Operation
from crosstrain.diff.tracing.tape import MatrixAxes


def describe(call: Call) -> Operation | None:
    if call.op == "matmul":
        return _matmul(*call.args, **call.kwargs)
    if inspect.isbuiltin(call.function):
        return _batch_norm_kernel(*call.args) if call.op == "batch_norm" else None
    named = by_name(TABLE, call)
    return None if named is None else TABLE[call.op](**named)


def _matmul(
    x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False, **_: Any
) -> Operation:
    return op.matmul(x, y, transpose_x, transpose_y)


def _channel(data_format: str) -> int:
    return -1 if data_format.endswith("C") else 1


def _conv(
    is_transposed: bool,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    data_format: str,
    padding_algorithm: Any = None,
    **_: Any,
) -> Operation:
    axes = MatrixAxes(
        *(((1,), (0,)) if is_transposed else ((0,), (1,))), tuple(range(2, weight.ndim))
    )
    sliding = (
        stride,
        padding_algorithm if padding_algorithm in ("SAME", "VALID") else padding,
        dilation,
    )
    return op.convolution(x, weight, bias, axes, data_format.endswith("C"), sliding, is_transposed)


def _pool(
    function: str,
    x: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    exclusive: bool = True,
    data_format: str = "NCL",
    **_: Any,
) -> Operation:
    return op.pool(
        function,
        x,
        data_format.endswith("C"),
        kernel_size,
        stride,
        padding,
        ceil_mode,
        not exclusive,
    )


def _batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    epsilon: float,
    data_format: str,
    use_global_stats: bool | None,
    **_: Any,
) -> Operation:
    # `use_global_stats=False` takes the batch's statistics in evaluation too.
    learns = training if use_global_stats is None else not use_global_stats
    weights = {"mean": running_mean, "variance": running_var, "scale": weight, "shift": bias}
    axis = _channel(data_format) if x.ndim > 2 else 1
    return op.batch_norm(x, axis, epsilon, 1 - momentum if learns else None, learns, **weights)


def _batch_norm_kernel(*args: Any) -> Operation:
    """The older `paddle.nn.BatchNorm` calls the kernel itself."""
    return _batch_norm(*args[:5], not args[5], *args[6:9], args[9] or None)  # type: ignore[call-arg]


def _layer_norm(
    kind: str, normalized_shape: Any, weight: Any, bias: Any = None, **named: Any
) -> Operation:
    x, epsilon = (
        named.get("x", named.get("input")),
        named["epsilon" if "epsilon" in named else "eps"],
    )
    return op.norm(kind, x, range(-np.size(normalized_shape), 0), epsilon, scale=weight, shift=bias)


def _group_norm(x: Any, weight: Any, bias: Any, data_format: str, **named: Any) -> Operation:
    axis, epsilon = _channel(data_format), named["epsilon" if "epsilon" in named else "eps"]
    return op.group_norm(
        x, axis, named.get("num_groups", x.shape[axis]), epsilon, scale=weight, shift=bias
    )


def _interpolate(
    x: Any, mode: str, align_corners: bool, align_mode: int, antialias: bool = False, **_: Any
) -> Operation:
    is_shifted = align_mode == 1 and "linear" in mode and not align_corners
    return op.resize(
        x, f"{mode} with align_mode=1" if is_shifted else mode, align_corners, antialias
    )


def _pad(
    x: Any,
    pad: Any,
    mode: str,
    value: float,
    data_format: str | None,
    pad_from_left_axis: bool = True,
    **_: Any,
) -> Operation:
    pairs = np.reshape(pad, (-1, 2)).tolist()
    if len(pairs) < x.ndim:
        is_last = bool(data_format and data_format.endswith("C"))
        pairs = [*[(0, 0)] * (x.ndim - len(pairs) - is_last), *pairs[::-1], *[(0, 0)] * is_last]
    elif not pad_from_left_axis:
        pairs = pairs[::-1]
    return op.pad(x, pairs, mode, value)


def _dropout(x: Any, p: float, axis: Any, training: bool, mode: str, **_: Any) -> Operation:
    mask = (
        None if axis is None else [n if k in np.ravel(axis) else 1 for k, n in enumerate(x.shape)]
    )
    found = op.dropout(x, p, training, mask)
    found.settings["mode"] = mode
    return found


TABLE: dict[str, Callable[..., Operation]] = {
    "linear": lambda x, weight, bias, **_: op.matmul(x, weight, bias=bias),
    "matmul": _matmul,
    "einsum": lambda equation, operands: op.einsum(equation, *operands),
    "tensordot": lambda x, y, axes, **_: op.tensordot(x, y, axes),
    "embedding": lambda x, weight, padding_idx, **_: op.lookup(weight, x, padding_idx),
    "batch_norm": _batch_norm,
    "layer_norm": partial(_layer_norm, "layer norm"),
    "rms_norm": partial(_layer_norm, "RMS norm"),
    "group_norm": _group_norm,
    "instance_norm": _group_norm,
    "interpolate": _interpolate,
    "pad": _pad,
    "dropout": _dropout,
    "rand": lambda **_: op.uniform(),
    "uniform": lambda min, max, **_: op.uniform(float(min), float(max)),
    "bernoulli": lambda x, p=None, **_: op.bernoulli(x.numpy() if p is None else p),
    "normal": lambda mean, std, **_: op.normal(float(mean), float(std)),
    **dict.fromkeys(("randn", "randn_like", "standard_normal"), lambda **_: op.normal()),
    **dict.fromkeys(("conv1d", "conv2d", "conv_nd"), partial(_conv, False)),
}
for _rank in (1, 2, 3):
    TABLE |= {
        f"conv{_rank}d_transpose": partial(_conv, True),
        f"max_pool{_rank}d": partial(_pool, "the maximum"),
        f"avg_pool{_rank}d": partial(_pool, "the average"),
    }
