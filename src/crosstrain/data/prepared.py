"""Open a prepared dataset: a manifest, and memory-mapped arrays for each split."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, LABELS, Fields
from crosstrain.results.records import Manifest

MANIFEST, TOKENIZER = "manifest.json", "tokenizer.json"
_STORED_INPUTS = "images"
READERS = 2
"""The version of the readers, among a manifest's `versions`. Those of 0.2 are not named there."""


@dataclass(frozen=True)
class Examples:
    """A split's fields. A graph and an objective each take those that they name."""

    fields: Fields

    @property
    def inputs(self) -> np.ndarray:
        """N×H×W×C images in uint8 or float32, float32 N×D feature vectors, or int32 N×T tokens."""
        return self.fields[INPUTS]

    @property
    def labels(self) -> np.ndarray:
        """Int64 indices of classes, float32 N×K targets, or each token's next one."""
        return self.fields[LABELS]

    def __len__(self) -> int:
        return len(self.inputs)

    def rows(self, rows: slice, transform: Callable[[np.ndarray], np.ndarray]) -> Fields:
        """Read these examples, with their inputs preprocessed."""
        fields = {name: np.asarray(values[rows]) for name, values in self.fields.items()}
        return fields | {INPUTS: transform(fields[INPUTS])}


def as_bytes(images: np.ndarray) -> np.ndarray:
    """Make images fit to show. Floats outside 0–1 are stretched over their own range."""
    if images.dtype == np.uint8:
        return images
    low, high = images.min(initial=0), images.max(initial=1)
    return np.asarray(np.rint((images - low) / (high - low) * 255), np.uint8)


def field_file(folder: Path, split: str, field: str = INPUTS) -> Path:
    return folder / f"{split}-{_STORED_INPUTS if field == INPUTS else field}.npy"


def windows_file(folder: Path, split: str) -> Path:
    """Running text has one file for inputs and labels, which hold the same tokens."""
    return folder / f"{split}-windows.npy"


def read_manifest(folder: Path) -> Manifest:
    return Manifest.read(folder / MANIFEST)


def open_split(folder: Path, split: str) -> Examples:
    try:
        if (file := windows_file(folder, split)).exists():
            windows = np.load(file, mmap_mode="r", allow_pickle=False)
            return Examples({INPUTS: windows[:, :-1], LABELS: windows[:, 1:]})
        stored = {file.stem.removeprefix(f"{split}-") for file in folder.glob(f"{split}-*.npy")}
        names = (INPUTS, LABELS, *sorted(stored - {_STORED_INPUTS, LABELS}))
        return Examples({n: np.load(field_file(folder, split, n), mmap_mode="r") for n in names})
    except (OSError, ValueError, EOFError) as error:
        raise CrosstrainError(
            f"{folder}: the prepared {split} split is damaged ({error}); delete the folder and run "
            "the study to make it again"
        ) from None
