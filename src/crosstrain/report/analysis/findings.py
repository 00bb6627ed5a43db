"""By how much groups differ, in speed and in score, and whether that is clear."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from statistics import stdev
from typing import Literal, NamedTuple, Self

import numpy as np

from crosstrain import statistics
from crosstrain.machine.usage import DISTURBED_SHARE
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.report.analysis.notes import Caveat, Note
from crosstrain.report.measures import measure_on
from crosstrain.statistics import ALPHA, Estimate
from crosstrain.study.schema import TimingOptions
from crosstrain.timing.speeds import combined
from crosstrain.timing.stopping import STRICTNESS

Pair = tuple[Group, Group]
# A smaller difference between the logarithms of two speeds is rounding.
_SPEED_RESOLUTION = 1e-6
# A machine that lost this much of its cores to others still counts as undisturbed.
_LEAST_DRIFT = -math.log(1 - DISTURBED_SHARE)


@dataclass(frozen=True)
class Difference:
    estimate: Estimate
    marks: tuple[str, ...] = ()
    """A difference that had to include marked runs is shown and never judged."""
    experiments: int = 0
    by_seed: tuple[float, ...] = ()
    adjusted_p: float | None = None
    family: int = 0
    """The number of tests that `adjusted_p` allows for."""

    @property
    def p(self) -> float | None:
        return None if self.marks else self.estimate.p

    @property
    def clear(self) -> bool:
        return self.adjusted_p is not None and self.adjusted_p < ALPHA

    @property
    def clear_alone(self) -> bool:
        return self.p is not None and self.p < ALPHA

    @property
    def is_tie(self) -> bool:
        return bool(self.by_seed) and not any(self.by_seed)

    def mapped(self, monotonic: Callable[[float], float]) -> Self:
        estimate = statistics.mapped(self.estimate, monotonic)
        return replace(self, estimate=estimate, by_seed=tuple(map(monotonic, self.by_seed)))


@dataclass(frozen=True)
class Ratio(Difference):
    """The first side's speed over the second's."""

    basis: Literal["rounds", "seeds"] = "seeds"
    margin: float = 0.0
    is_equal: bool = False
    remark: Note | None = None
    drift: float = 0.0
    """The logarithm's interval is this much longer each way, for two results folders' drift."""

    @property
    def outcome(self) -> Literal["faster", "slower", "equal", "undecided"]:
        if self.is_equal:
            return "equal"
        return ("faster" if self.estimate.value > 1 else "slower") if self.clear else "undecided"

    @property
    def reason(self) -> Note | None:
        if self.outcome != "undecided":
            return None
        if self.marks:
            return Caveat.UNFAIR.note(" and ".join(self.marks))
        if self.p is None:
            return Caveat.ONE_SEED.note()
        if self.clear_alone:
            return Caveat.MANY_TESTS.note(self.family)
        if self.drift:
            return Caveat.DRIFT.note(math.expm1(self.drift))
        if self.basis == "seeds":
            return Caveat.NOISY_SEEDS.note()
        return Caveat.FEW_LAUNCHES.note(self.estimate.n)

    @property
    def inverse(self) -> "Ratio":
        return self.mapped(lambda ratio: 1 / ratio)


def allowed_error(group: Group) -> float:
    """Return how far a ratio can be off when each side's speed has the study's timing precision."""
    timing = group.folder.index.timing
    return 2 * (timing.options if timing else TimingOptions()).precision


def speed_ratio(pairs: Sequence[Pair]) -> Ratio | None:
    pairs = [pair for pair in pairs if pair[0].cached_features == pair[1].cached_features]
    logs = _from_rounds(pairs) or _from_seeds(pairs)
    if logs is None:
        return None
    margin = allowed_error(pairs[0][0])
    if logs.drift:
        margin = math.ceil(100 * ((1 + margin) * math.exp(logs.drift) - 1)) / 100
    ends = logs.estimate.interval if logs.estimate.interval and not logs.marks else (math.inf,)
    # On logarithms, since a reader may be shown the ratio either way round.
    is_equal = max(map(abs, ends)) <= math.log1p(margin)
    return replace(logs.mapped(math.exp), margin=margin, is_equal=is_equal)


def _from_rounds(pairs: Sequence[Pair]) -> Ratio | None:
    """Of experiments that were timed in different jobs, take those of the largest job."""
    by_job = defaultdict(list)
    for a, b in pairs:
        if a.rounds and b.rounds and (a.rounds.job == b.rounds.job or a.source != b.source):
            by_job[id(a.rounds.record), id(b.rounds.record)].append((a, b))
    if not (timed := max(by_job.values(), key=len, default=[])):
        return None
    sides = list(zip(*timed, strict=True))
    first, second = (launch_means(side) for side in sides)
    if timed[0][0].source == timed[0][1].source:
        differences = [first[launch] - second[launch] for launch in first]
        remark = Caveat.TIMED_ONCE.note() if all(a.rounds is b.rounds for a, b in timed) else None
        estimate = statistics.mean(differences, strictness=STRICTNESS)
        return Ratio(estimate, experiments=len(timed), basis="rounds", remark=remark)
    # Two results folders never took turns, so whole launches are set against each other.
    whole = [list(each.values()) for each in (first, second)]
    quiet = [
        [log for launch, log in logs.items() if launch in side[0].rounds.quiet_launches]
        for logs, side in zip((first, second), sides, strict=True)
    ]
    is_fair = min(map(len, quiet)) >= 2
    new, old = quiet if is_fair else whole
    # Speed that wanders from launch to launch wanders at least as far between two sittings.
    drift = max(_LEAST_DRIFT, 2 * math.hypot(stdev(new), stdev(old)))
    estimate = statistics.unpaired(new, old, _SPEED_RESOLUTION, STRICTNESS, drift)
    marks = () if is_fair else ("disturbed",)
    return Ratio(estimate, marks, experiments=len(timed), basis="rounds", drift=drift)


def launch_means(groups: Sequence[Group]) -> dict[int, float]:
    """Average the logarithms of these groups' speeds within each launch."""
    weights: dict[str, float] = defaultdict(float)
    speeds = {}
    for group in groups:
        assert group.rounds
        weights[group.rounds.timed.key] += 1 / len(groups)
        speeds[group.rounds.timed.key] = group.by_launch()
    # A benchmark's workloads are sized for the device, so machines compare by FLOPs.
    flops = (g.record.flops_per_sample for g in groups if g.folder.index.benchmark)
    work = sum(map(math.log, flops)) / len(groups)
    return {launch: log + work for launch, log in combined(weights, speeds).items()}


def _from_seeds(pairs: Sequence[Pair]) -> Ratio | None:
    trained = [(a, b) for a, b in pairs if a.is_trained and b.is_trained]
    drift = _LEAST_DRIFT if any(a.source != b.source for a, b in trained) else 0.0
    logs = _average([_log_speeds(*pair) for pair in trained], drift)
    if logs is None:
        return None
    why = pairs[0][0].why_untimed or pairs[0][1].why_untimed or "they could not share a machine"
    return Ratio(**vars(logs), remark=Caveat.FROM_SEEDS.note(why), drift=drift)


class _Sample(NamedTuple):
    first: dict[int, float]
    second: dict[int, float]
    resolution: float
    marks: Collection[str] = ()


def _log_speeds(first: Group, second: Group) -> _Sample:
    """On logarithms, swapping the two sides gives exactly the inverse ratio."""
    ours, theirs = (
        {seed: math.log(rate) for seed, rate in group.by_seed("samples_per_s").items()}
        for group in (first, second)
    )
    marks = {*first.timing_marks, *second.timing_marks}
    timed = (*first.timed, *second.timed)
    if first.source == second.source and len({run.is_outdated for run in timed}) > 1:
        marks.add("outdated")
    return _Sample(ours, theirs, _SPEED_RESOLUTION, marks)


def score_difference(pairs: Sequence[Pair], split: str) -> Difference | None:
    metric = pairs[0][0].metric
    measure = measure_on(split, metric)
    samples = [
        _Sample(
            a.by_seed(measure), b.by_seed(measure), metric.resolution(a.record.dataset.count(split))
        )
        for a, b in pairs
        if b.metric == metric and not (a.is_original or b.is_original)
    ]
    difference, width = _average(samples), metric.bounds[1] - metric.bounds[0]
    return difference and replace(difference, estimate=difference.estimate.within(-width, width))


def _average(samples: Sequence[_Sample], bias: float = 0.0) -> Difference | None:
    """Average within each seed first, since experiments that share a seed share their luck."""
    samples = [each for each in samples if each.first and each.second]
    samples = [each for each in samples if not each.marks] or samples
    if not samples:
        return None
    by_seeds = group_by(samples, lambda each: frozenset(each.first.keys() & each.second.keys()))
    seeds = max(by_seeds, key=lambda each: (len(each), len(by_seeds[each])))
    if len(samples) > 1 and seeds:
        samples = by_seeds[seeds]
    count = len(samples)
    first, second = (
        {
            seed: sum(side[seed] for side in sides) / count
            for seed in sides[0]
            if all(seed in side for side in sides)
        }
        for sides in ([each.first for each in samples], [each.second for each in samples])
    )
    resolution = min(each.resolution for each in samples) / count
    estimate = statistics.difference(first, second, resolution, bias)
    if estimate is None:
        return None
    return Difference(
        estimate,
        marks=tuple(sorted({mark for each in samples for mark in each.marks})),
        experiments=count,
        by_seed=tuple(first[seed] - second[seed] for seed in sorted(first.keys() & second.keys())),
    )


class Disagreement(NamedTuple):
    """The test examples that two runs predict differently, as a mean over pairs of runs."""

    examples: float
    among: int

    def __str__(self) -> str:
        digits = 1 if 0 < self.examples < 10 else 0
        return f"{self.examples:,.{digits}f}".removesuffix(".0") + f" of {self.among:,}"


def disagreement(first: Group, second: Group) -> Disagreement | None:
    """Runs are paired by seed. Within one group, each is set against the next seed's."""
    if first.record.keys.data != second.record.keys.data or first.is_original or second.is_original:
        return None
    ours, theirs = ({r.id.seed: r.predictions for r in g.finished} for g in (first, second))
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    counts = [
        (int((a != b).reshape(len(a), -1).any(1).sum()), len(a))
        for a, b in (itertools.pairwise(ours.values()) if first is second else pairs)
        if a is not None and b is not None and a.shape == b.shape and a.dtype.kind == "i"
    ]
    return Disagreement(float(np.mean(counts, axis=0)[0]), counts[0][1]) if counts else None
