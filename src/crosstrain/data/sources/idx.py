"""The `idx` source: MNIST's file format."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from crosstrain.data.sources.archives import check_room
from crosstrain.data.sources.arrays import Named, source_of
from crosstrain.data.sources.naming import find_idx_files
from crosstrain.data.sources.source import Range, Source
from crosstrain.errors import CrosstrainError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(folder: Path, scratch: Path, pixel_range: Range | None = None) -> Source:
    arrays = {key: _map(path, scratch) for key, path in find_idx_files(folder).items()}
    splits = [split for split in ("train", "test") if (split, "images") in arrays]
    pairs = {each: (arrays[each, "images"], arrays[each, "labels"]) for each in splits}
    return source_of(pairs, pixel_range=pixel_range)


def _map(path: Path, scratch: Path) -> Named:
    with path.open("rb") as file:
        # Browsers unpack a download and keep its name, so the name proves nothing.
        is_packed = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if is_packed else path.open("rb") as stream:
            zero, kind, rank = struct.unpack(">HBB", stream.read(4))
            if zero or kind not in _TYPES or not 1 <= rank <= 4:
                raise CrosstrainError(f"{path}: not an IDX file; download it again")
            shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
            size = math.prod(shape) * np.dtype(_TYPES[kind]).itemsize
            plain, offset = (scratch / path.name, 0) if is_packed else (path, 4 + 4 * rank)
            if is_packed:
                check_room(path, size, scratch)
                with plain.open("wb") as copy:
                    while copy.tell() <= size and (chunk := stream.read(1 << 18)):
                        copy.write(chunk)
    except (struct.error, EOFError, gzip.BadGzipFile, zlib.error):
        raise CrosstrainError(f"{path}: truncated or damaged; download it again") from None
    if (found := plain.stat().st_size - offset) != size or not size:
        raise CrosstrainError(
            f"{path}: truncated or damaged: its header promises {size:,} bytes, and "
            f"{found:,} follow; download it again"
        )
    return Named(str(path), np.asarray(np.memmap(plain, _TYPES[kind], "r", offset, shape)))
