"""Refuse a dataset that has no end."""

import dis
import gc
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, GeneratorType
from typing import Any

from crosstrain.errors import CrosstrainError
from crosstrain.importers.user_code import is_local

MOST_ITEMS, SUSPECT_ITEMS = 20_000_000, 100_000
"""How far an iterable with no length is read; and how far, beside a loop that has no end."""
_ENDLESS = (itertools.count, itertools.cycle)
_WAY_OUT = "return one pass over the examples, and let `epochs` repeat it"


def endless(cause: str) -> CrosstrainError:
    return CrosstrainError(f"the dataset is endless, since {cause}; {_WAY_OUT}")


def finite(
    items: Iterable[Any], is_bounded: bool = False, iterate: Callable[[Any], Iterator[Any]] = iter
) -> Iterator[Any]:
    """Iterate, but stop at an iterator that cannot end, or that shows no sign of it."""
    iterator = iterate(items)
    if isinstance(iterator, _ENDLESS) or (
        isinstance(iterator, itertools.repeat) and operator.length_hint(iterator, -1) < 0
    ):
        raise endless(f"it is an itertools.{type(iterator).__name__}")
    if isinstance(iterator, GeneratorType) and _never_returns(iterator.gi_code, "RAISE_VARARGS"):
        raise endless(f"the loop in {iterator.__qualname__} never stops")
    return _counted(iterator, _length(items), is_bounded or isinstance(iterator, itertools.islice))


def _counted(iterator: Iterator[Any], length: int, is_bounded: bool) -> Iterator[Any]:
    for count, item in enumerate(iterator):
        is_suspect = count == length + SUSPECT_ITEMS and not is_bounded and _has_endless_loop()
        if is_suspect or count == length + MOST_ITEMS:
            raise CrosstrainError(
                f"the dataset seems endless, since it goes on after {count:,} items; {_WAY_OUT}. "
                "If it does end, give it a `__len__`"
            )
        yield item


def _length(items: Any) -> int:
    try:
        return len(items)
    except (TypeError, ValueError, RuntimeError, NotImplementedError):
        return 0


def _never_returns(code: CodeType, *other_exits: str) -> bool:
    """Python compiles no return after a `while True` that nothing leaves."""
    names = {each.opname for each in dis.get_instructions(code)}
    return "JUMP_BACKWARD" in names and not names & {"RETURN_VALUE", "RETURN_CONST", *other_exits}


def _has_endless_loop() -> bool:
    """Look among the user's running generators, which a library's iterator may hide."""
    running = (e for e in gc.get_objects() if type(e) is GeneratorType)
    return any(
        _never_returns(each.gi_code) or any(type(e) in _ENDLESS for e in gc.get_referents(each))
        for each in running
        if is_local(each.gi_code.co_filename) and each.gi_suspended
    )
