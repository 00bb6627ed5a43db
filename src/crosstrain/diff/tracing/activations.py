"""Name an activation from its values, however it was written."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from crosstrain.diff.tracing.call import Call
from crosstrain.diff.tracing.origins import Origins
from crosstrain.diff.tracing.tape import Settings

RELU = "ReLU"
_GRID = np.concatenate([[0.0], np.linspace(-12.1, 12.3, 64), [-300.0, 300.0]])
_SAMPLES = 2000


def identify(x: np.ndarray, y: np.ndarray, tolerance: float = 1e-7) -> str | None:
    every = slice(None, None, max(1, x.size // _SAMPLES) | 1)
    x, y = (each.ravel()[every].astype(np.float64) for each in (x, y))
    if not (np.isfinite(x).all() and np.isfinite(y).all() and y.any()):
        return None
    with np.errstate(all="ignore"):
        errors = {name: np.abs(y - z) / (1 + np.abs(y)) for name, z in _candidates(x, y)}
    # On positive numbers alone, the identity would pass for a ReLU.
    name = min(errors, key=lambda each: (np.nan_to_num(errors[each].max(), nan=1.0), each != ""))
    return name if name and errors[name].max() <= tolerance else None


def _candidates(x: np.ndarray, y: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    relu, softplus = np.maximum(x, 0), np.logaddexp(x, 0)
    sigmoid, lowest = np.exp(x - softplus), x.argmin()
    yield "", x
    yield RELU, relu
    yield f"ReLU capped at {y.max():.4g}", np.minimum(relu, y.max())
    slope = y[lowest] / x[lowest]
    if slope:
        yield f"leaky ReLU with a slope of {slope:.4g}", np.where(x > 0, x, slope * x)
    yield "squared ReLU", relu**2
    yield "the exact GELU", x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
    cubic = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    yield "GELU's tanh approximation", x / 2 * (1 + np.tanh(cubic))
    yield "GELU's sigmoid approximation", x / (1 + np.exp(-1.702 * x))
    yield "SiLU", x * sigmoid
    yield "sigmoid", sigmoid
    yield "tanh", np.tanh(x)
    yield "softplus", softplus
    yield "softsign", x / (1 + np.abs(x))
    yield "Mish", x * np.tanh(softplus)
    yield "ELU", np.where(x > 0, x, np.expm1(x))
    yield "SELU", 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x))
    for name, steepness in (("1/6", 1 / 6), ("0.2", 0.2)):
        hard = np.clip(steepness * x + 0.5, 0, 1)
        yield f"hard sigmoid with a slope of {name}", hard
        yield f"hard swish with a slope of {name}", x * hard


def settings_of(origins: Origins, call: Call, constants: list[float]) -> Settings:
    """Name a framework's own activation, and find its slope at zero, by calling it on a grid."""
    model = origins.model

    def argument(given: Any, x: Any) -> Any:
        if not model.is_tensor(given):
            return given
        if origins.of(given).value is not None:
            return model.copy(x)
        return model.tensor(np.full(1, origins.scalar(given)), "float64")

    key = f"{call.op} {[x for x in call.arguments if not model.is_tensor(x)]} {constants}"
    if key not in model.activations:
        model.activations[key] = {}
        # Nothing rests on the name, and some functions do not take the grid.
        with suppress(Exception):
            y, slopes = model.derivative(
                lambda x: call.with_each(partial(argument, x=x)).run(), _GRID
            )
            if name := identify(_GRID, y):
                model.activations[key] = {"function": name, "slope": float(slopes[0])}
    return model.activations[key]
