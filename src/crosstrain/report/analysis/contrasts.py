"""The one kind of comparison that the report makes, and which groups it makes it between."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from crosstrain import statistics
from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis import findings
from crosstrain.report.analysis.findings import Difference, Disagreement, Pair, Ratio
from crosstrain.report.analysis.groups import Group, group_by, varying
from crosstrain.report.analysis.notes import Caveat, Note
from crosstrain.study.baselines import baselines
from crosstrain.wording import counted

Kind = Literal["frameworks", "experiments", "sweeps", "scaling", "sources"]


@dataclass(frozen=True)
class Contrast:
    """The first group of each pair against the second, in speed and in the leading metric."""

    kind: Kind
    pairs: tuple[Pair, ...]
    speed: Ratio | None
    score: Difference | None
    overall: bool = False
    """Whether the pairs cover every experiment that ran in these conditions."""
    stock: "Contrast | None" = None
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
    def titles(self) -> tuple[str, str]:
        return title_of(self.first, self.kind), title_of(self.second, self.kind)

    @property
    def scope(self) -> str:
        """What the two sides have in common."""
        first = self.first
        if self.kind == "experiments":
            return first.framework_title
        where = experiments_title(first, len(self.pairs))
        if self.kind == "sources":
            return f"{where} · {first.framework_title}"
        return f"{where} ({first.qualifier})" if first.qualifier else where

    @property
    def faster_first(self) -> "Contrast":
        """Readers are shown every ratio this way round, so that none is under 1."""
        if not self.speed or self.speed.estimate.value >= 1:
            return self
        score = self.score and self.score.mapped(lambda change: -change)
        pairs = tuple((second, first) for first, second in self.pairs)
        return replace(self, pairs=pairs, speed=self.speed.inverse, score=score)

    @property
    def better(self) -> str | None:
        if not (self.score and self.score.clear):
            return None
        return self.titles[self.metric.sign * self.score.estimate.value < 0]

    @cached_property
    def disagreement(self) -> Disagreement | None:
        return findings.disagreement(*self.pairs[0]) if len(self.pairs) == 1 else None

    @property
    def notes(self) -> list[Note]:
        notes = [Caveat.PARITY_FAILED.note()] if self.parity_failed else []
        if self.jobs_differ:
            notes.append(Caveat.JOBS_DIFFER.note())
        notes += map(Caveat.CROSSES.note, self.crosses.values())
        if self.speed and self.speed.remark:
            notes.append(self.speed.remark)
        if self.speed and self.speed.marks:
            notes.append(Caveat.SPEED_MARKED.note(" and ".join(self.speed.marks)))
        if cached := sum(group.cached_features for group in self.pairs[0]):
            notes.append((Caveat.CACHED if cached == 2 else Caveat.ONE_SIDE_CACHED).note())
        if diverged := sum(group.diverged for pair in self.pairs for group in pair):
            notes.append(Caveat.WITHOUT_DIVERGED.note(counted(diverged, "diverged run")))
        for what, difference in (("speed", self.speed), (self.metric.title, self.score)):
            if difference and difference.experiments < len(self.pairs):
                notes.append(Caveat.PARTIAL.note(what, difference.experiments))
        return notes

    @property
    def crosses(self) -> dict[str, str]:
        """Each condition that differs, described as in `preset (stock against tuned)`."""
        first, second = self.first.conditions, self.second.conditions
        return {
            name: f"{name} ({getattr(first, name)} against {getattr(second, name)})"
            for name in varying([first, second])
        }

    @property
    def parity_failed(self) -> bool:
        return self.kind == "frameworks" and any(group.parity_failed for group in self.pairs[0])

    @property
    def jobs_differ(self) -> bool:
        return self.kind == "sources" and _jobs_differ(*self.pairs[0])


def contrast(kind: Kind, pairs: Sequence[Pair], split: str = "test") -> Contrast:
    """Compare each pair's first group with its second, on average over the pairs."""
    speed, score = findings.speed_ratio(pairs), findings.score_difference(pairs, split)
    return Contrast(kind, tuple(pairs), speed, score)


def corrected(family: Sequence[Contrast], *tested: Literal["speed", "score"]) -> list[Contrast]:
    """Apply Holm's correction to the `tested` differences, as one family of tests."""
    found = [(n, name, getattr(each, name)) for n, each in enumerate(family) for name in tested]
    tests = [(n, name, each) for n, name, each in found if each and each.p is not None]
    adjusted, result = statistics.holm([each.p for *_, each in tests]), list(family)
    for (n, name, each), p in zip(tests, adjusted, strict=True):
        change: dict[str, Any] = {name: replace(each, adjusted_p=p, family=len(tests))}
        result[n] = replace(result[n], **change)
    return result


def title_of(group: Group, kind: Kind) -> str:
    """Name a group by what tells it from the other side."""
    titles = {"frameworks": group.framework_title, "sources": group.source}
    return titles.get(kind, group.experiment_title)


def experiments_title(first: Group, count: int) -> str:
    several = f"{count:,} {first.conditions.preset} experiments"
    if first.is_twin:
        several = f"{count:,} experiments (stock)"
    return first.experiment_title if count == 1 else several


def compare_within(groups: Sequence[Group]) -> list[Contrast]:
    """A study's own comparisons: its frameworks, then its experiments."""
    overall, details = _overall_and_details("frameworks", _framework_pairs(groups))
    details += [contrast("experiments", [pair]) for pair in _experiment_pairs(groups)]
    details += [contrast("frameworks", [(each, each.original)]) for each in groups if each.original]
    return _corrected_with_stock(overall, details)


def compare_sources(groups: Sequence[Group], baseline: str) -> list[Contrast]:
    families = _overall_and_details("sources", _source_pairs(groups, baseline))
    return [each for family in families for each in corrected(family, "speed", "score")]


def _framework_pairs(groups: Sequence[Group]) -> Iterator[Pair]:
    for alike in group_by(groups, lambda group: group.experiment).values():
        by_framework = group_by(alike, lambda group: group.framework)
        for firsts, seconds in itertools.combinations(by_framework.values(), 2):
            yield from _closest(firsts, seconds)


def _experiment_pairs(groups: Sequence[Group]) -> Iterator[Pair]:
    for alike in group_by(groups, lambda group: group.framework).values():
        by_name = group_by(alike, lambda group: group.experiment)
        firsts = {name: each[0] for name, each in by_name.items()}
        parents = {name: each.extends for name, each in firsts.items() if each.extends}
        data = {name: each.record.keys.data for name, each in firsts.items()}
        configs = [each.record.config for each in firsts.values()]
        for name, base in baselines(configs, parents, data):
            yield from _closest(by_name[name], by_name[base])


def _source_pairs(groups: Sequence[Group], baseline: str) -> Iterator[Pair]:
    named = group_by(groups, lambda group: (group.source, group.experiment, group.framework))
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
            and not _jobs_differ(alike[0], each[0])
        )
        if match := named.get((baseline, experiment, framework)) or next(renamed, None):
            yield from _closest(alike, match)


def _closest(firsts: Sequence[Group], seconds: Sequence[Group]) -> list[Pair]:
    """Cross conditions only where nothing ran in the same ones."""
    pairs = list(itertools.product(firsts, seconds))
    return [pair for pair in pairs if pair[0].conditions == pair[1].conditions] or pairs


def _jobs_differ(first: Group, second: Group) -> bool:
    jobs = {run.record.keys.job for run in first.runs}
    return jobs.isdisjoint(run.record.keys.job for run in second.runs)


def _overall_and_details(kind: Kind, pairs: Iterator[Pair]) -> list[list[Contrast]]:
    def alike(pair: Pair) -> tuple[object, ...]:
        sides = [(g.source, g.framework, g.conditions, g.cached_features, g.metric) for g in pair]
        failed = any(group.parity_failed for group in pair)
        return *sides, failed, kind == "sources" and _jobs_differ(*pair)

    sets = group_by(pairs, alike).values()
    overall = [replace(contrast(kind, each), overall=True) for each in sets]
    return [overall, [contrast(kind, [pair]) for each in sets if len(each) > 1 for pair in each]]


def _under_stock(comparison: Contrast) -> tuple[Pair, ...]:
    """Give the pairs under `stock`, or none unless all have one. An original stays itself."""
    sides = [(a.stock, b if b.is_original else b.stock) for a, b in comparison.pairs]
    pairs = tuple((a, b) for a, b in sides if a and b)
    return pairs if comparison.kind == "frameworks" and len(pairs) == len(sides) else ()


def _corrected_with_stock(*families: Sequence[Contrast]) -> list[Contrast]:
    """A `stock` ratio that the study lacks is tested in the family of its `tuned` one."""
    known = {each.pairs for family in families for each in family}
    own: list[Contrast] = []
    by_pairs: dict[tuple[Pair, ...], Contrast] = {}
    for family in families:
        wanted = dict.fromkeys(p for p in map(_under_stock, family) if p and p not in known)
        added = (replace(contrast("frameworks", pairs), score=None) for pairs in wanted)
        judged = corrected([*family, *added], "speed", "score")
        own += judged[: len(family)]
        by_pairs |= {each.pairs: each for each in judged}
    stocks = (by_pairs.get(_under_stock(each)) for each in own)
    return [
        replace(each, stock=stock) if stock and stock.speed else each
        for each, stock in zip(own, stocks, strict=True)
    ]
