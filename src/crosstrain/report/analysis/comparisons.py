"""Which groups are set against which."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

from crosstrain import statistics
from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis.findings import (
    Disagreement,
    Finding,
    Pair,
    Ratio,
    corrected,
    disagreement,
    score_difference,
    speed_ratio,
)
from crosstrain.report.analysis.groups import CACHED_NOTE, Group, gather, varying
from crosstrain.study.baselines import baselines
from crosstrain.wording import counted

Kind = Literal["frameworks", "experiments", "sources"]


@dataclass(frozen=True)
class Comparison:
    """The first of each pair against the second."""

    kind: Kind
    pairs: tuple[Pair, ...]
    speed: Ratio | None
    score: Finding | None
    """This is the difference in the leading metric, on the test split."""
    overall: bool = False
    """It covers every experiment that ran in these conditions."""
    stock: "Comparison | None" = None
    """For frameworks under `tuned`, the same pairs under `stock`."""

    @property
    def first(self) -> Group:
        return self.pairs[0][0]

    @property
    def second(self) -> Group:
        return self.pairs[0][1]

    @property
    def metric(self) -> Metric:
        return self.first.metric

    @property
    def names(self) -> tuple[str, str]:
        name = {"frameworks": "framework", "experiments": "experiment", "sources": "source"}
        return getattr(self.first, name[self.kind]), getattr(self.second, name[self.kind])

    @property
    def titles(self) -> tuple[str, str]:
        return title_of(self.first, self.kind), title_of(self.second, self.kind)

    @property
    def scope(self) -> str:
        """Say what the two sides have in common."""
        first = self.first
        if self.kind == "experiments":
            return first.framework_title
        where = experiments_title(first, len(self.pairs))
        if self.kind == "sources":
            return f"{where} · {first.framework_title}"
        return f"{where} ({first.qualifier})" if first.qualifier else where

    @property
    def faster_first(self) -> "Comparison":
        """Readers are shown every ratio this way round, so that none is under 1."""
        if not self.speed or self.speed.estimate.value >= 1:
            return self
        score = self.score and replace(
            self.score,
            estimate=statistics.mapped(self.score.estimate, lambda change: -change),
            by_seed=tuple(-each for each in self.score.by_seed),
        )
        pairs = tuple((second, first) for first, second in self.pairs)
        return replace(self, pairs=pairs, speed=self.speed.inverse, score=score)

    @property
    def better(self) -> str | None:
        if not (self.score and self.score.clear):
            return None
        return self.titles[self.metric.sign * self.score.estimate.value < 0]

    @cached_property
    def disagreement(self) -> Disagreement | None:
        return disagreement(*self.pairs[0]) if len(self.pairs) == 1 else None

    @property
    def notes(self) -> list[str]:
        notes = ["parity failed"] if self.parity_failed else []
        if self.jobs_differ:
            notes.append("the jobs differ")
        notes += [f"crosses {condition}" for condition in self.crosses]
        if self.speed and self.speed.remark:
            notes.append(self.speed.remark)
        if self.speed and self.speed.marks:
            notes.append(f"speed includes {' and '.join(self.speed.marks)} runs")
        cached = sum(group.cached_features for group in self.pairs[0])
        if cached == 1:
            notes.append("only one side used cached features, so speed is not compared")
        if cached == 2:
            notes.append(CACHED_NOTE)
        if diverged := sum(group.diverged for pair in self.pairs for group in pair):
            notes.append(f"leaves out {counted(diverged, 'diverged run')}")
        for what, finding in (("speed", self.speed), (self.metric.title, self.score)):
            if finding and finding.experiments < len(self.pairs):
                notes.append(f"{what} covers the {finding.experiments:,} measured in full")
        return notes

    @property
    def crosses(self) -> list[str]:
        """Name each condition that differs, as in `preset (stock against tuned)`."""
        first, second = self.first.conditions, self.second.conditions
        return [
            f"{name} ({getattr(first, name)} against {getattr(second, name)})"
            for name in varying([first, second])
        ]

    @property
    def parity_failed(self) -> bool:
        return self.kind == "frameworks" and _parity_failed(self.pairs[0])

    @property
    def jobs_differ(self) -> bool:
        return self.kind == "sources" and _jobs_differ(self.pairs[0])


def title_of(group: Group, kind: Kind) -> str:
    """Name a group by what tells it from the other side."""
    titles = {"frameworks": group.framework_title, "experiments": group.experiment_title}
    return titles.get(kind, group.source)


def experiments_title(first: Group, count: int) -> str:
    several = f"{count:,} {first.conditions.preset} experiments"
    if first.is_twin:
        several = f"{count:,} experiments (stock)"
    return first.experiment_title if count == 1 else several


def compare_within(groups: Sequence[Group]) -> list[Comparison]:
    """A study's own comparisons: its frameworks, then its experiments."""
    overall, details = _overall_and_details("frameworks", list(_framework_pairs(groups)))
    details += [compare_pairs("experiments", [pair]) for pair in _experiment_pairs(groups)]
    details += [
        compare_pairs("frameworks", [(each, each.original)]) for each in groups if each.original
    ]
    return _corrected_with_stock(overall, details)


def compare_sources(groups: Sequence[Group], baseline: str) -> list[Comparison]:
    overall, details = _overall_and_details("sources", list(_source_pairs(groups, baseline)))
    return _corrected(overall) + _corrected(details)


def _framework_pairs(groups: Sequence[Group]) -> Iterator[Pair]:
    for alike in gather(groups, lambda group: group.experiment).values():
        by_framework = gather(alike, lambda group: group.framework)
        for firsts, seconds in itertools.combinations(by_framework.values(), 2):
            yield from _closest(firsts, seconds)


def _experiment_pairs(groups: Sequence[Group]) -> Iterator[Pair]:
    for alike in gather(groups, lambda group: group.framework).values():
        by_name = gather(alike, lambda group: group.experiment)
        firsts = {name: each[0] for name, each in by_name.items()}
        parents = {name: each.extends for name, each in firsts.items() if each.extends}
        data = {name: each.record.keys.data for name, each in firsts.items()}
        for name, base in baselines(
            [each.record.config for each in firsts.values()], parents, data
        ):
            yield from _closest(by_name[name], by_name[base])


def _source_pairs(groups: Sequence[Group], baseline: str) -> Iterator[Pair]:
    named = gather(groups, lambda group: (group.source, group.experiment, group.framework))
    old = [alike for (source, *_), alike in named.items() if source == baseline]
    for (source, experiment, framework), alike in named.items():
        if source == baseline:
            continue
        # Failing the name, the same job on the same backend: a renamed experiment or version.
        renamed = (
            each
            for each in old
            if (source, each[0].experiment, each[0].framework) not in named
            and each[0].record.backend == alike[0].record.backend
            and each[0].conditions.preset == alike[0].conditions.preset
            and not _jobs_differ((alike[0], each[0]))
        )
        if match := named.get((baseline, experiment, framework)) or next(renamed, None):
            yield from _closest(alike, match)


def _closest(firsts: Sequence[Group], seconds: Sequence[Group]) -> list[Pair]:
    """Cross conditions only where nothing ran in the same ones."""
    pairs = list(itertools.product(firsts, seconds))
    return [pair for pair in pairs if pair[0].conditions == pair[1].conditions] or pairs


def _parity_failed(pair: Pair) -> bool:
    return any(group.parity_failed for group in pair)


def _jobs_differ(pair: Pair) -> bool:
    first, second = ({run.record.keys.job for run in group.runs} for group in pair)
    return first.isdisjoint(second)


def _overall_and_details(
    kind: Kind, pairs: Sequence[Pair]
) -> tuple[list[Comparison], list[Comparison]]:
    def alike(pair: Pair) -> tuple[object, ...]:
        sides = [(g.source, g.framework, g.conditions, g.cached_features, g.metric) for g in pair]
        return (*sides, _parity_failed(pair), kind == "sources" and _jobs_differ(pair))

    sets = gather(pairs, alike).values()
    overall = [replace(compare_pairs(kind, each), overall=True) for each in sets]
    details = [compare_pairs(kind, [pair]) for each in sets if len(each) > 1 for pair in each]
    return overall, details


def compare_pairs(kind: Kind, pairs: Sequence[Pair]) -> Comparison:
    return Comparison(kind, tuple(pairs), speed_ratio(pairs), score_difference(pairs))


def _under_stock(comparison: Comparison) -> tuple[Pair, ...]:
    """Give its pairs under `stock`, or none unless all have one. An original stays itself."""
    sides = [(a.stock, b if b.is_original else b.stock) for a, b in comparison.pairs]
    pairs = tuple((a, b) for a, b in sides if a and b)
    return pairs if comparison.kind == "frameworks" and len(pairs) == len(sides) else ()


def _corrected_with_stock(*families: Sequence[Comparison]) -> list[Comparison]:
    """A `stock` ratio that the study lacks is tested in the family of its `tuned` one."""
    known = {each.pairs for family in families for each in family}
    own: list[Comparison] = []
    by_pairs: dict[tuple[Pair, ...], Comparison] = {}
    for family in families:
        wanted = dict.fromkeys(p for p in map(_under_stock, family) if p and p not in known)
        added = (Comparison("frameworks", pairs, speed_ratio(pairs), None) for pairs in wanted)
        judged = _corrected([*family, *added])
        own += judged[: len(family)]
        by_pairs |= {each.pairs: each for each in judged}
    stocks = (by_pairs.get(_under_stock(each)) for each in own)
    return [
        replace(each, stock=stock) if stock and stock.speed else each
        for each, stock in zip(own, stocks, strict=True)
    ]


def _corrected(family: Sequence[Comparison]) -> list[Comparison]:
    found = corrected([finding for each in family for finding in (each.speed, each.score)])
    return [
        replace(each, speed=cast(Ratio | None, speed), score=score)
        for each, speed, score in zip(family, found[::2], found[1::2], strict=True)
    ]
