"""What an imported model is called with."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from crosstrain.data.roles import graph_input, model_input, role_of, target_roles
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, METRIC, OWN_LOSS, PADDING, TOKEN_TYPES, Fields, Input
from crosstrain.graph.on_host import DTYPES
from crosstrain.graph.operations import BATCH, DType, Shape, order_of
from crosstrain.models.layer import LAYOUT
from crosstrain.models.layers.imported import OutputKey
from crosstrain.models.model import imported_layers, name_layers
from crosstrain.results.records import Manifest, Vocabulary
from crosstrain.study.losses import Loss
from crosstrain.study.schema import ExperimentConfig

GIVEN, MASK = "given/", "attention_mask"
"""The prefix of a further field's name in a trace, and the name of padded tokens' mask."""


class Figure(NamedTuple):
    source: Loss
    targets: tuple[str, ...]


@dataclass(frozen=True)
class InputSpec:
    shape: Shape
    """The shape of one example, in the framework's layout."""
    vocabulary: Vocabulary | None = None
    """The vocabulary of a model that takes tokens."""
    classes: tuple[str, ...] = ()
    """The dataset's classes, in the order of the logits."""
    takes_default_pixels: bool = False
    """Whether the model gets the dataset's images, with no `input.mean` or `input.std`."""
    has_chosen_size: bool = False
    """Whether the study sets the images' size."""

    stored_as: DType = "float"
    """The type of the first input, unless that is tokens."""
    further: tuple[Input, ...] = ()
    """The other fields that the model and its figures take, in the framework's layout."""
    model_inputs: tuple[str, ...] | dict[str, str] | None = None
    """The model's arguments, where the study lists them."""
    figures: dict[str, Figure] = field(default_factory=dict)
    """The loss and the metrics that are traced with the model, by their labels in a graph."""
    output: OutputKey | None = None
    needs_one_output: bool = True
    """False where only the user's own code reads what the model returns."""
    keeps_all_outputs: bool = False
    """Whether every tensor that the model returns counts, and not just its logits."""
    blank: int = 0
    """The value of each integer in the examples that are made up to try a model out."""

    @classmethod
    def of(
        cls, config: ExperimentConfig, manifest: Manifest, name: str, shape: Shape
    ) -> "InputSpec":
        """`shape` is that of the layer's first input, in its framework's layout."""
        layers, experiment = name_layers(config.model), config.experiment
        is_first, is_last = (name == each.name for each in (layers[0], layers[-1]))
        layer, options = imported_layers(config.model)[name], experiment.input
        further: dict[str, Input] = {}

        def taken(role: str) -> str:
            if role == INPUTS and is_first:
                return INPUTS
            source = (
                model_input(config, manifest) if role == INPUTS else graph_input(manifest, role)
            )
            order = order_of(LAYOUT, layer.layout) if source.kind == "image" else None
            own = tuple(source.shape[axis] for axis in order) if order else source.shape
            further[GIVEN + role] = replace(source, name=GIVEN + role, shape=own)
            return GIVEN + role

        given, vocabulary = experiment.model_inputs if is_first else None, manifest.vocabulary
        if isinstance(given, dict):
            given = {keyword: taken(role_of(manifest, each)) for keyword, each in given.items()}
        elif given:
            given = tuple(taken(role_of(manifest, each)) for each in given)
        if is_first and vocabulary and vocabulary.has_types:
            taken(TOKEN_TYPES)
        own = {OWN_LOSS: experiment.loss} | {METRIC + n: e for n, e in experiment.metrics.items()}
        figures = {
            label: Figure(each, tuple(map(taken, target_roles(manifest, each))))
            for label, each in own.items()
            if each and is_last
        }
        return cls(
            shape,
            vocabulary if is_first else None,
            manifest.classes,
            is_first and manifest.kind == "image" and not (options.mean or options.std),
            bool(options.size or config.dataset.size),
            graph_input(manifest, INPUTS).dtype if is_first else "float",
            tuple(further.values()),
            given,
            figures,
            layer.output,
            not (is_last and experiment.loss and not experiment.objective),
        )

    @property
    def dtype(self) -> DType:
        return "int" if self.vocabulary else self.stored_as

    @property
    def inputs(self) -> list[Input]:
        return [Input(INPUTS, (BATCH, *self.shape), self.dtype, "features"), *self.further]

    @property
    def is_padded(self) -> bool:
        return bool(self.vocabulary and self.vocabulary.padding is not None)

    @property
    def names(self) -> list[str]:
        """Name each of the `arguments`."""
        return [INPUTS, *([MASK] if self.is_padded else []), *(e.name for e in self.further)]

    def arguments(
        self, fields: Mapping[str, Any], cast: Callable[[Any, DType], Any] | None = None
    ) -> tuple[Any, ...]:
        """Padded tokens become ids and a mask. With `cast`, they need not be NumPy's."""
        padding = (self.vocabulary.padding if self.vocabulary else None) or 0

        def with_mask(x: Any) -> tuple[Any, Any]:
            mask = cast(x > PADDING, "int") if cast else (x > PADDING).astype(np.int64)
            return x + (1 - mask) * (padding - PADDING), mask

        first = with_mask(fields[INPUTS]) if self.is_padded else (fields[INPUTS],)
        further = ((fields[each.name], each.kind == "tokens") for each in self.further)
        return *first, *(with_mask(x)[0] if is_text else x for x, is_text in further)

    def zeros(self, count: int) -> Fields:
        """Make up examples, whose integers are `blank`."""
        values = ((e, 0 if e.dtype == "float" else self.blank) for e in self.inputs)
        return {e.name: np.full((count, *e.shape[1:]), x, DTYPES[e.dtype]) for e, x in values}

    def try_out(self, call: Callable[..., object]) -> None:
        """Call a model on arrays, and say so if it is the tokens that do not fit it."""

        def fails(length: int, token: int) -> bool:
            zeros = self.zeros(2).items()
            cut = {name: x[:, :length] if x.shape[1:] == self.shape else x for name, x in zeros}
            try:
                call(*self.arguments(cut | {INPUTS: np.full((2, length), token)}))
            except Exception:
                return True
            return False

        try:
            call(*self.arguments(self.zeros(2)))
        except Exception:
            if not self.vocabulary or fails(2, 0):
                raise
            lengths = range(2, self.shape[0])
            self.check_length(1 + bisect_left(lengths, True, key=lambda n: fails(n, 0)))
            raise
        if self.vocabulary and fails(length := self.shape[0], (size := self.vocabulary.size) - 1):
            self.check_table(bisect_left(range(size), True, key=lambda token: fails(length, token)))

    def check_table(self, rows: int) -> None:
        if self.vocabulary and self.vocabulary.size > rows:
            raise CrosstrainError(
                f"the tokenizer's vocabulary has {self.vocabulary.size:,} tokens, and ids from "
                f"{rows:,} up are past the model's table; use the model's own tokenizer, or give "
                "`classes` as the size of its vocabulary"
            )

    def check_length(self, positions: int) -> None:
        if self.vocabulary and self.shape[0] > positions:
            key = "context" if self.vocabulary.padding is None else "max_tokens"
            raise CrosstrainError(
                f"the dataset's {key} is {self.shape[0]:,} tokens, and the model has only "
                f"{positions:,} positions; lower {key}"
            )
