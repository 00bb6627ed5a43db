"""A run's steps and epochs so far. Checkpoints carry them, so that a resumed run has them all."""

import time
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crosstrain.files import explaining_full_disk, write_atomically
from crosstrain.study.layout import RunFiles

# Opening the file after every step would cost a quick step 1% of its time.
_FLUSH_S = 0.25


class StepRow(NamedTuple):
    step: int
    epoch: int
    loss: float
    l2_loss: float
    accuracy: float
    lr: float
    samples: int
    seconds: float
    input_wait_s: float
    warmup: int


class EpochRow(NamedTuple):
    epoch: int
    step: int
    train_loss: float
    train_accuracy: float
    scored_on: str
    val_loss: float
    val_accuracy: float
    samples_per_s: float | None
    seconds: float
    elapsed_s: float


class History:
    def __init__(self, steps: np.ndarray | None = None, epochs: Iterable[EpochRow] = ()) -> None:
        self._steps = array("d", b"" if steps is None else steps.tobytes())
        self.epochs = list(epochs)
        self._files: RunFiles | None = None
        self._unwritten: list[StepRow] = []
        self._due = 0.0

    def __len__(self) -> int:
        return len(self._steps) // len(StepRow._fields)

    @property
    def steps(self) -> np.ndarray:
        return np.array(self._steps).reshape(-1, len(StepRow._fields))

    def write_to(self, files: RunFiles) -> None:
        """Write the CSV files now, and add to them from here on, for those who watch the run."""
        self._files = files
        steps = (row.tolist() for row in self.steps)
        write_atomically(files.steps, "".join(_lines([StepRow._fields], steps)))
        write_atomically(files.epochs, "".join(_lines([EpochRow._fields], self.epochs)))

    def add_step(self, row: StepRow) -> None:
        self._steps.extend(row)
        if self._files:
            self._unwritten.append(row)
            if time.monotonic() > self._due:
                self.flush()

    def flush(self) -> None:
        if self._files and self._unwritten:
            _append(self._files.steps, self._unwritten)
        self._unwritten, self._due = [], time.monotonic() + _FLUSH_S

    def add_epoch(self, epoch: int, scored_on: str, loss: float, accuracy: float) -> EpochRow:
        columns = dict(zip(StepRow._fields, self.steps.T, strict=True))
        own = {name: values[columns["epoch"] == epoch] for name, values in columns.items()}
        timed = own["warmup"] == 0
        speed = own["samples"][timed].sum() / own["seconds"][timed].sum() if timed.any() else None
        row = EpochRow(
            epoch=epoch,
            step=len(self),
            train_loss=float(np.average(own["loss"], weights=own["samples"])),
            train_accuracy=float(np.average(own["accuracy"], weights=own["samples"])),
            scored_on=scored_on,
            val_loss=loss,
            val_accuracy=accuracy,
            samples_per_s=None if speed is None else float(speed),
            seconds=float(own["seconds"].sum()),
            elapsed_s=float(columns["seconds"].sum()),
        )
        self.epochs.append(row)
        if self._files:
            self.flush()
            _append(self._files.epochs, [row])
        return row

    def without_timings(self) -> "History":
        """Marks every step as warm-up, which keeps it out of the throughput."""
        steps = self.steps
        steps[:, StepRow._fields.index("warmup")] = 1
        return History(steps, (row._replace(samples_per_s=None) for row in self.epochs))


def _lines(*tables: Iterable[Iterable[object]]) -> Iterator[str]:
    for table in tables:
        for row in table:
            # Nine digits give a float32 back exactly.
            cells = ("" if v is None else v if isinstance(v, str) else f"{v:.9g}" for v in row)
            yield ",".join(cells) + "\n"


def _append(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with explaining_full_disk(path), path.open("a") as file:
        file.writelines(_lines(rows))
