"""The tables of who is faster, by how much and why, and of a benchmarked machine."""

from collections.abc import Sequence
from dataclasses import replace

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.contrasts import Contrast
from crosstrain.report.analysis.measured import ROUND_MEASURES
from crosstrain.report.analysis.notes import Caveat
from crosstrain.report.analysis.standings import RankedEntry, SpeedRanking
from crosstrain.report.measures import MEASURES, amount, capitalised, percent, times
from crosstrain.report.render import cells
from crosstrain.report.render.cells import NAME_TITLES, NOTE_TITLES, leads, names_of, titles_of
from crosstrain.report.render.table import NOTES, Figure, Row, Table, with_best
from crosstrain.timing.kernels import KINDS

_CONTESTANTS = {"frameworks": "Framework", "experiments": "Experiment", "sources": "Results"}


def standing_table(standing: SpeedRanking, analysis: Analysis) -> Table:
    rows, first, tuned = [], standing.first, standing.tuned
    # A lead that is clear shows in the ranks, so outcomes are named only if there is another kind.
    is_close = any(e.over_next and e.over_next.outcome != "faster" for e in standing.entries)
    beside = {entry.title: _over_slowest(entry, tuned) for entry in tuned.entries} if tuned else {}
    for entry in standing.entries:
        group, ratio = entry.groups[0], _over_slowest(entry, standing)
        row: Row = {"rank": entry.rank, "name": entry.title, "speed_ratio": ratio}
        row["tuned_speed_ratio"] = beside.get(entry.title)
        if is_close and entry.over_next:
            row["outcome"] = cells.outcome(entry.over_next)
        if group.folder.health:
            failed = ", ".join(each.check for each in group.folder.failed_checks)
            row["health"] = f"FAILED: {failed}" if failed else "passes"
        for score in (each for each in analysis.scores if each.group.source == group.source):
            row[f"score_{score.group.framework}"] = Figure(score.estimate, amount, sign=1)
        unit, speed = group.quoted_speed
        if len(entry.groups) == 1 and speed and not analysis.scores:
            own = cells.group_row(group, is_choice=True)
            row |= {name: own.get(name) for name in leads([group])}
            row[unit] = Figure.single(speed.value, amount)
        rows.append(row)
    is_machine = standing.kind == "sources" and first.source == first.conditions.hardware
    titles = {"rank": "Rank", "name": "Machine" if is_machine else _CONTESTANTS[standing.kind]}
    preset = f", {standing.preset}" if standing.kind == "frameworks" and standing.preset else ""
    titles |= {"speed_ratio": f"Speed{preset} (× {standing.entries[-1].title})"}
    titles |= {"tuned_speed_ratio": f"Tuned (× {tuned.entries[-1].title})"} if tuned else {}
    titles |= titles_of([first], (*leads([first]), first.quoted_speed[0]))
    if len(analysis.sources) > 1:
        scored = (score.group for score in analysis.scores)
        titles |= {f"score_{g.framework}": f"{g.framework_title} (GFLOP/s)" for g in scored}
        titles |= {"health": "Health"}
    return Table.of("ranking", titles | {"outcome": "Against the next"}, with_best(rows))


def _over_slowest(entry: RankedEntry, standing: SpeedRanking) -> Figure:
    is_decided = len(standing.leaders) < len(standing.entries) and not standing.is_unfair
    figure = cells.ratio_figure(entry.over_slowest) or Figure.single(1, times)
    return replace(figure, is_best=is_decided and entry.rank == 1)


def standings_table(analysis: Analysis) -> Table:
    """Put the standings of the leading kind in one table, for a paper."""
    standings = [s for s in analysis.standings if s.kind == analysis.standings[0].kind]
    # A tuned standing has rows of its own here, straight after its stock one.
    tables = [standing_table(replace(each, tuned=None), analysis) for each in standings]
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


def comparisons_table(comparisons: Sequence[Contrast]) -> Table:
    titles = {"scope": "In", "preset": "Preset", "first": "This", "second": "Against"}
    titles |= {"speed_ratio": "Speed ratio (×)", "speed": "Speed"}
    for metric in dict.fromkeys(each.metric for each in comparisons):
        title, unit = capitalised(metric.title), " (points)" if metric.is_share else ""
        titles |= {f"{metric.name}_difference": f"{title} difference{unit}", metric.name: title}
    own = {each.pairs for each in comparisons}
    shown: list[Contrast] = []
    for each in comparisons:
        shown += [each.stock, each] if each.stock and each.stock.pairs not in own else [each]
    rows = (cells.contrast_row(each.faster_first) for each in shown)
    return Table.of("comparisons", titles | {"basis": "Timed by"} | NOTE_TITLES, rows)


def rounds_table(analysis: Analysis) -> Table:
    rows = []
    for group in analysis.timed_groups:
        row = names_of(group) | {"contest": f"{group.experiment} {group.is_twin}"}
        for name, estimate in group.round_estimates.items():
            sign = MEASURES[name].sign if name in MEASURES else 0
            row[name] = Figure(estimate, amount, sign=sign)
        rows.append(row | {NOTES: (Caveat.CACHED.note(),) if group.cached_features else ()})
    titles = {name: MEASURES[name].title for name in ROUND_MEASURES.values()}
    titles["compile_s"] = "Compiling, cold (s)"
    return Table.of("rounds", NAME_TITLES | titles | NOTE_TITLES, with_best(rows))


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
        names_of(group)
        | {
            "experiment": scaling.sweep,
            "scaling": scaling.kind,
            "workers": group.conditions.workers,
            "threads": group.conditions.threads,
            "batch_size": group.record.config.experiment.batch_size,
            "samples_per_s": Figure(group.speed, amount) if group.speed else None,
            "speed_up": Figure(ratio.estimate, times, bool(ratio.marks)),
            "efficiency": Figure(scaling.efficiency(group), percent, bool(ratio.marks)),
            NOTES: group.score_notes if group.rounds else group.notes,
        }
        for scaling in analysis.scalings
        for group, ratio in scaling.speed_ups.items()
    ]
    return Table.of("scaling", NAME_TITLES | titles | NOTE_TITLES, rows)


def benchmark_table(analysis: Analysis) -> Table:
    rows = with_best(
        names_of(score.group)
        | {"score": Figure(score.estimate, amount, sign=1)}
        | {"share": Figure.single(score.share.value, lambda share: f"{share * 100:.0f}")}
        | {f"part_{name}": Figure(each, amount, sign=1) for name, each in score.parts.items()}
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
