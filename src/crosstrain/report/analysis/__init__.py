"""Everything that is concluded from the runs, ready to be worded, tabled and drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis.comparisons import Comparison, compare_sources, compare_within
from crosstrain.report.analysis.groups import Group, gather, group_runs
from crosstrain.report.analysis.sweeps import Ranking, Scaling, measure_scaling, rank_sweeps
from crosstrain.report.runs import Run, Source

MAX_FEATURED_GROUPS = 8
MAX_FEATURED_EXPERIMENTS = 4


@dataclass(frozen=True)
class Analysis:
    sources: Sequence[Source]
    groups: Sequence[Group]
    comparisons: Sequence[Comparison]
    rankings: Sequence[Ranking]
    scalings: Sequence[Scaling]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @cached_property
    def leads(self) -> dict[Metric, list[Group]]:
        return gather(self.groups, lambda group: group.metric)

    @cached_property
    def experiments(self) -> dict[str, list[Group]]:
        return gather(self.groups, lambda group: group.experiment)

    @cached_property
    def featured(self) -> list[Group]:
        """Choose as many whole experiments as one figure can hold, each sweep's best first."""
        rank: dict[str, int] = {}
        ranked = [[place.group for place in ranking.places] for ranking in self.rankings]
        declared = gather(self.groups, lambda g: (g.record.setup.declared_as, g.contender))
        for groups in (*ranked, *declared.values()):
            for position, group in enumerate(groups):
                rank.setdefault(group.experiment, position)
        chosen: list[Group] = []
        for name in sorted(self.experiments, key=rank.__getitem__)[:MAX_FEATURED_EXPERIMENTS]:
            if chosen and len(chosen) + len(self.experiments[name]) > MAX_FEATURED_GROUPS:
                break
            chosen += self.experiments[name]
        return chosen


def analyse(sources: Sequence[Source]) -> Analysis:
    """With several sources, the first is the baseline."""
    groups = group_runs(sources)
    several = len(sources) > 1
    comparisons = compare_sources(groups, sources[0].label) if several else compare_within(groups)
    return Analysis(sources, groups, comparisons, rank_sweeps(groups), measure_scaling(groups))
