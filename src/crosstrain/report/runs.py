"""Read a study's runs, keeping of each only what the report needs."""

import csv
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from crosstrain.errors import CrosstrainError
from crosstrain.machine.usage import DISTURBED_SHARE
from crosstrain.objectives import objective_of
from crosstrain.objectives.metrics import Metric
from crosstrain.objectives.objective import Objective
from crosstrain.report.measurements import Measurement, Measurements, Subject
from crosstrain.report.measures import TIME_PARTS, Measure, measures_of, stem_of
from crosstrain.report.metrics import loss_of, metrics_of
from crosstrain.report.parity_table import read_proofs
from crosstrain.results.diverged import audit_failure
from crosstrain.results.layout import Results, RunFiles, damaged
from crosstrain.results.migrations import warmup_flags, whole_energy
from crosstrain.results.records import (
    Evaluation,
    ParityRecord,
    RunId,
    RunRecord,
    Software,
    StudyIndex,
)
from crosstrain.results.timing import Check, HealthRecord, Timed, TimingRecord, Work, read_timing
from crosstrain.timing.speeds import log_speeds

Array = NDArray[np.float64]
Figures = dict[str, float | None]
CURVE_POINTS = (10, 40)
STEPS_A_POINT = 5
UNRELIABLE_TIMING = ("disturbed", "profiled", "resumed")


@dataclass(frozen=True)
class Curve:
    """The loss and the leading metric, against the steps done and their seconds."""

    step: Array
    seconds: Array
    loss: Array
    score: Array


@dataclass(frozen=True)
class Run:
    id: RunId
    files: RunFiles
    data: Path
    """The prepared dataset's folder, which a copy of the results may lack."""
    record: RunRecord
    objective: Objective
    evaluation: Evaluation | None
    training: Curve
    """Each point is a mean over a window of steps."""
    held_out: Curve
    """One point for each epoch, on the dataset's scoring split."""
    epochs: Array
    epoch_train_loss: Array
    is_outdated: bool
    """The code or the lock has changed since the run was trained."""
    audit_failure: str | None = None
    """Where the trained model and the original part. Such a run has no measurements."""

    @property
    def subject(self) -> Subject:
        return self.id.experiment, self.id.framework

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        return metrics_of(self.record.config, self.objective)

    @cached_property
    def loss(self) -> Metric:
        return loss_of(self.record.config)

    @property
    def measures(self) -> dict[str, Measure]:
        return measures_of(self.metrics, self.loss)

    @property
    def passed_audit(self) -> bool:
        """A diverged run has no model to audit."""
        return self.diverged or (self.files.audit.exists() and not self.audit_failure)

    @property
    def status(self) -> str:
        return "unproven" if self.audit_failure else self.record.status

    @property
    def diverged(self) -> bool:
        return self.record.status == "diverged"

    @cached_property
    def predictions(self) -> NDArray[Any] | None:
        """Runs of version 0.1 kept none."""
        file = self.files.predictions
        try:
            return np.load(file, allow_pickle=False) if file.exists() else None
        except (ValueError, EOFError):
            raise damaged(file) from None

    @property
    def timing_marks(self) -> tuple[str, ...]:
        return tuple(mark for mark in UNRELIABLE_TIMING if mark in self.record.marks)


class Rounds(NamedTuple):
    """One contender of one timing job. Only those of the same job took turns with each other."""

    job: int
    timed: Timed
    record: TimingRecord

    @property
    def quiet_launches(self) -> set[int]:
        """A neighbour slows all who take turns alike, but no launch of another day."""
        shares = enumerate(self.record.foreign_cpu_shares)
        return {launch for launch, share in shares if share <= DISTURBED_SHARE}


@dataclass(frozen=True)
class Source:
    """One results folder."""

    label: str
    """The folder's name in a comparison, and empty in a study's own report."""
    index: StudyIndex
    runs: tuple[Run, ...]
    rounds: tuple[Rounds, ...]
    measurements: Measurements
    parity: tuple[ParityRecord, ...]
    proofs: tuple[ParityRecord, ...]
    """Imports against their originals, where every run has passed its audit."""
    health: HealthRecord | None

    def figures(self, run: Run) -> dict[str, float | None]:
        """Return a run's value for every measure of its objective."""
        return {
            name: self.measurements.select(run.subject, name).get(run.id.seed)
            for name in run.measures
        }

    @property
    def failed_checks(self) -> list[Check]:
        return [each for each in self.health.checks if not each.ok] if self.health else []

    def rounds_of(self, experiment: str, framework: str, *, stock: bool = False) -> Rounds | None:
        """Find a contender's rounds, or those of its `stock` twin."""
        key = self._key(experiment, framework, stock)
        if self.is_discredited(experiment, framework) or key in self._discredited:
            return None
        return next((each for each in self.rounds if each.timed.key == key), None)

    def is_discredited(self, experiment: str, framework: str) -> bool:
        """Say whether the contender has an unproven run, in any experiment that shares it."""
        return self._key(experiment, framework) in self._discredited

    def _key(self, experiment: str, framework: str, stock: bool = False) -> str | None:
        if not (index := self.index.timing):
            return None
        return (index.stock if stock else index.contenders).get(experiment, {}).get(framework)

    @cached_property
    def _discredited(self) -> set[str]:
        keys = (self._key(r.id.experiment, r.id.framework) for r in self.runs if r.audit_failure)
        return set(filter(None, keys))


def find_results(path: Path) -> Results:
    """Accept a study's results folder, a file in it, or a folder that holds just one."""
    if not path.exists():
        raise CrosstrainError(f"{path}: no such folder")
    given = Results(path if path.is_dir() else path.parent)
    if given.index.is_file():
        return given
    name = given.index.name
    inside = sorted([*path.glob(f"*/{name}"), *path.glob(f"results/*/{name}")])
    if len(inside) == 1:
        return Results(inside[0].parent)
    if inside:
        choices = ", ".join(str(index.parent) for index in inside[:10])
        raise CrosstrainError(f"{path}: holds several studies; name one of {choices}")
    raise CrosstrainError(
        f"{path}: holds no {name}; give a results folder, such as results/<study>"
    )


def read_source(results: Results, label: str = "") -> Source:
    index = StudyIndex.read(results.index)
    runs, rows = [], []
    for run_id in index.runs:
        run, measured = _read_run(run_id, results, index.software.get(run_id.framework))
        runs.append(run)
        rows += [
            Measurement(run.subject, run_id.seed, name, float(value))
            for name, value in measured.items()
            if value is not None and math.isfinite(value) and not run.audit_failure
        ]
    doubted = {index.imports.get(run.id.experiment) for run in runs if not run.passed_audit}
    proven = {name: key for name, key in index.imports.items() if key not in doubted}
    parity = tuple(ParityRecord.read(results.parity(*pair)) for pair in index.parity)
    proofs = tuple(read_proofs(results, proven))
    jobs = enumerate(read_timing(results) if index.timing else ())
    rounds = tuple(Rounds(job, each, record) for job, record in jobs for each in record.contenders)
    rows += [
        Measurement((job, timed.key), launch, work, log)
        for job, timed, _ in rounds
        for work in get_args(Work)
        for launch, log in log_speeds(timed.turns, work).items()
    ]
    health = HealthRecord.read(results.health) if index.benchmark else None
    return Source(label, index, tuple(runs), rounds, Measurements(rows), parity, proofs, health)


def _read_run(run: RunId, results: Results, software: Software | None) -> tuple[Run, Figures]:
    files = results.run(run.experiment, run.framework, run.seed)
    record = RunRecord.read(files.record)
    objective = objective_of(record.config.experiment, record.dataset)
    lead = metrics_of(record.config, objective)[0]
    evaluation = objective.evaluation_type.read(files.evaluation) if record.status == "ok" else None
    loss, score, samples, seconds, warmup = _read_columns(
        files.steps, "loss", stem_of(lead), "samples", "seconds", "warmup"
    )
    is_warm = warmup_flags(record, warmup, samples) == 0
    columns = ("epoch", "train_loss", "step", "elapsed_s", "val_loss", f"val_{stem_of(lead)}")
    epochs, train_loss, *scores = _read_columns(files.epochs, *columns)
    held_out = Curve(*scores)
    measured: Figures = {
        "train_s": seconds.sum() if len(seconds) else None,
        "peak_memory_mb": record.usage.peak_memory_mb,
        "peak_device_memory_mb": record.usage.peak_device_memory_mb,
        "energy_j": whole_energy(record),
        "gpu_energy_j": record.usage.gpu_energy_j,
        "wall_s": record.timing.wall_s,
        **{f"wall_{part}": getattr(record.timing, part) for part in TIME_PARTS},
    }
    if evaluation:
        measured |= _scores(evaluation, objective, lead, held_out)
        measured |= _speeds(record, objective, samples[is_warm], seconds[is_warm])
    training = _windows(record.steps - len(loss), loss, score, samples, seconds)
    curves = (training, held_out, epochs, train_loss)
    doubts = software not in (None, record.keys.software), audit_failure(files, record)
    data = results.data(record.keys.data)
    return Run(run, files, data, record, objective, evaluation, *curves, *doubts), measured


def _read_columns(path: Path, *names: str) -> list[Array]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = csv.reader(file)
            header = next(rows, [])
            if missing := [name for name in names if name not in header]:
                raise ValueError(f"no column {missing[0]}")
            positions = [header.index(name) for name in names]
            table = np.fromiter(
                (float(row[position] or "nan") for row in rows if row for position in positions),
                dtype=np.float64,
            )
    except OSError as error:
        raise CrosstrainError(f"{path}: {error.strerror}") from None
    except (ValueError, IndexError, csv.Error) as error:
        cause = "a row is cut short" if isinstance(error, IndexError) else error
        raise damaged(path, cause) from None
    return list(table.reshape(-1, len(names)).T)


def _scores(evaluation: Evaluation, objective: Objective, lead: Metric, held_out: Curve) -> Figures:
    test, validation = evaluation.test, evaluation.validation
    scores = {
        **{each.name: test.value(each.name) for each in objective.reported},
        "test_loss": test.loss,
        f"val_{stem_of(lead)}": validation.value(stem_of(lead)) if validation else None,
        "val_loss": validation.loss if validation else None,
        "latency_ms": evaluation.latency_ms,
        "inference_samples_per_s": evaluation.inference_samples_per_s,
    }
    if objective.target is not None:
        reached = held_out.seconds[lead.sign * held_out.score >= lead.sign * objective.target]
        scores["time_to_target_s"] = next(iter(reached), None)
    return scores


def _speeds(record: RunRecord, objective: Objective, samples: Array, seconds: Array) -> Figures:
    if not (seconds.sum() > 0 and samples.sum() > 0):
        return {}
    rate, tokens = samples.sum() / seconds.sum(), objective.tokens_per_sample
    median, p95 = np.percentile(seconds, [50, 95]) * 1000
    # With cached features most of the network's arithmetic is never done in a step.
    whole = "cached_features" not in record.marks
    return {
        "samples_per_s": rate,
        "tokens_per_s": rate * tokens if tokens else None,
        "step_median_ms": median,
        "step_p95_ms": p95,
        "gflop_per_s": rate * record.flops_per_sample / 1e9 if whole else None,
    }


def _windows(first_step: int, loss: Array, score: Array, samples: Array, seconds: Array) -> Curve:
    """Each point stands at its window's middle, so that smoothing does not make a curve lag."""
    count = len(loss)
    if not count:
        return Curve(loss, seconds, loss, score)
    points = min(count, int(np.clip(count // STEPS_A_POINT, *CURVE_POINTS)))
    starts = np.linspace(0, count, points, endpoint=False).astype(int)

    def smooth(values: Array) -> Array:
        with np.errstate(all="ignore"):
            means = np.add.reduceat(values * samples, starts) / np.add.reduceat(samples, starts)
        return np.asarray(means, dtype=np.float64)

    steps = np.arange(count, dtype=np.float64) + max(first_step, 0) + 1
    return Curve(smooth(steps), smooth(seconds.cumsum()), smooth(loss), smooth(score))
