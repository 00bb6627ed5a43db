"""Guess which uses of weights correspond, from their shapes and their places in the two models.

Where the structure leaves several ways open, a `Choice` says so, and running B settles it.
"""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from crosstrain.diff.arrays import layouts
from crosstrain.diff.matching import arrangements
from crosstrain.diff.matching.arrangements import Arrangement
from crosstrain.diff.matching.uses import Use, UseKey, Uses

ChoiceKey = tuple[str, UseKey]
_OPPOSITE_ROLES = (
    {"scale", "shift"},
    {"scale", "mean"},
    {"variance", "shift"},
    {"variance", "mean"},
)
_BOILERPLATE = re.compile(r"weight|kernel|gamma|beta|bias|embeddings|[\W_]")


@dataclass(frozen=True)
class Part:
    """Rows of one of A's matrices, and the rows of B's that they are."""

    use: Use
    theirs: np.ndarray
    ours: np.ndarray


@dataclass
class Pair:
    use: Use
    parts: list[Part]
    variant: int = 0


@dataclass(frozen=True)
class Choice:
    key: ChoiceKey
    kind: object
    """A model repeats its habits, so a choice starts as the last one of its kind was made."""
    uses: Sequence[Use]
    options: Sequence[Arrangement]
    chosen: Arrangement
    is_tie: bool
    """Whether nothing in the two models' structure favours the first option."""


@dataclass
class Hints:
    pins: dict[str, Collection[str]] = field(default_factory=dict)
    """For a tensor of B, the tensors of A that the user's map gives it."""
    ignored: tuple[Collection[str], Collection[str]] = ((), ())
    have_same_values: Callable[[str, str], bool] = lambda a, b: False

    def allow(self, a: str, b: str) -> bool:
        if a in self.ignored[0] or b in self.ignored[1]:
            return False
        return a in self.pins[b] if b in self.pins else True


class Pairing:
    def __init__(
        self, a: Uses, b: Uses, hints: Hints, chosen: dict[ChoiceKey, Arrangement]
    ) -> None:
        self.a, self.b, self._hints, self._chosen = a, b, hints, chosen
        self.pairs: dict[UseKey, Pair] = {}
        self.choices: list[Choice] = []
        inputs = range(len(a.tapes[0].inputs))
        self._bits = {1 << n: 1 << n for n in inputs}
        self._claimed = sum(self._bits)
        self._mass = cache(lambda uses, mask: uses.mass(mask))
        self._pair_all(list(a.matrices.values()), list(b.matrices.values()), self._matrices)
        self._in_a = cache(self._in_a)  # type: ignore[method-assign]
        self._pair_all(list(a.vectors.values()), list(b.vectors.values()), self._vectors)

    def of_call(self, key: str, nth: int) -> Pair | None:
        return self.pairs.get((key, None)) or self.pairs.get((key, nth))

    def _pair_all(self, theirs: list[Use], ours: list[Use], find: Callable[..., Any]) -> None:
        free_a, free_b = defaultdict[int, list[Use]](list), defaultdict[int, list[Use]](list)
        for free, uses in ((free_a, theirs), (free_b, ours)):
            for use in uses:
                free[use.columns].append(use)
        pinned = {name for names in self._hints.pins.values() for name in names}
        for use in ours:
            if use.key in self.pairs:
                continue
            allowed = [
                each
                for each in free_a[use.columns]
                if self._hints.allow(each.name, use.name)
                and (use.name in self._hints.pins or each.name not in pinned)
            ]
            if not (found := find(use, allowed, free_b[use.columns])):
                continue
            self._join(*found)
            for free, taken in zip((free_a, free_b), found, strict=True):
                free[use.columns] = [each for each in free[use.columns] if each not in taken]

    def _matrices(
        self, use: Use, theirs: list[Use], ours: list[Use]
    ) -> tuple[list[Use], list[Use]] | None:
        """Find the matrices that read the same input as this one does, on both sides."""
        is_pinned = use.name in self._hints.pins
        siblings = [
            e for e in ours if e.before == use.before and is_pinned == (e.name in self._hints.pins)
        ]
        groups = defaultdict[int, list[Use]](list)
        for each in theirs:
            groups[each.before].append(each)
        options = []
        for group in groups.values():
            own = [e for e in siblings if any(self._hints.allow(x.name, e.name) for x in group)]
            widths_a, widths_b = (Counter(each.rows for each in uses) for uses in (group, own))
            left_a, left_b = (
                [e for e in uses if widths_a[e.rows] != widths_b[e.rows]] for uses in (group, own)
            )
            if use in left_b and sum(e.rows for e in left_a) == sum(e.rows for e in left_b):
                options.append((left_a, left_b))
            elif use.rows in widths_a:
                options.append(
                    (
                        [e for e in group if e.rows == use.rows],
                        [e for e in own if e.rows == use.rows],
                    )
                )
        alike_a, alike_b = ([e for e in uses if e.rows == use.rows] for uses in (theirs, ours))
        if len(alike_a) <= len(alike_b):
            # With no matrix to spare, none can be passed over.
            spare = sum(each.bit for each in alike_a)
            passes = [
                any(e.before & spare & ~e.after & ~e.bit for e in found[0]) for found in options
            ]
            options = [
                found for found, does in zip(options, passes, strict=True) if not does
            ] or options
        return self._best(use, options, alike_b if len(alike_b) > len(alike_a) else ())

    def _vectors(
        self, use: Use, theirs: list[Use], ours: list[Use]
    ) -> tuple[list[Use], list[Use]] | None:
        def is_twin(x: Use, y: Use) -> bool:
            return (x.role, x.before, x.after) == (y.role, y.before, y.after)

        def fits(each: Use) -> bool:
            if each.role == use.role or use.name in self._hints.pins:
                return True
            return {each.role, use.role} not in _OPPOSITE_ROLES and not self._distance(use, each)

        best = min(filter(fits, theirs), key=lambda each: self._cost(use, each), default=None)
        if not best:
            return None
        twins = [e for e in ours if is_twin(e, use) and self._hints.allow(best.name, e.name)]
        found = [each for each in theirs if is_twin(each, best)], twins
        has_surplus = len(ours) > len(theirs) and use.name not in self._hints.pins
        return self._best(use, [found], ours if has_surplus else ())

    def _best(
        self, use: Use, options: Sequence[tuple[list[Use], list[Use]]], rivals: Iterable[Use]
    ) -> tuple[list[Use], list[Use]] | None:
        """`rivals` are given where B has more layers than A, and this may be one of the extra."""
        if not options:
            return None
        theirs, ours = min(options, key=lambda found: min(self._cost(use, e) for e in found[0]))
        best = min(theirs, key=lambda each: self._cost(use, each))
        is_even = sum(each.rows for each in theirs) == sum(each.rows for each in ours)
        fit = self._cost(use, best)
        if best.rows == use.rows and any(
            self._cost(e, best) < fit for e in rivals if not (is_even and e in ours)
        ):
            return None
        if not is_even:
            return [best], [use]
        if len(theirs) == len(ours):
            left, theirs = theirs[:], []
            for own in ours:
                theirs.append(min(left, key=lambda each: self._cost(own, each)))
                left.remove(theirs[-1])
        return theirs, ours

    def _cost(self, ours: Use, theirs: Use) -> tuple[int, ...]:
        masses = (
            abs(self._mass(self.b, getattr(ours, side)) - self._mass(self.a, getattr(theirs, side)))
            for side in ("before", "after")
        )
        windows = [each.step.window for each in (ours, theirs)]
        sliding = {(e.size, e.stride, e.dilation) if e else None for e in windows}
        trains = (
            self.b.numbering.weights[ours.name].trainable,
            self.a.numbering.weights[theirs.name].trainable,
        )
        return (
            self._distance(ours, theirs),
            sum(masses),
            ours.role != theirs.role,
            not self._hints.have_same_values(theirs.name, ours.name),
            len(sliding) + len(set(trains)) + (ours.step.kind != theirs.step.kind),
            sum(map(operator.ne, ours.neighbours, theirs.neighbours))
            if ours.role == "matrix"
            else 0,
            ours.name != theirs.name,
            _BOILERPLATE.sub("", ours.name) != _BOILERPLATE.sub("", theirs.name),
        )

    def _distance(self, ours: Use, theirs: Use) -> int:
        """Count the paired matrices that come before or after one of the two, and not the other."""
        masks = ((ours.before, theirs.before), (ours.after, theirs.after))
        return sum(((self._in_a(own) ^ other) & self._claimed).bit_count() for own, other in masks)

    def _in_a(self, mask: int) -> int:
        found = 0
        for bit, theirs in self._bits.items():
            found |= theirs if bit & mask else 0
        return found

    def _join(self, theirs: list[Use], ours: list[Use]) -> None:
        is_fused = [each.rows for each in theirs] != [each.rows for each in ours]
        finer = ours if len(ours) >= len(theirs) else theirs
        widths = [each.rows for each in finer]
        heads = {n for each in (*theirs, *ours) if is_fused for n in each.splits()[1]}
        options = arrangements.of_parts(widths, is_fused, heads)
        is_tie = True
        if not is_fused and len(ours) > 1:
            costs = [[self._cost(own, other) for other in theirs] for own in ours]
            options = [each for each in options if _is_plausible(each, costs)]
            is_tie = len({each[:-2] for each in costs[0]}) < len(theirs)
        # Where the structure tells the parts apart, the habits of earlier ones do not count.
        kind = (len(theirs), len(ours)) if is_tie else ours[0].key
        rows = self._choose("parts", kind, ours, options, is_tie).rows(widths)
        rows = rows if finer is ours else np.argsort(rows)
        starts = np.cumsum([0, *(each.rows for each in theirs)])
        for use, own in zip(
            ours, np.split(rows, np.cumsum([e.rows for e in ours])[:-1]), strict=True
        ):
            owners = np.searchsorted(starts, own, "right") - 1
            parts = [
                Part(theirs[n], own[owners == n] - starts[n], np.flatnonzero(owners == n))
                for n in np.unique(owners)
            ]
            self.pairs[use.key] = self._refined(use, parts, is_fused)
            self._bits[use.bit] = sum(part.use.bit for part in parts)
            self._claimed |= self._bits[use.bit]

    def _refined(self, use: Use, parts: list[Part], is_fused: bool) -> Pair:
        other = parts[0].use
        if use.role != "matrix":
            variants = len(list(layouts(other.operand.shape, use.operand.shape)))
        else:
            # A convolution over patches may be a product, with the channels first or last.
            variants = 1 + ((use.shape[2] > 1) != (other.shape[2] > 1))
        options = [Arrangement(variant=n) for n in range(variants)]
        if use.role == "matrix" and not is_fused and variants == 1:
            (blocks, heads), (their_blocks, their_heads) = use.splits(), other.splits()
            options = arrangements.of_blocks(use.rows, blocks | their_blocks, heads | their_heads)
        chosen = self._choose("blocks", len(options), [use], options)
        if len(chosen.order) > 1:
            parts = [Part(other, chosen.rows([use.rows]), parts[0].ours)]
        return Pair(use, self._rotated(use, parts), chosen.variant)

    def _rotated(self, use: Use, parts: list[Part]) -> list[Part]:
        """A rotary embedding turns neighbouring units together, or a head's two halves."""
        theirs = {size for part in parts for size in part.use.rotated_heads}
        if use.role != "matrix" or not (theirs and use.rotated_heads):
            return parts
        sizes = [n for n in sorted(theirs | use.rotated_heads) if use.rows % n == 0]
        options = [Arrangement(variant=n) for n in (0, *sizes, *(-n for n in sizes))]
        if not (size := self._choose("rotary", len(options), [use], options).variant):
            return parts
        head = np.arange(abs(size)).reshape((2, -1) if size > 0 else (-1, 2)).T.ravel()
        found = []
        for part in parts:
            within = part.theirs % len(head)
            is_turned = np.full(len(within), bool(part.use.rotated_heads))
            # Where both sides fuse all three, the values come last, and are not turned.
            if 3 in use.splits()[0] & part.use.splits()[0]:
                is_turned &= part.theirs < part.use.rows * 2 // 3
            found.append(replace(part, theirs=part.theirs + is_turned * (head[within] - within)))
        return found

    def _choose(
        self,
        name: str,
        kind: object,
        uses: list[Use],
        options: list[Arrangement],
        is_tie: bool = True,
    ) -> Arrangement:
        if len(options) == 1:
            return options[0]
        key, kind = (name, uses[0].key), (name, uses[0].role == "matrix", kind)
        earlier = (each.chosen for each in reversed(self.choices) if each.kind == kind)
        chosen = self._chosen.get(key) or next(earlier, options[0])
        chosen = chosen if chosen in options else options[0]
        self.choices.append(Choice(key, kind, uses, options, chosen, is_tie))
        return chosen


def _is_plausible(option: Arrangement, costs: Sequence[Sequence[tuple[int, ...]]]) -> bool:
    """Say whether an order suits the weights round the parts as well as the first one does."""
    places = enumerate(option.rows([1] * len(costs)))
    return sum(costs[n][other][1] - costs[n][n][1] for n, other in places) <= 0
