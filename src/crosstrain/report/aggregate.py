"""Turn a study's runs into its tables, figures and report."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import vl_convert

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.files import remove, remove_partials, write_atomically
from crosstrain.objectives.metrics import LOSS, PERPLEXITY, RMSE, SHARES
from crosstrain.report.analysis import analyse
from crosstrain.report.metrics import TEST_LOSS
from crosstrain.report.render.cautions import cautions
from crosstrain.report.render.figures import plan_figures
from crosstrain.report.render.latex import as_latex
from crosstrain.report.render.page import render_page
from crosstrain.report.render.summary import summary_json
from crosstrain.report.render.table import as_csv, as_markdown
from crosstrain.report.render.tables import PAPER_TABLES, paper_tables
from crosstrain.report.render.verdict import verdict
from crosstrain.report.runs import Source, read_source
from crosstrain.report.sheets import curves_csv, runs_csv
from crosstrain.results.layout import Results
from crosstrain.results.records import ORIGINAL
from crosstrain.timing.table import write_timing_table

_TABLE_FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
# A user's own files in these folders are left alone.
_OURS = {
    "tables": rf"({'|'.join(PAPER_TABLES)})\.(csv|md|tex)",
    "figures": r"(throughput|operations|time|scaling|({leads})(-by-(steps|seconds))?(-\d+)?"
    r"|(sweep|confusion|predictions)[-\d]+)\.(svg|pdf)",
}


def write_report(results: Results, names: Mapping[str, str] | None = None) -> list[Path]:
    """Return the files that DVC tracks. Nothing is written if a run's files cannot be read."""
    source = _named(read_source(results), names or {})
    analysis = analyse([source])
    said, warnings, figures = verdict(analysis), cautions(analysis), plan_figures(analysis)
    files: dict[Path, str | bytes] = {
        results.runs_table: runs_csv(source),
        results.curves: curves_csv(source.runs),
        results.summary: summary_json(analysis, said, warnings),
        results.report: render_page(analysis, said, warnings, figures),
    }
    for table in paper_tables(analysis):
        for suffix, form in _TABLE_FORMATS.items():
            files[results.folder / "tables" / f"{table.name}.{suffix}"] = form(table)
    for chart in figures:
        svg, drawn = results.folder / "figures" / f"{chart.name}.svg", figures.svg(chart)
        # In this order, so that no old PDF ever stands beside a new SVG.
        files[svg.with_suffix(".pdf")], files[svg] = _pdf_of(drawn, svg), drawn
    usual = (each.name for each in (SHARES[0], PERPLEXITY, RMSE, LOSS, TEST_LOSS, *analysis.leads))
    leads = "|".join(map(re.escape, [*usual, *_earlier_leads(results)]))
    for path, content in files.items():
        write_atomically(path, content)
    write_timing_table(results)
    for folder, pattern in _OURS.items():
        remove_partials(results.folder / folder)
        for path in (results.folder / folder).glob("*"):
            if path not in files and re.fullmatch(pattern.format(leads=leads), path.name):
                remove(path)
    return list(files)


def _earlier_leads(results: Results) -> list[str]:
    """The figures of a metric that has left the study are known by the last curves.csv."""
    with suppress(OSError), results.curves.open(errors="replace") as file:
        return re.findall(r",val_(\w+)", file.readline())
    return []


def _pdf_of(drawn: str, svg: Path) -> bytes:
    """A PDF's bytes differ each time, which DVC would see, so one that is current is kept."""
    with suppress(OSError):
        earlier = svg.with_suffix(".pdf").read_bytes()
        if svg.read_bytes() == drawn.encode() and earlier.endswith(b"%%EOF"):
            return earlier
    return vl_convert.svg_to_pdf(drawn)


def _named(source: Source, names: Mapping[str, str]) -> Source:
    known = {ORIGINAL: None}
    for run in source.runs:
        known |= dict.fromkeys((run.id.framework, run.id.experiment, run.record.config.declared_as))
    for name in names:
        if name not in known:
            raise CrosstrainError(f'--name: "{name}" is not in this study; {suggest(name, known)}')
    titles = source.index.display_names | dict(names)
    return replace(source, index=source.index.model_copy(update={"display_names": titles}))
