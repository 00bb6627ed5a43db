"""What a port to Flax may need."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array


def uniform(low: float, high: float) -> nnx.Initializer:
    """Flax's own uniform initializer starts at 0."""
    return partial(jax.random.uniform, minval=low, maxval=high)


def shifted(initializer: nnx.Initializer, mean: float) -> nnx.Initializer:
    return lambda *args: initializer(*args) + mean


def uniform_start() -> dict[str, nnx.Initializer]:
    """Start a layer as PyTorch does: the kernel's fan-in bounds it, and then the bias."""
    bound = 0.0

    def draw(key: Array, shape: tuple[int, ...], dtype: Any = float) -> Array:
        nonlocal bound
        if len(shape) > 1:
            bound = math.prod(shape[:-1]) ** -0.5
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return {"kernel_init": draw, "bias_init": draw}


class Frozen(nnx.Variable):
    """A weight that training leaves alone, since it is no `nnx.Param`."""


def freeze(model: nnx.Module, is_frozen: Callable[[str], bool]) -> None:
    for path, module in list(nnx.iter_modules(model)):
        for key, value in list(vars(module).items()):
            name = ".".join(map(str, (*path, key)))
            if isinstance(value, nnx.Param) and is_frozen(name):
                setattr(module, key, Frozen(value[...]))


def named_parameters(model: nnx.Module) -> Iterator[tuple[str, Array]]:
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param | Frozen):
            yield ".".join(map(str, path)), node[...]


class PReLU(nnx.Module):
    """Unlike Flax's, it can have a slope for each channel."""

    def __init__(self, features: int, slope_init: Any = None, *, rngs: nnx.Rngs) -> None:
        slope_init = slope_init or nnx.initializers.constant(0.25)
        self.slope = nnx.Param(slope_init(rngs.params(), (features,)))

    def __call__(self, x: Array) -> Array:
        return jnp.where(x > 0, x, x * self.slope[...])


class GRUCell(nnx.GRUCell):
    """A GRU with a bias on its state's side too, which Flax's lacks."""

    def __init__(self, inputs: int, width: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(inputs, width, rngs=rngs, **options)
        self.dense_h = nnx.Linear(
            width,
            3 * width,
            kernel_init=options.get("recurrent_kernel_init", nnx.initializers.orthogonal()),
            bias_init=options.get("bias_init", nnx.initializers.zeros),
            rngs=rngs,
        )


def resize(x: Array, method: str, size: Any = None, factor: Any = None) -> Array:
    size = size or np.multiply(x.shape[1:3], factor).tolist()
    return jax.image.resize(x, (len(x), *size, x.shape[3]), method, antialias=False)


def resize_nearest(x: Array, size: tuple[int, int]) -> Array:
    """Resize as PyTorch's "nearest" does, which rounds down from the corner."""
    for axis, new in enumerate(size, 1):
        x = x.take(np.arange(new) * x.shape[axis] // new, axis)
    return x


def resize_aligned(x: Array, size: Any = None, factor: Any = None) -> Array:
    """Resize bilinearly with the corners aligned, which JAX has no option for."""
    for axis, new in enumerate(size or np.multiply(x.shape[1:3], factor), 1):
        places = np.linspace(0, x.shape[axis] - 1, new)
        shares = np.maximum(1 - abs(np.arange(x.shape[axis])[:, None] - places), 0)
        x = jnp.moveaxis(jnp.moveaxis(x, axis, -1) @ shares.astype(x.dtype), -1, axis)
    return x


def adaptive_average(x: Array, size: tuple[int, ...]) -> Array:
    """Average over bins as PyTorch's adaptive pool does."""
    for axis, count in enumerate(size, 1):
        length = x.shape[axis]
        bins, places = np.arange(count), np.arange(length)[:, None]
        inside = (places >= bins * length // count) & (places * count < (bins + 1) * length)
        shares = (inside / inside.sum(0)).astype(x.dtype)
        x = jnp.moveaxis(jnp.moveaxis(x, axis, -1) @ shares, -1, axis)
    return x


def over_lengths(layer: nnx.Module, x: Array, lengths: Array, **options: Any) -> Any:
    """Run a recurrent layer over each sequence's own steps. Past them, it gives zeros."""
    return over_mask(layer, x, jnp.arange(x.shape[1]) < lengths[:, None], **options)


def over_mask(
    layer: nnx.Module, x: Array, mask: Array, repeats: bool = False, initial_carry: Any = None
) -> Any:
    """Go step by step. A masked one keeps the state, and gives zeros or the output before."""

    def scan(cell: Any, carry: Any, reverse: bool = False) -> Any:
        def step(before: Any, inputs: Any) -> Any:
            (carry, last), (row, counts) = before, inputs
            new = cell(carry, row)
            kept = carry, last if repeats else jnp.zeros_like(last)
            after = jax.tree.map(partial(jnp.where, counts[:, None]), new, kept)
            return after, after[1]

        zeros = jnp.zeros((len(x), cell.hidden_features), x.dtype)
        if carry is None:
            carry = (zeros, zeros) if isinstance(cell, nnx.OptimizedLSTMCell) else zeros
        inputs = x.swapaxes(0, 1), mask.T
        (carry, _), y = jax.lax.scan(step, (carry, zeros), inputs, reverse=reverse)
        return carry, y.swapaxes(0, 1)

    if isinstance(layer, nnx.Bidirectional):
        first, second = initial_carry or (None, None)
        first, y = scan(layer.forward_rnn.cell, first)
        second, z = scan(layer.backward_rnn.cell, second, reverse=True)
        carry, y = (first, second), jnp.concatenate([y, z], -1)
    else:
        carry, y = scan(layer.cell, initial_carry)
    return (carry, y) if layer.return_carry else y


def absolute(x: Array) -> Array:
    """Its gradient at 0 is 0, as the source's is. That of `jnp.abs` is 1."""
    return jnp.abs(jnp.where(x == 0, 0, x))


def safe_sqrt(x: Array) -> Array:
    """Take a square root whose gradient at 0 is 0, as the source's is, and not NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def first_max(x: Array, axis: int, keepdims: bool = False) -> Array:
    """Take a maximum whose whole gradient goes to the first of a tie, as the source's does."""
    largest = jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis)
    return largest if keepdims else largest.squeeze(axis)


def apply_rotary(x: Array, cos: Array, sin: Array) -> Array:
    """Turn each pair of units, one from each half of the last axis, by its angle."""
    first, second = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-second, first], axis=-1) * sin


def mean_cross_entropy(
    logits: Array, labels: Array, ignored: int = -100, smoothing: float = 0.0
) -> Array:
    """Average over the labels that are not `ignored`. The classes are the last axis."""
    logs, counts = nnx.log_softmax(logits), labels != ignored
    picked = jnp.take_along_axis(logs, jnp.where(counts, labels, 0)[..., None], axis=-1)
    losses = -picked[..., 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logs.mean(axis=-1)
    return losses.mean(where=counts)


def run(model: nnx.Module, inputs: list, cotangents: list, training: bool) -> tuple[list, dict]:
    """Give the model's outputs, and its gradients for these cotangents."""

    def total(model: nnx.Module, *inputs: Array) -> tuple[Array, list]:
        outputs = flat(model(*inputs))
        pairs = zip(outputs, cotangents, strict=False)
        return sum(((y * weights).sum() for y, weights in pairs), 0.0), outputs

    model.train() if training else model.eval()
    if not cotangents:
        return nnx.jit(total)(model, *inputs)[1], {}
    found, outputs = nnx.jit(nnx.grad(total, has_aux=True))(model, *inputs)
    return outputs, {".".join(map(str, k)): x[...] for k, x in nnx.to_flat_state(found)}
