"""Turn what a dataset yields into arrays by name."""

import dataclasses
from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np

from crosstrain.data.fields.spool import Example
from crosstrain.data.roles import INPUT, LABEL
from crosstrain.errors import CrosstrainError


def fields_of(item: Any, left_out: set[str], is_batch: bool = False) -> Example:
    """Name an item's arrays. The names of its texts, and of what is None, go to `left_out`."""
    fields: Example = {}
    parts = _parts(item, is_batch)
    for name, value in _named(item, parts, is_batch):
        if name in fields:
            raise CrosstrainError(f'two fields are called "{name}"; return a mapping of names')
        try:
            array = _as_array(value)
        except (ValueError, TypeError, OverflowError):
            raise CrosstrainError(
                f'the field "{name}" is a {type(value).__name__} that makes no array of numbers; '
                "return an array with rows of one length, or a number"
            ) from None
        if array is not None:
            fields[name] = array
        elif isinstance(parts, list) and name in (INPUT, LABEL):
            raise CrosstrainError(
                f'the field "{name}" is {"None" if value is None else "text"}; return numbers, '
                "such as a class's index or a text's tokens"
            )
        else:
            left_out.add(name)
    if not fields:
        raise CrosstrainError("it has no field of numbers; tokenize texts and open files in `call`")
    return fields


def taken_apart(batch: Example, expected: int | None) -> list[Example]:
    sizes = {values.shape[:1] for values in batch.values()}
    is_time_major = sizes != {(expected,)} and any(
        x.shape[1:2] == (expected,) for x in batch.values()
    )
    if len(sizes) > 1 or () in sizes or is_time_major:
        shapes = ", ".join(f'"{name}" {values.shape}' for name, values in batch.items())
        raise CrosstrainError(
            f"a batch cannot be taken apart, with the fields {shapes}; put the batch's axis "
            "first in each, as `batch_first=True` does, or return the dataset without batches"
        )
    rows = range(sizes.pop()[0])
    return [{name: values[row, ...] for name, values in batch.items()} for row in rows]


def _named(item: Any, parts: Any, is_batch: bool) -> Iterator[tuple[str, Any]]:
    if parts is None:
        yield INPUT, item
    elif isinstance(parts, Mapping):
        for key, part in parts.items():
            yield from _leaves(str(key), part, is_batch, "/")
    else:
        # Of three parts, the last may be a label, a weight or an index, so none is guessed.
        names = (INPUT, LABEL) if len(parts) < 3 else [f"field{n}" for n in range(len(parts))]
        for name, part in zip(names, parts, strict=False):
            if isinstance(inner := _parts(part, is_batch, is_inner=True), Mapping):
                yield from _named(part, inner, is_batch)
            else:
                yield from _leaves(name, part, is_batch, "")


def _leaves(name: str, value: Any, is_batch: bool, joint: str) -> Iterator[tuple[str, Any]]:
    parts = _parts(value, is_batch, is_inner=True)
    if parts is None:
        yield name, value
        return
    for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
        yield from _leaves(f"{name}{joint}{key}", part, is_batch, "/")


def _parts(
    value: Any, is_batch: bool, is_inner: bool = False
) -> Mapping[Any, Any] | list[Any] | None:
    """Open a container of fields. A list or a tuple may instead be the rows of one array."""
    if isinstance(value, np.ndarray | Number):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if not isinstance(value, tuple | list) or not value:
        return None
    if isinstance(value, tuple) and not is_inner:
        return list(value)
    if all(isinstance(each, Number | str | bytes) for each in value):
        return None
    # PyTorch's batches have lists in place of tuples.
    has_tensors = is_batch and all(hasattr(each, "shape") for each in value)
    return list(value) if isinstance(value, tuple) or has_tensors or not is_inner else None


def _as_array(value: Any) -> np.ndarray | None:
    if value is None or isinstance(value, str | bytes | PurePath):
        return None
    if isinstance(value, list | tuple) and value and not isinstance(value[0], Number):
        rows = list(map(_as_array, value))
        if all(row is None for row in rows):
            return None
        value = rows
    elif hasattr(value, "detach") and hasattr(value, "cpu"):
        value = value.detach().cpu()
        if "bfloat16" in str(value.dtype):
            value = value.float() if hasattr(value, "float") else value.astype("float32")
        value = value.numpy()
    elif hasattr(value, "to_tensor") and hasattr(value, "row_splits"):
        value = value.to_list()
    array = np.asarray(value)
    if array.dtype == object:
        if array.size and isinstance(array.flat[0], str | bytes):
            return None
        array = np.array(array.tolist())
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind in "SU":
        return None
    if array.dtype.kind not in "biuf":
        raise TypeError
    return array
