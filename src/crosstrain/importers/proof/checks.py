"""The checks that an import must pass before it trains: purity, the proof and the rehearsal."""

import json
import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import LABELS, Fields
from crosstrain.importers.factory import ModelSource, OriginalFactory
from crosstrain.importers.input_spec import GIVEN
from crosstrain.importers.original import Original
from crosstrain.importers.proof.comparison import Proof, perturbed
from crosstrain.importers.proof.feed import ExampleFeed
from crosstrain.importers.proof.lookahead import sees_ahead
from crosstrain.importers.proof.purity import Purity
from crosstrain.importers.proof.rehearsal import Batching, Rehearsal
from crosstrain.importers.tracing import Trace
from crosstrain.importers.user_code import ModelFailed, Refusal
from crosstrain.models.weights import Tensors
from crosstrain.results.records import Comparison, Manifest

_EXAMPLES = 4
_WRITES = "the model changes it as it runs, in a way that its trace does not show"
_FROM_DATA = "the model sets it from its first batch; set it in `call` instead"


@dataclass(frozen=True)
class ImportChecks:
    factory: OriginalFactory
    proof: Proof
    feed: ExampleFeed
    traces: Sequence[Trace]
    """The traces that a run takes, with that of training first. A refusal leaves none."""
    seed: int
    start: Tensors
    watching: Callable[[], AbstractContextManager[None]]
    """A context that records what the model's code reads."""

    def comparisons(
        self, refusals: Sequence[Refusal], batchings: Collection[Batching], manifest: Manifest
    ) -> list[Comparison]:
        """Raise an error for a refusal. A disagreement in the proof is among the results."""
        runs_own_code = self._check_purity(refusals)
        found = self.proof.comparisons(self._fresh, self.traces, self.start, self._batch(0))
        if not all(each.ok for each in found):
            return found
        trained = {n for each in batchings for n in each.training_sizes(manifest)}
        scored = {n for each in batchings for n in each.scoring_sizes(manifest)}
        sizes = (trained, scored) if len(self.traces) > 1 else (trained | scored,)
        rehearsal = Rehearsal(self.proof, self._fresh, self.feed, self.start, runs_own_code)
        found += rehearsal.comparisons(*zip(self.traces, sizes, strict=True))
        spec = self.proof.input_spec
        # The user's own loss may do without the next tokens, as a masked language model's does.
        predicts_next = spec.needs_one_output or GIVEN + LABELS in spec.names
        if manifest.objective == "language_model" and predicts_next:
            self._refuse_lookahead()
        return found

    def holds_for(self, seed: int, tensors: Tensors) -> bool:
        """Say whether the graph also stands for the model that another seed makes."""
        original, inputs = self._fresh(seed), self.feed(2)
        steps = (self.proof.step(original, each, tensors, inputs, 0, False) for each in self.traces)
        return all(each.holds for each in steps)

    def _check_purity(self, refusals: Sequence[Refusal]) -> bool:
        """Raise any refusals, and say whether any code but a framework's runs in a pass."""
        batches, found = (self._batch(0), self._batch(1)), list(refusals)
        trains = not self.traces or self.traces[0].training
        try:
            found += ((_FROM_DATA, name) for name in self.factory.set_from_data(self.seed, batches))
            with self.watching():
                original = self.factory.fresh(self.seed, batches[0], exact=True)
                purity = Purity(original, self.proof.input_spec, self.start, batches, trains)
                found += purity.refusals()
        except ModelFailed:
            if not found:
                raise
        else:
            prefix = f"{self.proof.name}."
            carried = {n.removeprefix(prefix) for e in self.traces for n in e.graph.updates}
            # Without a graph, a batch norm's statistics cannot be told from other buffers.
            kept = {n for n, each in original.tensors().items() if each.is_statistic}
            found += (
                (_WRITES, n) for n in sorted(purity.written - (carried if self.traces else kept))
            )
        if found:
            lines = (f"\n  {place}: {cause}" for cause, place in dict.fromkeys(found))
            raise CrosstrainError(
                f"it cannot be carried exactly, so nothing trains:{''.join(lines)}"
                + _what_diff_can_do(self.factory.source, self.factory.classes)
            )
        return bool(purity.code)

    def _refuse_lookahead(self) -> None:
        # A branch that starts at zero would hide it.
        tensors = perturbed(self.proof.name, self.traces[0].graph, self.start)
        if any(sees_ahead(self.proof, each, tensors, self.feed(1)) for each in self.traces):
            raise CrosstrainError(
                "the model sees its targets: a token's output depends on the tokens after it, "
                "which it is to predict, so nothing trains. Give its attention a causal mask, and "
                "pad its convolutions on the left only."
            )

    def _fresh(self, seed: int | None = None) -> Original:
        return self.factory.fresh(self.seed if seed is None else seed, self._batch(0), exact=True)

    def _batch(self, number: int) -> Fields:
        count = min(_EXAMPLES, self.traces[0].affordable()) if self.traces else 2
        return self.feed(count, number * count)


def _what_diff_can_do(source: ModelSource, classes: int) -> str:
    layer, spec = source.layer, source.input_spec
    side = getattr(layer, "call", None) or getattr(layer, "file", None)
    words = ["crosstrain", "diff", str(side or "MODEL"), "OTHER"]
    for each in spec.inputs[: max(1, len(spec.model_inputs or ()))]:
        ids = f":ids={spec.vocabulary.size}" if spec.vocabulary else ""
        shape = "x".join(map(str, each.shape[1:]))
        words += ["--input", shape + ids if ids or each.dtype == "float" else "EXAMPLES.npy"]
    if side and layer.args:
        words += ["--args-a", json.dumps(layer.arguments(classes), default=str)]
    return (
        "\n  Meanwhile `diff`, which needs no import, can compare it with a port of it, or with "
        f"itself on another device or version:\n    {shlex.join(words)}"
    )
