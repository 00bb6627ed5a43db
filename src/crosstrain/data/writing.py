"""Write `.npy` files a batch at a time, and folders of them that appear whole or not at all."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import disk_usage
from typing import Any

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.files import PARTIAL_SUFFIX, remove, replacing


@contextmanager
def drafting(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a folder that becomes `folder`, and one for scratch files. One writer at a time."""
    # Beside the result, since the system's temporary folder is often small, or is memory. Its name
    # tells what a killed writer of this folder left from what others are writing now.
    scratch = f"scratch-{folder.name}"
    for left in folder.parent.glob(f".*{PARTIAL_SUFFIX}"):
        if (left / scratch).exists():
            remove(left)
    with replacing(folder) as draft:
        (draft / scratch).mkdir(parents=True)
        yield draft, draft / scratch
        remove(draft / scratch)


@contextmanager
def appending(path: Path) -> Iterator[Callable[[np.ndarray], tuple[int, ...]]]:
    """Yield a function that adds a batch to the file's array, and returns its shape so far."""
    header: dict[str, Any] = {}

    def append(batch: np.ndarray) -> tuple[int, ...]:
        if not header:
            header.update(descr=batch.dtype.str, fortran_order=False, shape=(0, *batch.shape[1:]))
            np.lib.format.write_array_header_1_0(file, header)
        file.write(np.ascontiguousarray(batch).data)
        header["shape"] = shape = (header["shape"][0] + len(batch), *header["shape"][1:])
        return shape

    with path.open("wb") as file:
        yield append
        if header:
            # NumPy pads a header so that its first axis can grow without moving the data.
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)
        file.flush()
        os.fsync(file.fileno())


def write_array(path: Path, batches: Iterable[np.ndarray]) -> tuple[int, ...]:
    """Write the batches as one array, and return its shape. No batches make an empty file."""
    shape: tuple[int, ...] = ()
    with appending(path) as append:
        for batch in batches:
            shape = append(batch)
    return shape


def write_arrays(batches: Iterable[np.ndarray], files: dict[Path, int]) -> tuple[int, ...]:
    """Fill each file with its number of rows, in turn. No batch may span two files."""
    batches, shape = iter(batches), tuple[int, ...]()
    for path, rows in files.items():
        shape = write_array(path, _take(batches, rows, path.parent))
    # Lets the reader finish, and raise what it has gathered.
    surplus = next(batches, None)
    assert surplus is None
    return shape[1:]


def _take(batches: Iterator[np.ndarray], rows: int, folder: Path) -> Iterator[np.ndarray]:
    taken = 0
    for batch in batches:
        if not taken:
            check_room(folder, rows, batch[0].nbytes, f"of shape {batch.shape[1:]}")
        yield batch
        if (taken := taken + len(batch)) == rows:
            return


def check_room(folder: Path, rows: int, row_bytes: int, described: str) -> None:
    if (size := rows * row_bytes) > (free := disk_usage(folder).free):
        raise CrosstrainError(
            f"{rows:,} examples {described} take {size / 1e9:,.1f} GB, but the disk has "
            f"{free / 1e9:,.1f} GB free; set a smaller size or a limit, or free some space"
        )
