"""The gamma function's logarithm and its derivative, which count and beta likelihoods need."""

import math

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


def _reflected(t: Writer, x: Symbol) -> tuple[Symbol, Symbol]:
    """Give where the series is taken, and the angle by which a negative x is reflected."""
    x = t.cast(x, "float")
    return t.where(x < 0, 1 - x, x) + _SHIFT, t.where(x < 0, x, 0.5) * math.pi
