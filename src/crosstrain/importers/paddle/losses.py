"""The kernels of Paddle's losses. A function takes the tracer, the operator and its inputs."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
from paddle import _C_ops

from crosstrain.graph import ctc, functions, losses, ordering, windows
from crosstrain.graph.loops import Symbols, scan
from crosstrain.graph.symbols import Symbol, Unsupported, Writer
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


def with_gradient(t: Tracer, x: Symbol, factor: Any) -> Symbol:
    """Keep the value, and multiply its gradient."""
    fixed = t.apply("stop_gradient", x)
    return fixed + (x - fixed) * factor


def _ctc(t: Tracer, op: Any, logits: Symbol, labels: Any, steps: Any, counts: Any) -> Symbol:
    """Labels that do not fit into their steps have a loss of 0."""
    each = ctc.losses(t, t.move(logits, 0, 1), labels, steps, counts, op.attrs()["blank"], 0)
    if op.attrs()["norm_by_times"]:
        each = with_gradient(t, each, 1 / t.cast(steps, "float"))
    return t.unsqueeze(each, 1)


def _transducer(t: Tracer, op: Any, logs: Symbol, labels: Any, steps: Any, counts: Any) -> Symbol:
    """`logs` are N×T×(U+1)×C. As on Paddle's CPU, they are taken to be logarithms of chances."""
    (size, length, width, _), options = logs.shape, op.attrs()
    labels = t.where(t.unsqueeze(counts, 1) > np.arange(width - 1), labels, 0)
    labels = t.expand(t.unsqueeze(labels, 1), (size, length, width - 1))
    emitted = losses.picked(t, t.slice(logs, 2, slice(-1)), labels)
    emitted = with_gradient(t, emitted, 1 + options["fastemit_lambda"])
    # With the labels' running sums, the ways through one step are a running `logsumexp`.
    sums = ordering.cumsum(t, windows.pad(t, emitted, [(0, 0), (0, 0), (1, 0)]), 2)

    def step(t: Writer, old: Symbols, row: Symbols, _: Symbols) -> tuple[Symbols, Symbols]:
        new = ordering.logcumsumexp(t, old[0] - row[0], 1) + row[0] + row[1]
        return [t.where(row[2], new, old[0])], []

    rows = (
        sums,
        t.select(logs, 3, options["blank"]),
        t.reshape(steps, (-1, 1, 1)) > np.arange(length)[:, None],
    )
    start = t.expand(np.where(np.arange(width), -1e30, 0.0), (size, width))
    (last,) = scan(t, step, [start], [t.move(each, 1, 0) for each in rows], [])
    return -losses.picked(t, last, counts)


def _hierarchical(t: Tracer, op: Any, x: Symbol, labels: Any, *given: Any) -> Symbol:
    weight, bias, nodes, turns = given
    if nodes is None:
        # In the default tree, the bits of a leaf's number are the turns on its path.
        classes = op.attrs()["num_classes"]
        leaves = t.reshape(labels, (-1, 1)) + classes
        powers = 2 ** np.arange((classes - 1).bit_length() + 1)
        above = t.cast((leaves - leaves % powers) / powers, "int")
        nodes, turns = t.slice(above, 1, slice(1, None)) - 1, t.slice(above, 1, slice(-1)) % 2
    is_on_path = ordering.cumsum(t, t.lift(nodes) < 0, 1) < 1
    nodes = t.where(is_on_path, nodes, 0)
    scores = t.reduce("sum", t.take(weight, nodes, 0) * t.unsqueeze(x, 1), [2], False)
    scores = scores if bias is None else scores + t.take(t.reshape(bias, (-1,)), nodes, 0)
    # The kernel clips the scores and not their gradient, and adds log 2 for each node it lacks.
    fixed = t.apply("stop_gradient", scores)
    scores = (functions.clip(t, fixed, -40.0, 40.0, 1) + (scores - fixed)) * is_on_path
    return t.reduce("sum", losses.softplus(t, scores) - scores * turns, [1], True)


def _accuracy(t: Tracer, _: Any, __: Any, indices: Symbol, labels: Any) -> Symbol:
    hits = t.elementwise("equal", indices, t.reshape(labels, (-1, 1)))
    return losses.reduced(t, t.reduce("sum", hits, [1], False), "mean")


LOSSES: dict[str, Handler] = {
    "cross_entropy_with_softmax": _cross_entropy,
    "nll_loss": _likelihood,
    "bce_loss": lambda t, _, x, y: losses.binary_cross_entropy_of_chances(t, x, y),
    "sigmoid_cross_entropy_with_logits": _binary_of_logits,
    "huber_loss": lambda t, op, x, y: losses.huber(t, x - y, op.attrs()["delta"]),
    "kldiv_loss": _divergence,
    "label_smooth": _smoothed,
    "warpctc": _ctc,
    "warprnnt": _transducer,
    "hsigmoid_loss": _hierarchical,
    "accuracy": _accuracy,
}


def without_empty_sequences() -> AbstractContextManager[object]:
    """A model is tried on zeros, and on empty sequences these kernels crash or hang."""

    def guarded(kernel: Handler) -> Handler:
        return lambda x, labels, steps, counts, *rest: kernel(
            x, labels, steps.clip(min=1), counts.clip(min=1), *rest
        )

    return patch.multiple(
        _C_ops, warpctc=guarded(_C_ops.warpctc), warprnnt=guarded(_C_ops.warprnnt)
    )
