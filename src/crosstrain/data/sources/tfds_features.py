"""A TFDS set's chosen features in the cache, in a form that is read without TensorFlow.

Each feature of each split is a list of blobs: an image's file, a text, or a packed array.
"""

import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Literal

import numpy as np

from crosstrain import events
from crosstrain.data.sources.blobs import appending_blobs
from crosstrain.data.sources.masks import is_mask_name
from crosstrain.data.sources.tfds_export import DESCRIPTION
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.results.records import Record, Stored
from crosstrain.study.datasets import TfdsSplits


class Feature(Record):
    kind: Literal["array", "image", "mask", "tokens"]
    classes: tuple[str, ...] = ()
    channels: int | None = None


class FeatureExport(Stored):
    name: str
    """The set's name with its configuration and version, as TFDS spells it."""
    features: dict[str, Feature]
    counts: dict[str, int]
    warnings: tuple[str, ...] = ()


def blobs_stem(folder: Path, split: str, number: int) -> Path:
    return folder / f"{split}-feature{number}"


def unpacked(blob: bytes) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(zlib.decompress(blob)))


def chosen_features(tfds: Any, info: Any, names: Sequence[str]) -> dict[str, Feature]:
    found, chosen = dict(_leaves(tfds.features, info.features, "", 0)), {}
    for name in names:
        if name not in found:
            inner = [each for each in found if each.startswith(f"{name}/")]
            hint = f"name its parts: {', '.join(inner)}" if inner else suggest(name, found)
            raise CrosstrainError(
                f'fields: {info.full_name} has no single feature "{name}"; {hint}'
            )
        chosen[name] = _described(tfds.features, name, *found[name])
    return chosen


def _leaves(
    kinds: Any, feature: Any, name: str, depth: int
) -> Iterator[tuple[str, tuple[Any, int]]]:
    """Give each feature with the number of sequences that it lies in."""
    if isinstance(feature, kinds.Sequence):
        yield from _leaves(kinds, feature.feature, name, depth + 1)
    elif isinstance(feature, kinds.FeaturesDict) and not isinstance(feature, kinds.Audio):
        for key, inner in feature.items():
            yield from _leaves(kinds, inner, f"{name}/{key}".lstrip("/"), depth)
    else:
        yield name, (feature, depth)


def _described(kinds: Any, name: str, feature: Any, depth: int) -> Feature:
    dtype = np.dtype(feature.np_dtype)
    if depth > 1 or (dtype.kind in "OSU" and (depth or feature.shape)):
        what = "lists of lists" if depth > 1 else "a list of texts"
        raise CrosstrainError(
            f'fields: "{name}" holds {what}, which is no array; read it with `call`'
        )
    if dtype.kind in "OSU":
        return Feature(kind="tokens")
    classes = tuple(getattr(feature, "names", None) or ())
    if depth or not isinstance(feature, kinds.Image) or dtype.kind == "f":
        return Feature(kind="array", classes=classes)
    if feature.shape[2] == 1 and (isinstance(feature, kinds.LabeledImage) or is_mask_name(name)):
        return Feature(kind="mask", classes=classes)
    # Sixteen bits are a measurement, such as a depth, that bytes would lose.
    return (
        Feature(kind="image", channels=feature.shape[2])
        if dtype == np.uint8
        else Feature(kind="array")
    )


def export_features(
    tfds: Any,
    builder: Any,
    features: dict[str, Feature],
    specs: dict[str, str],
    chosen: TfdsSplits,
    folder: Path,
) -> None:
    name, counts, warnings = builder.info.full_name, {}, []
    for role, spec in specs.items():
        progress = events.Progress("read", builder.info.splits[spec].num_examples, "examples")
        withheld = {n for n, each in features.items() if each.kind == "array" and each.classes}
        with ExitStack() as stack:
            stems = (blobs_stem(folder, role, n) for n in range(len(features)))
            appends = [stack.enter_context(appending_blobs(stem)) for stem in stems]
            for example in _examples(tfds, builder, features, spec):
                withheld = {n for n in withheld if np.array_equal(example[n], -1)}
                for append, value in zip(appends, example.values(), strict=True):
                    append(value if isinstance(value, bytes) else _packed(value))
                progress.advance(1)
        if not withheld:
            counts[role] = progress.done
        elif getattr(chosen, role) is None:
            warnings.append(f"the split {spec} of {name} has no labels, and is not used")
        else:
            raise CrosstrainError(f'tfds_splits.{role}: "{spec}" has no labels in {min(withheld)}')
    export = FeatureExport(name=name, features=features, counts=counts, warnings=tuple(warnings))
    export.write(folder / DESCRIPTION)


def _examples(
    tfds: Any, builder: Any, features: dict[str, Feature], spec: str
) -> Iterator[dict[str, Any]]:
    def nested(values: dict[str, Any]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for name, value in values.items():
            *outer, last = name.split("/")
            reduce(lambda node, key: node.setdefault(key, {}), outer, tree)[last] = value
        return tree

    encoded = {
        n: tfds.decode.SkipDecoding() for n, each in features.items() if each.kind == "image"
    }
    decoders = tfds.decode.PartialDecoding(nested(dict.fromkeys(features, True)), nested(encoded))
    reading = tfds.ReadConfig(try_autocache=False, interleave_cycle_length=1)
    found = builder.as_dataset(split=spec, decoders=decoders, read_config=reading)
    for example in found.as_numpy_iterator():
        yield {name: reduce(getitem, name.split("/"), example) for name in features}


def _packed(values: Any) -> bytes:
    np.save(file := io.BytesIO(), values, allow_pickle=False)
    return zlib.compress(file.getvalue(), 1)
