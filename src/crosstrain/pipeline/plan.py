"""From a study to its planned jobs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from crosstrain.bundle import PACKAGE
from crosstrain.data.sources.remote import download_folder
from crosstrain.environments.images import Image
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import sha256_of
from crosstrain.models.hub_model import HubModel
from crosstrain.models.model import imported_layers, matching, name_layers
from crosstrain.models.pretrained import HUB_WEIGHTS, pretrained_backbones
from crosstrain.models.weights import refuse_other_formats
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.content import settle
from crosstrain.pipeline.health import plan_health
from crosstrain.pipeline.imports import ImportPlan
from crosstrain.pipeline.keys import ExperimentKeys, Inputs, evaluation_key, experiment_keys, key_of
from crosstrain.pipeline.planned import JobSpec, PlannedJob, stamp_patterns, uses_interpreter
from crosstrain.pipeline.site import Site
from crosstrain.pipeline.sources import Sources, interpreter_name, source_name, source_names
from crosstrain.pipeline.stamps import Stamp, find_stamp, read_stamp
from crosstrain.pipeline.timing import TimingPlan, is_timed
from crosstrain.pipeline.upstream import RunFinder, Upstream, starting_files
from crosstrain.results.layout import Results, RunFiles, folder_name
from crosstrain.results.records import (
    Keys,
    ParityRecord,
    RunId,
    RunRecord,
    Software,
    StudyIndex,
    TimingIndex,
)
from crosstrain.stages.check import Checked, CheckJob
from crosstrain.stages.contender import ContenderJob
from crosstrain.stages.download import DownloadJob
from crosstrain.stages.environment import EnvironmentJob
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.importing import ImportingJob
from crosstrain.stages.job import Job, SharedJob, WorkerJob
from crosstrain.stages.model import ModelJob
from crosstrain.stages.parity import ParityJob
from crosstrain.stages.prepare import PrepareJob
from crosstrain.stages.probe import ProbeJob
from crosstrain.stages.report import ReportJob
from crosstrain.stages.train import TrainJob
from crosstrain.study.loading import LoadedStudy
from crosstrain.study.schema import Framework, Setup
from crosstrain.training.numerics import NUMERICS, Trained


def check_names(setup: Setup) -> None:
    experiment, model = setup.experiment, setup.model
    with naming(f"models.{experiment.model}"):
        name_layers(model)
    matching(model, experiment.freeze, f"{setup.place}.freeze")
    matching(model, experiment.optimizer.groups, f"{setup.place}.optimizer.groups")
    if experiment.weights:
        matching(model, experiment.weights.skip, f"{setup.place}.weights.skip")


@dataclass
class KeyedExperiment:
    setup: Setup
    upstream: tuple[Upstream, ...]
    inputs: Inputs
    keys: ExperimentKeys


class Plan:
    def __init__(
        self,
        loaded: LoadedStudy,
        command: str,
        site: Site | None = None,
        changes: dict[str, str] | None = None,
        is_fresh: bool = False,
    ) -> None:
        """The report gives `command`, and the `changes` of its `--set`, for running it again."""
        self.site, self.command, self._changes = site or Site(), command, changes or {}
        self.loaded, self.study, self._is_fresh = loaded, loaded.study, is_fresh
        self.results = Results.of(self.study.name)
        self.sources = Sources(self.results)
        self.patterns = stamp_patterns(self.results)
        self.jobs: dict[Path, PlannedJob] = {}
        self.experiments: dict[str, KeyedExperiment] = {}
        """Each comes after those whose runs it starts from."""
        self._workflow = Environment.bundled("workflow")
        self._environments: dict[Environment, PlannedJob] = {}
        self._setups = {setup.name: setup for setup in loaded.setups}
        self._frameworks = {framework.name: framework for framework in self.study.frameworks}
        self._runs = tuple(
            RunId(experiment=setup.name, framework=framework.name, seed=seed)
            for setup in loaded.setups
            for framework in loaded.frameworks_of(setup)
            for seed in sorted(self.study.seeds)
        )
        self._finder = RunFinder(self.results, self._runs)
        self._versions: dict[str, str] = {}
        self._software: dict[str, Software] = {}
        self._training: dict[RunId, PlannedJob] = {}
        with naming(loaded.file):
            for position, framework in enumerate(self.study.frameworks):
                with naming(f"frameworks[{position}].{'python' if framework.python else 'lock'}"):
                    self._versions[framework.name] = self.sources.version(framework)
                    self._software[framework.name] = self.sources.software(framework)
            for setup in loaded.setups:
                check_names(setup)
            for setup in loaded.setups:
                self._key(setup, ())
        self._parity_pairs = tuple(
            (setup.name, framework.name)
            for setup in loaded.setups
            for framework in loaded.frameworks_of(setup)[1:]
        )
        self._imports = {
            name: keyed.keys.model
            for name, keyed in self.experiments.items()
            if imported_layers(keyed.setup.model)
        }
        self._pinned: dict[RunId, set[int]] = {}
        for each in (each for keyed in self.experiments.values() for each in keyed.upstream):
            if each.step is not None:
                self._pinned.setdefault(each.run, set()).add(each.step)
        self.check = self._plan_check()
        positions = {name: position for position, name in enumerate(self._setups)}
        gates: dict[str, list[PlannedJob]] = {}
        for name, keyed in self.experiments.items():
            gates[name] = self._plan_parity(keyed)
            self._plan_runs(keyed, gates[name], positions[name])
        timing = TimingPlan(self)
        for key, job in timing.jobs():
            needs = [gate for member in job.members for gate in gates[member.setup.name]]
            self._plan_shared(job, key, needs).is_done = partial(is_timed, job, self.results)
        if self.study.benchmark:
            key, checks = plan_health(self)
            self._plan_shared(checks, key, [])
        self.report = self._plan_report(timing.index)

    def start_afresh(self) -> None:
        for planned in self.of_stage("prepare", "parity", "train", "timing", "health"):
            job = planned.spec.job
            planned.redo = not isinstance(job, PrepareJob) or not (
                all(part.is_remote for part in job.dataset.parts.values())
                or any(name in self.sources.absent for name in source_names(job.dataset))
            )

    def of_stage(self, *stages: str) -> list[PlannedJob]:
        return [planned for planned in self.jobs.values() if planned.stage in stages]

    def pending(self) -> list[PlannedJob]:
        """List what must run for the report."""
        found: dict[PlannedJob, None] = {}
        waiting = [self.report] if self.report.is_pending else []
        while waiting:
            if (planned := waiting.pop()) not in found:
                found[planned] = None
                waiting += planned.waits_for
        return [planned for planned in self.jobs.values() if planned in found]

    def refuse_absent_files(self) -> None:
        """A recorded digest can stand in for a file only while no job has to read that file."""
        for planned in self.pending():
            job = planned.spec.job
            sources: dict[str, str] = {}
            if isinstance(job, PrepareJob):
                absent = (n for n in source_names(job.dataset) if n in self.sources.absent)
                sources[job.place] = next(absent, "")
            elif isinstance(job, TrainJob | ProbeJob | ParityJob):
                sources = {
                    f"{self.loaded.file}: {place}": source_name(file)
                    for place, file in starting_files(job.setup)
                }
            if isinstance(job, ImportingJob):
                files = (
                    f for each in imported_layers(job.setup.model).values() for f in each.files
                )
                sources = {f"{self.loaded.file}: models: {f}": source_name(f) for f in files}
            elif isinstance(job, WorkerJob):
                place = (
                    f"{self.loaded.file}: frameworks[{self.study.frameworks.index(job.framework)}]"
                )
                sources[f"{place}.python"] = interpreter_name(job.framework)
            for place, name in sources.items():
                if error := self.sources.absent.get(name):
                    raise CrosstrainError(f"{place}: {error}")

    def _key(self, setup: Setup, downstream: tuple[str, ...]) -> KeyedExperiment:
        if setup.name in self.experiments:
            return self.experiments[setup.name]
        upstream, files = self._finder.upstream_of(setup), {}
        for each in upstream:
            chain = (*downstream, setup.name)
            if each.run.experiment in chain:
                circle = " -> ".join((*chain, each.run.experiment))
                raise CrosstrainError(
                    f"{each.place}: experiments start from each other's runs in a cycle: {circle}; "
                    "to use a file as it is, copy it out of the results"
                )
            source = self._key(self._setups[each.run.experiment], chain)
            files[each.named] = key_of(self._run_keys(source, each.run).result, each.step)
        for place, file in starting_files(setup):
            with naming(place):
                refuse_other_formats(file)
                files[file] = files.get(file) or self.sources.digest(file)
        with naming(f"datasets.{setup.experiment.dataset}.{setup.dataset.source}"):
            inputs = Inputs(source=self.sources.digest(setup.dataset), files=files)
        keyed = KeyedExperiment(setup, upstream, inputs, experiment_keys(setup, inputs))
        self.experiments[setup.name] = keyed
        return keyed

    def _run_keys(self, keyed: KeyedExperiment, run: RunId) -> Keys:
        name = run.framework
        backend = self._frameworks[name].backend
        return keyed.keys.of_run(backend, self._versions[name], run.seed, self._software[name])

    def _add(
        self,
        job: Job,
        key: str,
        title: str,
        needs: list[PlannedJob],
        environment: Environment | None = None,
        is_done: Callable[[], bool] | None = None,
        content: str | None = None,
    ) -> PlannedJob:
        stage = "model" if isinstance(job, ImportingJob) else job.stage
        if isinstance(job, EnvironmentJob) and self.site.uses_apptainer:
            stage = "image"
        run = _run_of(job) if isinstance(job, WorkerJob) and stage != "model" else None
        stamp = self._stamp(stage, key, run)
        if stamp not in self.jobs:
            needs = [*self._plan_software(job, environment), *needs]
            modules: tuple[str, ...] = ()
            if not isinstance(job, EnvironmentJob | DownloadJob):
                backend = job.framework.backend if isinstance(job, WorkerJob) else None
                modules = stage_modules(job.stage, backend)
            pairs = self._parity_pairs if isinstance(job, ParityJob) else ()
            keyed = self.experiments[run.experiment] if run else None
            upstream = keyed.upstream if keyed else ()
            sources = [self._training[each.run] for each in upstream]
            imported = self._imports.get(run.experiment) if run else None
            sources += [self._plan_model(keyed)] if keyed and imported else []
            spec = JobSpec(
                job=job,
                title=title,
                stamp=stamp,
                content=content or key,
                upstream=upstream,
                imported=self.results.import_record(imported) if imported else None,
                inputs=keyed.inputs if keyed and sources else None,
                version=self._versions[run.framework] if run else None,
                software=self._software[run.framework] if run else None,
                results=self.results.folder,
                study_file=self.loaded.file,
                modules=modules,
                code=self.sources.code.digest(modules) if modules else None,
                hardware=self.study.hardware,
                stops_on_disagreement=self.study.parity.on_failure == "stop",
                parity_records=tuple(self.results.parity(*pair) for pair in pairs),
                imports=self._imports if isinstance(job, ParityJob | ImportingJob) else {},
            )
            self.jobs[stamp] = PlannedJob(
                spec, key, environment or self._workflow, needs + sources, sources, is_done=is_done
            )
        return self.jobs[stamp]

    def _stamp(self, stage: str, key: str, run: RunId | None) -> Path:
        wildcards = {"key": key}
        if run:
            wildcards["experiment"] = folder_name(run.experiment)
            wildcards["framework"] = folder_name(run.framework)
            wildcards["seed"] = str(run.seed)
        return Path(self.patterns[stage].format(**wildcards))

    def _found(self, planned: PlannedJob) -> Stamp | None:
        """Find the stamp of what the job would make from its inputs as they are now."""
        try:
            spec = settle(planned.spec, self.sources.digest, self.site.expected_device)
        except CrosstrainError:
            return None
        return find_stamp(spec.stamp, spec.content)

    def _plan_software(self, job: Job, environment: Environment | None) -> list[PlannedJob]:
        """Plan what must be built before the job starts. None is the workflow's environment."""
        if isinstance(job, EnvironmentJob | SharedJob) or uses_interpreter(job):
            return []
        if self.site.uses_apptainer:
            return [self._plan_environment(environment or self._workflow)]
        if environment is None or (self.site.uses_pods and not isinstance(job, DownloadJob)):
            return []
        wanted = [environment]
        # A local job builds this for itself, but a compute node may have no network.
        if isinstance(job, TrainJob) and job.tracking and not self.site.is_local:
            wanted.append(Environment.bundled("tracking"))
        return [self._plan_environment(each) for each in wanted]

    def _plan_environment(self, environment: Environment) -> PlannedJob:
        if environment not in self._environments:
            sif = Image(environment).sif if self.site.uses_apptainer else None
            self._environments[environment] = self._add(
                EnvironmentJob(name=environment.name, lock=environment.lock),
                key_of((sif or environment.folder).name),
                f"environment {environment.name}",
                needs=[],
                is_done=sif.exists if sif else lambda: environment.is_built,
            )
        return self._environments[environment]

    def environment_of(self, setup: Setup, framework: Framework) -> Environment | None:
        """A job whose node turns out to need the other one builds that for itself."""
        if framework.python:
            return None
        return Environment.of(framework, self.site.expected_device(setup))

    def _plan_data(self, keyed: KeyedExperiment) -> PlannedJob:
        dataset, name = keyed.setup.dataset, keyed.setup.experiment.dataset
        key, digest = keyed.keys.data, keyed.inputs.source
        place, needs = f"{self.loaded.file}: datasets.{name}", []
        for part in (each for each in dataset.parts.values() if each.is_remote):
            tfds = Environment.bundled("tfds") if part.tfds else None
            folder, fetch = download_folder(part), DownloadJob(place=place, dataset=part)
            title = f"download {name}"
            needs.append(self._add(fetch, key_of(folder.name), title, [], tfds, folder.exists))
        if tokenizer := dataset.hub_tokenizer:
            fetch = DownloadJob(place=f"{place}.tokenizer", hub_model=tokenizer)
            needs.append(self._plan_hub(fetch, tokenizer))
        job = PrepareJob(
            place=place,
            dataset=dataset,
            is_regression=keyed.setup.objective == "regression",
            digest=digest,
            folder=self.results.data(key),
        )
        return self._add(job, key, f"prepare {name}", needs)

    def _plan_hub(self, job: DownloadJob, model: HubModel) -> PlannedJob:
        timm = Environment.bundled("torch-import") if model.needs_timm else None
        title = f"download {model.repository}"
        return self._add(job, key_of(model.folder.name), title, [], timm, model.folder.exists)

    def _plan_model(self, keyed: KeyedExperiment) -> PlannedJob:
        key, data, setup = keyed.keys.model, self._plan_data(keyed), keyed.setup
        files = {"data": self.results.data(keyed.keys.data), "graph": self.results.graph(key)}
        if setup.name in self._imports:
            return self._plan_import(keyed, data)
        job = ModelJob(study_file=self.loaded.file, setup=setup, **files)
        # A graph is cheap, so new code makes it again. No run's key depends on it.
        content = key_of(key, self.sources.code.digest(stage_modules("model")))
        model = self._add(job, key, f"model {setup.experiment.model}", [data], content=content)
        model.reads = [data]
        return model

    def _plan_import(self, keyed: KeyedExperiment, data: PlannedJob) -> PlannedJob:
        key, name = keyed.keys.model, keyed.setup.experiment.model
        if planned := self.jobs.get(self._stamp("model", key, None)):
            return planned
        with naming(self.loaded.file):
            wanted = ImportPlan(self.loaded, keyed.setup, self.results, keyed.keys, self.sources)
        downloads = [self._plan_hub(job, model) for job, model in wanted.downloads]
        environment = self.environment_of(wanted.job.setup, wanted.job.framework)
        needs = [data, *downloads]
        planned = self._add(
            wanted.job, key, f"model {name}", needs, environment, None, wanted.content
        )
        planned.reads, planned.is_done = [data], partial(wanted.is_done, planned.spec.stamp)
        return planned

    def _plan_backbones(self, setup: Setup) -> list[PlannedJob]:
        return [
            self._add(
                DownloadJob(
                    place=f"{self.loaded.file}: models.{setup.experiment.model}",
                    backbone=backbone.kind,
                ),
                key_of(HUB_WEIGHTS[backbone.kind].sha256),
                f"download {backbone.kind}",
                needs=[],
                is_done=backbone.file.exists,
            )
            for backbone in pretrained_backbones(setup.model)
            if backbone.local_file is None
        ]

    def lacks_files(self, setup: Setup) -> bool:
        return any(source_name(file) in self.sources.absent for _, file in starting_files(setup))

    def _plan_check(self) -> PlannedJob:
        """Plan one job for the study, so that no experiment trains while another is wrong."""
        runs: dict[str, dict[Path, Path]] = {name: {} for name in self.experiments}
        for run in self._runs:
            keys = self._run_keys(self.experiments[run.experiment], run)
            folder = self.results.checkpoints(run.experiment, run.framework, run.seed)
            runs[run.experiment][self._stamp("train", keys.result, run)] = folder / keys.trajectory
        needs: dict[PlannedJob, None] = {}
        checked = []
        for name, keyed in self.experiments.items():
            setup, data = keyed.setup, self.results.data(keyed.keys.data)
            needs |= dict.fromkeys((self._plan_data(keyed), self._plan_model(keyed)))
            if not self.lacks_files(setup):
                needs |= dict.fromkeys(self._plan_backbones(setup))
            has_files = not (keyed.upstream or self.lacks_files(setup))
            checked.append(
                Checked(
                    setup=setup,
                    data=data,
                    graph=self.results.graph(keyed.keys.model),
                    has_files=has_files,
                    runs=runs[name],
                )
            )
        key = key_of(sorted(keyed.keys.result for keyed in self.experiments.values()))
        # It runs before any job that needs it, since the disk's free space is in no key.
        job = CheckJob(
            study_file=self.loaded.file, results=self.results.folder, experiments=tuple(checked)
        )
        return self._add(job, key, "check", list(needs), is_done=lambda: False)

    def _plan_parity(self, keyed: KeyedExperiment) -> list[PlannedJob]:
        setup = keyed.setup
        first, *others = self.loaded.frameworks_of(setup)
        if not others:
            return []
        # The lowest seed, so that neither adding nor reordering seeds repeats the check.
        seed = min(self.study.seeds)
        data = self.results.data(keyed.keys.data)
        shared = {
            "setup": setup,
            "seed": seed,
            "data": data,
            "digests": keyed.inputs.files,
            "graph": self.results.graph(keyed.keys.model),
        }

        def key_for(framework: Framework) -> str:
            version = self._versions[framework.name]
            return key_of(keyed.keys.parity, seed, framework.name, framework.backend, version)

        def add(job: ProbeJob | ParityJob, key: str, needs: list[PlannedJob]) -> PlannedJob:
            environment = self.environment_of(setup, job.framework)
            title = f"parity {setup.name}/{job.framework.name}"
            return self._add(job, key, title, [self.check, *needs], environment)

        probing = ProbeJob.model_validate(shared | {"framework": first, "probe": Path()})
        file = self._stamp("probe", key_for(first), _run_of(probing))
        probe = add(probing.model_copy(update={"probe": file}), key_for(first), [])
        # One that an earlier invocation left may be of other weights, or of another device.
        probe.is_done = lambda: False
        gates: list[PlannedJob] = []
        records = [self.results.parity(setup.name, other.name) for other in others]
        for other, record in zip(others, records, strict=True):
            own = {"framework": other, "probe": file, "reference": first.name, "record": record}
            # The last waits for the rest, since it takes all to tell which one stands apart.
            earlier = list(gates) if other == others[-1] else []
            job = ParityJob.model_validate(
                shared | own | {"judges": records if other == others[-1] else ()}
            )
            gate = add(job, key_of(probe.key, key_for(other)), [probe, *earlier])
            gate.reads, gate.is_done = gate.reads + earlier, partial(self._has_parity, gate)
            gates.append(gate)
        return gates

    def _has_parity(self, gate: PlannedJob) -> bool:
        job = gate.spec.job
        assert isinstance(job, ParityJob)
        names = (framework.name for framework in self.loaded.frameworks_of(job.setup))
        runs = itertools.product(names, self.study.seeds)
        ids = (RunId(experiment=job.setup.name, framework=name, seed=seed) for name, seed in runs)
        if any(self._training[run].is_pending for run in ids):
            # What trains must be vouched for on the kind of device that it trains on.
            found = self._found(gate) is not None
        else:
            cannot_run = self.lacks_files(job.setup) and job.record.exists()
            found = cannot_run or read_stamp(gate.spec.stamp) is not None
        # A disagreement that was let through with a warning must stop a stricter study.
        if found and gate.spec.stops_on_disagreement:
            return ParityRecord.read(job.record).failure is None
        return found

    def _has_trained(self, planned: PlannedJob) -> bool:
        assert isinstance(planned.spec.job, TrainJob)
        stamp = self._found(planned)
        if stamp and stamp.numerics < NUMERICS:
            run = RunRecord.read(RunFiles(planned.spec.job.run).record)
            how = (run.backend, run.setup, run.dataset, run.placement, run.steps)
            planned.fault = Trained(run.numerics, *how).fault
            planned.redo = planned.fault is not None
        return stamp is not None and not planned.redo

    def _plan_runs(self, keyed: KeyedExperiment, gates: list[PlannedJob], position: int) -> None:
        setup, tracking = keyed.setup, self.study.tracking
        frameworks, experiment = self.loaded.frameworks_of(setup), setup.experiment
        asks_for_checkpoints = (
            "checkpoint_every" in experiment.model_fields_set
            or experiment.keep_checkpoints == "all"
        )
        for (lap, seed), framework in itertools.product(enumerate(self.study.seeds), frameworks):
            names = (setup.name, framework.name, seed)
            run = RunId(experiment=setup.name, framework=framework.name, seed=seed)
            files, keys = self.results.run(*names), self._run_keys(keyed, run)
            environment, data = self.environment_of(setup, framework), self.results.data(keys.data)
            training = TrainJob(
                setup=setup,
                framework=framework,
                seed=seed,
                data=data,
                graph=self.results.graph(keyed.keys.model),
                digests=keyed.inputs.files,
                run=files.folder,
                checkpoints=self.results.checkpoints(*names) / keys.trajectory,
                keys=keys,
                tracking=tracking if tracking.tensorboard or tracking.wandb else None,
                spares_checkpoints=not asks_for_checkpoints,
                pinned_steps=tuple(sorted(self._pinned.get(run, ()))),
                parity=tuple(self.results.parity(setup.name, each.name) for each in frameworks[1:]),
            )
            train = self._add(training, keys.result, str(run), [self.check, *gates], environment)
            train.is_done, self._training[run] = partial(self._has_trained, train), train
            evaluating = EvaluateJob(
                setup=setup,
                framework=framework,
                seed=seed,
                data=data,
                graph=self.results.graph(keyed.keys.model),
                weights=files.model,
                output=files.folder,
            )
            key = evaluation_key(keys.result, framework.backend)
            evaluate = self._add(evaluating, key, str(run), [self.check, train], environment)
            evaluate.reads, evaluate.is_done = [train], partial(self._is_found, evaluate)
            # Frameworks take turns, and a different one leads each seed, so that a machine whose
            # speed drifts favours none of them.
            within = (frameworks.index(framework) - lap) % len(frameworks)
            train.turn = evaluate.turn = (
                1 + within + len(self.study.frameworks) * (position + lap * len(self.loaded.setups))
            )

    def predates_timing(self, experiment: str, framework: str) -> bool:
        """Say whether these runs all stand as version 0.1 left them, which took no rounds."""
        runs = (RunId(experiment=experiment, framework=framework, seed=s) for s in self.study.seeds)
        jobs = [self._training[run] for run in runs if run in self._training]
        stamps = (read_stamp(planned.spec.stamp) for planned in jobs)
        is_old = bool(jobs) and all(stamp and stamp.numerics == 1 for stamp in stamps)
        return is_old and not self._is_fresh and not any(planned.is_pending for planned in jobs)

    def can_run(self, job: ContenderJob) -> bool:
        """A collaborator may lack the files or the interpreter that a contender needs."""
        model = job.setup.model
        files = [each.local_file for each in pretrained_backbones(model)]
        if job.is_original:
            files += [file for layer in imported_layers(model).values() for file in layer.files]
        names = {interpreter_name(job.framework), *(source_name(f) for f in files if f)}
        return names.isdisjoint(self.sources.absent)

    def _plan_shared(self, job: SharedJob, key: str, needs: list[PlannedJob]) -> PlannedJob:
        environments = [self.environment_of(each.setup, each.framework) for each in job.members]
        keyed = [self.experiments[member.setup.name] for member in job.members]
        imports = [self._plan_model(each) for each in keyed if each.setup.name in self._imports]
        for member, environment in zip(job.members, environments, strict=True):
            needs += self._plan_software(member, environment)
        # An original reads the hub's files again, which only a pending import would fetch.
        needs += [each for model in imports for each in model.needs if each.stage == "download"]
        own = environments[0] if self.site.uses_pods else None
        planned = self._add(
            job, key, job.stage, list(dict.fromkeys([self.check, *needs, *imports])), own
        )
        planned.reads, planned.member_environments = imports, tuple(environments)
        planned.turn = 1 + max(each.turn for each in self.jobs.values())
        return planned

    def _is_found(self, planned: PlannedJob) -> bool:
        return self._found(planned) is not None

    def _plan_report(self, timing: TimingIndex | None) -> PlannedJob:
        index = StudyIndex(
            name=self.study.name,
            runs=self._runs,
            parity=self._parity_pairs,
            imports=self._imports,
            command=self.command,
            extends=self.loaded.parents,
            software=self._software,
            timing=timing,
            benchmark=self.study.benchmark,
            display_names=self.study.display_names,
            source=self.loaded.text,
            changes=self._changes,
        )
        stages = ("prepare", "importing", "parity", "train", "evaluate", "timing", "health")
        needs = self.of_stage(*stages)
        key = key_of(sorted(str(planned.spec.stamp) for planned in needs), index.extends)
        templates = (PACKAGE / "report").rglob("*")
        pages = sorted(
            sha256_of(f) for f in templates if f.is_file() and f.suffix not in (".py", ".pyc")
        )
        code = self.sources.code.digest(stage_modules("report"))
        content = key_of(
            key, code, pages, index.model_dump(include={"software", "timing", "display_names"})
        )
        report = self._add(
            ReportJob(results=self.results.folder, index=index),
            key,
            "report",
            needs,
            content=content,
        )
        report.reads = needs
        return report


def _run_of(job: WorkerJob) -> RunId:
    return RunId(experiment=job.setup.name, framework=job.framework.name, seed=job.seed)
