"""What a recording adds to a jaxpr: scopes, whole operations, and random draws.

A mark follows the real code and returns its results, so the original still computes them.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from crosstrain.importers.flax.floats import as_written, is_recording

WHOLE, DRAW = Primitive("whole"), Primitive("draw")
FIGURE = "<figure>"
"""The kind of the scope of a loss or a metric."""
_SEPARATOR = "\N{SECTION SIGN}"
_SAMPLERS = {name: getattr(jax.random, name) for name in ("bernoulli", "normal", "uniform")}


class Scope(NamedTuple):
    path: str
    kind: str
    package: str = ""
    """The Python module that defines its class."""

    def entered(self) -> AbstractContextManager[None]:
        return jax.named_scope(_SEPARATOR.join(self))


def scopes_of(equation: Any) -> list[Scope]:
    names = (each.name for each in equation.source_info.name_stack.stack)
    return [Scope(*name.split(_SEPARATOR)) for name in names if _SEPARATOR in name]


def marked(results: Any, name: str, operands: Mapping[str, Any], **options: Any) -> Any:
    """Say that the results are one operation on these operands, of which some may be None."""
    leaves, tree = jax.tree.flatten(results)
    given = {key: jnp.asarray(x) for key, x in operands.items() if x is not None}
    said = {"name": name, "operands": tuple(given), "options": tuple(options.items())}
    return tree.unflatten(WHOLE.bind(*leaves, *given.values(), count=len(leaves), **said))


def drawn(key: Any, kind: str, shape: Any, chance: float | None = None) -> Any:
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    dtype = jnp.dtype(bool) if kind == "bernoulli" else jnp.result_type(float)
    lengths = tuple(map(int, np.ravel(shape)))
    return DRAW.bind(key, kind=kind, shape=lengths, chance=chance, dtype=dtype)


def _results(*given: Any, count: int, **_: Any) -> Sequence[Any]:
    return given[:count]


def _sample(key: Any, *, kind: str, shape: Any, chance: float | None, dtype: Any) -> Any:
    """Draw what the model's own 32 bits would."""
    options = {"shape": shape} | ({} if chance is None else {"p": chance})
    with as_written(), is_recording(False):
        values = jax.vmap(lambda own: _SAMPLERS[kind](own, **options))(key.reshape(-1))
    return values.reshape(*key.shape, *shape).astype(dtype)


WHOLE.multiple_results = True
WHOLE.def_impl(_results)
WHOLE.def_abstract_eval(_results)
mlir.register_lowering(WHOLE, mlir.lower_fun(_results))
# Under a transformation the options would name other axes, so the mark is dropped.
ad.primitive_jvps[WHOLE] = lambda xs, tangents, count, **_: (xs[:count], tangents[:count])
batching.primitive_batchers[WHOLE] = lambda xs, axes, count, **_: (xs[:count], axes[:count])

DRAW.def_impl(_sample)
DRAW.def_abstract_eval(
    lambda key, shape, dtype, **_: jax.core.ShapedArray(key.shape + shape, dtype)
)
mlir.register_lowering(DRAW, mlir.lower_fun(_sample, multiple_results=False))
batching.primitive_batchers[DRAW] = lambda keys, axes, **how: (DRAW.bind(*keys, **how), axes[0])
