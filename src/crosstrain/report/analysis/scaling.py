"""Speed-up and efficiency over a sweep of `distribute.workers`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from crosstrain.report.analysis.comparisons import WORKERS, Finding, speed_ratio
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.statistics import Estimate, mapped
from crosstrain.study.sweeps import swept_name


@dataclass(frozen=True)
class Point:
    group: Group
    ideal: float
    """Its workers over the baseline's."""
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
    """With its other swept values."""
    kind: Literal["strong", "weak"]
    points: tuple[Point, ...]
    """From the fewest workers, which are the baseline."""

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
        if (finding := speed_ratio(group, baseline))
    ]
    batches = {group.record.setup.experiment.batch_size for group in groups}
    return Scaling(sweep, "strong" if len(batches) == 1 else "weak", tuple(points))
