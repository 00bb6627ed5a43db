"""Ask a trained model about new examples: their classes or targets, or how a prompt goes on."""

import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain.data.prepared import MANIFEST, field_file
from crosstrain.data.unlabelled import read_prompt, read_texts, read_unlabelled
from crosstrain.data.writing import write_array
from crosstrain.errors import CrosstrainError
from crosstrain.files import explaining_full_disk
from crosstrain.inference.launching import Launch
from crosstrain.inference.trained import TrainedModel
from crosstrain.objectives.classification import log_probabilities
from crosstrain.stages.predict import PredictJob, outputs_file
from crosstrain.tables import Value, in_columns

COLUMNS = ("input", "rank", "class", "probability")
_ALWAYS_ALIGNED = 40
Rows = list[tuple[Value, ...]]
"""A table whose first row is the header."""


def predict_rows(
    model: TrainedModel, inputs: list[str], top: int, launch: Launch, skips_broken: bool
) -> Rows:
    manifest = model.manifest
    with launch.scratch_folder() as scratch, explaining_full_disk(scratch):
        if manifest.vocabulary:
            examples = read_texts(inputs, model.config.dataset, model.tokenizer, manifest.shape[0])
        else:
            examples = read_unlabelled(
                list(map(Path, inputs)), model.config.dataset, manifest, skips_broken=skips_broken
            )
        if not (names := _write_examples(examples, field_file(scratch, "test"))):
            raise CrosstrainError(f"{inputs[0]}: holds no examples")
        outputs = _perform(model, launch, scratch)
        rows: Rows = [("input", "target", "value") if manifest.targets else COLUMNS]
        for name, values in zip(names, outputs, strict=True):
            if not np.isfinite(values).all():
                raise CrosstrainError(f"{name}: the model's output for it is not finite")
            if manifest.targets:
                answers: Iterable[Any] = zip(manifest.targets, values.tolist(), strict=True)
            else:
                answers = _likeliest(values, manifest.classes, top)
            rows += ((name, *each) for each in answers)
    return rows


def continue_prompts(
    model: TrainedModel, inputs: list[str], count: int, temperature: float, launch: Launch
) -> Rows:
    tokenizer, prompts, unseen = model.tokenizer, [], []
    for text in (read_prompt(each, model.config.dataset) for each in inputs):
        # The model sees only the end of a prompt, so what comes before may hold any character.
        cut = -model.manifest.shape[0] if tokenizer.vocabulary.kind == "characters" else 0
        unseen.append(text[:cut])
        prompts.append(tuple(tokenizer.encode(text[cut:]).tolist()))
        if not prompts[-1]:
            raise CrosstrainError("a prompt is empty; give the model at least one token")
    with launch.scratch_folder() as scratch:
        fields = {"prompts": prompts, "tokens": count, "temperature": temperature}
        outputs = (row.tolist() for row in _perform(model, launch, scratch, **fields))
        rows: Rows = [("prompt", "continuation")]
        for start, prompt, output in zip(unseen, prompts, outputs, strict=True):
            seen, continuation = tokenizer.decode_both(prompt, output)
            rows.append((start + seen, continuation))
        return rows


def _perform(
    model: TrainedModel, launch: Launch, scratch: Path, **fields: Any
) -> Iterator[np.ndarray]:
    """Yield a row for each example."""
    model.manifest.write(scratch / MANIFEST)
    launch.perform(PredictJob, model, scratch, **fields)
    for rank in range(launch.workers):
        yield from np.load(outputs_file(scratch, rank), mmap_mode="r")


def _likeliest(
    logits: np.ndarray, classes: tuple[str, ...], top: int
) -> Iterator[tuple[Value, ...]]:
    probabilities = np.exp(log_probabilities(logits[None])[0])
    # A tie goes to the lower class, as it does in an evaluation.
    for rank, label in enumerate(np.argsort(-logits, kind="stable")[:top], 1):
        yield rank, classes[label], probabilities[label]


def _write_examples(examples: Iterable[tuple[str, np.ndarray]], path: Path) -> list[str]:
    names: list[str] = []

    def batches() -> Iterator[np.ndarray]:
        for name, example in examples:
            names.append(name)
            yield example[None]

    write_array(path, batches())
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
