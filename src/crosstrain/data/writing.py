"""Write `.npy` files a batch at a time, and folders of them that appear whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import disk_usage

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


def write_array(path: Path, batches: Iterable[np.ndarray]) -> tuple[int, ...]:
    """Write the batches as one array, and return its shape. No batches make an empty file."""
    rows, shape = 0, ()
    with path.open("wb") as file:
        for batch in batches:
            if not shape:
                shape = batch.shape
                header = {"descr": batch.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(np.ascontiguousarray(batch).data)
            rows += len(batch)
        if shape:
            # NumPy pads a header so that its first axis can grow without moving the data.
            shape = (rows, *shape[1:])
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
        file.flush()
        os.fsync(file.fileno())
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
        if not taken and (size := rows * batch[0].nbytes) > (free := disk_usage(folder).free):
            raise CrosstrainError(
                f"{rows:,} examples of shape {batch.shape[1:]} take {size / 1e9:,.1f} GB, but the "
                f"disk has {free / 1e9:,.1f} GB free; set a smaller size or a limit, or free some "
                "space"
            )
        yield batch
        if (taken := taken + len(batch)) == rows:
            return
