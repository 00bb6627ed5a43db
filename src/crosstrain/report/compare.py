"""Set several results folders side by side."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from crosstrain.errors import CrosstrainError
from crosstrain.files import write_atomically
from crosstrain.report.analysis import analyse
from crosstrain.report.analysis.gate import Gate, judge
from crosstrain.report.render.cautions import cautions
from crosstrain.report.render.page import render_page
from crosstrain.report.render.verdict import verdict
from crosstrain.report.runs import read_source
from crosstrain.report.terminal import plain, print_verdict
from crosstrain.results.layout import Results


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
    return [
        *(f"Regression: {each}." for each in gate.regressions),
        *(f"Cannot judge: {each}." for each in gate.obstacles),
        *(f"Within the noise, so add seeds to be sure: {each}." for each in gate.doubts),
        *[f"No clear regression of more than {limit_percent:g}%."] * (not gate.status),
    ]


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
