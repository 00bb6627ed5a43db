"""Set several results folders side by side."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from rich.console import Console

from crosstrain.errors import CrosstrainError
from crosstrain.files import write_atomically
from crosstrain.report.analysis import analyse
from crosstrain.report.gate import describe, judge
from crosstrain.report.render.cautions import cautions
from crosstrain.report.render.figures import plan_figures
from crosstrain.report.render.page import render_page
from crosstrain.report.render.summary import comparison_json, opening
from crosstrain.report.render.table import as_csv
from crosstrain.report.render.tables import overview
from crosstrain.report.render.verdict import verdict
from crosstrain.report.runs import Source, find_results, read_source
from crosstrain.report.terminal import plain, print_opening
from crosstrain.results.layout import Results
from crosstrain.results.records import RunRecord
from crosstrain.wording import listed


def compare(paths: Sequence[Path], output: Path, limit_percent: float | None) -> int:
    """Compare the results with those of the first path, and return the exit status."""
    found = [find_results(path) for path in paths]
    files = _files_for(output, found)
    sources = [read_source(results) for results in found]
    labels = _labels(sources, [results.folder for results in found])
    analysis = analyse([replace(each, label=x) for each, x in zip(sources, labels, strict=True)])
    gate = None if limit_percent is None else judge(analysis, limit_percent)
    outcome = describe(gate, limit_percent) if gate else []
    said, warnings = verdict(analysis), [*_copies(sources, paths), *cautions(analysis)]
    failed = outcome if gate and gate.status else []
    limit = {"limit_percent": limit_percent}
    judged = asdict(gate) | limit | {"status": gate.status} if gate else None
    contents = (
        render_page(analysis, said, failed + warnings, plan_figures(analysis)),
        as_csv(overview(analysis)),
        comparison_json(analysis, said, warnings, judged),
    )
    for file, content in zip(files, contents, strict=True):
        write_atomically(file, content)

    console = Console(highlight=False)
    print_opening(console, opening(analysis, said, warnings))
    for line in outcome:
        console.print(plain(console, line, "bold red" if failed else ""), soft_wrap=True)
    console.print(plain(console, f"Report: {output}"), soft_wrap=True)
    return gate.status if gate else 0


def _copies(sources: Sequence[Source], paths: Sequence[Path]) -> Iterator[str]:
    """Results that were copied, or pulled and not run again, always come out equal."""
    contents = [([(r.record, r.evaluation) for r in each.runs], each.rounds) for each in sources]
    for position, content in enumerate(contents):
        if (first := contents.index(content)) < position:
            yield (
                f"{paths[first]} and {paths[position]} hold the very same runs, so this compares "
                "nothing. To measure another machine, run the study on it with --fresh."
            )


def _files_for(output: Path, found: Sequence[Results]) -> list[Path]:
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise CrosstrainError(f"--output {output}: expected the name of an .html file")
    files = [output, output.with_suffix(".csv"), output.with_suffix(".json")]
    for results in found:
        own = [results.report, results.summary, results.index, results.runs_table, results.curves]
        own += [results.parity_table, results.timing_table]
        if {each.resolve() for each in own} & {each.resolve() for each in files}:
            raise CrosstrainError(
                f"--output {output}: that would replace part of a study's own report"
            )
    return files


def _labels(sources: Sequence[Source], folders: Sequence[Path]) -> list[str]:
    """Name the sources by what differs: hardware, frameworks' versions, or else folders."""

    def named(name: Callable[[RunRecord], str]) -> list[str]:
        return [listed(sorted({name(run.record) for run in each.runs})) for each in sources]

    hardware = named(lambda record: record.machine.hardware)
    versions = named(lambda record: f"{record.backend} {record.versions.get(record.backend, '')}")
    for names in (hardware, versions):
        if len(set(names)) == len(names) and all(names):
            return names
    places = _by_folder(folders)
    if len(set(hardware)) == 1:
        return places
    return [
        f"{n} ({p})" if hardware.count(n) > 1 else n or p
        for n, p in zip(hardware, places, strict=True)
    ]


def _by_folder(folders: Sequence[Path]) -> list[str]:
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
