"""Where a dataset's own code runs, and whether what it once prepared still stands."""

from contextlib import suppress
from pathlib import Path

from crosstrain.bundle import import_lock, lock_file
from crosstrain.environments.interpreter import MissingInterpreter
from crosstrain.environments.packages import Packages
from crosstrain.environments.requirements import lock_lines, package_of
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError, naming
from crosstrain.importers.data_reads import DataRecord, changes_in
from crosstrain.launch.job import Placement
from crosstrain.models.frameworks_of import frameworks_of, imports_of
from crosstrain.results.layout import DataFiles, Results
from crosstrain.results.records import Manifest
from crosstrain.scratch import scratch_folder
from crosstrain.stages.prepare_called import CalledJob
from crosstrain.study.datasets import Dataset

_BACKEND_OF = {"keras": "tensorflow", "flax": "jax"}


def called_job(dataset: Dataset, place: str, folder: Path, packages: Packages) -> CalledJob:
    wanted = list(dataset.packages)
    with naming(f"{place}.call"):
        imported = set[str]().union(*imports_of(str(dataset.call), whole_files=True))
        name = _framework_of(dataset)
    if dataset.python:
        return CalledJob(
            place=place, dataset=dataset, folder=folder, name=name, python=dataset.python
        )
    if dataset.lock:
        base = Environment(name, dataset.lock)
        with naming(f"{place}.lock"):
            lock_lines(base.lock)
    else:
        is_tfds = name == "tensorflow" and "tensorflow_datasets" in imported
        base = Environment.bundled(
            "tfds" if is_tfds else (import_lock(name) or lock_file(name)).stem
        )
        # Hugging Face's is the one kind of dataset whose library is in no lock.
        wanted += {"datasets"} & imported - set(map(package_of, wanted))
    # Without its file, the code's framework is unknown, and it cannot run anyway.
    if wanted and all(map(Path.exists, dataset.local_files)):
        with naming(f"{place}.packages"):
            base = Environment(name, packages.lock_with(base, wanted))
    return CalledJob(place=place, dataset=dataset, folder=folder, name=base.name, lock=base.lock)


def _framework_of(dataset: Dataset) -> str:
    """Name the backend, or else `job`, which is the lock with NumPy alone."""
    call = str(dataset.call)
    found = frameworks_of(call) or frameworks_of(call, whole_files=True)
    backends = {_BACKEND_OF.get(each, each) for each in found}
    added = {str(package_of(each)) for each in dataset.packages}
    lacking = {each for each in backends if not any(name.startswith(each) for name in added)}
    if len(lacking) > 1 and not (dataset.lock or dataset.python):
        raise CrosstrainError(
            f"it imports {' and '.join(sorted(backends))}, and an environment has one framework; "
            "add the others to `packages`, or give a `lock` or a `python`"
        )
    return min(lacking or backends, default="job")


def stored_data_stands(job: CalledJob) -> bool:
    files = DataFiles(job.folder)
    if not (record := DataRecord.find(files.record)):
        return False
    changes = changes_in(files, record)
    lacks_code = any(not file.exists() for file in job.dataset.local_files)
    if lacks_code or (changes.absent and record.required == changes.absent_digest):
        return not changes.differs
    if changes.signs_of_a_pull == 2:
        return True
    with suppress(MissingInterpreter):
        return changes.is_unchanged and record.software == job.environment.digest
    # Without its interpreter it cannot run, so only a known change is a reason to try.
    return not (changes.differs or changes.new or changes.has_lost_names)


def prepare_outside_a_study(
    dataset: Dataset, folder: Path, like: Manifest | None, results: Results | None, place: str
) -> None:
    """Run a dataset's code for `evaluate` or `predict`, with any pins that `results` has."""
    with scratch_folder() as scratch:
        job = called_job(dataset, place, folder, Packages(results or Results(scratch), scratch))
        job.model_copy(update={"like": like}).run(Placement())
