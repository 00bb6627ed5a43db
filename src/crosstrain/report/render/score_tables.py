"""The tables of what the runs scored and took, of the settings, and of parity."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.findings import Disagreement, Finding
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.sweeps import ScoreEntry, ScoreRanking
from crosstrain.report.measures import MEASURES, TIME_PARTS, capitalised, notation, scientific
from crosstrain.report.render.table import NOTES, Figure, Row, Table, with_best
from crosstrain.report.settings import ALWAYS_SHOWN, differing, settings_of
from crosstrain.results.records import Comparison
from crosstrain.study.sweeps import value_label

NAME_TITLES = {"source": "Results", "experiment": "Experiment", "framework": "Framework"}
NOTE_TITLES = {NOTES: "Notes"}
FEW_SEEDS = 5
_TO_TARGET = "time_to_target_s"
_SPEED = ("step_median_ms", "step_p95_ms", "gflop_per_s", "latency_ms", "inference_samples_per_s")
_USAGE = ("peak_memory_mb", "peak_device_memory_mb", "energy_j", "gpu_energy_j")


def names_of(group: Group) -> Row:
    titles = (group.source, group.experiment_title, group.framework_title)
    return dict(zip(NAME_TITLES, titles, strict=True))


def figures_of(group: Group) -> Row:
    return {
        name: Figure(
            estimate,
            (measure := group.measures[name]).show,
            marked=measure.timed and bool(group.speed_marks),
            values=tuple(group.by_seed(name).values()),
            sign=measure.sign,
        )
        for name, estimate in group.estimates.items()
    }


def _choosing_among(group: Group) -> Row:
    """Give its figures for a table of settings, in which none from the test split may win."""
    row, is_validated = figures_of(group), group.record.dataset.scoring_split == "validation"
    for name, cell in row.items():
        is_of_test = group.measures[name].is_score and not name.startswith("val_")
        if isinstance(cell, Figure) and (is_of_test or (name == _TO_TARGET and not is_validated)):
            row[name] = replace(cell, sign=0)
    return row


def titles_of(groups: Sequence[Group], names: Iterable[str]) -> dict[str, str]:
    titles = {name: each.title for group in groups for name, each in group.measures.items()}
    return {name: titles[name] for name in names if name in titles}


def leads(groups: Sequence[Group], prefix: str = "") -> list[str]:
    losses = [f"{prefix or 'test_'}loss" for group in groups if group.metric.with_loss]
    return [*losses, *(prefix + group.metric.name for group in groups)]


def _main(groups: Sequence[Group]) -> list[str]:
    speeds = (group.quoted_speed[0] for group in groups)
    return [*leads(groups), *speeds, *leads(groups, "val_"), "train_s", _TO_TARGET]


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


def _means(name: str, groups: Sequence[Group], titles: dict[str, str]) -> Table:
    """The best is sought among an experiment's frameworks, or else on the same data."""
    has_rivals = len({group.contender for group in groups}) > 1
    rows = with_best(
        (
            group.experiment if has_rivals else group.record.keys.data,
            names_of(group)
            | (figures_of(group) if has_rivals else _choosing_among(group))
            | {
                "hardware": group.conditions.hardware,
                "preset": group.conditions.preset,
                "seeds": len(group.finished),
                NOTES: tuple(group.score_notes if name == "scores" else group.notes),
            },
        )
        for group in groups
    )
    return Table.of(name, NAME_TITLES | titles | NOTE_TITLES, rows)


def seeds_table(groups: Sequence[Group]) -> Table:
    """Give the leading score of each group, with the seeds themselves where they are few."""
    titles = titles_of(groups, (*leads(groups), *leads(groups, "val_")))
    table = _means("scores", groups, titles)
    rows = []
    for group, row in zip(groups, table.rows, strict=True):
        values, show = group.by_seed(group.metric.name).values(), notation(group.metric).show
        rows.append(
            row | {"by_seed": ", ".join(map(show, values)) if 2 < len(values) <= FEW_SEEDS else ""}
        )
    return Table.of("seeds", NAME_TITLES | titles | {"by_seed": "Each seed"} | NOTE_TITLES, rows)


def gap_figure(finding: Finding | None, group: Group) -> Figure | None:
    if finding is None:
        return None
    remark = "on every seed" if finding.is_tie and len(finding.by_seed) > 1 else ""
    show = notation(group.metric).show_gap
    return Figure(finding.estimate, show, values=finding.by_seed, remark=remark)


def gap_title(group: Group) -> str:
    return "Difference (points)" if group.metric.is_share else "Difference"


def judged(finding: Finding | None, winner: str | None) -> str | None:
    """`winner` is what to say if the difference is clear."""
    if finding is None:
        return None
    if finding.is_tie:
        return "the same"
    if finding.p is None:
        return "one seed"
    among = f" among {finding.family} tests" if finding.clear_alone else ""
    return winner if finding.clear else f"no clear difference{among}"


def examples_apart(found: Disagreement | None) -> str | None:
    if found is None:
        return None
    digits = 1 if 0 < found.examples < 10 else 0
    return f"{found.examples:,.{digits}f}".removesuffix(".0") + f" of {found.among:,}"


def differences_table(analysis: Analysis) -> Table:
    """Set each run against the one that should give the same answers, or against its base."""
    rows: list[Row] = [
        {
            "scope": each.scope,
            "first": each.titles[0],
            "second": each.titles[1],
            "difference": gap_figure(each.score, each.first),
            "outcome": judged(each.score, f"{each.better} better"),
            "disagreement": examples_apart(each.disagreement),
        }
        for each in analysis.comparisons
        if each.score and len(each.pairs) == 1
    ]
    titles = {"scope": "In", "first": "This", "second": "Against"}
    titles |= {"difference": gap_title(analysis.groups[0])} if rows else {}
    titles |= {"outcome": "Outcome", "disagreement": "Test examples predicted differently"}
    return Table.of("differences", titles, rows)


def ranking_table(ranking: ScoreRanking) -> Table:
    """Give a ranking's scores, and each one's difference from its base."""
    best, places = ranking.best, ranking.places
    bases = {place.base for place in places if place.base}
    several = len(bases) > 1
    keys = {key: key for place in places for key in place.group.record.config.swept}
    rows = with_best(
        (
            None,
            _choosing_among(place.group)
            | _swept(place.group)
            | {
                "rank": rank if ranking.is_ranked else None,
                "name": None if keys else place.group.experiment_title,
                "base": place.base.experiment_title if several and place.base else None,
                "difference": gap_figure(place.difference, best),
                "outcome": _against_base(
                    place, bases, best if keys and ranking.is_ranked else None
                ),
                NOTES: tuple(place.group.score_notes),
            },
        )
        for rank, place in enumerate(places, 1)
    )
    base = next(iter(bases), best)
    against = (
        "its base" if several else "the best" if base is best and keys else base.experiment_title
    )
    titles = {"rank": "Rank", "name": "Experiment"} | keys | titles_of([best], [ranking.measure])
    if not ranking.sweep:
        titles |= titles_of([best], [best.metric.name])
    titles |= {"base": "Base", "difference": gap_title(best)}
    titles |= {"outcome": f"Against {against}" if bases else "Outcome"}
    return Table.of("settings", titles | NOTE_TITLES, rows)


def _swept(group: Group) -> Row:
    return {key: value_label(value) for key, value in group.record.config.swept.items()}


def _against_base(place: ScoreEntry, bases: set[Group], best: Group | None) -> str | None:
    if not place.group.finished:
        return "diverged"
    if place.difference is None:
        return "is the base" if place.group in bases and place.group is not best else None
    if place.base is best and place.behind is not None and not place.difference.is_tie:
        # The headline counts the leaders by these same tests.
        return "worse" if place.behind else "no clear difference"
    is_gain = place.group.metric.sign * place.difference.estimate.value > 0
    return judged(place.difference, "better" if is_gain else "worse")


def sweep_table(rankings: Sequence[ScoreRanking]) -> Table:
    places = [(each, *at) for each in rankings if each.sweep for at in enumerate(each.places, 1)]
    rows = with_best(
        (
            id(ranking),
            names_of(place.group)
            | _choosing_among(place.group)
            | _swept(place.group)
            | {
                "experiment": place.group.sweep_title,
                "rank": rank if ranking.is_ranked else None,
                "standing": _against_best(rank, place) if ranking.is_ranked else None,
                NOTES: tuple(place.group.notes),
            },
        )
        for ranking, rank, place in places
    )
    swept = {key: key for *_, place in places for key in place.group.record.config.swept}
    best = [ranking.best for ranking in rankings]
    scores = titles_of(best, (*leads(best, "val_"), *leads(best), "samples_per_s"))
    titles = {"rank": "Rank"} | swept | scores | {"standing": "Against the best"} | NOTE_TITLES
    return Table.of("sweeps", NAME_TITLES | titles, rows)


def _against_best(rank: int, place: ScoreEntry) -> str:
    if not place.group.finished:
        return "diverged"
    words = {True: "behind", False: "no clear difference", None: "one seed"}
    return "best" if rank == 1 else words[place.behind]


def experiments_table(analysis: Analysis) -> Table:
    """Give the main settings, and all that differ. A sweep's values share one row."""
    configs = [groups[0].record.config for groups in analysis.experiments.values()]
    keys = list(dict.fromkeys([*ALWAYS_SHOWN, "execution.preset", *differing(configs)]))
    rows: list[Row] = []
    for groups in gather(analysis.groups, lambda group: group.record.config.declared_as).values():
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
    inconclusive: list[Row] = []
    checks: dict[object, list[tuple[Row, Comparison]]] = defaultdict(list)
    for source in analysis.sources:
        for record in (*source.proofs, *source.parity):
            names: Row = {
                "source": source.label,
                "frameworks": f"{record.framework} against {record.reference}",
                "experiment": record.experiment,
            }
            if record.outcome == "inconclusive":
                inconclusive.append(names | {"outcome": "inconclusive"})
            for check in record.comparisons:
                failed_in = None if check.ok else record.experiment
                key = source.label, record.framework, check.quantity, check.tolerance, failed_in
                checks[key].append((names, check))
    worst = (max(alike, key=lambda each: each[1].error) for alike in checks.values())
    rows = (
        names
        | {
            "quantity": check.quantity,
            "error": Figure.single(check.error, scientific),
            "tolerance": Figure.single(check.tolerance, scientific),
            "outcome": "agree" if check.ok else "FAILED",
            "layer": check.layer,
        }
        for names, check in sorted(worst, key=lambda each: each[1].ok)
    )
    return Table.of("parity", titles, [*inconclusive, *rows])


def diverged_table(analysis: Analysis) -> Table:
    rows = (
        names_of(group) | {"seed": run.id.seed, "step": run.record.diverged_at}
        for group in analysis.groups
        for run in group.runs
        if run.diverged
    )
    return Table.of("diverged", NAME_TITLES | {"seed": "Seed", "step": "Diverged at step"}, rows)


def runs_table(analysis: Analysis) -> Table:
    measures = (*_main(analysis.groups), "test_loss", "peak_memory_mb")
    rows: Iterable[Row] = (
        names_of(group)
        | {
            name: Figure.single(
                run.figures[name],
                group.measures[name].show,
                group.measures[name].timed and bool(run.timing_marks or group.cached_features),
            )
            for name in measures
            if name in run.figures
        }
        | {"seed": run.id.seed, "status": run.status, "marks": ", ".join(run.record.marks)}
        for group in analysis.groups
        for run in group.runs
    )
    unproven: list[Row] = [
        dict(run.id) | {"source": source.label, "status": run.status}
        for source, run in analysis.unproven
    ]
    titles = (
        {"seed": "Seed", "status": "Status"}
        | titles_of(analysis.groups, measures)
        | {"marks": "Marks"}
    )
    return Table.of("runs", NAME_TITLES | titles, [*unproven, *rows])
