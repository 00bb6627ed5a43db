"""Where an imported model's own code runs, and what it needs there."""

from crosstrain.bundle import import_lock
from crosstrain.errors import CrosstrainError
from crosstrain.importers.reads import path_of
from crosstrain.models.model import imported_layers
from crosstrain.results.layout import ModelFiles
from crosstrain.results.records import ImportRecord
from crosstrain.stages.audit import AuditJob
from crosstrain.study.experiments import Distribute, Execution
from crosstrain.study.schema import ExperimentConfig, Framework
from crosstrain.wording import listed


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
    return config.changed(execution=execution, distribute=Distribute(), precision="float32")


def refuse_absent_reads(job: AuditJob) -> None:
    """Stop before a run trains if its audit could not make the original."""
    record = ImportRecord.find(ModelFiles(job.graph.parent).record)
    required = record.reads.required if record else ()
    if absent := [name for name in required if not path_of(name).exists()]:
        raise CrosstrainError(
            f"models.{job.config.experiment.model}: its code reads {listed(absent)}, and a run's "
            "audit needs that code to work; put back what is missing"
        )
