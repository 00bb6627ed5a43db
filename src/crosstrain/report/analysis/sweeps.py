"""Rank settings by their scores, and measure the scaling over a sweep of `distribute.workers`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from crosstrain.report.analysis.comparisons import Comparison
from crosstrain.report.analysis.findings import (
    Finding,
    Ratio,
    corrected,
    score_difference,
    speed_ratio,
)
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.measures import measure_on
from crosstrain.statistics import Estimate, mapped
from crosstrain.study.baselines import WORKERS, learned_settings
from crosstrain.study.sweeps import swept_name


@dataclass(frozen=True)
class ScoreEntry:
    group: Group
    behind: bool | None
    """Whether it is clearly behind the best. None for the best, and with too few seeds to tell."""
    base: Group | None = None
    difference: Finding | None = None
    """It is this one's score less its base's, on the ranking's split."""


@dataclass(frozen=True)
class ScoreRanking:
    sweep: str | None
    """It is None for a ranking of the experiments that a study writes out."""
    split: str
    """It is the test split only where a setting has no validation split."""
    places: tuple[ScoreEntry, ...]

    @property
    def is_ranked(self) -> bool:
        """The test split picks nothing, so its places are in the study's order."""
        return self.split == "validation"

    @property
    def best(self) -> Group:
        """In one that is not ranked, this is only the first."""
        return self.places[0].group

    @property
    def measure(self) -> str:
        return measure_on(self.split, self.best.metric)


def rank_sweeps(groups: Sequence[Group]) -> list[ScoreRanking]:
    """A setting's base is the experiment that the sweep extends, or else the best setting."""
    swept = [group for group in groups if learned_settings(group.record.config)]
    sweeps = gather(swept, lambda g: (g.source, g.record.config.declared_as, g.framework, g.metric))
    named = {(g.source, g.experiment, g.framework, g.record.keys.data): g for g in groups}
    rankings = []
    for (source, sweep, framework, _), alike in sweeps.items():
        ranking = _rank(sweep, alike)
        parent = source, alike[0].extends or "", framework, alike[0].record.keys.data
        base = named.get(parent, ranking.best if ranking.is_ranked else None)
        found = corrected(
            [
                None
                if base is None or place.group is base
                else score_difference([(place.group, base)], ranking.split)
                for place in ranking.places
            ]
        )
        places = (
            replace(p, base=base, difference=d) for p, d in zip(ranking.places, found, strict=True)
        )
        rankings.append(replace(ranking, places=tuple(places)))
    return [each for each in rankings if len(each.places) > 1]


def rank_experiments(
    groups: Sequence[Group], comparisons: Sequence[Comparison]
) -> list[ScoreRanking]:
    """Rank each framework's unswept experiments on one dataset, if they learn different things."""
    own = {each.first: each for each in comparisons if each.kind == "experiments"}
    unswept = [group for group in groups if not group.record.config.swept]
    rankings = []
    for alike in gather(unswept, lambda g: (g.source, g.framework, g.record.keys.data)).values():
        jobs, metrics = {g.record.keys.job for g in alike}, {g.metric for g in alike}
        if len(jobs) > 1 and len(metrics) == 1:
            ranking = _rank(None, alike)
            against = [own.get(place.group) for place in ranking.places]
            found = [each.score if each else None for each in against]
            if ranking.is_ranked:
                found = corrected(
                    [score_difference(e.pairs, ranking.split) if e else None for e in against]
                )
            places = (
                replace(place, base=each.second if each else None, difference=difference)
                for place, each, difference in zip(ranking.places, against, found, strict=True)
            )
            rankings.append(replace(ranking, places=tuple(places)))
    return rankings


def _rank(sweep: str | None, groups: Sequence[Group]) -> ScoreRanking:
    metric, split = groups[0].metric, "validation"
    if any(group.record.dataset.scoring_split != split for group in groups):
        ordered = sorted(groups, key=lambda group: not group.finished)
        return ScoreRanking(sweep, "test", tuple(ScoreEntry(group, None) for group in ordered))

    def merit(group: Group) -> tuple[float, float]:
        # The mean of the seeds that survived would flatter a setting that diverges.
        score = group.estimates.get(measure_on(split, metric))
        return group.diverged / len(group.runs), -metric.sign * score.value if score else math.inf

    best, *rest = sorted(groups, key=merit)
    places = [
        ScoreEntry(best, None),
        *(ScoreEntry(each, _behind(best, each, split)) for each in rest),
    ]
    return ScoreRanking(sweep, split, tuple(places))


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
    finding: Ratio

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
        if WORKERS in group.record.config.swept and "samples_per_s" in group.estimates
    ]
    sweeps = gather(
        swept, lambda g: (_name(g), g.source, g.framework, _but_for_workers(g), g.cached_features)
    )
    return [_scaling(key[0], alike) for key, alike in sweeps.items() if len(alike) > 1]


def _name(group: Group) -> str:
    config = group.record.config
    others = {key: value for key, value in config.swept.items() if key != WORKERS}
    return swept_name(config.declared_as, others)


def _but_for_workers(group: Group) -> object:
    # Workers on one machine may have to share its cores, so threads vary with them.
    return replace(group.conditions, workers=0, threads=0)


def _scaling(sweep: str, groups: Sequence[Group]) -> Scaling:
    baseline, *rest = sorted(groups, key=lambda group: group.conditions.workers)
    marks = () if baseline.measured else baseline.timing_marks
    points = [Point(baseline, 1.0, Ratio(Estimate(1.0, 1), marks))]
    points += [
        Point(group, group.conditions.workers / baseline.conditions.workers, finding)
        for group in rest
        if (finding := speed_ratio([(group, baseline)]))
    ]
    batches = {group.record.config.experiment.batch_size for group in groups}
    return Scaling(sweep, "strong" if len(batches) == 1 else "weak", tuple(points))
