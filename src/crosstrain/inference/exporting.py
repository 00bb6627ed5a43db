"""Write a trained model in its framework's own format, with a description beside it."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from crosstrain.data.prepared import MANIFEST
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.files import explaining_full_disk, remove
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import OUTPUTS, Input
from crosstrain.graph.operations import BATCH
from crosstrain.inference.launching import Launch, run_quietly
from crosstrain.inference.trained import TrainedModel
from crosstrain.launch.job import Placement
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.imports import source_framework
from crosstrain.results.records import Record, Stored, Vocabulary
from crosstrain.stages.export import LABELS_FILE, ExportJob, Format, OnnxJob
from crosstrain.study.schema import BackendName, Framework

DESCRIPTION = "export.json"


class InputForm(Record):
    name: str = "inputs"
    dtype: str
    shape: tuple[int | None, ...]
    """None stands for the batch's size."""
    fit: str | None
    """How the training's images were brought to that shape. None for other data."""


class ExportRecord(Stored):
    framework: BackendName
    format: Format = "native"
    classes: tuple[str, ...]
    targets: tuple[str, ...] = ()
    vocabulary: Vocabulary | None = None
    input: InputForm
    outputs: tuple[str, ...] = ("logits", "probabilities")
    files: tuple[str, ...]
    """The files that the framework wrote beside this one."""


def export(
    model: TrainedModel,
    framework: BackendName,
    folder: Path,
    python: Path | None = None,
    format: Format = "native",
) -> None:
    earlier = _earlier_export(folder)
    with Launch().scratch_folder() as scratch, explaining_full_disk(folder):
        model.manifest.write(scratch / MANIFEST)
        draft, fields = scratch / "export", dict[str, Any](format=format)
        if format == "original":
            source = _source_of(model, python)
            framework = source.backend
            fields |= {"framework": source, "folder": model.working_directory, "pins": model.pins}
        launch = Launch(framework, "cpu", preset="stock", python=python)
        job = launch.perform(ExportJob, model, scratch, output=draft, **fields)
        if format == "onnx":
            placement = Placement(environment=Environment.bundled("onnx"))
            run_quietly(OnnxJob.model_validate(dict(job)), placement)
        if model.manifest.vocabulary:
            model.tokenizer.save(draft)
        classes = model.manifest.classes
        if (labels := scratch / LABELS_FILE).exists():
            classes = tuple(json.loads(labels.read_bytes()))
        served = Builder()
        given = served.declare(Input(OUTPUTS, (BATCH, *model.graph.out_shape), "float", "features"))
        description = ExportRecord(
            framework=framework,
            format=format,
            classes=classes,
            input=InputForm(
                dtype=model.manifest.dtype,
                shape=(None, *model.manifest.shape),
                fit=model.config.dataset.fit if model.manifest.has_images else None,
            ),
            targets=model.manifest.targets,
            vocabulary=model.manifest.vocabulary,
            outputs=tuple(model.objective.build_served(served, given)),
            files=tuple(sorted(path.name for path in draft.iterdir())),
        )
        for path in earlier:
            remove(path)
        # First, so that an export that is cut short can be replaced like any other.
        description.write(folder / DESCRIPTION)
        for name in description.files:
            shutil.move(draft / name, folder / name)


def _source_of(model: TrainedModel, python: Path | None) -> Framework:
    """Return the framework that the model was written in."""
    if not imported_layers(model.config.model):
        raise CrosstrainError("--original: this run's model has no imported layer")
    if model.audit_failure:
        raise CrosstrainError(
            "--original: this run failed its audit, so its weights would compute something else "
            "in the original; export it without that option"
        )
    source = source_framework(model.config)
    if python:
        return source.model_copy(update={"lock": None, "python": python})
    own = {"lock": source.lock, "python": source.python}
    moved = {key: model.working_directory / path for key, path in own.items() if path}
    # A bare name is an interpreter on PATH.
    return source.model_copy(update={key: path for key, path in moved.items() if path.exists()})


def _earlier_export(folder: Path) -> list[Path]:
    """List an earlier export's files, and fail if the folder holds anything else."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise CrosstrainError(f"{folder}: is a file, and an export is a folder; choose another")
    present, known = sorted(folder.iterdir()), set()
    if (folder / DESCRIPTION).exists():
        with suppress(CrosstrainError):
            known = {DESCRIPTION, *ExportRecord.read(folder / DESCRIPTION).files}
    if foreign := [path.name for path in present if path.name not in known]:
        raise CrosstrainError(
            f"{folder}: holds {foreign[0]}, which is no part of an earlier export; choose another "
            "folder with --output"
        )
    return present
