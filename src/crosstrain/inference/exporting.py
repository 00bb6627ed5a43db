"""Write a trained model in its framework's own format, with a description beside it."""

import json
import shutil
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from crosstrain.data.prepared import MANIFEST, TOKENIZER, open_split, read_manifest
from crosstrain.data.roles import graph_input
from crosstrain.environments.packages import Packages
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.exporters.preprocessing import served_dtype
from crosstrain.exporters.signature import Names, input_names
from crosstrain.files import explaining_full_disk, remove
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, PADDING, TOKEN_TYPES, Input
from crosstrain.inference.launching import Launch, run_quietly
from crosstrain.inference.trained import TrainedModel
from crosstrain.launch.job import Placement
from crosstrain.models.hub_model import TOKENIZER_SETTINGS
from crosstrain.models.model import imported_layers, name_layers
from crosstrain.pipeline.imports import source_framework
from crosstrain.results.layout import Results
from crosstrain.results.records import Record, Stored, TableEncoding, Vocabulary
from crosstrain.stages.export import ExportJob, OnnxJob, served_outputs
from crosstrain.stages.export_original import (
    LABELS_FILE,
    TOKENIZER_FOLDER,
    HuggingFaceJob,
    OriginalJob,
    own_imports,
)
from crosstrain.stages.predict import inputs_file
from crosstrain.stages.restored import for_prediction
from crosstrain.study.experiments import ObjectiveName
from crosstrain.study.schema import BackendName, Framework
from crosstrain.wording import listed

DESCRIPTION = "export.json"
Format = Literal["native", "onnx", "original", "huggingface"]
_TRIAL_EXAMPLES = 3
_Shape = tuple[int | None, ...]
"""None stands for the batch's size."""


class InputForm(Record):
    name: str = "inputs"
    dtype: str
    shape: _Shape
    fit: str | None
    """How the training's images were brought to that shape. None for other data."""


class FieldForm(InputForm):
    field: str | None = None
    """Its name in a dataset of named fields."""
    pad: float | None = None
    """The value that fills the end of a shorter example."""


class ExportRecord(Stored):
    framework: BackendName
    format: Format = "native"
    objective: ObjectiveName | None = None
    classes: tuple[str, ...]
    targets: tuple[str, ...] = ()
    vocabulary: Vocabulary | None = None
    table: TableEncoding | None = None
    """How a row of a table becomes the model's input."""
    input: InputForm
    """The first of `inputs`."""
    inputs: tuple[FieldForm, ...] = ()
    outputs: tuple[str, ...] = ("logits", "probabilities")
    output_shapes: dict[str, _Shape] = {}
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
    if format in ("original", "huggingface"):
        _check_source(model, format)
    if format != "original":
        model.check_that_it_predicts()
    outputs = _output_shapes(model)
    needed = filter(for_prediction(model.graph).inputs.__contains__, model.inputs)
    inputs = input_names(model.manifest, needed, outputs)
    with Launch().scratch_folder() as scratch, explaining_full_disk(folder):
        model.manifest.write(scratch / MANIFEST)
        for number, role in enumerate(model.inputs):
            np.save(inputs_file(scratch, number), trial_examples(model, role))
        kind: type[ExportJob] = ExportJob
        draft, fields = scratch / "export", dict[str, Any](roles=model.inputs, inputs=inputs)
        if format in ("original", "huggingface"):
            kind = OriginalJob if format == "original" else HuggingFaceJob
            source = source_of(model, python, scratch)
            framework = source.backend
            fields |= {"framework": source, "folder": model.working_directory, "pins": model.pins}
        if format == "huggingface" and model.manifest.vocabulary:
            _gather_tokenizer(model, scratch / TOKENIZER_FOLDER)
        launch = Launch(framework, "cpu", preset="stock", python=python)
        job = launch.perform(
            kind, model, scratch, output=draft, for_onnx=format == "onnx", **fields
        )
        if format == "onnx":
            placement = Placement(environment=Environment.bundled("onnx"))
            run_quietly(OnnxJob.model_validate(dict(job)), placement)
        if model.manifest.vocabulary and format != "huggingface":
            model.tokenizer.save(draft)
        classes = model.manifest.classes
        if (labels := scratch / LABELS_FILE).exists():
            classes = tuple(json.loads(labels.read_bytes()))
        forms = _input_forms(model, inputs)
        description = ExportRecord(
            framework=framework,
            format=format,
            objective=model.manifest.objective if model.objective.built_in else None,
            classes=classes,
            targets=model.manifest.targets,
            vocabulary=model.manifest.vocabulary,
            table=_table_form(model),
            input=forms[0],
            inputs=forms,
            outputs=tuple(outputs),
            output_shapes=outputs if format in ("native", "onnx") else {},
            files=tuple(sorted(path.name for path in draft.iterdir())),
        )
        for path in earlier:
            remove(path)
        # First, so that an export that is cut short can be replaced like any other.
        description.write(folder / DESCRIPTION)
        for name in description.files:
            shutil.move(draft / name, folder / name)


def _output_shapes(model: TrainedModel) -> dict[str, _Shape]:
    graph, builder = model.graph, Builder()
    if not graph.predicts:
        return {}
    given = {
        label: builder.declare(Input(label, *graph.types[value], "features"))
        for label, value in graph.predictions.items()
    }
    served = served_outputs(builder, model.objective, given)
    return {name: (None, *builder.shape(value)[1:]) for name, value in served.items()}


def _input_forms(model: TrainedModel, inputs: Names) -> tuple[FieldForm, ...]:
    manifest, dataset, forms = model.manifest, model.config.dataset, []
    for role, name in inputs.items():
        source, field = graph_input(manifest, role), manifest.roles.get(role)
        forms.append(
            FieldForm(
                name=name,
                dtype=served_dtype(manifest, role),
                shape=(None, *source.shape[1:]),
                fit=dataset.fit if source.kind == "image" else None,
                field=field,
                pad=dataset.pad.get(field or ""),
            )
        )
    return tuple(forms)


def _table_form(model: TrainedModel) -> TableEncoding | None:
    if not (columns := model.config.dataset.columns.vector):
        return None
    encoding = model.manifest.encoding or TableEncoding(numbers=len(columns))
    return encoding.model_copy(update={"columns": columns})


def trial_examples(model: TrainedModel, role: str, count: int = _TRIAL_EXAMPLES) -> np.ndarray:
    """Only real examples show which values a user's own fields may have."""
    manifest, random = model.manifest, np.random.default_rng(0)
    folder = model.prepared_data
    if manifest.fields and folder and read_manifest(folder).fields == manifest.fields:
        real = open_split(folder, "test", manifest).fields[role]
        return np.asarray(real[np.arange(count) % len(real)])
    source, dtype = graph_input(manifest, role), served_dtype(manifest, role)
    shape, vocabulary = (count, *source.shape[1:]), manifest.vocabulary
    if source.kind == "tokens" and vocabulary:
        examples = random.integers(0, vocabulary.size, shape)
        if vocabulary.padding is not None:
            examples[0, -(-shape[1] // 2) :] = PADDING
    elif source.kind == "image" or (role == INPUTS and not manifest.fields):
        examples = random.integers(0, 256, shape)
    elif dtype == "float32":
        return random.uniform(size=shape).astype(dtype)
    else:
        # Nearly any table has the ids 0 and 1. A length is never 0, nor a row all padding.
        examples = random.integers(0, 2, shape)
        examples.reshape(count, -1)[:, 0] = role != TOKEN_TYPES
    return examples.astype(dtype)


def _check_source(model: TrainedModel, format: Format) -> None:
    flag = "--original" if format == "original" else "--format huggingface"
    if not (imports := own_imports(model.config.model)):
        raise CrosstrainError(f"{flag}: this run's model has no imported layer")
    if model.audit_failure:
        raise CrosstrainError(
            f"{flag}: this run failed its audit, so its weights would compute something else "
            "in the original; export it without that option"
        )
    if format == "original":
        return
    name, layer = next(iter(imports.items()))
    if layer.kind not in ("huggingface", "torch"):
        raise CrosstrainError(
            f"{flag}: {name} is a {layer.kind} layer, not a transformers model; use --original "
            "for its weights"
        )
    added = imported_layers(model.config.model).keys() - imports.keys()
    if others := [e.name for e in name_layers(model.config.model) if e.name not in (name, *added)]:
        raise CrosstrainError(
            f"{flag}: a transformers folder holds one model, so {listed(others)} would be lost; "
            "train with the layer's own `head`, or use --original"
        )


def source_of(model: TrainedModel, python: Path | None, scratch: Path) -> Framework:
    """Return the framework that the model was written in, with its layers' `packages`."""
    if python:
        return source_framework(model.config).model_copy(update={"lock": None, "python": python})
    with chdir(model.working_directory):
        packages = Packages(model.results or Results(scratch), scratch)
        return model.located(source_framework(model.config, packages))


def _gather_tokenizer(model: TrainedModel, folder: Path) -> None:
    """Put the run's tokenizer beside the settings that it came with, where those can be found."""
    folder.mkdir()
    model.tokenizer.save(folder)
    if (file := model.tokenizer_source) and file.name == TOKENIZER:
        for settings in filter(Path.is_file, map(file.with_name, TOKENIZER_SETTINGS)):
            shutil.copyfile(settings, folder / settings.name)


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
