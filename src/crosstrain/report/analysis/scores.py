"""A benchmarked machine's score in each framework."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from crosstrain import statistics
from crosstrain.report.analysis.findings import launch_means
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.measured import over_launches
from crosstrain.report.runs import Source
from crosstrain.statistics import Estimate


@dataclass(frozen=True)
class Score:
    """It is the geometric mean of the GFLOP/s that a framework trains the workloads at."""

    groups: tuple[Group, ...]
    product_gflop_per_s: float

    @property
    def estimate(self) -> Estimate:
        return _rate(self.groups)

    @property
    def parts(self) -> dict[str, Estimate]:
        return {group.experiment: _rate([group]) for group in self.groups}

    @property
    def share(self) -> Estimate:
        return statistics.mapped(self.estimate, lambda rate: rate / self.product_gflop_per_s)


def _rate(groups: Sequence[Group]) -> Estimate:
    return over_launches(log - math.log(1e9) for log in launch_means(groups).values())


def score_machines(sources: Sequence[Source], groups: Sequence[Group]) -> list[Score]:
    """Each machine's frameworks come fastest first."""
    scores = []
    for source in sources:
        own = [group for group in groups if group.source == source.label and group.measured]
        if source.health:
            by_framework = gather(own, lambda group: group.framework).values()
            found = (Score(tuple(each), source.health.product_gflop_per_s) for each in by_framework)
            scores += sorted(found, key=lambda score: -score.estimate.value)
    return scores
