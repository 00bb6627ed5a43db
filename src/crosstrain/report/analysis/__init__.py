"""Everything that is concluded from the runs, ready to be worded, tabled and drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis import sweeps
from crosstrain.report.analysis.contrasts import Contrast, compare_sources, compare_within
from crosstrain.report.analysis.groups import Group, group_by, group_runs, stock_first
from crosstrain.report.analysis.scores import Score, score_machine
from crosstrain.report.analysis.standings import SpeedRanking, rank_sources, rank_within
from crosstrain.report.analysis.sweeps import Scaling, ScoreRanking
from crosstrain.report.runs import Run, Source

MAX_FEATURED_GROUPS = 8
MAX_FEATURED_EXPERIMENTS = 4


@dataclass(frozen=True)
class Analysis:
    sources: Sequence[Source]
    groups: Sequence[Group]
    comparisons: Sequence[Contrast]
    rankings: Sequence[ScoreRanking]
    """The sweeps come first."""
    scalings: Sequence[Scaling]
    standings: Sequence[SpeedRanking]
    """The one that a reader most needs comes first."""
    scores: Sequence[Score]

    @cached_property
    def reader(self) -> Literal["speed", "settings", "machines", "model"]:
        """What a study varies tells what its reader asks."""
        if len(self.sources) > 1 or self.scores:
            return "machines"
        scored = self.scored_rankings
        frameworks = any(each.kind == "frameworks" for each in self.standings)
        if scored and (scored[0].sweep or not frameworks):
            return "settings"
        return "speed" if self.standings or self.scalings else "model"

    @property
    def is_one_benchmark(self) -> bool:
        return bool(self.scores) and len(self.sources) == 1

    @property
    def scored_groups(self) -> list[Group]:
        return [group for group in self.groups if group.metric.name in group.estimates]

    @property
    def scored_rankings(self) -> list[ScoreRanking]:
        return [each for each in self.rankings if each.measure in each.best.estimates]

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    @property
    def unproven(self) -> list[tuple[Source, Run]]:
        return [(each, run) for each in self.sources for run in each.runs if run.audit_failure]

    @cached_property
    def leads(self) -> dict[Metric, list[Group]]:
        return group_by(self.groups, lambda group: group.metric)

    @cached_property
    def experiments(self) -> dict[str, list[Group]]:
        return group_by(self.groups, lambda group: group.experiment)

    @cached_property
    def timed_groups(self) -> list[Group]:
        """List each contender of the rounds once, under the first experiment that has it."""
        groups = (each for g in stock_first(self.groups) for each in (g, g.original) if each)
        twins = (g.stock for g in self.groups if g.stock and len(self.sources) == 1)
        alike = group_by((*groups, *twins), lambda g: g.rounds and (g.source, g.rounds.timed.key))
        firsts = [each[0] for key, each in alike.items() if key]
        experiments = group_by(firsts, lambda group: group.experiment).values()
        ordered = (
            sorted(each, key=lambda g: (not g.is_twin, g.is_original)) for each in experiments
        )
        return [group for each in ordered for group in each]

    @cached_property
    def featured(self) -> list[Group]:
        """Choose as many whole experiments as one figure can hold, each sweep's best first."""
        rank: dict[str, tuple[int, int]] = {}
        ranked = [each.groups for each in self.rankings]
        declared = group_by(self.groups, lambda g: (g.record.config.declared_as, g.contender))
        for order, groups in enumerate((*ranked, *declared.values())):
            for position, group in enumerate(groups):
                rank.setdefault(group.experiment, (position, order))
        chosen: list[Group] = []
        for name in sorted(self.experiments, key=rank.__getitem__)[:MAX_FEATURED_EXPERIMENTS]:
            if chosen and len(chosen) + len(self.experiments[name]) > MAX_FEATURED_GROUPS:
                break
            chosen += self.experiments[name]
        return chosen


def analyse(sources: Sequence[Source]) -> Analysis:
    """With several sources, the first is the baseline."""
    groups = group_runs(sources)
    scores = [score for source in sources for score in score_machine(source, groups)]
    if len(sources) > 1:
        comparisons = compare_sources(groups, sources[0].label)
        return Analysis(sources, groups, comparisons, (), (), rank_sources(comparisons), scores)
    comparisons, scalings = compare_within(groups), list(sweeps.measure_scaling(groups))
    rankings = [*sweeps.rank_sweeps(groups), *sweeps.rank_experiments(groups, comparisons)]
    standings = rank_within(groups, comparisons)
    return Analysis(sources, groups, comparisons, rankings, scalings, standings, scores)
