"""The one training loop."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from crosstrain import events
from crosstrain.backends.api import Batch, Network, NetworkSpec, StepResult, Update
from crosstrain.errors import CrosstrainError
from crosstrain.training.batches import ahead
from crosstrain.training.checkpoints import Position
from crosstrain.training.history import EpochRow, History, StepRow
from crosstrain.training.schedule import Schedule
from crosstrain.training.scoring import Predictions
from crosstrain.training.stopwatch import Stopwatch

WARMUP_STEPS = 3


class Diverged(Exception):
    def __init__(self, step: int) -> None:
        self.step = step


class Stopped(CrosstrainError):
    """The run was asked to stop, and has saved a checkpoint."""


class _Launched(NamedTuple):
    result: Callable[[], StepResult]
    lr: float
    samples: int
    input_wait_s: float
    is_warmup: bool


def warmup_steps(schedule: Schedule, first: int) -> set[int]:
    """A process's first few steps, and its first with each size of batch, which may compile."""
    count = min(WARMUP_STEPS, max(1, (schedule.total_steps - first) // 4))
    steps = set(range(first, first + count))
    next_epoch = (first // schedule.steps_per_epoch + 1) * schedule.steps_per_epoch
    if schedule.batch_size(next_epoch - 1) != schedule.batch_size(next_epoch):
        steps.add(next_epoch if first == next_epoch - 1 else next_epoch - 1)
    return steps


@dataclass
class Loop:
    network: Network
    spec: NetworkSpec
    schedule: Schedule
    batch_at: Callable[[int], Batch]
    score: Callable[[], Predictions | None]
    """Returns None if it was asked to stop."""
    scored_on: str
    save: Callable[[Position, bool], None]
    """Is told whether this process ends with that checkpoint."""
    is_checkpoint: Callable[[int], bool]
    skips_checkpoint: Callable[[int], bool]
    wants_to_stop: Callable[[], bool]
    before_step: Callable[[int], None]
    history: History
    position: Position
    stopwatch: Stopwatch
    constant_l2_loss: float = 0.0
    """Of layers that `cache_features` took out of the network."""

    _launched: deque[_Launched] = field(default_factory=deque)
    _uncounted_s: float = 0.0
    _stopping: bool = False

    def run(self) -> None:
        first, last = self.position.step, self.schedule.total_steps
        per_epoch = self.schedule.steps_per_epoch
        self._warmup = warmup_steps(self.schedule, first)
        on_gpu = self.spec.device == "gpu"
        lag = self._steps_ahead()
        input_threads = self.spec.threads if on_gpu else 1
        self.stopwatch.lap("startup")

        if first % per_epoch == 0:
            self._end_epoch()
        with closing(ahead(self.batch_at, range(first, last), input_threads)) as batches:
            for step in range(first, last):
                self.before_step(step)
                self._launch(step, batches.__next__)
                done = step + 1
                ends_epoch, saves = done % per_epoch == 0, self.is_checkpoint(done)
                waits = ends_epoch or saves or step in self._warmup or done in self._warmup
                while len(self._launched) > (0 if waits or self._stopping else lag):
                    self._record(self._launched.popleft())
                if self._stopping:
                    self._stop()
                if ends_epoch:
                    self._end_epoch()
                if saves and not self.skips_checkpoint(done):
                    self._save(is_last=done == last)
        # After the last checkpoint, so that a longer run does not inherit a row for half an epoch.
        self._end_epoch()

    def _steps_ahead(self) -> int:
        """A GPU is kept one step ahead, unless the next loss scale depends on this step."""
        return int(self.spec.device == "gpu" and self.spec.precision != "mixed_float16")

    def _launch(self, step: int, next_batch: Callable[[], Batch]) -> None:
        warming = step in self._warmup
        self._uncounted_s += self.stopwatch.lap("warmup" if warming else "training")
        batch = next_batch()
        waited = self.stopwatch.lap("warmup" if warming else "input_wait")
        self._uncounted_s += waited
        rates = tuple(self.schedule.rate(group.optimizer, step) for group in self.spec.groups)
        scaled = self.spec.precision == "mixed_float16"
        update = Update(
            rates,
            number=self.position.updates + len(self._launched) + 1,
            loss_scale=self.position.loss_scale.value if scaled else 1.0,
            stop=self.wants_to_stop(),
        )
        result = self.network.train(batch, update)
        self._launched.append(_Launched(result, rates[0], batch.total, waited, warming))

    def _record(self, launched: _Launched) -> None:
        result, step = launched.result(), self.position.step
        warming = launched.is_warmup
        seconds = self._uncounted_s + self.stopwatch.lap("warmup" if warming else "training")
        self._uncounted_s = 0.0
        row = StepRow(
            step=step,
            epoch=step // self.schedule.steps_per_epoch + 1,
            loss=result.loss + self.constant_l2_loss,
            l2_loss=result.l2_loss + self.constant_l2_loss,
            accuracy=result.correct / launched.samples,
            lr=launched.lr,
            samples=launched.samples,
            seconds=seconds,
            input_wait_s=launched.input_wait_s,
            warmup=warming,
        )
        self.history.add_step(row)
        self.position = Position(
            step=step + 1,
            updates=self.position.updates + (not result.overflowed),
            loss_scale=self.position.loss_scale.after(result.overflowed)
            if self.spec.precision == "mixed_float16"
            else self.position.loss_scale,
        )
        self._stopping |= result.stop
        if not math.isfinite(row.loss):
            raise Diverged(step)
        speed = row.samples / seconds
        text = f"{self._epoch_label(row.epoch)}, loss {row.loss:.4f}, {speed:,.0f} samples/s"
        events.progress(step + 1, self.schedule.total_steps, text)

    def _end_epoch(self) -> None:
        """Score the steps so far, unless a checkpoint came with that score."""
        step, epochs = self.position.step, self.history.epochs
        if step == (epochs[-1].step if epochs else 0):
            return
        predictions = self.score()
        self.stopwatch.lap("evaluation")
        if predictions is None:
            self._stop()
            return
        self._add_epoch(
            self.history.tally.row(self.scored_on, predictions.loss, predictions.accuracy)
        )

    def _add_epoch(self, row: EpochRow) -> None:
        self.history.add_epoch(row)
        speed = f", {row.samples_per_s:,.0f} samples/s" if row.samples_per_s else ""
        events.note(
            f"{self._epoch_label(row.epoch)}: loss {row.train_loss:.4f}, "
            f"{self.scored_on} accuracy {row.val_accuracy:.4f}{speed}"
        )
        self.stopwatch.lap("evaluation")

    def _epoch_label(self, epoch: int) -> str:
        return f"epoch {epoch}/{-(-self.schedule.total_steps // self.schedule.steps_per_epoch)}"

    def _save(self, is_last: bool) -> None:
        self.save(self.position, is_last)
        self.stopwatch.lap("checkpoint")

    def _stop(self) -> None:
        self._save(is_last=True)
        raise Stopped(
            f"stopped on request, with a checkpoint saved at step {self.position.step}; the same "
            "command goes on from there"
        )
