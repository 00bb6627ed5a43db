"""A study with the keys of its experiments and runs, which are the same wherever it is planned."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import key_of
from crosstrain.models.model import imported_layers, matching, name_layers
from crosstrain.models.weights import refuse_other_formats
from crosstrain.pipeline.keys import ExperimentKeys, Inputs, experiment_keys
from crosstrain.pipeline.misread import Rereading
from crosstrain.pipeline.planned import RunInputs
from crosstrain.pipeline.sources import Sources, source_name
from crosstrain.pipeline.upstream import RunFinder, Upstream
from crosstrain.results.layout import DataFiles, Results
from crosstrain.results.records import Keys, RunId, Software
from crosstrain.study.loading import LoadedStudy
from crosstrain.study.schema import ExperimentConfig, Framework
from crosstrain.training.specs import starting_files


@dataclass(frozen=True)
class KeyedExperiment:
    config: ExperimentConfig
    upstream: tuple[Upstream, ...]
    inputs: Inputs
    keys: ExperimentKeys
    data: Path
    graph: Path

    def job_fields(self, framework: Framework, seed: int) -> dict[str, Any]:
        """The fields that all of the experiment's worker jobs have."""
        places = {"data": self.data, "graph": self.graph, "results": self.data.parents[1]}
        return {"config": self.config, "framework": framework, "seed": seed, **places}


class KeyedStudy:
    def __init__(self, loaded: LoadedStudy) -> None:
        frameworks = loaded.study.frameworks
        self.loaded = loaded
        self.results = Results.of(loaded.study.name)
        self.sources = Sources(self.results)
        self.rereading = Rereading(self.results, self.sources)
        self.runs = tuple(
            RunId(experiment=config.name, framework=framework.name, seed=seed)
            for config in loaded.configs
            for framework in loaded.frameworks_of(config)
            for seed in sorted(loaded.study.seeds)
        )
        self.parity_pairs = tuple(
            (config.name, framework.name)
            for config in loaded.configs
            for framework in loaded.frameworks_of(config)[1:]
        )
        self.versions: dict[str, str] = {}
        self.software: dict[str, Software] = {}
        self.experiments: dict[str, KeyedExperiment] = {}
        """In order: an experiment comes after those whose runs it starts from."""
        self._configs = {config.name: config for config in loaded.configs}
        self._backends = {framework.name: framework.backend for framework in frameworks}
        self._finder = RunFinder(self.results, self.runs)
        with naming(loaded.file):
            for position, framework in enumerate(frameworks):
                with naming(f"frameworks[{position}].{'python' if framework.python else 'lock'}"):
                    self.versions[framework.name] = self.sources.version(framework)
                    self.software[framework.name] = self.sources.software(framework)
            for config in loaded.configs:
                _check_names(config)
            for config in loaded.configs:
                self._key(config, ())
        self.imports = {
            name: keyed.keys.model
            for name, keyed in self.experiments.items()
            if imported_layers(keyed.config.model)
        }
        """The model's key for each experiment whose model is imported."""
        self.pinned_steps: dict[RunId, set[int]] = {}
        """Other experiments start from a run's checkpoints of these steps."""
        for each in (each for keyed in self.experiments.values() for each in keyed.upstream):
            if each.step is not None:
                self.pinned_steps.setdefault(each.run, set()).add(each.step)

    def run_keys(self, run: RunId) -> Keys:
        keys, name = self.experiments[run.experiment].keys, run.framework
        return keys.of_run(self._backends[name], self.versions[name], run.seed, self.software[name])

    def unsettled(self, experiment: str, framework: str) -> RunInputs | None:
        keyed, imported = self.experiments[experiment], self.imports.get(experiment)
        called = DataFiles(keyed.data).record if keyed.config.dataset.call else None
        if not (keyed.upstream or imported or called):
            return None
        return RunInputs(
            inputs=keyed.inputs,
            upstream=keyed.upstream,
            imported=self.results.import_record(imported) if imported else None,
            called=called,
            version=self.versions[framework],
            software=self.software[framework],
        )

    def lacks_files(self, config: ExperimentConfig) -> bool:
        return any(source_name(file) in self.sources.absent for _, file in starting_files(config))

    def _key(self, config: ExperimentConfig, downstream: tuple[str, ...]) -> None:
        if config.name in self.experiments:
            return
        upstream, files = self._finder.upstream_of(config), {}
        for each in upstream:
            chain = (*downstream, config.name)
            if each.run.experiment in chain:
                circle = " -> ".join((*chain, each.run.experiment))
                raise CrosstrainError(
                    f"{each.place}: experiments start from each other's runs in a cycle: {circle}; "
                    "to use a file as it is, copy it out of the results"
                )
            self._key(self._configs[each.run.experiment], chain)
            files[each.named] = key_of(self.run_keys(each.run).result, each.step)
        for place, file in starting_files(config):
            with naming(place):
                if file not in files:
                    refuse_other_formats(file)
                    files[file] = self.sources.digest(file)
        with naming(f"datasets.{config.experiment.dataset}.{config.dataset.source}"):
            inputs = Inputs(source=self.sources.digest(config.dataset), files=files)
            inputs = self.rereading.corrected(config, inputs)
        keys = experiment_keys(config, inputs)
        data, graph = self.results.data(keys.data), self.results.graph(keys.model)
        self.experiments[config.name] = KeyedExperiment(config, upstream, inputs, keys, data, graph)


def _check_names(config: ExperimentConfig) -> None:
    experiment, model = config.experiment, config.model
    with naming(f"models.{experiment.model}"):
        name_layers(model)
    matching(model, experiment.freeze, f"{config.place}.freeze")
    matching(model, experiment.optimizer.groups, f"{config.place}.optimizer.groups")
    if experiment.weights:
        matching(model, experiment.weights.skip, f"{config.place}.weights.skip")
