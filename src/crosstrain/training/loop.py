"""The one training loop."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import Protocol

from crosstrain import events
from crosstrain.backends.api import Batch, Network, NetworkSpec, StepResult, Update
from crosstrain.errors import TransientError
from crosstrain.models.weights import Tensors
from crosstrain.training.batches import batches_ahead
from crosstrain.training.checkpoints import Position
from crosstrain.training.history import History, StepRow, Tally
from crosstrain.training.keeping import Keeper
from crosstrain.training.profiling import Stopwatch
from crosstrain.training.schedule import Schedule

STOPPED = "stopped on request"
WARMUP_STEPS = 3


class Diverged(Exception):
    def __init__(self, step: int) -> None:
        self.step = step


class Stopped(TransientError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"{STOPPED}, with a checkpoint saved at step {step}; the same command goes on "
            "from there"
        )


class Control(Protocol):
    """What a loop asks of the run round it."""

    asked_to_stop: bool

    def before_step(self, step: int) -> None: ...

    def is_checkpoint(self, done: int) -> bool: ...

    def save(self, *, stops: bool = False) -> None:
        """Write a checkpoint, unless it can be spared. With `stops`, raise `Stopped` after it."""


def train(
    control: Control,
    train_state: "TrainState",
    network: Network,
    batch_at: Callable[[int], Batch],
    score: Callable[[], tuple[float, ...] | None],
) -> None:
    """`score` gives the held-out loss and metrics, or None if it was asked to stop."""

    def end_epoch() -> None:
        if not train_state.is_scored:
            with keeper.averaging():
                means = score()
            train_state.stopwatch.lap("evaluation")
            if means is None:
                control.save(stops=True)
            else:
                train_state.add_epoch(train_state.history.tally, means, keeper.scored_weights)

    spec, steps, keeper = train_state.spec, train_state.steps_left, train_state.keeper
    lag = steps_in_flight(spec)
    if train_state.ends_epoch(steps.start):
        end_epoch()
    with closing(batches_ahead(batch_at, steps, spec)) as batches:
        for step in steps:
            if keeper.is_out_of_patience:
                break
            control.before_step(step)
            batch = train_state.wait_for(step, batches.__next__)
            update = train_state.update(step, control.asked_to_stop)
            train_state.launch(step, network.train(batch, update))
            done, saves = step + 1, control.is_checkpoint(step + 1)
            train_state.settle(0 if saves or train_state.must_settle(done) else lag)
            if train_state.stopping:
                control.save(stops=True)
            if train_state.ends_epoch(done):
                end_epoch()
            if saves or keeper.is_out_of_patience:
                control.save()
    # After the last checkpoint, so that a longer run does not inherit a row for half an epoch.
    end_epoch()


def steps_in_flight(spec: NetworkSpec) -> int:
    """A GPU is kept one step ahead, unless the next loss scale depends on this step."""
    return int(spec.device == "gpu" and spec.precision != "mixed_float16")


def warmup_steps(schedule: Schedule, first: int) -> set[int]:
    """List a process's first steps, and its first with each size of batch, which may compile."""
    count = min(WARMUP_STEPS, max(1, (schedule.total_steps - first) // 4))
    steps = set(range(first, first + count))
    next_epoch = (first // schedule.steps_per_epoch + 1) * schedule.steps_per_epoch
    if schedule.batch_size(next_epoch - 1) != schedule.batch_size(next_epoch):
        steps.add(next_epoch if first == next_epoch - 1 else next_epoch - 1)
    return steps


class TrainState:
    """A run's position, history and clock, kept as its steps are launched and end."""

    def __init__(
        self,
        spec: NetworkSpec,
        schedule: Schedule,
        scored_on: str,
        history: History,
        position: Position,
        stopwatch: Stopwatch,
        keeper: Keeper,
        constant_l2_loss: float = 0.0,
    ) -> None:
        """`constant_l2_loss` is that of layers that `cache_features` took out of the network."""
        self.spec, self.schedule, self._scored_on = spec, schedule, scored_on
        self.history, self.position, self.stopwatch = history, position, stopwatch
        self.steps_left = range(position.step, schedule.total_steps)
        self.keeper, self.stopping = keeper, False
        self._warmup = warmup_steps(schedule, position.step)
        self._constant_l2_loss = constant_l2_loss
        self._launched: deque[tuple[Callable[[], StepResult], float, float]] = deque()
        self._uncounted_s = self._waited_s = 0.0

    @property
    def is_scored(self) -> bool:
        """Say whether the steps so far have their held-out score, as from a checkpoint."""
        epochs = self.history.epochs
        return self.position.step == (epochs[-1].step if epochs else 0)

    def ends_epoch(self, done: int) -> bool:
        return done % self.schedule.steps_per_epoch == 0

    def must_settle(self, done: int) -> bool:
        """A step that may compile shares its time with no other."""
        return self.ends_epoch(done) or not self._warmup.isdisjoint((done - 1, done))

    def wait_for(self, step: int, next_batch: Callable[[], Batch]) -> Batch:
        warming = step in self._warmup
        self._uncounted_s += self.stopwatch.lap("warmup" if warming else "training")
        batch = next_batch()
        self._waited_s = self.stopwatch.lap("warmup" if warming else "input_wait")
        self._uncounted_s += self._waited_s
        return batch

    def update(self, step: int, stop: bool) -> Update:
        rates = tuple(self.schedule.rate(group.optimizer, step) for group in self.spec.groups)
        scale = self.position.loss_scale.value if self.spec.precision == "mixed_float16" else 1.0
        return Update(rates, self.position.updates + len(self._launched) + 1, scale, stop)

    def launch(self, step: int, result: Callable[[], StepResult]) -> None:
        rate = self.schedule.rate(self.spec.groups[0].optimizer, step)
        self._launched.append((result, rate, self._waited_s))

    def settle(self, in_flight: int) -> None:
        """Record steps until so many are left, or all of them once one has asked to stop."""
        while len(self._launched) > (0 if self.stopping else in_flight):
            self._record(*self._launched.popleft())

    def _record(self, wait: Callable[[], StepResult], lr: float, input_wait_s: float) -> None:
        result, step, scale = wait(), self.position.step, self.position.loss_scale
        warming, samples = step in self._warmup, self.schedule.batch_size(step)
        seconds = self._uncounted_s + self.stopwatch.lap("warmup" if warming else "training")
        self._uncounted_s = 0.0
        row = StepRow(
            step=step,
            epoch=step // self.schedule.steps_per_epoch + 1,
            loss=result.loss + self._constant_l2_loss,
            l2_loss=result.l2_loss + self._constant_l2_loss,
            metrics=tuple(total / samples for total in result.metrics),
            lr=lr,
            samples=samples,
            seconds=seconds,
            input_wait_s=input_wait_s,
            warmup=warming,
        )
        self.history.add_step(row)
        if self.spec.precision == "mixed_float16":
            scale = scale.after(result.overflowed)
        updates = self.position.updates + (not result.overflowed)
        self.position = Position(step=step + 1, updates=updates, loss_scale=scale)
        self.stopping |= result.stop
        if not math.isfinite(row.loss):
            raise Diverged(step)
        text = f"{self._label(row.epoch)}, loss {row.loss:.4f}, {samples / seconds:,.0f} samples/s"
        events.progress(step + 1, self.schedule.total_steps, text)

    def add_epoch(
        self, tally: Tally, means: tuple[float, ...], weights: Callable[[], Tensors]
    ) -> None:
        """`weights` gives those that were scored."""
        row = tally.row(self._scored_on, means)
        self.history.add_epoch(row)
        self.keeper.consider(row, weights)
        lead = self.spec.objective.lead
        speed = f", {row.samples_per_s:,.0f} samples/s" if row.samples_per_s else ""
        events.status(
            f"{self._label(row.epoch)}: loss {row.train[0]:.4f}, "
            f"{self._scored_on} {lead.title} {lead.of_mean(means[len(means) > 1]):.4f}{speed}"
        )
        self.stopwatch.lap("evaluation")

    def _label(self, epoch: int) -> str:
        return f"epoch {epoch}/{-(-self.schedule.total_steps // self.schedule.steps_per_epoch)}"
