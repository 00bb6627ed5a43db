"""What the timing stage measured of one contender, as estimates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from crosstrain import statistics
from crosstrain.machine.usage import DISTURBED_SHARE
from crosstrain.results.timing import Timed, TimingRecord, Work
from crosstrain.statistics import Estimate
from crosstrain.timing.speeds import log_speeds, without_drift
from crosstrain.timing.stopping import STRICTNESS


def over_launches(logarithms: Iterable[float]) -> Estimate:
    return statistics.mapped(statistics.mean(list(logarithms), strictness=STRICTNESS), math.exp)


@dataclass(frozen=True, eq=False)
class Measured:
    timed: Timed
    record: TimingRecord
    """Contenders took turns with each other only if they share this."""
    stands_alone: bool = False
    """It is set against other machines, so its intervals must hold its own machine's drift."""
    has_compile_time: bool = True
    """False where a warm disk cache made the stored one too short."""

    @cached_property
    def logs(self) -> dict[int, float]:
        return log_speeds(self.timed.turns)

    @property
    def quiet_launches(self) -> set[int]:
        """A neighbour slows all who take turns alike, but no launch of another day."""
        shares = enumerate(self.record.foreign_cpu_shares)
        return {launch for launch, share in shares if share <= DISTURBED_SHARE}

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """They are named as the columns of runs.csv are."""
        found = {}
        if training := self._speed("training"):
            found["samples_per_s"] = training
        if single := self._speed("latency"):
            found["latency_ms"] = statistics.mapped(single, lambda rate: 1000 / rate)
        if batched := self._speed("inference"):
            found["inference_samples_per_s"] = batched
        if self.has_compile_time:
            found["compile_s"] = Estimate(self.timed.compile_s, 1)
        return found

    def step_ms(self, batch_size: int) -> dict[str, float]:
        """A profiler slows a step, so its shares are applied to the step of the rounds."""
        whole = 1000 * batch_size / math.exp(statistics.mean(list(self.logs.values())).value)
        return {kind: share * whole for kind, share in self.timed.kernel_shares.items()}

    def _speed(self, work: Work) -> Estimate | None:
        logs = log_speeds(self.timed.turns, work)
        everyone = [e for each in self.record.contenders if (e := log_speeds(each.turns, work))]
        if logs and len(everyone) > 1 and not self.stands_alone:
            logs = without_drift(logs, everyone)
        return over_launches(logs.values()) if logs else None
