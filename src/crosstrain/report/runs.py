"""Read a study's runs, keeping of each only what the report needs."""

import csv
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstrain.errors import CrosstrainError
from crosstrain.objectives import objective_of
from crosstrain.objectives.objective import Objective
from crosstrain.report.measures import TIME_PARTS, measures_of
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
from crosstrain.results.timing import HealthRecord, Timed, TimingRecord, read_timing

Array = NDArray[np.float64]
CURVE_POINTS = (10, 40)
STEPS_A_POINT = 5
UNRELIABLE_TIMING = ("disturbed", "profiled", "resumed")


@dataclass(frozen=True)
class Curve:
    """Scores against the steps done and the seconds that they took."""

    step: Array
    seconds: Array
    loss: Array
    score: Array
    """This is the objective's first metric."""


@dataclass(frozen=True)
class Run:
    id: RunId
    files: RunFiles
    data: Path
    """This folder has its prepared dataset, unless that was left behind."""
    record: RunRecord
    objective: Objective
    evaluation: Evaluation | None
    figures: dict[str, float]
    """The keys are those of `measures_of`. One that is unmeasured or not finite is absent."""
    training: Curve
    """Each point is a mean over a window of steps."""
    held_out: Curve
    """There is one point for each epoch, on the dataset's scoring split."""
    epochs: Array
    epoch_train_loss: Array
    is_outdated: bool
    """Other code or another lock made it than would train it now."""
    audit_failure: str | None = None
    """Where its trained model and the original part. Such a run has no figures."""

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


@dataclass(frozen=True)
class Source:
    """One results folder."""

    label: str
    """The label tells it from the others in a comparison, and is empty in a study's own report."""
    index: StudyIndex
    runs: tuple[Run, ...]
    parity: tuple[ParityRecord, ...]
    proofs: tuple[ParityRecord, ...] = ()
    """They are of imports against their originals, where every run has passed its audit."""
    timing: tuple[TimingRecord, ...] = ()
    health: HealthRecord | None = None

    @cached_property
    def unproven(self) -> list[Run]:
        return [run for run in self.runs if run.audit_failure]

    def timed(
        self, experiment: str, framework: str, *, as_stock: bool = False
    ) -> tuple[Timed, TimingRecord] | None:
        """Find a contender's rounds, or with `as_stock` those of its `stock` twin."""
        if not (index := self.index.timing) or self.is_discredited(experiment, framework):
            return None
        key = (index.stock if as_stock else index.contenders).get(experiment, {}).get(framework)
        found = ((each, record) for record in self.timing for each in record.contenders)
        own = next((each for each in found if each[0].key == key), None)
        return None if key in self._discredited else own

    def is_discredited(self, experiment: str, framework: str) -> bool:
        """Say whether its contender has an unproven run, in any experiment that shares it."""
        keys = self.index.timing.contenders.get(experiment, {}) if self.index.timing else {}
        return keys.get(framework) in self._discredited

    @cached_property
    def _discredited(self) -> set[str]:
        keys = self.index.timing.contenders if self.index.timing else {}
        found = (keys.get(run.id.experiment, {}).get(run.id.framework) for run in self.unproven)
        return set(filter(None, found))


def find_results(path: Path) -> Results:
    """Accepts a study's results folder, a file in it, or a folder that holds just one."""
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
    runs = [_read_run(run, results, index.software.get(run.framework)) for run in index.runs]
    doubted = {index.imports.get(run.id.experiment) for run in runs if not run.passed_audit}
    proven = {name: key for name, key in index.imports.items() if key not in doubted}
    return Source(
        label,
        index,
        tuple(runs),
        tuple(ParityRecord.read(results.parity(*pair)) for pair in index.parity),
        tuple(read_proofs(results, proven)),
        tuple(read_timing(results) if index.timing else ()),
        HealthRecord.read(results.health) if index.benchmark else None,
    )


def _read_run(run: RunId, results: Results, software: Software | None) -> Run:
    files = results.run(run.experiment, run.framework, run.seed)
    record = RunRecord.read(files.record)
    objective = objective_of(record.config.experiment, record.dataset)
    lead = objective.metrics[0].name
    evaluation = objective.evaluation_type.read(files.evaluation) if record.status == "ok" else None
    loss, score, samples, seconds, warmup = _read_columns(
        files.steps, "loss", lead, "samples", "seconds", "warmup"
    )
    warmup = warmup_flags(record, warmup, samples)
    epochs, train_loss, *scores = _read_columns(
        files.epochs, "epoch", "train_loss", "step", "elapsed_s", "val_loss", f"val_{lead}"
    )
    held_out = Curve(*scores)
    measured = _recorded(record)
    if len(seconds):
        measured["train_s"] = seconds.sum()
    if evaluation:
        measured |= _scores(evaluation, objective)
        measured |= _speeds(record, samples[warmup == 0], seconds[warmup == 0])
        if objective.tokens_per_sample and (rate := measured.get("samples_per_s")):
            measured["tokens_per_s"] = rate * objective.tokens_per_sample
        measured["time_to_target_s"] = _time_to(objective, held_out)
    figures = {
        name: float(value)
        for name in measures_of(objective.reported)
        if (value := measured.get(name)) is not None and math.isfinite(value)
    }
    failure = audit_failure(files, record)
    figures = {} if failure else figures
    training = _windows(record.steps - len(loss), loss, score, samples, seconds)
    curves = (training, held_out, epochs, train_loss)
    is_outdated = software not in (None, record.keys.software)
    data = results.data(record.keys.data)
    return Run(
        run, files, data, record, objective, evaluation, figures, *curves, is_outdated, failure
    )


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


def _recorded(record: RunRecord) -> dict[str, float | None]:
    usage = record.usage
    return {
        "peak_memory_mb": usage.peak_memory_mb,
        "peak_device_memory_mb": usage.peak_device_memory_mb,
        "energy_j": whole_energy(record),
        "gpu_energy_j": usage.gpu_energy_j,
        "wall_s": record.timing.wall_s,
        **{f"wall_{part}": getattr(record.timing, part) for part in TIME_PARTS},
    }


def _scores(evaluation: Evaluation, objective: Objective) -> dict[str, float | None]:
    test, validation, lead = evaluation.test, evaluation.validation, objective.metrics[0].name
    return {
        **{each.name: test.value(each.name) for each in objective.reported},
        "test_loss": test.loss,
        f"val_{lead}": validation.value(lead) if validation else None,
        "val_loss": validation.loss if validation else None,
        "latency_ms": evaluation.latency_ms,
        "inference_samples_per_s": evaluation.inference_samples_per_s,
    }


def _speeds(record: RunRecord, samples: Array, seconds: Array) -> dict[str, float | None]:
    if not (seconds.sum() > 0 and samples.sum() > 0):
        return {}
    rate = samples.sum() / seconds.sum()
    median, p95 = np.percentile(seconds, [50, 95]) * 1000
    # With cached features most of the network's arithmetic is never done in a step.
    whole = "cached_features" not in record.marks
    return {
        "samples_per_s": rate,
        "step_median_ms": median,
        "step_p95_ms": p95,
        "gflop_per_s": rate * record.flops_per_sample / 1e9 if whole else None,
    }


def _time_to(objective: Objective, held_out: Curve) -> float | None:
    if objective.target is None:
        return None
    sign = objective.metrics[0].sign
    reached = held_out.seconds[sign * held_out.score >= sign * objective.target]
    return reached[0] if len(reached) else None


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
