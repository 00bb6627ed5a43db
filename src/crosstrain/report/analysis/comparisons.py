"""Which groups are set against which, by how much they differ, and whether that is clear."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from crosstrain import statistics
from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis.groups import Group, gather, varying
from crosstrain.statistics import ALPHA, Estimate
from crosstrain.wording import counted

Kind = Literal["frameworks", "experiments", "sources"]
Pair = tuple[Group, Group]
WORKERS = "distribute.workers"
# A smaller difference between the logarithms of two speeds is rounding.
_SPEED_RESOLUTION = 1e-6


@dataclass(frozen=True)
class Finding:
    estimate: Estimate
    marks: tuple[str, ...] = ()
    """A finding that had to include marked runs is shown and never judged."""
    by_experiment: tuple[float, ...] = ()
    """An average over several experiments is made of these values."""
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


@dataclass(frozen=True)
class Comparison:
    """The first of each pair against the second."""

    kind: Kind
    pairs: tuple[Pair, ...]
    speed: Finding | None
    """This is a ratio of samples a second."""
    score: Finding | None
    """This is the difference in the leading metric, on the test split."""
    overall: bool = False
    """It covers every experiment that ran in these conditions."""

    @property
    def first(self) -> Group:
        return self.pairs[0][0]

    @property
    def second(self) -> Group:
        return self.pairs[0][1]

    @property
    def metric(self) -> Metric:
        return self.first.metric

    @property
    def names(self) -> tuple[str, str]:
        name = {"frameworks": "framework", "experiments": "experiment", "sources": "source"}
        return getattr(self.first, name[self.kind]), getattr(self.second, name[self.kind])

    @property
    def scope(self) -> str:
        """Say what the two sides have in common."""
        first, count = self.first, len(self.pairs)
        if self.kind == "experiments":
            return first.variant
        where = (
            first.experiment if count == 1 else f"{count:,} {first.conditions.preset} experiments"
        )
        if self.kind == "sources":
            return f"{where} · {first.variant}"
        return f"{where} ({first.qualifier})" if first.qualifier else where

    @property
    def faster(self) -> str | None:
        return self._winner(self.speed, even=1, sign=1)

    @property
    def better(self) -> str | None:
        return self._winner(self.score, even=0, sign=self.metric.sign)

    def _winner(self, finding: Finding | None, even: float, sign: int) -> str | None:
        if not (finding and finding.clear):
            return None
        return self.names[sign * (finding.estimate.value - even) < 0]

    @property
    def notes(self) -> list[str]:
        notes = ["parity failed"] if self.parity_failed else []
        if self.jobs_differ:
            notes.append("the jobs differ")
        notes += [f"crosses {condition}" for condition in self.crosses]
        if self.speed and self.speed.marks:
            notes.append(f"speed includes {' and '.join(self.speed.marks)} runs")
        cached = sum(group.cached_features for group in self.pairs[0])
        if cached == 1:
            notes.append("only one side used cached features, so speed is not compared")
        if cached == 2:
            notes.append("cached features: not the whole network's speed")
        if diverged := sum(group.diverged for pair in self.pairs for group in pair):
            notes.append(f"leaves out {counted(diverged, 'diverged run')}")
        for what, finding in (("speed", self.speed), (self.metric.title, self.score)):
            if finding and len(finding.by_experiment) < len(self.pairs):
                notes.append(f"{what} covers the {len(finding.by_experiment):,} with every seed")
        return notes

    @property
    def crosses(self) -> list[str]:
        """Name each condition that differs, as in `preset (stock against tuned)`."""
        first, second = self.first.conditions, self.second.conditions
        return [
            f"{name} ({getattr(first, name)} against {getattr(second, name)})"
            for name in varying([first, second])
        ]

    @property
    def parity_failed(self) -> bool:
        return self.kind == "frameworks" and _parity_failed(self.pairs[0])

    @property
    def jobs_differ(self) -> bool:
        return self.kind == "sources" and _jobs_differ(self.pairs[0])


def compare_within(groups: Sequence[Group]) -> list[Comparison]:
    """A study's own comparisons: its frameworks, then its experiments."""
    overall, details = _overall_and_details("frameworks", list(_framework_pairs(groups)))
    details += [_compare("experiments", [pair]) for pair in _experiment_pairs(groups)]
    return _corrected(overall) + _corrected(details)


def compare_sources(groups: Sequence[Group], baseline: str) -> list[Comparison]:
    overall, details = _overall_and_details("sources", list(_source_pairs(groups, baseline)))
    return _corrected(overall) + _corrected(details)


def learned_settings(group: Group) -> dict[str, object]:
    """The swept values that change what is learned, rather than only how fast."""
    return {
        key: value
        for key, value in group.record.setup.swept.items()
        if key.partition(".")[0] not in ("execution", "distribute")
    }


def _framework_pairs(groups: Sequence[Group]) -> Iterator[Pair]:
    for alike in gather(groups, lambda group: group.experiment).values():
        by_framework = gather(alike, lambda group: group.framework)
        for firsts, seconds in itertools.combinations(by_framework.values(), 2):
            yield from _closest(firsts, seconds)


def _experiment_pairs(groups: Sequence[Group]) -> Iterator[Pair]:
    """Each experiment against its natural baseline. Rankings and scaling cover the other sweeps."""
    for alike in gather(groups, lambda group: group.framework).values():
        by_name = gather(alike, lambda group: group.experiment)
        unswept = [each[0] for each in by_name.values() if not each[0].record.setup.swept]
        first_of_sweep: dict[tuple[str, str], Group] = {}
        for group, *_ in by_name.values():
            setup = group.record.setup
            if setup.swept:
                setting = repr((learned_settings(group), setup.swept.get(WORKERS)))
                baseline = first_of_sweep.setdefault((setup.declared_as, setting), group)
            else:
                baseline = _baseline(group, unswept)
            if baseline is not group:
                yield from _closest(by_name[group.experiment], by_name[baseline.experiment])


def _baseline(group: Group, unswept: Sequence[Group]) -> Group:
    same_data = [each for each in unswept if each.record.keys.data == group.record.keys.data]
    parents = (each for each in same_data if each.experiment == group.extends)
    baseline = next(parents, same_data[0])
    # The first experiment may extend a later one, and their pair must not appear twice.
    return group if baseline.extends == group.experiment else baseline


def _source_pairs(groups: Sequence[Group], baseline: str) -> Iterator[Pair]:
    named = gather(groups, lambda group: (group.source, group.experiment, group.framework))
    old = [alike for (source, *_), alike in named.items() if source == baseline]
    for (source, experiment, framework), alike in named.items():
        if source == baseline:
            continue
        # Failing the name, the same job on the same backend: a renamed experiment or version.
        renamed = (
            each
            for each in old
            if (source, each[0].experiment, each[0].framework) not in named
            and each[0].record.backend == alike[0].record.backend
            and each[0].conditions.preset == alike[0].conditions.preset
            and not _jobs_differ((alike[0], each[0]))
        )
        if match := named.get((baseline, experiment, framework)) or next(renamed, None):
            yield from _closest(alike, match)


def _closest(firsts: Sequence[Group], seconds: Sequence[Group]) -> list[Pair]:
    """Cross conditions only where nothing ran in the same ones."""
    pairs = list(itertools.product(firsts, seconds))
    return [pair for pair in pairs if pair[0].conditions == pair[1].conditions] or pairs


def _parity_failed(pair: Pair) -> bool:
    return any(group.parity_failed for group in pair)


def _jobs_differ(pair: Pair) -> bool:
    first, second = ({run.record.keys.job for run in group.runs} for group in pair)
    return first.isdisjoint(second)


def _overall_and_details(
    kind: Kind, pairs: Sequence[Pair]
) -> tuple[list[Comparison], list[Comparison]]:
    def alike(pair: Pair) -> tuple[object, ...]:
        sides = [(g.source, g.framework, g.conditions, g.cached_features, g.metric) for g in pair]
        return (*sides, _parity_failed(pair), kind == "sources" and _jobs_differ(pair))

    sets = gather(pairs, alike).values()
    overall = [replace(_compare(kind, each), overall=True) for each in sets]
    details = [_compare(kind, [pair]) for each in sets if len(each) > 1 for pair in each]
    return overall, details


def _compare(kind: Kind, pairs: Sequence[Pair]) -> Comparison:
    return Comparison(kind, tuple(pairs), speed_ratio(pairs), score_difference(pairs))


@dataclass(frozen=True)
class _Sample:
    first: dict[int, float]
    second: dict[int, float]
    resolution: float
    marks: tuple[str, ...] = ()

    @property
    def seeds(self) -> frozenset[int]:
        return frozenset(self.first.keys() & self.second.keys())


def speed_ratio(pairs: Sequence[Pair]) -> Finding | None:
    samples = [
        _log_speeds(*pair) for pair in pairs if pair[0].cached_features == pair[1].cached_features
    ]
    logs = _average(samples)
    return logs and replace(
        logs,
        estimate=statistics.mapped(logs.estimate, math.exp),
        by_experiment=tuple(map(math.exp, logs.by_experiment)),
    )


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
    measure = metric.name if split == "test" else f"val_{metric.name}"
    samples = [
        _Sample(
            a.by_seed(measure), b.by_seed(measure), metric.resolution(a.record.dataset.count(split))
        )
        for a, b in pairs
        if b.metric == metric
    ]
    finding, width = _average(samples), metric.bounds[1] - metric.bounds[0]
    return finding and replace(finding, estimate=finding.estimate.within(-width, width))


def _average(samples: Sequence[_Sample]) -> Finding | None:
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
    estimate = statistics.difference(first, second, resolution)
    parts = (statistics.difference(each.first, each.second) for each in samples)
    if estimate is None:
        return None
    return Finding(
        estimate,
        marks=tuple(sorted({mark for each in samples for mark in each.marks})),
        by_experiment=tuple(part.value for part in parts if part),
    )


def _corrected(family: Sequence[Comparison]) -> list[Comparison]:
    findings = [finding for each in family for finding in (each.speed, each.score)]
    p_values = [finding.p for finding in findings if finding and finding.p is not None]
    adjusted = iter(statistics.holm(p_values))

    def correct(finding: Finding | None) -> Finding | None:
        if finding is None or finding.p is None:
            return finding
        return replace(finding, adjusted_p=next(adjusted), family=len(p_values))

    return [replace(each, speed=correct(each.speed), score=correct(each.score)) for each in family]
