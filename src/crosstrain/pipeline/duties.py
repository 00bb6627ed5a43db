"""What each stage does. Each returns the files that its stamp vouches for.

Imports are local, since every environment has only its own stage's dependencies.
"""

import time
from dataclasses import replace
from functools import singledispatch
from pathlib import Path

from crosstrain import events
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import as_keyed, remove, remove_partials
from crosstrain.pipeline import workspace
from crosstrain.pipeline.jobs import Building, Checking, Downloading, Job, Preparing, Reporting
from crosstrain.pipeline.parity_table import describe_disagreement, write_parity_table
from crosstrain.runtime.environments import Environment
from crosstrain.runtime.tracking import tracked
from crosstrain.runtime.workers import Allotment, run_work
from crosstrain.study.layout import Results, RunFiles
from crosstrain.study.records import ParityRecord, RunRecord
from crosstrain.training.trackers import EVENTS
from crosstrain.training.work import Comparing, Evaluating, Probing, Training


def perform(job: Job, allotment: Allotment) -> list[Path]:
    return _perform(job.duty, job, allotment)


@singledispatch
def _perform(duty: object, job: Job, allotment: Allotment) -> list[Path]:
    raise TypeError(duty)


@_perform.register
def _build(duty: Building, job: Job, allotment: Allotment) -> list[Path]:
    Environment(duty.name, duty.lock).build()
    return []


@_perform.register
def _download(duty: Downloading, job: Job, allotment: Allotment) -> list[Path]:
    with naming(f"{job.study_file}: {duty.place}"):
        if duty.dataset is None:
            from crosstrain.model.hub import fetch_weights
            from crosstrain.model.pretrained import HUB_WEIGHTS

            fetch_weights(HUB_WEIGHTS[str(duty.backbone)])
        elif duty.dataset.tfds:
            from crosstrain.data import tfds

            tfds.fetch(duty.dataset)
        else:
            from crosstrain.data import downloads

            downloads.fetch(duty.dataset)
    return []


@_perform.register
def _prepare(duty: Preparing, job: Job, allotment: Allotment) -> list[Path]:
    from crosstrain.data.digests import Digests
    from crosstrain.data.prepare import prepare

    with naming(f"{job.study_file}: {duty.place}"):
        confirm = Digests(workspace.DATA_DIGESTS).watch(duty.dataset, duty.digest)
        prepare(duty.dataset, duty.folder, confirm=confirm)
    return list(duty.folder.iterdir())


@_perform.register
def _check(duty: Checking, job: Job, allotment: Allotment) -> list[Path]:
    from crosstrain.data.prepared import read_manifest
    from crosstrain.pipeline.disk import bytes_needed, describe_need
    from crosstrain.training.checks import check_experiment

    problems: dict[str, None] = {}
    for each in duty.experiments:
        try:
            with naming(job.study_file):
                check_experiment(each.setup, read_manifest(each.data), with_files=each.has_files)
        except CrosstrainError as error:
            problems[str(error)] = None
    if problems:
        raise CrosstrainError("\n".join(list(problems)[:10]))
    needed = sum(
        bytes_needed(each, (folder for stamp, folder in each.runs.items() if not stamp.exists()))
        for each in duty.experiments
    )
    if needed:
        events.note(describe_need(needed, job.results))
    return []


@_perform.register
def _probe(work: Probing, job: Job, allotment: Allotment) -> list[Path]:
    with as_keyed(work.digests):
        run_work(work, allotment)
    return []


@_perform.register
def _compare(work: Comparing, job: Job, allotment: Allotment) -> list[Path]:
    remove(work.record)
    with as_keyed(work.digests):
        run_work(work, allotment)
    table = Results(job.results).parity_table
    write_parity_table(table, job.parity_records)
    record = ParityRecord.read(work.record)
    for note in record.notes:
        events.warn(note)
    if record.outcome == "holds":
        events.note(f"parity with {record.reference} holds")
    elif record.outcome == "inconclusive":
        events.warn(f"parity with {record.reference} is inconclusive: {record.reason}")
    elif job.stops_on_disagreement:
        raise CrosstrainError(
            f"{describe_disagreement(record)}\nThis experiment does not train. {table} has every "
            "figure; `parity: {on_failure: warn}` would train it all the same."
        )
    else:
        events.warn(describe_disagreement(record))
    return [work.record]


@_perform.register
def _train(work: Training, job: Job, allotment: Allotment) -> list[Path]:
    files = RunFiles(work.run)
    # Nothing of another configuration may stay beside this one's results.
    for old in (
        *work.run.glob("*.key"),
        files.record,
        files.model,
        files.evaluation,
        files.mistakes,
        # A resumed run writes these again from its checkpoint. Trackers must not read old ones.
        files.steps,
        files.epochs,
        work.run / EVENTS,
    ):
        remove(old)
    if not work.setup.experiment.execution.profile:
        remove(files.profile)
    remove_partials(work.run)
    before = time.time()
    with tracked(work, job.results, allotment.hardware):
        started_at = allotment.started_at + time.time() - before
        run_work(work, replace(allotment, started_at=started_at))
    return [f for f in (files.record, files.steps, files.epochs, files.model) if f.exists()]


@_perform.register
def _evaluate(work: Evaluating, job: Job, allotment: Allotment) -> list[Path]:
    files = RunFiles(work.output)
    if RunRecord.read(files.record).status == "ok":
        run_work(work, allotment)
    return [file for file in (files.evaluation, files.mistakes) if file.exists()]


@_perform.register
def _report(duty: Reporting, job: Job, allotment: Allotment) -> list[Path]:
    from crosstrain.report.aggregate import write_report

    results = Results(job.results)
    duty.index.write(results.index)
    write_parity_table(results.parity_table, job.parity_records)
    return [results.index, results.parity_table, *write_report(results)]
