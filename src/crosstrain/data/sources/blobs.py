"""A list of byte strings on disk: the paths of a million images, or the images themselves."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from crosstrain.data.sources.naming import SPLITS, in_class_order
from crosstrain.data.sources.source import Rows, Source


@contextmanager
def appending_blobs(stem: Path) -> Iterator[Callable[[bytes], None]]:
    end = 0

    def append(blob: bytes) -> None:
        nonlocal end
        end += data.write(blob)
        ends.write(end.to_bytes(8, "little"))

    with (
        stem.with_suffix(".bytes").open("wb") as data,
        stem.with_suffix(".ends").open("wb") as ends,
    ):
        yield append


def write_blobs(stem: Path, blobs: Iterable[bytes]) -> None:
    with appending_blobs(stem) as append:
        for blob in blobs:
            append(blob)


class Blobs:
    def __init__(self, stem: Path) -> None:
        self._data = _mapped(stem.with_suffix(".bytes"), "u1").data
        self._ends = _mapped(stem.with_suffix(".ends"), "<i8")

    def __getitem__(self, index: int) -> bytes:
        return bytes(self._data[self._ends[index - 1] if index else 0 : self._ends[index]])


def _mapped(path: Path, dtype: str) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def store_examples(
    examples: Iterable[tuple[str, str, bytes]], stem: Path, rows: Callable[[Blobs], Rows]
) -> Source:
    """Write each split, label and blob in turn, and keep only five bytes of it in memory."""
    numbers: dict[str, int] = {}
    labels, splits = array("i"), array("B")

    def blobs() -> Iterator[bytes]:
        for split, label, blob in examples:
            labels.append(numbers.setdefault(label, len(numbers)))
            splits.append(SPLITS.index(split))
            yield blob

    write_blobs(stem, blobs())
    source = Source(tuple(numbers), np.asarray(labels), np.asarray(splits), rows(Blobs(stem)))
    return source.with_classes(in_class_order(numbers))
