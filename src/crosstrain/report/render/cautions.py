"""What a reader must know before trusting the verdict, the gravest first."""

from collections.abc import Iterator

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.groups import Group, group_by, varying
from crosstrain.report.parity_table import standing_apart
from crosstrain.report.settings import differing, settings_of
from crosstrain.wording import counted, listed

_NOT_THE_JOB = ("dataset", "model", "execution", "distribute")
_OF_MACHINES = ("hardware", "processor", "device", "threads")


def cautions(analysis: Analysis) -> list[str]:
    checks = (_unproven, _parity, _sources, _runs, _scores)
    others = (_conditions, _sweeps, _timings, _marks)
    return list(dict.fromkeys(text for check in (*checks, *others) for text in check(analysis)))


def _unproven(analysis: Analysis) -> Iterator[str]:
    for source, run in analysis.unproven:
        of_source = f" of {source.label}" if source.label else ""
        yield f"{run.id}{of_source} is unproven, and is in no result: {run.audit_failure}"
    for source in analysis.sources:
        imported = (run for run in source.runs if run.id.experiment in source.index.imports)
        if names := [e.id.experiment for e in imported if not (e.passed_audit or e.audit_failure)]:
            yield (
                f"The runs of {listed(names)} have not been audited, so nothing shows that they "
                "trained the original model. Run the study again to prove them."
            )


def _parity(analysis: Analysis) -> Iterator[str]:
    for source in analysis.sources:
        of_source = f" of {source.label}" if source.label else ""
        experiments = group_by(source.parity, lambda record: record.experiment)
        odd = {name: standing_apart(records) for name, records in experiments.items()}
        for apart, names in group_by(filter(odd.get, odd), odd.get).items():
            yield f"Parity in {listed(names)}{of_source}: {apart}."
        failed = [record for record in source.parity if record.failure]
        for records in group_by(failed, lambda each: (each.framework, each.reference)).values():
            record, first = records[0], records[0].failure
            assert first
            place = f" at layer {first.layer}" if first.layer else ""
            yield (
                f"Parity failed in {listed(each.experiment for each in records)}{of_source}: "
                f"{record.framework} and {record.reference} did not compute the same thing. "
                f"They first disagree on {first.quantity}{place} "
                f"(error {first.error:.2g}, tolerance {first.tolerance:.2g})."
            )
        undecided = [record for record in source.parity if record.outcome == "inconclusive"]
        alike = group_by(undecided, lambda each: (each.framework, each.reference, each.reason))
        for (framework, reference, reason), records in alike.items():
            yield (
                f"Parity is inconclusive in {listed(record.experiment for record in records)}"
                f"{of_source}: {reason}, so {framework} and {reference} are not known to compute "
                "the same thing."
            )
    if runs := [run for run in analysis.runs if "unchecked" in run.record.marks]:
        yield (
            f"Parity does not cover {listed(str(run.id) for run in runs)}: it was checked on "
            "another kind of device. Set execution.device, so that both get the same kind."
        )


def _sources(analysis: Analysis) -> Iterator[str]:
    if len(analysis.sources) == 1:
        return
    if len({source.index.benchmark for source in analysis.sources if source.health}) > 1:
        yield "These machines ran different versions of the benchmark, whose scores do not compare."
    if all(source.health for source in analysis.sources):
        if any(each.jobs_differ for each in analysis.comparisons):
            yield "A GPU's workloads are larger than a CPU's, so the two are compared by GFLOP/s."
        return
    apart = [pair for each in analysis.comparisons if each.jobs_differ for pair in each.pairs]
    for (source, how), pairs in group_by(apart, lambda p: (p[0].source, _changes(*p))).items():
        names = listed(new.experiment for new, _ in pairs)
        yield f"The jobs differ: {names} in {source} and in {pairs[0][1].source} ({how})."
    paired = {group for each in analysis.comparisons for pair in each.pairs for group in pair}
    alone = [group for group in analysis.groups if group not in paired]
    for source, groups in group_by(alone, lambda group: group.source).items():
        names = listed(f"{group.experiment} · {group.variant}" for group in groups)
        yield f"Nothing matches {names} of {source}: shown, but not compared."


def _changes(new: Group, old: Group) -> str:
    before, after = (settings_of(group.record.config) for group in (old, new))
    changes = [
        f"{key} {before.get(key, 'unset')} became {after.get(key, 'unset')}"
        for key in differing([old.record.config, new.record.config])
        if not key.startswith(_NOT_THE_JOB) and before.get(key) != after.get(key)
    ]
    for part in ("model", "dataset"):
        if getattr(old.record.config, part) != getattr(new.record.config, part):
            changes.append(f"the {part}")
    return listed(changes) or "the contents of their data or weights"


def _runs(analysis: Analysis) -> Iterator[str]:
    if groups := [group for group in analysis.groups if group.diverged]:
        yield (
            f"{sum(group.diverged for group in groups):,} of {counted(len(analysis.runs), 'run')} "
            f"diverged, in {listed(group.label for group in groups)}. Means and comparisons cover "
            "only the runs that finished."
        )
    left_out = sum(len(group.finished) - len(group.cohort) for group in analysis.groups)
    outdated = sum(run.is_outdated for run in analysis.runs)
    if count := outdated or left_out:
        yield (
            f"Another version of crosstrain, of a lock or of an image made {count:,} of "
            f"{counted(len(analysis.runs), 'run')}. Their scores stand, and their timings are not "
            "pooled with newer ones; --fresh makes them again."
        )


def _scores(analysis: Analysis) -> Iterator[str]:
    if groups := [group for group in analysis.groups if group.not_finite]:
        yield (
            f"Some runs of {listed(group.label for group in groups)} have no finite "
            f"{listed(name for group in groups for name in group.not_finite)}, and are left out of "
            "those means. In one batch, 0 / 0 is enough to cause that."
        )
    for alike in group_by(analysis.groups, lambda g: (g.source, g.record.keys.data)).values():
        leads = group_by(alike, lambda group: group.metric)
        losses = group_by(alike, lambda group: group.runs[0].loss)
        if len(leads) > 1:
            yield (
                f"{listed(each[0].experiment_title for each in leads.values())} lead with "
                "different losses or metrics, so they are not ranked against each other. To rank "
                "them, give each the same first entry in `metrics`."
            )
        elif len(losses) > 1:
            yield (
                f"{listed(each[0].experiment_title for each in losses.values())} have different "
                f"losses, so only their {alike[0].metric.title} is compared."
            )


def _conditions(analysis: Analysis) -> Iterator[str]:
    qualified = (group for group in analysis.groups if group.qualifier)
    if split := group_by(qualified, lambda g: (g.source, g.experiment, g.framework)):
        names = (name for each in split.values() for name in varying([g.conditions for g in each]))
        yield (
            f"The seeds of {listed(key[1] for key in split)} did not all run with the same "
            f"{listed(names)}, so they are shown apart and never averaged together."
        )
    for each in analysis.comparisons:
        # Other hardware is the point of comparing two machines.
        meant = _OF_MACHINES if each.kind == "sources" and "hardware" in each.crosses else ()
        crosses = [text for name, text in each.crosses.items() if name not in meant]
        if each.overall and crosses:
            yield "The comparison of {} with {} crosses {}.".format(*each.titles, listed(crosses))
    elsewhere = [
        group
        for group in dict.fromkeys(each for g in analysis.groups for each in (g, g.stock) if each)
        if group.rounds and not group.conditions.match(group.rounds.timed)
    ]
    if elsewhere and (rounds := elsewhere[0].rounds):
        timed = rounds.timed
        yield (
            f"The rounds of {listed(group.label for group in elsewhere)} ran on "
            f"{timed.machine.hardware} with {counted(timed.placement.threads, 'thread')}, and the "
            "training did not. Speed ratios speak for the former."
        )


def _sweeps(analysis: Analysis) -> Iterator[str]:
    by_test = [r.best.sweep_title for r in analysis.rankings if r.sweep and not r.is_ranked]
    if by_test:
        yield (
            f"There is no validation split, so {listed(by_test)} is not ranked: a winner chosen by "
            "the test split would score too high. Add split: {validation: 0.1} to the dataset."
        )


def _timings(analysis: Analysis) -> Iterator[str]:
    groups = analysis.groups
    # A run's own speed matters only where it is compared, and the rounds do not decide that.
    contrasts = [*analysis.comparisons, *(c for s in analysis.scalings for c in s.contrasts)]
    by_seeds = (each for each in contrasts if each.speed and each.speed.basis == "seeds")
    relied_on = {group for each in by_seeds for pair in each.pairs for group in pair}
    if any(c.speed and c.speed.basis == "rounds" and c.speed.marks for c in contrasts):
        yield (
            "Other programs took the cores during the rounds, so speeds from different folders "
            "decide nothing. Time them again on an idle machine, with --fresh."
        )
    elif analysis.scores and any(
        len(g.rounds.quiet_launches) < len(g.by_launch()) for g in groups if g.rounds
    ):
        yield "Other programs took the cores during the rounds, so the scores are too low."
    if kept := [group for group in groups if group.timing_marks and group in relied_on]:
        marks = listed(mark for group in kept for mark in group.timing_marks)
        advice = ""
        if any("disturbed" in group.timing_marks for group in kept):
            advice = " A run is disturbed when other programs take its cores: use an idle machine."
        yield (
            f"Too few clean runs of {listed(group.label for group in kept)}: the timings include "
            f"{marks} runs, so they are shown marked and decide nothing.{advice}"
        )
    clean = (group for group in groups if group in relied_on and not group.timing_marks)
    if left_out := [run for group in clean for run in group.finished if run.timing_marks]:
        marks = listed(mark for run in left_out for mark in run.timing_marks)
        yield f"Timings and speed comparisons leave out {counted(len(left_out), 'run')} ({marks})."


def _marks(analysis: Analysis) -> Iterator[str]:
    groups = analysis.groups
    if cached := [group.experiment for group in groups if group.cached_features]:
        yield (
            f"{listed(cached)} trained on cached features: that speed is the trainable layers' "
            "alone, not the whole network's."
        )
    if loose := [g.experiment for g in groups if "asynchronous" in g.record.marks]:
        yield f"{listed(loose)} trained asynchronously, which is not repeatable bit for bit."
    if free := [g.experiment for g in groups if "nondeterministic" in g.record.marks]:
        yield f"{listed(free)} ran with deterministic: false, which is not repeatable bit for bit."
    for group in analysis.groups:
        name, manifest = group.record.config.experiment.dataset, group.record.dataset
        if manifest.skipped:
            yield f"Dataset {name}: skipped {counted(len(manifest.skipped), 'broken image')}."
        for warning in manifest.warnings:
            yield f"Dataset {name}: {warning}"
