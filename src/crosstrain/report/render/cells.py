"""A group or a contrast as a row, with every cell that a table may choose from."""

from collections.abc import Iterable, Sequence

from crosstrain.report.analysis.contrasts import Contrast
from crosstrain.report.analysis.findings import Difference, Ratio
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.report.analysis.notes import Caveat
from crosstrain.report.measures import measure_on, notation, times, within
from crosstrain.report.render.table import NOTES, Figure, Row
from crosstrain.study.sweeps import value_label

NAME_TITLES = {"source": "Results", "experiment": "Experiment", "framework": "Framework"}
NOTE_TITLES = {NOTES: "Notes"}
FEW_SEEDS = 5


def names_of(group: Group) -> Row:
    titles = (group.source, group.experiment_title, group.framework_title)
    return dict(zip(NAME_TITLES, titles, strict=True))


def titles_of(groups: Sequence[Group], names: Iterable[str]) -> dict[str, str]:
    measures = (each for group in groups for each in group.measures.values())
    titles = {}
    for name, alike in group_by(measures, lambda each: each.name).items():
        # The user's own metric may have the name of one of ours, in other units.
        titles[name] = " or ".join({each.show: each.title for each in alike}.values())
    return {name: titles[name] for name in names if name in titles}


def leads(groups: Sequence[Group], prefix: str = "") -> list[str]:
    losses = [f"{prefix or 'test_'}loss" for group in groups if group.metric.with_loss]
    return [*losses, *(measure_on("validation" if prefix else "test", g.metric) for g in groups)]


def group_row(group: Group, is_choice: bool = False) -> Row:
    """In a table that is a choice among settings, no figure from the test split may win."""
    seeds = [notation(group.metric).show(x) for x in group.by_seed(group.metric.name).values()]
    row: Row = names_of(group) | {
        "hardware": group.conditions.hardware,
        "preset": group.conditions.preset,
        "seeds": len(group.finished),
        "by_seed": ", ".join(seeds) if 2 < len(seeds) <= FEW_SEEDS else "",
        NOTES: group.notes,
    }
    for name, estimate in group.estimates.items():
        measure = group.measures[name]
        is_of_test = measure.is_score and not name.startswith("val_")
        if name == "time_to_target_s":
            is_of_test = group.record.dataset.scoring_split != "validation"
        marked = measure.timed and bool(group.cached_features or group.timing_marks)
        is_cut_short = name in ("train_s", "wall_s") and group.stopped_early
        sign = 0 if (is_choice and is_of_test) or is_cut_short else measure.sign
        values = tuple(group.by_seed(name).values())
        row[name] = Figure(
            estimate, measure.show, marked, values, sign, definition=measure.definition
        )
    return row | {key: value_label(value) for key, value in group.record.config.swept.items()}


def contrast_row(contrast: Contrast) -> Row:
    speed, score, metric = contrast.speed, contrast.score, contrast.metric
    first, second = contrast.titles
    presets = {group.conditions.preset for group in contrast.pairs[0] if not group.is_original}
    # Where the two sides are meant to differ in a condition, saying so is no caveat.
    meant = None if contrast.kind == "frameworks" else Caveat.CROSSES
    notes = tuple(each for each in contrast.notes if each.caveat is not meant)
    direction = "higher" if metric.sign > 0 else "lower"
    return {
        "scope": contrast.scope,
        "preset": presets.pop() if len(presets) == 1 else None,
        "first": first,
        "second": second,
        "speed_ratio": ratio_figure(speed),
        "speed": outcome(speed, f"{first} faster") if speed else None,
        "basis": speed.basis if speed else None,
        "difference": gap_figure(contrast),
        "outcome": judged(score, f"{contrast.better} better"),
        "disagreement": contrast.disagreement and str(contrast.disagreement),
        f"{metric.name}_difference": gap_figure(contrast),
        metric.name: judged(score, f"{contrast.better} {direction}"),
        NOTES: (speed.reason, *notes) if speed and speed.reason else notes,
    }


def ratio_figure(ratio: Ratio | None) -> Figure | None:
    return Figure(ratio.estimate, times, bool(ratio.marks), ratio.by_seed) if ratio else None


def gap_figure(contrast: Contrast) -> Figure | None:
    if not (score := contrast.score):
        return None
    remark = "on every seed" if score.is_tie and len(score.by_seed) > 1 else ""
    show = notation(contrast.metric).show_gap
    return Figure(score.estimate, show, values=score.by_seed, remark=remark)


def outcome(ratio: Ratio, faster: str = "faster") -> str:
    words = {"equal": f"equal {within(ratio.margin)}", "faster": faster}
    return words.get(ratio.outcome, ratio.outcome)


def judged(difference: Difference | None, winner: str) -> str | None:
    """`winner` is what to say if the difference is clear."""
    if difference is None:
        return None
    if difference.is_tie:
        return "the same"
    if difference.p is None:
        return "one seed"
    among = f" among {difference.family} tests" if difference.clear_alone else ""
    return winner if difference.clear else f"no clear difference{among}"
