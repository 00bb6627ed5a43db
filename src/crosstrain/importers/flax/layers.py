"""The operations that stay whole: the marks of `recognising.py`, and JAX's own functions.

One that raises `Unsupported` is translated from its primitives instead.
"""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from crosstrain.graph import ctc, functions, indexing, losses, recurrent, windows
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import stateful
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import Tracer

BROADCAST = ("mask",)
"""The operands that are given with their axes of length 1, and not filled."""


def _batch_norm(
    t: Tracer,
    x: Any,
    mean: Any,
    var: Any,
    axis: int,
    epsilon: float,
    momentum: float | None,
    scale: Any = None,
    bias: Any = None,
) -> Any:
    given = x, *functions.affine_of(scale, bias, x.shape[axis]), mean, var
    options = {"axis": t.own_axis(x, axis), "epsilon": epsilon}
    if momentum is None:
        return t.apply("batch_norm", *given, **options)
    return t.apply("batch_norm_training", *given, **options, momentum=momentum, unbiased=False)


def _norm(
    centres: bool, t: Tracer, x: Any, axes: Any, epsilon: float, scale: Any = None, bias: Any = None
) -> Symbol:
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    x = t.transpose(x, order)
    if centres:
        y = functions.layer_norm(t, x, len(axes), scale, bias, epsilon)
    else:
        y = functions.rms_norm(t, x, len(axes), scale, epsilon)
    return t.transpose(y, np.argsort(order).tolist())


def _group_norm(
    t: Tracer, x: Any, groups: int, epsilon: float, scale: Any = None, bias: Any = None
) -> Symbol:
    return functions.group_norm(t, t.lift(x), groups, scale, bias, epsilon, x.ndim - 1)


def _dropout(t: Tracer, x: Any, rate: float, kept: Any = None) -> Any:
    return x if kept is None else t.apply("dropout", x, kept, rate=rate)


def _attention(
    t: Tracer, scale: float, causal: bool, bias: Any = None, mask: Any = None, **qkv: Any
) -> Symbol:
    query, key, value = (t.move(qkv[name], 1, 2) for name in ("query", "key", "value"))
    seen = None if mask is None else t.cast(mask, "bool")
    if causal:
        earlier = np.tri(query.shape[2], key.shape[2], dtype=bool)
        seen = earlier if seen is None else t.cast(seen * earlier, "bool")
    if seen is not None and (isinstance(seen, Symbol) or not seen.any(-1).all()):
        # JAX hides a score with a finite number, so a query that sees no key weighs all alike.
        sees = functions.any_of(t, t.lift(seen), [-1], True)
        query = t.where(sees, query, 0.0)
        bias = t.where(sees, t.where(seen, 0.0 if bias is None else bias, -math.inf), 0.0)
    elif seen is not None:
        bias = seen if bias is None else t.where(seen, bias, -math.inf)
    if bias is not None and bias.ndim < 4:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        bias = t.reshape(bias, shape) if isinstance(bias, Symbol) else bias.reshape(shape)
    return t.move(stateful.attention(t, (query, key, value), bias, scale, 0), 2, 1)


def _avg_pool(t: Tracer, x: Any, size: Any, strides: Any, pads: Any, counts_padding: bool) -> Any:
    window = size, strides, pads
    return windows.pool(t, "avg_pool", x, "NHWC", *window, counts_padding=counts_padding)


def _resize(t: Tracer, x: Symbol, shape: Any, method: str, antialias: bool) -> Symbol:
    matrices = {
        axis: np.asarray(jax.image.resize(np.eye(old), (new, old), method, antialias))
        for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True))
        if old != new
    }
    return windows.resize(t, x, method, matrices)


def _cell_weights(t: Tracer, kind: str, own: dict[str, Any]) -> recurrent.Weights:
    """A cell has one layer for all of a side's gates, or one for each gate."""

    def joined(side: str, name: str) -> Any:
        if f"dense_{side}.kernel" in own:
            return own.get(f"dense_{side}.{name}")
        gates = {"lstm": "ifgo", "gru": "rzn", "rnn": [""]}[kind]
        parts = [own.get(f"{side}{gate}.{name}") for gate in gates]
        if all(each is None for each in parts):
            return None
        absent = np.zeros(own[f"{side}{gates[0]}.kernel"].shape[1])
        return t.concat([absent if each is None else each for each in parts], -1)

    kernels = (t.transpose(joined(side, "kernel"), (1, 0)) for side in "ih")
    return recurrent.Weights(*kernels, *(joined(side, "bias") for side in "ih"))


def _recurrent(
    t: Tracer,
    x: Any,
    kind: str,
    return_carry: bool,
    time_major: bool,
    reverse: bool,
    keep_order: bool,
    lengths: Any = None,
    **own: Any,
) -> list[Symbol]:
    """Flax goes on computing past a sequence's length, and takes the state from its last step."""

    def flipped(x: Symbol) -> Symbol:
        if lengths is None:
            return windows.flip(t, x, 1)
        places = (t.unsqueeze(lengths, 1) + np.arange(x.shape[1])[::-1]) % x.shape[1]
        with t.tagging("inside"):
            return indexing.read(t, x, {0: np.arange(x.shape[0])[:, None], 1: places})

    x = t.move(x, 0, 1) if time_major else t.lift(x)
    backwards = reverse and keep_order and lengths is None
    reverse &= not backwards
    x, state = flipped(x) if reverse else x, [own[name] for name in "hc" if name in own]
    weights = _cell_weights(t, kind, own)
    run = partial(recurrent.layer, t, kind, x, weights, state, reverse=backwards)
    y, *last = run()
    if lengths is not None:
        # A length of 0 is an index of -1 to Flax.
        _, *last = run(recurrent.Steps(t.where(lengths < 1, lengths + x.shape[1], lengths)))
    y = flipped(y) if reverse and keep_order else y
    return [*(last[::-1] if return_carry else ()), t.move(y, 0, 1) if time_major else y]


def _ctc(t: Tracer, logits: Any, unread: Any, labels: Any, unused: Any, blank: int) -> Symbol:
    """The graph takes lengths, so labels that do not fit, or padding part-way, give NaN."""
    steps, counts = (
        t.reduce("sum", 1 - t.lift(t.cast(e, "float")), [1], False) for e in (unread, unused)
    )
    is_padding = t.apply("arange", length=logits.shape[1]) >= t.unsqueeze(steps, 1)
    is_at_end = functions.any_of(t, t.elementwise("equal", is_padding, unread), [1], False, True)
    return t.where(
        is_at_end, ctc.losses(t, logits, labels, steps, counts, blank, math.nan), math.nan
    )


MARKS: dict[str, Handler] = {
    "batch_norm": _batch_norm,
    "layer_norm": partial(_norm, True),
    "rms_norm": partial(_norm, False),
    "group_norm": _group_norm,
    "dropout": _dropout,
    "embed": lambda t, table, ids: t.take(table, ids, 0, from_end=True),
    "attention": _attention,
    "avg_pool": _avg_pool,
    "resize": _resize,
    "recurrent": _recurrent,
    "ctc": _ctc,
    "gelu": lambda t, x, approximate: t.apply("gelu", x, approximate=approximate),
    "softmax": functions.softmax,
    "log_softmax": partial(functions.softmax, op="log_softmax"),
    "mean": lambda t, x, axes, keep: t.reduce("mean", x, axes, keep),
    "to_float32": lambda t, x: t.converted(x, "float32"),
}


def _activation(op: str, t: Tracer, x: Symbol) -> Symbol:
    return t.cast(t.apply(op, t.cast(x, "float")), t.dtype(x) if "relu" in op else "float")


def _logaddexp(t: Tracer, *xs: Any) -> Symbol:
    shape = np.broadcast_shapes(*map(np.shape, xs))
    both = t.stack([t.expand(t.lift(t.cast(x, "float")), shape) for x in xs], -1)
    return functions.logsumexp(t, both, [-1], False)


FUNCTIONS: dict[str, Handler] = {
    **{name: partial(_activation, name) for name in ("relu", "relu6", "silu")},
    "hard_silu": partial(_activation, "hard_swish"),
    "softplus": lambda t, x: losses.softplus(t, t.cast(x, "float")),
    "mish": lambda t, x: functions.mish(t, t.cast(x, "float")),
    "logaddexp": _logaddexp,
}
