"""Check examples as they are read, and keep them on disk until their shapes and types are known."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from shutil import disk_usage

import numpy as np

from crosstrain import events
from crosstrain.data.sources.source import in_blocks
from crosstrain.errors import CrosstrainError
from crosstrain.wording import amount

Example = dict[str, np.ndarray]
Shape = tuple[int, ...]
KINDS = {"b": "true or false", "i": "whole numbers", "f": "floats"}
_BYTES_BETWEEN_CHECKS = 1 << 26


class Ragged(CrosstrainError):
    """A field's examples differ in shape, and `pad` does not name it."""

    name: str
    example: Example


@dataclass
class Column:
    """What all examples so far have shown of one field."""

    first: str
    """The place of the first example, which the others are held to."""
    shortest: Shape
    longest: Shape
    ignore: int
    kinds: Counter[str] = field(default_factory=Counter)
    first_of_kind: dict[str, str] = field(default_factory=dict)
    low: float = np.inf
    high: float = -np.inf
    lowest_at: str = ""
    highest_class: int = 0
    """The highest value of a mask but `ignore`."""
    is_binary: bool = True

    def add(self, place: str, values: np.ndarray) -> None:
        if not self.shortest == self.longest == values.shape:
            self.shortest = tuple(map(min, self.shortest, values.shape))
            self.longest = tuple(map(max, self.longest, values.shape))
        if not values.size:
            return
        kind = values.dtype.kind.replace("u", "i")
        self.kinds[kind] += 1
        self.first_of_kind.setdefault(kind, place)
        low, high = (
            (values.min().item(), values.max().item()) if values.ndim else [values.item()] * 2
        )
        if not -np.inf < low <= high < np.inf:
            raise CrosstrainError("holds NaN, or a value that is infinite as a float32")
        if kind == "i" and high >= 1 << 63:
            raise CrosstrainError(f"holds {high}, which is too large for an int64")
        if low < self.low:
            self.low, self.lowest_at = low, place
        self.high = max(self.high, high)
        if self.is_binary:
            self.is_binary = bool(((values == 0) | (values == 1)).all())
        if kind != "f" and values.ndim == 2 and high > self.highest_class:
            labelled = values[values != self.ignore]
            self.highest_class = max(self.highest_class, int(labelled.max(initial=0)))

    @property
    def kind(self) -> str:
        """Floats may have whole numbers among them, as a list that Python wrote does."""
        if len(self.kinds) < 2:
            return next(iter(self.kinds), "f")
        (usual, _), *others = self.kinds.most_common()
        if set(self.kinds) == {"f", "i"} and self.kinds["f"] >= self.kinds["i"]:
            return "f"
        odd = others[0][0]
        raise CrosstrainError(
            f"holds {KINDS[odd]} in {self.first_of_kind[odd]}, but {KINDS[usual]} in "
            f"{self.first_of_kind[usual]}; give it one type in all examples"
        )


@dataclass(frozen=True)
class Pass:
    """One pass over a split, in a scratch file."""

    file: Path
    count: int
    orders: dict[str, bytes]
    """A digest of the values in their order, for each field that is not constant."""

    def __iter__(self) -> Iterator[Example]:
        with self.file.open("rb") as stream:
            for _ in range(self.count):
                stored = pickle.load(stream)
                yield {n: np.ndarray(*layout) for n, layout in stored.items()}

    @property
    def hashes(self) -> np.ndarray:
        """A digest of each example."""
        file = self.file.with_suffix(".hashes")
        return np.memmap(file, np.uint64, "r") if self.count else np.zeros(0, np.uint64)


@dataclass
class Spool:
    scratch: Path
    pad: Mapping[str, float]
    ignore: int
    columns: dict[str, Column] = field(default_factory=dict)
    _passes: int = 0
    _bytes: int = 0

    def write(self, split: str, examples: Iterable[tuple[int, Example]]) -> Pass:
        """Take each example with its index in the split."""
        self._passes += 1
        file, due = self.scratch / f"pass{self._passes}", _BYTES_BETWEEN_CHECKS
        progress = events.Progress("read", None, f"{split} examples")
        orders: dict[str, bytes] = {}
        firsts: dict[str, bytes] = {}
        varied: set[str] = set()
        with file.open("wb") as stream, file.with_suffix(".hashes").open("wb") as hashes:
            for index, unchecked in examples:
                example = self._checked(f"{split}[{index}]", unchecked)
                pickle.dump(
                    {n: (x.shape, x.dtype.str, x.tobytes()) for n, x in example.items()}, stream
                )
                digests = self.digests(example)
                hashes.write(_digest(b"".join(digests.values())))
                for name, digest in digests.items():
                    orders[name] = _digest(orders.get(name, b"") + digest)
                    if firsts.setdefault(name, digest) != digest:
                        varied.add(name)
                progress.advance(1)
                if stream.tell() > due:
                    due += _BYTES_BETWEEN_CHECKS
                    self._check_room(split, progress.done, self._bytes + stream.tell())
            self._bytes += stream.tell()
        return Pass(file, progress.done, {name: orders[name] for name in varied})

    def digests(self, example: Example) -> dict[str, bytes]:
        """Padding is left out, since an example's batch decides how much of it there is."""
        bare = {n: trimmed(x, self.pad[n]) if n in self.pad else x for n, x in example.items()}
        return {name: _digest(values.tobytes()) for name, values in bare.items()}

    def _check_room(self, split: str, count: int, size: int) -> None:
        if size > (free := disk_usage(self.scratch).free):
            raise CrosstrainError(
                f"{split}: after {count:,} examples the data takes {amount(size)}, and the disk "
                f"has only {amount(free)} left to store it; see that the dataset ends, or free "
                "some space"
            )

    def _checked(self, place: str, example: Example) -> Example:
        if not self.columns:
            self.columns = {
                n: Column(place, x.shape, x.shape, self.ignore) for n, x in example.items()
            }
        checked = {}
        for name in (*self.columns, *example.keys() - self.columns.keys()):
            try:
                checked[name] = self._field(place, name, example.get(name))
            except CrosstrainError as error:
                error.args = (f'{place}: the field "{name}" {error}',)
                if isinstance(error, Ragged):
                    error.name, error.example = name, example
                raise
        return checked

    def _field(self, place: str, name: str, values: np.ndarray | None) -> np.ndarray:
        first, column = next(iter(self.columns.values())).first, self.columns.get(name)
        if values is None or column is None:
            cause = "is missing or holds no numbers" if column else "holds numbers"
            raise CrosstrainError(f"{cause}, unlike in {first}; give all examples the same fields")
        if values.shape != column.longest and not (
            name in self.pad and values.ndim == len(column.longest)
        ):
            cause = f"has the shape {values.shape}, but {column.longest} in {first}"
            if values.ndim != len(column.longest):
                raise CrosstrainError(f"{cause}; give it the same axes in all examples")
            pads = ", ".join(f"{n}: {value:g}" for n, value in {**self.pad, name: 0}.items())
            raise Ragged(f"{cause}; give it one shape, or pad it with `pad: {{{pads}}}`")
        if values.dtype.kind == "f" and values.dtype != np.float32:
            with np.errstate(over="ignore"):
                values = values.astype(np.float32)
        column.add(place, values)
        return values


def trimmed(values: np.ndarray, padding: float) -> np.ndarray:
    """Cut off the padding at the end of each axis."""
    if not values.ndim:
        return values
    return values[tuple(slice(each.max(initial=-1) + 1) for each in (values != padding).nonzero())]


def found_in(hashes: np.ndarray, others: np.ndarray, scratch: Path) -> Iterator[np.ndarray]:
    """Say, a block at a time, which of the `hashes` are among the `others`."""
    known = np.memmap(scratch / "sorted", np.uint64, "w+", shape=len(others))
    known[:] = others
    known.sort()
    for _, block in in_blocks(hashes):
        yield known[np.searchsorted(known, block).clip(max=len(known) - 1)] == block


def _digest(content: bytes) -> bytes:
    return hashlib.sha1(content, usedforsecurity=False).digest()[:8]
