"""The conclusions in words: who won, by how much, and whether to believe it."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from crosstrain import statistics
from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.comparisons import Comparison, Finding
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.sweeps import Ranking, Scaling
from crosstrain.report.measures import amount, capitalised, notation, span, times
from crosstrain.statistics import Estimate
from crosstrain.study.sweeps import value_label
from crosstrain.wording import counted

MAX_FINDINGS = 7


@dataclass(frozen=True)
class Sentence:
    before: str
    point: str
    """The words to read first."""
    after: str

    def __str__(self) -> str:
        return self.before + self.point + self.after


def verdict(analysis: Analysis) -> list[Sentence]:
    """The first sentence stands alone, so it names the preset and the hardware."""
    sentences: list[Sentence] = []
    for subject in _subjects(analysis):
        lead = not sentences
        if isinstance(subject, Comparison):
            sentences.append(_compared(subject, lead, len(analysis.experiments) > 1))
        elif isinstance(subject, Ranking):
            sentences.append(_ranked(subject, lead))
        else:
            sentences.append(_scaled(subject, lead))
    if not sentences:
        finished = [group for group in analysis.groups if group.metric.name in group.estimates]
        several = len(analysis.groups) > 1
        sentences = [_alone(group, several) for group in finished] or [_nothing(analysis)]
    if len(sentences) > MAX_FINDINGS:
        left = len(sentences) - MAX_FINDINGS + 1
        sentences[MAX_FINDINGS - 1 :] = [
            Sentence(f"The tables hold {left:,} more results.", "", "")
        ]
    return sentences + _grounds(analysis)


def _subjects(analysis: Analysis) -> Iterator[Comparison | Ranking | Scaling]:
    measured = [each for each in analysis.comparisons if each.speed or each.score]
    overall = sorted((each for each in measured if each.overall), key=_prominence)
    if len(analysis.sources) > 1:
        yield from overall
        return
    by_preset = gather(overall, lambda each: (each.names, each.first.conditions.preset))
    yield from (alike[0] for alike in by_preset.values())
    yield from (
        ranking for ranking in analysis.rankings if ranking.measure in ranking.best.estimates
    )
    yield from analysis.scalings
    rest = [each for alike in by_preset.values() for each in alike[1:]]
    rest += [each for each in measured if each.kind == "experiments"]
    yield from sorted(rest, key=lambda each: not _says_something(each))


def _says_something(comparison: Comparison) -> bool:
    return any(each and each.clear for each in (comparison.speed, comparison.score))


def _prominence(comparison: Comparison) -> tuple[float, ...]:
    """Sound comparisons first, then the default preset, then the two fastest frameworks."""
    speed, first = comparison.speed, comparison.first
    doubts = (
        comparison.parity_failed or comparison.jobs_differ,
        speed is None,
        first.cached_features,
        bool(speed and speed.p is None),
    )
    if comparison.kind == "sources":
        return (*doubts, not _says_something(comparison), first.conditions.preset != "tuned")
    rates = [group.estimates.get("samples_per_s") for group in comparison.pairs[0]]
    slower = min(rate.value if rate else 0.0 for rate in rates)
    crosses = bool(comparison.crosses)
    return (*doubts, crosses, first.conditions.preset != "tuned", -len(comparison.pairs), -slower)


def _compared(comparison: Comparison, lead: bool, among_others: bool) -> Sentence:
    first, second = comparison.names
    speed, score = comparison.speed, comparison.score
    if speed and speed.estimate.value < 1:
        first, second = second, first
        speed, score = _inverse(speed), score and _negated(score)
    before = _scope(comparison, lead, among_others)
    if comparison.parity_failed:
        before = f"Parity failed, so this is not like for like: {_lowered(before)}"
    if comparison.jobs_differ:
        before = f"The jobs differ, so this is not like for like: {_lowered(before)}"
    if speed is None:
        assert score
        return Sentence(before, *_score_alone(score, comparison.metric, first, second))
    point, after = _speed(speed, first, second, lead)
    if score:
        joint = ", with" if speed.clear else ", and" if speed.p is not None else "; there is"
        after += _score(score, comparison.metric, (first, second), joint, lead)
    return Sentence(before, point, f"{after}.")


def _scope(comparison: Comparison, lead: bool, among_others: bool) -> str:
    first, second = comparison.first, comparison.second
    crossed = [name.partition(" ")[0] for name in comparison.crosses]

    def condition(name: str) -> str:
        sides = [group.conditions.show(name) for group in (first, second)]
        if name not in crossed:
            return sides[0]
        return " and ".join(
            f"{side} ({owner})" if side != owner else side
            for side, owner in zip(sides, comparison.names, strict=True)
        )

    words = []
    lone = among_others and comparison.overall and len(comparison.pairs) == 1
    if lone and first.experiment != first.conditions.preset:
        words.append(f"for {first.experiment}")
    if comparison.kind != "frameworks":
        frameworks = dict.fromkeys(group.framework for group in (first, second))
        words.append(f"in {' against '.join(frameworks)}")
    if lead or comparison.kind != "experiments":
        words.append(f"with the {condition('preset')} preset{'s' if 'preset' in crossed else ''}")
    if comparison.kind == "sources" and not lead:
        # The lead and a warning have said it, and it is the same for every sentence.
        crossed = [name for name in crossed if name not in ("hardware", "threads")]
    if lead or "hardware" in crossed or first.qualifier:
        words.append(f"on {condition('hardware')}")
    extras = [
        condition(name)
        for name, usual in (("precision", "float32"), ("workers", 1), ("threads", None))
        if name in crossed or (usual and getattr(first.conditions, name) != usual)
    ]
    if "execution.threads" in first.record.setup.swept and "threads" not in crossed:
        extras.append(condition("threads"))
    if first.cached_features and second.cached_features:
        extras.append("cached features, not the whole network")
    if extras:
        words.append(f"({'; '.join(extras)})")
    return capitalised(" ".join(words)) + ", "


def _speed(finding: Finding, faster: str, slower: str, lead: bool) -> tuple[str, str]:
    estimate = finding.estimate
    ratio = f"{times(estimate.value)}×"
    evidence = _evidence(estimate, span(estimate.interval or (1, 1), times) + "×", lead)
    spread = ""
    if len(finding.by_experiment) > 1:
        ends = span((min(finding.by_experiment), max(finding.by_experiment)), times)
        spread = f" on average over {len(finding.by_experiment):,} experiments"
        evidence += f"; single experiments {ends}×"
    if finding.clear:
        return f"{faster} trains {ratio} as fast as {slower}", f"{spread} ({evidence})"
    if finding.p is None:
        marks = " and ".join(finding.marks)
        doubt = (
            f"{marks} runs are no fair test" if marks else "one seed cannot tell that from noise"
        )
        # The doubt is part of the point, or a glance would take the figure for a win.
        point = f"{faster} measured {ratio} as fast as {slower}{spread}, but {doubt}"
        return point, f" ({evidence})" if estimate.interval else ""
    after = f" ({faster} measured {ratio} as fast{spread}; {evidence}{_allowing(finding)})"
    return f"there is no clear difference in speed between {faster} and {slower}", after


def _score(finding: Finding, metric: Metric, names: tuple[str, str], joint: str, lead: bool) -> str:
    estimate, written = finding.estimate, notation(metric)
    gap = written.show(abs(estimate.value)) + written.gap_unit
    if estimate.interval is None:
        return f"; their {metric.title} was " + (f"{gap} apart" if estimate.value else "the same")
    if finding.clear:
        ends = span(sorted(map(abs, estimate.interval)), written.show)
        winner = names[metric.sign * estimate.value < 0]
        return f"; {winner} is {metric.comparative} by {gap} ({ends})"
    ends = span(estimate.interval, written.show_gap) + written.gap_unit
    figures = f" ({names[0]} {ends}{_allowing(finding)})" if lead or finding.clear_alone else ""
    return f"{joint} no clear difference in {metric.title}{figures}"


def _score_alone(finding: Finding, metric: Metric, first: str, second: str) -> tuple[str, str]:
    if metric.sign * finding.estimate.value < 0:
        first, second, finding = second, first, _negated(finding)
    estimate, written = finding.estimate, notation(metric)
    gap = written.show(abs(estimate.value)) + written.gap_unit
    side, more = ("above", "more") if metric.higher_is_better else ("below", "less")
    if estimate.interval is None:
        doubt = ", but one seed cannot tell that from noise" if estimate.value else ""
        score = f"{gap} {side}" if estimate.value else "the same as"
        return f"{first} scored {score} {second}{doubt}", "."
    gain = statistics.mapped(estimate, lambda change: metric.sign * change)
    evidence = _evidence(estimate, span(gain.interval or (), written.show_gap), lead=True)
    if finding.clear:
        return f"{first} is {metric.comparative} than {second} by {gap}", f" ({evidence})."
    after = f" ({first} scored {gap} {more}; {evidence}{_allowing(finding)})."
    return f"there is no clear difference in {metric.title} between {first} and {second}", after


def _evidence(estimate: Estimate, ends: str, lead: bool) -> str:
    return f"95% interval {ends}, {estimate.n} seeds" if lead else ends


def _allowing(finding: Finding) -> str:
    return f", but not beyond chance among {finding.family} tests" if finding.clear_alone else ""


def _inverse(finding: Finding) -> Finding:
    return replace(
        finding,
        estimate=statistics.mapped(finding.estimate, lambda ratio: 1 / ratio),
        by_experiment=tuple(1 / each for each in finding.by_experiment),
    )


def _negated(finding: Finding) -> Finding:
    return replace(finding, estimate=statistics.mapped(finding.estimate, operator.neg))


def _lowered(text: str) -> str:
    return text[0].lower() + text[1:]


def _where(group: Group, lead: bool) -> str:
    conditions = f" with the {group.conditions.preset} preset on {group.conditions.hardware}"
    return f"In {group.framework}{conditions if lead else ''}, "


def _with_interval(estimate: Estimate, show: Callable[[float], str], unit: str) -> str:
    interval = f" ({span(estimate.interval, show)})" if estimate.interval else ""
    return f"{show(estimate.value)}{unit}{interval}"


def _ranked(ranking: Ranking, lead: bool) -> Sentence:
    best, others = ranking.best, ranking.places[1:]
    swept = best.record.setup.swept
    setting = ", ".join(f"{key}={value_label(value)}" for key, value in swept.items())
    written = notation(best.metric)
    score = _with_interval(best.estimates[ranking.measure], written.show, written.unit)
    tied = sum(not place.behind for place in others)
    rest = "the rest" if len(others) > 1 else "the other"
    if not any(place.group.finished for place in others):
        trust = f"while {rest} diverged"
    elif not tied:
        trust = f"clearly ahead of {rest}"
    elif all(place.behind is not False for place in others):
        trust = "but one seed cannot tell that from noise"
    else:
        trust = f"with no clear difference from {counted(tied, 'other')}"
    return Sentence(
        _where(best, lead),
        f"{setting} leads {ranking.sweep}",
        f" ({len(ranking.places):,} settings) at {score} "
        f"{ranking.split} {best.metric.title}, {trust}.",
    )


def _scaled(scaling: Scaling, lead: bool) -> Sentence:
    last = scaling.points[-1]
    doubts = [f"{mark} runs" for mark in last.finding.marks]
    if last.speed_up.interval is None:
        doubts.append("one seed")
    if last.group.cached_features:
        doubts.append("cached features")
    interval = f" ({span(last.speed_up.interval, times)}×)" if last.speed_up.interval else ""
    return Sentence(
        f"For {scaling.sweep} {_lowered(_where(last.group, lead))}",
        f"{last.group.conditions.show('workers')} train "
        f"{times(last.speed_up.value)}× as fast as {scaling.baseline.conditions.workers}",
        f"{interval}: {last.efficiency.value:.0%} efficiency in {scaling.kind} scaling"
        + (f", from {' and '.join(doubts)}." if doubts else "."),
    )


def _alone(group: Group, several: bool) -> Sentence:
    conditions, estimates = group.conditions, group.estimates
    score, written = estimates[group.metric.name], notation(group.metric)
    after = f" ({span(score.interval, written.show)}, a 95% interval)" if score.interval else ""
    if speed := estimates.get("samples_per_s"):
        after += f" at {_with_interval(speed, amount, ' samples a second')}"
        if group.cached_features:
            after += " on cached features, not the whole network"
        if group.timing_marks:
            after += f" in {' and '.join(group.timing_marks)} runs"
    seeds = f"over {score.n} seeds" if score.interval else "from a single seed"
    return Sentence(
        f"With the {conditions.preset} preset on {conditions.hardware}, ",
        f"{group.label if several else group.framework} reaches "
        f"{written.show(score.value)}{written.unit} test {group.metric.title}",
        f"{after}, {seeds}.",
    )


def _nothing(analysis: Analysis) -> Sentence:
    if not analysis.groups:
        return Sentence("", "No run has finished", ", so there is nothing to compare.")
    conditions = analysis.groups[0].conditions
    return Sentence(
        f"With the {conditions.preset} preset on {conditions.hardware}, ",
        "every run diverged",
        ". Try a lower learning rate.",
    )


def _grounds(analysis: Analysis) -> list[Sentence]:
    """Why to believe it. A failure of parity is a warning, and opens each sentence it touches."""
    called = any(map(_says_something, analysis.comparisons))
    corrected = (
        "Each clear difference holds after allowing for the number of tests." if called else ""
    )
    records = [record for source in analysis.sources for record in source.parity]
    errors = [c.error for source in analysis.sources for p in source.proofs for c in p.comparisons]
    to = f": its largest error against the original is {max(errors, default=0):.1g}, in float64."
    proven = [Sentence("", "The import is proven", to)] if errors else []
    if len(analysis.sources) > 1 or {record.outcome for record in records} != {"holds"}:
        return proven + ([Sentence(corrected, "", "")] if called else [])
    count = len(gather(records, lambda record: record.experiment))
    where = "" if count == 1 else f" in all {count:,} experiments".replace("all 2 ", "both ")
    if count < len(analysis.experiments):
        where = f" in the {counted(count, 'experiment')} that ran on more than one"
    after = f": the frameworks computed the same thing{where}. {corrected}"
    return [*proven, Sentence("", "Parity holds", after.rstrip())]
