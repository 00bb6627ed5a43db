"""Run a function that is made anew for each use as one compiled program.

JAX compiles every operation that it runs eagerly, once for each shape, which takes far longer.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import jax

_MOST_PROGRAMS = 32
_programs: dict[bytes, Any] = {}


def at_once(function: Callable[..., Any], *arguments: Any) -> Any:
    """Functions that lower to the same text share one compilation."""
    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *xs: function(*tree.unflatten(xs)), keep_unused=True)
    lowered = flat.lower(*leaves)
    key = hashlib.sha256(f"{lowered.out_tree}{lowered.as_text()}".encode()).digest()
    _programs[key] = _programs.pop(key, None) or lowered.compile()
    if len(_programs) > _MOST_PROGRAMS:
        del _programs[next(iter(_programs))]
    return _programs[key](*leaves)
