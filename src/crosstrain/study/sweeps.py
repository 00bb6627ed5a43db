"""Expand an experiment's `sweep` into one set of values for each combination, and apply them."""

import copy
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.models.model import KINDS
from crosstrain.sections import respelled
from crosstrain.study.experiments import Grid

MAX_COMBINATIONS = 10_000


def combinations(grids: list[Grid], place: str) -> list[dict[str, Any]]:
    total = sum(math.prod(len(values) for values in grid.values()) for grid in grids)
    if total > MAX_COMBINATIONS:
        raise CrosstrainError(f"{place}: {total:,} combinations; the limit is {MAX_COMBINATIONS:,}")
    found = {}
    for grid in grids or [{}]:
        keys = sorted(grid)
        for values in itertools.product(*(grid[key] for key in keys)):
            swept = dict(zip(keys, values, strict=True))
            found[swept_name("", respelled(swept, as_text=True))] = swept
    return list(found.values())


def swept_name(experiment: str, swept: dict[str, Any]) -> str:
    return ",".join([experiment, *(f"{key}={value_label(value)}" for key, value in swept.items())])


def value_label(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), sort_keys=True, default=str).replace('"', "")


def set_value(mapping: dict[str, Any], dotted_key: str, value: Any, place: str) -> None:
    """Set `a.b.c` to a copy of `value`, making the mappings on the way. A number indexes a list."""
    parts = dotted_key.split(".")
    target: Any = mapping
    while parts:
        if isinstance(target, list) and parts[0].isdigit() and int(parts[0]) < len(target):
            key: Any = int(parts.pop(0))
        elif isinstance(target, dict):
            # Keys such as the glob `backbone.*` hold dots of their own: the longest match wins.
            known = (n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in target)
            length = next(known, 1)
            key, parts = ".".join(parts[:length]), parts[length:]
            if parts and target.get(key) is None:
                target[key] = {}
        else:
            raise CrosstrainError(f'{place}: "{parts[0]}" is not inside {target!r}')
        if parts:
            target = target[key]
        else:
            target[key] = copy.deepcopy(value)


def set_layer_option(model: dict[str, Any], dotted_key: str, value: Any, place: str) -> None:
    """Set `<layer>.<option>` in a model that has passed validation."""
    layers = dict(_options_by_name(model["layers"], Counter()))
    matches = [name for name in layers if dotted_key.startswith(f"{name}.")]
    if not matches:
        name = dotted_key.rpartition(".")[0] or dotted_key
        raise CrosstrainError(
            f'{place}: expected model.<layer>.<option>, and no layer is named "{name}"; '
            + suggest(name, layers)
        )
    name = max(matches, key=len)
    set_value(layers[name], dotted_key[len(name) + 1 :], value, place)


def _options_by_name(layers: list[Any], unnamed: Counter[str]) -> Iterator[tuple[str, Any]]:
    for position, layer in enumerate(layers):
        kind, options = (layer, None) if isinstance(layer, str) else next(iter(layer.items()))
        options = options or {}
        layers[position] = {kind: options}
        name = options.get("name")
        yield KINDS[kind].default_name(unnamed) if name is None else str(name), options
        for branch in ("layers", "shortcut"):
            yield from _options_by_name(options.get(branch, []), unnamed)
