"""Plan the model stage of a model with imported layers."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from crosstrain.bundle import import_lock
from crosstrain.errors import CrosstrainError, naming
from crosstrain.importers.proof.rehearsal import Batching
from crosstrain.importers.reads import changes_since, path_of
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.code import stage_modules
from crosstrain.pipeline.keys import ExperimentKeys, key_of
from crosstrain.pipeline.pins import pins_of
from crosstrain.pipeline.sources import Sources
from crosstrain.pipeline.stamps import find_stamp
from crosstrain.results.layout import ModelFiles, Results
from crosstrain.results.records import ImportRecord
from crosstrain.stages.audit import AuditJob
from crosstrain.stages.download import DownloadJob
from crosstrain.stages.importing import ImportingJob
from crosstrain.study.experiments import Distribute, Execution
from crosstrain.study.schema import ExperimentConfig, Framework
from crosstrain.wording import listed

if TYPE_CHECKING:  # A job's image has no YAML parser.
    from crosstrain.study.loading import LoadedStudy


def source_framework(config: ExperimentConfig) -> Framework:
    """Name the framework and the environment that a model's imported layers are written for."""
    wanted = {(e.backend, e.lock, e.python) for e in imported_layers(config.model).values()}
    if len(wanted) > 1:
        raise CrosstrainError(
            "its imported layers are read in one process, so they must share one framework, and "
            "one `lock` or `python`"
        )
    backend, lock, python = wanted.pop()
    lock = lock or (None if python else import_lock(backend))
    return Framework(name=backend, backend=backend, lock=lock, python=python)


def on_one_cpu(config: ExperimentConfig) -> ExperimentConfig:
    """The experiment's own way of running is for training, and its framework may refuse it."""
    execution = Execution(preset="stock", device="cpu")
    changes = {"execution": execution, "distribute": Distribute(), "precision": "float32"}
    return config.model_copy(update={"experiment": config.experiment.model_copy(update=changes)})


class ImportPlan:
    def __init__(
        self,
        loaded: "LoadedStudy",
        config: ExperimentConfig,
        results: Results,
        keys: ExperimentKeys,
        sources: Sources,
        sharing: Iterable[ExperimentConfig],
    ) -> None:
        """`sharing` holds all the experiments that take this import."""
        place, layers = f"models.{config.experiment.model}", imported_layers(config.model)
        self._sources, self._record = sources, None
        with suppress(CrosstrainError):
            self._record = ImportRecord.read(results.import_record(keys.model))
        seeds = tuple(sorted(loaded.study.seeds))
        with naming(place):
            framework = source_framework(config)
            named = [sources.digest(file) for layer in layers.values() for file in layer.files]
            software = sources.software(framework).lock
        self._named = {file for layer in layers.values() for file in layer.files}
        shared = (each.experiment for each in sharing)
        batchings = tuple(sorted({*map(Batching.of, shared)}, key=repr))
        code = sources.code.digest(stage_modules("importing", framework.backend))
        self.content = key_of(keys.model, named, seeds, code, software, repr(batchings))
        pins = pins_of(results, config, keys.data)
        self.job = ImportingJob(
            study_file=loaded.file,
            config=on_one_cpu(config),
            framework=framework,
            seed=seeds[0],
            seeds=seeds,
            pins=pins,
            data=results.data(keys.data),
            graph=results.graph(keys.model),
            batchings=batchings,
            key=self.content,
        )
        self.downloads = [
            (
                DownloadJob(place=f"{loaded.file}: {place}", hub_model=model, pin=pins.get(name)),
                model,
            )
            for name, layer in layers.items()
            if (model := layer.hub_model)
        ]

    def is_done(self, stamp: Path) -> bool:
        """Only the last import knows what else the user's code read."""
        if not (self._record and find_stamp(stamp, self.content)):
            return False
        _, differs, absent = changes_since(self._record, self._sources.unrecorded_digest)
        if not self._named.isdisjoint(absent.values()):
            # It cannot run without the files that the study names, so its record stands in.
            return True
        return not differs and absent.keys() <= {*self._record.reads.required}


def refuse_absent_reads(job: AuditJob) -> None:
    """Stop before a run trains if its audit could not make the original."""
    file = ModelFiles(job.graph.parent).record
    try:
        required = ImportRecord.read(file).reads.required
    except CrosstrainError:
        return
    if absent := [name for name in required if not path_of(name).exists()]:
        raise CrosstrainError(
            f"models.{job.config.experiment.model}: its code reads {listed(absent)}, and a run's "
            "audit needs that code to work; put back what is missing"
        )
