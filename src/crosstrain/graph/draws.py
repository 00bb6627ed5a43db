"""Random draws that a device makes for itself, from two keys for each example.

The keys depend on the seed, the step and the example's place in the whole batch. So the draws are
the same in every framework, and for any number of workers.
"""

import hashlib
import math
from collections.abc import Callable
from typing import Any

KEYS = "draws"
"""The name of the graph's input that holds the keys."""
PRIME = 2**31 - 1
"""The bound on keys and draws, chosen so that the product of two fits in 64 bits."""
_SPREAD = 1_583_458_089
_FLOAT32_STEPS = 2**24


def draws(first: Any, second: Any, index: Any, purpose: str) -> Any:
    """Hash a column of each key with a row of indices, as arrays or as a tracer's symbols."""
    digest = hashlib.sha256(purpose.encode()).digest()
    first, second = first + int.from_bytes(digest[:3]), second + int.from_bytes(digest[3:6])
    x = (index * _SPREAD + first) % PRIME
    x = (x * x + second) % PRIME
    return (x * x + first) % PRIME


def is_below(drawn: Any, probability: float) -> Any:
    """Integers are compared, so that the precision decides nothing."""
    return drawn < round(probability * PRIME)


def as_normal(first: Any, second: Any, function: Callable[[str, Any], Any]) -> Any:
    """Box and Muller's transform of two draws. `function` applies one by its name."""
    radius = function("sqrt", function("log", 1 - as_uniform(first)) * -2.0)
    return radius * function("cos", as_uniform(second) * math.tau)


def as_uniform(drawn: Any) -> Any:
    return (drawn % _FLOAT32_STEPS) * (1 / _FLOAT32_STEPS)
