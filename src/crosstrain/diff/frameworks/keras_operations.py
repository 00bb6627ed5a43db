"""What the functions of Keras and TensorFlow mean. Each entry takes their arguments in order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np

from crosstrain.diff.frameworks.patching import by_name
from crosstrain.diff.tracing import operations as op
from crosstrain.diff.tracing.call import Call
from crosstrain.diff.tracing.operations import Operation
from crosstrain.diff.tracing.tape import MatrixAxes


def describe(call: Call) -> Operation | None:
    if call.op in LAYERS:
        return LAYERS[call.op](*call.args, **call.kwargs)
    if call.name == "__matmul__":
        return op.matmul(*call.args)
    named = by_name(_TABLE, call)
    return None if named is None else _TABLE[call.op](*named.values())


def _is_last(data_format: str | None) -> bool:
    return (data_format or keras.config.image_data_format()).endswith(("last", "C"))


def _spatial(given: Any, x: Any) -> Any:
    """TensorFlow's own functions also take a number for the batch and one for the channels."""
    return given[1:-1] if np.ndim(given) and len(given) == len(x.shape) else given or 1


def _conv(
    form: str,
    x: Any,
    kernel: Any,
    strides: Any,
    padding: Any,
    data_format: Any,
    dilation: Any,
    *_: Any,
) -> Operation:
    last, taps = len(kernel.shape) - 1, tuple(range(len(kernel.shape) - 2))
    axes = {
        "plain": MatrixAxes((last,), (last - 1,), taps),
        "depthwise": MatrixAxes((last - 1, last), (), taps),
        "transposed": MatrixAxes((last - 1,), (last,), taps),
    }[form]
    sliding = _spatial(strides, x), _spatial(padding, x), _spatial(dilation, x)
    return op.convolution(
        x, kernel, None, axes, _is_last(data_format), sliding, form == "transposed"
    )


def _pool(
    function: str, x: Any, size: Any, strides: Any, padding: Any, data_format: Any, *_: Any
) -> Operation:
    strides = strides and _spatial(strides, x)
    return op.pool(function, x, _is_last(data_format), _spatial(size, x), strides, padding)


def _batch_norm(layer: Any, x: Any, training: Any = None, mask: Any = None) -> Operation:
    learns = bool(training and layer.trainable)
    statistics = {"mean": layer.moving_mean, "variance": layer.moving_variance}
    rate = 1 - layer.momentum if learns else None
    return op.batch_norm(
        x,
        layer.axis,
        layer.epsilon,
        rate,
        learns,
        scale=layer.gamma,
        shift=layer.beta,
        **statistics,
    )


def _layer_norm(layer: Any, x: Any) -> Operation:
    kind = "layer norm without centring" if getattr(layer, "rms_scaling", False) else "layer norm"
    return op.norm(
        kind, x, np.ravel(layer.axis).tolist(), layer.epsilon, scale=layer.gamma, shift=layer.beta
    )


def _dropout(layer: Any, x: Any, training: Any = False) -> Operation:
    return op.dropout(x, layer.rate, training, layer.noise_shape)


LAYERS: dict[str, Callable[..., Operation]] = {
    "Dropout": _dropout,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": lambda layer, x, **_: op.group_norm(
        x, layer.axis, layer.groups, layer.epsilon, scale=layer.gamma, shift=layer.beta
    ),
    "RMSNormalization": lambda layer, x: op.norm(
        "RMS norm", x, np.ravel(layer.axis).tolist(), layer.epsilon, scale=layer.scale
    ),
}
_TABLE: dict[str, Callable[..., Operation | None]] = {
    "matmul": lambda x, y, flip_x=False, flip_y=False, *_: op.matmul(x, y, flip_x, flip_y),
    "dot": lambda x, y: op.matmul(x, y) if len(y.shape) < 3 else None,
    "einsum": lambda equation, operands, *_: op.einsum(equation, *operands),
    "tensordot": lambda x, y, axes, *_: op.tensordot(x, y, axes),
    "take": lambda x, ids, axis: op.lookup(x, ids) if axis == 0 and len(x.shape) == 2 else None,
    "embedding_lookup": lambda x, ids, *_: op.lookup(x, ids),
    "depthwise_conv": partial(_conv, "depthwise"),
    "depthwise_conv2d": partial(_conv, "depthwise"),
    "conv_transpose": lambda x, kernel, strides, padding, _, *rest: _conv(
        "transposed", x, kernel, strides, padding, *rest
    ),
    "resize": lambda x, size, method, *rest: op.resize(x, method, False),
    "resize_bilinear": lambda x, size, align_corners, *_: op.resize(x, "linear", align_corners),
    "pad": lambda x, pairs, mode, value, *_: op.pad(x, pairs, mode, value),
    "dropout": lambda x, rate, mask, *_: op.dropout(x, rate, True, mask),
    "uniform": lambda shape, low, high, *_: op.uniform(
        float(low), float(1 if high is None else high)
    ),
    "binomial": lambda shape, counts, chance, *_: op.bernoulli(chance) if counts == 1 else None,
    **dict.fromkeys(
        ("normal", "truncated_normal"),
        lambda shape, mean, deviation, *_: op.normal(float(mean), float(deviation)),
    ),
    **dict.fromkeys(("conv", "conv1d", "conv2d", "conv3d", "convolution"), partial(_conv, "plain")),
    **dict.fromkeys(("max_pool", "max_pool2d"), partial(_pool, "the maximum")),
    **dict.fromkeys(("average_pool", "avg_pool", "avg_pool2d"), partial(_pool, "the average")),
}
