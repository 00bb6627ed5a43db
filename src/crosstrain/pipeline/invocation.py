"""One invocation of Snakemake: plan while the Snakefile is parsed, and sum up at the end."""

import atexit
import json
import os
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from crosstrain import workspace
from crosstrain.bundle import ROOT
from crosstrain.environments.virtual import announce
from crosstrain.errors import CrosstrainError, explained, naming
from crosstrain.files import remove, write_atomically
from crosstrain.launch import slurm
from crosstrain.launch.forking import allow_fork_servers
from crosstrain.launch.job import WorkerJob
from crosstrain.launch.ranks import launcher_of
from crosstrain.launch.specs import refuse_unsupported
from crosstrain.locks import take_lock
from crosstrain.machine.gpus import choose_device
from crosstrain.pipeline import notices
from crosstrain.pipeline.commands import prepare_deployment
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.embedding import refuse_embedding
from crosstrain.pipeline.leftovers import hold_what_jobs_need
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import environments_of
from crosstrain.pipeline.stamps import clear_stamps, read_stamp
from crosstrain.pipeline.watching.messages import quieten
from crosstrain.pipeline.watching.orphans import tie_jobs_to_this_process
from crosstrain.pipeline.watching.watcher import Watcher
from crosstrain.results.layout import Results, RunFiles
from crosstrain.results.records import RunRecord
from crosstrain.scratch import claim, remove_abandoned
from crosstrain.stages.train import TrainJob
from crosstrain.study.document import parse_yaml
from crosstrain.study.loading import LoadedStudy, load_study
from crosstrain.timing.job import TimingJob
from crosstrain.timing.stored_rounds import overlapping
from crosstrain.timing.table import write_timing_table

DEFAULT_STUDY = ROOT / "config" / "config.yaml"


@dataclass(frozen=True)
class Options:
    """Says which study Snakemake was asked to run, and how."""

    study_file: Path
    changes: dict[str, str]
    """Each value is YAML, as it was typed."""
    fresh: bool

    @classmethod
    def of(cls, workflow: Any) -> "Options":
        # Snakemake's own `config` is not used: it reads 1e-3 as text, and merges files.
        given = dict(workflow.config_settings.config)
        files = list(workflow.overwrite_configfiles)
        if len(files) > 1:
            raise CrosstrainError("a study is one file, but --configfile names several")
        file = Path(files[0]).absolute() if files else DEFAULT_STUDY
        changes: dict[str, str] = {}
        if "study" in given:
            file, changes = _read_options(Path(str(given.pop("study"))))
        fresh = str(given.pop("fresh", "false")).lower()
        if fresh not in ("true", "false", "1", "0"):
            raise CrosstrainError(f"--config fresh={fresh}: expected true or false")
        forced = workflow.dag_settings is not None and workflow.dag_settings.forceall
        near = file.is_relative_to(Path.cwd())
        return cls(
            Path(os.path.relpath(file)) if near else file,
            {key: json.dumps(value, ensure_ascii=False) for key, value in given.items()} | changes,
            forced or fresh in ("true", "1"),
        )

    @property
    def overrides(self) -> dict[str, Any]:
        return parse_changes(self.changes)

    @property
    def command(self) -> str:
        """Reproduces the study, from the working directory."""
        if self.study_file.absolute() == DEFAULT_STUDY and not self.changes:
            return "make run"
        changes = (("--set", f"{key}={value}") for key, value in self.changes.items())
        study = self.study_file.name if self.study_file.is_absolute() else str(self.study_file)
        return shlex.join(
            ["crosstrain", "run", study, *(part for pair in changes for part in pair)]
        )


def parse_changes(changes: dict[str, str]) -> dict[str, Any]:
    return {key: parse_yaml(value, f"--set {key}") for key, value in changes.items()}


def save_options(study: Path, changes: dict[str, str], working_directory: Path) -> Path:
    """Write what `crosstrain run` was given, and return its path from the working directory."""
    text = json.dumps([str(study.absolute()), changes])
    # This path needs no quoting in a cluster job's shell, and other options never take it.
    file = workspace.OPTIONS / f"{sha256(text.encode()).hexdigest()[:16]}.json"
    write_atomically(working_directory / file, text)
    return file


def _read_options(file: Path) -> tuple[Path, dict[str, str]]:
    if file.parent != workspace.OPTIONS:
        raise CrosstrainError("--config study is for `crosstrain run`; use --configfile")
    study, changes = json.loads(file.read_bytes())
    return Path(study), changes


def preview_alone(study: Path, changes: dict[str, str], folder: Path, *, is_fresh: bool) -> None:
    """Make a dry run without Snakemake, which cannot start in a folder that it cannot write to."""
    options = Options(study.absolute(), changes, is_fresh)
    os.chdir(folder)
    loaded = load_study(options.study_file, options.overrides)
    with notices.hinting_at_folder(loaded):
        plan = Plan(loaded, options.command, Deployment(), changes, is_fresh)
        if is_fresh:
            plan.start_afresh()
        plan.refuse_absent_files()
    _refuse_what_cannot_run(plan, starts_jobs=False)
    print(*notices.preview(plan), sep="\n", file=sys.stderr)


def begin(workflow: Any) -> Plan:
    """`workflow` is Snakemake's. A cluster job parses the Snakefile again, and only reads."""
    try:
        return _begin(workflow)
    except (CrosstrainError, OSError) as error:
        sys.exit(f"error: {explained(error)}")


def _begin(workflow: Any) -> Plan:
    quieten(workflow.output_settings)
    refuse_embedding(workflow)
    options = Options.of(workflow)
    loaded = load_study(options.study_file, options.overrides)
    with notices.hinting_at_folder(loaded):
        return _plan(workflow, options, loaded)


def _plan(workflow: Any, options: Options, loaded: LoadedStudy) -> Plan:
    workspace.create_workspace()
    leads = workflow.is_main_process
    writes = leads and not workflow.output_settings.dryrun
    # Here and not in `onstart`, by which time Snakemake has begun to delete files.
    if writes and take_lock(workspace.INVOCATION_LOCK) is None:
        raise CrosstrainError(
            f"another invocation is already running in {Path.cwd()}, and two would overwrite each "
            "other's results. Wait for it or stop it: there is nothing to unlock."
        )
    plan = Plan(loaded, options.command, Deployment.of(workflow), options.changes, options.fresh)
    # Before anything asks what is pending, which is settled once.
    if leads and options.fresh:
        plan.start_afresh()
    # Before the site is prepared, since that passes variables on to containers.
    if writes and plan.deployment.is_local:
        tie_jobs_to_this_process()
    if plan.deployment.executor == "slurm":
        slurm.forget_own_gpus()
    prepare_deployment(plan, workflow)
    if not leads:
        slurm.keep_configuration()
        return plan
    plan.refuse_absent_files()
    _refuse_what_cannot_run(plan, starts_jobs=writes)
    for line in () if options.fresh else (*notices.replacements(plan), *notices.stale_label(plan)):
        print(line, file=sys.stderr)
    if writes:
        claim(Path(workflow.snakemake_tmp_dir))
        remove_abandoned()
        remove_abandoned(workspace.RENDEZVOUS)
        if not plan.deployment.uses_apptainer:
            announce(environments_of(plan.pending()))
        hold_what_jobs_need(plan)
        plan.results.create_tracked_folders()
        plan.sources.save()
        _withdraw_outdated(plan, options.fresh)
        if plan.deployment.is_local and not plan.deployment.uses_apptainer and plan.pending():
            allow_fork_servers()
        atexit.register(_sum_up, workflow, plan, Watcher(workflow, plan), Path.cwd())
    else:
        print(*notices.preview(plan), sep="\n", file=sys.stderr)
    return plan


def _refuse_what_cannot_run(plan: Plan, starts_jobs: bool) -> None:
    with naming(plan.loaded.file):
        for planned in plan.pending():
            if isinstance(job := planned.spec.job, WorkerJob):
                experiment = job.config.experiment
                if (
                    starts_jobs
                    and launcher_of(job) == "slurm"
                    and plan.deployment.executor != "slurm"
                ):
                    slurm.require_allocation(job.config)
                known = experiment.execution.device == "cpu" or (
                    plan.deployment.is_local and experiment.distribute.launcher == "local"
                )
                device = choose_device(job.config) if known else None
                refuse_unsupported(job.config, job.framework, device)


def _withdraw_outdated(plan: Plan, fresh: bool) -> None:
    for planned in plan.pending():
        stamp = planned.spec.stamp
        if planned.spec.imported and stamp.suffix == ".key" and stamp.exists():
            # The import may give the same graph again, and then the job finds its work done.
            stamp.replace(stamp.with_name(f"{planned.stage}-earlier.key"))
        stamp.unlink(missing_ok=True)
        if planned.redo:
            clear_stamps(planned.spec.stamp)
        if isinstance(planned.spec.job, TimingJob):
            for record, _ in list(overlapping(planned.spec.job, plan.results)):
                clear_stamps(record.with_name(stamp.name))
                if fresh:
                    remove(record)
        if fresh and isinstance(job := planned.spec.job, TrainJob):
            remove(job.checkpoints)
            if planned.spec.upstream or planned.spec.imported:
                # Its folder is named after the file that it started from, which only it recorded.
                with suppress(CrosstrainError):
                    keys = RunRecord.read(RunFiles(job.run).record).keys
                    remove(job.checkpoints.with_name(keys.trajectory))


def _sum_up(workflow: Any, plan: Plan, watcher: Watcher, working_directory: Path) -> None:
    """At exit, since Snakemake calls no handler when there is nothing to do."""
    # After --directory, Snakemake has gone back to where the user is, who needs a path from there.
    elsewhere = Path.cwd() != working_directory
    results = Results(working_directory / plan.results.folder) if elsewhere else plan.results
    os.chdir(working_directory)
    watcher.conclude()
    executed = workflow.executor_plugin is not None and not workflow.dryrun
    if executed and read_stamp(plan.report.spec.stamp):
        from crosstrain.report.terminal import print_summary

        if not results.timing_table.exists():
            # DVC carries the rounds, but a dvc.yaml cannot name a file that some studies lack.
            write_timing_table(results)
        print_summary(results)
