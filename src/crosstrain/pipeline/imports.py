"""Where an imported model's own code runs, and what it needs there."""

from crosstrain.bundle import import_lock
from crosstrain.environments.packages import Packages
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError, naming
from crosstrain.importers.reads import path_of
from crosstrain.models.model import imported_layers
from crosstrain.results.layout import ModelFiles
from crosstrain.results.records import ImportRecord
from crosstrain.stages.audit import AuditJob
from crosstrain.study.experiments import Distribute, Execution
from crosstrain.study.schema import ExperimentConfig, Framework
from crosstrain.wording import listed


def source_framework(config: ExperimentConfig, packages: Packages | None = None) -> Framework:
    """Name the framework and the environment that a model's imported layers are written for.

    The layers' `packages` are added only if the study's pins are given.
    """
    wanted = {(e.backend, e.lock, e.python) for e in imported_layers(config.model).values()}
    if len(wanted) > 1:
        raise CrosstrainError(
            "its imported layers are read in one process, so they must share one framework, and "
            "one `lock` or `python`"
        )
    backend, lock, python = wanted.pop()
    lock = lock or (None if python else import_lock(backend))
    framework = Framework(name=backend, backend=backend, lock=lock, python=python)
    added = [name for each in imported_layers(config.model).values() for name in each.packages]
    if not (added and packages):
        return framework
    with naming("packages"):
        lock = packages.lock_with(Environment.of(framework), added)
    return framework.model_copy(update={"lock": lock})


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
