"""The conclusions in words: the headline, its conditions, and what else was found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.comparisons import Comparison
from crosstrain.report.analysis.findings import Ratio, disagreement
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.standings import Standing
from crosstrain.report.analysis.sweeps import Ranking
from crosstrain.report.measures import amount, capitalised, notation, times
from crosstrain.report.render import headline as words
from crosstrain.report.render.score_tables import examples_apart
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
        others[MAX_FINDINGS - 1 :] = [
            f"The tables hold {len(others) - MAX_FINDINGS + 1:,} more results"
        ]
    grounds, tuned = list(_grounds(analysis)), list(_tuned(analysis))
    if standing:
        findings = [*_doubts(standing), *grounds, *others, *tuned]
    else:
        findings = [*others, *tuned, *grounds]
    conditions = _conditions(_leading_groups(analysis), standing)
    return Verdict(words.headline(analysis), conditions, tuple(f"{each}." for each in findings))


def _leading_groups(analysis: Analysis) -> Sequence[Group]:
    if analysis.reader == "settings":
        return [place.group for place in analysis.scored_rankings[0].places]
    if analysis.standings:
        return [group for rung in analysis.standings[0].rungs for group in rung.groups]
    return [p.group for p in analysis.scalings[0].points] if analysis.scalings else analysis.groups


def _conditions(groups: Sequence[Group], standing: Standing | None) -> str:
    """Name what all of the leading results have in common."""
    if not groups:
        return ""

    def shared(values: Iterator[object]) -> str:
        found = set(values)
        return str(found.pop()) if len(found) == 1 else ""

    def condition(name: str) -> str:
        return shared(group.conditions.show(name) for group in groups)

    model = shared(group.record.setup.experiment.model for group in groups)
    dataset = shared(group.record.setup.experiment.dataset for group in groups)
    timed = (g.measured.timed.machine.hardware for g in groups if standing and g.measured)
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
    return f"{text}. {_basis(standing.ratios[0])}." if standing else f"{text}."


def _basis(ratio: Ratio) -> str:
    if ratio.basis == "seeds":
        return capitalised(ratio.remark or "")
    return f"Speed is from short rounds over {ratio.estimate.n} launches"


def _doubts(standing: Standing) -> Iterator[str]:
    undecided = [each for each in standing.comparisons if each.speed and each.speed.reason]
    for reason, alike in gather(undecided, lambda each: each.speed and each.speed.reason).items():
        pairs = listed(" against ".join(each.faster_first.titles) for each in alike)
        yield f"Undecided for {pairs}: {reason}"


def _other_results(analysis: Analysis) -> Iterator[str]:
    """The most important come first, and a result may come again."""
    if analysis.is_one_benchmark:
        rate = amount(analysis.scores[0].product_gflop_per_s)
        yield f"A large float32 matrix product runs at {rate} GFLOP/s here"
        health = analysis.sources[0].health
        yield from (capitalised(c.detail) for c in (health.checks if health else ()) if not c.ok)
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
    standings = [each for each in standings if not _is_of_presets(each)]
    # A preset's further standings say much the same as its first, so they come last.
    by_preset = gather(standings, lambda each: (each.kind, each.first.conditions.preset))
    yield from (_within(alike[0]) for alike in by_preset.values())
    yield from ranked
    for scaling in scalings:
        where = f"{scaling.sweep} in {scaling.baseline.contender}"
        yield f"For {where}, {_lowered(words.scaled(scaling))}"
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


def _within(standing: Standing) -> str:
    scope = standing.scope
    where = f"Under {scope}" if scope == standing.first.conditions.preset else f"In {scope}"
    return f"{where}, {_lowered(words.fastest(standing))}"


def _lowered(sentence: str) -> str:
    """Only a sentence's own first word is lowered, and never a name."""
    word, _, rest = sentence.partition(" ")
    return f"{word.lower()} {rest}" if word in ("All", "Which", "Whether", "The") else sentence


def _marked(group: Group) -> str:
    marks = ("cached features",) * group.cached_features if group.measured else group.speed_marks
    return f" ({', '.join(marks)})" if marks else ""


def _ranked(rankings: Sequence[Ranking], skip_first: bool) -> Iterator[str]:
    """Frameworks that agree on the best setting make one sentence."""
    alike = gather(rankings, lambda each: (each.sweep, each.best.experiment)).values()
    for position, (first, *rest) in enumerate(alike):
        if position or not skip_first:
            where = listed(each.best.contender for each in (first, *rest))
            yield f"In {where}, {_lowered(next(words.best_setting(first)))}"
        elif rest:
            yield f"The same one comes first in {listed(each.best.contender for each in rest)}"


def _changes(comparisons: Sequence[Comparison]) -> Iterator[str]:
    for each in (each.faster_first for each in comparisons if not each.jobs_differ):
        if (
            len(comparisons) > 1
            and each.speed
            and each.speed.outcome == "faster"
            and not each.first.index.benchmark
        ):
            ratio = times(each.speed.estimate.value)
            yield f"In {each.scope}, {each.titles[0]} trains {ratio}× as fast as {each.titles[1]}"
        if each.better and each.score:
            written = notation(each.metric)
            gap = written.show(abs(each.score.estimate.value)) + written.gap_unit
            yield f"In {each.scope}, {each.better} is {each.metric.comparative} by {gap}"


def _against_originals(analysis: Analysis) -> Iterator[str]:
    found = [each for each in analysis.comparisons if each.second.is_original and each.speed]
    by_model = gather(found, lambda each: each.first.record.setup.experiment.model)
    for model, alike in by_model.items():
        fairest = max(alike, key=_fairness)
        ours = f"{fairest.first.framework_title} under {fairest.first.conditions.preset}"
        theirs, turned = "the model's own code", fairest.faster_first
        assert turned.speed
        a, b = (ours, theirs) if turned is fairest else (theirs, ours)
        said = {
            "equal": f"{a} and {b} train equally fast",
            "faster": f"{a} trains {times(turned.speed.estimate.value)}× as fast as {b}",
        }
        undecided = f"whether {a} or {b} is faster is undecided"
        yield f"For {model}, {said.get(turned.speed.outcome, undecided)}"


def _fairness(comparison: Comparison) -> tuple[bool, bool]:
    """The fairest rival of an original is its own framework's `stock`."""
    rival, original = comparison.first, comparison.second.measured
    libraries = original.timed.versions if original else {}
    return rival.record.backend in libraries, rival.conditions.preset == "stock"


def _is_of_presets(standing: Standing) -> bool:
    presets = sorted(rung.groups[0].conditions.preset for rung in standing.rungs)
    return standing.kind == "experiments" and presets == ["stock", "tuned"]


def _tuned(analysis: Analysis) -> Iterator[str]:
    presets = {group.conditions.preset for group in analysis.groups}
    if "tuned" not in presets or analysis.reader in ("model", "machines"):
        return
    if presets == {"tuned"} and analysis.reader != "speed":
        return
    own = [each for each in analysis.standings[1:] if _is_of_presets(each)]
    wins = [s.rungs[0].over_slowest for s in own if s.first.conditions.preset == "tuned"]
    gains = [each.estimate.value for each in wins if each and each.outcome == "faster"]
    gain = ""
    if own and len(gains) == len(own):
        ends = "–".join(dict.fromkeys(map(times, (min(gains), max(gains)))))
        gain = f", and trains {ends}× as fast as stock"
    yield f"The tuned preset {_TUNED}{gain}; stock is what your own port would get"


def _grounds(analysis: Analysis) -> Iterator[str]:
    """Say why to believe it. A failure of parity is a warning."""
    errors = [c.error for source in analysis.sources for p in source.proofs for c in p.comparisons]
    if errors:
        error = f"{max(errors):.1g}, in float64"
        yield f"The import is proven: its largest error against the original is {error}"
    records = [record for source in analysis.sources for record in source.parity]
    if len(analysis.sources) > 1 or {record.outcome for record in records} != {"holds"}:
        return
    count = len(gather(records, lambda record: record.experiment))
    where = f" in {count:,} of {len(analysis.experiments):,} experiments"
    text = "Parity holds: the frameworks computed the same thing" + (
        where if count < len(analysis.experiments) else ""
    )
    standing = next((each for each in analysis.standings if each.kind == "frameworks"), None)
    apart = (
        [each.disagreement for each in standing.comparisons if each.disagreement]
        if standing
        else []
    )
    if standing and apart and not analysis.scores:
        most = max(apart, key=lambda each: each.examples)
        bound = "at most " if len(apart) > 1 else ""
        text += f". Their trained models disagree on {bound}{examples_apart(most)} test examples"
        if seeds := examples_apart(disagreement(standing.first, standing.first)):
            text += f", while two seeds disagree on {seeds.partition(' ')[0]}"
    yield text
