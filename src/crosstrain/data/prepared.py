"""Open a prepared dataset: a manifest, and memory-mapped arrays for each split."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crosstrain.data.roles import is_label_converted, label_field, with_roles
from crosstrain.errors import CrosstrainError
from crosstrain.files import key_of, sha256_of
from crosstrain.graph.graph import INPUTS, LABELS, Fields
from crosstrain.results.records import Manifest
from crosstrain.study.schema import ExperimentConfig

MANIFEST, TOKENIZER = "manifest.json", "tokenizer.json"
_STORED_INPUTS = "images"
READERS = 2
"""The version of the readers, among a manifest's `versions`. Those of 0.2 are not named there."""


@dataclass(frozen=True)
class Examples:
    """A split's fields. A graph and an objective each take those that they name."""

    fields: Fields
    draws: int = 1
    """How many passes over the examples the arrays hold, one after another."""
    further_images: tuple[str, ...] = ()
    """The fields of pixels other than the inputs."""
    masks: tuple[str, ...] = ()
    """The fields with a class for each pixel of the inputs."""
    unlabelled: int = 0
    """A mask's value where there is no image, as in a crop's padding."""

    @property
    def inputs(self) -> np.ndarray:
        """N×H×W×C images in uint8 or float32, float32 N×D feature vectors, or int32 N×T tokens."""
        return self.fields[INPUTS]

    @property
    def labels(self) -> np.ndarray:
        """Int64 indices of classes, float32 N×K targets, or each token's next one."""
        return self.fields[LABELS]

    def __len__(self) -> int:
        return len(self.inputs) // self.draws

    def rows(self, rows: slice, transform: Callable[[np.ndarray], np.ndarray]) -> Fields:
        """Read these examples, with their inputs preprocessed."""
        return self.beside_inputs(rows) | {INPUTS: transform(np.asarray(self.inputs[rows]))}

    def beside_inputs(self, rows: slice | np.ndarray) -> Fields:
        """Read every field but the inputs. Pixels run from 0 to 1."""
        fields = {n: np.asarray(x)[rows] for n, x in self.fields.items() if n != INPUTS}
        return fields | {name: fields[name] / np.float32(255) for name in self.further_images}


def as_bytes(images: np.ndarray) -> np.ndarray:
    """Make images fit to show. Floats outside 0–1 are stretched over their own range."""
    if images.dtype == np.uint8:
        return images
    low, high = images.min(initial=0), images.max(initial=1)
    return np.asarray(np.rint((images - low) / (high - low) * 255), np.uint8)


def field_file(folder: Path, split: str, field: str = INPUTS) -> Path:
    return folder / f"{split}-{_STORED_INPUTS if field == INPUTS else field}.npy"


def numbered_file(folder: Path, split: str, number: int) -> Path:
    """A named field's file has its place in the manifest, since its name may be any text."""
    return folder / f"{split}-field{number}.npy"


def windows_file(folder: Path, split: str) -> Path:
    """Running text has one file for inputs and labels, which hold the same tokens."""
    return folder / f"{split}-windows.npy"


def read_manifest(folder: Path, config: ExperimentConfig | None = None) -> Manifest:
    """With a `config`, describe the dataset as that experiment sees it."""
    manifest = Manifest.read(folder / MANIFEST)
    return with_roles(manifest, config) if config else manifest


def digest_of_examples(folder: Path, manifest: Manifest | None = None) -> str:
    facts = (manifest or read_manifest(folder)).model_dump(
        mode="json", exclude_defaults=True, exclude={"versions", "warnings", "digest"}
    )
    arrays = [(file.name, sha256_of(file)) for file in sorted(folder.glob("*.npy"))]
    return key_of(facts, list(facts.get("fields", ())), arrays)


def open_split(folder: Path, split: str, manifest: Manifest | None = None) -> Examples:
    """A dataset of named fields needs its `manifest`, with an experiment's roles."""
    try:
        if manifest and manifest.roles:
            return _open_fields(folder, split, manifest)
        if (file := windows_file(folder, split)).exists():
            windows = np.load(file, mmap_mode="r", allow_pickle=False)
            return Examples({INPUTS: windows[:, :-1], LABELS: windows[:, 1:]})
        stored = {file.stem.removeprefix(f"{split}-") for file in folder.glob(f"{split}-*.npy")}
        names = (INPUTS, LABELS, *sorted(stored - {_STORED_INPUTS, LABELS}))
        arrays = {n: np.load(field_file(folder, split, n), mmap_mode="r") for n in names}
        if manifest and manifest.objective == "segmentation":
            return Examples(arrays, masks=(LABELS,), unlabelled=manifest.ignore or 0)
        return Examples(arrays)
    except (OSError, ValueError, EOFError) as error:
        raise CrosstrainError(
            f"{folder}: the prepared {split} split is damaged ({error}); delete the folder and run "
            "the study to make it again"
        ) from None


def _open_fields(folder: Path, split: str, manifest: Manifest) -> Examples:
    numbers = {name: number for number, name in enumerate(manifest.fields)}
    kinds = {role: manifest.fields[name].kind for role, name in manifest.roles.items()}
    arrays = {
        role: np.load(numbered_file(folder, split, numbers[name]), mmap_mode="r")
        for role, name in manifest.roles.items()
    }
    if is_label_converted(manifest):
        label = label_field(manifest)
        arrays[LABELS] = arrays[LABELS].reshape(-1, *label.shape).astype(label.dtype, copy=False)
    return Examples(
        arrays,
        manifest.draws if split == "train" else 1,
        tuple(role for role, kind in kinds.items() if kind == "image" and role != INPUTS),
        tuple(role for role, kind in kinds.items() if kind == "mask"),
        manifest.ignore or 0,
    )
