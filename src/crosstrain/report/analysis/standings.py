"""Rank frameworks, presets or machines by their speed on the same work."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from crosstrain.report.analysis.contrasts import (
    Contrast,
    Kind,
    contrast,
    corrected,
    experiments_title,
    title_of,
)
from crosstrain.report.analysis.findings import Ratio
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.study.baselines import WORKERS

Side = tuple[Group, ...]
"""One contestant, with a group for each of the experiments that all of them ran."""


@dataclass(frozen=True)
class RankedEntry:
    groups: Side
    title: str
    rank: int
    """One more than the number that are clearly faster, so a tie shares a rank."""
    over_slowest: Ratio | None
    over_next: Ratio | None


@dataclass(frozen=True)
class SpeedRanking:
    kind: Kind
    entries: tuple[RankedEntry, ...]
    """The fastest comes first."""
    comparisons: tuple[Contrast, ...]
    tuned: "SpeedRanking | None" = None
    """For frameworks under `stock`, the same contest under `tuned`."""

    @property
    def first(self) -> Group:
        return self.entries[0].groups[0]

    @property
    def groups(self) -> list[Group]:
        return [group for entry in self.entries for group in entry.groups]

    @property
    def scope(self) -> str:
        """What the contestants have in common."""
        first = self.first
        scope = experiments_title(first, len(self.entries[0].groups))
        scope = first.framework_title if self.kind == "experiments" else scope
        return f"{scope} (cached features)" if first.cached_features else scope

    @property
    def preset(self) -> str | None:
        """None where the contestants differ in it."""
        presets = {group.conditions.preset for group in self.groups}
        return presets.pop() if len(presets) == 1 else None

    @property
    def ranks_rewrites(self) -> bool:
        return self.kind == "frameworks" and self.preset == "tuned"

    @property
    def leaders(self) -> list[RankedEntry]:
        return [entry for entry in self.entries if entry.rank == 1]

    @property
    def ratios(self) -> list[Ratio]:
        return [each.speed for each in self.comparisons if each.speed]

    @property
    def is_unfair(self) -> bool:
        """A benchmark's jobs differ by design between a CPU and a GPU."""
        differ = any(each.jobs_differ for each in self.comparisons)
        failed = any(each.parity_failed for each in self.comparisons)
        return failed or (differ and not self.first.folder.index.benchmark)


def rank_within(groups: Sequence[Group], comparisons: Sequence[Contrast]) -> list[SpeedRanking]:
    """Frameworks come before ways of running one job, and `stock` before `tuned`."""
    timed = [group for group in groups if group.speed]
    experiments = group_by(timed, lambda group: group.experiment).values()
    alike = group_by(experiments, lambda each: tuple(map(_terms, each)))
    frameworks = [
        _standing("frameworks", list(zip(*each, strict=True)), comparisons)
        for each in alike.values()
        if len({group.framework for group in each[0]}) > 1
    ]
    unscaled = [group for group in timed if WORKERS not in group.record.config.swept]
    jobs = group_by(unscaled, lambda g: (g.variant, g.record.keys.job, g.cached_features))
    ways = [
        _standing("experiments", [(group,) for group in each], comparisons)
        for each in jobs.values()
        if len(each) > 1
    ]
    return [*_led_by_stock(list(filter(None, frameworks)), comparisons), *filter(None, ways)]


def _terms(group: Group) -> tuple[object, ...]:
    """Experiments share a standing if their groups agree in these."""
    has_stock = bool(group.rounds and group.stock)
    how = (group.conditions, group.cached_features, group.parity_failed, has_stock)
    return group.variant, group.metric, *how


def _led_by_stock(
    standings: list[SpeedRanking], comparisons: Sequence[Contrast]
) -> list[SpeedRanking]:
    """Sort the standings, and put each `tuned` one straight after its contest under `stock`."""
    # The score is that of the tuned runs, where stock was only timed.
    known = [
        replace(each.stock, score=each.stock.score or each.score)
        for each in comparisons
        if each.stock
    ]
    leading = {frozenset(each.groups): each for each in standings}
    for tuned in standings:
        sides = [tuple(g.stock for g in entry.groups if g.stock) for entry in tuned.entries]
        if any(len(side) < len(tuned.entries[0].groups) for side in sides):
            continue
        stock = leading.get(frozenset(itertools.chain(*sides)))
        stock = stock or _standing("frameworks", sides, known)
        if stock and not stock.tuned:
            del leading[frozenset(tuned.groups)]
            leading[frozenset(stock.groups)] = replace(stock, tuned=tuned)
    ordered = sorted(leading.values(), key=_prominence)
    return [each for standing in ordered for each in (standing, standing.tuned) if each]


def _prominence(standing: SpeedRanking) -> tuple[int, ...]:
    is_untested = any(ratio.p is None for ratio in standing.ratios)
    flaws = standing.is_unfair, standing.first.cached_features, standing.preset != "stock"
    return *flaws, is_untested, -len(standing.entries), -len(standing.entries[0].groups)


def rank_sources(comparisons: Sequence[Contrast]) -> list[SpeedRanking]:
    """Rank the results folders over all that each has in common with the baseline."""
    pairs = [pair for each in comparisons if each.speed for pair in each.pairs if pair[0].speed]
    by_source = group_by(pairs, lambda pair: pair[0].source).values()
    matches = [{old: new for new, old in each} for each in by_source]
    common = [old for old in (matches[0] if matches else ()) if all(old in m for m in matches)]
    sides = [tuple(common), *(tuple(each[old] for old in common) for each in matches)]
    standing = _standing("sources", sides, comparisons) if common else None
    return [standing] if standing else []


def _standing(kind: Kind, sides: Sequence[Side], known: Sequence[Contrast]) -> SpeedRanking | None:
    """A comparison that the study has already keeps its judgement, so that the two never clash."""
    by_pairs = {each.pairs: each for each in reversed(known)}
    found: dict[tuple[int, int], Contrast] = {}
    fresh: dict[tuple[int, int], Contrast] = {}
    for a, b in itertools.combinations(range(len(sides)), 2):
        pairs = {(i, j): tuple(zip(sides[i], sides[j], strict=True)) for i, j in ((a, b), (b, a))}
        if matches := {at: by_pairs[each] for at, each in pairs.items() if each in by_pairs}:
            found |= matches
        else:
            fresh[a, b] = contrast(kind, pairs[a, b])
    judged = corrected(corrected(list(fresh.values()), "speed"), "score")
    found |= zip(fresh, judged, strict=True)
    ratios = {at: each.speed for at, each in found.items() if each.speed}
    if len(ratios) < len(found):
        return None
    ratios |= {(b, a): ratio.inverse for (a, b), ratio in ratios.items()}
    order = sorted(range(len(sides)), key=lambda n: -ratios[n, 0].estimate.value if n else -1)
    entries = (
        RankedEntry(
            sides[n],
            title_of(sides[n][0], kind),
            1 + sum(ratios[n, other].outcome == "slower" for other in order if other != n),
            ratios.get((n, order[-1])),
            ratios.get((n, below)),
        )
        for n, below in zip(order, [*order[1:], order[-1]], strict=True)
    )
    return SpeedRanking(kind, tuple(entries), tuple(found.values()))
