"""What an invocation says before it starts: the runs to train, what they replace, and hints."""

import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import RunRecord, StudyIndex
from crosstrain.stages.check import CheckJob, bytes_needed, describe_need
from crosstrain.stages.train import TrainJob
from crosstrain.study.loading import LoadedStudy
from crosstrain.training.specs import starting_files
from crosstrain.wording import counted, listed


def preview(plan: Plan, scheduled: Collection[PlannedJob]) -> Iterator[str]:
    runs = [run for run in plan.of_stage("train") if run in scheduled or not run.is_pending]
    yield f"{sum(run.is_pending for run in runs)} of {len(runs)} runs to train:"
    yield from (f"  {'train' if run.is_pending else 'done '}  {run.spec.title}" for run in runs)
    experiments = cast(CheckJob, plan.check.spec.job).experiments
    stamps = {run.spec.stamp for run in runs if run.is_pending}
    if stamps and all(each.graph.exists() and each.data.exists() for each in experiments):
        needed = sum(
            bytes_needed(each, (folder for s, (_, folder) in each.runs.items() if s in stamps))
            for each in experiments
        )
        yield f"disk: {describe_need(needed, plan.results.folder)}"


def replacements(plan: Plan, scheduled: Collection[PlannedJob]) -> Iterator[str]:
    corrected: dict[str, list[str]] = {}
    outdated = []
    for planned in filter(scheduled.__contains__, plan.of_stage("train")):
        job = cast(TrainJob, planned.spec.job)
        is_replaced = planned.is_pending and not planned.awaits_own_code
        old = RunRecord.find(RunFiles(job.folder).record) if is_replaced else None
        if fault := plan.staleness.fault(planned) or (old and plan.misread.get(old.keys.data)):
            corrected.setdefault(fault, []).append(planned.spec.title)
        elif old and old.keys.result != job.keys.result:
            outdated.append(planned.spec.title)
    for fault, titles in corrected.items():
        yield f"remaking {listed(titles)}, since a fault is now corrected: {fault}"
    index = StudyIndex.find(plan.results.index)
    earlier = index.command if index else None
    if outdated:
        yield (
            f"replacing {counted(len(outdated), 'finished run')} in {plan.results.folder} "
            f"({listed(outdated)}), whose settings or inputs have changed. To get that back, undo "
            f"the change and run {f'`{earlier}`' if earlier else 'the study'} again: the "
            "checkpoints are kept."
        )
    elif earlier and plan.report in scheduled and _study_in(earlier) != _study_in(plan.command):
        yield (
            f"replacing the report in {plan.results.folder}, which is of another study with the "
            f"same name. Its runs are kept: to get it back, run `{earlier}` again."
        )


def stale_label(plan: Plan) -> Iterator[str]:
    """A run keeps the label of the machine that measured it."""
    runs = plan.of_stage("train") if plan.study.hardware else ()
    folders = (cast(TrainJob, each.spec.job).folder for each in runs if not each.is_pending)
    records = (RunRecord.find(RunFiles(folder).record) for folder in folders)
    labels = [record.machine.hardware for record in records if record]
    if others := [f'"{label}"' for label in labels if label != plan.study.hardware]:
        yield (
            f'hardware is now "{plan.study.hardware}", but {counted(len(others), "finished run")} '
            f"will keep the label {listed(others)}. To measure this machine, add --fresh."
        )


@contextmanager
def hinting_at_folder(loaded: LoadedStudy) -> Iterator[None]:
    """A study's paths start from the working directory, which is easy to take for its folder."""
    try:
        yield
    except CrosstrainError as error:
        folder = loaded.file.parent
        for path in _named_files(loaded):
            # Only the first part, since the rest may be a glob, or lead into an archive.
            top = "" if path.is_absolute() else "".join(path.parts[:1])
            if top and top in str(error) and not any(Path().glob(top)) and any(folder.glob(top)):
                command = shlex.join(["crosstrain", "run", loaded.file.name])
                raise CrosstrainError(
                    f"{error}\n{top} lies beside the study, but paths start from the working "
                    f"directory. Run it from there: cd {shlex.quote(str(folder))} && {command}"
                ) from None
        raise


def _named_files(loaded: LoadedStudy) -> Iterator[Path]:
    yield from (each.lock for each in loaded.study.frameworks if each.lock)
    for config in loaded.configs:
        yield from config.dataset.local_files
        yield from (file for _, file in starting_files(config))
        yield from (file for _, file in config.code_files)


def _study_in(command: str) -> list[str]:
    return shlex.split(command)[2:3]
