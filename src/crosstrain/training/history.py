"""A run's steps and epochs so far, and the CSV files that show them."""

import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crosstrain.files import explaining_full_disk, write_atomically
from crosstrain.objectives.metrics import Metric
from crosstrain.objectives.objective import WholeSplit
from crosstrain.results.layout import RunFiles

# Opening the file after every step would cost a quick step 1% of its time.
_FLUSH_S = 0.25


class StepRow(NamedTuple):
    step: int
    epoch: int
    loss: float
    l2_loss: float
    metrics: tuple[float, ...]
    """Means, as everywhere in a history. Only its files have them after `of_mean`."""
    lr: float
    samples: int
    seconds: float
    input_wait_s: float
    warmup: int

    @property
    def cells(self) -> tuple[float, ...]:
        return (*self[:4], *self.metrics, *self[5:])

    @classmethod
    def of(cls, cells: Sequence[Any]) -> "StepRow":
        return cls._make((*cells[:4], tuple(cells[4:-5]), *cells[-5:]))


class EpochRow(NamedTuple):
    epoch: int
    step: int
    train: tuple[float, ...]
    """The loss and each metric, as in `val`."""
    scored_on: str
    val: tuple[float, ...]
    samples_per_s: float | None
    seconds: float
    elapsed_s: float

    @property
    def cells(self) -> tuple[Any, ...]:
        return (*self[:2], *self.train, self.scored_on, *self.val, *self[5:])

    @classmethod
    def of(cls, cells: Sequence[Any]) -> "EpochRow":
        middle = len(cells) // 2 - 1
        # JSON spells a number that is not finite as text.
        train, val = (tuple(map(float, x)) for x in (cells[2:middle], cells[middle + 1 : -3]))
        return cls._make((*cells[:2], train, cells[middle], val, *cells[-3:]))


class Tally(NamedTuple):
    """Sums over the latest epoch's steps, so that its row needs none of the earlier rows."""

    epoch: int = 0
    step: int = 0
    elapsed_s: float = 0.0
    samples: float = 0.0
    seconds: float = 0.0
    timed_samples: float = 0.0
    timed_seconds: float = 0.0
    sums: tuple[float, ...] = ()
    """The loss's sum, and then each metric's."""

    def after(self, row: StepRow) -> "Tally":
        own = self if row.epoch == self.epoch else Tally()
        pairs = zip_longest(own.sums, (row.loss, *row.metrics), fillvalue=0.0)
        return Tally(
            int(row.epoch),
            int(row.step) + 1,
            self.elapsed_s + row.seconds,
            own.samples + row.samples,
            own.seconds + row.seconds,
            own.timed_samples + (0 if row.warmup else row.samples),
            own.timed_seconds + (0 if row.warmup else row.seconds),
            tuple(total + mean * row.samples for total, mean in pairs),
        )

    def row(self, scored_on: str, val: tuple[float, ...]) -> EpochRow:
        train = tuple(total / self.samples for total in self.sums)
        speed = self.timed_samples / self.timed_seconds if self.timed_seconds else None
        times = (speed, self.seconds, self.elapsed_s)
        return EpochRow(self.epoch, self.step, train, scored_on, val, *times)


class History:
    def __init__(
        self,
        steps: np.ndarray | None = None,
        epochs: Iterable[EpochRow] = (),
        tally: Tally | None = None,
    ) -> None:
        """Given a tally, the rows may start later than the run did."""
        self._steps = array("d", b"" if steps is None else steps.tobytes())
        self._width = 1 if steps is None else steps.shape[1]
        self.epochs = list(epochs)
        self.tally = tally or Tally()
        for row in () if tally else self.steps().tolist():
            self.tally = self.tally.after(StepRow.of(row))
        self._files: RunFiles | None = None
        self._metrics: Sequence[Metric] = ()
        self._unwritten: list[tuple[float, ...]] = []
        self._due = 0.0

    def __len__(self) -> int:
        return len(self._steps) // self._width

    def steps(self, start: int = 0) -> np.ndarray:
        return np.array(self._steps[start * self._width :]).reshape(-1, self._width)

    def write_to(self, files: RunFiles, metrics: Sequence[Metric]) -> None:
        """Write the CSV files now, and add to them from here on, for those who watch the run."""
        self._files, self._metrics = files, metrics
        names = [each.name for each in metrics]
        steps = [*StepRow._fields[:4], *names, *StepRow._fields[5:]]
        train, val = ([f"{x}_{name}" for name in ("loss", *names)] for x in ("train", "val"))
        epochs = [*EpochRow._fields[:2], *train, "scored_on", *val, *EpochRow._fields[5:]]
        rows = (self._step_cells(StepRow.of(row)) for row in self.steps().tolist())
        write_atomically(files.steps, "".join(_lines([steps], rows)))
        scored = map(self._epoch_cells, self.epochs)
        write_atomically(files.epochs, "".join(_lines([epochs], scored)))

    def add_step(self, row: StepRow) -> None:
        self._steps.extend(cells := row.cells)
        self._width = len(cells)
        self.tally = self.tally.after(row)
        if self._files:
            self._unwritten.append(self._step_cells(row))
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
            _append(self._files.epochs, [self._epoch_cells(row)])

    def _shown(self, means: Sequence[float], *, is_held_out: bool = False) -> tuple[Any, ...]:
        return tuple(
            each.of_mean(x) if is_held_out or not isinstance(each, WholeSplit) else None
            for each, x in zip(self._metrics, means, strict=True)
        )

    def _step_cells(self, row: StepRow) -> tuple[float, ...]:
        return row._replace(metrics=self._shown(row.metrics)).cells

    def _epoch_cells(self, row: EpochRow) -> tuple[Any, ...]:
        train = (row.train[0], *self._shown(row.train[1:]))
        val = (row.val[0], *self._shown(row.val[1:], is_held_out=True))
        return row._replace(train=train, val=val).cells

    def without_timings(self) -> "History":
        """Mark every step as warm-up, which keeps it out of the throughput."""
        steps = self.steps()
        steps[:, -1] = 1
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
