"""Turn a study's runs into its tables, figures and report."""

import html
from pathlib import Path

from crosstrain.files import write_atomically
from crosstrain.report.groups import group_runs
from crosstrain.report.runs import read_source
from crosstrain.report.sheets import curves_csv, runs_csv
from crosstrain.report.summary import summary_json
from crosstrain.study.layout import Results


def write_report(results: Results) -> list[Path]:
    """Returns every file that it wrote."""
    source = read_source(results)
    summary = summary_json(group_runs([source]))
    files = {
        results.runs_table: runs_csv(source.runs),
        results.curves: curves_csv(source.runs),
        results.summary: summary,
        results.report: f"<!doctype html><meta charset=utf-8><pre>{html.escape(summary)}</pre>",
    }
    for path, content in files.items():
        write_atomically(path, content)
    return list(files)
