"""Set several results folders side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from crosstrain import statistics
from crosstrain.errors import CrosstrainError
from crosstrain.files import write_atomically
from crosstrain.report.analysis import Analysis, analyse
from crosstrain.report.analysis.comparisons import Comparison
from crosstrain.report.analysis.groups import gather
from crosstrain.report.measures import percent
from crosstrain.report.render.cautions import cautions
from crosstrain.report.render.page import render_page
from crosstrain.report.render.verdict import verdict
from crosstrain.report.runs import read_source
from crosstrain.report.terminal import plain, print_verdict
from crosstrain.results.layout import Results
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
    """This is the gain as a share of the old value, so a loss is negative."""
    higher_is_better: bool = True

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
    obstacles = list(_unmatched(analysis))
    for comparison in analysis.comparisons:
        new, old = comparison.pairs[0]
        single = len(comparison.pairs) == 1
        if comparison.jobs_differ:
            if single:
                obstacles.append(f"{new.label} is not the same job as in {old.source}")
            continue
        changes += _changes(comparison)
        if single:
            survived = {run.id.seed for run in old.finished}
            lost = [str(r.id.seed) for r in new.runs if r.diverged and r.id.seed in survived]
            if lost:
                regressions.append(f"{new.label} now diverges (seed {listed(lost)})")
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
    speed, score, metric = comparison.speed, comparison.score, comparison.metric
    if speed and speed.p is not None:
        yield _Change(name, "speed", statistics.mapped(speed.estimate, lambda ratio: ratio - 1))
    if score and score.p is not None:
        scores = [
            old.estimates[metric.name].value for _, old in pairs if metric.name in old.estimates
        ]
        if before := statistics.mean(scores).value:
            relative = statistics.mapped(
                score.estimate, lambda change: metric.sign * change / abs(before)
            )
            yield _Change(name, metric.title, relative, metric.higher_is_better)


def _obstacles(comparison: Comparison) -> Iterator[str]:
    name, speed, score = comparison.first.label, comparison.speed, comparison.score
    if score and score.p is None:
        yield f"{name} needs at least two seeds on each side"
    elif speed and speed.p is None and "profiled" not in speed.marks:
        yield f"{name} has too few runs that were not {' or '.join(speed.marks) or 'marked'}"


def compare(paths: Sequence[Path], output: Path, limit_percent: float | None) -> int:
    """The first path is the baseline. Returns the exit status."""
    found = [_find_results(path) for path in paths]
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise CrosstrainError(f"--output {output}: expected the name of an .html file")
    if any(output.resolve() == results.report.resolve() for results in found):
        raise CrosstrainError(f"--output {output}: that is a study's own report; choose another")
    labels = _labels([results.folder for results in found])
    analysis = analyse([read_source(*each) for each in zip(found, labels, strict=True)])
    gate = None if limit_percent is None else judge(analysis, limit_percent)
    outcome = _outcome(gate, limit_percent) if gate else []
    sentences, warnings = verdict(analysis), cautions(analysis)
    failed = outcome if gate and gate.status else []
    write_atomically(output, render_page(analysis, sentences, failed + warnings))

    console = Console(highlight=False)
    print_verdict(console, list(map(str, sentences)), warnings)
    for line in outcome:
        console.print(plain(console, line, "bold red" if failed else ""), soft_wrap=True)
    console.print(plain(console, f"Report: {output}"), soft_wrap=True)
    return gate.status if gate else 0


def _outcome(gate: Gate, limit_percent: float | None) -> list[str]:
    lines = [
        *(f"Regression: {each}." for each in gate.regressions),
        *(f"Cannot judge: {each}." for each in gate.obstacles),
        *(f"Within the noise, so add seeds to be sure: {each}." for each in gate.doubts),
    ]
    return (
        lines if gate.status else [*lines, f"No clear regression of more than {limit_percent:g}%."]
    )


def _find_results(path: Path) -> Results:
    """Accepts a study's results folder, a file in it, or a folder that holds just one."""
    if not path.exists():
        raise CrosstrainError(f"{path}: no such folder")
    given = Results(path if path.is_dir() else path.parent)
    if given.index.is_file():
        return given
    name = given.index.name
    inside = sorted([*path.glob(f"*/{name}"), *path.glob(f"results/*/{name}")])
    if len(inside) == 1:
        return Results(inside[0].parent)
    if inside:
        choices = ", ".join(str(index.parent) for index in inside[:10])
        raise CrosstrainError(f"{path}: holds several studies; name one of {choices}")
    raise CrosstrainError(
        f"{path}: holds no {name}; give a results folder, such as results/<study>"
    )


def _labels(folders: Sequence[Path]) -> list[str]:
    """The one folder name, or else the part of each path, that tells them apart."""
    parts = [folder.resolve().parts for folder in folders]
    for end in (0, -1):
        while all(len(each) > 1 for each in parts) and len({each[end] for each in parts}) == 1:
            parts = [each[1:] if end == 0 else each[:-1] for each in parts]
    shorter = ([each[end] for each in parts] for end in (0, -1))
    whole = [str(Path(*each)) for each in parts]
    names = next((names for names in shorter if len(set(names)) == len(names)), whole)
    return [
        f"{name} ({position})" if names.count(name) > 1 else name
        for position, name in enumerate(names, 1)
    ]
