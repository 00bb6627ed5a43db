"""The tables of who is faster, by how much and why, and of a benchmarked machine."""

from collections.abc import Sequence
from dataclasses import replace

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.comparisons import Comparison
from crosstrain.report.analysis.findings import Ratio
from crosstrain.report.analysis.groups import CACHED_NOTE
from crosstrain.report.analysis.standings import RankedEntry, SpeedRanking
from crosstrain.report.measures import MEASURES, amount, capitalised, percent, times, within
from crosstrain.report.render.score_tables import (
    NAME_TITLES,
    NOTE_TITLES,
    figures_of,
    gap_figure,
    judged,
    leads,
    names_of,
    titles_of,
)
from crosstrain.report.render.table import NOTES, Figure, Row, Table, with_best
from crosstrain.timing.kernels import KINDS

_CONTESTANTS = {"frameworks": "Framework", "experiments": "Experiment", "sources": "Results"}


def ratio_figure(ratio: Ratio | None) -> Figure | None:
    return Figure(ratio.estimate, times, bool(ratio.marks), ratio.by_seed) if ratio else None


def standing_table(standing: SpeedRanking, analysis: Analysis) -> Table:
    rows, slowest = [], standing.entries[-1]
    tuned = standing.tuned
    beside = {entry.title: _over_slowest(entry, tuned) for entry in tuned.entries} if tuned else {}
    for entry in standing.entries:
        group = entry.groups[0]
        row: Row = {
            "rank": entry.rank,
            "name": entry.title,
            "speed_ratio": _over_slowest(entry, standing),
            "tuned_speed_ratio": beside.get(entry.title),
            "outcome": _over_next(entry, standing),
            "health": _health(analysis, group.source),
        }
        for score in (each for each in analysis.scores if each.groups[0].source == group.source):
            row[f"score_{score.groups[0].framework}"] = Figure(score.estimate, amount, sign=1)
        unit, speed = group.quoted_speed
        if len(entry.groups) == 1 and speed and not analysis.scores:
            row[unit] = Figure.single(speed.value, amount)
            for name, own in figures_of(group).items():
                if name in leads([group]) and isinstance(own, Figure):
                    row[name] = replace(own, sign=0)
        rows.append(row)
    marked = with_best(
        (None, {k: v for k, v in row.items() if k.startswith("score_")}) for row in rows
    )
    titles = {"rank": "Rank", "name": _CONTESTANTS[standing.kind]}
    if standing.kind == "sources" and standing.first.source == standing.first.conditions.hardware:
        titles["name"] = "Machine"
    preset = f", {standing.preset}" if standing.kind == "frameworks" and standing.preset else ""
    titles |= {"speed_ratio": f"Speed{preset} (× {slowest.title})"}
    titles |= {"tuned_speed_ratio": f"Tuned (× {tuned.entries[-1].title})"} if tuned else {}
    titles |= titles_of(
        [standing.first], (*leads([standing.first]), standing.first.quoted_speed[0])
    )
    if len(analysis.sources) > 1:
        firsts = (score.groups[0] for score in analysis.scores)
        titles |= {f"score_{g.framework}": f"{g.framework_title} (GFLOP/s)" for g in firsts}
        titles |= {"health": "Health"}
    merged = (row | best for row, best in zip(rows, marked, strict=True))
    return Table.of("ranking", titles | {"outcome": "Against the next"}, merged)


def _over_slowest(entry: RankedEntry, standing: SpeedRanking) -> Figure:
    is_decided = len(standing.leaders) < len(standing.entries) and not standing.is_unfair
    figure = ratio_figure(entry.over_slowest) or Figure.single(1, times)
    return replace(figure, is_best=is_decided and entry.rank == 1)


def _outcome(ratio: Ratio) -> str:
    return f"equal {within(ratio.margin)}" if ratio.is_equal else ratio.outcome


def _over_next(entry: RankedEntry, standing: SpeedRanking) -> str | None:
    """A lead that is clear shows in the ranks, so only the other outcomes are named."""
    ratio = entry.over_next
    if ratio is None or all(
        r.over_next is None or r.over_next.outcome == "faster" for r in standing.entries
    ):
        return None
    return _outcome(ratio)


def _health(analysis: Analysis, label: str) -> str | None:
    health = next(source.health for source in analysis.sources if source.label == label)
    if health is None:
        return None
    failed = [each.check for each in health.checks if not each.ok]
    return f"FAILED: {', '.join(failed)}" if failed else "passes"


def standings_table(analysis: Analysis) -> Table:
    """Put the standings of the leading kind in one table, for a paper."""
    standings = [s for s in analysis.standings if s.kind == analysis.standings[0].kind]
    tables = [standing_table(each, analysis) for each in standings]
    # A tuned standing has rows of its own here, straight after its stock one.
    tables = [table.without("tuned_speed_ratio") for table in tables]
    titles = {column.key: column.title for table in tables for column in table.columns}
    if len(tables) > 1:
        titles = {"scope": "In", "preset": "Preset"} | titles
        titles |= {"speed_ratio": "Speed (× the slowest)"}
    rows = (
        row | {"scope": standing.scope, "preset": standing.preset}
        for standing, table in zip(standings, tables, strict=True)
        for row in table.rows
    )
    return Table.of("ranking", titles, rows)


def comparisons_table(comparisons: Sequence[Comparison]) -> Table:
    titles = {"scope": "In", "preset": "Preset", "first": "This", "second": "Against"}
    titles |= {"speed_ratio": "Speed ratio (×)", "speed": "Speed"}
    for metric in dict.fromkeys(each.metric for each in comparisons):
        title, unit = capitalised(metric.title), " (points)" if metric.is_share else ""
        titles |= {f"{metric.name}_difference": f"{title} difference{unit}", metric.name: title}
    own = {each.pairs for each in comparisons}
    shown: list[Comparison] = []
    for each in comparisons:
        shown += [each.stock, each] if each.stock and each.stock.pairs not in own else [each]
    rows = (_comparison(each.faster_first) for each in shown)
    return Table.of("comparisons", titles | {"basis": "Timed by"} | NOTE_TITLES, rows)


def _comparison(comparison: Comparison) -> Row:
    speed, score, metric = comparison.speed, comparison.score, comparison.metric
    outcomes = {"faster": f"{comparison.titles[0]} faster"}
    presets = {group.conditions.preset for group in comparison.pairs[0] if not group.is_original}
    # Where the two sides are meant to differ in a condition, saying so is no caveat.
    notes = [
        n
        for n in comparison.notes
        if comparison.kind == "frameworks" or not n.startswith("crosses")
    ]
    return {
        "scope": comparison.scope,
        "preset": presets.pop() if len(presets) == 1 else None,
        "first": comparison.titles[0],
        "second": comparison.titles[1],
        "speed_ratio": ratio_figure(speed),
        "speed": outcomes.get(speed.outcome, _outcome(speed)) if speed else None,
        "basis": speed.basis if speed else None,
        f"{metric.name}_difference": gap_figure(score, comparison.first),
        metric.name: judged(
            score, f"{comparison.better} {'higher' if metric.sign > 0 else 'lower'}"
        ),
        NOTES: (speed.reason, *notes) if speed and speed.reason else tuple(notes),
    }


def rounds_table(analysis: Analysis) -> Table:
    measures = {n: MEASURES[n] for n in ("samples_per_s", "latency_ms", "inference_samples_per_s")}
    rows = with_best(
        (
            (group.experiment, group.is_twin),
            names_of(group)
            | {
                name: Figure(estimate, amount, sign=measures[name].sign if name in measures else 0)
                for name, estimate in group.measured.estimates.items()
            }
            | {NOTES: (CACHED_NOTE,) * group.cached_features},
        )
        for group in analysis.timed_groups
        if group.measured
    )
    titles = {name: each.title for name, each in measures.items()} | {
        "compile_s": "Compiling, cold (s)"
    }
    return Table.of("rounds", NAME_TITLES | titles | NOTE_TITLES, rows)


def operations_table(analysis: Analysis) -> Table:
    rows = (
        names_of(group)
        | {kind.replace(" ", "_"): Figure.single(ms, amount) for kind, ms in group.step_ms.items()}
        for group in analysis.timed_groups
        if group.step_ms
    )
    titles = {kind.replace(" ", "_"): f"{capitalised(kind)} (ms)" for kind in KINDS}
    return Table.of("operations", NAME_TITLES | titles, rows)


def scaling_table(analysis: Analysis) -> Table:
    titles = {
        "workers": "Workers",
        "speed_up": "Speed-up (×)",
        "efficiency": "Efficiency (%)",
        "samples_per_s": MEASURES["samples_per_s"].title,
        "scaling": "Scaling",
        "batch_size": "Global batch",
        "threads": "Threads each",
    }
    rows: list[Row] = [
        names_of(point.group)
        | {
            "experiment": scaling.sweep,
            "scaling": scaling.kind,
            "workers": point.group.conditions.workers,
            "threads": point.group.conditions.threads,
            "batch_size": point.group.record.config.experiment.batch_size,
            "samples_per_s": Figure(point.group.speed, amount) if point.group.speed else None,
            "speed_up": Figure(point.speed_up, times, bool(point.finding.marks)),
            "efficiency": Figure(point.efficiency, percent, bool(point.finding.marks)),
            NOTES: tuple(point.group.score_notes if point.group.measured else point.group.notes),
        }
        for scaling in analysis.scalings
        for point in scaling.points
    ]
    return Table.of("scaling", NAME_TITLES | titles | NOTE_TITLES, rows)


def benchmark_table(analysis: Analysis) -> Table:
    rows = with_best(
        (
            None,
            names_of(score.groups[0])
            | {"score": Figure(score.estimate, amount, sign=1)}
            | {"share": Figure.single(score.share.value, lambda share: f"{share * 100:.0f}")}
            | {f"part_{name}": Figure(each, amount, sign=1) for name, each in score.parts.items()},
        )
        for score in analysis.scores
    )
    titles = {"source": "Machine", "framework": "Framework", "score": "Score (GFLOP/s)"}
    titles |= {"share": "Of the matrix-product rate (%)"}
    titles |= {f"part_{name}": capitalised(name) for s in analysis.scores for name in s.parts}
    return Table.of("benchmark", titles, rows)


def health_table(analysis: Analysis) -> Table:
    rows: list[Row] = [
        {
            "source": source.label,
            "name": each.check,
            "outcome": "passes" if each.ok else "FAILED",
            "detail": each.detail,
        }
        for source in analysis.sources
        for each in (source.health.checks if source.health else ())
    ]
    titles = {"source": "Machine", "name": "Check", "outcome": "Outcome", "detail": "Found"}
    return Table.of("health", titles, sorted(rows, key=lambda row: row["outcome"] != "FAILED"))
