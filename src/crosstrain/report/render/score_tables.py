"""The tables of what the runs scored and took, of the settings, and of parity."""

from collections import defaultdict
from collections.abc import Sequence

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.report.analysis.sweeps import ScoreRanking
from crosstrain.report.measures import MEASURES, TIME_PARTS, capitalised, scientific
from crosstrain.report.render import cells
from crosstrain.report.render.cells import NAME_TITLES, NOTE_TITLES, leads, names_of, titles_of
from crosstrain.report.render.table import NOTES, Figure, Row, Table, with_best
from crosstrain.report.settings import ALWAYS_SHOWN, differing, settings_of
from crosstrain.results.records import Comparison

_SPEED = ("step_median_ms", "step_p95_ms", "gflop_per_s", "latency_ms", "inference_samples_per_s")
_USAGE = ("peak_memory_mb", "peak_device_memory_mb", "energy_j", "gpu_energy_j")
_AGAINST_BEST = {True: "behind", False: "no clear difference", None: "one seed"}


def _main(groups: Sequence[Group]) -> list[str]:
    speeds = (group.quoted_speed[0] for group in groups)
    return [*leads(groups), *speeds, *leads(groups, "val_"), "train_s", "time_to_target_s"]


def mean_tables(groups: Sequence[Group]) -> list[Table]:
    scores = [name for group in groups for name in group.measures if name not in MEASURES]
    about = {"hardware": "Hardware"} if len({g.conditions.hardware for g in groups}) > 1 else {}
    about |= {"preset": "Preset", "seeds": "Seeds"}
    columns = {
        "results": titles_of(groups, (*_main(groups), "peak_memory_mb")) | about,
        "scores": titles_of(groups, (*leads(groups), *leads(groups, "val_"), *scores)),
        "speed": titles_of(groups, (*_SPEED, *_USAGE)),
        "time": titles_of(groups, ("wall_s", *(f"wall_{part}" for part in TIME_PARTS))),
    }
    return [_means(name, groups, titles) for name, titles in columns.items()]


def seeds_table(groups: Sequence[Group]) -> Table:
    """Give the leading score of each group, with the seeds themselves where they are few."""
    titles = titles_of(groups, (*leads(groups), *leads(groups, "val_")))
    return _means("seeds", groups, titles | {"by_seed": "Each seed"})


def _means(name: str, groups: Sequence[Group], titles: dict[str, str]) -> Table:
    """The best is sought among an experiment's frameworks, or else on the same data."""
    has_rivals = len({group.contender for group in groups}) > 1
    rows = with_best(
        cells.group_row(group, is_choice=not has_rivals)
        | {"contest": group.experiment if has_rivals else group.record.keys.data}
        | ({NOTES: group.score_notes} if name in ("scores", "seeds") else {})
        for group in groups
    )
    return Table.of(name, NAME_TITLES | titles | NOTE_TITLES, rows)


def _gap_title(group: Group) -> str:
    return "Difference (points)" if group.metric.is_share else "Difference"


def differences_table(analysis: Analysis) -> Table:
    """Set each run against the one that should give the same answers, or against its base."""
    single = [each for each in analysis.comparisons if each.score and len(each.pairs) == 1]
    titles = {"scope": "In", "first": "This", "second": "Against"}
    titles |= {"difference": _gap_title(single[0].first)} if single else {}
    titles |= {"outcome": "Outcome", "disagreement": "Test examples predicted differently"}
    return Table.of("differences", titles, map(cells.contrast_row, single))


def _ranking_rows(ranking: ScoreRanking) -> list[Row]:
    rows = []
    for rank, group in enumerate(ranking.groups, 1):
        row = cells.group_row(group, is_choice=True)
        if ranking.is_ranked:
            standing = "best" if rank == 1 else _AGAINST_BEST[ranking.behind[group]]
            row |= {"rank": rank, "standing": standing if group.finished else "diverged"}
        if contrast := ranking.contrasts.get(group):
            row["base"] = contrast.second.experiment_title
            row["difference"] = cells.gap_figure(contrast)
        rows.append(row | {"name": group.experiment_title, "experiment": group.sweep_title})
    return with_best(rows)


def ranking_table(ranking: ScoreRanking) -> Table:
    """Give a ranking's scores, and each one's difference from its base."""
    best, bases = ranking.best, {each.second for each in ranking.contrasts.values()}
    rows = (
        row | {"outcome": _against_base(group, ranking, bases), NOTES: group.score_notes}
        for group, row in zip(ranking.groups, _ranking_rows(ranking), strict=True)
    )
    swept = {key: key for group in ranking.groups for key in group.record.config.swept}
    scores = [ranking.measure] if ranking.sweep else [ranking.measure, best.metric.name]
    titles = {"rank": "Rank"} | (swept or {"name": "Experiment"}) | titles_of([best], scores)
    base = next(iter(bases), best)
    against = "the best" if base is best and swept else base.experiment_title
    if len(bases) > 1:
        titles["base"], against = "Base", "its base"
    titles["difference"] = _gap_title(best)
    titles["outcome"] = f"Against {against}" if bases else "Outcome"
    return Table.of("settings", titles | NOTE_TITLES, rows)


def _against_base(group: Group, ranking: ScoreRanking, bases: set[Group]) -> str | None:
    best = ranking.best if ranking.sweep and ranking.is_ranked else None
    contrast, behind = ranking.contrasts.get(group), ranking.behind.get(group)
    if not group.finished:
        return "diverged"
    if not (contrast and contrast.score):
        return "is the base" if group in bases and group is not best else None
    if contrast.second is best and behind is not None and not contrast.score.is_tie:
        # The headline counts the leaders by these same tests.
        return "worse" if behind else "no clear difference"
    is_gain = group.metric.sign * contrast.score.estimate.value > 0
    return cells.judged(contrast.score, "better" if is_gain else "worse")


def sweep_table(rankings: Sequence[ScoreRanking]) -> Table:
    sweeps, best = [each for each in rankings if each.sweep], [each.best for each in rankings]
    swept = {key: key for each in sweeps for g in each.groups for key in g.record.config.swept}
    scores = titles_of(best, (*leads(best, "val_"), *leads(best), "samples_per_s"))
    titles = {"rank": "Rank"} | swept | scores | {"standing": "Against the best"} | NOTE_TITLES
    rows = (row for each in sweeps for row in _ranking_rows(each))
    return Table.of("sweeps", NAME_TITLES | titles, rows)


def experiments_table(analysis: Analysis) -> Table:
    """Give the main settings, and all that differ. A sweep's values share one row."""
    configs = [groups[0].record.config for groups in analysis.experiments.values()]
    keys = list(dict.fromkeys([*ALWAYS_SHOWN, "execution.preset", *differing(configs)]))
    rows: list[Row] = []
    for groups in group_by(analysis.groups, lambda group: group.record.config.declared_as).values():
        tables = [settings_of(group.record.config) for group in groups]
        values = {key: dict.fromkeys(t[key] for t in tables if key in t) for key in keys}
        row: Row = {key: ", ".join(each) for key, each in values.items()}
        rows.append(row | {"experiment": groups[0].sweep_title})
    plain = {"optimizer.name": "Optimizer", "optimizer.lr": "Learning rate"}
    plain |= {"batch_size": "Batch size", "execution.preset": "Preset"}
    titles = {k: plain.get(k, capitalised(k) if k in ALWAYS_SHOWN else k) for k in keys}
    return Table.of("experiments", {"experiment": "Experiment"} | titles, rows)


def parity_table(analysis: Analysis) -> Table:
    """For each quantity and pair of frameworks, every failure and the closest pass."""
    rows: list[Row] = []
    checks: dict[object, list[tuple[Row, Comparison]]] = defaultdict(list)
    for source in analysis.sources:
        for record in (*source.proofs, *source.parity):
            row: Row = {"source": source.label, "experiment": record.experiment}
            row["frameworks"] = f"{record.framework} against {record.reference}"
            if record.outcome == "inconclusive":
                rows.append(row | {"outcome": "inconclusive"})
            for check in record.comparisons:
                failed_in = None if check.ok else record.experiment
                key = source.label, record.framework, check.quantity, check.tolerance, failed_in
                checks[key].append((row, check))
    worst = (max(alike, key=lambda each: each[1].error) for alike in checks.values())
    for row, check in sorted(worst, key=lambda each: each[1].ok):
        found: Row = {
            "quantity": check.quantity,
            "error": Figure.single(check.error, scientific),
            "tolerance": Figure.single(check.tolerance, scientific),
            "outcome": "agree" if check.ok else "FAILED",
            "layer": check.layer,
        }
        rows.append(row | found)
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
    return Table.of("parity", titles, rows)


def diverged_table(analysis: Analysis) -> Table:
    rows = (
        names_of(group) | {"seed": run.id.seed, "step": run.record.diverged_at}
        for group in analysis.groups
        for run in group.runs
        if run.diverged
    )
    return Table.of("diverged", NAME_TITLES | {"seed": "Seed", "step": "Diverged at step"}, rows)


def runs_table(analysis: Analysis) -> Table:
    rows: list[Row] = [
        dict(run.id) | {"source": source.label, "status": run.status}
        for source, run in analysis.unproven
    ]
    for group in analysis.groups:
        for run in group.runs:
            row: Row = names_of(group) | {"seed": run.id.seed, "status": run.status}
            is_marked = bool(run.timing_marks or group.cached_features)
            for name, value in group.folder.figures(run).items():
                if value is not None:
                    measure = group.measures[name]
                    row[name] = Figure.single(value, measure.show, measure.timed and is_marked)
            rows.append(row | {"marks": ", ".join(run.record.marks)})
    figures = titles_of(analysis.groups, (*_main(analysis.groups), "test_loss", "peak_memory_mb"))
    titles = NAME_TITLES | {"seed": "Seed", "status": "Status"} | figures | {"marks": "Marks"}
    return Table.of("runs", titles, rows)
