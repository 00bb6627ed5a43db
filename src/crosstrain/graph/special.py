"""Functions that the graph has no primitive for: log-gamma, digamma, atan2 and area functions."""

import math
from typing import Any

from crosstrain.graph.functions import log1p
from crosstrain.graph.high_level import operation
from crosstrain.graph.symbols import Symbol, Writer

_SHIFT = 10
"""From here on, Stirling's series with these Bernoulli numbers is right to 1e-13."""
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}


@operation
def log_gamma(t: Writer, x: Symbol) -> Symbol:
    z, angle = _reflected(t, x)
    y = (z - 0.5) * t.apply("log", z) - z + math.log(math.tau) / 2
    for n, number in _BERNOULLI.items():
        y += t.apply("power", z, exponent=1.0 - n) * (number / (n * (n - 1)))
    for step in range(_SHIFT):
        y -= t.apply("log", t.where(x < 0, 1 - x, x) + step)
    return t.where(
        x < 0, math.log(math.pi) - t.apply("log", t.apply("abs", t.apply("sin", angle))) - y, y
    )


@operation
def digamma(t: Writer, x: Symbol) -> Symbol:
    z, angle = _reflected(t, x)
    y = t.apply("log", z) - 0.5 / z
    for n, number in _BERNOULLI.items():
        y -= t.apply("power", z, exponent=-float(n)) * (number / n)
    for step in range(_SHIFT):
        y -= 1 / (t.where(x < 0, 1 - x, x) + step)
    return t.where(x < 0, y - t.apply("cos", angle) / t.apply("sin", angle) * math.pi, y)


def atan2(t: Writer, y: Any, x: Any) -> Symbol:
    """Divide by the longer side, so that the gradient holds on both axes. At 0, 0 it is 0."""
    y, x = (t.lift(t.cast(each, "float")) for each in (y, x))
    is_steep = t.apply("abs", y) > t.apply("abs", x)
    above, below = t.where(is_steep, x, y), t.where(is_steep, y, x)
    is_origin = t.elementwise("equal", below, 0)
    angle = t.apply("atan", t.where(is_origin, 0.0, above) / t.where(is_origin, 1.0, below))
    turn = t.where(is_negative(t, y), -math.pi, math.pi)
    return t.where(is_steep, turn / 2 - angle, t.where(is_negative(t, x), turn + angle, angle))


def is_negative(t: Writer, x: Symbol) -> Symbol:
    """A zero has a sign too, which its reciprocal shows."""
    x = t.apply("stop_gradient", t.cast(x, "float"))
    return x + 1 / x < 0


def asinh(t: Writer, x: Symbol) -> Symbol:
    sign = t.where(x < 0, -1.0, 1.0)
    size = x * sign
    return log1p(t, size + size * (size / (t.apply("sqrt", size * size + 1) + 1))) * sign


def acosh(t: Writer, x: Symbol) -> Symbol:
    return t.apply("log", x + t.apply("sqrt", (x - 1.0) * (x + 1.0)))


def atanh(t: Writer, x: Symbol) -> Symbol:
    return (log1p(t, x) - log1p(t, -x)) * 0.5


def _reflected(t: Writer, x: Symbol) -> tuple[Symbol, Symbol]:
    """Give where the series is taken, and the angle by which a negative x is reflected."""
    x = t.cast(x, "float")
    return t.where(x < 0, 1 - x, x) + _SHIFT, t.where(x < 0, x, 0.5) * math.pi
