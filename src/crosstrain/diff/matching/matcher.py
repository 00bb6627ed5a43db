"""Keep B loaded with A's weights, and correct the pairing by what running B shows."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from crosstrain.diff import arrays
from crosstrain.diff.causes.gaps import Gap
from crosstrain.diff.following import Anchor, Pass
from crosstrain.diff.matching.arrangements import Arrangement
from crosstrain.diff.matching.pairing import Choice, ChoiceKey, Hints, Pairing
from crosstrain.diff.matching.uses import Use, UseKey, Uses, both_uses
from crosstrain.diff.matching.weight_map import Terms, WeightMap
from crosstrain.diff.model import Model
from crosstrain.diff.record import RecordFile
from crosstrain.diff.tracing.tape import Step, Tape

Chosen = dict[ChoiceKey, Arrangement]
_MOST_TRIALS = 150


class Matcher:
    def __init__(
        self,
        model: Model,
        record: RecordFile,
        tapes: Sequence[Tape],
        hints: Hints,
        given: Mapping[str, Terms],
    ) -> None:
        self._model, self._record, self._hints, self._given = model, record, hints, given
        self.tapes = list(tapes)
        self._chosen: Chosen = {}
        self._units: dict[UseKey, np.ndarray] = {}
        self._loaded: dict[str, Hashable] = {}
        self._read_uses()

    def _read_uses(self) -> None:
        theirs = Uses([each.tape for each in self._record.contents.probes], self._record.numbering)
        self._uses = both_uses(theirs, Uses(self.tapes, self._model.numbering))
        self.use(self._chosen)

    def use(self, chosen: Chosen) -> None:
        self._chosen = chosen
        self.weights = WeightMap(
            Pairing(*self._uses, self._hints, chosen), self._units, self._given, self._hints
        )

    def load(self) -> None:
        """Give B the weights that A was tried with. Only what has changed is converted."""
        tried, identities = (
            self._record.tensors("tried"),
            {n: self.weights.identity(n) for n in self._model.own},
        )
        for name in (name for name, each in identities.items() if self._loaded.get(name) != each):
            self._model.load({name: self.weights.converted(name, tried, self._model.own[name])})
        self._loaded = identities

    def learn(self, tape: Tape) -> bool:
        """With A's weights, B may take a branch that it did not with its own."""

        def operands(*tapes: Tape) -> set[str]:
            return {each.key for own in tapes for step in own.steps for each in step.weights}

        if is_new := not operands(tape) <= operands(*self.tapes):
            self.tapes.append(tape)
            self._read_uses()
        return is_new

    def new_unit_orders(self, anchor: Anchor, gap: Gap) -> dict[UseKey, np.ndarray]:
        """Find weights whose inputs are A's in another order, as after a flatten."""
        pairs = self.weights.pairing.pairs.values()
        found = [(anchor.pair, gap.a.reader, gap.b.reader)] if anchor.pair else []
        for pair in (each for each in pairs if each.use.role != "matrix"):
            theirs, ours = (
                _step_with(gap.a.steps, pair.parts[0].use),
                _step_with(gap.b.steps, pair.use),
            )
            found += [(pair, theirs, ours)]
        orders = {}
        for pair, a, b in found:
            if not (a and b and a.input_axes and b.input_axes and gap.share_input(a, b)):
                continue
            x, y = (
                arrays.by_units(
                    own.trace.array(own.trace.tape.unpadded_input(step)), step.input_axes
                )
                for own, step in ((gap.a, a), (gap.b, b))
            )
            fits = {each.shape[1] for each in (pair.use, pair.parts[0].use)} == {y.shape[-1]}
            order = (
                arrays.unit_order(x, y, gap.twins.tolerance)
                if fits and pair.use.name not in self._given
                else None
            )
            if order is not None and not np.array_equal(
                order, self._units.get(pair.use.key, range(len(order)))
            ):
                orders[pair.use.key] = order
        return orders

    def reorder(self, orders: Mapping[UseKey, np.ndarray]) -> None:
        self._units |= orders
        self.use(self._chosen)

    def rearranged(self) -> list[str]:
        """List B's tensors that need more than a transposition, a split or a join."""
        pairs = self.weights.pairing.pairs.values()
        reordered = {key for key, order in self._units.items() if (np.diff(order) != 1).any()}
        return [
            each.use.name
            for each in pairs
            if each.use.key in reordered
            or any((np.diff(part.theirs) != 1).any() for part in each.parts)
        ]

    def search(
        self, choices: Sequence[Choice], score: Callable[[bool], float], to_beat: float
    ) -> bool:
        """Try these choices' other options, and keep the best. A score of 0 ends the search.

        `score` is told whether the structure left the choice open, so that a smaller error counts.
        """
        best, start = self._chosen, self._chosen
        for choice, chosen in islice(self._alternatives(choices, start), _MOST_TRIALS):
            self.use(chosen)
            if (found := score(choice.is_tie)) < to_beat:
                best, to_beat = chosen, found
            if not found:
                break
        self.use(best)
        return best is not start

    def _alternatives(
        self, choices: Sequence[Choice], start: Chosen
    ) -> Iterator[tuple[Choice, Chosen]]:
        """A choice changes with the later ones of its kind, and then on its own."""
        firsts = {each.kind: each for each in reversed(choices)}
        held, trials = start | {each.key: each.chosen for each in choices}, []
        for choice in reversed(firsts.values()):
            kin = {each.key for each in choices if each.kind == choice.kind}
            trials.append((choice, {key: each for key, each in start.items() if key not in kin}))
        kinds = Counter(each.kind for each in choices)
        trials += [(choice, held) for choice in choices if kinds[choice.kind] > 1]
        for choice, others in trials:
            for option in (each for each in choice.options if each != choice.chosen):
                yield choice, others | {choice.key: option}

    def open_choices(
        self, done: Pass, anchor: Anchor, holds: Callable[[Anchor], bool]
    ) -> list[Choice]:
        """List the choices before an anchor that no agreeing anchor has confirmed."""
        # A later anchor starts from A's values, and so says nothing of what came before.
        end = next(n for n, each in enumerate(done.anchors) if each is anchor)
        uses = [(e.pair.use, n < end and holds(e)) for n, e in enumerate(done.anchors) if e.pair]
        sound = sum({use.bit for use, _ in uses}) - sum({use.bit for use, does in uses if not does})
        target = anchor.pair.use.bit if anchor.pair else None
        found = []
        for choice in self.weights.pairing.choices:
            joined = sound
            for use in choice.uses:
                joined &= use.after & ~use.before & ~use.bit
            is_before = target is None or any((use.after | use.bit) & target for use in choice.uses)
            if is_before and not joined and not all(use.name in self._given for use in choice.uses):
                found.append(choice)
        return found


def _step_with(steps: Sequence[Step], use: Use) -> Step | None:
    return next(
        (step for step in steps if any(use.name in each.tensors for each in step.weights)), None
    )
