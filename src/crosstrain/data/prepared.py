"""Open a prepared dataset: a manifest, and memory-mapped arrays for each split."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.results.records import Manifest

MANIFEST, TOKENIZER = "manifest.json", "tokenizer.json"
READERS = 2
"""The version of the readers, among a manifest's `versions`. Those of 0.2 are not named there."""


@dataclass(frozen=True)
class Examples:
    inputs: np.ndarray
    """N×H×W×C images in uint8 or float32, float32 N×D feature vectors, or int32 N×T tokens."""
    labels: np.ndarray
    """They are int64 indices of classes, float32 N×K targets, or each token's next one."""

    def __len__(self) -> int:
        return len(self.labels)


def as_bytes(images: np.ndarray) -> np.ndarray:
    """Make images fit to show. Floats outside 0–1 are stretched over their own range."""
    if images.dtype == np.uint8:
        return images
    low, high = images.min(initial=0), images.max(initial=1)
    return np.asarray(np.rint((images - low) / (high - low) * 255), np.uint8)


def images_file(folder: Path, split: str) -> Path:
    return folder / f"{split}-images.npy"


def labels_file(folder: Path, split: str) -> Path:
    return folder / f"{split}-labels.npy"


def windows_file(folder: Path, split: str) -> Path:
    """Running text has this in place of the other two, since they would hold the same tokens."""
    return folder / f"{split}-windows.npy"


def read_manifest(folder: Path) -> Manifest:
    return Manifest.read(folder / MANIFEST)


def open_split(folder: Path, split: str) -> Examples:
    try:
        if (file := windows_file(folder, split)).exists():
            windows = np.load(file, mmap_mode="r", allow_pickle=False)
            return Examples(windows[:, :-1], windows[:, 1:])
        return Examples(
            np.load(images_file(folder, split), mmap_mode="r", allow_pickle=False),
            np.load(labels_file(folder, split), mmap_mode="r", allow_pickle=False),
        )
    except (OSError, ValueError, EOFError) as error:
        raise CrosstrainError(
            f"{folder}: the prepared {split} split is damaged ({error}); delete the folder and run "
            "the study to make it again"
        ) from None
