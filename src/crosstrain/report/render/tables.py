"""What each of the report's tables holds."""

from collections.abc import Iterable, Sequence

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.comparisons import Comparison, Finding
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.rankings import Place, Ranking
from crosstrain.report.analysis.statistics import Estimate
from crosstrain.report.measures import MEASURES, TIME_PARTS, percent, points, scientific, times
from crosstrain.report.render.table_formats import Cell, Figure, Table
from crosstrain.study.sweeps import value_label

Row = dict[str, Cell]
_NAMES = {"source": "Results", "experiment": "Experiment", "framework": "Framework"}
_NOTES = {"notes": "Notes"}
_SCORES = ("accuracy", "val_accuracy", "top5", "balanced_accuracy", "test_loss", "val_loss")
_MAIN = ("accuracy", "samples_per_s", "val_accuracy", "train_s", "time_to_target_s")
_SPEED = ("step_median_ms", "step_p95_ms", "gflop_per_s", "latency_ms", "inference_samples_per_s")
_USAGE = ("peak_memory_mb", "peak_device_memory_mb", "energy_j")


def paper_tables(analysis: Analysis) -> list[Table]:
    """Those that also go to tables/. One with no rows is left out."""
    groups = analysis.groups
    tables = [
        _means("results", groups, (*_MAIN, "peak_memory_mb"), preset=True),
        _means("scores", groups, _SCORES),
        _means("speed", groups, (*_SPEED, *_USAGE)),
        _means("time", groups, ("wall_s", *(f"wall_{part}" for part in TIME_PARTS))),
        _comparisons(analysis.comparisons),
        sweep_table(analysis.rankings),
        _scaling(analysis),
        _parity(analysis),
    ]
    return [table for table in tables if table.rows]


def _titles(measures: Iterable[str]) -> dict[str, str]:
    return {name: MEASURES[name].title for name in measures}


def _names(group: Group) -> Row:
    return {"source": group.source, "experiment": group.experiment, "framework": group.variant}


def _figures(group: Group) -> Row:
    return {
        name: Figure(estimate, MEASURES[name].show, MEASURES[name].timed and group.speed_is_marked)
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
    return Table.of(name, _NAMES | _titles(measures) | (about if preset else {}) | _NOTES, rows)


def _comparisons(comparisons: Sequence[Comparison]) -> Table:
    titles = {
        "scope": "In",
        "first": "This",
        "second": "Against",
        "speed_ratio": "Speed ratio (×)",
        "speed": "Speed",
        "accuracy_difference": "Accuracy difference (points)",
        "accuracy": "Accuracy",
    }
    return Table.of("comparisons", titles | _NOTES, map(_comparison, comparisons))


def _comparison(comparison: Comparison) -> Row:
    first, second = comparison.names
    speed, accuracy = comparison.speed, comparison.accuracy
    return {
        "scope": comparison.scope,
        "first": first,
        "second": second,
        "speed_ratio": Figure(speed.estimate, times, bool(speed.marks)) if speed else None,
        "speed": _judgement(speed, comparison.faster, "faster"),
        "accuracy_difference": Figure(accuracy.estimate, points) if accuracy else None,
        "accuracy": _judgement(accuracy, comparison.more_accurate, "higher"),
        "notes": "; ".join(comparison.notes),
    }


def _judgement(finding: Finding | None, winner: str | None, how: str) -> str | None:
    if finding is None:
        return None
    if finding.p is None:
        return "not judged" if finding.marks else "one seed"
    if winner:
        return f"{winner} {how}"
    return "no clear difference" + f" among {finding.family} tests" * finding.clear_alone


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
    scores = _titles(("val_accuracy", "accuracy", "samples_per_s"))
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
        **_titles(["samples_per_s"]),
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
        for record in source.parity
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
        for record in source.parity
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
    measures = (*_MAIN, "test_loss", "peak_memory_mb")
    rows = (
        _names(group)
        | {
            name: Figure(
                Estimate(run.figures[name], 1),
                MEASURES[name].show,
                MEASURES[name].timed and bool(run.timing_marks or group.cached_features),
            )
            for name in measures
            if name in run.figures
        }
        | {"seed": run.id.seed, "status": run.record.status, "marks": ", ".join(run.record.marks)}
        for group in analysis.groups
        for run in group.runs
    )
    titles = {"seed": "Seed", "status": "Status"} | _titles(measures) | {"marks": "Marks"}
    return Table.of("runs", _NAMES | titles, rows)
