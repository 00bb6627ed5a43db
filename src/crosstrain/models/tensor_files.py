"""Write safetensors, one tensor at a time.

The library's `save` holds the whole file in memory twice, which would set a run's peak. Its
`save_file` reports a full disk as an error of its own, with no errno.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from crosstrain.files import write_atomically


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    write_atomically(path, _pieces(tensors, metadata))


def _pieces(
    tensors: Mapping[str, np.ndarray], metadata: dict[str, str]
) -> Iterator[bytes | memoryview]:
    # The widest type first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name in names:
        value = tensors[name]
        dtype, end = f"{value.dtype.kind.upper()}{8 * value.itemsize}", start + value.nbytes
        header[name] = {"dtype": dtype, "shape": value.shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield tensors[name].ravel().view(np.uint8).data
