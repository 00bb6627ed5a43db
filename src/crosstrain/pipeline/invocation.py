"""One invocation of Snakemake on a plan: what happens before its jobs start, and after they end."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from crosstrain import workspace
from crosstrain.environments.virtual import announce
from crosstrain.errors import CrosstrainError, explained
from crosstrain.launch import slurm
from crosstrain.launch.forking import allow_fork_servers
from crosstrain.locks import take_lock
from crosstrain.pipeline import notices
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.engine import events
from crosstrain.pipeline.engine.workflow import Engine, EngineJob
from crosstrain.pipeline.leftovers import hold_what_jobs_need
from crosstrain.pipeline.options import Options
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import PlannedJob, environments_of, with_needs
from crosstrain.pipeline.preflight import (
    prepare_deployment,
    refuse_what_cannot_run,
    refuse_what_pods_lack,
)
from crosstrain.pipeline.staleness import FILLING_THE_CACHE, ON_DEMAND, discard_checkpoints
from crosstrain.pipeline.watching.orphans import tie_jobs_to_this_process
from crosstrain.pipeline.watching.watcher import Watcher
from crosstrain.results.diverged import mark_if_diverged
from crosstrain.results.layout import Results, RunFiles
from crosstrain.results.stamps import read_stamp, write_stamp
from crosstrain.scratch import claim, remove_abandoned
from crosstrain.stages.train import TrainJob
from crosstrain.timing.table import write_timing_table


@contextmanager
def exiting_on_error() -> Iterator[None]:
    """Snakemake would show a traceback."""
    try:
        yield
    except (CrosstrainError, OSError) as error:
        sys.exit(f"error: {explained(error)}")


class Invocation:
    def __init__(self, engine: Engine, options: Options) -> None:
        self._engine, self._is_fresh, self._is_embedded = engine, options.fresh, engine.is_embedded
        self.plan = plan = options.plan(engine.deployment, engine.targets)
        # Before the deployment is prepared, since that passes variables on to containers.
        if engine.leads and plan.deployment.is_local and not engine.is_dry:
            tie_jobs_to_this_process()
        if plan.deployment.executor == "slurm":
            slurm.forget_own_gpus()
        self._volumes = prepare_deployment(plan, engine)
        engine.leave_outputs_to_jobs(plan.jobs)
        if not engine.leads:
            slurm.keep_configuration()
            return
        plan.sources.code.save()
        for planned in plan.of_stage(*FILLING_THE_CACHE):
            # Another study may have filled the cache.
            if not (planned.is_pending or planned.spec.stamp.exists()):
                write_stamp(planned.spec.stamp, planned.spec.key, planned.spec.content, ())
        engine.schedule_with(plan.jobs, self._due)
        engine.around_execution(plan.jobs, self._session)

    def _due(self, in_dag: dict[Path, bool], forced: list[Path]) -> list[Path]:
        jobs = self.plan.jobs
        self.plan.staleness.force([jobs[stamp] for stamp in forced])
        wanted = [
            jobs[e] for e, is_asked in in_dag.items() if is_asked or jobs[e].rule not in ON_DEMAND
        ]
        wanted += (jobs[stamp] for stamp in forced)
        return [planned.spec.stamp for planned in with_needs(wanted)]

    @contextmanager
    def _session(self, jobs: list[EngineJob]) -> Iterator[None]:
        plan, engine = self.plan, self._engine
        scheduled = {plan.jobs[job.stamp]: None for job in jobs}
        with ExitStack() as stack:
            with exiting_on_error(), notices.hinting_at_folder(plan.loaded):
                if engine.starts_jobs:
                    _lock_working_directory()
                self._complete(plan.jobs[job.stamp] for job in jobs if job.lacks_outputs)
                announce_plan(
                    plan, scheduled, is_fresh=self._is_fresh, is_dry=not engine.starts_jobs
                )
                if engine.starts_jobs:
                    self._prepare(scheduled)
                    stack.callback(self._sum_up, scheduled)
            # In another Snakefile, the terminal is that workflow's.
            if jobs and engine.starts_jobs and not self._is_embedded:
                by_stamp = {planned.spec.stamp: planned for planned in scheduled}
                watcher = Watcher(by_stamp, shows_progress=engine.shows_progress)
                events.listen(jobs, watcher)
                stack.callback(watcher.conclude)
            yield

    def _complete(self, lacking: Iterable[PlannedJob]) -> None:
        """Get the outputs that an earlier version's finished jobs did not write."""
        for planned in (each for each in lacking if read_stamp(each.spec.stamp)):
            if not isinstance(job := planned.spec.job, TrainJob):
                self.plan.staleness.force([planned])
            elif self._engine.starts_jobs:
                mark_if_diverged(files := RunFiles(job.folder), files.model)

    def _prepare(self, scheduled: Collection[PlannedJob]) -> None:
        plan, deployment = self.plan, self.plan.deployment
        if deployment.uses_pods:
            refuse_what_pods_lack(plan, scheduled, self._volumes)
        claim(self._engine.scratch)
        remove_abandoned()
        remove_abandoned(workspace.RENDEZVOUS)
        if not deployment.uses_apptainer:
            announce(environments_of(scheduled))
        hold_what_jobs_need(scheduled, as_images=deployment.uses_apptainer)
        plan.results.create_tracked_folders()
        plan.sources.save()
        plan.staleness.withdraw(plan.jobs.values(), scheduled)
        for planned in scheduled if self._is_fresh else ():
            if planned.stage == "train":
                discard_checkpoints(planned.spec)
        if scheduled and deployment.is_local and not deployment.uses_apptainer:
            allow_fork_servers()

    def _sum_up(self, scheduled: Collection[PlannedJob]) -> None:
        from crosstrain.report.terminal import print_summary

        report, results = self.plan.report, self.plan.results
        is_wanted = report in scheduled or not (self._is_embedded or report.is_pending)
        stamp = read_stamp(report.spec.stamp)
        if is_wanted and stamp and stamp.content == report.spec.content:
            if not results.timing_table.exists():
                # DVC carries the rounds, but a dvc.yaml cannot name a file that some studies lack.
                write_timing_table(results)
            is_elsewhere = self._engine.works_elsewhere
            print_summary(Results(results.folder.absolute()) if is_elsewhere else results)


@cache
def _lock_working_directory() -> None:
    if take_lock(workspace.INVOCATION_LOCK) is None:
        raise CrosstrainError(
            f"another invocation is already running in {Path.cwd()}, and two would overwrite each "
            "other's results. Wait for it or stop it: there is nothing to unlock."
        )


def announce_plan(
    plan: Plan, scheduled: Collection[PlannedJob], *, is_fresh: bool, is_dry: bool
) -> None:
    """Stop if one of these jobs could not run, and otherwise say what they will replace."""
    pending = [planned for planned in scheduled if planned.is_pending]
    plan.refuse_absent_files(pending)
    refuse_what_cannot_run(plan, pending, starts_jobs=not is_dry)
    lines = [] if is_fresh else [*notices.replacements(plan, scheduled), *notices.stale_label(plan)]
    for line in (*lines, *(notices.preview(plan, scheduled) if is_dry else ())):
        print(line, file=sys.stderr)


def preview_alone(options: Options, folder: Path) -> None:
    """Make a dry run without Snakemake, which cannot start in a folder that it cannot write to."""
    os.chdir(folder)
    plan = options.plan(Deployment())
    announce_plan(plan, dict.fromkeys(plan.pending()), is_fresh=options.fresh, is_dry=True)
