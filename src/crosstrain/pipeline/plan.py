"""From a study to its planned jobs."""

from functools import partial

from crosstrain.bundle import PACKAGE
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import sha256_of
from crosstrain.launch.job import Job, SharedJob, WorkerJob
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.dag import Dag
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.health import plan_health
from crosstrain.pipeline.imports import refuse_absent_reads
from crosstrain.pipeline.keyed import KeyedStudy
from crosstrain.pipeline.keys import key_of
from crosstrain.pipeline.planned import PlannedJob
from crosstrain.pipeline.preparation import plan_check
from crosstrain.pipeline.runs import plan_parity, plan_runs
from crosstrain.pipeline.sources import interpreter_name, source_name, source_names
from crosstrain.pipeline.timing import TimingPlan
from crosstrain.pipeline.upstream import starting_files
from crosstrain.results.records import StudyIndex, TimingIndex
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.prepare import PrepareJob
from crosstrain.stages.probe import ProbeJob
from crosstrain.stages.report import ReportJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.datasets import Dataset
from crosstrain.study.loading import LoadedStudy
from crosstrain.timing.stored_rounds import is_timed


class Plan:
    def __init__(
        self,
        loaded: LoadedStudy,
        command: str,
        deployment: Deployment | None = None,
        changes: dict[str, str] | None = None,
        is_fresh: bool = False,
    ) -> None:
        """The report gives `command`, and the `changes` of its `--set`, for running it again."""
        self.loaded, self.study = loaded, loaded.study
        self.deployment, self.command = deployment or Deployment(), command
        keyed = KeyedStudy(loaded)
        self.results, self.sources = keyed.results, keyed.sources
        self.experiments, self.misread = keyed.experiments, keyed.rereading.faults
        self._dag = dag = Dag(keyed, self.deployment)
        self.jobs, self.patterns = dag.jobs, dag.patterns

        self.check = plan_check(dag)
        gates: dict[str, list[PlannedJob]] = {}
        for name, experiment in self.experiments.items():
            gates[name] = plan_parity(dag, experiment, self.check)
            plan_runs(dag, experiment, self.check, gates[name])
        timing = TimingPlan(dag, is_fresh)
        for key, job in timing.jobs():
            needs = [gate for member in job.members for gate in gates[member.config.name]]
            self._plan_shared(job, key, needs).is_done = partial(is_timed, job, self.results)
        if self.study.benchmark:
            key, checks = plan_health(keyed)
            self._plan_shared(checks, key, [])
        self.report = self._plan_report(timing.index, changes or {})

    def of_stage(self, *stages: str) -> list[PlannedJob]:
        return [planned for planned in self.jobs.values() if planned.stage in stages]

    def pending(self) -> list[PlannedJob]:
        """List what must run for the report."""
        found: set[PlannedJob] = set()
        waiting = [self.report] if self.report.is_pending else []
        while waiting:
            if (planned := waiting.pop()) not in found:
                found.add(planned)
                waiting += planned.waits_for
        return [planned for planned in self.jobs.values() if planned in found]

    def start_afresh(self) -> None:
        for planned in self.of_stage("prepare", "importing", "parity", "train", "timing", "health"):
            job = planned.spec.job
            planned.redo = not isinstance(job, PrepareJob) or self._has_local_data(job.dataset)

    def refuse_absent_files(self) -> None:
        """A recorded digest can stand in for a file only while no job has to read that file."""
        for planned in self.pending():
            for place, name in self._sources_read(planned.spec.job):
                if error := self.sources.absent.get(name):
                    raise CrosstrainError(f"{place}: {error}")
            if isinstance(planned.spec.job, AuditJob) and not planned.awaits_import:
                with naming(self.loaded.file):
                    refuse_absent_reads(planned.spec.job)

    def _has_local_data(self, dataset: Dataset) -> bool:
        is_remote = all(part.is_remote for part in dataset.parts.values())
        return not is_remote and self.sources.absent.keys().isdisjoint(source_names(dataset))

    def _sources_read(self, job: Job) -> list[tuple[str, str]]:
        """List each one's place in the study, and its name in `sources`."""
        study = self.loaded.file
        if isinstance(job, PrepareJob):
            return [(job.place, name) for name in source_names(job.dataset)]
        if isinstance(job, ImportingJob | AuditJob):
            files = (f for each in imported_layers(job.config.model).values() for f in each.files)
            return [(f"{study}: models: {file}", source_name(file)) for file in files]
        if not isinstance(job, WorkerJob):
            return []
        found = []
        if isinstance(job, TrainJob | ProbeJob | ParityJob):
            found = [(f"{study}: {at}", source_name(f)) for at, f in starting_files(job.config)]
        python = f"{study}: frameworks[{self.study.frameworks.index(job.framework)}].python"
        return [*found, (python, interpreter_name(job.framework))]

    def _plan_shared(self, job: SharedJob, key: str, gates: list[PlannedJob]) -> PlannedJob:
        dag, needs = self._dag, [self.check, *gates]
        environments = [dag.environment_of(each.config, each.framework) for each in job.members]
        imports = [model for each in job.members if (model := dag.import_of(each.config.name))]
        for member, environment in zip(job.members, environments, strict=True):
            needs += dag.add_software(member, environment)
        # An original reads the hub's files again, which only a pending import would fetch.
        needs += [each for model in imports for each in model.needs if each.stage == "download"]
        own = environments[0] if self.deployment.uses_pods else None
        planned = dag.add(job, key, job.stage, list(dict.fromkeys([*needs, *imports])), own)
        planned.reads, planned.member_environments = imports, tuple(environments)
        planned.turn = 1 + max(each.turn for each in self.jobs.values())
        return planned

    def _plan_report(self, timing: TimingIndex | None, changes: dict[str, str]) -> PlannedJob:
        keyed = self._dag.study
        index = StudyIndex(
            name=self.study.name,
            runs=keyed.runs,
            parity=keyed.parity_pairs,
            imports=keyed.imports,
            command=self.command,
            extends=self.loaded.parents,
            software=keyed.software,
            timing=timing,
            benchmark=self.study.benchmark,
            display_names=self.study.display_names,
            source=self.loaded.text,
            changes=changes,
        )
        of_runs = ("train", "evaluate", "audit")
        needs = self.of_stage("prepare", "importing", "parity", *of_runs, "timing", "health")
        key = key_of(sorted(str(planned.spec.stamp) for planned in needs), index.extends)
        templates = (PACKAGE / "report").rglob("*")
        pages = sorted(
            sha256_of(f) for f in templates if f.is_file() and f.suffix not in (".py", ".pyc")
        )
        code = self.sources.code.digest(stage_modules("report"))
        shown = index.model_dump(include={"software", "timing", "display_names"})
        job = ReportJob(results=self.results.folder, index=index)
        report = self._dag.add(job, key, "report", needs, content=key_of(key, code, pages, shown))
        report.reads = needs
        return report
