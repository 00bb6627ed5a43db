"""The planned jobs so far. One that is added gets its stamp, and the software that it needs."""

from collections.abc import Callable
from pathlib import Path

from crosstrain.environments.images import Image
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.launch.job import Job, SharedJob, WorkerJob
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.content import settle
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.keyed import KeyedStudy
from crosstrain.pipeline.keys import key_of
from crosstrain.pipeline.planned import JobSpec, PlannedJob, stamp_patterns, uses_interpreter
from crosstrain.pipeline.stamps import Stamp, find_stamp
from crosstrain.results.layout import folder_name
from crosstrain.results.records import RunId
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.download import DownloadJob
from crosstrain.stages.environment import EnvironmentJob
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.schema import ExperimentConfig, Framework


class Dag:
    def __init__(self, study: KeyedStudy, deployment: Deployment) -> None:
        self.study, self.deployment = study, deployment
        self.patterns = stamp_patterns(study.results)
        self.jobs: dict[Path, PlannedJob] = {}
        self.training: dict[RunId, PlannedJob] = {}
        self._workflow = Environment.bundled("workflow")
        self._environments: dict[Environment, PlannedJob] = {}

    def add(
        self,
        job: Job,
        key: str,
        title: str,
        needs: list[PlannedJob],
        environment: Environment | None = None,
        *,
        is_done: Callable[[], bool] | None = None,
        content: str | None = None,
    ) -> PlannedJob:
        """A job that is there already is returned as it is. None is the workflow's environment."""
        rule = "model" if isinstance(job, ImportingJob) else job.stage
        if isinstance(job, EnvironmentJob) and self.deployment.uses_apptainer:
            rule = "image"
        run = None
        if isinstance(job, AuditJob):
            run = job.run
        elif isinstance(job, WorkerJob) and rule != "model":
            run = RunId(experiment=job.config.name, framework=job.framework.name, seed=job.seed)
        stamp = self.stamp_of(rule, key, run)
        if stamp not in self.jobs:
            reads = self._started_from(run.experiment) if run else []
            needs = [*self.add_software(job, environment), *needs, *reads]
            spec = self._spec(job, title, stamp, content or key, run)
            self.jobs[stamp] = PlannedJob(
                spec, key, environment or self._workflow, needs, reads, is_done=is_done
            )
        return self.jobs[stamp]

    def add_software(self, job: Job, environment: Environment | None) -> list[PlannedJob]:
        """Add what must be built before the job starts."""
        if isinstance(job, EnvironmentJob | SharedJob) or uses_interpreter(job):
            return []
        if self.deployment.uses_apptainer:
            return [self._add_environment(environment or self._workflow)]
        if environment is None or (self.deployment.uses_pods and not isinstance(job, DownloadJob)):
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

    def import_of(self, experiment: str) -> PlannedJob | None:
        """Return the job that imports the experiment's model, if one has been added."""
        key = self.study.imports.get(experiment)
        return self.jobs.get(self.stamp_of("model", key)) if key else None

    def stamp_of(self, rule: str, key: str, run: RunId | None = None) -> Path:
        wildcards = {"key": key}
        if run:
            wildcards["experiment"] = folder_name(run.experiment)
            wildcards["framework"] = folder_name(run.framework)
            wildcards["seed"] = str(run.seed)
        return Path(self.patterns[rule].format(**wildcards))

    def current_stamp(self, planned: PlannedJob) -> Stamp | None:
        """Find the stamp of what the job would make from its inputs as they are now."""
        try:
            spec = settle(planned.spec, self.study.sources.digest, self.deployment.expected_device)
        except CrosstrainError:
            return None
        return find_stamp(spec.stamp, spec.content)

    def _started_from(self, experiment: str) -> list[PlannedJob]:
        """List the jobs that write an experiment's starting weights."""
        runs = (self.training[each.run] for each in self.study.experiments[experiment].upstream)
        return [*runs, *filter(None, [self.import_of(experiment)])]

    def _spec(self, job: Job, title: str, stamp: Path, content: str, run: RunId | None) -> JobSpec:
        study, loaded, results = self.study, self.study.loaded, self.study.results
        modules: tuple[str, ...] = ()
        if not isinstance(job, EnvironmentJob | DownloadJob):
            backend = job.framework.backend if isinstance(job, WorkerJob) else None
            modules = stage_modules(job.stage, backend)
        pairs = study.parity_pairs if isinstance(job, ParityJob) else ()
        keyed = study.experiments[run.experiment] if run else None
        imported = study.imports.get(run.experiment) if run else None
        return JobSpec(
            job=job,
            title=title,
            stamp=stamp,
            content=content,
            upstream=keyed.upstream if keyed else (),
            imported=results.import_record(imported) if imported else None,
            inputs=keyed.inputs if keyed and (keyed.upstream or imported) else None,
            version=study.versions[run.framework] if run else None,
            software=study.software[run.framework] if run else None,
            results=results.folder,
            study_file=loaded.file,
            modules=modules,
            code=study.sources.code.digest(modules) if modules else None,
            hardware=loaded.study.hardware,
            stops_on_disagreement=loaded.study.parity.on_failure == "stop",
            parity_records=tuple(results.parity(*pair) for pair in pairs),
            imports=study.imports if isinstance(job, ParityJob | ImportingJob) else {},
        )

    def _add_environment(self, environment: Environment) -> PlannedJob:
        if environment not in self._environments:
            sif = Image(environment).sif if self.deployment.uses_apptainer else None
            self._environments[environment] = self.add(
                EnvironmentJob(name=environment.name, lock=environment.lock),
                key_of((sif or environment.folder).name),
                f"environment {environment.name}",
                needs=[],
                is_done=sif.exists if sif else lambda: environment.is_built,
            )
        return self._environments[environment]
