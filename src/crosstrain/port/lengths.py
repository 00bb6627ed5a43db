"""Lengths that may differ from one input to the next."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


def _arithmetic(function: Callable[[int, int], int]) -> Callable[..., "Length"]:
    return lambda a, b: combined(function, a, b)


def _reflected(function: Callable[[int, int], int]) -> Callable[..., "Length"]:
    return lambda a, b: combined(function, b, a)


@dataclass(frozen=True)
class Free:
    """A length's value in each of several traces. Two that agree in all are taken to be one."""

    samples: tuple[int, ...]

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _reflected(operator.sub)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod), _reflected(operator.mod)

    def __neg__(self) -> "Length":
        return 0 - self


Length = int | Free
Shape = tuple[Any, ...]
"""Each is a `Length`."""


def length_of(samples: Iterable[int]) -> Length:
    own = tuple(samples)
    return own[0] if len(set(own)) == 1 else Free(own)


def samples_of(*lengths: Length) -> list[tuple[int, ...]]:
    """List the values that these lengths have together, trace by trace."""
    count = max((len(each.samples) for each in lengths if isinstance(each, Free)), default=1)
    columns = (each.samples if isinstance(each, Free) else (each,) * count for each in lengths)
    return list(zip(*columns, strict=True))


def combined(function: Callable[..., int], *lengths: Length) -> Any:
    return length_of(function(*each) for each in samples_of(*lengths))


def is_free(*lengths: object) -> bool:
    return any(isinstance(each, Free) for each in lengths)


def product(lengths: Iterable[Length]) -> Any:
    whole: Any = 1
    for each in lengths:
        whole *= each
    return whole


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((length for length in column if length != 1), 1) for column in columns)
