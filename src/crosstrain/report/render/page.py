"""The report as one HTML file that needs no network."""

import hashlib
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from crosstrain import __version__
from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.render import tables
from crosstrain.report.render.charts import Chart
from crosstrain.report.render.curves import curve_charts
from crosstrain.report.render.figures import THEME, Figures, plan_figures, vega_script
from crosstrain.report.render.mistakes import pictures
from crosstrain.report.render.tables import Figure
from crosstrain.report.render.verdict import Sentence
from crosstrain.wording import counted, listed

_TEMPLATES = Path(__file__).parent / "templates"
MAX_SKIPPED = 50
_PER_RUN = {"image": None, "commit": None}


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
    by_data = gather(analysis.groups, lambda group: group.record.keys.data)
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
        cards=[*_machines(analysis), *map(_dataset, by_data.values())],
        tunings=_tunings(analysis),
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


@dataclass(frozen=True)
class Card:
    title: str
    facts: dict[str, str | None]
    items: tuple[str, ...] = ()


def _machines(analysis: Analysis) -> list[Card]:
    records = [(group.source, run.record) for group in analysis.groups for run in group.runs]
    cards = []
    for alike in gather(
        records, lambda each: (each[0], each[1].machine.model_copy(update=_PER_RUN))
    ).values():
        source, machine = alike[0][0], alike[0][1].machine
        used = [record for _, record in alike]
        versions = sorted({f"{name} {v}" for r in used for name, v in r.versions.items()})
        facts = {
            "Processor": machine.cpu,
            "Size": f"{counted(machine.cores, 'core')}, {machine.memory_mb / 1024:.1f} GB",
            "GPU": machine.gpu,
            "Driver": machine.gpu_driver,
            "System": machine.system,
            "Ran on": listed(
                f"{r.placement.device} with {counted(r.placement.threads, 'thread')}" for r in used
            ),
            "Precision": listed(record.setup.experiment.precision for record in used),
            "Libraries": ", ".join(versions),
            "Image": listed(r.machine.image for r in used if r.machine.image),
            "Commit": listed(r.machine.commit for r in used if r.machine.commit),
            "Runs": f"{len(used):,}",
        }
        cards.append(Card(" · ".join(filter(None, (source, machine.hardware))), facts))
    return cards


def _dataset(groups: list[Group]) -> Card:
    manifest, skipped = groups[0].record.dataset, groups[0].record.dataset.skipped
    splits = ("train", "validation", "test")
    facts = {
        "Samples": ", ".join(f"{manifest.count(s):,} {s}" for s in splits if manifest.count(s)),
        "Shape": " × ".join(map(str, manifest.shape)),
        "Classes": f"{len(manifest.classes):,}",
        "Models": listed(
            f"{g.record.setup.experiment.model} ({g.record.parameters:,} parameters)"
            for g in groups
        ),
        "Prepared with": ", ".join(f"{name} {v}" for name, v in manifest.versions.items()),
        "Skipped": counted(len(skipped), "broken image") if skipped else None,
    }
    more = [f"… and {len(skipped) - MAX_SKIPPED:,} more"] if len(skipped) > MAX_SKIPPED else []
    title = f"Dataset {groups[0].record.setup.experiment.dataset}"
    return Card(title, facts, (*skipped[:MAX_SKIPPED], *more))


def _tunings(analysis: Analysis) -> list[Card]:
    tuned = [group for group in analysis.groups if group.record.tuning]
    alike = gather(tuned, lambda group: (group.contender, group.record.tuning))
    variants = Counter(name for name, _ in alike)
    return [
        Card(
            f"{name}, in {listed(g.experiment for g in groups)}" if variants[name] > 1 else name,
            {},
            done,
        )
        for (name, done), groups in alike.items()
    ]
