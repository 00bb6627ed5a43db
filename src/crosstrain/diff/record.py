"""A record of model A: a zip of `record.json` and NumPy arrays, which holds no code."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from crosstrain.diff.arrays import moments, moments_agree
from crosstrain.diff.findings import Difference, SideSummary
from crosstrain.diff.sides import Input
from crosstrain.diff.tracing.tape import Tape
from crosstrain.diff.weights import Numbering, Weight
from crosstrain.errors import CrosstrainError
from crosstrain.files import replacing
from crosstrain.results.records import FORMAT_VERSION, Stored

EVALUATION, TRAINING, EXTREMES = "evaluation", "training", "extremes"
_CONTENTS = "record.json"


@dataclass
class Probe:
    """One pass of A, on inputs of its own. A training pass goes backward too."""

    name: str
    tape: Tape
    added_loss: float
    has_nan: bool


class Contents(Stored):
    side: SideSummary
    channels_last: bool
    holds_penalties: bool
    has_trained_weights: bool
    inputs: tuple[Input, ...]
    weights: dict[str, Weight]
    layouts: tuple[str, ...]
    probes: tuple[Probe, ...]
    differences: tuple[Difference, ...]
    """Those between A compiled and A itself."""


@dataclass
class RecordWriter:
    archive: zipfile.ZipFile

    def add(self, folder: str, name: object, values: np.ndarray) -> None:
        with self.archive.open(f"{folder}/{name}.npy", "w", force_zip64=True) as file:
            np.save(file, values, allow_pickle=False)

    def add_tensors(
        self, folder: str, numbering: Numbering, tensors: Mapping[str, np.ndarray | None]
    ) -> None:
        """A tensor goes by its place in the model, since its name may hold any character."""
        for place, name in enumerate(numbering.weights):
            if (values := tensors.get(name)) is not None:
                self.add(folder, place, values)

    def finish(self, contents: Contents) -> None:
        self.archive.writestr(_CONTENTS, contents.model_dump_json())


@contextmanager
def writing(file: Path) -> Iterator[RecordWriter]:
    with replacing(file) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        yield RecordWriter(archive)


class RecordFile:
    def __init__(self, file: Path) -> None:
        self._file = file
        with self._reading():
            self._archive = zipfile.ZipFile(file)
            text = self._archive.read(_CONTENTS)
            if (version := Stored.model_validate_json(text).format_version) > FORMAT_VERSION:
                raise CrosstrainError(
                    f"{file}: format version {version} comes from a newer crosstrain; upgrade it"
                )
            self.contents = Contents.model_validate_json(text)

    @cached_property
    def numbering(self) -> Numbering:
        derived = {key: self.array("layout", n) for n, key in enumerate(self.contents.layouts)}
        return Numbering(self.contents.weights, derived)

    def has_frozen(self, values: np.ndarray) -> bool:
        """Say whether A has a tensor that does not train, with these values in any order."""
        weights, own = self.contents.weights.items(), self.tensors("own")
        names = (name for name, each in weights if not each.trainable and each.size == values.size)
        return any(moments_agree(moments(values), moments(own[name]), 1e-6) for name in names)

    def has(self, folder: str, name: object) -> bool:
        return f"{folder}/{name}.npy" in self._archive.NameToInfo

    def array(self, folder: str, name: object) -> np.ndarray:
        with self._reading(), self._archive.open(f"{folder}/{name}.npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def arrays(self, folder: str) -> list[np.ndarray]:
        count = sum(name.startswith(f"{folder}/") for name in self._archive.NameToInfo)
        return [self.array(folder, n) for n in range(count)]

    def tensors(self, folder: str) -> Mapping[str, np.ndarray]:
        places = {name: n for n, name in enumerate(self.contents.weights) if self.has(folder, n)}
        return _Tensors(self, folder, places)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError):
            raise CrosstrainError(
                f"{self._file}: it is not a record from --save, or it is damaged; a model is named "
                "as FILE.py:NAME, and its weights with --weights"
            ) from None


@dataclass
class _Tensors(Mapping[str, np.ndarray]):
    """Reads each tensor when it is asked for."""

    record: RecordFile
    folder: str
    places: dict[str, int] = field(default_factory=dict)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.record.array(self.folder, self.places[name])

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)
