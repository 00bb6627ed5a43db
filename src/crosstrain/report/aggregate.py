"""Turn a study's runs into its tables, figures and report."""

import re
from pathlib import Path

from crosstrain.files import remove, remove_partials, write_atomically
from crosstrain.objectives.metrics import SHARES
from crosstrain.report.analysis import analyse
from crosstrain.report.render.cautions import cautions
from crosstrain.report.render.figures import as_svg, plan_figures
from crosstrain.report.render.page import render_page
from crosstrain.report.render.summary import summary_json
from crosstrain.report.render.tables import as_csv, as_latex, as_markdown, paper_tables
from crosstrain.report.render.verdict import verdict
from crosstrain.report.runs import read_source
from crosstrain.report.sheets import curves_csv, runs_csv
from crosstrain.results.layout import Results

_TABLE_FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
# A user's own files in these folders, such as a PDF made from a figure, are left alone.
_OURS = {
    "tables": r"(results|scores|speed|time|comparisons|sweeps|scaling|parity)\.(csv|md|tex)",
    "figures": r"(throughput|{leads}|time|scaling|({leads}|loss)-by-(steps|seconds)"
    r"|(sweep|confusion)[-\d]+)\.svg",
}


def write_report(results: Results) -> list[Path]:
    """Return every file that was written. Nothing is written if a run's files cannot be read."""
    source = read_source(results)
    analysis = analyse([source])
    sentences, warnings = verdict(analysis), cautions(analysis)
    files = {
        results.runs_table: runs_csv(source.runs),
        results.curves: curves_csv(source.runs),
        results.summary: summary_json(analysis, sentences, warnings),
        results.report: render_page(analysis, sentences, warnings),
    }
    for table in paper_tables(analysis):
        for suffix, form in _TABLE_FORMATS.items():
            files[results.folder / "tables" / f"{table.name}.{suffix}"] = form(table)
    for chart in plan_figures(analysis):
        files[results.folder / "figures" / f"{chart.name}.svg"] = as_svg(chart)
    for path, content in files.items():
        write_atomically(path, content)
    leads = "|".join(re.escape(each.name) for each in (SHARES[0], *analysis.leads))
    for folder, pattern in _OURS.items():
        remove_partials(results.folder / folder)
        for path in (results.folder / folder).glob("*"):
            if path not in files and re.fullmatch(pattern.format(leads=leads), path.name):
                remove(path)
    return list(files)
