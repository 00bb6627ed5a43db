"""From a study to its tasks."""

import itertools
from collections.abc import Callable
from pathlib import Path

from crosstrain.bundle import PACKAGE
from crosstrain.data.remote import download_folder
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import sha256_of
from crosstrain.model.names import matching, name_layers
from crosstrain.model.pretrained import HUB_WEIGHTS, pretrained_backbones
from crosstrain.pipeline.jobs import (
    Building,
    Checking,
    Downloading,
    Duty,
    Job,
    Preparing,
    Reporting,
)
from crosstrain.pipeline.keys import (
    ExperimentKeys,
    KeyMaker,
    framework_key,
    key_of,
    source_name,
    stage_modules,
)
from crosstrain.pipeline.site import Site
from crosstrain.pipeline.stamps import is_stamped
from crosstrain.pipeline.tasks import Task, stamp_patterns
from crosstrain.runtime.environments import Environment
from crosstrain.runtime.images import Image
from crosstrain.study.layout import Results, folder_name
from crosstrain.study.loading import LoadedStudy
from crosstrain.study.records import ParityRecord, RunId, StudyIndex
from crosstrain.study.schema import Framework, Setup
from crosstrain.training.work import Comparing, Evaluating, Probing, Training, Work


def check_names(setup: Setup) -> None:
    experiment, model = setup.experiment, setup.model
    with naming(f"models.{experiment.model}"):
        name_layers(model)
    matching(model, experiment.freeze, f"{setup.place}.freeze")
    matching(model, experiment.optimizer.groups, f"{setup.place}.optimizer.groups")
    if experiment.weights:
        matching(model, experiment.weights.skip, f"{setup.place}.weights.skip")


class Plan:
    def __init__(self, loaded: LoadedStudy, command: str, site: Site | None = None) -> None:
        """`command` is what the report gives for reproducing the study."""
        self.site = site or Site()
        self.loaded, self.study = loaded, loaded.study
        self.results = Results.of(self.study.name)
        self.keys = KeyMaker(self.results)
        self.patterns = stamp_patterns(self.results)
        self.tasks: dict[Path, Task] = {}
        self._workflow = Environment.bundled("workflow")
        self._environments: dict[Environment, Task] = {}
        with naming(loaded.file):
            for position, framework in enumerate(self.study.frameworks):
                with naming(f"frameworks[{position}].lock"):
                    framework_key(framework)
            for setup in loaded.setups:
                check_names(setup)
            keyed = [(setup, self.keys.experiment_keys(setup)) for setup in loaded.setups]
        self._parity_pairs = tuple(
            (setup.name, framework.name)
            for setup in loaded.setups
            for framework in loaded.frameworks_of(setup)[1:]
        )
        self._check = self._plan_check(keyed)
        for position, (setup, keys) in enumerate(keyed):
            gates = self._plan_parity(setup, keys)
            self._plan_runs(setup, keys, gates, position)
        self.report = self._plan_report(command)

    def of_stage(self, *stages: str) -> list[Task]:
        return [task for task in self.tasks.values() if task.stage in stages]

    def pending(self) -> list[Task]:
        """What must run for the report."""
        found: dict[Task, None] = {}
        waiting = [self.report] if self.report.is_pending else []
        while waiting:
            if (task := waiting.pop()) not in found:
                found[task] = None
                waiting += task.waits_for
        return [task for task in self.tasks.values() if task in found]

    def refuse_absent_files(self) -> None:
        """A recorded digest can stand in for a file only while no job has to read that file."""
        for task in self.pending():
            duty = task.job.duty
            sources: dict[str, str] = {}
            if isinstance(duty, Preparing):
                sources[duty.place] = source_name(duty.dataset)
            elif isinstance(duty, Training | Probing | Comparing):
                sources = {place: source_name(file) for place, file in _files_of(duty.setup)}
            for place, name in sources.items():
                if name in self.keys.absent:
                    raise CrosstrainError(f"{self.loaded.file}: {place}: {self.keys.absent[name]}")

    def _add(
        self,
        duty: Duty,
        key: str,
        title: str,
        needs: list[Task],
        environment: Environment | None = None,
        is_done: Callable[[], bool] | None = None,
    ) -> Task:
        stage = "image" if isinstance(duty, Building) and self.site.uses_apptainer else duty.stage
        stamp = self._stamp(stage, key, duty if isinstance(duty, Work) else None)
        if stamp not in self.tasks:
            needs = [*self._plan_software(duty, environment), *needs]
            modules: tuple[str, ...] = ()
            if not isinstance(duty, Building | Downloading):
                backend = duty.framework.backend if isinstance(duty, Work) else None
                modules = stage_modules(duty.stage, backend)
            pairs = self._parity_pairs if isinstance(duty, Comparing | Reporting) else ()
            job = Job(
                duty=duty,
                title=title,
                stamp=stamp,
                results=self.results.folder,
                study_file=self.loaded.file,
                modules=modules,
                code=self.keys.code.digest(modules) if modules else None,
                hardware=self.study.hardware,
                stops_on_disagreement=self.study.parity.on_failure == "stop",
                parity_records=tuple(self.results.parity(*pair) for pair in pairs),
            )
            self.tasks[stamp] = Task(
                job, key, environment or self._workflow, needs, is_done=is_done
            )
        return self.tasks[stamp]

    def _stamp(self, stage: str, key: str, work: Work | None) -> Path:
        wildcards = {"key": key}
        if work:
            wildcards["experiment"] = folder_name(work.setup.name)
            wildcards["framework"] = folder_name(work.framework.name)
            wildcards["seed"] = str(work.seed)
        return Path(self.patterns[stage].format(**wildcards))

    def _plan_software(self, duty: Duty, environment: Environment | None) -> list[Task]:
        """What must be built before the duty can start. None is the workflow's own environment."""
        if isinstance(duty, Building):
            return []
        if self.site.uses_apptainer:
            return [self._plan_environment(environment or self._workflow)]
        if environment is None or (self.site.uses_pods and not isinstance(duty, Downloading)):
            return []
        wanted = [environment]
        # A local job builds this for itself, but a compute node may have no network.
        if isinstance(duty, Training) and duty.tracking and not self.site.is_local:
            wanted.append(Environment.bundled("tracking"))
        return [self._plan_environment(each) for each in wanted]

    def _plan_environment(self, environment: Environment) -> Task:
        if environment not in self._environments:
            sif = Image(environment).sif if self.site.uses_apptainer else None
            self._environments[environment] = self._add(
                Building(name=environment.name, lock=environment.lock),
                key_of((sif or environment.folder).name),
                f"environment {environment.name}",
                needs=[],
                is_done=sif.exists if sif else lambda: environment.is_built,
            )
        return self._environments[environment]

    def _environment_of(self, setup: Setup, framework: Framework) -> Environment:
        """A job whose node turns out to need the other one builds that for itself."""
        return Environment.of(framework, "gpu" if self.site.expects_gpu(setup) else "cpu")

    def _plan_data(self, setup: Setup, key: str) -> Task:
        dataset, name = setup.dataset, setup.experiment.dataset
        place, needs = f"datasets.{name}", []
        if dataset.is_remote:
            tfds = Environment.bundled("tfds") if dataset.tfds else None
            folder = download_folder(dataset)
            download = self._add(
                Downloading(place=place, dataset=dataset),
                key_of(folder.name),
                f"download {name}",
                [],
                tfds,
                is_done=folder.exists,
            )
            needs.append(download)
        duty = Preparing(place=place, dataset=dataset, folder=self.results.data(key))
        return self._add(duty, key, f"prepare {name}", needs)

    def _plan_backbones(self, setup: Setup) -> list[Task]:
        return [
            self._add(
                Downloading(place=f"models.{setup.experiment.model}", backbone=backbone.kind),
                key_of(HUB_WEIGHTS[backbone.kind].sha256),
                f"download {backbone.kind}",
                needs=[],
                is_done=backbone.file.exists,
            )
            for backbone in pretrained_backbones(setup.model)
            if backbone.local_file is None
        ]

    def _plan_check(self, keyed: list[tuple[Setup, ExperimentKeys]]) -> Task:
        """One job for the whole study, so that no experiment trains while another is wrong."""
        needs: dict[Task, None] = {}
        checked = {}
        for setup, keys in keyed:
            needs[self._plan_data(setup, keys.data)] = None
            if not any(source_name(file) in self.keys.absent for _, file in _files_of(setup)):
                needs |= dict.fromkeys(self._plan_backbones(setup))
                checked[keys.result] = (setup, self.results.data(keys.data))
        code = self.keys.code.digest(stage_modules("check"))
        duty = Checking(experiments=tuple(checked.values()))
        check = self._add(duty, key_of(sorted(checked), code), "check", list(needs))
        check.reads = list(needs)
        return check

    def _plan_parity(self, setup: Setup, keys: ExperimentKeys) -> list[Task]:
        first, *others = self.loaded.frameworks_of(setup)
        if not others:
            return []
        # The lowest seed, so that neither adding nor reordering seeds repeats the check.
        shared = {
            "setup": setup,
            "seed": min(self.study.seeds),
            "data": self.results.data(keys.data),
        }

        def key_for(framework: Framework) -> str:
            code = self.keys.code.digest(stage_modules("parity", framework.backend))
            return key_of(
                keys.parity, shared["seed"], framework.name, framework_key(framework), code
            )

        def add(work: Probing | Comparing, key: str, needs: list[Task]) -> Task:
            environment = self._environment_of(setup, work.framework)
            title = f"parity {setup.name}/{work.framework.name}"
            return self._add(work, key, title, [self._check, *needs], environment)

        probing = Probing.model_validate(shared | {"framework": first, "probe": Path()})
        file = self._stamp("probe", key_for(first), probing)
        probe = add(probing.model_copy(update={"probe": file}), key_for(first), [])
        probe.is_done = file.exists
        gates = []
        for other in others:
            record = self.results.parity(setup.name, other.name)
            own = {"framework": other, "probe": file, "reference": first.name, "record": record}
            gate = add(
                Comparing.model_validate(shared | own), key_of(probe.key, key_for(other)), [probe]
            )
            # A disagreement that was let through with a warning must stop a stricter study.
            if gate.job.stops_on_disagreement and is_stamped(gate.job.stamp):
                gate.redo = ParityRecord.read(record).failure is not None
            gates.append(gate)
        return gates

    def _plan_runs(
        self, setup: Setup, keys: ExperimentKeys, gates: list[Task], position: int
    ) -> None:
        frameworks, data = self.loaded.frameworks_of(setup), self.results.data(keys.data)
        tracking = self.study.tracking
        for (lap, seed), framework in itertools.product(enumerate(self.study.seeds), frameworks):
            run = (setup.name, framework.name, seed)
            files, title = self.results.run(*run), "{}/{}/seed{}".format(*run)
            run_keys = self.keys.run_keys(keys, framework, seed)
            environment = self._environment_of(setup, framework)
            training = Training(
                setup=setup,
                framework=framework,
                seed=seed,
                data=data,
                run=files.folder,
                checkpoints=self.results.checkpoints(*run) / run_keys.trajectory,
                keys=run_keys,
                tracking=tracking if tracking.tensorboard or tracking.wandb else None,
            )
            train = self._add(training, run_keys.result, title, [self._check, *gates], environment)
            evaluating = Evaluating(
                setup=setup,
                framework=framework,
                seed=seed,
                data=data,
                weights=files.model,
                output=files.folder,
            )
            code = self.keys.code.digest(stage_modules("evaluate", framework.backend))
            evaluate = self._add(
                evaluating, key_of(train.key, code), title, [self._check, train], environment
            )
            evaluate.reads = [train]
            # Frameworks take turns, and a different one leads each seed, so that a machine whose
            # speed drifts favours none of them.
            within = (frameworks.index(framework) - lap) % len(frameworks)
            train.turn = evaluate.turn = (
                1 + within + len(self.study.frameworks) * (position + lap * len(self.loaded.setups))
            )

    def _plan_report(self, command: str) -> Task:
        runs = tuple(
            RunId(experiment=setup.name, framework=framework.name, seed=seed)
            for setup in self.loaded.setups
            for framework in self.loaded.frameworks_of(setup)
            for seed in sorted(self.study.seeds)
        )
        index = StudyIndex(
            name=self.study.name, runs=runs, parity=self._parity_pairs, command=command
        )
        needs = self.of_stage("prepare", "parity", "train", "evaluate")
        code = self.keys.code.digest(stage_modules("report"))
        templates = (PACKAGE / "report").rglob("*")
        pages = sorted(
            sha256_of(f) for f in templates if f.is_file() and f.suffix not in (".py", ".pyc")
        )
        key = key_of(sorted(str(task.job.stamp) for task in needs), code, pages)
        report = self._add(Reporting(index=index), key, "report", needs)
        report.reads = needs
        return report


def _files_of(setup: Setup) -> list[tuple[str, Path]]:
    """The local files that an experiment starts from, each with its place in the study."""
    experiment = setup.experiment
    files = [
        (f"{setup.place}.weights", experiment.weights.file if experiment.weights else None),
        (f"{setup.place}.resume_from", experiment.resume_from),
        *((f"models.{experiment.model}", b.local_file) for b in pretrained_backbones(setup.model)),
    ]
    return [(place, file) for place, file in files if file]
