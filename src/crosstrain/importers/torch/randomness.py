"""PyTorch's random operators, computed from the graph's draws, in a trace and in the original."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from crosstrain.graph import draws
from crosstrain.graph.symbols import Symbol, compact
from crosstrain.importers.operators import Handler
from crosstrain.importers.tracer import Tracer

Function = Callable[[str, Any], Any]
# Keeps a uniform value off 0 and 1 in float32, for its logarithm's logarithm.
_MARGIN = 2.0**-24


def drawn(name: str, draw: Callable[[], Any], function: Function, given: Sequence[Any]) -> Any:
    """`name` has its overload, and `given` are all its arguments."""
    kind, _, overload = name.partition(".")
    is_in_place, kind = kind.endswith("_"), kind.rstrip("_")
    if kind == "bernoulli":
        chance = given[1 if is_in_place or overload != "default" else 0]
        if isinstance(chance, Symbol):
            return draw() < chance * draws.PRIME
        limits = np.round(compact(np.asarray(chance, float)) * draws.PRIME).astype(np.int64)
        return draw() < (limits.item() if limits.size == 1 else limits)
    if kind == "exponential":
        return function("log", draws.as_uniform(draw()) * (1 - 2 * _MARGIN) + _MARGIN) / -given[1]
    if kind == "randint":
        low, high = given[:2] if overload.startswith("low") else (0, given[0])
        return draw() % (high - low) + low
    if kind in ("randn", "randn_like", "normal"):
        noise = draws.as_normal(draw(), draw(), function)
        return noise * given[is_in_place + 1] + given[is_in_place] if kind == "normal" else noise
    uniform = draws.as_uniform(draw())
    return uniform * (given[2] - given[1]) + given[1] if kind == "uniform" else uniform


def _in_a_trace(name: str, t: Tracer, made: Any, *given: Any) -> Symbol:
    if name.startswith("normal"):
        # Only the form that works in place has a tensor ahead of its mean and deviation.
        name = "normal_" if name == "normal.default" else name
    y = drawn(name, partial(t.draw, made.shape), t.apply, given)
    y = t.apply("stop_gradient", y) if name.startswith("normal") else y
    return t.cast(y, "float" if made.is_floating_point() else "int")


NAMES = (
    "bernoulli",
    "exponential",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "normal",
    "uniform",
)
_OVERLOADS = """
    bernoulli.default bernoulli.p bernoulli.float bernoulli.Tensor randint.default randint.low
    normal.default normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float
    exponential rand rand_like randn randn_like uniform
"""
OPERATORS: dict[str, Handler] = {name: partial(_in_a_trace, name) for name in _OVERLOADS.split()}
