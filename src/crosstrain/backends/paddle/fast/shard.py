"""What a layer is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from crosstrain.backends.api import Value
from crosstrain.backends.paddle.fast.kernels import tensor
from crosstrain.backends.paddle.fast.shared_sum import SharedSum
from crosstrain.graph.operations import Shape

Backward = Callable[[Value], Value]
"""From the output's gradient to the input's, or to None if nothing below learns."""


@dataclass(frozen=True)
class Shard:
    """One thread's pass over some of a batch's examples."""

    examples: int
    shared_sum: SharedSum | None = None
    """None unless it trains."""
    number: int = 0
    total: int = 0
    present: bool = True
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    gradients: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, np.ndarray] | None = None


Layer = Callable[[Value, Shard], tuple[Value, Backward]]


def load(values: np.ndarray, dtype: str) -> Value:
    if values.ndim == 2:
        return tensor(values, dtype)
    # NumPy is slow when the last axis is short, so a pixel moves as one value.
    values = np.ascontiguousarray(values, dtype)
    pixels = values.view(f"V{values.itemsize * values.shape[3]}") if values.shape[3] > 1 else values
    turned = np.ascontiguousarray(pixels[..., 0].T).view(dtype)
    return tensor(turned.reshape(-1, values.shape[3]))


def unload(x: Value, shape: Shape) -> np.ndarray:
    values: np.ndarray = x.numpy()
    if len(shape) == 1:
        return values
    return values.reshape(shape[1], shape[0], -1, shape[2]).transpose(2, 1, 0, 3)
