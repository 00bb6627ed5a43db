"""Plan the timing stage: who contends, who is compared with whom, and who can share a machine."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from crosstrain.files import key_of
from crosstrain.machine.gpus import visible_gpus
from crosstrain.models.model import imported_layers
from crosstrain.models.pretrained import pretrained_backbones
from crosstrain.pipeline.dag import Dag
from crosstrain.pipeline.imports import source_framework
from crosstrain.pipeline.keys import speed_key
from crosstrain.pipeline.sources import interpreter_name, source_name
from crosstrain.results.records import ORIGINAL, RunId, TimingIndex
from crosstrain.results.stamps import read_stamp
from crosstrain.study.baselines import baselines, fewest_workers
from crosstrain.study.experiments import Execution
from crosstrain.study.schema import ExperimentConfig, Framework, TimingOptions
from crosstrain.timing.contender import ContenderJob
from crosstrain.timing.job import TimingJob

Name = tuple[str, str]
"""An experiment and a framework."""


class TimingPlan:
    def __init__(self, dag: Dag, is_fresh: bool) -> None:
        self._dag, self._study, self._is_fresh = dag, dag.study, is_fresh
        self._loaded = loaded = dag.study.loaded
        self._contenders: dict[Name, ContenderJob] = {}
        self._stock: dict[Name, ContenderJob] = {}
        self._untimed: dict[str, str] = {}
        self._options = loaded.study.timing or TimingOptions()
        for config in loaded.configs if loaded.study.timing else ():
            if why := _why_untimed(config):
                self._untimed[config.name] = why
                continue
            frameworks = loaded.frameworks_of(config)
            is_tuned = config.experiment.execution.preset == "tuned"
            for framework in frameworks:
                self._contenders[config.name, framework.name] = self._contender(config, framework)
                if is_tuned and len(frameworks) > 1 and not loaded.study.benchmark:
                    self._stock[config.name, framework.name] = self._stock_twin(config, framework)
            if _has_plain_loop(config):
                self._contenders.setdefault((config.name, ORIGINAL), self._original(config))

    @property
    def index(self) -> TimingIndex | None:
        index = TimingIndex(
            options=self._options,
            contenders=_keys_by_name(self._contenders),
            stock=_keys_by_name(self._stock),
            untimed=self._untimed,
        )
        return index if self._loaded.study.timing else None

    def jobs(self) -> Iterator[tuple[str, TimingJob]]:
        """Yield a key and a job for each kind of machine that the contenders need."""
        first: dict[str, ContenderJob] = {}
        for job in (*self._contenders.values(), *self._stock.values()):
            first.setdefault(job.key, job)
        by_machine: dict[object, dict[str, dict[str, float]]] = defaultdict(dict)
        for contrast in self._contrasts():
            machines = {self._machine(first[key]) for key in contrast}
            if len(machines) == 1 and all(self._can_run(first[key]) for key in contrast):
                by_machine[machines.pop()][key_of(sorted(contrast))] = contrast
        share = 1 / max(1, len(by_machine))
        for contrasts in (list(each.values()) for each in by_machine.values()):
            key, whole = self._job(contrasts, first, share)
            twins = {each.key for each in whole.members if each.is_stock_twin}
            own = [each for each in contrasts if twins.isdisjoint(each)]
            added = [each for each in contrasts if twins.issuperset(each)]
            rest = (each for each in contrasts if each not in (*own, *added))
            can_part = own and added and all(any(first[k].is_original for k in c) for c in rest)
            if can_part and not self._is_fresh and whole.lacks_only_stock():
                # Those rounds are right, and may be another machine's, so they are kept.
                yield from (self._job(each, first, share) for each in (own, added))
            else:
                yield key, whole

    def _job(
        self, contrasts: Sequence[dict[str, float]], jobs: dict[str, ContenderJob], share: float
    ) -> tuple[str, TimingJob]:
        keys = {key for contrast in contrasts for key in contrast}
        key = key_of(sorted(keys), self._options.model_dump())
        return key, TimingJob(
            members=tuple(job for each, job in jobs.items() if each in keys),
            contrasts=tuple(contrasts),
            options=self._options,
            budget_share=share,
            one_image=self._dag.deployment.uses_pods,
            record=self._study.results.timing(key),
            results=self._study.results.folder,
        )

    def _contender(self, config: ExperimentConfig, framework: Framework) -> ContenderJob:
        keyed, version = (
            self._study.experiments[config.name],
            self._study.sources.version(framework),
        )
        if keyed.upstream or self._study.lacks_files(config):
            # Other weights take the same time, and these may not exist yet.
            config = config.changed(weights=None)
        return ContenderJob(
            key=key_of(
                speed_key(config, keyed.keys.data), framework.name, framework.backend, version
            ),
            **keyed.job_fields(framework, min(self._loaded.study.seeds))
            | {"config": config.changed(resume_from=None)},
        )

    def _stock_twin(self, config: ExperimentConfig, framework: Framework) -> ContenderJob:
        """Make the `stock` contender. A `stock` experiment that is alike shares its key."""
        execution = config.experiment.execution.model_copy(update={"preset": "stock"})
        job = self._contender(config.changed(execution=execution), framework)
        return job.model_copy(update={"is_stock_twin": True})

    def _original(self, config: ExperimentConfig) -> ContenderJob:
        kept = {"threads", "device", "deterministic", "resources"}
        own = config.experiment.execution.model_dump(include=kept)
        plain = config.changed(execution=Execution(preset="stock", **own))
        job = self._contender(plain, source_framework(config, self._study.sources.packages))
        return job.model_copy(update={"key": key_of(job.key, ORIGINAL), "is_original": True})

    def _contrasts(self) -> Iterator[dict[str, float]]:
        study, keys = self._loaded.study, {name: job.key for name, job in self._contenders.items()}
        if study.benchmark:
            # A score is a mean over the workloads, and stands with nothing to be set against.
            for framework in study.frameworks:
                own = {key for (_, name), key in keys.items() if name == framework.name}
                yield from [dict.fromkeys(sorted(own), 1 / len(own))] if own else ()
            return
        # Runs from before this stage existed may be another machine's, so only asking times them.
        is_asked = "timing" in study.model_fields_set
        for pair in self._pairs():
            if not (keys.keys() >= set(pair) and keys[pair[0]] != keys[pair[1]]):
                continue
            cached = {self._contenders[name].config.experiment.cache_features for name in pair}
            if len(cached) == 1 and (is_asked or not all(map(self._predates_timing, pair))):
                yield {keys[pair[0]]: 1, keys[pair[1]]: -1}
                if pair[0][0] == pair[1][0] and pair[0] in self._stock:
                    # The second may be the original, which has no presets.
                    second = self._stock.get(pair[1], self._contenders[pair[1]])
                    yield {self._stock[pair[0]].key: 1, second.key: -1}

    def _pairs(self) -> Iterator[tuple[Name, Name]]:
        loaded = self._loaded
        for _, names in itertools.groupby(self._contenders, lambda name: name[0]):
            yield from itertools.combinations(names, 2)
        data = {name: keyed.keys.data for name, keyed in self._study.experiments.items()}
        for framework in loaded.study.frameworks:
            configs = [each for each in loaded.configs if framework in loaded.frameworks_of(each)]
            for name, base in (*baselines(configs, loaded.parents, data), *fewest_workers(configs)):
                yield (name, framework.name), (base, framework.name)

    def _machine(self, job: ContenderJob) -> object:
        """A GPU's machine has a processor too, but a pod holds one image."""
        resources = tuple(sorted(job.config.experiment.execution.resources.items()))
        if not self._dag.deployment.uses_pods:
            return resources
        return resources, self._dag.environment_of(job.config, job.framework)

    def _can_run(self, job: ContenderJob) -> bool:
        """A collaborator may lack the files, the interpreter or the GPU that a contender needs."""
        wants_gpu = job.config.experiment.execution.device == "gpu"
        if job.is_stock_twin and wants_gpu and self._dag.deployment.is_local and not visible_gpus():
            return False
        model = job.config.model
        files = [each.local_file for each in pretrained_backbones(model)]
        if job.is_original:
            files += [file for _, file in job.config.code_files]
        names = {interpreter_name(job.framework), *(source_name(f) for f in files if f)}
        return names.isdisjoint(self._study.sources.absent)

    def _predates_timing(self, name: Name) -> bool:
        """Say whether its runs all stand as version 0.1 left them, which took no rounds."""
        (experiment, framework), seeds = name, self._loaded.study.seeds
        runs = (RunId(experiment=experiment, framework=framework, seed=seed) for seed in seeds)
        jobs = [self._dag.training[run] for run in runs if run in self._dag.training]
        stamps = (read_stamp(planned.spec.stamp) for planned in jobs)
        is_old = bool(jobs) and all(stamp and stamp.numerics == 1 for stamp in stamps)
        return is_old and not self._is_fresh and not any(planned.is_pending for planned in jobs)


def _keys_by_name(jobs: dict[Name, ContenderJob]) -> dict[str, dict[str, str]]:
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for (experiment, framework), job in jobs.items():
        keys[experiment][framework] = job.key
    return keys


def _why_untimed(config: ExperimentConfig) -> str | None:
    experiment = config.experiment
    if experiment.distribute.launcher != "local":
        return "its workers run on several machines"
    if experiment.distribute.strategy != "all_reduce":
        return "its workers take their steps asynchronously"
    return "it does not train" if 0 in (experiment.epochs, experiment.max_steps) else None


def _has_plain_loop(config: ExperimentConfig) -> bool:
    """Say whether a plain loop round the original would do the same work as the experiment."""
    experiment = config.experiment
    is_plain = experiment.precision in ("float32", "tf32") and experiment.distribute.workers == 1
    is_whole = experiment.micro_batches == 1 and not experiment.cache_features
    return is_plain and is_whole and len(imported_layers(config.model)) == 1
