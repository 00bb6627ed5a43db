"""What an imported model is called with."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import PADDING
from crosstrain.graph.operations import DType, Shape
from crosstrain.models.model import name_layers
from crosstrain.results.records import Manifest, Vocabulary
from crosstrain.study.schema import ExperimentConfig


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

    @classmethod
    def of(
        cls, config: ExperimentConfig, manifest: Manifest, layer: str, shape: Shape
    ) -> "InputSpec":
        is_first, options = layer == name_layers(config.model)[0].name, config.experiment.input
        return cls(
            shape,
            manifest.vocabulary if is_first else None,
            manifest.classes,
            is_first and manifest.kind == "image" and not (options.mean or options.std),
            bool(options.size or config.dataset.size),
        )

    @property
    def dtype(self) -> DType:
        return "int" if self.vocabulary else "float"

    def arguments(self, x: Any, cast: Callable[[Any, DType], Any] | None = None) -> tuple[Any, ...]:
        """Padded tokens become ids and a mask. With `cast`, they need not be NumPy's."""
        if self.vocabulary is None or self.vocabulary.padding is None:
            return (x,)
        mask = cast(x > PADDING, "int") if cast else (x > PADDING).astype(np.int64)
        return x + (1 - mask) * (self.vocabulary.padding - PADDING), mask

    def zeros(self, count: int) -> np.ndarray:
        return np.zeros((count, *self.shape), np.int64 if self.vocabulary else np.float32)

    def try_out(self, call: Callable[..., object]) -> None:
        """Call a model on arrays, and say so if it is the tokens that do not fit it."""

        def fails(length: int, token: int) -> bool:
            try:
                call(*self.arguments(np.full((2, length), token)))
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
