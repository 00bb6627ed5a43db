"""The Snakemake workflow that is being parsed, and the hooks into its DAG and its jobs."""

import gc
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from crosstrain.bundle import ROOT
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.engine.arguments import running_arguments

Value = int | str | None
Choice = Callable[[Mapping[str, str], Callable[[str], Value]], Value]
"""Is given a job's wildcards and a reader of the site's resources, and returns one resource."""


@dataclass(frozen=True)
class EngineJob:
    """A job of Snakemake's whose rule has a stamp."""

    stamp: Path
    job: Any

    @classmethod
    def among(cls, jobs: Any, stamps: Collection[Path]) -> "list[EngineJob]":
        found = (cls(Path(job.output.get("stamp", "")), job) for job in jobs)
        return [each for each in found if each.stamp in stamps]

    @property
    def number(self) -> int:
        return self.job.jobid

    @property
    def is_local(self) -> bool:
        return self.job.is_local

    @property
    def log(self) -> Path:
        return Path(self.job.log[0])

    @property
    def lacks_outputs(self) -> bool:
        return not all(Path(each).exists() for each in self.job.output if each != str(self.stamp))

    @property
    def attempts(self) -> tuple[int, int]:
        """The number of this attempt, and how many may follow the first."""
        return self.job.attempt, self.job.restart_times

    def give_up(self) -> None:
        # Snakemake asks nothing before it tries again, but stops at its last attempt.
        self.job.attempt = self.job.restart_times + 1


class Engine:
    def __init__(self, workflow: Any) -> None:
        self._workflow, self._earlier_rules = workflow, set(map(id, workflow.rules))
        self.leads: bool = workflow.is_main_process
        """False in a cluster job, which parses the Snakefile again on its node."""
        self.is_dry: bool = workflow.output_settings.dryrun
        self.is_verbose: bool = workflow.output_settings.verbose
        self.given_config: dict[str, Any] = dict(workflow.config_settings.config)
        self.given_files = [Path(each).absolute() for each in workflow.overwrite_configfiles]
        arguments = running_arguments() if self.leads else None
        self.forces_all: bool = getattr(arguments, "forceall", False)
        self.targets = [Path(each) for each in getattr(arguments, "targets", None) or ()]
        self.works_elsewhere = getattr(arguments, "directory", None) not in (None, Path())
        self._executor: str | None = getattr(arguments, "executor", None)

    @property
    def deployment(self) -> Deployment:
        workflow, named = self._workflow, self._executor
        executor = "local" if named in (None, "dryrun", "touch") else str(named)
        methods = {method.name for method in workflow.deployment_settings.deployment_method}
        defaults = workflow.resource_settings.default_resources or {}
        return Deployment(
            executor="remote" if workflow.remote_exec else executor,
            leads=self.leads,
            uses_apptainer="APPTAINER" in methods,
            gives_gpus="gpu" in defaults and defaults["gpu"] != 0,
        )

    @property
    def is_embedded(self) -> bool:
        """Whether another Snakefile uses this workflow, as a `module` or through `include:`."""
        *outer, own = (
            Path(e.get_path_or_uri(secret_free=True)) for e in self._workflow.included_stack
        )
        roots = {(folder / "Snakefile").resolve() for folder in (own.absolute().parents[1], ROOT)}
        return any(each.resolve() not in roots for each in outer)

    @property
    def has_prefix(self) -> bool:
        return self._workflow.modifier.path_modifier.replace_prefix("results/") != "results/"

    def file_of(self, config: Mapping[str, Any]) -> Path | None:
        """Find the configuration file that Snakemake has parsed into exactly this."""
        from snakemake.common.configfile import load_configfile

        files = (*self._workflow.configfiles, *self.given_files)
        return next(
            (Path(each).absolute() for each in files if load_configfile(each) == config), None
        )

    @property
    def scratch(self) -> Path:
        return Path(self._workflow.snakemake_tmp_dir)

    @property
    def starts_jobs(self) -> bool:
        """Known only once the workflow executes."""
        return not (self._workflow.dryrun or self._workflow.touch)

    @property
    def shows_progress(self) -> bool:
        quiet = {each.name for each in self._workflow.output_settings.quiet or ()}
        return not (self.is_verbose or quiet & {"ALL", "PROGRESS"})

    def offer(self, resource: str, amount: int) -> None:
        if resource not in self._workflow.global_resources:
            self._workflow.register_resource(resource, amount)

    def rules(self) -> dict[str, Any]:
        """Find the rules that were defined since this was made, by their stamps' names."""
        own = (each for each in self._workflow.rules if id(each) not in self._earlier_rules)
        return {Path(e.output.stamp).stem: e for e in own if e.output.get("stamp")}

    def share_resources(self, source: Any, target: Any) -> None:
        """Give one rule what the site has set for another, unless it has its own."""
        given = self._workflow.resource_settings.overwrite_resources
        for name in set(given.get(source.name, ())).difference(given.get(target.name, ())):
            target.resources[name] = source.resources[name]

    def choose_resources(self, rule: Any, choices: Mapping[str, Choice]) -> None:
        """Unlike a `resources:` block, a choice beats the site's values, yet can read them."""
        from snakemake.resources import Resources

        of_site = {name: rule.resources.get(name) for name in choices}

        def resource(choice: Choice) -> Callable[..., Value]:
            def choose(
                wildcards: Any, input: Any, attempt: int, threads: int, async_run: Any
            ) -> Value:
                known = {
                    "input": input,
                    "attempt": attempt,
                    "threads": threads,
                    "rulename": rule.name,
                }

                def given(name: str) -> Value:
                    if (own := of_site[name]) is None:
                        return None
                    return own.evaluate(wildcards, async_run=async_run, **known).value

                return choice(wildcards, given)

            return choose

        rule.resources.update(Resources.from_mapping({n: resource(c) for n, c in choices.items()}))

    def schedule_with(
        self,
        stamps: Collection[Path],
        due: Callable[[dict[Path, bool], list[Path]], Collection[Path]],
    ) -> None:
        """Of these jobs, run just those that `due` names.

        It is given those in the DAG, each with whether the user wants a file of it, and those that
        are forced. Snakemake decides about all other jobs as usual, from which of these will run.
        """
        from snakemake.dag import DAG

        real, forced = DAG.update_needrun, list[list[Path]]()

        async def update_needrun(dag: Any, *given: Any, **named: Any) -> None:
            jobs = {each.job: each.stamp for each in EngineJob.among(dag.jobs, stamps)}
            files = {job: _wanted_files(dag, job, jobs) for job in jobs}
            if not forced:
                forced.append([jobs[e] for e in jobs if self._is_forced(dag, e, files[e])])
            wanted = set(due({jobs[job]: bool(files[job]) for job in jobs}, forced[0]))
            dag.forcefiles.update(map(str, wanted))
            idle = {job for job in jobs if jobs[job] not in wanted} - dag._finished
            # Snakemake would skip all below a job that runs, even an idle one's readers.
            edges, dag.depending = dag.depending, dag.depending.copy()
            for producer, readers in edges.items():
                dag.depending[producer] = {
                    e: files for e, files in readers.items() if e not in jobs
                }
            dag._finished |= idle
            await real(dag, *given, **named)
            dag._finished -= idle
            dag.depending, dag._len = edges, len(dag._finished | dag._needrun)

        DAG.update_needrun = update_needrun

    def _is_forced(self, dag: Any, job: Any, wanted: set[str]) -> bool:
        """Say whether the user forces a job, or wants a file of it that is absent."""
        is_forced = job.rule in dag.forcerules or dag.forcefiles & dag.targetfiles & wanted
        return (is_forced and not self.forces_all) or not all(Path(e).exists() for e in wanted)

    def leave_outputs_to_jobs(self, stamps: Collection[Path]) -> None:
        """Keep Snakemake from deleting these jobs' outputs, before they run or after they fail.

        `update()` would copy each model, and then put the old files back over those that explain
        a failure, such as parity.json or the report of an unproven run.
        """
        from snakemake.jobs import Job

        def spared(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
            async def method(job: Any, *given: Any, **named: Any) -> None:
                if not EngineJob.among([job], stamps):
                    await real(job, *given, **named)
                elif name == "remove_existing_output":
                    Path(job.log[0]).unlink(missing_ok=True)

            return method

        for name in ("remove_existing_output", "check_protected_output", "cleanup"):
            setattr(Job, name, spared(name, getattr(Job, name)))

    def around_execution(
        self,
        stamps: Collection[Path],
        session: Callable[[list[EngineJob]], AbstractContextManager[None]],
    ) -> None:
        """Enter `session` with the jobs to run, once the DAG is built. `--dag` never does."""
        workflow, real = self._workflow, self._workflow.execute

        def execute(*given: Any, **named: Any) -> Any:
            with ExitStack() as stack:
                build = workflow._build_dag

                def build_and_enter() -> None:
                    build()
                    stack.enter_context(
                        session(EngineJob.among(workflow.dag.needrun_jobs(), stamps))
                    )

                workflow._build_dag = build_and_enter
                return real(*given, **named)

        workflow.execute = execute


def _wanted_files(dag: Any, job: Any, own: Collection[Any]) -> set[str]:
    """List a job's files that are targets, or that a job other than the study's `own` reads."""
    read = (files for reader, files in dag.depending[job].items() if reader not in own)
    return dag.targetfiles.intersection(job.output).union(*read)


def ancient(path: Path | str) -> str:
    from snakemake.io import ancient

    return ancient(str(path))


@cache
def speed_up_planning() -> None:
    """Spare a large DAG two costs, each about a seventh of its time.

    Python's collector keeps going over jobs that all stay alive, and Snakemake inspects a rule's
    functions anew for each job.
    """
    from snakemake import common, rules

    gc.set_threshold(50_000)

    real = common.get_function_params
    remembered = cache(real)

    def parameters(function: Any) -> Any:
        is_own = str(getattr(function, "__module__", "")).startswith("crosstrain.")
        return (remembered if is_own else real)(function)

    common.get_function_params = rules.get_function_params = parameters
