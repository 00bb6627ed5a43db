"""What a job does round its workers. Each returns the files that its stamp vouches for."""

import time
from dataclasses import replace
from functools import singledispatch
from pathlib import Path

from crosstrain import events
from crosstrain.errors import CrosstrainError
from crosstrain.files import as_keyed, remove, remove_partials
from crosstrain.importers.proof.comparison import describe_failure
from crosstrain.launch.job import Job
from crosstrain.launch.local import Allocation, run_workers
from crosstrain.pipeline.planned import JobSpec
from crosstrain.report.parity_table import describe_disagreement, write_parity_table
from crosstrain.results.layout import ModelFiles, Results, RunFiles
from crosstrain.results.records import ImportRecord, ParityRecord, RunRecord
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.probe import ProbeJob
from crosstrain.stages.train import TrainJob
from crosstrain.timing.health import HealthJob
from crosstrain.timing.health_checks import check_health
from crosstrain.timing.job import TimingJob
from crosstrain.timing.stored_rounds import imports_of, is_current, overlapping
from crosstrain.timing.turns import time_contenders
from crosstrain.tracking import TENSORBOARD_FOLDER
from crosstrain.tracking.sidecars import tracked


@singledispatch
def perform(job: Job, spec: JobSpec, allocation: Allocation) -> list[Path]:
    raise TypeError(job)


@perform.register
def _import(job: ImportingJob, spec: JobSpec, allocation: Allocation) -> list[Path]:
    files = ModelFiles(job.graph.parent)
    run_workers(job, allocation)
    record = ImportRecord.read(files.record)
    if first := record.proof(job.config.name).failure:
        write_parity_table(Results(spec.results), (), spec.imports)
        weights = "perturbed weights" if first.step else "its starting weights"
        place = f"{spec.study_file}: models.{job.config.experiment.model}"
        raise CrosstrainError(f"{place}: {describe_failure(first, f'with {weights}')}.")
    error = max(each.error for each in record.comparisons)
    events.note(f"it matches its original in float64, with a largest error of {error:.1g}")
    starts = map(files.weights, set(record.weights.values()))
    return [job.graph, files.record, files.traces, *starts]


@perform.register
def _probe(job: ProbeJob, spec: JobSpec, allocation: Allocation) -> list[Path]:
    with as_keyed(job.digests):
        run_workers(job, allocation)
    return []


@perform.register
def _compare(job: ParityJob, spec: JobSpec, allocation: Allocation) -> list[Path]:
    remove(job.record)
    with as_keyed(job.digests):
        run_workers(job, allocation)
    write_parity_table(Results(spec.results), spec.parity_records, spec.imports)
    record = ParityRecord.read(job.record)
    for note in record.notes:
        events.warn(note)
    if record.outcome == "holds":
        events.note(f"parity with {record.reference} holds")
    elif record.outcome == "inconclusive":
        events.warn(f"parity with {record.reference} is inconclusive: {record.reason}")
    judge_parity(job, spec)
    return [job.record]


def judge_parity(job: ParityJob, spec: JobSpec) -> None:
    records = [ParityRecord.read(file) for file in job.judges]
    if not any(record.failure for record in records):
        return
    if spec.stops_on_disagreement:
        raise CrosstrainError(
            f"{describe_disagreement(records)}\nThis experiment does not train. "
            f"{Results(spec.results).parity_table} has every figure; "
            "`parity: {on_failure: warn}` would train it all the same."
        )
    events.warn(describe_disagreement(records))


@perform.register
def _train(job: TrainJob, spec: JobSpec, allocation: Allocation) -> list[Path]:
    files = RunFiles(job.run)
    # Nothing of another configuration may stay beside this one's results.
    for old in (
        *job.run.glob("*.key"),
        files.record,
        files.model,
        files.evaluation,
        files.audit,
        files.mistakes,
        files.predictions,
        # A resumed run writes these again from its checkpoint. Trackers must not read old ones.
        files.steps,
        files.epochs,
        job.run / TENSORBOARD_FOLDER,
    ):
        remove(old)
    if not job.config.experiment.execution.profile:
        remove(files.profile)
    remove_partials(job.run)
    before = time.time()
    with tracked(job, spec.results, allocation.hardware):
        started_at = allocation.started_at + time.time() - before
        run_workers(job, replace(allocation, started_at=started_at))
    return [f for f in (files.record, files.steps, files.epochs, files.model) if f.exists()]


@perform.register
def _evaluate(job: EvaluateJob, spec: JobSpec, allocation: Allocation) -> list[Path]:
    files = RunFiles(job.output)
    if RunRecord.read(files.record).status == "ok":
        run_workers(job, allocation)
    return [file for file in (files.evaluation, files.mistakes, files.predictions) if file.exists()]


@perform.register
def _audit(job: AuditJob, spec: JobSpec, allocation: Allocation) -> list[Path]:
    files = RunFiles(job.folder)
    if RunRecord.read(files.record).status != "ok":
        return []
    run_workers(job, allocation)
    return [files.audit]


@perform.register
def _time(job: TimingJob, spec: JobSpec, allocation: Allocation) -> list[Path]:
    results = Results(spec.results)
    stored = dict(overlapping(job, results))
    # An import that ran again, as for a new seed, may well have given the same model.
    record = stored.get(job.record)
    if not (record and is_current(record, job)):
        timed = time_contenders(job, allocation)
        record = timed.model_copy(update={"imports": imports_of(job)})
    for file in stored:
        remove(file.parent)
    record.write(job.record)
    return [job.record]


@perform.register
def _check_health(job: HealthJob, spec: JobSpec, allocation: Allocation) -> list[Path]:
    check_health(job, allocation).write(job.record)
    return [job.record]
