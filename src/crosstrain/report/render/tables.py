"""Build the report's tables, and write them as CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.comparisons import Comparison, Finding
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.sweeps import Place, Ranking
from crosstrain.report.measures import (
    MEASURES,
    TIME_PARTS,
    capitalised,
    notation,
    percent,
    scientific,
    span,
    times,
)
from crosstrain.statistics import Estimate
from crosstrain.study.sweeps import value_label
from crosstrain.tables import Value, to_csv

_NAMES = {"source": "Results", "experiment": "Experiment", "framework": "Framework"}
_NOTES = {"notes": "Notes"}
_SPEED = ("step_median_ms", "step_p95_ms", "gflop_per_s", "latency_ms", "inference_samples_per_s")
_USAGE = ("peak_memory_mb", "peak_device_memory_mb", "energy_j")


@dataclass(frozen=True)
class Figure:
    estimate: Estimate
    show: Callable[[float], str]
    marked: bool = False
    """Its row's notes say why it cannot be taken at face value."""

    @property
    def text(self) -> str:
        return self.show(self.estimate.value) + ("†" if self.marked else "")

    @property
    def interval(self) -> str:
        return span(self.estimate.interval, self.show) if self.estimate.interval else ""

    def __str__(self) -> str:
        return f"{self.text} ({self.interval})" if self.interval else self.text


Cell = Figure | str | int | None
Row = dict[str, Cell]


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    numeric: bool
    intervals: bool


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[Column, ...]
    rows: tuple[tuple[Cell, ...], ...]

    @classmethod
    def of(
        cls, name: str, titles: Mapping[str, str], rows: Iterable[Mapping[str, Cell]]
    ) -> "Table":
        """Leave out each column that has nothing in it."""
        rows = list(rows)
        columns = []
        for key, title in titles.items():
            if cells := [cell for row in rows if (cell := row.get(key)) not in (None, "")]:
                numeric = not any(isinstance(cell, str) for cell in cells)
                intervals = any(isinstance(cell, Figure) and cell.interval for cell in cells)
                columns.append(Column(key, title, numeric, intervals))
        body = tuple(tuple(row.get(column.key) for column in columns) for row in rows)
        return cls(name, tuple(columns), body)


def as_csv(table: Table) -> str:
    """Plain numbers in the units of runs.csv, with each end of an interval in its own column."""
    header = [
        column.key + end
        for column in table.columns
        for end in (("", "_low", "_high") if column.intervals else ("",))
    ]
    body = (
        [value for each in zip(table.columns, row, strict=True) for value in _values(*each)]
        for row in table.rows
    )
    return to_csv([header, *body])


def _values(column: Column, cell: Cell) -> list[Value]:
    value = cell.estimate.value if isinstance(cell, Figure) else cell
    interval = cell.estimate.interval if isinstance(cell, Figure) else None
    return [value, *(interval or (None, None))] if column.intervals else [value]


def as_markdown(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    rule = line("---:" if column.numeric else "---" for column in table.columns)
    header, *body = (line(map(_markdown, row)) for row in _texts(table))
    return "".join([header, rule, *body])


def _markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and escaping it makes the source hard to read.
    return re.sub(r"[\\`*\[\]<>|&~$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)


def as_latex(table: Table) -> str:
    """A `tabular` that needs the booktabs package."""
    alignment = "".join("r" if column.numeric else "l" for column in table.columns)
    header, *body = (" & ".join(map(_latex, row)) + r" \\" for row in _texts(table))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be read as part of the \\ or the rule before it.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "×": r"$\times$",
        "−": "$-$",
        "–": "--",
        "·": r"$\cdot$",
        "†": r"\dag{}",
    }
)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-\0", text).translate(_LATEX).replace("\0", "{}")


def _texts(table: Table) -> list[list[str]]:
    rows = [[column.title for column in table.columns], *table.rows]
    return [
        [re.sub(r"[\x00-\x1f\x7f]", " ", "" if cell is None else str(cell)) for cell in row]
        for row in rows
    ]


def paper_tables(analysis: Analysis) -> list[Table]:
    """Return the tables that also go to tables/. One with no rows is left out."""
    groups = analysis.groups
    scores = [name for group in groups for name in group.measures if name not in MEASURES]
    tables = [
        _means("results", groups, (*_main(groups), "peak_memory_mb"), preset=True),
        _means("scores", groups, (*_leads(groups), *_leads(groups, "val_"), *scores)),
        _means("speed", groups, (*_SPEED, *_USAGE)),
        _means("time", groups, ("wall_s", *(f"wall_{part}" for part in TIME_PARTS))),
        _comparisons(analysis.comparisons),
        sweep_table(analysis.rankings),
        _scaling(analysis),
        _parity(analysis),
    ]
    return [table for table in tables if table.rows]


def _leads(groups: Sequence[Group], prefix: str = "") -> list[str]:
    return [prefix + group.metric.name for group in groups]


def _main(groups: Sequence[Group]) -> list[str]:
    return [
        *_leads(groups),
        "samples_per_s",
        *_leads(groups, "val_"),
        "train_s",
        "time_to_target_s",
    ]


def _titles(groups: Sequence[Group], names: Iterable[str]) -> dict[str, str]:
    titles = {name: each.title for group in groups for name, each in group.measures.items()}
    return {name: titles[name] for name in names if name in titles}


def _names(group: Group) -> Row:
    return {"source": group.source, "experiment": group.experiment, "framework": group.variant}


def _figures(group: Group) -> Row:
    return {
        name: Figure(
            estimate,
            group.measures[name].show,
            group.measures[name].timed and bool(group.speed_marks),
        )
        for name, estimate in group.estimates.items()
    }


def _means(
    name: str, groups: Sequence[Group], measures: Sequence[str], preset: bool = False
) -> Table:
    several_machines = len({group.conditions.hardware for group in groups}) > 1
    about = {"hardware": "Hardware"} if several_machines else {}
    about |= {"preset": "Preset", "seeds": "Seeds"}
    rows: Iterable[Row] = (
        _names(group)
        | _figures(group)
        | {
            "hardware": group.conditions.hardware,
            "preset": group.conditions.preset,
            "seeds": len(group.finished),
            "notes": "; ".join(group.notes),
        }
        for group in groups
    )
    return Table.of(
        name, _NAMES | _titles(groups, measures) | (about if preset else {}) | _NOTES, rows
    )


def _comparisons(comparisons: Sequence[Comparison]) -> Table:
    titles = {
        "scope": "In",
        "first": "This",
        "second": "Against",
        "speed_ratio": "Speed ratio (×)",
        "speed": "Speed",
    }
    for metric in dict.fromkeys(each.metric for each in comparisons):
        title, unit = capitalised(metric.title), " (points)" if metric.is_share else ""
        titles |= {f"{metric.name}_difference": f"{title} difference{unit}", metric.name: title}
    return Table.of("comparisons", titles | _NOTES, map(_comparison, comparisons))


def _comparison(comparison: Comparison) -> Row:
    first, second = comparison.names
    speed, score, metric = comparison.speed, comparison.score, comparison.metric
    gap = Figure(score.estimate, notation(metric).show_gap) if score else None
    return {
        "scope": comparison.scope,
        "first": first,
        "second": second,
        "speed_ratio": Figure(speed.estimate, times, bool(speed.marks)) if speed else None,
        "speed": _judgement(speed, comparison.faster, "faster"),
        f"{metric.name}_difference": gap,
        metric.name: _judgement(score, comparison.better, "higher" if metric.sign > 0 else "lower"),
        "notes": "; ".join(comparison.notes),
    }


def _judgement(finding: Finding | None, winner: str | None, how: str) -> str | None:
    if finding is None:
        return None
    if finding.p is None:
        return "not judged" if finding.marks else "one seed"
    if winner:
        return f"{winner} {how}"
    return "no clear difference" + (f" among {finding.family} tests" if finding.clear_alone else "")


def sweep_table(rankings: Sequence[Ranking], named: bool = True) -> Table:
    rows: list[Row] = [
        _names(place.group)
        | _figures(place.group)
        | {key: value_label(value) for key, value in place.group.record.setup.swept.items()}
        | {
            "experiment": ranking.sweep,
            "rank": rank,
            "standing": _standing(rank, place),
            "notes": "; ".join(place.group.notes),
        }
        for ranking in rankings
        for rank, place in enumerate(ranking.places, 1)
    ]
    swept = {
        key: key
        for ranking in rankings
        for place in ranking.places
        for key in place.group.record.setup.swept
    }
    best = [ranking.best for ranking in rankings]
    scores = _titles(best, (*_leads(best, "val_"), *_leads(best), "samples_per_s"))
    titles = {"rank": "Rank"} | swept | scores | {"standing": "Against the best"} | _NOTES
    return Table.of("sweeps", (_NAMES if named else {}) | titles, rows)


def _standing(rank: int, place: Place) -> str:
    if not place.group.finished:
        return "diverged"
    words = {True: "behind", False: "no clear difference", None: "one seed"}
    return "best" if rank == 1 else words[place.behind]


def _scaling(analysis: Analysis) -> Table:
    titles = {
        "workers": "Workers",
        "speed_up": "Speed-up (×)",
        "efficiency": "Efficiency (%)",
        "samples_per_s": MEASURES["samples_per_s"].title,
        "scaling": "Scaling",
        "batch_size": "Global batch",
        "threads": "Threads each",
    }
    rows: Iterable[Row] = (
        _names(point.group)
        | _figures(point.group)
        | {
            "experiment": scaling.sweep,
            "scaling": scaling.kind,
            "workers": point.group.conditions.workers,
            "threads": point.group.conditions.threads,
            "batch_size": point.group.record.setup.experiment.batch_size,
            "speed_up": Figure(point.speed_up, times, bool(point.finding.marks)),
            "efficiency": Figure(point.efficiency, percent, bool(point.finding.marks)),
            "notes": "; ".join(point.group.notes),
        }
        for scaling in analysis.scalings
        for point in scaling.points
    )
    return Table.of("scaling", _NAMES | titles | _NOTES, rows)


def _parity(analysis: Analysis) -> Table:
    """For each quantity and pair of frameworks, every failure and the closest pass."""
    titles = {
        "source": "Results",
        "quantity": "Quantity",
        "outcome": "Outcome",
        "error": "Largest error",
        "tolerance": "Tolerance",
        "frameworks": "Frameworks",
        "experiment": "In experiment",
        "layer": "At layer",
    }
    checks = [
        (source.label, record, check)
        for source in analysis.sources
        for record in (*source.proofs, *source.parity)
        for check in record.comparisons
    ]
    alike = gather(
        checks,
        lambda c: (
            *(c[0], c[1].framework, c[2].quantity, c[2].tolerance),
            c[2].ok or c[1].experiment,
        ),
    )
    worst = (max(each, key=lambda c: c[2].error) for each in alike.values())
    rows: list[Row] = [
        {
            "source": source,
            "frameworks": f"{record.framework} against {record.reference}",
            "quantity": check.quantity,
            "error": Figure(Estimate(check.error, 1), scientific),
            "tolerance": Figure(Estimate(check.tolerance, 1), scientific),
            "outcome": "agree" if check.ok else "FAILED",
            "experiment": record.experiment,
            "layer": check.layer,
        }
        for source, record, check in sorted(worst, key=lambda c: c[2].ok)
    ]
    undecided: list[Row] = [
        {
            "source": source.label,
            "frameworks": f"{record.framework} against {record.reference}",
            "outcome": "inconclusive",
            "experiment": record.experiment,
        }
        for source in analysis.sources
        for record in (*source.proofs, *source.parity)
        if record.outcome == "inconclusive"
    ]
    return Table.of("parity", titles, undecided + rows)


def diverged_table(analysis: Analysis) -> Table:
    rows = (
        _names(group) | {"seed": run.id.seed, "step": run.record.diverged_at}
        for group in analysis.groups
        for run in group.runs
        if run.diverged
    )
    return Table.of("diverged", _NAMES | {"seed": "Seed", "step": "Diverged at step"}, rows)


def runs_table(analysis: Analysis) -> Table:
    measures = (*_main(analysis.groups), "test_loss", "peak_memory_mb")
    rows = (
        _names(group)
        | {
            name: Figure(
                Estimate(run.figures[name], 1),
                group.measures[name].show,
                group.measures[name].timed and bool(run.timing_marks or group.cached_features),
            )
            for name in measures
            if name in run.figures
        }
        | {"seed": run.id.seed, "status": run.record.status, "marks": ", ".join(run.record.marks)}
        for group in analysis.groups
        for run in group.runs
    )
    titles = (
        {"seed": "Seed", "status": "Status"}
        | _titles(analysis.groups, measures)
        | {"marks": "Marks"}
    )
    return Table.of("runs", _NAMES | titles, rows)
