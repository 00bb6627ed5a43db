"""The report as one HTML file that needs no network."""

import hashlib
import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from crosstrain import __version__
from crosstrain.report.analysis import Analysis
from crosstrain.report.render import provenance, tables
from crosstrain.report.render.charts import Chart
from crosstrain.report.render.curves import curve_charts
from crosstrain.report.render.figures import THEME, Figures, plan_figures, vega_script
from crosstrain.report.render.mistakes import pictures
from crosstrain.report.render.table_formats import Figure
from crosstrain.report.render.verdict import Sentence
from crosstrain.wording import counted

_TEMPLATES = Path(__file__).parent / "templates"


@dataclass(frozen=True)
class _View:
    """One choice in the learning curves' menu."""

    label: str
    charts: list[Chart]


def render_page(analysis: Analysis, verdict: Sequence[Sentence], warnings: Sequence[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["unbroken"] = _unbroken
    environment.tests["figure"] = lambda cell: isinstance(cell, Figure)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    scripts = [vega_script(), (_TEMPLATES / "report.js").read_text(encoding="utf-8")]
    figures = plan_figures(analysis)
    labels = [source.label or source.index.name for source in analysis.sources]
    return environment.get_template("report.html").render(
        title=" against ".join([", ".join(labels[1:]), labels[0]] if labels[1:] else labels),
        extent=_extent(analysis),
        verdict=verdict,
        warnings=warnings,
        analysis=analysis,
        tables={table.name: table for table in tables.paper_tables(analysis)},
        diverged=tables.diverged_table(analysis),
        runs=tables.runs_table(analysis),
        figures=figures,
        views=_views(analysis, figures),
        parity_notes=dict.fromkeys(
            f"{each.experiment}, {note}"
            for source in analysis.sources
            for each in source.parity
            for note in each.notes
        ),
        cards=provenance.machines(analysis) + provenance.datasets(analysis),
        tunings=provenance.tunings(analysis),
        sweep_table=tables.sweep_table,
        pictures=pictures,
        theme=THEME,
        version=__version__,
        scripts=scripts,
        digests=[b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts],
    )


def _unbroken(text: str) -> Markup:
    """Keeps both ends of an interval on one line."""
    interval = r"\d[\d.,]*–[\d.,]*\d×?"
    return Markup(re.sub(interval, r'<span class="unbroken">\g<0></span>', str(escape(text))))


def _extent(analysis: Analysis) -> str:
    runs = analysis.runs
    counts = {
        "run": len(runs),
        "experiment": len(analysis.experiments),
        "framework": len({run.id.framework for run in runs}),
        "seed": len({run.id.seed for run in runs}),
    }
    return " · ".join(counted(count, noun) for noun, count in counts.items())


def _views(analysis: Analysis, figures: Figures) -> list[_View]:
    whole = len(analysis.featured) == len(analysis.groups)
    featured = len({group.experiment for group in analysis.featured})
    label = (
        "All experiments" if whole else f"{featured} of {len(analysis.experiments):,} experiments"
    )
    views = [_View(label, figures.curves)]
    if len(analysis.experiments) > 1:
        views += [
            _View(name, curve_charts(groups, figures.colours))
            for name, groups in analysis.experiments.items()
        ]
    return [view for view in views if view.charts]
