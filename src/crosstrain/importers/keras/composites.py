"""Keras's functions and layers that stay whole in a graph.

A handler takes the tracer and the arguments of Keras's own function. A layer's takes the layer and
its weights first.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src import backend as kernels
from tensorflow.python.ops import gen_nn_ops

from crosstrain.graph import ctc, functions
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import stateful
from crosstrain.importers.keras import window_ops
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import Tracer


def _ctc(t: Tracer, labels: Any, logits: Symbol, counts: Any, steps: Any, blank: Any) -> Symbol:
    """TensorFlow's loss for labels that do not fit is only its stand-in for infinity."""
    return ctc.losses(t, logits, labels, steps, counts, int(blank or 0), math.inf)


def _tf_ctc(
    t: Tracer, labels: Any, logits: Symbol, counts: Any, steps: Any, *options: Any
) -> Symbol:
    is_time_major, unique, blank, _ = options
    if unique is not None or isinstance(labels, tf.SparseTensor):
        raise Unsupported("its labels are sparse, or given as `unique`")
    return _ctc(t, labels, t.move(logits, 0, int(is_time_major)), counts, steps, blank)


_OF_KERAS: dict[str, Handler] = {
    "conv": window_ops.conv,
    "depthwise_conv": window_ops.depthwise,
    "separable_conv": window_ops.separable,
    "gelu": lambda t, x, approximate: t.apply("gelu", x, approximate=bool(approximate)),
    "silu": lambda t, x: t.apply("silu", x),
    "hard_silu": lambda t, x: t.apply("hard_swish", x),
    "ctc_loss": _ctc,
}
FUNCTIONS: list[tuple[Any, str, Handler]] = [
    *((kernels.ops.nn, name, handler) for name, handler in _OF_KERAS.items()),
    *((gen_nn_ops, f"{e}3d", partial(window_ops.pool3d, e)) for e in ("max_pool", "avg_pool")),
    (tf.nn, "ctc_loss", _tf_ctc),
]


def _batch_norm(t: Tracer, layer: Any, weights: Any, x: Symbol, training: Any, _: Any) -> Symbol:
    affine = weights.get("gamma"), weights.get("beta")
    statistics = weights["moving_mean"], weights["moving_variance"]
    momentum = layer.momentum if training and layer.trainable else None
    return stateful.batch_norm(t, x, affine, statistics, layer.axis, layer.epsilon, momentum)


def _layer_norm(t: Tracer, layer: Any, weights: Any, x: Symbol) -> Symbol:
    axes = sorted(axis % x.ndim for axis in np.ravel(layer.axis))
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    affine = weights.get("gamma"), weights.get("beta")
    y = functions.layer_norm(t, t.transpose(x, order), len(axes), *affine, layer.epsilon)
    return t.transpose(y, np.argsort(order).tolist())


LAYERS: dict[str, Handler] = {"BatchNormalization": _batch_norm, "LayerNormalization": _layer_norm}


def stays_whole(layer: Any, _: Any, training: Any = False, mask: Any = None) -> bool:
    """Say whether a call of one of the LAYERS is the plain norm. Any other is traced inside."""
    is_special = mask is not None or getattr(layer, "renorm", False)
    return not (
        getattr(layer, "rms_scaling", False) or (is_special and training and layer.trainable)
    )
