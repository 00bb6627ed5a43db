"""The kernels of Paddle's losses. A function takes the tracer, the operator and its inputs."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from paddle import _C_ops

from crosstrain.graph import functions, losses
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import Tracer


def _cross_entropy(t: Tracer, op: Any, x: Symbol, labels: Any) -> list[Symbol]:
    options = op.attrs()
    axis = options["axis"]
    x, labels = t.move(x, axis, -1), t.move(labels, axis, -1)
    has_logits = options["use_softmax"]
    logs = functions.softmax(t, x, -1, "log_softmax") if has_logits else t.apply("log", x)
    if options["soft_label"] and has_logits:
        terms = losses.soft_cross_entropy(t, x, labels)
    elif options["soft_label"]:
        terms = -t.reduce("sum", logs * labels, [-1], False)
    else:
        is_kept = functions.not_equal(t, labels := t.select(labels, -1, 0), options["ignore_index"])
        labels = t.where(is_kept, labels, 0)
        each = losses.cross_entropy(t, x, labels) if has_logits else -losses.picked(t, logs, labels)
        terms = t.where(is_kept, each, 0.0)
    return [t.move(each, -1, axis) for each in (t.apply("exp", logs), t.unsqueeze(terms, -1))]


def _likelihood(t: Tracer, op: Any, x: Symbol, labels: Any, weight: Any) -> Symbol:
    is_kept = functions.not_equal(t, labels, op.attrs()["ignore_index"])
    labels, how = t.where(is_kept, labels, 0), op.attrs()["reduction"]
    weights = t.cast(is_kept, "float") if weight is None else t.take(weight, labels, 0) * is_kept
    terms = -losses.picked(t, t.move(x, 1, -1), labels) * weights
    if how != "mean":
        return losses.reduced(t, terms, how)
    total = losses.reduced(t, weights, "sum")
    return losses.reduced(t, terms, "sum") / t.where(total > 0, total, 1.0)


def _binary_of_logits(t: Tracer, op: Any, x: Symbol, labels: Any, positive: Any) -> Symbol:
    if op.attrs()["normalize"]:
        raise Unsupported("it normalises")
    terms = losses.binary_cross_entropy(t, x, labels, positive)
    if positive is None:
        # At a logit of exactly 0, the kernel's gradient is 1 less than the true one.
        terms = terms - t.where(t.elementwise("equal", x, 0), x - t.apply("stop_gradient", x), 0.0)
    return t.where(t.elementwise("equal", labels, op.attrs()["ignore_index"]), 0.0, terms)


def _divergence(t: Tracer, op: Any, x: Symbol, y: Any) -> Symbol:
    how = op.attrs()["reduction"]
    if op.attrs()["log_target"]:
        terms = t.apply("exp", y) * (y - x)
    else:
        terms = t.where(y > 0, losses.xlogy(t, y, y) - y * x, 0.0)
    if how == "batchmean":
        return losses.reduced(t, terms, "sum") / t.count(x, [0])
    return losses.reduced(t, terms, how)


def _smoothed(t: Tracer, op: Any, labels: Any, prior: Any) -> Symbol:
    share = op.attrs()["epsilon"]
    return labels * (1 - share) + (1 / labels.shape[-1] if prior is None else prior) * share


LOSSES: dict[str, Handler] = {
    "cross_entropy_with_softmax": _cross_entropy,
    "nll_loss": _likelihood,
    "bce_loss": lambda t, _, x, y: losses.binary_cross_entropy_of_chances(t, x, y),
    "sigmoid_cross_entropy_with_logits": _binary_of_logits,
    "huber_loss": lambda t, op, x, y: losses.huber(t, x - y, op.attrs()["delta"]),
    "kldiv_loss": _divergence,
    "label_smooth": _smoothed,
}


def in_any_precision() -> AbstractContextManager[object]:
    """Let the kernels that take only float32, or only one type, run in a float64 proof."""
    likelihood = _C_ops.nll_loss

    def log_loss(x: Any, y: Any, epsilon: float) -> Any:
        return -(y * (x + epsilon).log() + (1 - y) * (1 - x + epsilon).log())

    def nll_loss(x: Any, labels: Any, weight: Any, *options: Any) -> Any:
        return likelihood(x, labels, None if weight is None else weight.astype(x.dtype), *options)

    return patch.multiple(_C_ops, log_loss=log_loss, nll_loss=nll_loss)
