"""Connectionist temporal classification."""

from typing import Any

import numpy as np

from crosstrain.graph import functions, windows
from crosstrain.graph.high_level import operation
from crosstrain.graph.loops import Symbols, scan
from crosstrain.graph.ordering import shifted
from crosstrain.graph.symbols import Symbol, Writer

# The log of an impossible path's chance. With -inf, the gradients would not be numbers.
_IMPOSSIBLE = -1e30


def losses(
    t: Writer,
    logits: Symbol,
    labels: Any,
    logit_lengths: Any,
    label_lengths: Any,
    blank: int,
    unaligned: float,
) -> Symbol:
    """Give each example's loss, or `unaligned` if its labels do not fit into its steps.

    `logits` are N×T×C, and `labels` N×S with anything for padding.
    """
    labels, steps, counts = (
        t.lift(t.cast(e, "int")) for e in (labels, logit_lengths, label_lengths)
    )
    is_label = t.apply("arange", length=labels.shape[1]) < t.unsqueeze(counts, 1)
    # Two equal labels need a blank between them.
    repeats = t.elementwise("equal", labels, shifted(t, labels, 1, 1, -1)) * is_label
    fits = t.reduce("sum", repeats, [1], False) + counts <= steps
    blank %= logits.shape[2]
    labels = t.where(is_label, labels, int(blank == 0))
    found = ctc_loss(t, logits, labels, steps, t.where(fits, counts, 0), blank)
    return t.where(fits, found, float(unaligned))


@operation
def ctc_loss(
    t: Writer, logits: Symbol, labels: Symbol, steps: Symbol, counts: Symbol, blank: int
) -> Symbol:
    """The forward algorithm, over the labels with a blank round each. They must fit."""
    (size, length, _), width = logits.shape, 2 * labels.shape[1] + 1
    spaced = t.reshape(t.stack([labels, np.full(labels.shape, blank)], 2), (size, -1))
    path = shifted(t, windows.pad(t, spaced, [(0, 0), (0, 1)]), 1, 1, blank)
    may_skip = functions.not_equal(t, path, shifted(t, path, 1, 2, blank))
    logs = t.move(t.apply("log_softmax", logits), 1, 2)
    emitted = t.move(t.apply("gather", logs, path), 2, 0)
    is_step = t.unsqueeze(t.apply("arange", length=length), 1) < steps

    def step(t: Writer, old: Symbols, row: Symbols, own: Symbols) -> tuple[Symbols, Symbols]:
        skipped = t.where(own[0], shifted(t, old[0], 1, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        ways = [old[0], shifted(t, old[0], 1, 1, _IMPOSSIBLE), skipped]
        largest = t.apply("maximum", t.apply("maximum", *ways[:2]), skipped)
        largest = t.apply("stop_gradient", largest)
        stay, advance, skip = (t.apply("exp", each - largest) for each in ways)
        new = t.apply("log", stay + advance + skip) + largest + row[0]
        return [t.where(row[1], new, old[0])], []

    start = t.expand(np.where(np.arange(width), _IMPOSSIBLE, 0.0), (size, width))
    (last,) = scan(t, step, [start], [emitted, t.unsqueeze(is_step, 2)], [may_skip])
    from_end = t.unsqueeze(counts * 2, 1) - t.apply("arange", length=width)
    ends = t.where(from_end < 0, _IMPOSSIBLE, t.where(from_end > 1, _IMPOSSIBLE, last))
    return -functions.logsumexp(t, ends, [1], False)
