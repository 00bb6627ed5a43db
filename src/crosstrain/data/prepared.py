"""Open a prepared dataset: a manifest, and two memory-mapped arrays for each split."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.results.records import Manifest

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Examples:
    images: np.ndarray
    """They are uint8 N×H×W×C, or float32 N×D for feature vectors."""
    labels: np.ndarray
    """They are int64 indices into the manifest's classes."""

    def __len__(self) -> int:
        return len(self.labels)


def images_file(folder: Path, split: str) -> Path:
    return folder / f"{split}-images.npy"


def labels_file(folder: Path, split: str) -> Path:
    return folder / f"{split}-labels.npy"


def read_manifest(folder: Path) -> Manifest:
    return Manifest.read(folder / MANIFEST)


def open_split(folder: Path, split: str) -> Examples:
    try:
        return Examples(
            np.load(images_file(folder, split), mmap_mode="r", allow_pickle=False),
            np.load(labels_file(folder, split), mmap_mode="r", allow_pickle=False),
        )
    except (OSError, ValueError, EOFError) as error:
        raise CrosstrainError(
            f"{folder}: the prepared {split} split is damaged ({error}); delete the folder and run "
            "the study to make it again"
        ) from None
