"""Who runs when, and for how long. It knows no process, so that a simulation can drive it."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from crosstrain import events
from crosstrain.results.timing import Turn, Work
from crosstrain.study.schema import TimingOptions
from crosstrain.timing.speeds import Contrast, log_speeds
from crosstrain.timing.stopping import FEWEST_LAUNCHES, widest

TURN_S = 0.03
"""A machine's speed wanders, so the shorter the turns, the more alike two neighbours' are."""
FEWEST_ROUNDS, INFERENCE_ROUNDS = 4, 2
# A step that is longer than this fills the caches in a small part of itself.
_LONG_STEP_S = 0.25


class Contender(Protocol):
    def turn(self, work: Work, steps: int, lead_in: bool) -> tuple[int, float] | None:
        """Return the samples and seconds, or None for work that it does not do."""


@dataclass(frozen=True)
class Entry:
    """What a contender's trial launch showed."""

    step_s: float
    memory_mb: float = 0.0
    device_memory_mb: float = 0.0

    @property
    def lead_in(self) -> bool:
        """An untimed step brings back what the other contenders pushed out of the caches."""
        return self.step_s < _LONG_STEP_S

    @property
    def steps(self) -> int:
        return max(1, round(TURN_S / self.step_s))

    @property
    def turn_s(self) -> float:
        return (self.steps + self.lead_in) * self.step_s


@dataclass
class Rounds:
    entries: Mapping[str, Entry]
    contrasts: Sequence[Contrast]
    options: TimingOptions
    launch: Callable[[int, Sequence[str]], AbstractContextManager[Mapping[str, Contender]]]
    """Start these contenders anew, for the launch of that number, and warm them up."""
    memory_mb: float = math.inf
    device_memory_mb: float = math.inf
    clock: Callable[[], float] = time.perf_counter
    draw: random.Random = field(default_factory=random.Random)

    def __post_init__(self) -> None:
        self.turns: dict[str, list[Turn]] = {key: [] for key in self.entries}
        self.launches, self.spent_s, self.together = 0, 0.0, True
        self._round_s = sum(entry.turn_s for entry in self.entries.values())
        self._starting_s = 0.0

    def run(self) -> None:
        """Two launches are the fewest that give an interval, so they run whatever the budget."""
        width = math.inf
        while self.launches < 2 or not self._is_enough(width):
            rounds = self._rounds_in_next_launch()
            for keys in self._groups_in_memory():
                self._take_turns(keys, rounds)
            self.launches += 1
            width = widest(self.contrasts, {key: log_speeds(t) for key, t in self.turns.items()})
            reached = f", ±{width:.1%}" if self.launches > 1 else ""
            # An interval narrows with the root of the number of launches.
            precise = min(
                (self.options.precision / (width or 1e-9)) ** 2, self.launches / FEWEST_LAUNCHES
            )
            done = min(1.0, max(self.spent_s / self.options.budget, precise))
            events.progress(round(100 * done), 100, f"launch {self.launches}{reached}")
        events.status(
            f"{self.launches} launches and {self.spent_s:.0f} s of rounds gave ±{width:.1%}"
        )

    def _is_enough(self, width: float) -> bool:
        is_precise = self.launches >= FEWEST_LAUNCHES and width <= self.options.precision
        return is_precise or self.spent_s >= self.options.budget

    def _rounds_in_next_launch(self) -> int:
        """Rounds last as long as launching does, but leave the budget room for enough launches."""
        budget = self.options.budget
        wanted = max(FEWEST_ROUNDS, self._starting_s / max(1, self.launches) / self._round_s)
        room = min(budget / (FEWEST_LAUNCHES + 1), budget - self.spent_s)
        return max(1, round(min(wanted, room / self._round_s)))

    def _groups_in_memory(self) -> Iterator[list[str]]:
        """Cut the contenders, in random order, into runs that fit in memory together."""
        group: list[str] = []
        for key in self._shuffled(list(self.entries)):
            entries = [self.entries[each] for each in (*group, key)]
            if group and (
                sum(each.memory_mb for each in entries) > self.memory_mb
                or sum(each.device_memory_mb for each in entries) > self.device_memory_mb
            ):
                yield group
                group, self.together = [], False
            group.append(key)
        yield group

    def _take_turns(self, keys: Sequence[str], rounds: int) -> None:
        plan: list[tuple[Work, int]] = [("training", number) for number in range(rounds)]
        # Predictions are no part of the stopping rule, so a fixed few launches measure them.
        if self.launches < FEWEST_LAUNCHES:
            for number in range(min(rounds, INFERENCE_ROUNDS)):
                plan += ("latency", number), ("inference", number)
        before = self.clock()
        with self.launch(self.launches, keys) as contenders:
            start = self.clock()
            for work, number in plan:
                for key in self._shuffled(keys):
                    entry = self.entries[key]
                    if taken := contenders[key].turn(work, entry.steps, entry.lead_in):
                        place = {"launch": self.launches, "round": number}
                        turn = Turn(work=work, samples=taken[0], seconds=taken[1], **place)
                        self.turns[key].append(turn)
            self.spent_s += self.clock() - start
        self._starting_s += start - before

    def _shuffled(self, keys: Sequence[str]) -> list[str]:
        return self.draw.sample(keys, len(keys))
