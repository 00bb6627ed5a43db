"""Judge whether results have regressed from a baseline's, by more than a limit and the noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from crosstrain import statistics
from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.contrasts import Contrast
from crosstrain.report.analysis.findings import allowed_error
from crosstrain.report.analysis.groups import group_by
from crosstrain.report.measures import percent
from crosstrain.statistics import ALPHA, Estimate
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
    """The gain as a share of the old value, so a loss is negative."""
    higher_is_better: bool = True
    is_past: bool = False
    """A speed's least loss, drift aside, exceeds the limit by more than the timing's error."""
    must_be_past: bool = False

    @property
    def p(self) -> float:
        """One-sided: only a loss counts."""
        assert self.relative.p is not None
        return self.relative.p / 2 if self.relative.value < 0 else 1 - self.relative.p / 2

    def __str__(self) -> str:
        assert self.relative.interval
        high, low = (percent(-end) for end in self.relative.interval)
        loss = percent(-self.relative.value)
        how = f"lost {loss}% of its" if self.higher_is_better else f"rose by {loss}% in"
        return f"{self.name} {how} {self.what} (95% interval {low}% to {high}%)"


def judge(analysis: Analysis, limit_percent: float) -> Gate:
    regressions: list[str] = []
    doubts: list[str] = []
    changes: list[_Change] = []
    obstacles = [f"{run.id} of {source.label} is unproven" for source, run in analysis.unproven]
    baseline, *others = analysis.sources
    for source in others:
        if not any(each.first.source == source.label for each in analysis.comparisons):
            obstacles.append(f"{source.label} has no experiment in common with {baseline.label}")
    for comparison in analysis.comparisons:
        new, old = comparison.pairs[0]
        single = len(comparison.pairs) == 1
        if comparison.jobs_differ:
            if single:
                obstacles.append(f"{new.label} is not the same job as in {old.source}")
            continue
        changes += _changes(comparison, limit_percent / 100)
        if single:
            survived = {run.id.seed for run in old.finished}
            lost = [str(r.id.seed) for r in new.runs if r.diverged and r.id.seed in survived]
            if lost:
                regressions.append(f"{new.label} now diverges (seed {listed(lost)})")
            if not lost and new.metric.name in new.not_finite.keys() - old.not_finite.keys():
                regressions.append(f"{new.label} now has a {new.metric.title} that is not finite")
            obstacles += _obstacles(comparison)
    for family in group_by(changes, lambda change: change.what).values():
        for change, p in zip(family, statistics.holm([each.p for each in family]), strict=True):
            if -change.relative.value * 100 > limit_percent:
                if p < ALPHA and (change.is_past or not change.must_be_past):
                    regressions.append(str(change))
                elif change.is_past:
                    obstacles.append(f"{change}, which the machine's drift could explain")
                else:
                    doubts.append(str(change))
    for each in others:
        regressions += [f"{each.label} fails its check of {c.check}" for c in each.failed_checks]
    if not (changes or obstacles or regressions):
        obstacles.append("no run finished on both sides")
    return Gate(tuple(regressions), tuple(obstacles), tuple(doubts))


def _changes(comparison: Contrast, limit: float) -> Iterator[_Change]:
    new, pairs = comparison.first, comparison.pairs
    name = new.label
    if len(pairs) > 1:
        name = f"{new.source} · {new.variant}, over its {len(pairs):,} experiments,"
    speed, score, metric = comparison.speed, comparison.score, comparison.metric
    if speed and speed.p is not None and speed.estimate.interval:
        gain = statistics.mapped(speed.estimate, lambda ratio: ratio - 1)
        least_loss = 1 - speed.estimate.interval[1] / math.exp(speed.drift)
        is_past = least_loss > limit + allowed_error(new)
        # A folder's launches all lie within a few minutes, as its seeds do not.
        yield _Change(name, "speed", gain, is_past=is_past, must_be_past=speed.basis == "rounds")
    if score and score.p is not None:
        scores = filter(None, (old.estimates.get(metric.name) for _, old in pairs))
        if before := statistics.mean([each.value for each in scores]).value:
            gain = statistics.mapped(score.estimate, lambda gap: metric.sign * gap / abs(before))
            yield _Change(name, metric.title, gain, metric.higher_is_better)


def _obstacles(comparison: Contrast) -> Iterator[str]:
    name, speed, score = comparison.first.label, comparison.speed, comparison.score
    # A benchmark trains on noise, so it has one seed, and no score that could regress.
    if score and score.p is None and not comparison.first.folder.index.benchmark:
        yield f"{name} needs at least two seeds on each side"
    elif speed and speed.p is None and "profiled" not in speed.marks:
        yield f"{name} has too few runs that were not {' or '.join(speed.marks) or 'marked'}"


def describe(gate: Gate, limit_percent: float | None) -> list[str]:
    lines = [
        *(f"Regression: {each}." for each in gate.regressions),
        *(f"Cannot judge: {each}." for each in gate.obstacles),
        *(f"Within the noise, so measure more to be sure: {each}." for each in gate.doubts),
    ]
    if not gate.status:
        lines.append(f"No clear regression of more than {limit_percent:g}%.")
    return lines
