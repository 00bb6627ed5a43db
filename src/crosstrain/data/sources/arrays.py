"""Make sense of arrays of images, feature vectors and labels, without loading them whole."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from crosstrain.data.sources.fitting import conform
from crosstrain.data.sources.naming import canonical, in_class_order
from crosstrain.data.sources.pixel_checks import dimness
from crosstrain.data.sources.source import (
    BLOCK,
    Form,
    Range,
    Rows,
    Source,
    Targets,
    in_blocks,
    split_numbers,
)
from crosstrain.errors import CrosstrainError
from crosstrain.results.records import Floats

BATCH_VALUES = 1 << 18
# Resampling in floating point overshoots a little.
_SLACK = 1e-3
_SHORTEST_SIDE = 16
"""An N×T×C array with a shorter side than this is a series, unless it is square."""


@dataclass(frozen=True)
class Named:
    name: str
    values: np.ndarray

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        return in_blocks(self.values, min(BLOCK, BATCH_VALUES // max(1, self.values[0].size)))


@dataclass(frozen=True)
class ExampleArray(Named):
    """N×H×W×C values that `low` and `scale` take to 0–255, or N×D features."""

    scale: float | None = 1.0
    """None if the values are in no range of pixels."""
    low: float = 0.0
    floats: Floats | None = None

    @classmethod
    def of(cls, array: Named, pixel_range: Range | None = None) -> "ExampleArray":
        name, values = array.name, array.values
        if values.dtype.kind not in "buif":
            raise CrosstrainError(f"{name}: expected numbers, not values of type {values.dtype}")
        if values.ndim not in (2, 3, 4) or not values.size:
            raise CrosstrainError(
                f"{name}: expected images (N×H×W or N×H×W×C) or feature vectors (N×D); its shape "
                f"is {values.shape}"
            )
        if values.ndim == 2:
            _check_fits_float32(array)
            return cls(name, values)
        ordered = _channels_last(values)
        if pixel_range is not None:
            _range_of(array)  # Refuses NaN.
            low, high = pixel_range
            return cls(name, ordered, 255 / (high - low), low)
        if (scale := _scale_of(array)) is None:
            if values.ndim == 4 and ordered.shape[3] in (1, 3):
                raise _not_pixels(array)
            _check_fits_float32(array)
            return cls(name, ordered, None, floats="as_given")
        if _fits_bytes(array, scale):
            return cls(name, ordered, scale)
        sides = values.shape[1:]
        is_series = len(sides) == 2 and min(sides) < min(_SHORTEST_SIDE, max(sides))
        return cls(name, ordered, scale, floats="as_given" if is_series else "scaled")

    def take(self, indices: np.ndarray, form: Form) -> np.ndarray:
        batch: np.ndarray = self.values[indices]
        if batch.ndim == 2:
            if form.size or form.channels or form.pixel_range:
                raise CrosstrainError(
                    f"{self.name}: holds feature vectors, which have no size or channels; images "
                    "are N×H×W or N×H×W×C"
                )
            return batch.astype(np.float32)
        stored = form.stored or self.floats
        if stored == "as_given":
            batch = batch.astype(np.float32)
        elif self.scale is None:
            raise _not_pixels(self)
        elif stored == "scaled":
            batch = (batch.astype(np.float32) - self.low) / (255 / self.scale)
        elif batch.dtype != np.uint8 or (self.low, self.scale) != (0, 1):
            batch = (batch.astype(np.float32) - self.low) * self.scale
            batch = np.rint(batch).clip(0, 255).astype(np.uint8)
        if form.size in (None, batch.shape[1:3]) and form.channels in (None, batch.shape[3]):
            return batch
        return np.stack([conform(image, form) for image in batch])


class ArrayRows(Rows):
    """Several arrays, numbered as if they were one."""

    def __init__(self, arrays: Sequence[ExampleArray]) -> None:
        self._arrays = arrays
        self._starts = np.cumsum([0, *(len(array.values) for array in arrays)])

    def name(self, index: int) -> str:
        which = int(np.searchsorted(self._starts, index, side="right")) - 1
        return f"{self._arrays[which].name}[{index - self._starts[which]}]"

    def read(self, blocks: Iterable[np.ndarray], form: Form) -> Iterator[np.ndarray]:
        first = self._arrays[0]
        wanted = first.take(np.zeros(1, int), form).shape[1:]
        for array in self._arrays[1:]:
            if array.take(np.zeros(1, int), form).shape[1:] != wanted:
                raise CrosstrainError(
                    f"{array.name}: examples of shape {array.values.shape[1:]}, but {first.name} "
                    f"has {first.values.shape[1:]}; make them alike, or set size or channels"
                )
        for indices in blocks:
            for array, start in zip(self._arrays, self._starts, strict=False):
                inside = indices[(indices >= start) & (indices < start + len(array.values))]
                values = max(array.values[0].size, 3 * math.prod(form.size or (1,)))
                for _, batch in in_blocks(inside - start, BATCH_VALUES // values):
                    yield array.take(batch, form)

    def warnings(self, trains: bool) -> Iterator[str]:
        wide = [a for a in self._arrays if a.scale == 255 / 65535 and a.floats != "as_given"]
        return dimness(int(max((_range_of(each)[1] for each in wide), default=0)))


def source_of(
    pairs: Mapping[str, tuple[Named, Named]],
    is_regression: bool = False,
    pixel_range: Range | None = None,
) -> Source:
    """`pairs` holds the examples and the labels of each split."""
    arrays = [ExampleArray.of(examples, pixel_range) for examples, _ in pairs.values()]
    floats = _floats_of(arrays)
    arrays = [replace(array, floats=floats) for array in arrays]
    for examples, given in pairs.values():
        if given.values.shape[:1] != examples.values.shape[:1]:
            raise CrosstrainError(
                f"{examples.name} has {len(examples.values):,} examples, but {given.name} has "
                f"shape {given.values.shape}; give one label for each example"
            )
    splits = split_numbers({split: len(x.values) for split, (x, _) in pairs.items()})
    rows, warnings = ArrayRows(arrays), tuple(_layout_warnings(arrays))
    source = Source(("",), np.zeros(len(splits), np.int32), splits, rows, warnings, floats=floats)
    if floats:
        source = replace(source, corrections=("values that bytes cannot hold were rounded",))
    labels = [given for _, given in pairs.values()]
    return replace(source, targets=_targets(labels)) if is_regression else _labelled(source, labels)


def _labelled(source: Source, labels: Sequence[Named]) -> Source:
    numbers: dict[str, int] = {}
    start = 0
    for given in labels:
        for offset, block in given.blocks():
            found, inverse = np.unique(_one_label_a_row(given, offset, block), return_inverse=True)
            names = [_class_name(label, given.name) for label in found]
            table = np.array([numbers.setdefault(name, len(numbers)) for name in names])
            source.labels[start : start + len(block)] = table[inverse]
            start += len(block)
    columns = np.size(labels[0].values[0])
    empty = (
        f'the class "{column}" is empty (no row has a 1 in that column) and is left out'
        for column in range(columns)
        if columns > 1 and str(column) not in numbers
    )
    source = replace(source, classes=tuple(numbers), warnings=(*source.warnings, *empty))
    return source.with_classes(in_class_order(numbers))


def _floats_of(arrays: Sequence[ExampleArray]) -> Floats | None:
    """Choose one storage for all splits."""
    wanted = {array.floats for array in arrays} - {None}
    are_series = wanted == {"as_given"} and all(each.values.dtype != np.uint8 for each in arrays)
    if are_series or any(array.scale is None for array in arrays):
        return "as_given"
    return "scaled" if wanted else None


def _targets(arrays: Sequence[Named]) -> Targets:
    width = math.prod(arrays[0].values.shape[1:])
    for each in arrays:
        shape = each.values.shape
        if each.values.dtype.kind not in "buif" or len(shape) > 2:
            raise CrosstrainError(
                f"{each.name}: expected a number, or one row of numbers, for each example; it "
                f"holds {each.values.dtype} values in the shape {shape}"
            )
        if math.prod(shape[1:]) != width or not width:
            raise CrosstrainError(f"{each.name}: has the shape {shape}; give {width or 1} a row")
        _check_fits_float32(each)
    values = np.concatenate([each.values.reshape(-1, width) for each in arrays], dtype=np.float32)
    return Targets(("y",) if width == 1 else tuple(f"y{n}" for n in range(width)), values)


def _check_fits_float32(array: Named) -> None:
    if max(map(abs, _range_of(array))) > float(np.finfo(np.float32).max):
        raise CrosstrainError(f"{array.name}: holds values too large for float32; rescale them")


def _layout_warnings(arrays: Sequence[ExampleArray]) -> Iterator[str]:
    first = arrays[0]
    if first.values.ndim == 4 and first.values.shape[3] > 4:
        yield f"{first.name} is read as N×H×W×C, with {first.values.shape[3]} channels"
    if first.floats != "as_given" and len({array.scale for array in arrays}) > 1:
        ranges = ", ".join(f"{a.name} as 0–{255 / a.scale:.0f}" for a in arrays if a.scale)
        yield f"the splits use different ranges of pixel values; read {ranges}"


def _channels_last(values: np.ndarray) -> np.ndarray:
    if values.ndim == 3:
        return values[..., None]
    _, first, middle, last = values.shape
    is_first = first in (1, 3) and last not in (1, 3)
    is_first |= first in (2, 4) and last > 4 and first != middle
    return np.moveaxis(values, 1, 3) if is_first else values


def _range_of(array: Named) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    for start, batch in array.blocks():
        finite = np.isfinite(batch).reshape(len(batch), -1).all(axis=1)
        if not finite.all():
            raise CrosstrainError(
                f"{array.name}[{start + int(finite.argmin())}] holds NaN or infinity; remove or "
                "fill in such examples"
            )
        low, high = min(low, float(batch.min())), max(high, float(batch.max()))
    return low, high


def _scale_of(array: Named) -> float | None:
    dtype = array.values.dtype
    if dtype == np.uint8:
        return 1.0
    low, high = _range_of(array)
    if low >= -_SLACK:
        if dtype.kind in "bf" and high <= 1 + _SLACK:
            return 255.0
        # Fractions that end at 2.6 are far likelier standardised than nearly black.
        is_dim = dtype.kind == "f" and high < 16 and not high.is_integer()
        if high <= 255 * (1 + _SLACK) and not is_dim:
            return 1.0
        if (dtype.kind, dtype.itemsize) == ("u", 2):
            return 255 / 65535
    return None


def _fits_bytes(array: Named, scale: float) -> bool:
    """Say whether every value is one of the 256 levels, up to the rounding of its type."""
    dtype = array.values.dtype
    if dtype.kind != "f" and scale >= 1:
        return True
    # The bound is relative, or a faint signal around zero would pass for black.
    precision = 1e-3 if dtype.kind == "f" and dtype.itemsize == 2 else 1e-6
    for _, batch in array.blocks():
        exact = batch.astype(np.float64) * scale
        levels = np.rint(exact).clip(0, 255)
        if (np.abs(exact - levels) > precision * levels).any():
            return False
    return True


def _not_pixels(array: Named) -> CrosstrainError:
    low, high = _range_of(array)
    return CrosstrainError(
        f"{array.name}: pixel values run from {low:g} to {high:g}; expected 0–1 or 0–255. Set "
        f"`pixel_range: [{low:g}, {high:g}]` to round them to 256 levels, or save the images "
        "unnormalised and normalise them with the experiment's input"
    )


def _one_label_a_row(labels: Named, start: int, block: np.ndarray) -> np.ndarray:
    if block.ndim == 1 or block.shape[1:] == (1,):
        return block.reshape(-1)
    if block.ndim != 2 or block.dtype.kind not in "buif":
        raise CrosstrainError(
            f"{labels.name}: expected a label or a one-hot row for each example; its shape is "
            f"{labels.values.shape}"
        )
    valid = ((block == 1).sum(axis=1) == 1) & ((block == 0) | (block == 1)).all(axis=1)
    if not valid.all():
        raise CrosstrainError(
            f"{labels.name}[{start + int(valid.argmin())}] is not a one-hot row; each example has "
            "exactly one class"
        )
    return np.asarray(block.argmax(axis=1))


def _class_name(label: np.generic, array: str) -> str:
    value = label.item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str) and value.strip():
        return canonical(value.strip())
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    shown = "NaN" if value != value else repr(value)
    raise CrosstrainError(
        f"{array}: the label {shown} is neither an integer nor a name; to predict numbers, set "
        "`objective: regression`"
    )
