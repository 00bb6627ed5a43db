"""Run a recorded pass in JAX, forward and backward, with the draws of its graph."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crosstrain.backends.jax.at_once import at_once
from crosstrain.graph import draws
from crosstrain.importers.flax.floats import in_float64, is_float
from crosstrain.importers.flax.program import DRAW, Op, Program, Value
from crosstrain.importers.original import Draws
from crosstrain.importers.proof.gradients import GradientWatch

Arrays = dict[Value, np.ndarray]
_MOST_REPEATS = 12
"""A program that repeats its operations more often, as a long scan does, is quicker eagerly."""


def run(
    program: Program,
    arrays: Sequence[np.ndarray],
    learning: Collection[Value],
    cotangents: Mapping[Value, np.ndarray],
    draw: Draws,
    watch: GradientWatch,
) -> tuple[Arrays, Arrays]:
    """Give the program's outputs, and the gradients of the inputs that are `learning`."""
    drawn = {op.outputs[0]: _drawn(draw, op) for op in program.ops if op.name == DRAW}
    by_hand = list(_by_hand(program, learning))
    outputs = [*program.outputs, *(x for op, _ in by_hand for x in op.inputs)]
    given = dict(zip(program.inputs, arrays, strict=True)) | drawn
    whole, learning = Program.between(given, outputs), list(learning) if cotangents else []

    def forward(own: list[Any], xs: list[Any], weights: list[Any]) -> tuple[Any, list[Any]]:
        known = dict(zip(given, xs, strict=True)) | dict(zip(learning, own, strict=True))
        ys = whole.run(*known.values())
        ends = (ys[outputs.index(each)].ravel() for each in cotangents)
        return sum((y @ x.ravel() for y, x in zip(ends, weights, strict=True)), jnp.zeros(())), ys

    both = jax.grad(forward, has_aux=True)
    arguments = [given[x] for x in learning], list(given.values()), list(cotangents.values())
    kinds = [(op.name, *(x.shape for x in op.inputs)) for op in _all_ops(whole)]
    is_long = len(kinds) > _MOST_REPEATS * len(set(kinds))
    gradients, ys = both(*arguments) if is_long else at_once(both, *arguments)
    made = dict(zip(outputs, map(np.asarray, ys), strict=True))
    for op, places in by_hand:
        _note(watch, op, [made[x] for x in op.inputs], places)
    return made, dict(zip(learning, map(np.asarray, gradients), strict=True))


def _drawn(draw: Draws, op: Op) -> np.ndarray:
    shape, kind = op.outputs[0].shape, op.params["kind"]
    if kind == "bernoulli":
        return draws.is_below(draw(shape), op.params["chance"])
    return draw.normal(shape) if kind == "normal" else draw.uniform(shape, 0, 1)


def _all_ops(program: Program) -> Iterator[Op]:
    for op in program.ops:
        yield from _all_ops(op.body) if op.body and "operands" in op.params else [op]


def _by_hand(program: Program, learning: Collection[Value]) -> Iterator[tuple[Op, list[int]]]:
    """Yield each function with its own gradient, and the places of the inputs that need one."""
    reached = set(learning)
    for op in program.ops:
        places = [n for n, x in enumerate(op.inputs) if x in reached]
        if places and op.name != "stop_gradient":
            reached.update(filter(is_float, op.outputs))
        if places and op.by_hand:
            yield op, places


def _note(watch: GradientWatch, op: Op, xs: list[np.ndarray], places: list[int]) -> None:
    """Keep a way to differentiate a function by its own rule, and without it."""
    assert op.body and op.by_hand
    functions: dict[bool, Callable[..., Any]] = {True: op.function, False: op.body.run}

    def differentiate(arrays: list[np.ndarray], weight: Any, by_hand: bool) -> list[Any]:
        def total(own: dict[int, Any]) -> Any:
            ys = functions[by_hand](*(own.get(n, x) for n, x in enumerate(xs)))
            return sum(jnp.sum(y * weight(y.shape)) for y in ys if is_float(y))

        with in_float64():
            found = jax.grad(total)(dict(zip(places, arrays, strict=True)))
        return [np.asarray(found[n]) for n in places]

    # A jaxpr keeps only the name and the place of the function.
    file, line = op.by_hand
    function = FunctionType(compile("", file, "exec").replace(co_firstlineno=line), {})
    function.__qualname__ = op.name.removesuffix("()")
    watch.note(function, lambda: [xs[n] for n in places], differentiate)
