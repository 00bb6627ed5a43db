"""The answer to the reader's question, in one short sentence."""

from collections import Counter
from collections.abc import Iterator, Sequence

from crosstrain.objectives.classification import ClassEvaluation
from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.contrasts import title_of
from crosstrain.report.analysis.groups import Group
from crosstrain.report.analysis.standings import SpeedRanking
from crosstrain.report.analysis.sweeps import Scaling, ScoreRanking
from crosstrain.report.measures import amount, notation, times, within
from crosstrain.study.sweeps import value_label
from crosstrain.wording import counted, listed

MOST_WORDS = 25


def headline(analysis: Analysis) -> str:
    """Long names give way first to a shorter sentence, and then to an ellipsis."""
    choices = list(_choices(analysis))
    words = next((each for each in choices if len(each.split()) <= MOST_WORDS), choices[-1]).split()
    return " ".join(words[:MOST_WORDS]) + ("..." if len(words) > MOST_WORDS else ".")


def _choices(analysis: Analysis) -> Iterator[str]:
    scored = analysis.scored_groups
    if not scored and analysis.unproven:
        yield "Every finished run is unproven, so there is no verdict"
    elif not analysis.groups:
        yield "No run has finished"
    elif not scored and (finished := [group for group in analysis.groups if group.finished]):
        yield f"No run has a finite test {finished[0].metric.title}, so there is no verdict"
    elif not scored:
        yield "Every run diverged, so try a lower learning rate"
    elif analysis.reader == "machines":
        yield from _machines(analysis)
    elif analysis.reader == "settings":
        yield from best_setting(analysis.scored_rankings[0])
    elif analysis.standings:
        standing = analysis.standings[0]
        said = fastest(standing)
        if not standing.is_unfair:
            if standing.kind == "frameworks" and standing.preset:
                said = f"{under(standing)}, {lowered(said)}"
            yield said + _scores(standing)
        yield said
    elif analysis.scalings:
        yield scaled(analysis.scalings[0])
    else:
        group = scored[0]
        model = group.record.config.experiment.model
        name = group.label if len(scored) > 1 else f"The model {model}"
        if confused := _most_confused(group):
            yield f"{name} {reaches(group)}, and most often takes {confused[0]} for {confused[1]}"
        yield f"{name} {reaches(group)}"
        yield f"The model {reaches(group)}"


def under(standing: SpeedRanking) -> str:
    """Name the preset of a contest that leads a sentence, so that `tuned` passes for no more."""
    if standing.ranks_rewrites:
        return "With crosstrain's rewrites (tuned)"
    return f"Under {standing.preset}"


def lowered(sentence: str) -> str:
    """Only a sentence's own first word is lowered, and never a name."""
    word, _, rest = sentence.partition(" ")
    own = ("All", "Which", "Whether", "The", "No", "Under", "With")
    return f"{word.lower()} {rest}" if word in own else sentence


def _score_of(group: Group, measure: str | None = None) -> str:
    value = group.estimates[measure or group.metric.name].value
    return f"{value:.1%}" if group.metric.is_share else amount(value)


def fastest(standing: SpeedRanking) -> str:
    entries, leaders = standing.entries, standing.leaders
    first, last, everyone = entries[0], entries[-1], _all_of(standing)
    if standing.is_unfair:
        how = "run the same job" if standing.kind == "sources" else "compute the same thing"
        return f"{everyone} did not {how}, so this is no fair comparison"
    if all(ratio.is_equal for ratio in standing.ratios):
        return f"{everyone} train equally fast, to {within(max(r.margin for r in standing.ratios))}"
    assert first.over_slowest and first.over_next
    if len(leaders) == len(entries) or first.over_slowest.outcome != "faster":
        if len(entries) == 2:
            return f"Which of {everyone} trains faster is undecided"
        return f"Which of {everyone.removeprefix('All ')} trains fastest is undecided"
    over_last = f"{times(first.over_slowest.estimate.value)}× as fast as {last.title}"
    if len(leaders) > 1:
        return f"{listed(each.title for each in leaders)} train fastest, up to {over_last}"
    if len(entries) == 2:
        return f"{first.title} trains {over_last}"
    over_next = f"{times(first.over_next.estimate.value)}× as fast as {entries[1].title}"
    return f"{first.title} trains fastest, {over_next} and {over_last}"


def _all_of(standing: SpeedRanking) -> str:
    if len(standing.entries) == 2:
        return " and ".join(entry.title for entry in standing.entries)
    noun = "results" if standing.kind == "sources" else standing.kind
    return f"All {len(standing.entries)} {noun}"


def _scores(standing: SpeedRanking) -> str:
    """Say what the contestants scored, as the rest of a sentence."""
    if (count := len(standing.entries[0].groups)) > 1:
        return f", on average over {count:,} experiments"
    metric, groups = standing.first.metric, standing.groups
    # The rounds time even a contender whose every run diverged.
    if not all(metric.name in group.estimates for group in groups):
        return ""
    best, *_, worst = sorted(groups, key=lambda g: -metric.sign * g.estimates[metric.name].value)
    if any(each.better for each in standing.comparisons):
        first, last = title_of(best, standing.kind), title_of(worst, standing.kind)
        return f"; {first} reaches {_score_of(best)} {metric.title}, and {last} {_score_of(worst)}"
    reached = _with_loss(best, f"{_score_range(groups)} {metric.title}")
    return f"; {'both' if len(groups) == 2 else 'all'} reach {reached}"


def _score_range(groups: Sequence[Group]) -> str:
    ordered = sorted(groups, key=lambda group: group.estimates[group.metric.name].value)
    low, high = _score_of(ordered[0]), _score_of(ordered[-1])
    dash = " to " if low.startswith("-") else "–"
    return high if low == high else f"{low.removesuffix('%')}{dash}{high}"


def _with_loss(group: Group, score: str) -> str:
    loss = group.metric.with_loss and group.estimates.get("test_loss")
    return f"{score} (loss {amount(loss.value)})" if loss else score


def _setting_of(group: Group) -> str:
    swept = group.record.config.swept
    if not swept or group.experiment in group.folder.index.display_names:
        return group.experiment_title
    return ", ".join(f"{key}={value_label(value)}" for key, value in swept.items())


def _without_winner(ranking: ScoreRanking, among: str) -> Iterator[str]:
    """An experiment's difference from its base is a test, and no choice among scores."""
    metric = ranking.best.metric
    for group, each in ranking.contrasts.items():
        if not ranking.sweep and len(ranking.groups) == 2 and each.score and each.score.clear:
            apart = f"{_gap(each.score.estimate.value, group)} {_setting_of(each.second)}"
            yield f"{_setting_of(group)} reaches {_score_of(group)} test {metric.title}, {apart}"
    scored = [group for group in ranking.groups if metric.name in group.estimates]
    yield (
        f"No winner is named among {among}, since there is no validation split; "
        f"test {metric.title} is {_score_range(scored)}"
    )


def _gap(gap: float, group: Group) -> str:
    metric = group.metric
    size = f"{abs(gap) * 100:.1f} points" if metric.is_share else notation(metric).show(abs(gap))
    return f"{size} {'above' if gap > 0 else 'below'}"


def best_setting(ranking: ScoreRanking) -> Iterator[str]:
    among = counted(len(ranking.groups), "setting" if ranking.sweep else "experiment")
    if not ranking.is_ranked:
        yield from _without_winner(ranking, among)
        return
    best, *others = ranking.groups
    name, measure = _setting_of(best), ranking.measure
    score = f"{_score_of(best, measure)} {ranking.split} {best.metric.title}"
    tied = sum(not behind for behind in ranking.behind.values())
    if not any(group.finished for group in others):
        yield f"{name} reaches {score}, and the rest diverged"
    elif not tied:
        lead = ranking.contrasts.get(best)
        base = lead.second if lead and lead.score and lead.score.clear else others[0]
        if measure in base.estimates:
            gap = _gap(best.estimates[measure].value - base.estimates[measure].value, best)
            other = "the next" if base is others[0] and ranking.sweep else _setting_of(base)
            yield f"{name} is the best of {among}, at {score}, {gap} {other}"
        yield f"{name} is the best of {among}, at {score}"
    elif False not in ranking.behind.values():
        yield f"{name} scored best of {among}, at {score} on a single seed"
    else:
        rivals = _setting_of(others[0]) if len(others) == 1 else counted(tied, "other")
        yield f"{name} and {rivals} share the lead among {among}, at up to {score}"
    yield f"The best of {among} reaches {score}"


def scaled(scaling: Scaling) -> str:
    last, ratio = list(scaling.speed_ups.items())[-1]
    workers, fewest = last.conditions.show("workers"), scaling.baseline.conditions.workers
    if ratio.p is None:
        return f"Whether {workers} train faster than {fewest} is undecided"
    efficiency = f"{scaling.efficiency(last).value:.0%} efficiency in {scaling.kind} scaling"
    return f"{workers} train {times(ratio.estimate.value)}× as fast as {fewest}, at {efficiency}"


def reaches(group: Group) -> str:
    score = _with_loss(group, f"{_score_of(group)} {group.metric.title}")
    count, tokens = group.record.dataset.count("test"), group.runs[0].objective.tokens_per_sample
    tested = counted(count * tokens, "test token") if tokens else counted(count, "test example")
    return f"reaches {score} on {tested}"


def _most_confused(group: Group) -> Sequence[str]:
    counts: Counter[tuple[str, str]] = Counter()
    for run in group.finished:
        if isinstance(each := run.evaluation, ClassEvaluation):
            for true, predicted, count in each.test.confusion:
                if true != predicted:
                    counts[f"“{each.classes[true]}”", f"“{each.classes[predicted]}”"] += count
    return next((pair for pair, count in counts.most_common(1) if count), ())


def _machines(analysis: Analysis) -> Iterator[str]:
    if len(analysis.sources) == 1:
        best = analysis.scores[0]
        score = f"{amount(best.estimate.value)} GFLOP/s in {best.group.framework_title}"
        if failed := listed(each.check for each in analysis.sources[0].failed_checks):
            yield f"This machine fails its health check of {failed}"
        else:
            yield f"This machine scores {score}, and passes every health check"
        return
    if not analysis.standings:
        yield "These results have no speeds in common, so they cannot be ranked"
        return
    said = fastest(analysis.standings[0])
    if failed := listed(source.label for source in analysis.sources if source.failed_checks):
        yield f"{said}; {failed} failed a health check"
        yield f"{failed} failed a health check"
    elif any(source.health for source in analysis.sources):
        yield f"{said}; every health check passes"
    elif not analysis.standings[0].is_unfair:
        yield said + _regressions(analysis)
    yield said


def _regressions(analysis: Analysis) -> str:
    """A machine that is slower than another has not regressed."""
    single = [each for each in analysis.comparisons if len(each.pairs) == 1]
    metric, baseline = single[0].metric, analysis.sources[0].label
    if worse := [each for each in single if each.better == baseline]:
        return f"; {listed(each.first.source for each in worse)} regressed in {metric.title}"
    alike = [each for each in single if each.first.conditions == each.second.conditions]
    if slower := [each for each in alike if each.speed and each.speed.outcome == "slower"]:
        return f"; {listed(each.first.source for each in slower)} regressed in speed"
    change = "loss of" if metric.higher_is_better else "rise in"
    return ", with no clear regression" if alike else f", with no clear {change} {metric.title}"
