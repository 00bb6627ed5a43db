"""A TFDS set in the cache, in a form that is read without TensorFlow.

Images of one fixed shape are an array a split. Others stay encoded, as TFDS stores them.
"""

from pathlib import Path

import numpy as np

from crosstrain.data.prepared import field_file
from crosstrain.data.sources.arrays import ArrayRows, ExampleArray
from crosstrain.data.sources.blobs import Blobs
from crosstrain.data.sources.images import ImageRows
from crosstrain.data.sources.npz import map_npy
from crosstrain.data.sources.source import Rows, Source, split_numbers
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import LABELS
from crosstrain.results.records import Stored

DESCRIPTION = "export.json"
ENCODED = "images"


class Export(Stored):
    name: str
    """The set's name with its configuration and version, as TFDS spells it."""
    classes: tuple[str, ...]
    counts: dict[str, int]
    is_encoded: bool
    warnings: tuple[str, ...] = ()


def read_export(folder: Path) -> Source:
    export = Export.read(folder / DESCRIPTION)
    try:
        labels = np.concatenate([np.load(field_file(folder, s, LABELS)) for s in export.counts])
        rows = _rows(folder, export)
    except (OSError, ValueError, EOFError, CrosstrainError) as error:
        raise CrosstrainError(
            f"{folder}: damaged ({error}); delete the folder and run the study to make it again"
        ) from None
    return Source(export.classes, labels, split_numbers(export.counts), rows, export.warnings)


def _rows(folder: Path, export: Export) -> Rows:
    if export.is_encoded:
        return ImageRows(Blobs(folder / ENCODED).__getitem__, lambda n: f"{export.name}[{n}]")
    named = (map_npy(field_file(folder, each), f"{export.name} {each}") for each in export.counts)
    return ArrayRows([ExampleArray(array.name, array.values) for array in named])
