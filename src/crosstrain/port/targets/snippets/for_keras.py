"""What a port to Keras may need."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor as Tensor
from keras import layers, ops
from keras.initializers import RandomUniform


def uniform_start(name: str = "kernel") -> dict[str, Any]:
    """Start a layer as PyTorch does: the kernel's fan-in bounds it, and then the bias."""
    bound = 0.0

    def draw(shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        nonlocal bound
        if len(shape) > 1:
            bound = math.prod(shape[:-1]) ** -0.5
        return RandomUniform(-bound, bound)(shape, dtype)

    return {f"{name}_initializer": draw, "bias_initializer": draw}


def with_frozen(kind: type[layers.Layer], *names: str) -> type[layers.Layer]:
    """Make a kind of layer of which only these weights do not train."""

    class PartlyFrozen(kind):
        def build(self, input_shape: tuple) -> None:
            super().build(input_shape)
            for name in names:
                getattr(self, name).trainable = False

    return PartlyFrozen


class PoolPadding(layers.Layer):
    """Pads with values that never win a max-pool."""

    def __init__(self, padding: Any) -> None:
        super().__init__()
        self.padding = padding

    def call(self, x: Tensor) -> Tensor:
        widths = np.broadcast_to(self.padding, (len(x.shape) - 2, 2)).tolist()
        return ops.pad(x, [[0, 0], *widths, [0, 0]], constant_values=-math.inf)


def pad_same(x: Tensor, kernel_size: Any, stride: Any, value: float = 0.0) -> Tensor:
    widths = []
    for axis, size, step in np.broadcast(range(1, len(x.shape) - 1), kernel_size, stride):
        total = ops.maximum(-ops.shape(x)[axis] % int(step) + int(size - step), 0)
        widths.append([total // 2, total - total // 2])
    return ops.pad(x, [[0, 0], *widths, [0, 0]], constant_values=value)


def sample_variance(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Divide by one less than the count, as PyTorch and Paddle do."""
    variance = ops.var(x, axis=axis, keepdims=keepdims)
    count = ops.cast(ops.size(x) // ops.size(variance), x.dtype)
    return variance * count / (count - 1)


class PadFromInside(layers.Layer):
    """Pads as NumPy's "reflect", "edge" or "wrap" does. Keras has no layer for those."""

    def __init__(self, widths: tuple[tuple[int, int], ...], mode: str) -> None:
        super().__init__()
        self.widths, self.mode = widths, mode

    def call(self, x: Tensor) -> Tensor:
        if self.mode == "reflect":
            return ops.pad(x, self.widths, "reflect")
        for axis, (before, after) in enumerate(self.widths):
            if before or after:
                length = ops.shape(x)[axis]
                places = ops.arange(-before, length + after)
                if self.mode == "edge":
                    places = ops.clip(places, 0, length - 1)
                x = ops.take(x, places % length, axis=axis)
        return x


def resize_nearest(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize as PyTorch's "nearest" does, which rounds down from the corner."""
    for axis, new in enumerate(size, 1):
        x = ops.take(x, ops.arange(new) * ops.shape(x)[axis] // new, axis=axis)
    return x


def resize_aligned(x: Tensor, size: Any = None, factor: Any = None) -> Tensor:
    """Resize bilinearly with the corners aligned, which Keras has no option for."""
    for axis in (1, 2):
        old = ops.shape(x)[axis]
        new = size[axis - 1] if size else old * int(np.resize(factor, 2)[axis - 1])
        scaled, gaps = ops.arange(new) * (old - 1), ops.maximum(new - 1, 1)
        low = ops.take(x, scaled // gaps, axis=axis)
        high = ops.take(x, ops.minimum(scaled // gaps + 1, old - 1), axis=axis)
        share = ops.cast(scaled % gaps, x.dtype) / ops.cast(gaps, x.dtype)
        x = low + (high - low) * ops.reshape(share, (-1, *[1] * (3 - axis)))
    return x


def adaptive_average(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Average over bins as PyTorch's adaptive pool does."""
    for axis, count in enumerate(size, 1):
        length = ops.shape(x)[axis]
        bins, places = ops.arange(count), ops.arange(length)[:, None]
        has_begun = places >= bins * length // count
        inside = ops.cast(has_begun & (places * count < (bins + 1) * length), x.dtype)
        x = ops.moveaxis(x, axis, -1) @ (inside / ops.sum(inside, axis=0))
        x = ops.moveaxis(x, -1, axis)
    return x


def put_along(x: Tensor, index: Tensor, values: Tensor | float) -> Tensor:
    """Write values at these places of the last axis."""
    hits = ops.one_hot(index, ops.shape(x)[-1], dtype=x.dtype)
    counts = ops.sum(hits, axis=-2)
    sums = ops.sum(hits * ops.cast(values, x.dtype)[..., None], axis=-2)
    return ops.where(counts > 0, sums / ops.maximum(counts, 1), x)


def add_rows(tables: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Add each example's rows to its table, at its indices."""
    hits = ops.one_hot(index, ops.shape(tables)[1], dtype=rows.dtype)
    return tables + ops.einsum("bmn,bmc->bnc", hits, rows)


def safe_sqrt(x: Tensor) -> Tensor:
    """Take a square root whose gradient at 0 is 0, as the source's is, and not NaN."""
    root = ops.sqrt(ops.where(x == 0, ops.ones_like(x), x))
    return ops.where(x == 0, ops.zeros_like(x), root)


def first_max(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    """Take a maximum whose whole gradient goes to the first of a tie, as the source's does."""
    largest = ops.take_along_axis(x, ops.argmax(x, axis, keepdims=True), axis)
    return largest if keepdims else ops.squeeze(largest, axis)


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of units, one from each half of the last axis, by its angle."""
    first, second = ops.split(x, 2, axis=-1)
    return x * cos + ops.concatenate([-second, first], axis=-1) * sin


def mean_cross_entropy(
    logits: Tensor, labels: Tensor, ignored: int = -100, smoothing: float = 0.0
) -> Tensor:
    """Average over the labels that are not `ignored`. The classes are the last axis."""
    logs, counts = ops.log_softmax(logits), labels != ignored
    picked = ops.take_along_axis(logs, ops.where(counts, labels, 0)[..., None], axis=-1)
    losses = -picked[..., 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * ops.mean(logs, axis=-1)
    return ops.sum(ops.where(counts, losses, 0)) / ops.sum(ops.cast(counts, logs.dtype))


def run(model: keras.Model, inputs: list, cotangents: list, training: bool) -> tuple[list, dict]:
    """Give the model's outputs, and its gradients for these cotangents."""
    with tf.GradientTape() as tape:
        outputs = flat(model(inputs[0] if len(inputs) == 1 else inputs, training=training))
        pairs = zip(outputs, cotangents, strict=False)
        terms = [ops.sum(y * weights) for y, weights in pairs if y.dtype.is_floating]
    held = {name: variable(model, name) for name in load_file(WEIGHTS)}
    learning = {name: x.value for name, x in held.items() if x.trainable}
    found = tape.gradient(terms, learning) if terms else {}
    gradients = {k: np.array(tf.convert_to_tensor(x)) for k, x in found.items() if x is not None}
    return list(map(np.array, outputs)), gradients
