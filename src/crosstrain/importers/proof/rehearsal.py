"""The rehearsal: the original takes several steps, and the graph follows from each one's state."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from crosstrain.backends.api import share_of
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, Fields
from crosstrain.importers.original import Original, Pass
from crosstrain.importers.proof.comparison import Proof, describe_failure, typical_size
from crosstrain.importers.tracing import Trace
from crosstrain.importers.user_code import ModelFailed
from crosstrain.models.weights import Tensors
from crosstrain.results.records import Comparison, Manifest, Record
from crosstrain.study.experiments import Experiment
from crosstrain.training.parity.probes import norm

_STEPS, _STEPS_OF_A_LARGE_MODEL = 8, 3
_STEP_SIZE = 0.02


class Batching(Record):
    """The settings that decide the sizes of the batches that an experiment's model is given."""

    batch_size: int
    micro_batches: int
    scoring_batch_size: int

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        return cls(**{name: getattr(experiment, name) for name in cls.model_fields})

    def training_sizes(self, manifest: Manifest) -> Iterator[int]:
        for size in _full_and_last(manifest.count("train"), self.batch_size):
            parts = min(self.micro_batches, size)
            yield from (len(range(size)[share_of(size, n, parts)]) for n in range(parts))

    def scoring_sizes(self, manifest: Manifest) -> Iterator[int]:
        for split in ("validation", "test"):
            yield from _full_and_last(manifest.count(split), self.scoring_batch_size)


def _full_and_last(count: int, size: int) -> Iterable[int]:
    return filter(None, (min(count, size), count % size))


@dataclass(frozen=True)
class Rehearsal:
    proof: Proof
    fresh: Callable[[], Original]
    examples: Callable[[int, int], Fields]
    """A source of examples, by their count and starting position."""
    start: Tensors
    outlines: bool
    """False where only its framework's own layers run, which treat all large batches alike."""

    def comparisons(self, *modes: tuple[Trace, Collection[int]]) -> list[Comparison]:
        """Each mode is a trace with its batch sizes. The first is the one that training takes."""
        (trace, sizes), *others = ((each, self._sizes(each, own)) for each, own in modes)
        count = _STEPS if max(sizes) * _STEPS <= trace.affordable() else _STEPS_OF_A_LARGE_MODEL
        steps = [(trace, sizes[n % len(sizes)]) for n in range(max(count, len(sizes)))]
        steps += [(each, size) for each, own in others for size in own]
        original, tensors, found = self.fresh(), self.start, []
        for number, (each, size) in enumerate(steps):
            inputs = self.examples(size, number * size)
            backward = each is trace and self.proof.goes_backward(trace)
            try:
                step = self.proof.step(original, each, tensors, inputs, number, backward)
            except ModelFailed as error:
                advice = "\n  If the size is the cause, change `batch_size` or `eval_batch_size`."
                raise CrosstrainError(f"on {_batch(each, size)}, {error}{advice}") from None
            if not step.holds:
                raise self._failure(step.comparisons, each, inputs, number)
            found += step.comparisons
            tensors = _after(tensors, step.original) if each.training else tensors
        return [e.model_copy(update={"quantity": f"rehearsal_{e.quantity}"}) for e in found]

    def _sizes(self, trace: Trace, wanted: Collection[int]) -> list[int]:
        """A small batch stands in for a large one whose outline shows the same path."""
        most = trace.affordable(trace.training)
        sizes, large = {min(size, most) for size in wanted}, [n for n in wanted if n > most]
        if large and self.outlines:
            original = self.fresh()
            # The first fills any cache.
            _, usual, *own = (self._outline(original, trace, n) for n in (most, most, *large))
            sizes.update(n for n, e in zip(large, own, strict=True) if e is None or e != usual)
        return sorted(sizes, reverse=True)

    def _outline(self, original: Original, trace: Trace, size: int) -> list[object] | None:
        one = self.proof.input_spec.arguments(self.examples(1, 0))
        try:
            shaped = [np.broadcast_to(x, (size, *x.shape[1:])) for x in one]
            return original.outline(shaped, trace.training)
        except Exception:  # Then that size is computed in full, which shows any real error.
            return None

    def _failure(
        self, comparisons: list[Comparison], trace: Trace, inputs: Fields, number: int
    ) -> CrosstrainError:
        """Tell the causes apart by whether a new original fails on the same batch."""
        again = self.proof.step(self.fresh(), trace, self.start, inputs, number, trace.training)
        cause = (
            "it takes another path for a batch of this size, or for these examples"
            if not again.holds
            else "it computes something else after some steps, so it keeps state between passes"
        )
        first = next(each for each in comparisons if not each.ok)
        where = f"at step {number} of the rehearsal, on {_batch(trace, len(inputs[INPUTS]))}"
        return CrosstrainError(
            f"{describe_failure(first, where)}.\n  Its graph holds one path, and its only state "
            f"is in tensors, but {cause}."
        )


def _batch(trace: Trace, size: int) -> str:
    return f"a batch of {size} in {'training' if trace.training else 'evaluation'}"


def _after(tensors: Tensors, done: Pass) -> Tensors:
    """Take a step down each gradient, of a length that suits its tensor."""
    moved = tensors | done.statistics
    for name in moved.keys() & done.gradients.keys():
        value, gradient = moved[name], done.gradients[name]
        if length := norm(gradient) / math.sqrt(max(1, gradient.size)):
            moved[name] = np.asarray(value - gradient * (_STEP_SIZE * typical_size(value) / length))
    return moved
