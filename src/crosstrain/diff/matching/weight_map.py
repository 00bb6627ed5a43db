"""For each element of B's weights, the elements of A's that it is the sum of."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from crosstrain.diff.arrays import layouts
from crosstrain.diff.matching.pairing import Hints, Pair, Pairing, Part
from crosstrain.diff.matching.uses import Use, UseKey
from crosstrain.diff.tracing.tape import Operand

Terms = list[np.ndarray]
"""Arrays of a tensor's shape, which hold numbers of A's elements, or −1 for none."""


@dataclass(frozen=True)
class _Source:
    """Some elements of a tensor of B, and A's elements for them. Both are worked out on demand."""

    identity: Hashable
    elements: Callable[[], tuple[np.ndarray, np.ndarray]]
    is_added: bool = False


class WeightMap:
    def __init__(
        self,
        pairing: Pairing,
        units: Mapping[UseKey, np.ndarray],
        given: Mapping[str, Terms],
        hints: Hints,
    ) -> None:
        """`units` reorders the inputs of some uses, and `given` is the user's own map."""
        self.pairing, self._units, self._given = pairing, units, given
        self.a, self.b = pairing.a.numbering, pairing.b.numbering
        self._sources = defaultdict[str, list[_Source]](list)
        self._terms: dict[str, Terms] = {}
        self._taken: set[str] = set()
        self.idle: dict[str, str] = {}
        """Biases of B that stay at zero, each with the one beside it that holds A's."""
        self.lost_biases: dict[UseKey, list[tuple[Operand, Part]]] = defaultdict(list)
        """For a matrix of B, the biases of A that nothing in B stands for."""
        for pair in pairing.pairs.values():
            if pair.use.name in given and pair.use.role == "matrix":
                pair.parts = self._given_parts(pair)
            self._add_pair(pair)
        self._add_biases()
        self._add_the_rest(hints)

    def identity(self, name: str) -> Hashable:
        return () if name in self._given else tuple(each.identity for each in self._sources[name])

    def terms(self, name: str) -> Terms:
        if name in self._given:
            return self._given[name]
        if name not in self._terms:
            weight, terms = self.b.weights[name], list[np.ndarray]()
            for source in self._sources[name]:
                ours, theirs = (each.ravel() for each in source.elements())
                own = ours - self.b.starts[name]
                if not (inside := (own >= 0) & (own < weight.size)).all():
                    own, theirs = own[inside], theirs[inside]
                if not terms or (source.is_added and (terms[-1][own] >= 0).any()):
                    terms.append(np.full(weight.size, -1, self.a.dtype))
                # A tensor that only B ties keeps its first source.
                terms[-1][own] = np.where(terms[-1][own] < 0, theirs, terms[-1][own])
            self._terms[name] = [each.reshape(weight.shape) for each in terms]
        return self._terms[name]

    def is_matched(self, name: str) -> bool:
        return name in self.idle or name in self._given or bool(self._sources[name])

    def origins(self, name: str) -> list[str]:
        return list(dict.fromkeys(own for term in self.terms(name) for own in self.a.names(term)))

    def converted(
        self, name: str, tensors: Mapping[str, np.ndarray], own: np.ndarray
    ) -> np.ndarray:
        """Give a tensor of B from A's. Where nothing matches, a bias is 0 and a scale is 1."""
        if terms := self.terms(name):
            values = sum(self.a.gather(tensors, term) for term in terms)
            return np.where((terms[0] >= 0) | (name in self._given), values, own)
        if self.is_matched(name):
            return np.zeros_like(own)
        use = self.pairing.b.of_tensor(name)
        if not (use and self.b.weights[name].trainable):
            return own
        is_bias = use.name != name or use.role == "shift"
        return np.zeros_like(own) if is_bias else np.ones_like(own) if use.role == "scale" else own

    @cached_property
    def readers(self) -> dict[str, list[str]]:
        """For each tensor of A, the tensors of B that come from it."""
        found: dict[str, list[str]] = {name: [] for name in self.a.weights}
        for name in self.b.weights:
            for origin in self.origins(name):
                found[origin].append(name)
        return found

    def _add_pair(self, pair: Pair) -> None:
        units = self._units.get(pair.use.key)
        for part in pair.parts:
            identity = (
                pair.use.key,
                part.use.key,
                part.theirs.tobytes(),
                part.ours.tobytes(),
                pair.variant,
                None if units is None else units.tobytes(),
            )
            elements = partial(self._elements, pair, part, units)
            self._add(pair.use.operand, part.use.operand, _Source(identity, elements))

    def _elements(
        self, pair: Pair, part: Part, units: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        theirs = part.use.index(self.a)[part.theirs]
        if units is not None:
            theirs = theirs[:, units]
        elif pair.use.role != "matrix":
            theirs = list(layouts(part.use.operand.shape, pair.use.operand.shape))[pair.variant](
                theirs
            )
        ours = pair.use.index(self.b)[part.ours]
        if pair.use.role == "matrix" and pair.variant:
            return ours.swapaxes(1, 2), theirs.swapaxes(1, 2)
        return ours, theirs

    def _add(self, ours: Operand, theirs: Operand, source: _Source) -> None:
        for name in self.b.stored_in(ours):
            self._sources[name].append(source)
        self._taken.update(self.a.stored_in(theirs))

    def _add_biases(self) -> None:
        """A bias follows its matrix's rows. Two that are summed may be one on the other side."""
        pairs = [each for each in self.pairing.pairs.values() if each.use.role == "matrix"]
        parts = [(pair.use, part) for pair in pairs for part in pair.parts]
        for use, part in parts:
            if use.biases and part.use.biases and not use.key[1]:
                self._add_bias(use.biases[0], part.use.biases[0], part)
        for use, part in parts:
            if part.use.biases and not use.biases:
                partners = [
                    (e, p)
                    for e, p in parts
                    if p.use in part.use.summed_with and e in use.summed_with
                ]
                if found := next(((e, p) for e, p in partners if e.biases), None):
                    self._add_bias(found[0].biases[0], part.use.biases[0], found[1])
                else:
                    self.lost_biases[use.key].append((part.use.biases[0], part))
        for use in (pair.use for pair in pairs if pair.use.biases):
            name, beside = use.biases[0].tensors[0], (x for e in use.summed_with for x in e.biases)
            if (
                not self._sources[name]
                and (holder := next(beside, None))
                and self._sources[holder.tensors[0]]
            ):
                self.idle[name] = holder.tensors[0]

    def _add_bias(self, ours: Operand, theirs: Operand, part: Part) -> None:
        def elements() -> tuple[np.ndarray, np.ndarray]:
            own, other = self.b.index(str(ours.layout)), self.a.index(str(theirs.layout))
            return own.ravel()[part.ours], other.ravel()[part.theirs]

        identity = ours.layout, theirs.layout, part.theirs.tobytes(), part.ours.tobytes()
        if all(each.identity != identity for each in self._sources[ours.tensors[0]]):
            self._add(ours, theirs, _Source(identity, elements, is_added=True))

    def _add_the_rest(self, hints: Hints) -> None:
        """Pair whole tensors that are used in unlike ways, or not at all, if that is plain."""
        given = {own for name in self._given for own in self.origins(name)}
        theirs = [name for name in self.a.weights if name not in self._taken | given]
        ours = [name for name in self.b.weights if not self.is_matched(name)]

        def kind(name: str, side: str) -> tuple[int, bool]:
            uses = getattr(self.pairing, side)
            return uses.numbering.weights[name].size, uses.of_tensor(name) is None

        kinds = {name: kind(name, "a") for name in theirs}
        for name in ours:
            own = kind(name, "b")
            fits = [e for e in theirs if kinds[e][0] == own[0] and hints.allow(e, name)]
            named = [each for each in fits if each == name or name in hints.pins]
            is_matrix = sum(n > 1 for n in self.b.weights[name].shape) > 1
            alike = [
                e
                for e in fits
                if kinds[e] == own and (own[1] or (is_matrix and self._has_shape(e, name)))
            ]
            if found := next(iter(named or alike), None):
                theirs.remove(found)
                whole = [
                    Operand("other", (n,), e.weights[n].shape, n)
                    for n, e in ((name, self.b), (found, self.a))
                ]
                self._add(
                    whole[0], whole[1], _Source((name, found), partial(self._whole, name, found))
                )
                for lost in self.lost_biases.values():
                    lost[:] = [each for each in lost if found not in each[0].tensors]

    def _has_shape(self, theirs: str, ours: str) -> bool:
        shapes = self.a.weights[theirs].shape, self.b.weights[ours].shape
        return len({tuple(sorted(n for n in shape if n > 1)) for shape in shapes}) == 1

    def _whole(self, ours: str, theirs: str) -> tuple[np.ndarray, np.ndarray]:
        own, other = self.b.index(ours), self.a.index(theirs)
        return own, next(layouts(other.shape, own.shape))(other)

    def _given_parts(self, pair: Pair) -> list[Part]:
        """Read from the user's map which row of A each row of B is."""
        use, parts = pair.use, list[Part]()
        if not (terms := self._given[use.name]):
            return pair.parts
        firsts = terms[0].ravel()[use.index(self.b)[:, 0, 0] - self.b.starts[use.name]]
        siblings: list[Use] = [
            e for e in self.pairing.a.matrices.values() if e.before == pair.parts[0].use.before
        ]
        for other in (each for each in siblings if each.columns == use.columns):
            index = other.index(self.a).reshape(other.rows, -1)
            rows, columns = np.nonzero(np.isin(index, firsts))
            row_of = dict(zip(index[rows, columns].tolist(), rows.tolist(), strict=True))
            if ours := [row for row, first in enumerate(firsts.tolist()) if first in row_of]:
                parts.append(
                    Part(other, np.array([row_of[firsts[row]] for row in ours]), np.array(ours))
                )
        return parts if sum(len(part.ours) for part in parts) == use.rows else pair.parts
