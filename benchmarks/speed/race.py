"""Let contenders take turns at one workload, in the rounds that a study's timing stage uses."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import median

from contenders import Contender, Launch, Servers
from jobs import Workload
from tables import ratio

from crosstrain.events import sent_to
from crosstrain.study.schema import TimingOptions
from crosstrain.timing.rounds import Entry, Rounds
from crosstrain.timing.speeds import combined, log_speeds

Pair = tuple[Contender, Contender]


@dataclass
class Race:
    speeds: dict[str, dict[int, float]] = field(default_factory=dict)
    memory_mb: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    answers: dict[str, list[dict[str, float]]] = field(default_factory=lambda: defaultdict(list))
    """Each turn gave one."""

    def log_ratios(self, ours: Contender, theirs: Contender) -> dict[int, float]:
        return combined({ours.name: 1, theirs.name: -1}, self.speeds)

    def memory(self, ours: Contender, theirs: Contender) -> float:
        return self.memory_mb[ours.name] / self.memory_mb[theirs.name]

    def loop_share(self, contender: Contender) -> float:
        """The speed of all turns together, since a median would miss the ones that make batches."""
        turns = self.answers[contender.name]
        return 1 - sum(each["inside_s"] for each in turns) / sum(each["seconds"] for each in turns)

    def speed(self, contender: Contender) -> float:
        """The logarithm of samples a second."""
        return median(self.speeds[contender.name].values())


def race(
    workload: Workload, pairs: Sequence[Pair], servers: Servers, options: TimingOptions
) -> Race:
    contenders, found = {each.name: each for pair in pairs for each in pair}, Race()

    @contextmanager
    def launch(number: int, names: Sequence[str]) -> Iterator[dict[str, Launch]]:
        with ExitStack() as stack:
            launched = {
                name: stack.enter_context(Launch(contenders[name], workload, servers))
                for name in names
            }
            for each in launched.values():
                each.wait_until_warm()
            yield launched
        for name, each in launched.items():
            found.memory_mb[name] = max(found.memory_mb[name], each.answers[-1]["memory_mb"])
            found.answers[name] += each.answers[1:]

    entries = {}
    for name in contenders:
        with launch(0, [name]) as alone:
            entries[name] = Entry(alone[name].answers[0]["seconds"])
    found.memory_mb.clear()  # A first launch may also hold a compiler, whose work the others reuse.
    rounds = Rounds(entries, [{a.name: 1, b.name: -1} for a, b in pairs], options, launch)
    with sent_to(lambda _: None):
        rounds.run()
    found.speeds = {name: log_speeds(turns) for name, turns in rounds.turns.items()}
    for ours, theirs in (pair for pair in pairs if pair[0] != pair[1]):
        memory = found.memory(ours, theirs)
        figures = f"{ratio(found.log_ratios(ours, theirs))}, in {memory:.2f} of the memory"
        print(f"{workload.name}: {ours.name} over {theirs.name}: {figures}", file=sys.stderr)
    return found
