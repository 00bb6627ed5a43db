"""Runs that differ only in their seed, which are the only ones ever averaged."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TypeVar

from crosstrain import statistics
from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis.measured import estimate_rounds
from crosstrain.report.analysis.notes import Caveat, Note
from crosstrain.report.measures import Measure
from crosstrain.report.runs import Rounds, Run, Source
from crosstrain.results.migrations import compiled_from_cache
from crosstrain.results.records import ORIGINAL, Machine, RunRecord, WorkerPlacement
from crosstrain.results.timing import Timed
from crosstrain.statistics import Estimate
from crosstrain.wording import counted

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group the items by key, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True)
class Conditions:
    hardware: str
    processor: str
    """Detected, since two machines may have been given one label."""
    device: str
    preset: str
    precision: str
    threads: int
    workers: int

    @classmethod
    def of(cls, record: RunRecord) -> "Conditions":
        machine, placement, experiment = record.machine, record.placement, record.config.experiment
        return cls(
            machine.hardware,
            _processor(machine, placement),
            placement.device,
            experiment.execution.preset,
            experiment.precision,
            placement.threads,
            placement.workers,
        )

    def match(self, timed: Timed) -> bool:
        """Say whether the rounds had the same processor and threads."""
        processor = _processor(timed.machine, timed.placement)
        return (self.processor, self.threads) == (processor, timed.placement.threads)

    def show(self, name: str) -> str:
        value = getattr(self, name)
        return counted(value, name.removesuffix("s")) if isinstance(value, int) else str(value)


def _processor(machine: Machine, placement: WorkerPlacement) -> str:
    return (placement.device == "gpu" and machine.gpu) or machine.cpu


def varying(conditions: Sequence[Conditions]) -> list[str]:
    """Name the conditions that are not the same in all."""
    names = [
        field.name
        for field in fields(Conditions)
        if len({getattr(each, field.name) for each in conditions}) > 1
    ]
    # The processor needs no mention where the label already tells the machines apart.
    machines = {(each.hardware, each.processor) for each in conditions}
    if len(machines) == len({each.hardware for each in conditions}) and "processor" in names:
        names.remove("processor")
    return names


@dataclass(frozen=True, eq=False)
class Group:
    folder: Source
    experiment: str
    framework: str
    conditions: Conditions
    runs: tuple[Run, ...]
    parity_failed: bool
    qualifier: str
    """The conditions that set these seeds apart from the experiment's others on the framework."""
    rounds: Rounds | None
    original: "Group | None" = None
    """The imported model's own code, which shares everything but `rounds` with this group."""
    is_original: bool = False
    stock: "Group | None" = None
    """For a `tuned` group, the same under `stock`: another experiment, or else a twin."""
    is_twin: bool = False
    """A twin was timed under `stock` and never trained, so its runs are its `tuned` group's."""

    @property
    def source(self) -> str:
        return self.folder.label

    @property
    def is_trained(self) -> bool:
        return not (self.is_original or self.is_twin)

    @property
    def record(self) -> RunRecord:
        """The first run's record stands for what every seed has in common."""
        return self.runs[0].record

    @property
    def metric(self) -> Metric:
        """The metric that decides winners and rankings."""
        return self.runs[0].metrics[0]

    @property
    def measures(self) -> dict[str, Measure]:
        return self.runs[0].measures

    @property
    def variant(self) -> str:
        return f"{self.framework} ({self.qualifier})" if self.qualifier else self.framework

    @property
    def framework_title(self) -> str:
        title = self.folder.index.display_names.get(self.framework, self.framework)
        return f"{title} ({self.qualifier})" if self.qualifier else title

    @property
    def sweep_title(self) -> str:
        name = self.record.config.declared_as
        return self.folder.index.display_names.get(name, name)

    @property
    def experiment_title(self) -> str:
        values = self.experiment.removeprefix(self.record.config.declared_as)
        title = self.folder.index.display_names.get(self.experiment, self.sweep_title + values)
        return f"{title} (stock)" if self.is_twin else title

    @property
    def label(self) -> str:
        return " · ".join(filter(None, (self.source, self.experiment_title, self.framework_title)))

    @property
    def contender(self) -> str:
        """Each contender keeps one colour throughout a report."""
        return " · ".join(filter(None, (self.source, self.framework_title)))

    @property
    def why_untimed(self) -> str | None:
        timing = self.folder.index.timing
        if self.folder.is_discredited(self.experiment, self.runs[0].id.framework):
            return "an unproven run takes the rounds out"
        if self.record.numerics == 1 and not self.rounds:
            return "they are from a version that took no rounds"
        return timing.untimed.get(self.experiment) if timing else "the study has no timing stage"

    @property
    def speed(self) -> Estimate | None:
        """Samples a second, from the rounds where there are any."""
        return (self.round_estimates if self.rounds else self.estimates).get("samples_per_s")

    @property
    def quoted_speed(self) -> tuple[str, Estimate | None]:
        """The measure that the objective's field quotes speed in, and the speed in that."""
        tokens, speed = self.runs[0].objective.tokens_per_sample, self.speed
        if not tokens:
            return "samples_per_s", speed
        return "tokens_per_s", speed and statistics.mapped(speed, lambda rate: rate * tokens)

    @property
    def step_ms(self) -> dict[str, float]:
        """Divide a step of the rounds by the profiler's shares, since a profiled step is slower."""
        if not self.rounds:
            return {}
        size = min(self.record.config.experiment.batch_size, self.record.dataset.count("train"))
        whole = 1000 * size / math.exp(statistics.mean(list(self.by_launch().values())).value)
        return {kind: share * whole for kind, share in self.rounds.timed.kernel_shares.items()}

    @property
    def cached_features(self) -> bool:
        return "cached_features" in self.record.marks

    @cached_property
    def finished(self) -> tuple[Run, ...]:
        return tuple(run for run in self.runs if not run.diverged)

    @property
    def extends(self) -> str | None:
        return self.folder.index.extends.get(self.record.config.declared_as)

    @property
    def diverged(self) -> int:
        return len(self.runs) - len(self.finished)

    def unscored(self, measure: str) -> int:
        """Count the runs without this score: those that diverged, or where it is not finite."""
        return len(self.runs) - len(self.by_seed(measure))

    @cached_property
    def not_finite(self) -> dict[str, int]:
        """For each score, how many finished runs its mean leaves out."""
        has_validation = self.record.dataset.count("validation")
        scores = (name for name, each in self.measures.items() if each.is_score)
        expected = (name for name in scores if has_validation or not name.startswith("val_"))
        return {name: n for name in expected if (n := self.unscored(name) - self.diverged)}

    @property
    def stopped_early(self) -> int:
        return sum(run.record.stopped_early for run in self.finished)

    @cached_property
    def cohort(self) -> tuple[Run, ...]:
        """The finished runs of one code, lock and image: the most, or else the current ones."""
        alike = group_by(self.finished, lambda r: (r.record.keys.software, r.record.machine.image))
        return tuple(max(alike.values(), key=lambda c: (len(c), not c[0].is_outdated), default=()))

    @cached_property
    def timed(self) -> tuple[Run, ...]:
        """The cohort's unmarked runs, or all of it when too few are unmarked for an interval."""
        clean = tuple(run for run in self.cohort if not run.timing_marks)
        return clean if len(clean) >= 2 else self.cohort

    @property
    def timing_marks(self) -> tuple[str, ...]:
        """The marks of the runs that the timings had to include."""
        return tuple(sorted({mark for run in self.timed for mark in run.timing_marks}))

    @cached_property
    def notes(self) -> tuple[Note, ...]:
        """The notes on the scores, and then those on the runs' own timings."""
        notes = [Caveat.CACHED.note()] if self.cached_features else []
        if self.timing_marks:
            notes.append(Caveat.TIMINGS_MARKED.note(" and ".join(self.timing_marks)))
        if others := len(self.finished) - len(self.cohort):
            notes.append(Caveat.OTHER_VERSION.note(counted(others, "run")))
        left_out = Counter(" and ".join(r.timing_marks) for r in self.cohort if r.timing_marks)
        if len(self.timed) < len(self.cohort):
            notes += [Caveat.LEFT_OUT.note(counted(n, f"{how} run")) for how, n in left_out.items()]
        target = self.runs[0].objective.target
        reached = self.folder.measurements.select(self.runs[0].subject, "time_to_target_s")
        missed = sum(run.id.seed not in reached for run in self.finished)
        if target is not None and missed:
            goal = f"{target * 100:g}%" if self.metric.is_share else f"{target:g}"
            notes.append(Caveat.MISSED_TARGET.note(missed, len(self.finished), goal))
        return (*self.score_notes, *notes)

    @property
    def score_notes(self) -> tuple[Note, ...]:
        notes = [Caveat.PARITY_FAILED.note()] if self.parity_failed else []
        if self.diverged:
            notes.append(Caveat.DIVERGED.note(self.diverged, len(self.runs)))
        count = len(self.finished)
        notes += (Caveat.NOT_FINITE.note(name, n, count) for name, n in self.not_finite.items())
        if self.stopped_early:
            notes.append(Caveat.STOPPED_EARLY.note(self.stopped_early, count))
        if kept := [run.record.kept_epoch for run in self.finished if run.record.kept_epoch]:
            ends = dict.fromkeys(map(str, (min(kept), max(kept))))
            notes.append(Caveat.KEPT_BEST.note(" to ".join(ends)))
        if "asynchronous" in self.record.marks:
            notes.append(Caveat.ASYNCHRONOUS.note())
        return tuple(notes)

    def by_seed(self, measure: str) -> dict[int, float]:
        runs = self.timed if self.measures[measure].timed else self.finished
        values = self.folder.measurements.select(self.runs[0].subject, measure)
        return {run.id.seed: values[run.id.seed] for run in runs if run.id.seed in values}

    def by_launch(self) -> dict[int, float]:
        """Return the logarithm of the training speed in each launch of the rounds."""
        assert self.rounds
        return self.folder.measurements.select((self.rounds.job, self.rounds.timed.key), "training")

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        return {
            name: measure.estimate(values)
            for name, measure in self.measures.items()
            if (values := list(self.by_seed(name).values()))
        }

    @cached_property
    def round_estimates(self) -> dict[str, Estimate]:
        if not self.rounds:
            return {}
        keep_drift = self.is_trained and bool(self.source or self.folder.health)
        found = estimate_rounds(self.folder.measurements, self.rounds, keep_drift)
        # A warm disk cache made the stored compile time too short.
        if not (self.is_trained and compiled_from_cache(self.rounds.timed, self.record.config)):
            found["compile_s"] = Estimate(self.rounds.timed.compile_s, 1)
        return found


def stock_first(groups: Iterable[Group]) -> list[Group]:
    """Where both presets ran the same job, `stock` is what a user's own port would get."""
    jobs = group_by(groups, lambda group: group.record.keys.job).values()
    return [g for each in jobs for g in sorted(each, key=lambda g: g.conditions.preset != "stock")]


def group_runs(sources: Sequence[Source]) -> list[Group]:
    """Unproven runs are in no group, and so in nothing that is concluded."""
    groups: list[Group] = []
    for source in sources:
        proven = (run for run in source.runs if not run.audit_failure)
        seeds = group_by(proven, lambda run: run.subject).values()
        groups += _with_stock([g for e in seeds for g in _split_by_conditions(source, e)])
    experiments = group_by(groups, lambda group: group.experiment).values()
    return [group for alike in experiments for group in alike]


def _with_stock(groups: Sequence[Group]) -> Iterator[Group]:
    trained = {_but_for_preset(g): g for g in reversed(groups) if g.conditions.preset == "stock"}
    for group in groups:
        stock = trained.get(_but_for_preset(group))
        rounds = group.folder.rounds_of(group.experiment, group.framework, stock=True)
        if not stock and rounds and group.rounds:
            conditions = replace(group.conditions, preset="stock")
            stock = replace(group, conditions=conditions, rounds=rounds, is_twin=True)
        yield group if group.conditions.preset == "stock" else replace(group, stock=stock)


def _but_for_preset(group: Group) -> Hashable:
    experiment = group.record.config.experiment
    return (
        group.framework,
        group.record.keys.job,
        replace(group.conditions, preset=""),
        experiment.execution.model_dump_json(exclude={"preset"}),
        experiment.distribute.model_dump_json(),
        experiment.cache_features,
    )


def _split_by_conditions(source: Source, runs: Sequence[Run]) -> Iterator[Group]:
    """`runs` are the seeds of one experiment on one framework."""
    experiment, framework = runs[0].id.experiment, runs[0].id.framework
    failed = any(e.failure for e in source.parity if (e.experiment, e.framework) == runs[0].subject)
    rounds, of_original = (source.rounds_of(experiment, name) for name in (framework, ORIGINAL))
    by_conditions = group_by(runs, lambda run: Conditions.of(run.record))
    names = varying(list(by_conditions))
    for where, alike in by_conditions.items():
        # Of seeds that ran in several conditions, the rounds speak for one set at most.
        own = rounds if rounds and (not names or where.match(rounds.timed)) else None
        qualifier = ", ".join(map(where.show, names))
        group = Group(source, experiment, framework, where, tuple(alike), failed, qualifier, own)
        if own and of_original and framework != ORIGINAL:
            original = replace(group, framework=ORIGINAL, rounds=of_original, is_original=True)
            group = replace(group, original=original)
        yield group
