"""Fresh weights, which are the same for every framework, and weight files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.files import write_atomically
from crosstrain.graph.graph import Parameter
from crosstrain.graph.operations import describe_shape
from crosstrain.models.draws import generator

Tensors = dict[str, np.ndarray]
TensorSource = Mapping[str, np.ndarray]
"""Tensors that may each be read or made only when asked for."""

FORMAT_VERSION = 1
_METADATA = {"crosstrain_format_version": str(FORMAT_VERSION)}


DIVERGED = b'{"status": "diverged"'
"""The start of the file that a diverged run has in place of its model."""


def write_weights(path: Path, weights: Tensors) -> None:
    write_tensors(path, weights, _METADATA)


def refuse_other_formats(path: Path) -> None:
    """Name a file of weights that is not safetensors, with the way to get there."""
    start = b""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(32)
    keras = "import the model with `keras: {file: ...}` as its layer"
    saving = "nothing is unpickled, so save its tensors with safetensors.{}.save_file"
    if start[8:9] == b"{":
        return
    if start.startswith(DIVERGED):
        kind, way_out = "the note of a run that diverged and left no model", "use a checkpoint"
    elif start.startswith(b"version https://git-lfs"):
        kind, way_out = "a Git LFS pointer", "run git lfs pull"
    elif start.startswith(b"\x89HDF") or (start.startswith(b"PK") and path.suffix == ".keras"):
        kind, way_out = "a Keras file", keras
    elif start.startswith(b"\x80") and path.suffix.startswith(".pd"):
        kind, way_out = "a Paddle pickle", saving.format("paddle")
    elif start.startswith((b"PK", b"\x80")) and path.suffix != ".npz":
        kind, way_out = "a PyTorch pickle", saving.format("torch")
    else:
        return
    raise CrosstrainError(f"{path}: this is {kind}, not safetensors; {way_out}")


def read_weights(path: Path, wanted: Iterable[Parameter], prefix: str = "") -> Tensors:
    """Read `wanted`, in float32. The file may leave `prefix` out of their names, as timm's do."""
    refuse_other_formats(path)
    try:
        with safe_open(path, "numpy") as file:
            stored = set(file.keys())
            weights, problems, narrow = {}, [], dict[str, Any]()
            for tensor in wanted:
                name = tensor.name if tensor.name in stored else tensor.name.removeprefix(prefix)
                if name not in stored:
                    problems.append(f'the tensor "{name}" is missing; {suggest(name, stored)}')
                elif (shape := tuple(file.get_slice(name).get_shape())) != tensor.shape:
                    problems.append(
                        f'the tensor "{name}" has the shape {describe_shape(shape)}, but the '
                        f"model needs {describe_shape(tensor.shape)}"
                    )
                elif file.get_slice(name).get_dtype() == "BF16":
                    narrow = narrow or dict(deserialize(path.read_bytes()))  # type: ignore[no-untyped-call]
                    # NumPy lacks the type, which is the high half of a float32.
                    halves = np.frombuffer(narrow[name]["data"], "<u2").astype(np.uint32)
                    weights[tensor.name] = (halves << 16).view(np.float32).reshape(shape)
                else:
                    weights[tensor.name] = file.get_tensor(name).astype(np.float32, copy=False)
    except (OSError, SafetensorError, TypeError) as error:
        raise CrosstrainError(f"{path}: cannot be read as safetensors: {error}") from None
    if problems:
        more = [f"and {len(problems) - 5} more tensors"] if len(problems) > 5 else []
        raise CrosstrainError("\n".join(f"{path}: {line}" for line in problems[:5] + more))
    return weights


def initial_value(parameter: Parameter, seed: int) -> np.ndarray:
    init, shape = parameter.init, parameter.shape
    if init.distribution == "constant":
        return np.full(shape, init.scale, np.float32)
    rng = generator(seed, f"init/{parameter.name}")
    if init.distribution == "uniform":
        return rng.uniform(-init.scale, init.scale, shape).astype(np.float32)
    values = rng.standard_normal(parameter.size)
    while init.distribution == "truncated_normal" and len(cut := np.flatnonzero(abs(values) > 2)):
        values[cut] = rng.standard_normal(len(cut))
    return (init.scale * values).reshape(shape).astype(np.float32)


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Write safetensors, one tensor at a time.

    The library's `save` holds the whole file in memory twice, which would set a run's peak. Its
    `save_file` reports a full disk as an error of its own, with no errno.
    """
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
