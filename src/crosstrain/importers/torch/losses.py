"""PyTorch's losses. Each function takes the tracer, and then its operator's arguments."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from crosstrain.graph import ctc, functions, losses
from crosstrain.graph.symbols import Symbol, Unsupported, idiom
from crosstrain.importers.operators import Handler
from crosstrain.importers.torch.ops import clamp
from crosstrain.importers.tracer import Tracer

LOSSES: dict[str, Handler] = {}
_REDUCTIONS = ("none", "mean", "sum")


def _loss(*names: str, reduction: int = -1) -> Callable[[Handler], Handler]:
    """Register a loss of each element. `reduction` is the place of that argument."""

    def register(each: Handler) -> Handler:
        def handler(t: Tracer, *given: Any) -> Symbol:
            arguments = list(given)
            how = _REDUCTIONS[arguments.pop(reduction)]
            return losses.reduced(t, each(t, *arguments), how)

        LOSSES.update(dict.fromkeys(names, handler))
        return each

    return register


def _at_least_zero(t: Tracer, x: Symbol) -> Symbol:
    return clamp(t, x, 0.0, None)


def _over_labels(
    t: Tracer, each: Handler, labels: Any, weight: Any, reduction: int, ignored: int, *spread: Any
) -> Symbol:
    """`each` gives the losses of the labels. `spread` is the smoothing, and its term."""
    is_kept = functions.not_equal(t, labels, ignored)
    labels = t.where(is_kept, labels, 0)
    weights = t.cast(is_kept, "float") if weight is None else t.take(weight, labels, 0) * is_kept
    terms = each(labels) if weight is None else each(labels) * weights
    if spread:
        terms = terms * (1 - spread[0]) + spread[1] * spread[0]
    terms = t.where(is_kept, terms, 0.0)
    if _REDUCTIONS[reduction] != "mean":
        return losses.reduced(t, terms, _REDUCTIONS[reduction])
    return losses.reduced(t, terms, "sum") / losses.reduced(t, weights, "sum")


@idiom
def pytorch_cross_entropy(t: Tracer, x: Symbol, labels: Any, weight: Any, *options: Any) -> Symbol:
    reduction, ignored, smoothing = options
    logits = t.move(x, min(1, x.ndim - 1), -1)
    logs = functions.softmax(t, logits, -1, "log_softmax")
    logs = logs if weight is None else logs * weight
    spread = (smoothing, -t.reduce("mean", logs, [-1], False)) if smoothing else ()
    if t.dtype(labels) != "float":
        each = partial(losses.cross_entropy, t, logits)
        return _over_labels(t, each, labels, weight, reduction, ignored, *spread)
    terms = -t.reduce("sum", logs * t.move(labels, min(1, x.ndim - 1), -1), [-1], False)
    terms = terms * (1 - smoothing) + spread[1] * smoothing if spread else terms
    return losses.reduced(t, terms, _REDUCTIONS[reduction])


def _likelihood(t: Tracer, x: Symbol, *given: Any) -> Symbol:
    logs = t.move(x, min(1, x.ndim - 1), -1)
    return _over_labels(t, lambda labels: -losses.picked(t, logs, labels), *given)


LOSSES["cross_entropy_loss"] = pytorch_cross_entropy
LOSSES |= dict.fromkeys(("nll_loss", "nll_loss2d", "nll_loss_nd"), _likelihood)
_loss("mse_loss")(lambda t, x, y: functions.power(t, x - y, 2))
_loss("l1_loss")(lambda t, x, y: t.apply("abs", x - y))
_loss("huber_loss", reduction=2)(lambda t, x, y, delta: losses.huber(t, x - y, delta))
_loss("soft_margin_loss")(lambda t, x, y: losses.softplus(t, -(x * y)))
_loss("margin_ranking_loss")(lambda t, a, b, y, margin: _at_least_zero(t, (b - a) * y + margin))


@_loss("smooth_l1_loss", reduction=2)
def _smooth_l1(t: Tracer, x: Any, y: Any, beta: float) -> Symbol:
    return losses.huber(t, x - y, beta) / beta if beta else t.apply("abs", x - y)


@_loss("binary_cross_entropy")
def _binary(t: Tracer, x: Symbol, y: Any, weight: Any) -> Symbol:
    terms = losses.binary_cross_entropy_of_chances(t, x, y)
    return terms if weight is None else terms * weight


@_loss("binary_cross_entropy_with_logits")
def _binary_of_logits(t: Tracer, x: Symbol, y: Any, weight: Any, positive: Any) -> Symbol:
    terms = losses.binary_cross_entropy(t, x, y, positive)
    return terms if weight is None else terms * weight


@_loss("kl_div", reduction=2)
def _divergence(t: Tracer, x: Any, y: Any, is_log: bool) -> Symbol:
    return t.apply("exp", y) * (y - x) if is_log else losses.xlogy(t, y, y) - y * x


@_loss("poisson_nll_loss")
def _poisson(t: Tracer, x: Symbol, y: Any, is_log: bool, is_full: bool, epsilon: float) -> Symbol:
    terms = t.apply("exp", x) - x * y if is_log else x - t.apply("log", x + epsilon) * y
    if not is_full:
        return terms
    logs = t.apply("log", t.where(y > 1, y, 1.0))
    return terms + t.where(y > 1, logs * y - y + (logs + math.log(math.tau)) * 0.5, 0.0)


@_loss("hinge_embedding_loss")
def _hinge(t: Tracer, x: Symbol, y: Any, margin: float) -> Symbol:
    apart = t.where(functions.not_equal(t, y, 1), _at_least_zero(t, margin - x), 0.0)
    return apart + t.where(functions.not_equal(t, y, -1), x, 0.0)


@_loss("cosine_embedding_loss")
def _cosine(t: Tracer, a: Any, b: Any, y: Any, margin: float) -> Symbol:
    ab, aa, bb = (t.reduce("sum", t.lift(e), [-1], False) for e in (a * b, a * a, b * b))
    cosines = ab / t.apply("sqrt", (aa + 1e-12) * (bb + 1e-12))
    apart = t.where(t.elementwise("equal", y, -1), _at_least_zero(t, cosines - margin), 0.0)
    return apart + t.where(t.elementwise("equal", y, 1), 1 - cosines, 0.0)


@_loss("triplet_margin_loss")
def _triplet(t: Tracer, anchor: Any, positive: Any, negative: Any, *options: Any) -> Symbol:
    margin, order, epsilon, swaps = options
    pairs = (anchor, positive), (anchor, negative), (positive, negative)
    near, far, other = (functions.norm(t, a - b + epsilon, order, [-1], False) for a, b in pairs)
    far = t.where(far < other, far, other) if swaps else far
    return _at_least_zero(t, near - far + margin)


@_loss("multi_margin_loss")
def _multi_margin(t: Tracer, x: Symbol, y: Any, order: int, margin: float, weight: Any) -> Symbol:
    gaps = t.apply("relu", x - t.unsqueeze(losses.picked(t, x, y), -1) + margin)
    gaps = t.where(functions.one_hot(t, y, x.shape[-1]), 0.0, gaps * gaps if order == 2 else gaps)
    terms = t.reduce("mean", gaps, [-1], False)
    return terms if weight is None else terms * t.take(weight, y, 0)


@_loss("multilabel_margin_loss")
def _multi_label_margin(t: Tracer, x: Symbol, y: Any) -> Symbol:
    """The labels of an example end at its first -1."""
    count = x.shape[-1]
    is_listed = functions.matmul(t, t.cast(y < 0, "float"), np.tri(count).T) < 0.5
    chosen = functions.one_hot(t, t.where(is_listed, y, 0), count) * t.unsqueeze(is_listed, -1)
    times = t.reduce("sum", chosen, [-2], False)
    gaps = t.apply("relu", 1 - t.unsqueeze(x, -1) + t.unsqueeze(x, -2))
    weights = t.unsqueeze(times, -1) * t.unsqueeze(times < 0.5, -2)
    return t.reduce("sum", gaps * weights, [-2, -1], False) / count


def _ctc(t: Tracer, logs: Symbol, labels: Any, *rest: Any) -> Symbol:
    (steps, counts), (blank, reduction, is_zeroed) = rest[:2], rest[2:]
    if labels.ndim != 2 or logs.ndim != 3:
        raise Unsupported("its targets are joined end to end; give it padded rows")
    counts = t.lift(counts)
    unaligned = 0.0 if is_zeroed else math.inf
    terms = ctc.losses(t, t.move(logs, 0, 1), labels, steps, counts, blank, unaligned)
    how = _REDUCTIONS[reduction]
    return losses.reduced(
        t, terms / t.where(counts < 1, 1, counts) if how == "mean" else terms, how
    )


LOSSES["ctc_loss"] = _ctc


@torch.library.custom_op("crosstrain::ctc_loss", mutates_args=())
def _whole_ctc(
    logs: torch.Tensor,
    labels: torch.Tensor,
    steps: torch.Tensor,
    counts: torch.Tensor,
    blank: int,
    reduction: int,
    is_zeroed: bool,
) -> torch.Tensor:
    return torch.ops.aten.ctc_loss(logs, labels, steps, counts, blank, reduction, is_zeroed)


@_whole_ctc.register_fake
def _(logs: Any, *given: Any) -> Any:
    return logs.new_empty(() if given[4] else logs.shape[1:2])


def ctc_loss(logs: Any, labels: Any, steps: Any, counts: Any, *options: Any) -> Any:
    """Stand in for PyTorch's own in a trace, which cannot size its table of alignments."""
    return _whole_ctc(logs, labels, torch.as_tensor(steps), torch.as_tensor(counts), *options)


def gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    """Stand in for PyTorch's own in a trace, which cannot follow its check of the variance."""
    var = torch.as_tensor(var)
    var = var.unsqueeze(-1) if 0 < var.ndim < input.ndim else var
    var = var + (var.clamp(min=eps) - var).detach()
    terms = (var.log() + (input - target) ** 2 / var + (math.log(math.tau) if full else 0)) / 2
    return terms if reduction == "none" else getattr(terms, reduction)()
