"""Ask a trained model about new examples, or how a prompt goes on."""

import math
import statistics
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain import events
from crosstrain.data.mask_pictures import predicted_mask
from crosstrain.data.prepared import MANIFEST, open_split, read_manifest
from crosstrain.data.roles import label_field
from crosstrain.data.sources.npz import array_names
from crosstrain.data.unlabelled import own_sizes, read_inputs, read_prompt
from crosstrain.data.writing import appending
from crosstrain.errors import CrosstrainError
from crosstrain.files import explaining_full_disk, replacing
from crosstrain.graph.graph import INPUTS, LABELS, OUTPUTS, Fields
from crosstrain.inference import masks
from crosstrain.inference.datasets import is_described, other_data
from crosstrain.inference.fields import ARRAYS
from crosstrain.inference.launching import Launch
from crosstrain.inference.trained import TrainedModel
from crosstrain.models.calls import CALL
from crosstrain.objectives import multi_label
from crosstrain.objectives.classification import log_probabilities
from crosstrain.objectives.language_model import LanguageModel
from crosstrain.results.records import FieldSpec
from crosstrain.stages.predict import PredictJob, inputs_file, outputs_file
from crosstrain.stages.restored import for_prediction, output_name
from crosstrain.tables import Value, in_columns

COLUMNS = ("input", "rank", "class", "probability")
MASKS_FOLDER, OUTPUTS_FILE = Path("predicted-masks"), Path("predictions.npz")
MOST_VALUES_SHOWN = 100
_ALWAYS_ALIGNED = 40
Rows = list[tuple[Value, ...]]
"""A table whose first row is the header."""
_Named = Iterable[tuple[str, Fields]]


def predict_rows(
    model: TrainedModel,
    inputs: list[str],
    launch: Launch,
    *,
    top: int | None = None,
    output: Path | None = None,
    skips_broken: bool = False,
    lists_all: bool = False,
) -> Rows:
    """Masks go into files, as do raw outputs that are too many to read, unless `lists_all`."""
    _check_inputs(model)
    has_masks, is_raw = _gives_masks(model), model.objective.built_in is None
    output = _destination(model, output, has_masks, lists_all)
    with launch.scratch_folder() as scratch, explaining_full_disk(scratch):
        if any(for_prediction(model.graph).of_op("batch_sum", "batch_size", "batch_range")):
            events.warn("this model's answer for an example depends on the others in its batch")
            # `tuned` may split a batch.
            launch = replace(launch, preset="stock")
        examples = _read(model, inputs, scratch, skips_broken)
        if not (names := _write_examples(examples, model.inputs, scratch)):
            raise CrosstrainError(f"{inputs[0]}: holds no examples")
        _perform(model, launch, scratch, inputs=model.inputs)
        parts = {
            output_name(label): _parts(scratch, launch, number)
            for number, label in enumerate(model.graph.predictions)
        }
        if output and output.suffix.lower() == ".npz":
            return _write_outputs(names, parts, output)
        if is_raw and not has_masks:
            return _raw_rows(names, parts)
        answers = _finite(names, (row for part in parts[OUTPUTS] for row in part))
        if output:
            return _write_masks(model, inputs, names, answers, output)
        rows: Rows = [("input", "target", "value") if model.manifest.targets else COLUMNS]
        for name, values in zip(names, answers, strict=True):
            rows += ((name, *each) for each in _answers(model, values.ravel(), top))
        return rows


def _check_inputs(model: TrainedModel) -> None:
    model.check_that_it_predicts()
    if LABELS in model.inputs and not model.manifest.fields:
        raise CrosstrainError(
            "this model's outputs depend on the label, which new examples lack; use `evaluate`"
        )


def _destination(
    model: TrainedModel, given: Path | None, has_masks: bool, lists_all: bool
) -> Path | None:
    graph = model.graph
    count = sum(math.prod(graph.types[each].shape[1:]) for each in graph.predictions.values())
    is_long = model.objective.built_in is None and count > MOST_VALUES_SHOWN and not lists_all
    output = given or (MASKS_FOLDER if has_masks else OUTPUTS_FILE if is_long else None)
    if output is None:
        return None
    if output.suffix.lower() == ".npz":
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(output) as earlier:
            if earlier.comment == masks.SIGNATURE.encode():
                return output
        if output.exists():
            raise CrosstrainError(f"{output}: is no earlier prediction; choose another --output")
    elif not has_masks:
        raise CrosstrainError("--output: this model gives no masks; name an .npz for its outputs")
    elif output.is_file():
        raise CrosstrainError(f"{output}: is a file, and masks need a folder; choose another")
    return output


def _area(model: TrainedModel) -> tuple[int, ...]:
    return label_field(model.manifest).shape


def _gives_masks(model: TrainedModel) -> bool:
    """Under the user's own loss, a dataset with `masks` says so too, if the outputs fit them."""
    if model.manifest.objective != "segmentation":
        return False
    outputs, classes = np.zeros(model.graph.out_shape), len(model.manifest.classes)
    return predicted_mask(outputs, _area(model), classes) is not None


def _read(model: TrainedModel, inputs: list[str], scratch: Path, skips_broken: bool) -> _Named:
    manifest, dataset = model.manifest, model.config.dataset
    for has_fields, sources in groupby(inputs, partial(_has_fields, model)):
        if has_fields:
            yield from chain.from_iterable(_read_fields(model, each, scratch) for each in sources)
        else:
            tokenizer = model.tokenizer if manifest.vocabulary else None
            yield from read_inputs(
                list(sources), dataset, manifest, tokenizer, skips_broken=skips_broken
            )


def _read_fields(model: TrainedModel, source: str, scratch: Path) -> _Named:
    roles = {role: model.manifest.roles[role] for role in model.inputs}
    like = model.manifest.model_copy(update={"roles": roles, "classes": ()})
    folder = other_data(model, source, Path(tempfile.mkdtemp(dir=scratch)), like, source)
    manifest = read_manifest(folder).model_copy(update={"roles": roles})
    stored = open_split(folder, "test", manifest).fields
    dtypes = {role: _common_dtype(manifest.fields[name]) for role, name in roles.items()}
    for index in range(len(stored[INPUTS])):
        yield f"{source}[{index}]", {r: np.asarray(x[index], dtypes[r]) for r, x in stored.items()}


def _common_dtype(field: FieldSpec) -> str:
    """Each source may store its whole numbers in another size."""
    if field.kind == "image" or np.dtype(field.dtype).kind not in "iu":
        return field.dtype
    return "int32" if field.kind == "tokens" else "int64"


def _has_fields(model: TrainedModel, source: str) -> bool:
    """A lone field of images or texts is also read as any other model's are."""
    if not (first := model.manifest.input_field):
        return False
    if len(model.inputs) > 1 or first.kind not in ("image", "tokens"):
        return True
    path = Path(source)
    if first.kind == "tokens":
        is_code = CALL.fullmatch(source) and Path(source.rpartition(":")[0]).suffix == ".py"
        return bool(is_code or source.startswith("{tfds:") or path.suffix.lower() in ARRAYS)
    if path.suffix.lower() == ".npz" and path.is_file():
        return len(names := array_names(path)) > 1 and model.manifest.roles[INPUTS] in names
    return is_described(source) or bool(CALL.fullmatch(source) and not path.exists())


def continue_prompts(
    model: TrainedModel, inputs: list[str], count: int, temperature: float, launch: Launch
) -> Rows:
    _check_inputs(model)
    tokenizer, prompts, unseen = model.tokenizer, [], []
    writer = LanguageModel(tokenizer.vocabulary.size, model.manifest.shape[0])
    if writer.misfit(model.graph.out_shape):
        raise CrosstrainError("this model gives no logits for each token, so it cannot write")
    for text in (read_prompt(each, model.config.dataset) for each in inputs):
        # The model sees only the end of a prompt, so what comes before may hold any character.
        cut = -model.manifest.shape[0] if tokenizer.vocabulary.kind == "characters" else 0
        unseen.append(text[:cut])
        prompts.append(tuple(tokenizer.encode(text[cut:]).tolist()))
        if not prompts[-1]:
            raise CrosstrainError("a prompt is empty; give the model at least one token")
    with launch.scratch_folder() as scratch:
        if model.objective.built_in is None:
            events.warn(
                "the run has no `objective: language_model`; its outputs are read as logits"
            )
        fields = {"prompts": prompts, "tokens": count, "temperature": temperature}
        _perform(model, launch, scratch, **fields)
        outputs = (row.tolist() for part in _parts(scratch, launch, 0) for row in part)
        rows: Rows = [("prompt", "continuation")]
        for start, prompt, output in zip(unseen, prompts, outputs, strict=True):
            seen, continuation = tokenizer.decode_both(prompt, output)
            rows.append((start + seen, continuation))
        return rows


def _perform(model: TrainedModel, launch: Launch, scratch: Path, **fields: Any) -> None:
    model.manifest.write(scratch / MANIFEST)
    launch.perform(PredictJob, model, scratch, **fields)


def _parts(scratch: Path, launch: Launch, number: int) -> list[np.ndarray]:
    """List each worker's rows of one output."""
    files = (outputs_file(scratch, rank, number) for rank in range(launch.workers))
    return [np.load(file, mmap_mode="r") for file in files if file.exists()]


def _finite(names: list[str], outputs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for name, values in zip(names, outputs, strict=True):
        if not np.isfinite(values).all():
            raise CrosstrainError(f"{name}: the model's output for it is not finite")
        yield values


def _answers(model: TrainedModel, values: np.ndarray, top: int | None) -> Iterator[tuple[Any, ...]]:
    manifest = model.manifest
    if manifest.targets:
        yield from zip(manifest.targets, values.tolist(), strict=True)
        return
    if manifest.objective == "multi_label":
        probabilities, top = multi_label.probabilities(values), top or int((values > 0).sum())
    else:
        probabilities = np.exp(log_probabilities(values[None])[0])
    # A tie goes to the lower class, as it does in an evaluation.
    for rank, label in enumerate(np.argsort(-values, kind="stable")[: top or 1], 1):
        yield rank, manifest.classes[label], probabilities[label]


def _raw_rows(names: list[str], parts: dict[str, list[np.ndarray]]) -> Rows:
    rows: Rows = [("input", "output", "index", "value")]
    outputs = {output: np.concatenate(own) for output, own in parts.items()}
    for row, name in enumerate(names):
        for output, values in outputs.items():
            for index, value in np.ndenumerate(np.atleast_1d(values[row])):
                rows.append((name, output, ",".join(map(str, index)), value.item() + 0))
    return rows


def _write_outputs(names: list[str], parts: dict[str, list[np.ndarray]], file: Path) -> Rows:
    rows: Rows = [("file", "array", "shape")]
    with replacing(file) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.comment = masks.SIGNATURE.encode()
        for name, own in {**parts, "names": [np.array(names)]}.items():
            values = own[0] if len(own) == 1 else np.concatenate(own)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, values)
            rows.append((str(file), name, "×".join(map(str, values.shape))))
    return rows


def _write_masks(
    model: TrainedModel,
    inputs: list[str],
    names: list[str],
    outputs: Iterable[np.ndarray],
    folder: Path,
) -> Rows:
    manifest, dataset, area = model.manifest, model.config.dataset, _area(model)
    paths = [Path(each) for each in inputs if not _has_fields(model, each)]
    images, arrays = own_sizes(paths, dataset, manifest)
    files, is_cropped = masks.mask_files(names, images, folder), False
    for name, file, values in zip(names, files, outputs, strict=True):
        size = images.get(name) or arrays.get(name) or area
        mask = masks.at_own_size(values, area, len(manifest.classes), size, dataset.fit)
        masks.write_mask(mask, manifest, file)
        is_cropped |= bool(mask.min() < 0)
    if is_cropped:
        events.warn(
            "under `fit: crop` the model sees only an image's middle; the rest of its mask is "
            + ("the first class" if manifest.ignore is None else str(manifest.ignore))
        )
    return [("input", "mask"), *zip(names, map(str, files), strict=True)]


def _write_examples(examples: _Named, roles: list[str], folder: Path) -> list[str]:
    names = []
    with ExitStack() as stack:
        appends = [
            stack.enter_context(appending(inputs_file(folder, n))) for n in range(len(roles))
        ]
        for name, fields in examples:
            names.append(name)
            for role, append in zip(roles, appends, strict=True):
                append(fields[role][None])
    return names


def as_table(rows: Rows) -> Iterator[str]:
    digits = ".4f" if rows[0] == COLUMNS else ".6g"
    cells = ([f"{v:{digits}}" if isinstance(v, float) else str(v) for v in row] for row in rows)
    alignment = "".join("<" if isinstance(v, str) else ">" for v in rows[1])
    return in_columns(cells, alignment, _usual_width)


def _usual_width(lengths: list[int]) -> int:
    """A long text overflows its column, or every other row would be padded to its length."""
    most = max(_ALWAYS_ALIGNED, 2 * statistics.median(lengths))
    return max(length for length in lengths if length <= most)


def as_text(rows: Rows) -> str:
    """A model may write any character, and some would steer the terminal."""
    text = "\n\n".join(f"{prompt}{continuation}" for prompt, continuation in rows[1:])
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
