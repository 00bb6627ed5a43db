"""A run's steps and epochs so far, and the CSV files that show them."""

import time
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crosstrain.files import explaining_full_disk, write_atomically
from crosstrain.results.layout import RunFiles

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


class Tally(NamedTuple):
    """Sums over the latest epoch's steps, so that its row needs none of the earlier rows."""

    epoch: int = 0
    step: int = 0
    elapsed_s: float = 0.0
    samples: float = 0.0
    loss: float = 0.0
    accuracy: float = 0.0
    seconds: float = 0.0
    timed_samples: float = 0.0
    timed_seconds: float = 0.0

    def after(self, row: StepRow) -> "Tally":
        sums = self if row.epoch == self.epoch else Tally()
        return Tally(
            int(row.epoch),
            int(row.step) + 1,
            self.elapsed_s + row.seconds,
            sums.samples + row.samples,
            sums.loss + row.loss * row.samples,
            sums.accuracy + row.accuracy * row.samples,
            sums.seconds + row.seconds,
            sums.timed_samples + (0 if row.warmup else row.samples),
            sums.timed_seconds + (0 if row.warmup else row.seconds),
        )

    def row(self, scored_on: str, loss: float, accuracy: float) -> EpochRow:
        return EpochRow(
            epoch=self.epoch,
            step=self.step,
            train_loss=self.loss / self.samples,
            train_accuracy=self.accuracy / self.samples,
            scored_on=scored_on,
            val_loss=loss,
            val_accuracy=accuracy,
            samples_per_s=self.timed_samples / self.timed_seconds if self.timed_seconds else None,
            seconds=self.seconds,
            elapsed_s=self.elapsed_s,
        )


class History:
    def __init__(
        self,
        steps: np.ndarray | None = None,
        epochs: Iterable[EpochRow] = (),
        tally: Tally | None = None,
    ) -> None:
        """Given a tally, the rows may start later than the run did."""
        self._steps = array("d", b"" if steps is None else steps.tobytes())
        self.epochs = list(epochs)
        self.tally = tally or Tally()
        for row in () if tally else self.steps().tolist():
            self.tally = self.tally.after(StepRow(*row))
        self._files: RunFiles | None = None
        self._unwritten: list[StepRow] = []
        self._due = 0.0

    def __len__(self) -> int:
        return len(self._steps) // len(StepRow._fields)

    def steps(self, start: int = 0) -> np.ndarray:
        width = len(StepRow._fields)
        return np.array(self._steps[start * width :]).reshape(-1, width)

    def write_to(self, files: RunFiles) -> None:
        """Write the CSV files now, and add to them from here on, for those who watch the run."""
        self._files = files
        write_atomically(files.steps, "".join(_lines([StepRow._fields], self.steps().tolist())))
        write_atomically(files.epochs, "".join(_lines([EpochRow._fields], self.epochs)))

    def add_step(self, row: StepRow) -> None:
        self._steps.extend(row)
        self.tally = self.tally.after(row)
        if self._files:
            self._unwritten.append(row)
            if time.monotonic() > self._due:
                self.flush()

    def flush(self) -> None:
        if self._files and self._unwritten:
            _append(self._files.steps, self._unwritten)
        self._unwritten, self._due = [], time.monotonic() + _FLUSH_S

    def add_epoch(self, row: EpochRow) -> None:
        self.epochs.append(row)
        if self._files:
            self.flush()
            _append(self._files.epochs, [row])

    def without_timings(self) -> "History":
        """Marks every step as warm-up, which keeps it out of the throughput."""
        steps = self.steps()
        steps[:, StepRow._fields.index("warmup")] = 1
        return History(
            steps,
            (row._replace(samples_per_s=None) for row in self.epochs),
            self.tally._replace(timed_samples=0.0, timed_seconds=0.0),
        )


def _lines(*tables: Iterable[Iterable[object]]) -> Iterator[str]:
    for table in tables:
        for row in table:
            # Nine digits give a float32 back exactly.
            cells = ("" if v is None else v if isinstance(v, str) else f"{v:.9g}" for v in row)
            yield ",".join(cells) + "\n"


def _append(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with explaining_full_disk(path), path.open("a") as file:
        file.writelines(_lines(rows))
