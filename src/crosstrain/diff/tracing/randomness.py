"""Stand-ins for random draws, on which two frameworks agree with no shared generator.

Every draw takes one quantile. A dropout multiplies by its mean and by a factor that depends on its
rate and on the size of its mask, so that a dropout which differs, or lies elsewhere, changes the
values.
"""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from crosstrain.diff.tracing import operations
from crosstrain.diff.tracing.call import Call
from crosstrain.diff.tracing.operations import Operation
from crosstrain.diff.tracing.origins import Origin, Origins

QUANTILE = 0.8
LOWEST, HIGHEST = 1e-9, 1 - 1e-9


def dropout_factor(rate: float, draws: int) -> float:
    return 1 + rate * (0.25 + 1 / math.log2(2 + draws))


def threshold(redraw: Callable[[float], np.ndarray]) -> float | None:
    """Find the quantile at which a two-valued mask flips. None if it is not such a mask."""
    low, high = LOWEST, HIGHEST
    below, above = redraw(low), redraw(high)
    if np.array_equal(below, above):
        return None
    for _ in range(40):
        value = redraw(middle := (low + high) / 2)
        if np.array_equal(value, below):
            low = middle
        elif np.array_equal(value, above):
            high = middle
        else:
            return None
    return round(high, 7)


def draw(origins: Origins, call: Call, operation: Operation) -> Any:
    # Keras seeds its draws from Python's generator, which is watched for the model's own.
    model, state, like = origins.model, random.getstate(), call.run()
    random.setstate(state)

    def redraw(quantile: float) -> Any:
        assert operation.quantile
        values = np.broadcast_to(operation.quantile(quantile), tuple(like.shape))
        return model.tensor(values, model.dtype_of(like))

    origins.add(Origin(drawn := redraw(QUANTILE), redraw=redraw))
    return drawn


def mean_of_dropout(origins: Origins, call: Call, operation: Operation) -> tuple[Any, float]:
    """Measure what the real function does to a value that it keeps."""
    model, x, settings = origins.model, operation.data, operation.settings
    rate, is_active = float(settings["rate"]), settings["active"]
    ones = model.tensor(np.ones(tuple(x.shape)), model.dtype_of(x))
    on_ones = origins.on_copy(call.with_each(lambda each: ones if each is x else each))
    tries = (float(model.array(origins.on_copy(on_ones).run()).max(initial=0)) for _ in range(200))
    factor = next(filter(None, tries), 0.0) * (1 - rate if is_active else 1)
    settings["mean"] = round(factor, 2 if "16" in model.dtype else 6)
    if is_active:
        factor *= dropout_factor(rate, int(settings["draws"]))
    return x * factor, factor


def mean_of_mask(
    origins: Origins, call: Call, given: list[Origin]
) -> tuple[Any, Operation, float] | None:
    """Treat a hand-written mask as a dropout, or else take the mean over its two values."""
    mask = next((each for each in given if each.redraw), None)
    if not (mask and (redraw := mask.redraw)):
        return None
    if (chance := threshold(lambda u: origins.model.array(redraw(u)))) is None:
        return None
    apply = origins.redrawing(origins.on_copy(call), given, 0)
    low, high = apply(LOWEST), apply(HIGHEST)
    if not origins.model.is_float(low):
        return None
    for kept, dropped, rate in ((low, high, 1 - chance), (high, low, chance)):
        if not origins.model.array(dropped).any():
            data = next(each.tensor for each in given if each.value is not None)
            operation = operations.dropout(data, round(rate, 7), True, mask.tensor.shape)
            factor = dropout_factor(rate, int(operation.settings["draws"]))
            return kept * ((1 - rate) * factor), operation, factor
    return low * chance + high * (1 - chance), Operation("other"), 1.0
