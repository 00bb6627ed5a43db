"""Pooling, across and then down, on whole slabs of a map at once."""

import numpy as np
from paddle import _C_ops as ops

from crosstrain.backends.api import Value
from crosstrain.backends.paddle.fast.kernels import (
    Picker,
    product,
    rows,
    shaped,
    tensor,
    where_positive,
)
from crosstrain.backends.paddle.fast.shard import Backward, Layer, Shard
from crosstrain.graph.operations import Shape
from crosstrain.graph.rewrites.windows import Window


class _Contest:
    """The maximum along one axis, whose lines are laid out so that each tap's are side by side."""

    def __init__(self, window: Window, axis: int) -> None:
        self.count, pad = window.out_shape[axis], window.pads[2 * axis]
        stride, phases = window.stride, range(min(window.stride, window.size))
        runs = [
            np.arange(self.count + (window.size - 1 - p) // stride) * stride + p for p in phases
        ]
        # Padding repeats the edge, which changes neither a maximum nor where its gradient goes.
        self.lines = np.clip(np.concatenate(runs) - pad, 0, window.in_shape[axis] - 1)
        self._spare = [len(run) - self.count for run in runs]
        starts = np.cumsum([0, *map(len, runs)]).tolist()
        self._starts = [starts[tap % stride] + tap // stride for tap in range(window.size)]

    def __call__(self, x: Value) -> tuple[Value, Backward]:
        x = shaped(x, len(self.lines), -1)
        best, *rivals = (rows(x, start, self.count) for start in self._starts)
        rounds = []
        for rival in rivals:
            rounds.append((best, rival))
            best = ops.maximum(best, rival)

        def backward(dy: Value) -> Value:
            left, won = shaped(dy, self.count, -1), []
            for leader, rival in reversed(rounds):
                # A rival must be strictly ahead, so a tie goes to the first.
                won.append(where_positive(ops.subtract(rival, leader), left))
                left = ops.subtract(left, won[-1])
            by_tap, pieces = [left, *reversed(won)], []
            for first, spare in zip(by_tap, self._spare, strict=False):
                pieces.append(first)
                if spare:
                    pieces.append(ops.full([spare, left.shape[1]], 0, dy.dtype, dy.place))
            dx = ops.concat(pieces, 0)
            for start, more in list(zip(self._starts, by_tap, strict=True))[len(self._spare) :]:
                ops.add_(rows(dx, start, self.count), more)
            return dx

        return best, backward


class MaxPool:
    def __init__(self, window: Window, *, arranged: bool = False) -> None:
        """`arranged`: the input's places already come in `order`."""
        self._across, self._down = _Contest(window, 1), _Contest(window, 0)
        self._channels, (height, width) = window.out_shape[-1], window.out_shape[:2]
        columns, lines, tall = self._across.lines, self._down.lines, window.in_shape[0]
        between: list[Picker | None] = [None, None]
        if window.size <= window.stride:
            # Windows do not overlap, so one order suits both contests.
            places = columns.reshape(-1, 1, width, 1) * tall + lines.reshape(-1, 1, height)
        else:
            places = columns[:, None] * tall + np.arange(tall)
            between = [
                Picker(lines[:, None] + np.arange(width) * tall, width * tall),
                Picker(np.arange(height * width).reshape(height, width).T, height * width),
            ]
        self.order = places.ravel()
        first = None if arranged else Picker(self.order, tall * window.in_shape[1])
        stages = (first, self._across, between[0], self._down, between[1])
        self._stages = [stage for stage in stages if stage]

    def __call__(self, x: Value, shard: Shard) -> tuple[Value, Backward]:
        tape: list[Backward] = []
        for stage in self._stages:
            x, back = (stage.pick(x), stage.add_back) if isinstance(stage, Picker) else stage(x)
            tape.append(back)

        def backward(dy: Value) -> Value:
            while tape:
                dy = tape.pop()(dy)
            return shaped(dy, -1, self._channels)

        return shaped(x, -1, self._channels), backward


def average(shape: Shape, window: Window | None, dtype: str) -> Layer:
    """With no window, it is over the whole map."""

    def weights(axis: int) -> Value:
        inside = np.ones((1, shape[axis]), bool)
        if window:
            starts = np.arange(window.out_shape[axis]) * window.stride - window.pads[2 * axis]
            taps = np.arange(shape[axis]) - starts[:, None]
            inside = (taps >= 0) & (taps < window.size)
        return tensor(inside / inside.sum(1, keepdims=True), dtype)

    down, across, channels = weights(0), weights(1), shape[-1]
    (height, _), (width, _) = down.shape, across.shape

    def backward(dy: Value) -> Value:
        dy = product(down, shaped(dy, width, height, -1), turn_a=True)
        return shaped(product(across, shaped(dy, width, -1), turn_a=True), -1, channels)

    def layer(x: Value, shard: Shard) -> tuple[Value, Backward]:
        x = product(across, shaped(x, shape[1], -1))
        return shaped(product(down, shaped(x, width, shape[0], -1)), -1, channels), backward

    return layer
