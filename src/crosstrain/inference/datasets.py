"""Find or prepare the labelled data that `crosstrain evaluate` scores on."""

import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from crosstrain import events
from crosstrain.data.prepare import prepare
from crosstrain.data.sources import downloads
from crosstrain.data.sources.remote import download_folder
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError, naming
from crosstrain.inference.trained import TrainedModel
from crosstrain.pipeline.planned import JobSpec
from crosstrain.results.records import Manifest
from crosstrain.stages.download import DownloadJob
from crosstrain.study.datasets import Dataset
from crosstrain.study.document import parse_yaml
from crosstrain.study.problems import validate


def own_data(model: TrainedModel, scratch: Path) -> Path:
    if model.prepared_data:
        return model.prepared_data
    dataset = model.setup.dataset
    events.warn("the run's prepared data is not here, so its source is read as it is now")
    try:
        with chdir(model.working_directory):
            _fetch(dataset, scratch)
            manifest = prepare(dataset, scratch / "data")
        found, expected = ((m.classes, m.shape, m.class_counts) for m in (manifest, model.manifest))
        if found != expected:
            raise CrosstrainError("its source has changed, so its test split cannot be found again")
    except CrosstrainError as error:
        raise CrosstrainError(
            f"datasets.{model.setup.experiment.dataset}: {error}\n"
            "To score on other data, give --data."
        ) from None
    return scratch / "data"


def other_data(model: TrainedModel, source: str, scratch: Path) -> Path:
    """`source` is a path, or a dataset as a study would write it."""
    dataset, trained_on = parse_dataset(source), model.setup.dataset
    with naming("--data"):
        _fetch(dataset, scratch)
        if "fit" not in dataset.model_fields_set:
            # Only now: a study could not give it without a size, which here is the manifest's.
            dataset = dataset.model_copy(update={"fit": trained_on.fit})
        manifest = prepare(dataset, scratch / "data", like=model.manifest)
    if _may_hold_training_images(model, dataset, manifest):
        events.warn(
            f"{dataset.path} is among the run's own data, so these scores may include "
            "training images; leave out --data to score on held-out ones"
        )
    return scratch / "data"


def _may_hold_training_images(model: TrainedModel, dataset: Dataset, scored: Manifest) -> bool:
    own = model.setup.dataset.path
    if not (own and dataset.path):
        return False
    is_inside = dataset.path.resolve().is_relative_to((model.working_directory / own).resolve())
    return is_inside and scored.count("test") >= model.manifest.count("train")


def parse_dataset(source: str) -> Dataset:
    path = Path(source)
    if (source.lstrip().startswith("{") or ": " in source) and not os.path.lexists(path):
        return validate(Dataset, parse_yaml(source, "--data"), "--data")
    kind = {".npz": "npz", ".csv": "csv"}.get(path.suffix.lower(), "folder")
    if path.is_dir():
        kind = "idx" if any(path.glob("*idx?[-._]ubyte*")) else "folder"
    return validate(Dataset, {kind: source}, "--data")


def _fetch(dataset: Dataset, scratch: Path) -> None:
    if dataset.url:
        downloads.fetch(dataset)
    elif dataset.tfds and not download_folder(dataset).exists():
        _fetch_with_tfds(dataset, scratch)


def _fetch_with_tfds(dataset: Dataset, scratch: Path) -> None:
    """Run the workflow's own download job, since TFDS has an environment to itself."""
    if dataset.manual_dir:
        dataset = dataset.model_copy(update={"manual_dir": dataset.manual_dir.absolute()})
    job = JobSpec(
        job=DownloadJob(place=f"TFDS: {dataset.tfds}", dataset=dataset),
        title="download",
        stamp=scratch / "download-tfds.key",
        results=scratch,
        study_file=Path("TFDS"),
    )
    (scratch / "job.json").write_text(job.model_dump_json(exclude_none=True), encoding="utf-8")
    environment = Environment.bundled("tfds")
    environment.build()
    command = [*environment.command, "stage", "job.json"]
    if subprocess.run(command, cwd=scratch, stdout=sys.stderr, check=False).returncode:
        raise CrosstrainError(f"tfds: {dataset.tfds} could not be fetched")
