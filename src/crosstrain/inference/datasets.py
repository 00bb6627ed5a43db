"""Find or prepare the labelled data that `crosstrain evaluate` scores on."""

import os
from contextlib import chdir
from pathlib import Path
from typing import Any

from crosstrain import events
from crosstrain.data.prepare import prepare
from crosstrain.data.sources import downloads
from crosstrain.data.sources.naming import has_idx_files
from crosstrain.data.sources.remote import download_folder
from crosstrain.data.sources.tables.shards import TABLE_SUFFIXES
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import write_atomically
from crosstrain.inference.trained import TrainedModel
from crosstrain.pipeline.commands import run_here
from crosstrain.pipeline.planned import JobSpec
from crosstrain.results.records import Manifest
from crosstrain.stages.download import DownloadJob
from crosstrain.study.datasets import TABLES, Dataset
from crosstrain.study.document import parse_yaml
from crosstrain.study.problems import validate

_INHERITED: dict[str, Any] = {
    "columns": {"path", "image", "text", "features", "label"},
    "context": True,
    "max_tokens": True,
}


def own_data(model: TrainedModel, scratch: Path) -> Path:
    if model.prepared_data:
        return model.prepared_data
    dataset = model.config.dataset
    events.warn("the run's prepared data is not here, so its source is read as it is now")
    try:
        with chdir(model.working_directory):
            _fetch(dataset, scratch)
            manifest = prepare(dataset, scratch / "data", **_as_trained(model))
        found, expected = (
            (m.classes, m.shape, m.class_counts, m.floats) for m in (manifest, model.manifest)
        )
        if found != expected:
            raise CrosstrainError("its source has changed, so its test split cannot be found again")
    except CrosstrainError as error:
        raise CrosstrainError(
            f"datasets.{model.config.experiment.dataset}: {error}\n"
            "To score on other data, give --data."
        ) from None
    return scratch / "data"


def other_data(model: TrainedModel, source: str, scratch: Path) -> Path:
    """`source` is a path, or a dataset as a study would write it."""
    dataset = parse_dataset(source, trained_on := model.config.dataset)
    with naming("--data"):
        _fetch(dataset, scratch)
        # Only now: a study could not give `fit` without a size, which here is the manifest's.
        kept = {"fit", "pixel_range", "background"} - dataset.model_fields_set
        dataset = dataset.model_copy(update={key: getattr(trained_on, key) for key in kept})
        manifest = prepare(dataset, scratch / "data", like=model.manifest, **_as_trained(model))
    if _may_hold_training_images(model, dataset, manifest):
        events.warn(
            f"{dataset.path} is among the run's own data, so these scores may include "
            "training examples; leave out --data to score on held-out ones"
        )
    return scratch / "data"


def _as_trained(model: TrainedModel) -> dict[str, Any]:
    tokenizer = model.tokenizer if model.manifest.vocabulary else None
    return {"tokenizer": tokenizer, "objective": model.config.objective}


def _may_hold_training_images(model: TrainedModel, dataset: Dataset, scored: Manifest) -> bool:
    own = model.config.dataset.path
    if not (own and dataset.path):
        return False
    is_inside = dataset.path.resolve().is_relative_to((model.working_directory / own).resolve())
    return is_inside and scored.count("test") >= model.manifest.count("train")


def parse_dataset(source: str, trained_on: Dataset | None = None) -> Dataset:
    """A table has the training data's columns unless it names others, and text its length."""
    path = Path(source)
    if (source.lstrip().startswith("{") or ": " in source) and not os.path.lexists(path):
        written = parse_yaml(source, "--data")
    elif path.is_dir():
        written = {"idx" if has_idx_files(path) else "folder": source}
    else:
        usual = "text" if trained_on and trained_on.text else "folder"
        written = {({".npz": "npz"} | TABLE_SUFFIXES).get(path.suffix.lower(), usual): source}
    if trained_on and isinstance(written, dict):
        alike = TABLES if trained_on.source in TABLES else [trained_on.source]
        if not written.keys().isdisjoint(alike):
            written = trained_on.model_dump(include=_INHERITED, exclude_defaults=True) | written
    dataset = validate(Dataset, written, "--data")
    if trained_on and _kind_of(dataset) != _kind_of(trained_on):
        raise CrosstrainError(f"--data: the model was trained on {_kind_of(trained_on)}")
    return dataset


def _kind_of(dataset: Dataset) -> str:
    if dataset.text:
        return f"running text, with a context of {dataset.context}"
    return "a table of texts" if dataset.has_tokens else "images or feature vectors"


def _fetch(dataset: Dataset, scratch: Path) -> None:
    for part in dataset.parts.values():
        if part.url:
            downloads.fetch(part)
    if not dataset.tfds or download_folder(dataset).exists():
        return
    # By the workflow's own download job, since TFDS has an environment to itself.
    if dataset.manual_dir:
        dataset = dataset.model_copy(update={"manual_dir": dataset.manual_dir.absolute()})
    job = DownloadJob(place=f"TFDS: {dataset.tfds}", dataset=dataset)
    spec = JobSpec(job=job, title="download", stamp=Path("download.stamp"), study_file=Path("TFDS"))
    with chdir(scratch):
        write_atomically(file := Path("job.json"), spec.model_dump_json(exclude_none=True))
        Environment.bundled("tfds").build()
        if not run_here(file, job):
            raise CrosstrainError(f"tfds: {dataset.tfds} could not be fetched")
