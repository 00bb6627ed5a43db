"""Rank settings by their scores, and measure the scaling over a sweep of `distribute.workers`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from crosstrain.report.analysis.contrasts import Contrast, contrast, corrected
from crosstrain.report.analysis.findings import Ratio
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.report.measures import measure_on
from crosstrain.statistics import Estimate, mapped
from crosstrain.study.baselines import WORKERS, learned_settings
from crosstrain.study.sweeps import swept_name


@dataclass(frozen=True)
class ScoreRanking:
    sweep: str | None
    """None for a ranking of the experiments that a study writes out."""
    split: str
    """The test split only where a setting has no validation split."""
    groups: Sequence[Group]
    contrasts: Mapping[Group, Contrast] = field(default_factory=dict)
    """Each group that has a base against that base, on the ranking's split."""

    @property
    def is_ranked(self) -> bool:
        """The test split picks nothing, so its groups are in the study's order."""
        return self.split == "validation"

    @property
    def best(self) -> Group:
        return self.groups[0]

    @property
    def measure(self) -> str:
        return measure_on(self.split, self.best.metric)

    @cached_property
    def behind(self) -> dict[Group, bool | None]:
        """Whether each other group is clearly behind the best. None where nothing can tell."""
        return {each: self._is_behind(each) if self.is_ranked else None for each in self.groups[1:]}

    def _is_behind(self, other: Group) -> bool | None:
        if other.unscored(self.measure) > self.best.unscored(self.measure):
            return True
        lead = contrast("sweeps", [(self.best, other)], self.split).score
        if lead is None or lead.p is None:
            return None
        # Uncorrected: a winner is clear only if it passes every one of these tests, not any.
        return other.metric.sign * lead.estimate.value > 0 and lead.clear_alone


def rank_sweeps(groups: Sequence[Group]) -> Iterator[ScoreRanking]:
    """A setting's base is the experiment that the sweep extends, or else the best setting."""
    swept = [group for group in groups if learned_settings(group.record.config)]
    sweeps = group_by(swept, lambda g: (g.record.config.declared_as, g.framework, g.metric))
    named = {(g.experiment, g.framework, g.record.keys.data, g.metric): g for g in groups}
    for (sweep, framework, metric), alike in sweeps.items():
        ranking = _rank(sweep, alike)
        parent = alike[0].extends or "", framework, alike[0].record.keys.data, metric
        base = named.get(parent, ranking.best if ranking.is_ranked else None)
        pairs = [(group, base) for group in ranking.groups if base and group is not base]
        found = corrected([contrast("sweeps", [pair], ranking.split) for pair in pairs], "score")
        if len(alike) > 1:
            yield replace(ranking, contrasts={each.first: each for each in found})


def rank_experiments(groups: Sequence[Group], known: Sequence[Contrast]) -> Iterator[ScoreRanking]:
    """Rank each framework's unswept experiments on one dataset, if they learn different things."""
    own = {each.first: each for each in known if each.kind == "experiments"}
    own = {group: each for group, each in own.items() if each.second.metric == group.metric}
    unswept = [group for group in groups if not group.record.config.swept]
    for alike in group_by(unswept, lambda g: (g.framework, g.record.keys.data, g.metric)).values():
        if len({g.record.keys.job for g in alike}) > 1:
            ranking = _rank(None, alike)
            found = [own[group] for group in ranking.groups if group in own]
            if ranking.is_ranked:
                validated = [contrast(each.kind, each.pairs, ranking.split) for each in found]
                found = corrected(validated, "score")
            yield replace(ranking, contrasts={each.first: each for each in found})


def _rank(sweep: str | None, groups: Sequence[Group]) -> ScoreRanking:
    metric, split = groups[0].metric, "validation"
    if any(group.record.dataset.scoring_split != split for group in groups):
        return ScoreRanking(
            sweep, "test", sorted(groups, key=lambda g: metric.name not in g.estimates)
        )

    def merit(group: Group) -> tuple[float, float]:
        # The mean of the seeds that survived would flatter a setting that diverges.
        score = group.estimates.get(measure := measure_on(split, metric))
        failed = group.unscored(measure) / len(group.runs)
        return failed, -metric.sign * score.value if score else math.inf

    return ScoreRanking(sweep, split, sorted(groups, key=merit))


@dataclass(frozen=True)
class Scaling:
    sweep: str
    """The name includes the other swept values."""
    kind: str
    baseline: Group
    """The group with the fewest workers."""
    contrasts: Sequence[Contrast]

    @cached_property
    def speed_ups(self) -> dict[Group, Ratio]:
        unity = Ratio(Estimate(1.0, 1), () if self.baseline.rounds else self.baseline.timing_marks)
        return {self.baseline: unity} | {e.first: e.speed for e in self.contrasts if e.speed}

    def efficiency(self, group: Group) -> Estimate:
        ideal = group.conditions.workers / self.baseline.conditions.workers
        return mapped(self.speed_ups[group].estimate, lambda ratio: ratio / ideal)


def measure_scaling(groups: Sequence[Group]) -> Iterator[Scaling]:
    def series(group: Group) -> tuple[str, object]:
        others = {key: each for key, each in group.record.config.swept.items() if key != WORKERS}
        name = swept_name(group.record.config.declared_as, others)
        # Workers on one machine may have to share its cores, so threads vary with them.
        conditions = replace(group.conditions, workers=0, threads=0)
        return name, (group.framework, conditions, group.cached_features)

    timed = (group for group in groups if "samples_per_s" in group.estimates)
    swept = (group for group in timed if WORKERS in group.record.config.swept)
    for (sweep, _), alike in group_by(swept, series).items():
        baseline, *rest = sorted(alike, key=lambda group: group.conditions.workers)
        is_strong = len({group.record.config.experiment.batch_size for group in alike}) == 1
        if contrasts := [contrast("scaling", [(group, baseline)]) for group in rest]:
            yield Scaling(sweep, "strong" if is_strong else "weak", baseline, contrasts)
