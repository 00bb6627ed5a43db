"""Runs that differ only in their seed, which are the only ones ever averaged."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TypeVar

from crosstrain import statistics
from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis.measured import Measured
from crosstrain.report.measures import Measure, measures_of
from crosstrain.report.runs import Run, Source
from crosstrain.results.migrations import compiled_from_cache
from crosstrain.results.records import ORIGINAL, Machine, RunRecord, StudyIndex, WorkerPlacement
from crosstrain.results.timing import Timed
from crosstrain.statistics import Estimate
from crosstrain.study.schema import TimingOptions
from crosstrain.wording import counted

CACHED_NOTE = "cached features: not the whole network's speed"
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def gather(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group the items by key, in order of first appearance."""
    gathered = defaultdict(list)
    for item in items:
        gathered[key(item)].append(item)
    return dict(gathered)


@dataclass(frozen=True)
class Conditions:
    hardware: str
    processor: str
    """This is detected, since two machines may have been given one label."""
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
    """The names of the conditions that are not the same in all."""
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
    source: str
    experiment: str
    framework: str
    conditions: Conditions
    runs: tuple[Run, ...]
    parity_failed: bool
    index: StudyIndex
    qualifier: str = ""
    """This tells it from its experiment's and framework's seeds that ran in other conditions."""
    extends: str | None = None
    measured: Measured | None = None
    original: "Group | None" = None
    """It stands for its imported model's own code, and only its `measured` is its own."""
    is_original: bool = False
    stock: "Group | None" = None
    """For a `tuned` group, the same under `stock`: another experiment, or else a twin."""
    is_twin: bool = False
    """It was timed under `stock` and never trained, so its runs are its `tuned` group's."""
    is_discredited: bool = False
    """An unproven run has taken its rounds out."""

    @property
    def record(self) -> RunRecord:
        """The first run's record stands for what every seed has in common."""
        return self.runs[0].record

    @property
    def metric(self) -> Metric:
        """Winners and rankings are decided by this metric."""
        return self.runs[0].objective.metrics[0]

    @property
    def measures(self) -> dict[str, Measure]:
        return measures_of(self.runs[0].objective.reported)

    @property
    def variant(self) -> str:
        return f"{self.framework} ({self.qualifier})" if self.qualifier else self.framework

    @property
    def framework_title(self) -> str:
        title = self.index.display_names.get(self.framework, self.framework)
        return f"{title} ({self.qualifier})" if self.qualifier else title

    @property
    def experiment_title(self) -> str:
        values = self.experiment.removeprefix(self.record.config.declared_as)
        title = self.index.display_names.get(self.experiment, self.sweep_title + values)
        return f"{title} (stock)" if self.is_twin else title

    @property
    def sweep_title(self) -> str:
        name = self.record.config.declared_as
        return self.index.display_names.get(name, name)

    @property
    def label(self) -> str:
        return " · ".join(filter(None, (self.source, self.experiment_title, self.framework_title)))

    @property
    def contender(self) -> str:
        """Each contender keeps one colour throughout a report."""
        return " · ".join(filter(None, (self.source, self.framework_title)))

    @property
    def timing_precision(self) -> float:
        timing = self.index.timing
        return (timing.options if timing else TimingOptions()).precision

    @property
    def why_untimed(self) -> str | None:
        timing = self.index.timing
        if self.is_discredited:
            return "an unproven run takes the rounds out"
        if self.record.numerics == 1 and not self.measured:
            return "they are from a version that took no rounds"
        return timing.untimed.get(self.experiment) if timing else "the study has no timing stage"

    @property
    def work_per_sample(self) -> int:
        """A benchmark's workloads are sized for the device, so machines compare by FLOPs."""
        return self.record.flops_per_sample if self.index.benchmark else 1

    @property
    def speed(self) -> Estimate | None:
        """It is from the rounds where there are any."""
        return (self.measured.estimates if self.measured else self.estimates).get("samples_per_s")

    @property
    def quoted_speed(self) -> tuple[str, Estimate | None]:
        """Give the measure that its field quotes speed in, and the speed in that."""
        tokens, speed = self.runs[0].objective.tokens_per_sample, self.speed
        if not tokens:
            return "samples_per_s", speed
        return "tokens_per_s", speed and statistics.mapped(speed, lambda rate: rate * tokens)

    @property
    def step_ms(self) -> dict[str, float]:
        """Divide a step of the rounds among the kinds of operation."""
        size = min(self.record.config.experiment.batch_size, self.record.dataset.count("train"))
        return self.measured.step_ms(size) if self.measured else {}

    @property
    def speed_marks(self) -> tuple[str, ...]:
        return (
            ("cached features", *self.timing_marks) if self.cached_features else self.timing_marks
        )

    @property
    def cached_features(self) -> bool:
        return "cached_features" in self.record.marks

    @cached_property
    def finished(self) -> tuple[Run, ...]:
        return tuple(run for run in self.runs if not run.diverged)

    @property
    def diverged(self) -> int:
        return len(self.runs) - len(self.finished)

    @cached_property
    def cohort(self) -> tuple[Run, ...]:
        """The finished runs of one code, lock and image: the most, or else the current ones."""
        alike = gather(self.finished, lambda r: (r.record.keys.software, r.record.machine.image))
        return tuple(max(alike.values(), key=lambda c: (len(c), not c[0].is_outdated), default=()))

    @cached_property
    def timed(self) -> tuple[Run, ...]:
        """The cohort's unmarked runs, or all of it when too few are unmarked for an interval."""
        clean = tuple(run for run in self.cohort if not run.timing_marks)
        return clean if len(clean) >= 2 else self.cohort

    @property
    def timing_marks(self) -> tuple[str, ...]:
        """These are the marks of the runs that its timings had to include."""
        return tuple(sorted({mark for run in self.timed for mark in run.timing_marks}))

    @property
    def notes(self) -> list[str]:
        """A reader must know these before trusting its row of a table."""
        return [*self.score_notes, *self.timing_notes]

    @property
    def score_notes(self) -> list[str]:
        notes = ["parity failed"] if self.parity_failed else []
        if self.diverged:
            notes.append(f"{self.diverged} of {len(self.runs)} diverged")
        if "asynchronous" in self.record.marks:
            notes.append("asynchronous: not repeatable bit for bit")
        return notes

    @property
    def timing_notes(self) -> list[str]:
        """These qualify the runs' own timings, and not those of the rounds."""
        notes = []
        if self.cached_features:
            notes.append(CACHED_NOTE)
        if self.timing_marks:
            notes.append(f"timings include {' and '.join(self.timing_marks)} runs")
        if others := len(self.finished) - len(self.cohort):
            notes.append(f"timings leave out {counted(others, 'run')} of another version")
        if len(self.timed) < len(self.cohort):
            left_out = Counter(" and ".join(run.timing_marks) for run in self.cohort)
            notes += [
                f"timings leave out {counted(count, f'{marks} run')}"
                for marks, count in left_out.items()
                if marks
            ]
        target = self.runs[0].objective.target
        missed = sum("time_to_target_s" not in run.figures for run in self.finished)
        if target is not None and missed:
            goal = f"{target * 100:g}%" if self.metric.is_share else f"{target:g}"
            notes.append(f"{missed} of {len(self.finished)} never reached {goal}")
        return notes

    def by_seed(self, measure: str) -> dict[int, float]:
        runs = self.timed if self.measures[measure].timed else self.finished
        return {run.id.seed: run.figures[measure] for run in runs if measure in run.figures}

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        return {
            name: measure.estimate(values)
            for name, measure in self.measures.items()
            if (values := list(self.by_seed(name).values()))
        }


def stock_first(groups: Iterable[Group]) -> list[Group]:
    """Where both presets ran the same job, `stock` is what a user's own port would get."""
    jobs = gather(groups, lambda group: group.record.keys.job).values()
    return [g for each in jobs for g in sorted(each, key=lambda g: g.conditions.preset != "stock")]


def group_runs(sources: Sequence[Source]) -> list[Group]:
    """Unproven runs are in no group, and so in nothing that is concluded."""
    groups: list[Group] = []
    for source in sources:
        proven = (run for run in source.runs if not run.audit_failure)
        seeds = gather(proven, lambda run: (run.id.experiment, run.id.framework)).values()
        groups += _with_stock(source, [g for e in seeds for g in _split_by_conditions(source, e)])
    experiments = gather(groups, lambda group: group.experiment).values()
    return [group for alike in experiments for group in alike]


def _with_stock(source: Source, groups: Sequence[Group]) -> Iterator[Group]:
    trained = {_but_for_preset(g): g for g in reversed(groups) if g.conditions.preset == "stock"}
    for group in groups:
        if group.conditions.preset == "stock":
            yield group
            continue
        stock = trained.get(_but_for_preset(group))
        rounds = source.timed(group.experiment, group.framework, as_stock=True)
        if not stock and rounds and group.measured:
            conditions = replace(group.conditions, preset="stock")
            stock = replace(group, conditions=conditions, measured=Measured(*rounds), is_twin=True)
        yield replace(group, stock=stock)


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
    failed = {(each.experiment, each.framework) for each in source.parity if each.failure}
    rounds, of_original = (source.timed(experiment, name) for name in (framework, ORIGINAL))
    by_conditions = gather(runs, lambda run: Conditions.of(run.record))
    names = varying(list(by_conditions))
    for conditions, alike in by_conditions.items():
        measured = None
        # Of seeds that ran in several conditions, the rounds speak for one set at most.
        if rounds and (not names or conditions.match(rounds[0])):
            is_warm = compiled_from_cache(rounds[0], alike[0].record.config)
            measured = Measured(*rounds, bool(source.label or source.health), not is_warm)
        group = Group(
            source.label,
            experiment,
            framework,
            conditions,
            tuple(alike),
            parity_failed=(experiment, framework) in failed,
            index=source.index,
            qualifier=", ".join(map(conditions.show, names)),
            extends=source.index.extends.get(alike[0].record.config.declared_as),
            measured=measured,
            is_discredited=source.is_discredited(experiment, framework),
        )
        if measured and of_original and framework != ORIGINAL:
            original = replace(
                group, framework=ORIGINAL, measured=Measured(*of_original), is_original=True
            )
            group = replace(group, original=original)
        yield group
