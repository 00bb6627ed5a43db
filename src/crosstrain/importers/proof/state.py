"""List all that a model could remember between passes: attributes, globals, closures, iterators."""

import gc
import io
import itertools
import logging
import numbers
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from operator import length_hint
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple
from unittest.mock import NonCallableMock

import numpy as np

from crosstrain.importers import modules, user_code
from crosstrain.importers.original import Original

Kind = Literal["number", "array", "sequence", "iterator", "generator", "other"]
_Child = tuple[str, Any, Callable[[Any], None] | None]
# A larger container is data, and only its length is watched.
_LARGEST_OPENED = 10_000
_CONTAINERS_OF_MEMBERS = ("_modules", "_buffers", "_parameters", "_sub_layers")
# A mock, which often stands in for an absent package, grows as it is looked at.
_LEAF_TYPES = (str, bytes, type(None), bool, np.bool_, io.IOBase, logging.Logger, NonCallableMock)


class Slot(NamedTuple):
    """One place that holds a value."""

    kind: Kind
    value: Any
    summary: object
    """Equal summaries mean that the value has not changed."""
    assign: Callable[[Any], None] | None


def state_of(original: Original, ignored: Iterable[object] = ()) -> dict[str, Slot]:
    """Name each slot by its shortest path. The `ignored` objects are left out."""
    waiting: deque[_Child] = deque([("self", original.model, None)])
    waiting += ((label, each, None) for label, each in original.functions.items())
    for module in modules.local_modules().values():
        file = user_code.shortened(str(module.__file__))
        waiting += _attributes(f"{file}'s ", module)
    # The objects are held, so that no id is given to another meanwhile.
    seen = {id(each): each for each in ignored}
    slots = {}
    while waiting:
        name, value, assign = waiting.popleft()
        if isinstance(value, _LEAF_TYPES):
            slots[name] = Slot("other", value, value, assign)
        elif isinstance(value, numbers.Real):
            slots[name] = Slot("number", value, repr(value), assign)
        elif id(value) not in seen:
            seen[id(value)] = value
            kind, summary = _described(original, value)
            slots[name] = Slot(kind, value, summary, assign)
            if kind not in ("array", "generator"):
                waiting += _children(name, value)
    return slots


def differences(before: Mapping[str, Slot], after: Mapping[str, Slot]) -> dict[str, Slot]:
    return {n: e for n, e in after.items() if n not in before or before[n].summary != e.summary}


def _described(original: Original, value: Any) -> tuple[Kind, object]:
    if isinstance(value, np.random.Generator):
        return "generator", repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return "generator", [np.ravel(each).tolist() for each in value.get_state()]
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return "generator", hash(value.getstate())
    if (state := original.generator_state(value)) is not None:
        return "generator", state
    array = value if isinstance(value, np.ndarray) else original.as_array(value)
    if array is not None:
        return "array", (array.shape, 0 if array.dtype.hasobject else zlib.crc32(array.tobytes()))
    if isinstance(value, Iterator):
        count = repr(value) if isinstance(value, itertools.count) else None
        position = getattr(getattr(value, "gi_frame", None), "f_lasti", None)
        return "iterator", (count, position, length_hint(value))
    if isinstance(value, list | deque | dict | set):
        return "sequence", len(_entries(value) if isinstance(value, dict) else value)
    return "other", type(value).__name__


def _children(name: str, value: Any) -> Iterator[_Child]:
    if isinstance(value, ModuleType) or (isinstance(value, type) and not _is_own(value)):
        return
    if isinstance(value, dict) and len(_entries(value)) <= _LARGEST_OPENED:
        parent, _, last = name.rpartition(".")
        for key, each in list(_entries(value)):
            inner = f"{parent}.{key}" if last in _CONTAINERS_OF_MEMBERS else f"{name}[{key!r}]"
            yield inner, each, partial(value.__setitem__, key)
    elif isinstance(value, list | deque | tuple) and len(value) <= _LARGEST_OPENED:
        assign = getattr(value, "__setitem__", None)
        for index, each in enumerate(list(value)):
            yield f"{name}[{index}]", each, assign and partial(assign, index)
    elif isinstance(value, FunctionType):
        yield from _captured(name, value)
    elif isinstance(value, GeneratorType) and value.gi_frame:
        yield from ((f"{name}.{key}", e, None) for key, e in value.gi_frame.f_locals.items())
    elif isinstance(value, Iterator | MethodType | partial | staticmethod | classmethod):
        yield from ((f"{name}.{n}", e, None) for n, e in enumerate(gc.get_referents(value)))
    yield from _attributes(f"{name}.", value)
    kinds = value.__bases__ if isinstance(value, type) else [type(value)]
    yield from ((each.__qualname__, each, None) for each in kinds if _is_own(each))


def _entries(value: dict[Any, Any]) -> ItemsView[Any, Any]:
    """A subclass's own `items` may load things. Keras's proxies only claim to be subclasses."""
    return dict.items(value) if issubclass(type(value), dict) else value.items()


def _captured(name: str, function: FunctionType) -> Iterator[_Child]:
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            yield f"{name}'s {key}", cell.cell_contents, partial(setattr, cell, "cell_contents")
    yield f"{name}'s defaults", (function.__defaults__, function.__kwdefaults__), None


def _attributes(prefix: str, owner: Any) -> Iterator[_Child]:
    own = getattr(owner, "__dict__", None)
    found = dict(own) if isinstance(own, Mapping) else {}
    if _is_own(type(owner)):
        # The type is asked, since a config's own `__getattr__` may raise anything.
        for key in getattr(type(owner), "__slots__", ()):
            with suppress(AttributeError):
                found[key] = object.__getattribute__(owner, key)
    # A framework's own `__setattr__` may convert or refuse a value.
    assign = own.__setitem__ if isinstance(own, dict) else partial(setattr, owner)
    for key, each in found.items():
        is_special = str(key).startswith("__") and str(key).endswith("__")
        if not is_special or isinstance(each, FunctionType):
            yield f"{prefix}{key}", each, partial(assign, key)


def _is_own(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(file, str) and user_code.is_local(file)
