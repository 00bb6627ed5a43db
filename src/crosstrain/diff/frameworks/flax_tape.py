"""Tensors with a tape. JAX differentiates whole functions, and `diff` cuts a pass as it runs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from crosstrain.importers.flax.floats import is_float


class Tensor:
    """An array with an identity, which is read as an `nnx.Variable` is."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def get_raw_value(self) -> Any:
        return self.value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    def __add__(self, other: Any) -> "Tensor":
        return computed(lambda a, b: [a + b], self, other)[0]

    def __mul__(self, other: Any) -> "Tensor":
        return computed(lambda a, b: [a * b], self, other)[0]


class Tape:
    current: ClassVar["Tape | None"] = None

    def __init__(self, sources: Iterable[Any]) -> None:
        self.watched = {id(each): each for each in sources}
        self.entries: list[tuple[list[Any], list[Tensor], Any]] = []

    def gradients(
        self, outputs: Sequence[Any], cotangents: Sequence[Any], sources: Sequence[Any]
    ) -> list[Any]:
        found: dict[int, Any] = {}

        def add(tensors: Iterable[Any], terms: Iterable[Any]) -> None:
            for x, term in zip(tensors, terms, strict=True):
                found[id(x)] = found[id(x)] + term if id(x) in found else term

        add(outputs, map(raw, cotangents))
        for xs, ys, pull_back in reversed(self.entries):
            if any(id(y) in found for y in ys):
                given = [found[id(y)] if id(y) in found else jnp.zeros_like(y.value) for y in ys]
                add(xs, pull_back(given))
        return [found.get(id(each)) for each in sources]


def raw(x: Any) -> Any:
    return x.get_raw_value() if hasattr(x, "get_raw_value") else x


def computed(function: Callable[..., Sequence[Any]], *xs: Any) -> list[Tensor]:
    """Call a function of arrays, and put it on the tape if a gradient may pass through it."""
    tape, values = Tape.current, list(map(raw, xs))
    places = [n for n, x in enumerate(xs) if tape and id(x) in tape.watched]
    if not (tape and places):
        return list(map(Tensor, function(*values)))

    def floats(*own: Any) -> tuple[list[Any], Sequence[Any]]:
        varying = dict(zip(places, own, strict=True))
        ys = function(*(varying.get(n, x) for n, x in enumerate(values)))
        return list(filter(is_float, ys)), ys

    _, pull_back, made = jax.vjp(floats, *(values[n] for n in places), has_aux=True)
    results = list(map(Tensor, made))
    watched = [each for each in results if is_float(each.value)]
    tape.watched |= {id(each): each for each in watched}
    tape.entries.append(([xs[n] for n in places], watched, pull_back))
    return results
