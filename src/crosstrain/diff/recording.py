"""Run model A, and write down all that B will be held to."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain import events
from crosstrain.diff import record
from crosstrain.diff.arrays import moments
from crosstrain.diff.compiling import compiled_differences
from crosstrain.diff.coverage import one_way_branches, used_tensors
from crosstrain.diff.examples import Batch, Examples
from crosstrain.diff.model import Model
from crosstrain.diff.record import EVALUATION, EXTREMES, TRAINING, Contents, Probe, RecordWriter
from crosstrain.diff.sides import Input
from crosstrain.diff.tracing.tap import Tap
from crosstrain.diff.tracing.tape import Step, Tape
from crosstrain.errors import CrosstrainError
from crosstrain.importers.user_code import ModelFailed, user_traceback

_MOST_PROBES = 10


def record_model(model: Model, inputs: Sequence[Input], file: Path) -> None:
    model.load(tried := model.perturbed())
    examples = _usable_examples(model, inputs)
    with record.writing(file) as writer:
        writer.add_tensors("own", model.numbering, model.own)
        writer.add_tensors("tried", model.numbering, tried)
        probes = [
            _probe(model, writer, EVALUATION, examples.batch(0), False),
            _probe(model, writer, TRAINING, examples.batch(1), True),
        ]
        model.check_repeats(examples.batch(0), probes[0].tape.is_random)
        if examples.has_random_floats and not examples.is_positive and "16" not in model.dtype:
            probes.append(
                _probe(model, writer, EXTREMES, examples.batch(2, scales=(50, 0.02)), False)
            )
        _cover_branches(model, writer, examples, probes)
        differences = compiled_differences(model, examples.batch(3), "A", [e.tape for e in probes])
        fresh = examples.batch(4, extra=1)
        for number, x in enumerate(fresh):
            writer.add("fresh", number, x)
        for name, weights in (("tried", tried), ("own", model.own)):
            model.load(weights)
            for number, y in enumerate(model.predict(fresh, probes[0].tape.is_random)):
                writer.add(f"{name}-outputs", number, y)
        for number, index in enumerate(model.numbering.derived.values()):
            writer.add("layout", number, index)
        writer.finish(
            Contents(
                side=model.summary(),
                channels_last=model.conventions.channels_last,
                holds_penalties=model.conventions.holds_penalties,
                has_trained_weights=model.side.has_trained_weights,
                inputs=tuple(inputs),
                weights=model.numbering.weights,
                layouts=tuple(model.numbering.derived),
                probes=tuple(probes),
                differences=tuple(differences),
            )
        )


def _usable_examples(model: Model, inputs: Sequence[Input]) -> Examples:
    for examples in (Examples(inputs), Examples(inputs, is_positive=True)):
        if not any(np.isnan(y).any() for y in model.predict(examples.batch(0))):
            return examples
    raise CrosstrainError(
        f"its outputs are NaN in {model.dtype}, so nothing can be held to them; give real "
        "examples, as in `--input examples.npy`, or a wider --dtype"
    )


def _probe(model: Model, writer: RecordWriter, name: str, batch: Batch, training: bool) -> Probe:
    events.status(f"running A: {name}")
    offsets: list[tuple[Step, Any]] = []

    def add_offset(tap: Tap, step: Step, outputs: list[Any]) -> list[Any]:
        """The gradient of a zero is the output's, even behind frozen layers."""
        if not (training and step.matrix):
            return outputs
        offsets.append(
            (step, zero := model.leaf(np.zeros(outputs[0].shape), model.dtype_of(outputs[0])))
        )
        return [outputs[0] + zero, *outputs[1:]]

    with model.differentiating(training) as backward:
        inputs = model.inputs(batch, as_leaves=True)
        outputs = model.watch(tap := Tap(model, training, add_offset), inputs)
        tape, loss = tap.tape, model.added_loss()
        for number, tensor in enumerate(tap.tensors):
            values = batch[number] if number < len(batch) else model.array(tensor)
            tape.values[number].moments = moments(values)
            writer.add(name, number, values)
        has_nan = any(np.isnan(model.array(y)).any() for y in outputs)
        if training:
            sources = {step.outputs[0]: zero for step, zero in offsets}
            sources |= {n: x for n, x in zip(tape.inputs, inputs, strict=True) if model.is_float(x)}
            ys = {number: y for number, y in enumerate(outputs) if model.is_float(y)}
            generator, weights = np.random.default_rng(0), model.trainable()
            cotangents = [
                generator.standard_normal(tuple(y.shape), np.float32) for y in ys.values()
            ]
            given = [
                model.tensor(g, model.dtype_of(y))
                for g, y in zip(cotangents, ys.values(), strict=True)
            ]
            with user_traceback():
                found = backward(list(ys.values()), given, [*sources.values(), *weights.values()])
            for number, cotangent in zip(ys, cotangents, strict=True):
                writer.add(f"{name}-cotangents", number, cotangent)
            for number, gradient in zip(sources, found, strict=False):
                if gradient is not None:
                    writer.add(f"{name}-gradients", number, gradient)
            has_nan |= any(each is not None and np.isnan(each).any() for each in found)
            by_name = dict(zip(weights, found[len(sources) :], strict=True))
            writer.add_tensors(f"{name}-weight-gradients", model.numbering, by_name)
    writer.add_tensors(f"{name}-statistics", model.numbering, model.moved_statistics())
    return Probe(name, tape, loss, bool(has_nan))


def _cover_branches(
    model: Model, writer: RecordWriter, examples: Examples, probes: list[Probe]
) -> None:
    """Add probes for as long as other inputs take new ways through the model."""

    def ways(tapes: Sequence[Tape]) -> set[object]:
        taken = {
            (line, way) for tape in tapes for line, seen in tape.branches.items() for way in seen
        }
        return taken | used_tensors(tapes)

    for batch in examples.unusual():
        tapes = [each.tape for each in probes]
        is_covered = not one_way_branches(tapes) and used_tensors(tapes) >= model.trainable().keys()
        if is_covered or len(probes) >= _MOST_PROBES or not any(tape.branches for tape in tapes):
            return
        try:
            tap = model.survey(
                batch, training := bool(tapes[1].branches.keys() - tapes[0].branches)
            )
        except ModelFailed:
            continue
        is_finite = all(np.isfinite(model.array(tap.tensors[y])).all() for y in tap.tape.outputs)
        if is_finite and not ways([tap.tape]) <= ways(tapes):
            for mode in {training, True}:
                probes.append(_probe(model, writer, f"branch-{len(probes)}", batch, mode))
