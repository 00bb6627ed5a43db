"""Checkpoints: one safetensors file with weights, optimizer state, position and history."""

import json
import math
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, field_serializer
from safetensors import SafetensorError, safe_open

from crosstrain.backends.api import State
from crosstrain.errors import CrosstrainError
from crosstrain.models.weights import Tensors, write_tensors
from crosstrain.results.records import (
    Machine,
    Manifest,
    Mark,
    Record,
    Software,
    Timing,
    Usage,
    WorkerPlacement,
    as_written,
)
from crosstrain.study.schema import ExperimentConfig, Framework
from crosstrain.training.history import EpochRow, History, Tally
from crosstrain.training.numerics import Trained

GROWTH_INTERVAL = 2000
FORMAT_VERSION = 3
BEST = ":best"
"""The slot with a tensor as it was scored in the best epoch."""
_STEPS = "history"


class LossScale(Record):
    """Dynamic loss scaling keeps small float16 gradients from vanishing."""

    value: float = 2.0**15
    steps_since_change: int = 0

    def after(self, overflowed: bool) -> "LossScale":
        if overflowed:
            return LossScale(value=self.value / 2)
        if self.steps_since_change + 1 == GROWTH_INTERVAL:
            return LossScale(value=self.value * 2)
        return LossScale(value=self.value, steps_since_change=self.steps_since_change + 1)


class Origin(Record):
    """What a checkpoint was trained on, and by what."""

    config: ExperimentConfig = Field(alias="setup")
    dataset: Manifest
    framework: Framework
    seed: int
    machine: Machine
    placement: WorkerPlacement
    numerics: int = 1
    software: Software = Software(code="unrecorded", lock="unrecorded")
    graph: str | None = None
    """An imported model's graph, which cannot be built again from the study alone."""

    @field_serializer("config")
    def _as_written(self, config: ExperimentConfig) -> dict[str, Any]:
        return as_written(config)

    def is_timed_like(self, other: "Origin") -> bool:
        def conditions(origin: Origin) -> tuple[object, ...]:
            machine, experiment = origin.machine, origin.config.experiment
            how = (origin.framework.name, experiment.execution.preset, experiment.precision)
            where = (machine.hardware, machine.cpu, machine.gpu, origin.placement)
            return (*how, experiment.distribute.launcher, *where)

        return conditions(self) == conditions(other)


class Position(Record):
    step: int = 0
    """The number of steps done."""
    updates: int = 0
    """Fewer than the steps if float16 gradients overflowed."""
    loss_scale: LossScale = LossScale()


class Best(Record):
    """The best validation epoch so far, if there is one."""

    epoch: int | None = None
    score: float = -math.inf
    """The leading metric's mean, negated if lower is better."""
    waited: int = 0
    """Epochs since then."""

    def exhausts(self, patience: int | None) -> bool:
        return patience is not None and self.waited >= patience


class JournalPart(Record):
    """The start of a file beside a checkpoint, with the rows that the checkpoint leaves out."""

    name: str
    size: int


class Header(Record):
    origin: Origin
    position: Position
    timing: Timing
    usage: Usage
    marks: tuple[Mark, ...]
    epochs: tuple[tuple[Any, ...], ...] = ()
    """The cells of each `EpochRow`."""
    tally: Tally | None = None
    journal: JournalPart | None = None
    best: Best | None = None
    """Versions 1 and 2 do not say."""

    def ends_run(self, last_step: int) -> bool:
        stops_early = self.best and self.best.exhausts(self.origin.config.experiment.patience)
        return self.position.step == last_step or bool(stops_early)

    @property
    def fault(self) -> str | None:
        made = self.origin
        how = (made.framework.backend, made.config, made.dataset, made.placement)
        return Trained(made.numerics, *how, self.position.step, made.graph).fault


@dataclass(frozen=True)
class Checkpoint:
    header: Header
    state: State
    history: History


class DamagedCheckpoint(CrosstrainError):
    pass


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    state, history = checkpoint.state, checkpoint.history
    tensors = {**state.weights, **state.slots, _STEPS: history.steps()}
    rows = {"epochs": tuple(row.cells for row in history.epochs), "tally": history.tally}
    header = checkpoint.header.model_copy(update=rows).model_dump_json()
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
    header = Header.model_validate_json(metadata["header"])
    history = _from_journal(path, header) or History(
        steps, map(EpochRow.of, header.epochs), header.tally
    )
    return Checkpoint(header, State(tensors, slots), history)


def journal_of(path: Path) -> str | None:
    try:
        with safe_open(path, "numpy") as file:
            return str(json.loads(file.metadata()["header"])["journal"]["name"])
    except (OSError, SafetensorError, LookupError, TypeError, ValueError):
        return None


def _from_journal(path: Path, header: Header) -> History | None:
    """Return None for a lost or damaged journal: the run then lacks only its earlier rows."""
    if header.journal is None:
        return None
    with suppress(OSError, ValueError, LookupError, TypeError):
        with path.with_name(header.journal.name).open("rb") as file:
            text = file.read(header.journal.size)
        parts = [json.loads(line) for line in text.splitlines()]
        steps = np.array([row for part in parts for row in part["steps"]], np.float64)
        epochs = [EpochRow.of(row) for part in parts for row in part["epochs"]]
        if len(text) == header.journal.size:
            return History(steps, epochs, header.tally)
    return None


def _checksum(header: str, tensors: Tensors) -> str:
    crc = zlib.crc32(header.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(f"{name}{tensors[name].shape}".encode(), crc)
        crc = zlib.crc32(tensors[name].ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"
