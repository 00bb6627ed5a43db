"""Make a true original: a new model from the user's own code for each use."""

import gc
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, Self

from crosstrain import hub
from crosstrain.errors import CrosstrainError, naming
from crosstrain.graph.graph import Fields
from crosstrain.importers import original_class
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.original import Loading, Original, changed
from crosstrain.importers.user_code import ModelFailed, user_traceback
from crosstrain.models.layers.imported import Imported
from crosstrain.models.weights import Tensors
from crosstrain.results.records import HubPin


class ModelSource(NamedTuple):
    """The recipe for an imported layer's original."""

    kind: type[Original]
    layer: Imported
    input_spec: InputSpec
    place: str

    @classmethod
    def fetched(
        cls, layer: Imported, input_spec: InputSpec, place: str, pin: HubPin | None
    ) -> "ModelSource":
        if layer.hub_model:
            hub.fetch(layer.hub_model, pin)
        return cls(original_class(layer), layer, input_spec, place)


@dataclass(frozen=True)
class OriginalFactory:
    source: ModelSource
    classes: int
    is_lazy: bool = False
    """Whether the model makes or sets its weights in its first call."""
    scratch: tuple[str, ...] = ()
    """The buffers that each call replaces, such as a stored attention map."""
    counters: tuple[str, ...] = ()
    loading: Loading = field(default_factory=Loading)

    @classmethod
    def tried_out(cls, source: ModelSource, classes: int, seed: int) -> Self:
        """Spend one model on finding out whether it fits its inputs, and whether it is lazy."""
        try:
            return cls._tried_out(source, classes, seed)
        except ModelFailed:
            # A length of 0, or a mask of zeros, is an error to some models.
            if any(each.dtype != "float" for each in source.input_spec.inputs):
                with_ones = source._replace(input_spec=replace(source.input_spec, blank=1))
                with suppress(CrosstrainError):
                    return cls._tried_out(with_ones, classes, seed)
            raise

    @classmethod
    def _tried_out(cls, source: ModelSource, classes: int, seed: int) -> Self:
        original = cls(source, classes).fresh(seed)
        before, zeros = values_of(original), source.input_spec.arguments(source.input_spec.zeros(2))
        with user_traceback():
            source.input_spec.try_out(original.call)
            held, first = original.variables(), values_of(original)
            original.call(*zeros)
            moving = changed(first, (after := values_of(original)).items())
            # A buffer that is replaced by another value each time is state, and is carried.
            replaced = (n for n, x in original.variables().items() if held.get(n) is not x)
            original.scratch = tuple(name for name in replaced if name not in moving)
            before = {name: each for name, each in before.items() if name not in original.scratch}
            after = {name: each for name, each in after.items() if name not in original.scratch}
            is_set = changed(before, after.items()).keys() - moving.keys()
            is_lazy = before.keys() != after.keys() or bool(is_set)
            loading, counters = original.loading, tuple(original.find_counters(*zeros))
        return cls(source, classes, is_lazy, original.scratch, counters, loading)

    def fresh(
        self, seed: int, first_batch: Fields | None = None, *, exact: bool = False
    ) -> Original:
        """Only a lazy model is called, on `first_batch`. With `exact`, it is in float64."""
        layer, input_spec = self.source.layer, self.source.input_spec
        # A large model that is no longer used lives on in its reference cycles.
        _spare_the_framework_from_collection()
        gc.collect()
        with user_traceback():
            original = self.source.kind(
                layer, layer.arguments(self.classes), input_spec, seed, exact
            )
            original.scratch, original.counters = self.scratch, self.counters
            if self.is_lazy:
                given = input_spec.zeros(2) if first_batch is None else first_batch
                original.call(*input_spec.arguments(given))
        return original

    def set_from_data(self, seed: int, batches: tuple[Fields, Fields]) -> list[str]:
        """List the tensors whose starting values depend on a lazy model's first batch."""
        if not self.is_lazy:
            return []
        first = values_of(self.fresh(seed, batches[0]))

        def differing(batch: Fields) -> Tensors:
            return changed(first, values_of(self.fresh(seed, batch)).items())

        # One that differs after the same batch too comes from a generator without a seed.
        names = differing(batches[1])
        unseeded = differing(batches[0]) if names else {}
        return [name for name in names if name not in unseeded]


def make_original(source: ModelSource, classes: int, seed: int) -> Original:
    """Make an original after the import, which has shown that any first batch serves."""
    with naming(source.place):
        return OriginalFactory.tried_out(source, classes, seed).fresh(seed)


@cache
def _spare_the_framework_from_collection() -> None:
    """Going through a framework's own objects takes longer than making a small model."""
    gc.freeze()


def values_of(original: Original) -> Tensors:
    return {name: each.value for name, each in original.tensors().items()}
