"""Runs that differ only in their seed, which are the only ones ever averaged."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TypeVar

from crosstrain import statistics
from crosstrain.objectives.metrics import Metric
from crosstrain.report.measures import Measure, measures_of
from crosstrain.report.runs import Run, Source
from crosstrain.results.records import RunRecord
from crosstrain.statistics import Estimate
from crosstrain.wording import counted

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
        machine, placement, experiment = record.machine, record.placement, record.setup.experiment
        return cls(
            machine.hardware,
            (placement.device == "gpu" and machine.gpu) or machine.cpu,
            placement.device,
            experiment.execution.preset,
            experiment.precision,
            placement.threads,
            placement.workers,
        )

    def show(self, name: str) -> str:
        value = getattr(self, name)
        return counted(value, name.removesuffix("s")) if isinstance(value, int) else str(value)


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
    qualifier: str = ""
    """This tells it from its experiment's and framework's seeds that ran in other conditions."""
    extends: str | None = None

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
    def label(self) -> str:
        return " · ".join(filter(None, (self.source, self.experiment, self.variant)))

    @property
    def contender(self) -> str:
        """Each contender keeps one colour throughout a report."""
        return " · ".join(filter(None, (self.source, self.variant)))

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
        notes = ["parity failed"] if self.parity_failed else []
        if self.diverged:
            notes.append(f"{self.diverged} of {len(self.runs)} diverged")
        if self.cached_features:
            notes.append("cached features: not the whole network's speed")
        if self.timing_marks:
            notes.append(f"timings include {' and '.join(self.timing_marks)} runs")
        left_out = Counter(" and ".join(run.timing_marks) for run in self.cohort)
        if others := len(self.finished) - len(self.cohort):
            notes.append(f"timings leave out {counted(others, 'run')} of another version")
        if len(self.timed) < len(self.cohort):
            notes += [
                f"timings leave out {counted(count, f'{marks} run')}"
                for marks, count in left_out.items()
                if marks
            ]
        if "asynchronous" in self.record.marks:
            notes.append("asynchronous: not repeatable bit for bit")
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
            name: statistics.mean(values).within(*measure.bounds)
            for name, measure in self.measures.items()
            if (values := list(self.by_seed(name).values()))
        }


def group_runs(sources: Sequence[Source]) -> list[Group]:
    groups = []
    for source in sources:
        failed = {(each.experiment, each.framework) for each in source.parity if each.failure}
        by_name = gather(source.runs, lambda run: (run.id.experiment, run.id.framework))
        for (experiment, framework), runs in by_name.items():
            by_conditions = gather(runs, lambda run: Conditions.of(run.record))
            names = varying(list(by_conditions))
            for conditions, alike in by_conditions.items():
                qualifier = ", ".join(map(conditions.show, names))
                groups.append(
                    Group(
                        source.label,
                        experiment,
                        framework,
                        conditions,
                        tuple(alike),
                        parity_failed=(experiment, framework) in failed,
                        qualifier=qualifier,
                        extends=source.index.extends.get(experiment),
                    )
                )
    experiments = list(gather(groups, lambda group: group.experiment).values())
    return [group for alike in experiments for group in alike]
