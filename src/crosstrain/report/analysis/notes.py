"""What a reader must know before trusting a row of a table. Each note is worded here, once."""

from dataclasses import dataclass
from enum import Enum


class Caveat(Enum):
    PARITY_FAILED = "parity failed"
    DIVERGED = "{} of {} diverged"
    NOT_FINITE = "{} is not finite in {} of {}"
    STOPPED_EARLY = "{} of {} stopped early"
    KEPT_BEST = "scored at the best validation epoch ({})"
    ASYNCHRONOUS = "asynchronous: not repeatable bit for bit"
    CACHED = "cached features: not the whole network's speed"
    TIMINGS_MARKED = "timings include {} runs"
    LEFT_OUT = "timings leave out {}"
    OTHER_VERSION = "timings leave out {} of another version"
    MISSED_TARGET = "{} of {} never reached {}"
    # Of a contrast.
    JOBS_DIFFER = "the jobs differ"
    CROSSES = "crosses {}"
    TIMED_ONCE = "timed once, since nothing that differs can change the speed"
    FROM_SEEDS = "speed is from the seeds' own runs, since {}"
    SPEED_MARKED = "speed includes {} runs"
    ONE_SIDE_CACHED = "only one side used cached features, so speed is not compared"
    WITHOUT_DIVERGED = "leaves out {}"
    PARTIAL = "{} covers the {:,} measured in full"
    # Why a speed ratio is undecided.
    UNFAIR = "{} runs are no fair test"
    ONE_SEED = "one seed cannot tell a difference from noise"
    MANY_TESTS = "the difference is not beyond chance among {} tests"
    DRIFT = (
        "results that did not take turns cannot be judged this closely, since a machine's "
        "drift alone can make them differ by {:.0%}"
    )
    NOISY_SEEDS = "the speeds vary too much from seed to seed"
    FEW_LAUNCHES = "{} launches left the interval too wide; raise timing.budget"

    def note(self, *facts: object) -> "Note":
        return Note(self, facts)


@dataclass(frozen=True)
class Note:
    caveat: Caveat
    facts: tuple[object, ...]

    def __str__(self) -> str:
        return self.caveat.value.format(*self.facts)
