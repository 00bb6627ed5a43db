"""From a study to its planned jobs."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import cast

from crosstrain.bundle import PACKAGE
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import key_of, sha256_of
from crosstrain.launch.job import SharedJob, WorkerJob
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.dag import Dag
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.health import plan_health
from crosstrain.pipeline.imports import refuse_absent_reads
from crosstrain.pipeline.keyed import KeyedStudy
from crosstrain.pipeline.planned import PlannedJob, with_needs
from crosstrain.pipeline.preparation import plan_check
from crosstrain.pipeline.runs import downloads_of, plan_parity, plan_runs
from crosstrain.pipeline.sources import interpreter_name, source_names
from crosstrain.pipeline.timing import TimingPlan
from crosstrain.results.layout import folder_name
from crosstrain.results.records import StudyIndex, TimingIndex
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.prepare import PrepareJob
from crosstrain.stages.report import ReportJob
from crosstrain.study.loading import LoadedStudy


class Plan:
    def __init__(
        self,
        loaded: LoadedStudy,
        command: str,
        deployment: Deployment | None = None,
        changes: dict[str, str] | None = None,
        is_fresh: bool = False,
        targets: Sequence[Path] = (),
    ) -> None:
        """The report gives `command`, and the `changes` of its `--set`, for running it again."""
        self.loaded, self.study = loaded, loaded.study
        self.deployment, self.command = deployment or Deployment(), command
        keyed = KeyedStudy(loaded)
        self.results, self.sources = keyed.results, keyed.sources
        self.experiments, self.misread = keyed.experiments, keyed.rereading.faults
        self.dag = dag = Dag(keyed, self.deployment)
        self.jobs, self.staleness = dag.jobs, dag.staleness
        self.check = plan_check(dag, self._experiments_for(targets))
        gates: dict[str, list[PlannedJob]] = {}
        for name, experiment in self.experiments.items():
            gates[name] = plan_parity(dag, experiment, self.check)
            plan_runs(dag, experiment, self.check, gates[name])
        timing = TimingPlan(dag, is_fresh)
        for key, job in timing.jobs():
            needs = [gate for member in job.members for gate in gates[member.config.name]]
            self._plan_shared(job, key, {"contest": key}, needs)
        if self.study.benchmark:
            key, checks = plan_health(keyed)
            self._plan_shared(checks, key, {}, [])
        self.report = self._plan_report(timing.index, changes or {})
        if is_fresh:
            measured = self.of_stage("importing", "parity", "train", "timing", "health")
            self.staleness.force(
                [*filter(self._has_local_data, self.of_stage("prepare")), *measured]
            )

    def of_stage(self, *stages: str) -> list[PlannedJob]:
        return [planned for planned in self.jobs.values() if planned.stage in stages]

    def pending(self) -> list[PlannedJob]:
        """List what must run for the report, in an order that it could run in."""
        found = with_needs([self.report])
        return [planned for planned in self.jobs.values() if planned in found]

    def refuse_absent_files(self, jobs: Iterable[PlannedJob] | None = None) -> None:
        """A recorded digest can stand in for a file only while no job has to read that file."""
        study, absent = self.loaded.file, self.sources.absent
        for planned in self.pending() if jobs is None else jobs:
            job = planned.spec.job
            for place, source in job.local_files if absent else ():
                for name in filter(absent.__contains__, source_names(source)):
                    raise CrosstrainError(
                        f"{study}: {place.removeprefix(f'{study}: ')}: {absent[name]}"
                    )
            for position, framework in enumerate(self.study.frameworks if absent else ()):
                is_used = isinstance(job, WorkerJob) and job.framework == framework
                if is_used and (error := absent.get(interpreter_name(framework))):
                    raise CrosstrainError(f"{study}: frameworks[{position}].python: {error}")
            if isinstance(job, AuditJob) and not planned.awaits_own_code:
                with naming(study):
                    refuse_absent_reads(job)

    def _experiments_for(self, targets: Sequence[Path]) -> Collection[str]:
        """Where only files of runs are asked for, the other experiments need not be prepared."""
        folders = {
            self.results.folder / "runs" / folder_name(name): name for name in self.experiments
        }
        wanted = [
            folders.get(each.parents[2]) if len(each.parents) > 2 else None for each in targets
        ]
        if not (names := list(filter(None, wanted))) or None in wanted:
            return self.experiments
        for name in names:
            names += (each.run.experiment for each in self.experiments[name].upstream)
        return names

    def _has_local_data(self, planned: PlannedJob) -> bool:
        dataset = cast(PrepareJob, planned.spec.job).dataset
        is_remote = all(part.is_remote for part in dataset.parts.values())
        return not is_remote and self.sources.absent.keys().isdisjoint(source_names(dataset))

    def _plan_shared(
        self, job: SharedJob, key: str, wildcards: dict[str, str], gates: list[PlannedJob]
    ) -> None:
        dag, needs, imports = self.dag, [self.check, *gates], []
        environments = [dag.environment_of(each.config, each.framework) for each in job.members]
        for member, environment in zip(job.members, environments, strict=True):
            data, model = dag.data_and_model(member.config.name)
            needs += [*dag.add_software(member, environment), data, model, *downloads_of(model)]
            imports += dag.own_code_of(member.config.name)
        own = environments[0] if self.deployment.uses_pods else None
        planned = dag.add(job, key, job.stage, wildcards, needs, reads=imports, environment=own)
        planned.member_environments = tuple(environments)
        planned.turn = 1 + max(each.turn for each in self.jobs.values())

    def _plan_report(self, timing: TimingIndex | None, changes: dict[str, str]) -> PlannedJob:
        keyed = self.dag.study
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
        key = key_of(sorted((str(each.spec.stamp), each.spec.key) for each in needs), index.extends)
        templates = (PACKAGE / "report").rglob("*")
        pages = sorted(
            sha256_of(f) for f in templates if f.is_file() and f.suffix not in (".py", ".pyc")
        )
        code = self.sources.code.digest(stage_modules("report"))
        shown = index.model_dump(include={"software", "timing", "display_names"})
        job = ReportJob(results=self.results.folder, index=index)
        content = key_of(key, code, pages, shown)
        return self.dag.add(job, key, "report", {}, reads=needs, content=content)
