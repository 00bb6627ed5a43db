"""Find the layout in which B takes A's inputs."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from crosstrain.diff import arrays
from crosstrain.diff.comparison import Comparison
from crosstrain.diff.record import EVALUATION, RecordFile
from crosstrain.diff.tracing.tape import Axes, Tape
from crosstrain.importers.user_code import ModelFailed

_MOST_TRIED = 9


def in_best_layout(
    start: Callable[[Sequence[np.ndarray], Sequence[Axes]], Comparison],
    record: RecordFile,
    channels_last: bool,
) -> Comparison:
    """Take the first layout that plainly suits B, or else the one that suits it best."""
    tape, is_last = record.contents.probes[0].tape, (record.contents.channels_last, channels_last)
    batch = [record.array(EVALUATION, number) for number in tape.inputs]
    options = [_layouts(tape, number, x, *is_last) for number, x in enumerate(batch)]
    layouts = list(itertools.islice(itertools.product(*options), _MOST_TRIED))
    tried, failures = [], []
    for layout in layouts:
        try:
            comparison = start(
                [x.transpose(axes) for x, axes in zip(batch, layout, strict=True)], layout
            )
        except ModelFailed as failure:
            failures.append(failure)
            continue
        if len(layouts) == 1:
            return comparison
        unpaired, error = comparison.fit()
        # A convolution would not take images with their channels elsewhere.
        is_plain = all(x.ndim > 3 and x.shape[1] != x.shape[-1] for x in batch) and any(
            e.window for e in tape.steps
        )
        if not unpaired and (is_plain or error < arrays.UNRELATED / 10):
            return comparison
        tried.append(((unpaired, min(error, arrays.UNRELATED)), comparison))
    if not tried:
        raise failures[0]
    return min(tried, key=lambda each: each[0])[1]


def _layouts(
    tape: Tape, number: int, x: np.ndarray, is_last_in_a: bool, is_last_in_b: bool
) -> list[Axes]:
    same, *moves = arrays.channel_moves(x.ndim)
    moves = moves[::-1] if is_last_in_a else moves
    is_image = x.ndim > 3 or any(
        tape.steps[n].window
        for n in tape.downstream([number], lambda n: bool(tape.steps[n].matrix))
    )
    found = (
        [moves[0], same]
        if moves and is_image and is_last_in_a != is_last_in_b
        else [same, *moves[:1]]
    )
    return list(dict.fromkeys(found if x.dtype.kind == "f" else [same]))
