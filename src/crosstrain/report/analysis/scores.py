"""A benchmarked machine's score in each framework."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from crosstrain.report.analysis.findings import launch_means
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.report.analysis.measured import over_launches
from crosstrain.report.runs import Source
from crosstrain.statistics import Estimate, mapped


@dataclass(frozen=True)
class Score:
    group: Group
    """The first workload's group, which names the machine and the framework."""
    estimate: Estimate
    """The geometric mean of the GFLOP/s that the framework trains the workloads at."""
    parts: dict[str, Estimate]
    share: Estimate
    """The score over the machine's rate for a matrix product."""


def score_machine(source: Source, groups: Sequence[Group]) -> list[Score]:
    """The fastest framework comes first."""
    if not source.health:
        return []
    scores, peak = [], source.health.product_gflop_per_s
    own = (group for group in groups if group.source == source.label and group.rounds)
    for alike in group_by(own, lambda group: group.framework).values():
        whole, parts = _rate(alike), {group.experiment: _rate([group]) for group in alike}
        scores.append(Score(alike[0], whole, parts, mapped(whole, lambda rate: rate / peak)))
    return sorted(scores, key=lambda score: -score.estimate.value)


def _rate(groups: Sequence[Group]) -> Estimate:
    return over_launches(log - math.log(1e9) for log in launch_means(groups).values())
