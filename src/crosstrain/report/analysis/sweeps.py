"""Rank a sweep's settings, and measure the scaling over a sweep of `distribute.workers`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from crosstrain.report.analysis.comparisons import (
    WORKERS,
    Finding,
    learned_settings,
    score_difference,
    speed_ratio,
)
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.statistics import Estimate, mapped
from crosstrain.study.sweeps import swept_name


@dataclass(frozen=True)
class Place:
    group: Group
    behind: bool | None
    """Whether it is clearly behind the best. None for the best, and with too few seeds to tell."""


@dataclass(frozen=True)
class Ranking:
    sweep: str
    split: str
    """The test split is used only when a setting has no validation split."""
    places: tuple[Place, ...]

    @property
    def best(self) -> Group:
        return self.places[0].group

    @property
    def measure(self) -> str:
        return self.best.metric.name if self.split == "test" else f"val_{self.best.metric.name}"


def rank_sweeps(groups: Sequence[Group]) -> list[Ranking]:
    swept = [group for group in groups if learned_settings(group)]
    sweeps = gather(swept, lambda g: (g.source, g.record.setup.declared_as, g.framework, g.metric))
    return [_rank(sweep, alike) for (_, sweep, *_), alike in sweeps.items() if len(alike) > 1]


def _rank(sweep: str, groups: Sequence[Group]) -> Ranking:
    validated = all(group.record.dataset.scoring_split == "validation" for group in groups)
    metric, split = groups[0].metric, "validation" if validated else "test"

    def merit(group: Group) -> tuple[float, float]:
        # The mean of the seeds that survived would flatter a setting that diverges.
        score = group.estimates.get(f"val_{metric.name}" if validated else metric.name)
        return group.diverged / len(group.runs), -metric.sign * score.value if score else math.inf

    best, *rest = sorted(groups, key=merit)
    places = [Place(best, None), *(Place(each, _behind(best, each, split)) for each in rest)]
    return Ranking(sweep, split, tuple(places))


def _behind(best: Group, other: Group, split: str) -> bool | None:
    if other.diverged > best.diverged:
        return True
    lead = score_difference([(best, other)], split)
    if lead is None or lead.p is None:
        return None
    # Uncorrected: a winner is clear only if it passes every one of these tests, not any.
    return best.metric.sign * lead.estimate.value > 0 and lead.clear_alone


@dataclass(frozen=True)
class Point:
    group: Group
    ideal: float
    """The ideal speed-up is its workers over the baseline's."""
    finding: Finding

    @property
    def speed_up(self) -> Estimate:
        return self.finding.estimate

    @property
    def efficiency(self) -> Estimate:
        return mapped(self.speed_up, lambda ratio: ratio / self.ideal)


@dataclass(frozen=True)
class Scaling:
    sweep: str
    """The name includes the other swept values."""
    kind: Literal["strong", "weak"]
    points: tuple[Point, ...]
    """They start from the fewest workers, which are the baseline."""

    @property
    def baseline(self) -> Group:
        return self.points[0].group


def measure_scaling(groups: Sequence[Group]) -> list[Scaling]:
    swept = [
        group
        for group in groups
        if WORKERS in group.record.setup.swept and "samples_per_s" in group.estimates
    ]
    sweeps = gather(
        swept, lambda g: (_name(g), g.source, g.framework, _but_for_workers(g), g.cached_features)
    )
    return [_scaling(key[0], alike) for key, alike in sweeps.items() if len(alike) > 1]


def _name(group: Group) -> str:
    setup = group.record.setup
    others = {key: value for key, value in setup.swept.items() if key != WORKERS}
    return swept_name(setup.declared_as, others)


def _but_for_workers(group: Group) -> object:
    # Workers on one machine may have to share its cores, so threads vary with them.
    return replace(group.conditions, workers=0, threads=0)


def _scaling(sweep: str, groups: Sequence[Group]) -> Scaling:
    baseline, *rest = sorted(groups, key=lambda group: group.conditions.workers)
    seeds = baseline.estimates["samples_per_s"].n
    points = [Point(baseline, 1.0, Finding(Estimate(1.0, seeds), baseline.timing_marks))]
    points += [
        Point(group, group.conditions.workers / baseline.conditions.workers, finding)
        for group in rest
        if (finding := speed_ratio([(group, baseline)]))
    ]
    batches = {group.record.setup.experiment.batch_size for group in groups}
    return Scaling(sweep, "strong" if len(batches) == 1 else "weak", tuple(points))
