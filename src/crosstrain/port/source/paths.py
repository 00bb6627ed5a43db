"""The attributes by which a model's own code reaches its modules and tensors."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from crosstrain.importers.original import Original
from crosstrain.port.program import Path
from crosstrain.port.syntax import snake_case


def is_linen(model: Any) -> bool:
    return any(each.__module__.startswith("flax.linen") for each in type(model).__mro__)


def paths_of(original: Original) -> tuple[Callable[[str], Path], dict[str, Path]]:
    """Give a function from a module's path in a trace, and the path of each tensor by its name."""
    model = original.model
    if not hasattr(model, "_flatten_layers"):
        split = (
            _linen_path if is_linen(model) else lambda path: tuple(filter(None, path.split(".")))
        )
        return split, {name: split(name) for name in original.variables()}
    found: dict[int, Path] = {}
    layers = {}
    # The shortest path to a shared layer comes first.
    waiting: list[tuple[Path, Any]] = [((), model)]
    for path, each in waiting:
        if found.setdefault(id(each), path) is path and hasattr(each, "_flatten_layers"):
            layers[each.path or each.name] = path
            waiting += (((*path, *own), x) for own, x in _keras_parts(each, bool(path)))
    tensors = {
        name: found.get(id(x), (*name.split("/"),)) for name, x in original.variables().items()
    }
    return lambda path: layers.get(path, (path.rpartition("/")[2],)), tensors


def _linen_path(path: str) -> Path:
    """Linen calls an unnamed module after its class, as in `Dense_0`."""
    return tuple(
        snake_case(e) if re.fullmatch(r"[A-Z]\w*_\d+", e) else e for e in path.split(".") if e
    )


def _keras_parts(layer: Any, is_inside: bool) -> Iterator[tuple[Path, Any]]:
    kinds = {each.__name__ for each in type(layer).__mro__}
    if kinds & {"Sequential", "Functional"}:
        is_numbered = is_inside and "Sequential" in kinds
        yield from (((str(n) if is_numbered else e.name,), e) for n, e in enumerate(layer.layers))
        return
    is_builtin = type(layer).__module__.startswith("keras.")
    for name, value in vars(layer).items():
        if not re.fullmatch(
            r"_(layers|\w*variables|tracker|self_\w+|tracked|metrics|losses)", name
        ):
            yield from _held((name.strip("_") if is_builtin else name,), value)


def _held(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _held((*path, str(key)), each)
    elif hasattr(value, "path"):
        yield path, value
