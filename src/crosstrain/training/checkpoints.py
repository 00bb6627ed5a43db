"""Checkpoints: one safetensors file with weights, optimizer state, position and history."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import field_serializer
from safetensors import SafetensorError, safe_open

from crosstrain import events
from crosstrain.backends.protocol import State
from crosstrain.errors import CrosstrainError
from crosstrain.files import remove_partials
from crosstrain.model.tensor_files import write_tensors
from crosstrain.model.weights import Tensors
from crosstrain.study.records import (
    Machine,
    Manifest,
    Mark,
    Placement,
    Record,
    Timing,
    Usage,
    as_written,
)
from crosstrain.study.schema import Framework, Setup
from crosstrain.training.history import EpochRow, History
from crosstrain.training.loss_scale import LossScale

FORMAT_VERSION = 1
_STEPS = "history"


class Origin(Record):
    """What a checkpoint was trained on, and by what."""

    setup: Setup
    dataset: Manifest
    framework: Framework
    seed: int
    machine: Machine
    placement: Placement

    @field_serializer("setup")
    def _as_written(self, setup: Setup) -> dict[str, Any]:
        return as_written(setup)

    def is_timed_like(self, other: "Origin") -> bool:
        def conditions(origin: Origin) -> tuple[object, ...]:
            machine, experiment = origin.machine, origin.setup.experiment
            how = (
                experiment.execution.preset,
                experiment.precision,
                experiment.distribute.launcher,
            )
            where = (machine.hardware, machine.cpu, machine.gpu, origin.placement)
            return (origin.framework.name, *how, *where)

        return conditions(self) == conditions(other)


class Position(Record):
    step: int = 0
    """Steps done."""
    updates: int = 0
    """Fewer than the steps if float16 gradients overflowed."""
    loss_scale: LossScale = LossScale()


class Header(Record):
    origin: Origin
    position: Position
    epochs: tuple[EpochRow, ...]
    timing: Timing
    usage: Usage
    marks: tuple[Mark, ...]


@dataclass(frozen=True)
class Checkpoint:
    header: Header
    state: State
    steps: np.ndarray

    @property
    def history(self) -> History:
        return History(self.steps, self.header.epochs)


class DamagedCheckpoint(CrosstrainError):
    pass


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {**checkpoint.state.weights, **checkpoint.state.slots, _STEPS: checkpoint.steps}
    header = checkpoint.header.model_dump_json()
    metadata = {
        "crosstrain_checkpoint_version": str(FORMAT_VERSION),
        "header": header,
        "crc32": _checksum(header, tensors),
    }
    write_tensors(path, tensors, metadata)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        version = int(metadata.get("crosstrain_checkpoint_version", 0))
    except (OSError, SafetensorError, ValueError, TypeError) as error:
        raise DamagedCheckpoint(f"{path}: damaged, or not a checkpoint ({error})") from None
    if not version:
        raise DamagedCheckpoint(
            f"{path}: not a checkpoint; to start from weights alone, use `weights`"
        )
    if version > FORMAT_VERSION:
        raise CrosstrainError(f"{path}: checkpoint version {version} needs a newer crosstrain")
    if _checksum(metadata.get("header", ""), tensors) != metadata.get("crc32"):
        raise DamagedCheckpoint(f"{path}: damaged (its checksum does not match)")
    steps = tensors.pop(_STEPS)
    slots = {name: tensors.pop(name) for name in list(tensors) if State.tensor_of(name) != name}
    return Checkpoint(Header.model_validate_json(metadata["header"]), State(tensors, slots), steps)


def _checksum(header: str, tensors: Tensors) -> str:
    crc = zlib.crc32(header.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(f"{name}{tensors[name].shape}".encode(), crc)
        crc = zlib.crc32(tensors[name].ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"


@dataclass(frozen=True)
class CheckpointFolder:
    folder: Path

    def files(self, last_step: int) -> list[Path]:
        """Newest first. Those beyond `last_step` belong to a longer run, and are left alone."""
        found = self.folder.glob("step-*.safetensors")
        steps = {path: path.stem.removeprefix("step-") for path in found}
        numbered = {path: int(step) for path, step in steps.items() if step.isdigit()}
        kept = (path for path, step in numbered.items() if step <= last_step)
        return sorted(kept, key=numbered.__getitem__, reverse=True)

    def newest(self, last_step: int) -> Checkpoint | None:
        for path in self.files(last_step):
            try:
                return read_checkpoint(path)
            except DamagedCheckpoint as error:
                events.warn(f"{error}; falling back to the checkpoint before it, if any")
        return None

    def save(self, checkpoint: Checkpoint, keep: int | Literal["all"]) -> None:
        step = checkpoint.header.position.step
        remove_partials(self.folder)
        write_checkpoint(self.folder / f"step-{step:08d}.safetensors", checkpoint)
        if keep != "all":
            for path in self.files(step)[keep:]:
                path.unlink(missing_ok=True)
