"""The planned jobs so far. Adding one gives it its stamp, and the software that it needs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from crosstrain import workspace
from crosstrain.environments.virtual import Environment
from crosstrain.files import key_of
from crosstrain.launch.job import Job, SharedJob, WorkerJob
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.keyed import KeyedStudy
from crosstrain.pipeline.planned import JobSpec, PlannedJob, RunInputs, uses_interpreter
from crosstrain.pipeline.staleness import FILLING_THE_CACHE, Staleness
from crosstrain.results.layout import folder_name
from crosstrain.results.records import RunId
from crosstrain.stages.environment import EnvironmentJob
from crosstrain.stages.prepare_called import CalledJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.schema import ExperimentConfig, Framework


class Dag:
    def __init__(self, study: KeyedStudy, deployment: Deployment) -> None:
        self.study, self.deployment = study, deployment
        self.jobs: dict[Path, PlannedJob] = {}
        """By their stamps, each after the jobs that it needs."""
        self.training: dict[RunId, PlannedJob] = {}
        self.staleness = Staleness(study, deployment, self.training)
        results = study.results.folder
        self.notes = workspace.STUDIES / results.name
        run = f"{results}/runs/{{experiment}}/{{framework}}/seed{{seed}}"
        self._folders = dict.fromkeys(("train", "evaluate", "audit"), run) | {
            "environment": f"{self.notes}/environments/{{environment}}",
            "image": f"{self.notes}/images/{{environment}}",
            "download": f"{self.notes}/downloads/{{download}}",
            "prepare": f"{results}/data/{{data}}",
            "model": f"{results}/data/models/{{model}}",
            "check": f"{self.notes}",
            "probe": f"{self.notes}/probes/{{experiment}}/{{framework}}",
            "parity": f"{results}/parity/{{experiment}}/{{framework}}",
            "timing": f"{results}/runs/timing/{{contest}}",
            "health": f"{results}/runs/health",
            "report": f"{results}/runs",
        }
        self._workflow = Environment.bundled("workflow")
        self._environments: dict[Environment, PlannedJob] = {}

    def stamp_of(self, rule: str, wildcards: Mapping[str, str]) -> Path:
        return Path(f"{self._folders[rule].format_map(wildcards)}/{rule}.stamp")

    def add(
        self,
        job: Job,
        key: str,
        title: str,
        wildcards: dict[str, str],
        needs: Sequence[PlannedJob] = (),
        *,
        reads: Sequence[PlannedJob] = (),
        environment: Environment | None = None,
        content: str | None = None,
        unsettled: RunInputs | None = None,
        rule: str | None = None,
    ) -> PlannedJob:
        """A job that is there already is returned as it is."""
        stamp = self.stamp_of(rule := rule or job.stage, wildcards)
        if stamp in self.jobs:
            return self.jobs[stamp]
        backend = job.framework.backend if isinstance(job, WorkerJob) else None
        is_called = isinstance(job, CalledJob)
        modules = (
            ()
            if rule in FILLING_THE_CACHE
            else stage_modules("prepare_called" if is_called else job.stage, backend)
        )
        spec = JobSpec(
            job=job,
            title=title,
            stamp=stamp,
            key=key,
            content=content or key,
            unsettled=unsettled,
            study_file=self.study.loaded.file,
            modules=modules,
            code=self.study.sources.code.digest(modules) if modules else None,
            hardware=self.study.loaded.study.hardware,
        )
        needs = [*dict.fromkeys([*self.add_software(job, environment), *needs, *reads])]
        own, judge = environment or self._workflow, self.staleness.is_pending
        self.jobs[stamp] = PlannedJob(spec, rule, wildcards, own, needs, list(reads), judge)
        return self.jobs[stamp]

    def add_software(self, job: Job, environment: Environment | None) -> list[PlannedJob]:
        """Add what must be built before the job starts. None is the workflow's own environment."""
        if isinstance(job, EnvironmentJob | SharedJob) or uses_interpreter(job):
            return []
        if self.deployment.uses_apptainer:
            return [self._add_environment(environment or self._workflow)]
        if environment is None or (self.deployment.uses_pods and job.stage != "download"):
            return []
        wanted = [environment]
        # A local job builds this for itself, but a compute node may have no network.
        if isinstance(job, TrainJob) and job.tracking and not self.deployment.is_local:
            wanted.append(Environment.bundled("tracking"))
        return [self._add_environment(each) for each in wanted]

    def environment_of(self, config: ExperimentConfig, framework: Framework) -> Environment | None:
        """A job whose node turns out to need the other one builds that for itself."""
        if framework.python:
            return None
        return Environment.of(framework, self.deployment.expected_device(config))

    def data_and_model(self, experiment: str) -> tuple[PlannedJob, PlannedJob]:
        keys = self.study.experiments[experiment].keys
        stamps = (
            self.stamp_of("prepare", {"data": keys.data}),
            self.stamp_of("model", {"model": keys.model}),
        )
        return self.jobs[stamps[0]], self.jobs[stamps[1]]

    def own_code_of(self, experiment: str) -> list[PlannedJob]:
        """List the jobs that run the user's code, whose results no plan key covers."""
        return [each for each in self.data_and_model(experiment) if each.runs_own_code]

    def _add_environment(self, environment: Environment) -> PlannedJob:
        if environment not in self._environments:
            as_image = self.deployment.uses_apptainer
            job = EnvironmentJob(name=environment.name, lock=environment.lock, as_image=as_image)
            name, title = job.cache_entries[0].name, f"environment {environment.name}"
            rule, wildcards = (
                "image" if as_image else "environment",
                {"environment": folder_name(name)},
            )
            self._environments[environment] = self.add(
                job, key_of(name), title, wildcards, rule=rule
            )
        return self._environments[environment]


def run_wildcards(run: RunId) -> dict[str, str]:
    names = {"experiment": folder_name(run.experiment), "framework": folder_name(run.framework)}
    return names | {"seed": str(run.seed)}
