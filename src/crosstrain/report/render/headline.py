"""The answer to the reader's question, in one short sentence."""

from collections import Counter
from collections.abc import Iterator, Sequence

from crosstrain.objectives.classification import ClassEvaluation
from crosstrain.report.analysis import Analysis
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
    elif not scored:
        yield (
            "Every run diverged, so try a lower learning rate"
            if analysis.groups
            else "No run has finished"
        )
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
        which = everyone if len(entries) == 2 else everyone.removeprefix("All ")
        return (
            f"Which of {which} trains {'faster' if len(entries) == 2 else 'fastest'} is undecided"
        )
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
    nouns = {"frameworks": "frameworks", "experiments": "experiments", "sources": "results"}
    return f"All {len(standing.entries)} {nouns[standing.kind]}"


def _scores(standing: SpeedRanking) -> str:
    """Say what the contestants scored, as the rest of a sentence."""
    if (count := len(standing.entries[0].groups)) > 1:
        return f", on average over {count:,} experiments"
    metric = standing.first.metric
    # The rounds time even a contender whose every run diverged.
    if not all(metric.name in entry.groups[0].estimates for entry in standing.entries):
        return ""
    entries = sorted(
        standing.entries,
        key=lambda entry: -metric.sign * entry.groups[0].estimates[metric.name].value,
    )
    best, worst = (_score_of(entry.groups[0]) for entry in (entries[0], entries[-1]))
    if any(each.better for each in standing.comparisons):
        return (
            f"; {entries[0].title} reaches {best} {metric.title}, and {entries[-1].title} {worst}"
        )
    low, high = (worst, best) if metric.higher_is_better else (best, worst)
    reach = best if best == worst else f"{low.removesuffix('%')}–{high}"
    reached = _with_loss(entries[0].groups[0], f"{reach} {metric.title}")
    return f"; {'both' if len(entries) == 2 else 'all'} reach {reached}"


def _with_loss(group: Group, score: str) -> str:
    loss = group.metric.with_loss and group.estimates.get("test_loss")
    return f"{score} (loss {amount(loss.value)})" if loss else score


def _setting_of(group: Group) -> str:
    swept = group.record.config.swept
    if not swept or group.experiment in group.index.display_names:
        return group.experiment_title
    return ", ".join(f"{key}={value_label(value)}" for key, value in swept.items())


def _without_winner(ranking: ScoreRanking) -> Iterator[str]:
    """An experiment's difference from its base is a test, and no choice among scores."""
    metric = ranking.best.metric
    scored = [place for place in ranking.places if ranking.measure in place.group.estimates]
    groups = sorted((p.group for p in scored), key=lambda g: g.estimates[ranking.measure].value)
    low, high = _score_of(groups[0]), _score_of(groups[-1])
    reach = high if low == high else f"{low.removesuffix('%')}–{high}"
    among = counted(len(ranking.places), "setting" if ranking.sweep else "experiment")
    for place in scored if not ranking.sweep and len(ranking.places) == 2 else ():
        if place.base and place.difference and place.difference.clear:
            gap = _gap(place.difference.estimate.value, place.group)
            yield (
                f"{_setting_of(place.group)} reaches {_score_of(place.group)} test {metric.title}, "
                f"{gap} {_setting_of(place.base)}"
            )
    yield (
        f"No winner is named among {among}, since there is no validation split; "
        f"test {metric.title} is {reach}"
    )


def _gap(gap: float, group: Group) -> str:
    metric = group.metric
    size = f"{abs(gap) * 100:.1f} points" if metric.is_share else notation(metric).show(abs(gap))
    return f"{size} {'above' if gap > 0 else 'below'}"


def best_setting(ranking: ScoreRanking) -> Iterator[str]:
    if not ranking.is_ranked:
        yield from _without_winner(ranking)
        return
    best, others = ranking.best, ranking.places[1:]
    score = f"{_score_of(best, ranking.measure)} {ranking.split} {best.metric.title}"
    tied = sum(not place.behind for place in others)
    among = counted(len(ranking.places), "setting" if ranking.sweep else "experiment")
    if not any(place.group.finished for place in others):
        yield f"{_setting_of(best)} reaches {score}, and the rest diverged"
    elif not tied:
        lead, runner_up = ranking.places[0].difference, others[0].group
        base = ranking.places[0].base if lead and lead.clear else runner_up
        if base and ranking.measure in base.estimates:
            gap = best.estimates[ranking.measure].value - base.estimates[ranking.measure].value
            other = "the next" if base is runner_up and ranking.sweep else _setting_of(base)
            apart = f"{_gap(gap, best)} {other}"
            yield f"{_setting_of(best)} is the best of {among}, at {score}, {apart}"
        yield f"{_setting_of(best)} is the best of {among}, at {score}"
    elif all(place.behind is not False for place in others):
        yield f"{_setting_of(best)} scored best of {among}, at {score} on a single seed"
    else:
        rivals = _setting_of(others[0].group) if len(others) == 1 else counted(tied, "other")
        yield f"{_setting_of(best)} and {rivals} share the lead among {among}, at up to {score}"
    yield f"The best of {among} reaches {score}"


def scaled(scaling: Scaling) -> str:
    last, fewest = scaling.points[-1], scaling.baseline.conditions.workers
    workers, ratio = last.group.conditions.show("workers"), last.speed_up.value
    if last.finding.p is None:
        return f"Whether {workers} train faster than {fewest} is undecided"
    efficiency = f"{last.efficiency.value:.0%} efficiency in {scaling.kind} scaling"
    return f"{workers} train {times(ratio)}× as fast as {fewest}, at {efficiency}"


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
    checked = [(source.label, source.health) for source in analysis.sources if source.health]
    failed = [(label, c.check) for label, health in checked for c in health.checks if not c.ok]
    if len(analysis.sources) == 1:
        best = analysis.scores[0]
        score = f"{amount(best.estimate.value)} GFLOP/s in {best.groups[0].framework_title}"
        if failed:
            yield f"This machine fails its health check of {listed(check for _, check in failed)}"
        else:
            yield f"This machine scores {score}, and passes every health check"
        return
    if not analysis.standings:
        yield "These results have no speeds in common, so they cannot be ranked"
        return
    standing = analysis.standings[0]
    if failed:
        yield f"{fastest(standing)}; {listed(label for label, _ in failed)} failed a health check"
        yield f"{listed(label for label, _ in failed)} failed a health check"
    elif checked:
        yield f"{fastest(standing)}; every health check passes"
    elif not standing.is_unfair:
        yield fastest(standing) + _regressions(analysis)
    yield fastest(standing)


def _regressions(analysis: Analysis) -> str:
    """A machine that is slower than another has not regressed."""
    single = [each for each in analysis.comparisons if len(each.pairs) == 1]
    metric, baseline = single[0].metric, analysis.sources[0].label
    if worse := [each for each in single if each.better == baseline]:
        return f"; {listed(each.first.source for each in worse)} regressed in {metric.title}"
    alike = [each for each in single if each.first.conditions == each.second.conditions]
    if slower := [each for each in alike if each.speed and each.speed.outcome == "slower"]:
        return f"; {listed(each.first.source for each in slower)} regressed in speed"
    return ", with no clear regression" if alike else f", with no clear loss of {metric.title}"
