"""The report as one HTML file that needs no network and no JavaScript."""

import re
import shlex
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from crosstrain import __version__
from crosstrain.models.calls import files_of
from crosstrain.models.model import imported_layers
from crosstrain.objectives.language_model import SAMPLE_TEMPERATURE
from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.groups import Group, group_by, stock_first
from crosstrain.report.render import examples, score_tables, speed_tables, tables
from crosstrain.report.render.figures import Figures
from crosstrain.report.render.table import NAMES, Figure, text_of
from crosstrain.report.render.verdict import Verdict
from crosstrain.report.runs import Source
from crosstrain.results.migrations import study_text
from crosstrain.results.records import RunRecord
from crosstrain.wording import counted, listed

_TEMPLATES = Path(__file__).parent / "templates"
MAX_SKIPPED = 50
# Each reader's sections, in the order in which their questions come.
_SECTIONS = {
    "speed": "speed scaling scores samples classes settings curves parity mistakes",
    "settings": "settings samples classes curves scores speed scaling parity mistakes",
    "machines": "health speed scores",
    "model": "samples classes mistakes curves scores speed parity",
}


def templates(*folders: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, _TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render_page(
    analysis: Analysis, verdict: Verdict, warnings: Sequence[str], figures: Figures
) -> str:
    environment = templates()
    environment.filters |= {"unbroken": _unbroken, "text": text_of}
    environment.tests["figure"] = lambda cell: isinstance(cell, Figure)
    environment.globals |= {"figures": figures, "NAMES": NAMES}
    by_data = group_by(analysis.groups, lambda group: group.record.keys.data)
    labels = [source.label or source.index.name for source in analysis.sources]
    return environment.get_template("report.html").render(
        title=", ".join(labels),
        extent=_extent(analysis),
        verdict=verdict,
        warnings=warnings,
        analysis=analysis,
        sections=_SECTIONS[analysis.reader].split(),
        overview=tables.overview(analysis),
        tables={table.name: table for table in tables.paper_tables(analysis)},
        seeds=score_tables.seeds_table(stock_first(analysis.groups)),
        differences=score_tables.differences_table(analysis),
        diverged=score_tables.diverged_table(analysis),
        runs=score_tables.runs_table(analysis),
        score_tables=score_tables,
        standings=[
            (each.scope, speed_tables.standing_table(each, analysis))
            for each in analysis.standings
            if each.kind == "frameworks"
        ],
        parity_notes=dict.fromkeys(
            f"{each.experiment}, {note}"
            for source in analysis.sources
            for each in source.parity
            for note in each.notes
        ),
        cards=[*_machines(analysis), *map(_dataset, by_data.values()), *_kernels(analysis)],
        recipes=dict.fromkeys(map(Recipe.of, analysis.sources)),
        by_launch=any(not each.record.together for s in analysis.sources for each in s.rounds),
        examples=examples,
        written=[
            (g, s) for g in stock_first(analysis.featured)[:1] if (s := examples.sample_of(g))
        ],
        detailed=[group for group in stock_first(analysis.featured) if group.finished],
        temperature=SAMPLE_TEMPERATURE,
        version=__version__,
    )


def _unbroken(text: str) -> Markup:
    """Keep both ends of an interval on one line."""
    interval = r"\d[\d.,]*–[\d.,]*\d[×%]?"
    return Markup(re.sub(interval, r'<span class="unbroken">\g<0></span>', str(escape(text))))


def _extent(analysis: Analysis) -> str:
    runs = analysis.runs
    counts = {
        "run": len(runs),
        "experiment": len(analysis.experiments),
        "framework": len({run.id.framework for run in runs}),
    }
    days = sorted({run.record.finished_at.date() for run in runs if run.record.finished_at})
    dates = " to ".join(dict.fromkeys(map(str, days[:1] + days[-1:]))) or "date not recorded"
    return " · ".join([dates, *(counted(count, noun) for noun, count in counts.items())])


@dataclass(frozen=True)
class Recipe:
    """All that a reader needs to run a study again."""

    command: str
    study: str
    files: tuple[str, ...]
    """The files that the study reads, which the page does not hold."""

    @classmethod
    def of(cls, source: Source) -> "Recipe":
        configs = [run.record.config for run in source.runs]
        files = [file for each in configs for file in each.dataset.local_files]
        files += [each.experiment.weights.file for each in configs if each.experiment.weights]
        layers = (layer for each in configs for layer in imported_layers(each.model).values())
        files += [file for layer in layers for file in layer.files]
        files += [f for each in configs for x in each.experiment.traced for f in files_of(x.call)]
        changes = (shlex.quote(f"{key}={value}") for key, value in source.index.changes.items())
        command = " --set ".join(["crosstrain run study.yaml", *changes])
        return cls(
            "crosstrain benchmark" if source.index.benchmark else command,
            study_text(source.index, [run.record for run in source.runs]),
            tuple(dict.fromkeys(str(each) for each in files if each)),
        )

    @property
    def address(self) -> str:
        return f"data:application/yaml;base64,{b64encode(self.study.encode()).decode()}"


@dataclass(frozen=True)
class Card:
    title: str
    facts: dict[str, str | None]
    items: tuple[str, ...] = ()


def _machines(analysis: Analysis) -> Iterator[Card]:
    machines = defaultdict(list)
    for group in analysis.groups:
        for run in group.runs:
            machine = run.record.machine.model_copy(update={"image": None, "commit": None})
            machines[group.source, machine].append(run.record)
    for (source, machine), used in machines.items():
        versions = sorted({f"{name} {v}" for r in used for name, v in r.versions.items()})
        places = (record.placement for record in used)
        facts = {
            "Processor": machine.cpu,
            "Size": f"{counted(machine.cores, 'core')}, {machine.memory_mb / 1024:.1f} GB",
            "GPU": machine.gpu,
            "Driver": machine.gpu_driver,
            "System": machine.system,
            "Ran on": listed(f"{e.device} with {counted(e.threads, 'thread')}" for e in places),
            "Precision": listed(record.config.experiment.precision for record in used),
            "Libraries": ", ".join(versions),
            "Image": listed(r.machine.image for r in used if r.machine.image),
            "Commit": listed(r.machine.commit for r in used if r.machine.commit),
            "Runs": f"{len(used):,}",
        }
        yield Card(" · ".join(dict.fromkeys(filter(None, (source, machine.hardware)))), facts)


def _dataset(groups: list[Group]) -> Card:
    manifest, skipped = groups[0].record.dataset, groups[0].record.dataset.skipped
    splits, vocabulary = ("train", "validation", "test"), manifest.vocabulary
    tokenizer = groups[0].record.config.dataset.tokenizer or "characters"
    facts = {
        "Samples": ", ".join(f"{manifest.count(s):,} {s}" for s in splits if manifest.count(s)),
        "Shape": None if manifest.fields else " × ".join(map(str, manifest.shape)),
        "Fields": ", ".join(
            f"{name} ({' × '.join(map(str, each.shape)) or 'one'} {each.dtype})"
            for name, each in manifest.fields.items()
        ),
        "Classes": f"{len(manifest.classes):,}" if manifest.classes else None,
        "Targets": listed(manifest.targets),
        "Tokenizer": f"{tokenizer}, with {vocabulary.size:,} tokens" if vocabulary else None,
        "Models": listed(
            f"{g.record.config.experiment.model} ({g.record.parameters:,} parameters)"
            for g in groups
        ),
        "Prepared with": ", ".join(f"{name} {v}" for name, v in manifest.versions.items()),
        "Skipped": counted(len(skipped), "broken image") if skipped else None,
    }
    more = [f"… and {len(skipped) - MAX_SKIPPED:,} more"] if len(skipped) > MAX_SKIPPED else []
    title = f"Dataset {groups[0].record.config.experiment.dataset}"
    return Card(title, facts, (*skipped[:MAX_SKIPPED], *more))


def _kernels(analysis: Analysis) -> Iterator[Card]:
    if attention := list(_by_contender(analysis.groups, lambda record: record.attention)):
        yield Card("How attention ran in training", {n: "; ".join(used) for n, used in attention})
    if analysis.reader != "machines":
        for name, done in _by_contender(analysis.groups, lambda record: record.tuning):
            yield Card(f"What tuned did in {name}", {}, done)


def _by_contender(
    groups: Sequence[Group], read: Callable[[RunRecord], tuple[str, ...]]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Give what each contender recorded, and name the experiments where they differ in it."""
    alike = group_by((g for g in groups if read(g.record)), lambda g: (g.contender, read(g.record)))
    variants = Counter(name for name, _ in alike)
    for (name, recorded), own in alike.items():
        where = f", for {listed(g.experiment_title for g in own)}" if variants[name] > 1 else ""
        yield name + where, recorded
