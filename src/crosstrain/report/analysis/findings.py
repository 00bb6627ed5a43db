"""By how much groups differ, in speed and in score, and whether that is clear."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import stdev
from typing import Literal, TypeVar

import numpy as np

from crosstrain import statistics
from crosstrain.machine.usage import DISTURBED_SHARE
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.measured import Measured
from crosstrain.report.measures import measure_on
from crosstrain.statistics import ALPHA, Estimate
from crosstrain.timing.speeds import combined
from crosstrain.timing.stopping import STRICTNESS

Pair = tuple[Group, Group]
Outcome = Literal["faster", "slower", "equal", "undecided"]
# A smaller difference between the logarithms of two speeds is rounding.
_SPEED_RESOLUTION = 1e-6
# A machine that lost this much of its cores to others still counts as undisturbed.
_LEAST_DRIFT = -math.log(1 - DISTURBED_SHARE)


@dataclass(frozen=True)
class Finding:
    estimate: Estimate
    marks: tuple[str, ...] = ()
    """A finding that had to include marked runs is shown and never judged."""
    experiments: int = 0
    """It is an average over this many."""
    by_seed: tuple[float, ...] = ()
    adjusted_p: float | None = None
    family: int = 0
    """`adjusted_p` allows for this many tests."""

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
        """Say whether every seed had the same score on both sides."""
        return bool(self.by_seed) and not any(self.by_seed)


@dataclass(frozen=True)
class Ratio(Finding):
    """It is the first side's speed over the second's."""

    basis: Literal["rounds", "seeds"] = "seeds"
    margin: float = 0.0
    is_equal: bool = False
    remark: str | None = None
    """It says why the seeds had to serve, or that both sides are one contender."""
    drift: float = 0.0
    """The logarithm's interval is this much longer each way, for two results folders' drift."""

    @property
    def measured_interval(self) -> tuple[float, float] | None:
        """The interval without the allowance for drift."""
        if not self.estimate.interval:
            return None
        (low, high), factor = self.estimate.interval, math.exp(self.drift)
        return low * factor, high / factor

    @property
    def outcome(self) -> Outcome:
        if self.is_equal:
            return "equal"
        return ("faster" if self.estimate.value > 1 else "slower") if self.clear else "undecided"

    @property
    def reason(self) -> str | None:
        """Say why it is undecided."""
        if self.outcome != "undecided":
            return None
        if self.marks:
            return f"{' and '.join(self.marks)} runs are no fair test"
        if self.p is None:
            return "one seed cannot tell a difference from noise"
        if self.clear_alone:
            return f"the difference is not beyond chance among {self.family} tests"
        if self.drift:
            return (
                "results that did not take turns cannot be judged this closely, since a machine's "
                f"drift alone can make them differ by {math.expm1(self.drift):.0%}"
            )
        if self.basis == "seeds":
            return "the speeds vary too much from seed to seed"
        return f"{self.estimate.n} launches left the interval too wide; raise timing.budget"

    @property
    def inverse(self) -> "Ratio":
        return replace(
            self,
            estimate=statistics.mapped(self.estimate, lambda ratio: 1 / ratio),
            by_seed=tuple(1 / each for each in self.by_seed),
        )


Found = TypeVar("Found", bound=Finding)


def speed_ratio(pairs: Sequence[Pair]) -> Ratio | None:
    pairs = [pair for pair in pairs if pair[0].cached_features == pair[1].cached_features]
    logs = _from_rounds(pairs) or _from_seeds(pairs)
    if logs is None:
        return None
    estimate = statistics.mapped(logs.estimate, math.exp)
    margin = 2 * pairs[0][0].timing_precision
    if logs.drift:
        margin = math.ceil(100 * ((1 + margin) * math.exp(logs.drift) - 1)) / 100
    ends = logs.estimate.interval if logs.estimate.interval and not logs.marks else (math.inf,)
    return replace(
        logs,
        estimate=estimate,
        by_seed=tuple(map(math.exp, logs.by_seed)),
        margin=margin,
        # On logarithms, since a reader may be shown the ratio either way round.
        is_equal=max(map(abs, ends)) <= math.log1p(margin),
    )


def _from_rounds(pairs: Sequence[Pair]) -> Ratio | None:
    """Of experiments that were timed in different jobs, it takes those of the largest job."""
    timed = [
        (a, b)
        for a, b in pairs
        if a.measured and b.measured
        if a.measured.record is b.measured.record or a.source != b.source
    ]
    by_job = gather(timed, lambda pair: tuple(id(_measured(group).record) for group in pair))
    if not (timed := max(by_job.values(), key=len, default=[])):
        return None
    sides = list(zip(*timed, strict=True))
    first, second = (launch_means(side) for side in sides)
    if timed[0][0].source == timed[0][1].source:
        differences = [first[launch] - second[launch] for launch in first]
        is_one = all(_measured(a).timed is _measured(b).timed for a, b in timed)
        remark = "timed once, since nothing that differs can change the speed" if is_one else None
        estimate = statistics.mean(differences, strictness=STRICTNESS)
        return Ratio(estimate, experiments=len(timed), basis="rounds", remark=remark)
    # Two results folders never took turns, so whole launches are set against each other.
    whole = [list(each.values()) for each in (first, second)]
    quiet = [
        [log for launch, log in logs.items() if launch in _measured(side[0]).quiet_launches]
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
    for each in map(_measured, groups):
        weights[each.timed.key] += 1 / len(groups)
        speeds[each.timed.key] = each.logs
    work = sum(math.log(group.work_per_sample) for group in groups) / len(groups)
    return {launch: log + work for launch, log in combined(weights, speeds).items()}


def _measured(group: Group) -> Measured:
    assert group.measured
    return group.measured


def _from_seeds(pairs: Sequence[Pair]) -> Ratio | None:
    trained = [pair for pair in pairs if not any(g.is_original or g.is_twin for g in pair)]
    drift = _LEAST_DRIFT if any(a.source != b.source for a, b in trained) else 0.0
    logs = _average([_log_speeds(*pair) for pair in trained], drift)
    if logs is None:
        return None
    why = next(filter(None, (group.why_untimed for group in pairs[0])), None)
    remark = f"speed is from the seeds' own runs, since {why or 'they could not share a machine'}"
    return Ratio(**vars(logs), remark=remark, drift=drift)


@dataclass(frozen=True)
class _Sample:
    first: dict[int, float]
    second: dict[int, float]
    resolution: float
    marks: tuple[str, ...] = ()

    @property
    def seeds(self) -> frozenset[int]:
        return frozenset(self.first.keys() & self.second.keys())


def _log_speeds(first: Group, second: Group) -> _Sample:
    """On logarithms, swapping the two sides gives exactly the inverse ratio."""
    sides = [
        {seed: math.log(rate) for seed, rate in group.by_seed("samples_per_s").items()}
        for group in (first, second)
    ]
    marks = {*first.timing_marks, *second.timing_marks}
    timed = (*first.timed, *second.timed)
    if first.source == second.source and len({run.is_outdated for run in timed}) > 1:
        marks.add("outdated")
    return _Sample(sides[0], sides[1], _SPEED_RESOLUTION, tuple(sorted(marks)))


def score_difference(pairs: Sequence[Pair], split: str = "test") -> Finding | None:
    metric = pairs[0][0].metric
    measure = measure_on(split, metric)
    samples = [
        _Sample(
            a.by_seed(measure), b.by_seed(measure), metric.resolution(a.record.dataset.count(split))
        )
        for a, b in pairs
        if b.metric == metric and not (a.is_original or b.is_original)
    ]
    finding, width = _average(samples), metric.bounds[1] - metric.bounds[0]
    return finding and replace(finding, estimate=finding.estimate.within(-width, width))


def _average(samples: Sequence[_Sample], bias: float = 0.0) -> Finding | None:
    """Average within each seed first, since experiments that share a seed share their luck."""
    samples = [each for each in samples if each.first and each.second]
    samples = [each for each in samples if not each.marks] or samples
    if not samples:
        return None
    by_seeds = gather(samples, lambda each: each.seeds)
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
    return Finding(
        estimate,
        marks=tuple(sorted({mark for each in samples for mark in each.marks})),
        experiments=count,
        by_seed=tuple(first[seed] - second[seed] for seed in sorted(first.keys() & second.keys())),
    )


def corrected(family: Sequence[Found | None]) -> list[Found | None]:
    """Adjust each one's p-value for the number of tests in the family."""
    p_values = [each.p for each in family if each and each.p is not None]
    adjusted = iter(statistics.holm(p_values))
    return [
        replace(each, adjusted_p=next(adjusted), family=len(p_values))
        if each and each.p is not None
        else each
        for each in family
    ]


@dataclass(frozen=True)
class Disagreement:
    """Two runs predict differently on this many test examples, as a mean over pairs of runs."""

    examples: float
    among: int


def disagreement(first: Group, second: Group) -> Disagreement | None:
    """Runs are paired by seed. Within one group, each is set against the next seed's."""
    if first.record.keys.data != second.record.keys.data or first.is_original or second.is_original:
        return None
    ours, theirs = ({r.id.seed: r.predictions for r in g.finished} for g in (first, second))
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    counts = [
        (int(np.count_nonzero(a != b)), a.size)
        for a, b in (itertools.pairwise(ours.values()) if first is second else pairs)
        if a is not None and b is not None and a.shape == b.shape and a.dtype.kind == "i"
    ]
    return Disagreement(float(np.mean(counts, axis=0)[0]), counts[0][1]) if counts else None
