"""Which tables a report has."""

from dataclasses import replace

from crosstrain.report.analysis import Analysis
from crosstrain.report.render import score_tables, speed_tables
from crosstrain.report.render.table import Table

PAPER_TABLES = (
    *("results", "scores", "speed", "time", "comparisons", "sweeps", "scaling", "parity"),
    *("ranking", "settings", "rounds", "operations", "benchmark", "health", "experiments"),
)
LEADING_SETTINGS = 8


def paper_tables(analysis: Analysis) -> list[Table]:
    """Return the tables that also go to tables/. One with no rows is left out."""
    tables = [
        *score_tables.mean_tables(analysis.groups),
        *map(score_tables.ranking_table, analysis.rankings[:1]),
        score_tables.sweep_table(analysis.rankings),
        score_tables.parity_table(analysis),
        score_tables.experiments_table(analysis),
        speed_tables.standings_table(analysis),
        speed_tables.comparisons_table(analysis.comparisons),
        speed_tables.rounds_table(analysis),
        speed_tables.operations_table(analysis),
        speed_tables.scaling_table(analysis),
        speed_tables.benchmark_table(analysis),
        speed_tables.health_table(analysis),
    ]
    return [table for table in tables if table.rows]


def overview(analysis: Analysis) -> Table:
    """Choose the one table that answers the reader's question."""
    if analysis.reader == "settings":
        table = score_tables.ranking_table(analysis.scored_rankings[0])
        left = len(table.rows) - LEADING_SETTINGS
        where = "rank below these" if analysis.scored_rankings[0].is_ranked else "are in runs.csv"
        shared = (f"{left:,} more settings {where}",) if left > 0 else ()
        return replace(table, rows=table.rows[:LEADING_SETTINGS], shared=shared)
    if analysis.scores and (len(analysis.sources) == 1 or not analysis.standings):
        return speed_tables.benchmark_table(analysis)
    if analysis.standings:
        return speed_tables.standing_table(analysis.standings[0], analysis)
    if analysis.scalings:
        return speed_tables.scaling_table(analysis).without("scaling", "batch_size", "threads")
    return score_tables.seeds_table(analysis.groups[:LEADING_SETTINGS])
