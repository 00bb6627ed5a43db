"""Send a framework's functions to the current tap, for frameworks that offer no way to."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from crosstrain.diff.tracing import lines
from crosstrain.diff.tracing.call import Call
from crosstrain.diff.tracing.operations import Operation
from crosstrain.diff.tracing.tap import Tap
from crosstrain.diff.tracing.tape import Module

Describe = Callable[[Call], Operation | None]
LINE = "_crosstrain_line"
OWN_GRADIENT = "has a hand-written gradient"
_ARITHMETIC = "add sub mul truediv div floordiv mod pow matmul and or xor"
_OTHERS = "neg abs invert lt le gt ge eq ne getitem setitem bool float int index"
OPERATORS = [f"__{form}{name}__" for name in _ARITHMETIC.split() for form in ("", "r", "i")]
OPERATORS += [f"__{name}__" for name in _OTHERS.split()]


def tapped(name: str, real: Callable[..., Any], describe: Describe) -> Callable[..., Any]:
    @functools.wraps(real)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        # A loop or a branch is no step: what its functions call is.
        if not (tap := Tap.current) or any(map(inspect.isroutine, (*args, *kwargs.values()))):
            return real(*args, **kwargs)
        return tap.call(Call(name, real, args, kwargs, describe))

    return stand_in


def tap_functions(
    functions: Iterable[tuple[str, Any]], packages: tuple[str, ...], describe: Describe
) -> None:
    """Call this before the user's code runs, which may keep the functions in attributes."""
    replace_everywhere(
        {id(real): tapped(name, real, describe) for name, real in functions}, packages
    )


def replace_everywhere(stand_ins: Mapping[int, Any], packages: tuple[str, ...]) -> None:
    """Replace functions, given by their ids, under every name that these packages have for them."""
    for name, module in list(sys.modules.items()):
        if name.startswith(packages):
            for key, real in list(vars(module).items()):
                if id(real) in stand_ins:
                    vars(module)[key] = stand_ins[id(real)]


def tap_methods(kind: type, names: Iterable[str], describe: Describe) -> None:
    for name in names:
        if callable(real := inspect.getattr_static(kind, name, None)) and not isinstance(
            real, staticmethod
        ):
            setattr(kind, name, tapped(name, real, describe))


def tapping_modules(
    kind: type, paths: Mapping[int, str], described: Callable[[str, Any], Module]
) -> AbstractContextManager[Any]:
    """Send the calls of modules to the current tap. `paths` names the modules by their ids."""
    real = kind.__call__

    def enter(module: Any, *args: Any, **kwargs: Any) -> Any:
        tap, path = Tap.current, paths.get(id(module))
        call = Call("", real, (module, *args), kwargs)
        return tap.call_module(described(path, module), call) if tap and path else call.run()

    return patch.object(kind, "__call__", enter)


def public_functions(module: Any) -> list[tuple[str, Any]]:
    return [
        (n, e) for n, e in vars(module).items() if inspect.isroutine(e) and not n.startswith("_")
    ]


def by_name(
    table: Mapping[str, Callable[..., Operation | None]], call: Call
) -> dict[str, Any] | None:
    """Give all of a call's arguments under their own names, if the table knows its function."""
    if call.op not in table:
        return None
    bound = inspect.signature(call.function).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def note_lines(base: type) -> None:
    """Make each new module remember the line that made it."""
    real = base.__init__  # type: ignore[misc]

    @functools.wraps(real)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        vars(self)[LINE] = lines.current_line(maker_of=self)

    # Keras reads the names of a layer's arguments.
    vars(init)["__signature__"] = inspect.signature(real)
    base.__init__ = init  # type: ignore[misc]


def marked(real: Callable[..., Any], mark: str) -> Callable[..., Any]:
    """Mark the steps that a function takes."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        with Tap.current.marking(mark) if Tap.current else nullcontext():
            return real(*args, **kwargs)

    return stand_in


def marking_apply(base: type) -> AbstractContextManager[object]:
    """Mark the steps inside the functions with hand-written gradients that subclass `base`."""
    real = inspect.getattr_static(base, "apply")

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        return real.__get__(None, kind)(*args, **kwargs)

    return patch.object(base, "apply", classmethod(marked(apply, OWN_GRADIENT)))
