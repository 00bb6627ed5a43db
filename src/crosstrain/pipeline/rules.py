"""What the rules in workflow/ ask of the package: each job's wildcards, resources and command."""

import shlex
from collections.abc import Callable, Mapping
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, cast

from crosstrain import workspace
from crosstrain.bundle import lock_file
from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.commands import command_of, container_of
from crosstrain.pipeline.engine import events
from crosstrain.pipeline.engine.workflow import Engine, Value, ancient, speed_up_planning
from crosstrain.pipeline.invocation import Invocation, exiting_on_error
from crosstrain.pipeline.options import Options
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.pipeline.resources import memory_of, resource_names, resource_of, threads_of
from crosstrain.stages.environment import EnvironmentJob
from crosstrain.timing.job import TimingJob

Wildcards = Mapping[str, str]
_invocations: dict[str, Invocation] = {}


def more_on_retry(megabytes: int) -> Callable[..., int]:
    """A retry gets half as much again, once, in case memory was what the job lacked."""
    return lambda wildcards, attempt: megabytes if attempt == 1 else megabytes * 3 // 2


class Study:
    """The planned study. Each rule's name is an attribute, which gives that rule's `Jobs`."""

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        with exiting_on_error():
            self._engine = engine = Engine(workflow)
            if engine.has_prefix:
                raise CrosstrainError(
                    "crosstrain's results are in results/NAME, so its `module` takes no `prefix`; "
                    "set the study's `name` instead"
                )
            if not engine.is_embedded:
                events.quieten(is_verbose=engine.is_verbose, is_dry=engine.is_dry)
            workspace.create_workspace()
            speed_up_planning()
            options = Options.of(engine, config)
            # Each `use rule` parses the module again.
            if repr(options) not in _invocations:
                _invocations[repr(options)] = Invocation(engine, options)
        self.plan = _invocations[repr(options)].plan
        self.results, self.notes = self.plan.results.folder, self.plan.dag.notes
        self.uses_images = self.plan.deployment.uses_apptainer

    def __getattr__(self, rule: str) -> "Jobs":
        setattr(self, rule, jobs := Jobs(self, rule))
        return jobs

    def add_resources(self) -> None:
        """Add GPUs and each experiment's `execution.resources` to the rules defined so far."""
        rules, names = self._engine.rules(), resource_names(self.plan.loaded.configs)
        if {"train", "timing"} <= rules.keys():
            # What a site sets for training, such as a partition with GPUs, holds for timing too.
            self._engine.share_resources(rules["train"], rules["timing"])
        for name, rule in rules.items():
            choices = {each: partial(getattr(self, name).resource, each) for each in names}
            self._engine.choose_resources(rule, choices)


class Jobs:
    """One rule's jobs. Each method is a function for Snakemake to call with a job's wildcards."""

    def __init__(self, study: Study, rule: str) -> None:
        self._study, self._rule, self._deployment = study, rule, study.plan.deployment
        own = (each for each in study.plan.jobs.values() if each.rule == rule)
        self._jobs = {frozenset(each.wildcards.items()): each for each in own}

    def _planned(self, wildcards: Wildcards) -> PlannedJob:
        if not (planned := self._jobs.get(frozenset(wildcards.items()))):
            with exiting_on_error():
                stamp = self._study.plan.dag.stamp_of(self._rule, dict(wildcards.items()))
                raise CrosstrainError(
                    f"{stamp.parent}: the study has no such `{self._rule}` job; `crosstrain run "
                    "--dry-run` lists its runs"
                )
        return planned

    def reads(self, **outputs: str | Path) -> Callable[[Wildcards], dict[str, list[str]]]:
        """Fill in other rules' outputs, named by their rules, for the jobs that a job needs.

        All are `ancient`, since keys decide what is out of date, and file times do not.
        """
        patterns = {rule: str(output) for rule, output in outputs.items()}

        def inputs(wildcards: Wildcards) -> dict[str, list[str]]:
            planned, found = self._planned(wildcards), {rule: list[str]() for rule in patterns}
            # A cluster job was started once its inputs were there, and its node may see others.
            for needed in planned.needs if self._deployment.leads else ():
                rule = "environment" if needed.rule == "image" else needed.rule
                file = patterns[rule].format_map(needed.wildcards)
                # A job of an earlier version may be done without having written it.
                if needed.is_pending or Path(file).exists():
                    found[rule].append(ancient(file))
            return found

        return inputs

    def local_files(self, wildcards: Wildcards) -> list[str]:
        """List the user's own files that a job reads. After `dvc pull`, they may be absent."""
        sources = (each for _, each in self._planned(wildcards).spec.job.local_files)
        files = (
            f for each in sources for f in ([each] if isinstance(each, Path) else each.local_files)
        )
        results = self._study.results.absolute()
        own = (file for file in files if not file.absolute().is_relative_to(results))
        return [ancient(file) for file in own if self._deployment.leads and file.exists()]

    def crosstrain(self, wildcards: Wildcards, threads: int) -> str:
        return shlex.join(command_of(self._planned(wildcards), self._deployment, threads))

    def job(self, wildcards: Wildcards, threads: int) -> str:
        # Snakemake reruns a job whose parameter has changed, unless that depends on `threads`.
        return str(self._planned(wildcards).job_file)

    def image_names(self, wildcards: Wildcards) -> list[str]:
        job = cast(EnvironmentJob, self._planned(wildcards).spec.job)
        return [job.name] if job.lock == lock_file(job.name) else [job.name, f"--lock={job.lock}"]

    def container(self, wildcards: Wildcards) -> str | None:
        return container_of(self._planned(wildcards), self._deployment)

    def threads(self, wildcards: Wildcards) -> int:
        return threads_of(self._planned(wildcards), self._deployment)

    def memory(self, wildcards: Wildcards, attempt: int) -> int:
        first = memory_of(self._planned(wildcards), self._deployment)
        return more_on_retry(first)(wildcards, attempt)

    def minutes(self, wildcards: Wildcards) -> int:
        """An hour, and time for the rounds. Launching takes about as long again as they do."""
        return 60 + ceil(3 * cast(TimingJob, self._planned(wildcards).spec.job).options.budget / 60)

    def priority(self, wildcards: Wildcards) -> int:
        """Below the 0 of the rules that have none, so all checks pass before anything is timed."""
        return -self._planned(wildcards).turn

    def resource(self, name: str, wildcards: Wildcards, of_site: Callable[[str], Value]) -> Value:
        return resource_of(self._planned(wildcards), self._deployment, name, of_site)
