"""A TFDS set in the cache, in a form that is read without TensorFlow.

Images of one fixed shape are an array a split. Others stay encoded, as TFDS stores them.
"""

from pathlib import Path

import numpy as np

from crosstrain.data.prepared import field_file
from crosstrain.data.sources.arrays import ArrayRows, ExampleArray
from crosstrain.data.sources.blobs import Blobs
from crosstrain.data.sources.images import ImageRows
from crosstrain.data.sources.naming import SPLITS
from crosstrain.data.sources.npz import map_npy
from crosstrain.data.sources.source import Rows, Source
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import LABELS
from crosstrain.results.records import Stored

DESCRIPTION = "export.json"
ENCODED = "images"


class Export(Stored):
    name: str
    """It includes the configuration and version, as TFDS spells it."""
    classes: tuple[str, ...]
    counts: dict[str, int]
    is_encoded: bool
    warnings: tuple[str, ...] = ()


def read_export(folder: Path) -> Source:
    export = Export.read(folder / DESCRIPTION)
    try:
        labels = np.concatenate(
            [np.load(field_file(folder, split, LABELS)) for split in export.counts]
        )
        rows = _encoded(folder, export) if export.is_encoded else _arrays(folder, export)
    except (OSError, ValueError, EOFError, CrosstrainError) as error:
        raise CrosstrainError(
            f"{folder}: damaged ({error}); delete the folder and run the study to make it again"
        ) from None
    numbers = np.array([SPLITS.index(split) for split in export.counts], np.uint8)
    splits = np.repeat(numbers, list(export.counts.values()))
    return Source(export.classes, labels, splits, rows, export.warnings)


def _arrays(folder: Path, export: Export) -> Rows:
    named = (map_npy(field_file(folder, each), f"{export.name} {each}") for each in export.counts)
    return ArrayRows([ExampleArray(array.name, array.values) for array in named])


def _encoded(folder: Path, export: Export) -> Rows:
    return ImageRows(Blobs(folder / ENCODED).__getitem__, lambda index: f"{export.name}[{index}]")
