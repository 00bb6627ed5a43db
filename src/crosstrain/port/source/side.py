"""A source that is named as a side of `diff` is: a user's code, or a saved Keras model."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from crosstrain.diff.arrays import relative_error
from crosstrain.diff.examples import Examples
from crosstrain.diff.model import Model, model_class
from crosstrain.diff.sides import Input, Side
from crosstrain.errors import CrosstrainError
from crosstrain.graph import graph
from crosstrain.graph.operations import BATCH
from crosstrain.importers import original_class
from crosstrain.importers.factory import ModelSource, OriginalFactory, values_of
from crosstrain.importers.input_spec import GIVEN, InputSpec
from crosstrain.importers.original import Original
from crosstrain.importers.tracing import is_result
from crosstrain.importers.user_code import ModelFailed, user_traceback
from crosstrain.port.printing.tree import CONTAINERS
from crosstrain.port.program import Path, Program
from crosstrain.port.source.paths import is_linen
from crosstrain.port.source.source import Results, Shapes, Source, listened
from crosstrain.port.weights import Tensors, Traits

PREFIX = "model"
"""A tensor's name in a trace starts with this."""
_DTYPES: dict[str, Any] = {"f": "float", "b": "bool", "i": "int", "u": "int"}


class Everything:
    def __contains__(self, _: object) -> bool:
        return True


class SideSource(Source):
    def __init__(self, side: Side, inputs: Sequence[Input]) -> None:
        self._side, self._inputs, self.name = side, inputs, side.source
        self._layer = side.layer.model_copy(update={"args": side.args})
        self.shapes = tuple(each.shape for each in inputs)
        self.dtypes = [_DTYPES[x.dtype.kind] for x in Examples(inputs).batch(0)]
        self.framework, self.channels_last = side.framework, self._layer.layout == "NHWC"
        source = ModelSource(original_class(self._layer), self._layer, self._spec(self.shapes), "")
        self._factory = OriginalFactory.tried_out(source, 0, 0)
        self._original = self._factory.fresh(0)
        model, called = self._original.model, side.source.rpartition(":")[2]
        is_plain = type(model).__name__ in CONTAINERS
        own = called if re.match("[A-Z]", called) and not side.is_file else "Net"
        self.kind = own if is_plain else type(model).__name__
        has_names = side.framework == "keras" and hasattr(model, "inputs") and model.inputs
        self.flat_kinds = (
            Everything() if is_linen(model) else {"Functional", *([self.kind] if has_names else [])}
        )
        self._paths: dict[str, Path] = {}

    def _spec(self, shapes: Shapes) -> InputSpec:
        pairs = list(enumerate(zip(shapes, self.dtypes, strict=True)))[1:]
        further = [
            graph.Input(f"{GIVEN}{n}", (BATCH, *e), kind, "features")  # type: ignore[arg-type]
            for n, (e, kind) in pairs
        ]
        return InputSpec(
            shapes[0],
            stored_as=self.dtypes[0],  # type: ignore[arg-type]
            further=tuple(further),
            model_inputs=(graph.INPUTS, *(each.name for each in further)),
            needs_one_output=False,
            keeps_all_outputs=True,
            blank=self._factory.source.input_spec.blank if "_factory" in vars(self) else 0,
        )

    def takes(self, shapes: Shapes) -> bool:
        spec = self._spec(shapes)
        try:
            self._original.call(*spec.arguments(spec.zeros(2)))
        except Exception:  # Each framework has its own error for a shape that does not fit.
            return False
        return True

    def trace(self, shapes: Shapes, training: bool, resizes: frozenset[str]) -> Program:
        source = self._factory.source._replace(input_spec=self._spec(shapes))
        factory = replace(self._factory, source=source)
        program, self.batch, self._paths = listened(factory, PREFIX, training, resizes, _is_output)
        for x, name in zip(program.inputs, argument_names(self._original), strict=False):
            x.hint = name
        return program

    @cached_property
    def _model(self) -> Model:
        xs = Examples(self._inputs).batch(0)
        with suppress(ModelFailed):
            model = model_class(self._side)(self._side, "float64", xs)
            model.run(xs, training=False)
            return model
        return model_class(self._side)(self._side, "float32", xs)

    @cached_property
    def _narrow(self) -> Model:
        return model_class(self._side)(self._side, "float32", Examples(self._inputs).batch(0))

    @cached_property
    def traits(self) -> Mapping[str, Traits]:
        found, model = {}, self._narrow
        for name, tensor in self._original.tensors().items():
            own = dict(model.numbering.weights[name].settings) if name in model.own else {}
            l1, l2 = (float(own.pop(f"the {kind} penalty", 0)) for kind in ("L1", "L2"))
            if own:
                raise CrosstrainError(f"it cannot be written:\n  {name}: {next(iter(own))}")
            found[f"{PREFIX}.{name}"] = Traits(
                self._paths[f"{PREFIX}.{name}"], tensor.trainable, l1, l2
            )
        model.run(Examples(self._inputs).batch(0), training=True)
        if model.added_loss():
            raise CrosstrainError(
                "it cannot be written:\n  it adds a loss of its own, through `add_loss` or an "
                "`activity_regularizer`; return that term as a further output instead"
            )
        return found

    @cached_property
    def weights(self) -> Tensors:
        own = values_of(self._original) | self._narrow.own
        return {f"{PREFIX}.{name}": x for name, x in own.items()}

    def is_compared(self, tensor: str) -> bool:
        return tensor.removeprefix(f"{PREFIX}.") in self._narrow.own

    def fresh(self, seed: int) -> Tensors:
        return {f"{PREFIX}.{name}": x for name, x in values_of(self._factory.fresh(seed)).items()}

    def results(self, shapes: Shapes, count: int, training: bool, backward: bool) -> Results:
        xs, model = self._examples(shapes, count), self._model
        for each in (model, self._narrow):
            each.load(self._narrow.own)
        # Paddle's fused recurrent kernel has no gradient in evaluation, and watching unfuses it.
        unfusing = model.watched() if self.framework == "paddle" else nullcontext()
        with unfusing, model.differentiating(backward) as differentiate:
            ys = model.outputs(model.inputs(xs), training)
            results = Results(xs, [model.array(y).copy() for y in ys])
            if backward:
                random = np.random.default_rng(0)
                results.cotangents = [
                    random.standard_normal(y.shape, np.float32) for y in results.outputs
                ]
                pairs = [
                    (y, model.tensor(g, model.dtype_of(y)))
                    for y, g in zip(ys, results.cotangents, strict=True)
                    if model.is_float(y)
                ]
                learning = model.trainable()
                with user_traceback():
                    ends, given = [y for y, _ in pairs], [each for _, each in pairs]
                    sources = list(learning.values())
                    found = differentiate(ends, given, sources) if pairs and learning else ()
                results.gradients = {
                    f"{PREFIX}.{k}": x
                    for k, x in zip(learning, found, strict=False)
                    if x is not None
                }
        results.rounding = max(map(relative_error, self._narrow.run(xs, training), results.outputs))
        for each in (model, self._narrow):
            each.moved_statistics()
        return results

    def _examples(self, shapes: Shapes, count: int) -> list[np.ndarray]:
        """Real examples are cut, or repeated, to another size."""
        for is_positive in (False, True):
            xs = []
            for number, (own, shape) in enumerate(zip(self._inputs, shapes, strict=True)):
                sized = own if own.file else own.model_copy(update={"shape": shape})
                x = Examples([sized], is_positive).batch(0 if own.file else number, count)[0][
                    :count
                ]
                x = x[
                    np.ix_(
                        range(count),
                        *(np.arange(n) % e for n, e in zip(shape, x.shape[1:], strict=True)),
                    )
                ]
                xs.append(x.astype(np.float32) if x.dtype.kind == "f" else x)
            if not any(np.isnan(y).any() for y in self._narrow.run(xs, False)):
                break
        return xs


def _is_output(label: str) -> bool:
    return is_result(label) and label != graph.PENALTY


def argument_names(original: Original) -> list[str]:
    model = original.model
    if inputs := getattr(model, "inputs", None):
        return (
            []
            if len(inputs) < 2
            else [re.sub(r"(input_layer|keras_tensor)\w*", "x", e.name) for e in inputs]
        )
    forward = next(getattr(model, e) for e in ("forward", "call", "__call__") if hasattr(model, e))
    own = inspect.signature(forward).parameters.values()
    names = [e.name for e in own if e.kind is e.POSITIONAL_OR_KEYWORD and e.name != "training"]
    return [] if names[:1] == ["inputs"] else names
