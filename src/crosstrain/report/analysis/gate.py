"""`compare --fail-on-regression`: fail on a loss that is both large enough and beyond the noise."""

from collections.abc import Iterator
from dataclasses import dataclass

from crosstrain.report.analysis import Analysis, statistics
from crosstrain.report.analysis.comparisons import Comparison
from crosstrain.report.analysis.groups import gather
from crosstrain.report.analysis.statistics import ALPHA, Estimate
from crosstrain.report.measures import percent
from crosstrain.wording import listed


@dataclass(frozen=True)
class Gate:
    regressions: tuple[str, ...]
    obstacles: tuple[str, ...]
    """Why a comparison could not be judged. A gate that cannot fail must not pass."""
    doubts: tuple[str, ...]
    """Losses past the limit that the noise could explain."""

    @property
    def status(self) -> int:
        return 1 if self.regressions else 2 if self.obstacles else 0


@dataclass(frozen=True)
class _Change:
    name: str
    what: str
    relative: Estimate
    """New less old, over old."""

    @property
    def p(self) -> float:
        """One-sided: only a loss counts."""
        assert self.relative.p is not None
        return self.relative.p / 2 if self.relative.value < 0 else 1 - self.relative.p / 2

    def __str__(self) -> str:
        assert self.relative.interval
        high, low = (percent(-end) for end in self.relative.interval)
        loss = percent(-self.relative.value)
        return f"{self.name} lost {loss}% of its {self.what} (95% interval {low}% to {high}%)"


def judge(analysis: Analysis, limit_percent: float) -> Gate:
    regressions: list[str] = []
    doubts: list[str] = []
    changes: list[_Change] = []
    obstacles = list(_unmatched(analysis))
    for comparison in analysis.comparisons:
        new, old = comparison.pairs[0]
        single = len(comparison.pairs) == 1
        if comparison.jobs_differ:
            obstacles += [f"{new.label} is not the same job as in {old.source}"] * single
            continue
        changes += _changes(comparison)
        if single:
            survived = {run.id.seed for run in old.finished}
            lost = [str(r.id.seed) for r in new.runs if r.diverged and r.id.seed in survived]
            regressions += [f"{new.label} now diverges (seed {listed(lost)})"] * bool(lost)
            obstacles += _obstacles(comparison)
    for family in gather(changes, lambda change: change.what).values():
        for change, p in zip(family, statistics.holm([each.p for each in family]), strict=True):
            if -change.relative.value * 100 > limit_percent:
                (regressions if p < ALPHA else doubts).append(str(change))
    if not (changes or obstacles or regressions):
        obstacles.append("no run finished on both sides")
    return Gate(tuple(regressions), tuple(obstacles), tuple(doubts))


def _unmatched(analysis: Analysis) -> Iterator[str]:
    matched = {each.first.source for each in analysis.comparisons}
    baseline, *others = (source.label for source in analysis.sources)
    for label in others:
        if label not in matched:
            yield f"{label} has no experiment in common with {baseline}"


def _changes(comparison: Comparison) -> Iterator[_Change]:
    new, pairs = comparison.first, comparison.pairs
    name = new.label
    if len(pairs) > 1:
        name = f"{new.source} · {new.variant}, over its {len(pairs):,} experiments,"
    speed, accuracy = comparison.speed, comparison.accuracy
    if speed and speed.p is not None:
        yield _Change(name, "speed", statistics.mapped(speed.estimate, lambda ratio: ratio - 1))
    if accuracy and accuracy.p is not None:
        scores = [old.estimates["accuracy"].value for _, old in pairs if old.finished]
        if before := statistics.mean(scores).value:
            relative = statistics.mapped(accuracy.estimate, lambda change: change / before)
            yield _Change(name, "accuracy", relative)


def _obstacles(comparison: Comparison) -> Iterator[str]:
    name, speed, accuracy = comparison.first.label, comparison.speed, comparison.accuracy
    if accuracy and accuracy.p is None:
        yield f"{name} needs at least two seeds on each side"
    elif speed and speed.p is None and "profiled" not in speed.marks:
        yield f"{name} has too few runs that were not {' or '.join(speed.marks) or 'marked'}"
