"""What an invocation says before it starts: the runs to train, and the results they replace."""

import shlex
from collections.abc import Iterator
from contextlib import suppress

from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.plan import Plan
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import RunRecord, StudyIndex
from crosstrain.stages.check import CheckJob, bytes_needed, describe_need
from crosstrain.stages.train import TrainJob
from crosstrain.wording import counted, listed


def preview(plan: Plan) -> Iterator[str]:
    runs, check = plan.of_stage("train"), plan.check.spec.job
    yield f"{sum(run.is_pending for run in runs)} of {len(runs)} runs to train:"
    yield from (f"  {'train' if run.is_pending else 'done '}  {run.spec.title}" for run in runs)
    assert isinstance(check, CheckJob)
    if any(run.is_pending for run in runs) and all(
        e.graph.exists() and e.data.exists() for e in check.experiments
    ):
        needed = sum(
            bytes_needed(each, (c for s, c in each.runs.items() if plan.jobs[s].is_pending))
            for each in check.experiments
        )
        yield f"disk: {describe_need(needed, plan.results.folder)}"


def replacements(plan: Plan) -> Iterator[str]:
    corrected: dict[str, list[str]] = {}
    changed = []
    for planned in plan.of_stage("train"):
        job = planned.spec.job
        assert isinstance(job, TrainJob)
        if planned.fault:
            corrected.setdefault(planned.fault, []).append(planned.spec.title)
        # Only an import itself can tell whether an edit changed its model.
        elif planned.is_pending and not any(
            e.is_pending for e in planned.reads if e.stage == "importing"
        ):
            with suppress(CrosstrainError):
                result = RunRecord.read(RunFiles(job.run).record).keys.result
                if result != job.keys.result and not (planned.spec.upstream and planned.redo):
                    changed.append(planned.spec.title)
    for fault, titles in corrected.items():
        yield f"remaking {listed(titles)}, since a fault is now corrected: {fault}"
    earlier = _earlier_command(plan)
    if changed:
        yield (
            f"replacing {counted(len(changed), 'finished run')} in {plan.results.folder} "
            f"({listed(changed)}), whose settings or inputs have changed. To get that back, undo "
            f"the change and run {f'`{earlier}`' if earlier else 'the study'} again: the "
            "checkpoints are kept."
        )
    elif earlier and plan.report.is_pending and _study_in(earlier) != _study_in(plan.command):
        yield (
            f"replacing the report in {plan.results.folder}, which is of another study with the "
            f"same name. Its runs are kept: to get it back, run `{earlier}` again."
        )


def _earlier_command(plan: Plan) -> str | None:
    with suppress(CrosstrainError):
        return StudyIndex.read(plan.results.index).command
    return None


def _study_in(command: str) -> list[str]:
    return shlex.split(command)[2:3]
