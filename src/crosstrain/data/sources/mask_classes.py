"""Decide which class each value of a dataset's masks stands for."""

from dataclasses import dataclass

import numpy as np

from crosstrain.data.sources.mask_files import COLOUR, Census, Mask
from crosstrain.data.sources.naming import some_of
from crosstrain.errors import CrosstrainError
from crosstrain.results.records import Manifest

_BINARY = ("0", "1")
_MANY_CLASSES = 100
_MOST_CLASSES = 1000


@dataclass(frozen=True)
class Coding:
    classes: tuple[str, ...]
    numbers: dict[int, int]
    """The stored number for each value, in the values' order."""
    ignore: int | None = None
    threshold: int | None = None
    """Where set, the grey levels from this one up are class 1."""
    warnings: tuple[str, ...] = ()

    def __call__(self, mask: Mask) -> np.ndarray:
        if self.threshold and mask.storage != "indices":
            return (mask.values >= self.threshold).astype(np.uint8)
        numbers = np.array(list(self.numbers.values()))
        numbers = numbers.astype(np.uint8 if numbers.max() < 256 else np.int32)
        return np.asarray(numbers[np.searchsorted(list(self.numbers), mask.values)])


def coding_of(census: Census, ignore: int, like: Manifest | None) -> Coding:
    """With `like`, number the values as a trained model's classes are."""
    values = sorted(census.pixels)
    if (like is None or (like.classes, like.ignore) == (_BINARY, None)) and (
        binary := _as_binary(census)
    ):
        return binary
    if file := census.blurred:
        raise CrosstrainError(
            f"{file}: the masks hold {len(values):,} different values, as photographs do, or masks "
            "that were saved as JPEG or resized smoothly; save them as PNG, with one value for "
            "each class, and resize them only by nearest neighbour"
        )
    is_coloured = like.classes[0].startswith("#") if like else values[-1] >= COLOUR
    is_ignored = ignore in values and not is_coloured
    names = {v: _name(v, is_coloured) for v in values if not (is_ignored and v == ignore)}
    classes, warnings = (like.classes, []) if like else _classes(names)
    if unknown := [value for value, name in names.items() if name not in classes]:
        raise CrosstrainError(
            f"{census.files[unknown[0]]}: the model was not trained on the value "
            f"{names[unknown[0]]}; its classes are {some_of(classes, 20)}"
        )
    numbers = {value: classes.index(name) for value, name in names.items()}
    stored = max(255, len(classes)) if ignore in numbers.values() or ignore >= 2**31 else ignore
    is_beside_a_class = any(255 in few and len(few - {0}) > 1 for _, few in census.contents)
    if is_ignored and ignore == 255 and (warnings or not is_beside_a_class):
        warnings.append(
            f"the {census.share([ignore]):.1%} of pixels with the value 255, as in "
            f"{census.files[ignore]}, are left out; if 255 is a class, set `ignore` to a value "
            "that no mask has"
        )
    numbers = {value: numbers.get(value, stored) for value in values}
    return Coding(classes, numbers, stored if is_ignored else None, warnings=tuple(warnings))


def _as_binary(census: Census) -> Coding | None:
    """Recognise masks in black and white, even where their edges are blurred."""
    values, indexed, levels = set(census.pixels), set[int](), set[int]()
    for storage, few in census.contents:
        (indexed if storage == "indices" else levels).update(few)
    numbers = {0: 0, 1: 1, 255: 1}
    if values <= {0, 255} or (levels <= {0, 255} and indexed <= {0, 1}):
        return Coding(_BINARY, numbers)
    if values == {0, 65535}:
        return Coding(_BINARY, numbers, threshold=1)
    if not (census.blurred and census.is_black_and_white and indexed <= {0, 1}):
        return None
    warning = (
        f"masks such as {census.blurred} have greys between black and white, from JPEG or from "
        "antialiasing; values from 128 up are class 1, and the others class 0"
    )
    return Coding(_BINARY, numbers, threshold=128, warnings=(warning,))


def _classes(names: dict[int, str]) -> tuple[tuple[str, ...], list[str]]:
    found = tuple(names.values())
    if not 1 < len(found) <= _MOST_CLASSES:
        raise CrosstrainError(
            f"the masks' labelled pixels hold {len(found):,} of the 2 to {_MOST_CLASSES:,} values "
            f"that classes need ({some_of(found) or 'none'}); check `masks` and `ignore`"
        )
    top = max(names)
    if top >= max(32, 2 * len(found)):
        kind = "colours" if top >= COLOUR else "values"
        return found, [f"the masks' {kind} become classes 0, 1 and so on: {some_of(found, 20)}"]
    classes = tuple(map(str, range(top + 1)))
    if len(classes) <= _MANY_CLASSES:
        return classes, []
    return classes, [f"the masks hold {len(found):,} different values, and each is a class"]


def _name(value: int, is_coloured: bool) -> str:
    if value >= COLOUR or is_coloured:
        return f"#{value - COLOUR if value >= COLOUR else value * 0x010101:06x}"
    return str(value)
