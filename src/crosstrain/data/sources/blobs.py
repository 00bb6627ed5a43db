"""A list of byte strings on disk: the paths of a million images, or the images themselves."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np


def write_blobs(stem: Path, blobs: Iterable[bytes]) -> None:
    end = 0
    with (
        stem.with_suffix(".bytes").open("wb") as data,
        stem.with_suffix(".ends").open("wb") as ends,
    ):
        for blob in blobs:
            end += data.write(blob)
            ends.write(end.to_bytes(8, "little"))


class Blobs:
    def __init__(self, stem: Path) -> None:
        self._data = _mapped(stem.with_suffix(".bytes"), "u1").data
        self._ends = _mapped(stem.with_suffix(".ends"), "<i8")

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> bytes:
        return bytes(self._data[self._ends[index - 1] if index else 0 : self._ends[index]])


def _mapped(path: Path, dtype: str) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)
