"""How long a run is, and each step's learning rates."""

import math
from dataclasses import dataclass

from crosstrain.study.experiments import Experiment
from crosstrain.study.optimizers import Cosine, Decaying, Epochs, Exponential, Optimizer, Step


@dataclass(frozen=True)
class Schedule:
    experiment: Experiment
    examples: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.experiment.batch_size)

    @property
    def total_steps(self) -> int:
        whole, limit = self.experiment.epochs * self.steps_per_epoch, self.experiment.max_steps
        return whole if limit is None else min(whole, limit)

    def batch_size(self, step: int) -> int:
        size = self.experiment.batch_size
        return min(size, self.examples - step % self.steps_per_epoch * size)

    def in_steps(self, duration: int | Epochs) -> int:
        if isinstance(duration, int):
            return duration
        return max(1, round(duration.epochs * self.steps_per_epoch)) if duration.epochs else 0

    def rate(self, optimizer: Optimizer, step: int) -> float:
        schedule = optimizer.schedule
        if schedule is None:
            return optimizer.lr
        try:
            factor = self._factor(schedule, step)
        except OverflowError:
            factor = math.inf
        warmup = self.in_steps(schedule.warmup)
        return optimizer.lr * factor * (min(1, (step + 1) / warmup) if warmup else 1)

    def _factor(self, schedule: Exponential | Step | Decaying, step: int) -> float:
        match schedule:
            case Exponential():
                steps = self.in_steps(schedule.steps)
                return math.pow(
                    schedule.rate, step // steps if schedule.staircase else step / steps
                )
            case Step():
                return schedule.rate ** sum(self.in_steps(at) <= step for at in schedule.at)
            case Decaying():
                done = min(step / self.in_steps(schedule.steps or self.total_steps or 1), 1)
                left = (
                    (1 + math.cos(math.pi * done)) / 2 if isinstance(schedule, Cosine) else 1 - done
                )
                return schedule.floor + (1 - schedule.floor) * left
