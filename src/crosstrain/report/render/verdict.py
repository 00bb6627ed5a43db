"""The conclusions in words: the headline, its conditions, and what else was found."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.contrasts import Contrast
from crosstrain.report.analysis.findings import disagreement
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.report.analysis.standings import SpeedRanking
from crosstrain.report.analysis.sweeps import ScoreRanking
from crosstrain.report.measures import amount, capitalised, notation, times, within
from crosstrain.report.render import headline as words
from crosstrain.report.render.headline import lowered
from crosstrain.wording import counted, listed

MAX_FINDINGS = 6
_TUNED = "is the same model with crosstrain's rewrites and each framework's best settings"


@dataclass(frozen=True)
class Verdict:
    headline: str
    conditions: str
    findings: tuple[str, ...]

    @property
    def sentences(self) -> list[str]:
        return list(filter(None, [self.headline, self.conditions, *self.findings]))


def verdict(analysis: Analysis) -> Verdict:
    is_of_speed = analysis.reader in ("speed", "machines") and not analysis.is_one_benchmark
    standing = analysis.standings[0] if is_of_speed and analysis.standings else None
    others = list(dict.fromkeys(_other_results(analysis)))
    if len(others) > MAX_FINDINGS:
        shown = others[: MAX_FINDINGS - 1]
        others = [*shown, f"The tables hold {len(others) - len(shown):,} more results"]
    grounds, tuned = list(_grounds(analysis)), list(_tuned(analysis))
    if standing:
        findings = [*_qualifications(standing), *grounds, *others, *tuned]
    else:
        findings = [*others, *tuned, *grounds]
    conditions = _conditions(_leading_groups(analysis), standing)
    return Verdict(words.headline(analysis), conditions, tuple(f"{each}." for each in findings))


def _leading_groups(analysis: Analysis) -> Sequence[Group]:
    if analysis.reader == "settings":
        return analysis.scored_rankings[0].groups
    if analysis.standings:
        return analysis.standings[0].groups
    return list(analysis.scalings[0].speed_ups) if analysis.scalings else analysis.groups


def _conditions(groups: Sequence[Group], standing: SpeedRanking | None) -> str:
    """Name what all of the leading results have in common."""
    if not groups:
        return ""

    def shared(values: Iterator[object]) -> str:
        found = set(values)
        return str(found.pop()) if len(found) == 1 else ""

    def condition(name: str) -> str:
        return shared(group.conditions.show(name) for group in groups)

    model = shared(group.record.config.experiment.model for group in groups)
    dataset = shared(group.record.config.experiment.dataset for group in groups)
    timed = (g.rounds.timed.machine.hardware for g in groups if standing and g.rounds)
    hardware = shared(timed) or condition("hardware")
    parts = [
        f"model {model} on {dataset}" if model and dataset else dataset and f"dataset {dataset}",
        shared(group.framework_title for group in groups),
        condition("preset") and f"{condition('preset')} preset",
        "cached features, not the whole network" if all(g.cached_features for g in groups) else "",
        hardware,
        condition("threads") if condition("device") == "cpu" else "",
        condition("workers") if groups[0].conditions.workers > 1 else "",
        condition("precision"),
        counted(len({run.id.seed for group in groups for run in group.runs}), "seed"),
    ]
    text = " · ".join(filter(None, parts))
    text = capitalised(text) if parts[0] else text
    if not standing:
        return f"{text}."
    ratio = standing.ratios[0]
    rounds = f"Speed is from short rounds over {ratio.estimate.n} launches"
    return f"{text}. {rounds if ratio.basis == 'rounds' else capitalised(str(ratio.remark))}."


def _qualifications(standing: SpeedRanking) -> Iterator[str]:
    if standing.tuned:
        yield f"Under tuned, {lowered(words.fastest(standing.tuned))}"
    reasons = [(e, str(e.speed.reason)) for e in standing.comparisons if e.speed and e.speed.reason]
    for reason, alike in group_by(reasons, lambda each: each[1]).items():
        pairs = listed(" against ".join(each.faster_first.titles) for each, _ in alike)
        yield f"Undecided for {pairs}: {reason}"


def _other_results(analysis: Analysis) -> Iterator[str]:
    """The most important come first, and a result may come again."""
    if analysis.is_one_benchmark:
        assert analysis.sources[0].health
        rate = amount(analysis.sources[0].health.product_gflop_per_s)
        yield f"A large float32 matrix product runs at {rate} GFLOP/s here"
        yield from (capitalised(each.detail) for each in analysis.sources[0].failed_checks)
        return
    # The headline has told of the first ranking, standing or scaling.
    reader, standings, scalings = analysis.reader, analysis.standings, analysis.scalings
    ranked = list(_ranked(analysis.scored_rankings, skip_first=reader == "settings"))
    if reader == "settings":
        yield from ranked
    elif standings:
        standings = standings[1:]
    elif reader == "speed":
        scalings = scalings[1:]
    told = [each.tuned for each in analysis.standings if each.tuned]
    standings = [s for s in standings if not (_is_of_presets(s) or any(s is t for t in told))]
    # A preset's further standings say much the same as its first, so they come last.
    by_preset = group_by(standings, lambda each: (each.kind, each.first.conditions.preset))
    yield from (_within(alike[0]) for alike in by_preset.values())
    yield from ranked
    for scaling in scalings:
        where = f"{scaling.sweep} in {scaling.baseline.contender}"
        yield f"For {where}, {lowered(words.scaled(scaling))}"
    if reader == "model" and (scored := analysis.scored_groups):
        yield from (f"{group.label} {words.reaches(group)}" for group in scored[1:])
        unit, speed = scored[0].quoted_speed
        if speed:
            what = unit.removesuffix("_per_s")
            yield f"It trains at {amount(speed.value)} {what} a second" + _marked(scored[0])
    if reader == "machines":
        yield from _changes([each for each in analysis.comparisons if each.overall])
    yield from _against_originals(analysis)
    yield from map(_within, standings)


def _within(standing: SpeedRanking) -> str:
    where = f"In {standing.scope}"
    if standing.kind == "frameworks" and standing.preset:
        preset = words.under(standing)
        if standing.scope == standing.preset:
            where = preset
        elif not standing.first.is_twin:
            where += f", {lowered(preset)}"
    beside = f"; under tuned, {lowered(words.fastest(standing.tuned))}" if standing.tuned else ""
    return f"{where}, {lowered(words.fastest(standing))}{beside}"


def _marked(group: Group) -> str:
    marks = ["cached features"] if group.cached_features else []
    marks += () if group.rounds else group.timing_marks
    return f" ({', '.join(marks)})" if marks else ""


def _ranked(rankings: Sequence[ScoreRanking], skip_first: bool) -> Iterator[str]:
    """Frameworks that agree on the best setting make one sentence."""
    alike = group_by(
        rankings, lambda r: (r.sweep, r.best.experiment, r.is_ranked or r.best.contender)
    ).values()
    for position, (first, *rest) in enumerate(alike):
        if position or not skip_first:
            where = listed(each.best.contender for each in (first, *rest))
            yield f"In {where}, {lowered(next(words.best_setting(first)))}"
        elif rest:
            yield f"The same one comes first in {listed(each.best.contender for each in rest)}"


def _changes(comparisons: Sequence[Contrast]) -> Iterator[str]:
    for each in (each.faster_first for each in comparisons if not each.jobs_differ):
        is_news = len(comparisons) > 1 and not each.first.folder.index.benchmark
        if is_news and each.speed and each.speed.outcome == "faster":
            ratio = times(each.speed.estimate.value)
            yield f"In {each.scope}, {each.titles[0]} trains {ratio}× as fast as {each.titles[1]}"
        if each.better and each.score:
            written = notation(each.metric)
            gap = written.show(abs(each.score.estimate.value)) + written.gap_unit
            yield f"In {each.scope}, {each.better} is {each.metric.comparative} by {gap}"


def _against_originals(analysis: Analysis) -> Iterator[str]:
    found = [each for each in analysis.comparisons if each.second.is_original and each.speed]
    found += [each.stock for each in found if each.stock]
    by_model = group_by(found, lambda each: each.first.record.config.experiment.model)
    for model, alike in by_model.items():
        fairest = max(alike, key=_fairness)
        ours = f"{fairest.first.framework_title} under {fairest.first.conditions.preset}"
        theirs, turned = "the model's own code", fairest.faster_first
        assert turned.speed
        a, b = (ours, theirs) if turned is fairest else (theirs, ours)
        said = {
            "equal": f"{a} and {b} train equally fast, to {within(turned.speed.margin)}",
            "faster": f"{a} trains {times(turned.speed.estimate.value)}× as fast as {b}",
        }
        undecided = f"whether {a} or {b} is faster is undecided"
        yield f"For {model}, {said.get(turned.speed.outcome, undecided)}"


def _fairness(comparison: Contrast) -> tuple[bool, bool]:
    """The fairest rival of an original is its own framework's `stock`."""
    rival, original = comparison.first, comparison.second.rounds
    libraries = original.timed.versions if original else {}
    return rival.record.backend in libraries, rival.conditions.preset == "stock"


def _is_of_presets(standing: SpeedRanking) -> bool:
    presets = sorted(entry.groups[0].conditions.preset for entry in standing.entries)
    return standing.kind == "experiments" and presets == ["stock", "tuned"]


def _tuned(analysis: Analysis) -> Iterator[str]:
    presets = {group.conditions.preset for group in analysis.groups}
    if "tuned" not in presets or analysis.reader in ("model", "machines"):
        return
    rewritten = [each for each in analysis.standings if each.ranks_rewrites]
    if presets == {"tuned"} and analysis.reader != "speed" and not rewritten:
        return
    if alone := [s for s in rewritten if not any(s is t.tuned for t in analysis.standings)]:
        why = alone[0].first.why_untimed
        yield (
            f"The ratios for {listed(each.scope for each in alone)} rank crosstrain's rewrites, "
            f"and not the frameworks: stock was not timed {f'since {why}' if why else 'with them'}"
            ". To compare the frameworks, add an experiment with execution: {preset: stock}"
        )
    own = [each for each in analysis.standings[1:] if _is_of_presets(each)]
    wins = [s.entries[0].over_slowest for s in own if s.first.conditions.preset == "tuned"]
    gains = [each.estimate.value for each in wins if each and each.outcome == "faster"]
    gain = ""
    if own and len(gains) == len(own):
        ends = "–".join(dict.fromkeys(map(times, (min(gains), max(gains)))))
        gain = f", and trains {ends}× as fast as stock"
    yield f"The tuned preset {_TUNED}{gain}; stock is what your own port would get"


def _proofs(analysis: Analysis) -> Iterator[str]:
    proofs = [proof for source in analysis.sources for proof in source.proofs]
    if not (errors := [each.error for proof in proofs for each in proof.comparisons]):
        return
    error = f"{max(errors):.1g}, in float64"
    models = _models(analysis, {proof.experiment for proof in proofs})
    if len(models) > 1:
        yield (
            f"The import is proven for {listed(models)}, each against its own original and not "
            f"against each other: the largest error is {error}"
        )
    else:
        which = f" for {listed(p.experiment for p in proofs)}" if analysis.unproven else ""
        yield f"The import is proven{which}: its largest error against the original is {error}"


def _models(analysis: Analysis, experiments: Collection[str]) -> list[str]:
    configs = (run.record.config for source in analysis.sources for run in source.runs)
    return list(dict.fromkeys(e.experiment.model for e in configs if e.name in experiments))


def _grounds(analysis: Analysis) -> Iterator[str]:
    """Say why to believe the verdict. A failure of parity is a warning."""
    yield from _proofs(analysis)
    source = analysis.sources[0]
    records = [record for record in source.parity if record.experiment in analysis.experiments]
    if len(analysis.sources) > 1 or {record.outcome for record in records} != {"holds"}:
        return
    checked, titles = {record.experiment for record in records}, source.index.display_names
    names = listed(titles.get(n, n) for r in records for n in (r.reference, r.framework))
    models = _models(analysis, checked)
    what = f"the model {models[0]}" if len(models) == 1 else "each model"
    text = f"Parity holds: {names} computed the same thing from crosstrain's graph of {what}"
    if len(checked) < len(analysis.experiments):
        text += f", in {len(checked):,} of {len(analysis.experiments):,} experiments"
    if len(everyone := _models(analysis, analysis.experiments)) > 1:
        text += f". The models {listed(everyone)} were not compared with each other"
    trained = [s for s in analysis.standings if s.kind == "frameworks" and not s.first.is_twin]
    apart = [each.disagreement for s in trained[:1] for each in s.comparisons if each.disagreement]
    if apart and not analysis.scores:
        most = max(apart, key=lambda each: each.examples)
        bound = "at most " if len(apart) > 1 else ""
        text += f". Once trained, the frameworks disagree on {bound}{most} test examples"
        if seeds := disagreement(trained[0].first, trained[0].first):
            text += f", while two seeds disagree on {str(seeds).partition(' ')[0]}"
    yield text
