"""Find or prepare the labelled data that `crosstrain evaluate` scores on."""

import os
from contextlib import chdir, nullcontext
from pathlib import Path
from typing import Any

from crosstrain import events
from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import read_manifest
from crosstrain.data.sources import downloads
from crosstrain.data.sources.masks import find_masks
from crosstrain.data.sources.naming import has_idx_files
from crosstrain.data.sources.remote import download_folder
from crosstrain.data.sources.tables.shards import TABLE_SUFFIXES
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import write_atomically
from crosstrain.graph.graph import INPUTS, LABELS
from crosstrain.inference.fields import ARRAYS, arrange_as_trained, prepare_arrays
from crosstrain.inference.trained import TrainedModel
from crosstrain.models.calls import CALL
from crosstrain.pipeline.commands import run_here
from crosstrain.pipeline.own_data import prepare_outside_a_study
from crosstrain.pipeline.planned import JobSpec
from crosstrain.results.records import Manifest
from crosstrain.stages.download import DownloadJob
from crosstrain.study.datasets import TABLES, Dataset
from crosstrain.study.document import parse_yaml
from crosstrain.study.problems import validate

_INHERITED: dict[str, Any] = {
    "columns": {"path", "image", "text", "features", "categories", "label"},
    **dict.fromkeys(("context", "max_tokens", "fields", "pad", "ignore"), True),
    **dict.fromkeys(("packages", "lock", "python"), True),
}


def own_data(model: TrainedModel, scratch: Path) -> Path:
    dataset, folder = model.config.dataset, model.prepared_data or scratch / "data"
    try:
        if not model.prepared_data:
            events.warn("the run's prepared data is not here, so its source is read as it is now")
            with chdir(model.working_directory):
                _prepare(model, dataset, folder, None)
        if dataset.call or not model.prepared_data:
            found, expected = (
                (m.classes, m.shape, m.class_counts, m.floats, m.fields, m.digest)
                for m in (read_manifest(folder, model.config), model.manifest)
            )
            if found != expected:
                raise CrosstrainError(
                    "its source has changed, so its test split cannot be found again"
                )
    except CrosstrainError as error:
        raise CrosstrainError(
            f"datasets.{model.config.experiment.dataset}: {error}\n"
            "To score on other data, give --data."
        ) from None
    return folder


def other_data(
    model: TrainedModel,
    source: str,
    scratch: Path,
    like: Manifest | None = None,
    place: str = "--data",
) -> Path:
    """Prepare a test split. `source` is a path, a call, or a dataset as a study would write it."""
    folder, like = scratch / "data", like or _as_scored(model)
    if like.fields and Path(source).suffix.lower() in ARRAYS:
        prepare_arrays(model, Path(source), folder, like)
    else:
        dataset = parse_dataset(source, model.located(model.config.dataset), place)
        # A call's errors name it.
        with nullcontext() if dataset.call else naming(place):
            _prepare(model, dataset, folder, like)
        if _may_hold_training_images(model, dataset, read_manifest(folder)):
            events.warn(
                f"{dataset.path} is among the run's own data, so these scores may include "
                "training examples; leave out --data to score on held-out ones"
            )
    if like.fields:
        with naming(place):
            arrange_as_trained(folder, like)
    return folder


def _as_scored(model: TrainedModel) -> Manifest:
    """Under the user's own loss, a field may have the label's role and never be read."""
    read = {INPUTS, *model.graph.fields, *([LABELS] if model.objective.built_in else [])}
    roles = {role: name for role, name in model.manifest.roles.items() if role in read}
    return model.manifest.model_copy(update={"roles": roles})


def _prepare(model: TrainedModel, dataset: Dataset, folder: Path, like: Manifest | None) -> None:
    if dataset.call:
        prepare_outside_a_study(dataset, folder, like, model.results, dataset.call)
        return
    _fetch(dataset, folder.parent)
    # Only now: a study could not give `fit` without a size, which here is the manifest's.
    kept = {"fit", "pixel_range", "background"} - dataset.model_fields_set
    dataset = dataset.model_copy(update={key: getattr(model.config.dataset, key) for key in kept})
    prepare(dataset, folder, like=like, **_as_trained(model))


def _as_trained(model: TrainedModel) -> dict[str, Any]:
    tokenizer = model.tokenizer if model.manifest.vocabulary else None
    return {"tokenizer": tokenizer, "objective": model.config.objective}


def _may_hold_training_images(model: TrainedModel, dataset: Dataset, scored: Manifest) -> bool:
    own = model.config.dataset.path
    if not (own and dataset.path):
        return False
    is_inside = dataset.path.resolve().is_relative_to((model.working_directory / own).resolve())
    return is_inside and scored.count("test") >= model.manifest.count("train")


def is_described(source: str) -> bool:
    """Tell a dataset that is written out as in a study from a path."""
    return (source.lstrip().startswith("{") or ": " in source) and not os.path.lexists(source)


def parse_dataset(source: str, trained_on: Dataset | None = None, place: str = "--data") -> Dataset:
    """What the source leaves out is as in training: a table's columns, a length, the padding."""
    path = Path(source)
    if is_described(source):
        written = parse_yaml(source, place)
    elif CALL.fullmatch(source) and not os.path.lexists(path):
        written = {"call": source}
    elif trained_on and trained_on.masks and (found := find_masks(path)):
        written = found
    elif path.is_dir():
        written = {"idx" if has_idx_files(path) else "folder": source}
    else:
        usual = "text" if trained_on and trained_on.text else "folder"
        written = {({".npz": "npz"} | TABLE_SUFFIXES).get(path.suffix.lower(), usual): source}
    if trained_on and isinstance(written, dict):
        alike = TABLES if trained_on.source in TABLES else [trained_on.source]
        if not written.keys().isdisjoint(alike):
            inherited = trained_on.model_dump(include=_INHERITED, exclude_defaults=True)
            if written.keys() & {"lock", "python"}:
                inherited = {k: v for k, v in inherited.items() if k in ("pad", "ignore")}
            if trained_on.masks and "masks" not in written:
                inherited = {}
            if written.get("call", "") == trained_on.call:
                inherited["args"] = trained_on.args
            written = inherited | written
    dataset = validate(Dataset, written, place)
    if trained_on and _kind_of(dataset) != _kind_of(trained_on):
        raise CrosstrainError(f"{place}: the model was trained on {_kind_of(trained_on)}")
    return dataset


def _kind_of(dataset: Dataset) -> str:
    if dataset.has_fields:
        return "named fields; give an .npz with their names, or FILE.py:NAME"
    if dataset.masks:
        return "images with masks; give a folder with both, or '{folder: IMAGES, masks: MASKS}'"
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
