"""A sweep's settings in order of merit, for each framework."""

from collections.abc import Sequence
from dataclasses import dataclass

from crosstrain.report.analysis.comparisons import accuracy_difference, learned_settings
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.statistics import ALPHA


@dataclass(frozen=True)
class Place:
    group: Group
    behind: bool | None
    """Whether it is clearly behind the best. None for the best, and with too few seeds to tell."""


@dataclass(frozen=True)
class Ranking:
    sweep: str
    measure: str
    """`val_accuracy`, or `accuracy` when a setting has no validation split."""
    places: tuple[Place, ...]

    @property
    def best(self) -> Group:
        return self.places[0].group


def rank_sweeps(groups: Sequence[Group]) -> list[Ranking]:
    swept = [group for group in groups if learned_settings(group)]
    sweeps = gather(swept, lambda g: (g.source, g.record.setup.declared_as, g.framework))
    return [_rank(sweep, alike) for (_, sweep, _), alike in sweeps.items() if len(alike) > 1]


def _rank(sweep: str, groups: Sequence[Group]) -> Ranking:
    validated = all(group.record.dataset.scoring_split == "validation" for group in groups)
    measure = "val_accuracy" if validated else "accuracy"

    def merit(group: Group) -> tuple[float, float]:
        # The mean of the seeds that survived would flatter a setting that diverges.
        score = group.estimates.get(measure)
        return group.diverged / len(group.runs), -score.value if score else 0.0

    best, *rest = sorted(groups, key=merit)
    places = [Place(best, None), *(Place(each, _behind(best, each, measure)) for each in rest)]
    return Ranking(sweep, measure, tuple(places))


def _behind(best: Group, other: Group, measure: str) -> bool | None:
    if other.diverged > best.diverged:
        return True
    lead = accuracy_difference(best, other, measure)
    if lead is None or lead.p is None:
        return None
    # Uncorrected: a winner is clear only if it passes every one of these tests, not any.
    return lead.value > 0 and lead.p < ALPHA
