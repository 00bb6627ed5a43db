"""Differences between the weights themselves: unmatched, tied, frozen, penalised, initialised."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from crosstrain.diff.causes.settings import differ
from crosstrain.diff.findings import LAST, Difference, Place, Stage, contrast, dimensions
from crosstrain.diff.matching.uses import Use
from crosstrain.diff.matching.weight_map import WeightMap
from crosstrain.diff.tracing.tape import Module
from crosstrain.wording import listed

_STANDARD_ERRORS = 5


def place_of_tensor(weights: WeightMap, side: str, name: str) -> tuple[Place, tuple[float, int]]:
    uses = getattr(weights.pairing, side)
    if use := uses.of_tensor(name):
        return use.place, use.position
    path = uses.numbering.weights[name].module
    return Place(Module(path, path.rpartition("/")[2])), LAST


def between_tensors(
    weights: WeightMap, a: str, b: str, stage: Stage, cause: str, error: float = 1.0
) -> Difference:
    (theirs, _), (ours, position) = (
        place_of_tensor(weights, "a", a),
        place_of_tensor(weights, "b", b),
    )
    return Difference.at(theirs, ours, stage, cause, error, position)


def unmatched_differences(
    weights: WeightMap, names: Sequence[Collection[str]], explained: Sequence[Collection[str]]
) -> Iterator[Difference]:
    """Give one for each pair of layers with unmatched tensors, unless it is `explained`."""
    layers = defaultdict[tuple[Place, Place], list[tuple[str, str, Use | None]]](list)
    positions = {}
    for side, own, paths in zip("ab", names, explained, strict=True):
        uses = getattr(weights.pairing, side)
        for name, use in ((name, uses.of_tensor(name)) for name in own):
            if use and use.place.module.path not in paths:
                other, position = _opposite(weights, side, use)
                places = (use.place, other) if side == "a" else (other, use.place)
                positions[places] = use.position if side == "b" else position
                shape = dimensions(uses.numbering.weights[name].shape)
                layers[places].append(
                    (side.upper(), f"`{name}` ({shape})", use if use.name == name else None)
                )
    for places, tensors in layers.items():
        label, first, use = tensors[0]
        sides = {
            label: listed(text for own, text, _ in tensors if own == label)
            for label, _, _ in tensors
        }
        if len(sides) == 2:
            cause = f"the weights do not fit: A has {sides['A']}, and B {sides['B']}"
        elif len(tensors) == 1 and not use:
            cause = f"only {label} has a bias here, {first}"
        else:
            cause = f"nothing matches {label}'s {sides[label]}"
        yield Difference.at(*places, "structure", cause, 1.0, positions[places])


def _opposite(weights: WeightMap, side: str, use: Use) -> tuple[Place, tuple[float, int]]:
    """Find the other side's layer, by a paired tensor of this one or by its place in the order."""
    pairing = weights.pairing
    pairs = [
        (part.use, pair.use)[:: 1 if side == "a" else -1]
        for pair in pairing.pairs.values()
        for part in pair.parts
    ]
    same = [other for own, other in pairs if own is use] or [
        o for own, o in pairs if own.place.module == use.place.module
    ]
    if same:
        return same[0].place, same[0].position
    uses = pairing.b if side == "a" else pairing.a
    earlier = max(
        (e for e in pairs if e[0].position < use.position),
        key=lambda e: e[0].position,
        default=None,
    )
    start, paired = earlier[1].position if earlier else (0, 0), {other for _, other in pairs}
    ahead = sorted((each for each in uses if each.position > start), key=lambda each: each.position)
    if ahead and ahead[0] not in paired:
        return ahead[0].place, ahead[0].position
    return Place(uses.tapes[0].modules[0]), ahead[0].position if ahead else LAST


class Tie(NamedTuple):
    difference: Difference
    side: str
    tensors: list[str]
    """Those of B whose gradients it explains."""


def tie_differences(weights: WeightMap) -> Iterator[Tie]:
    pairs = [(part.use, pair.use) for pair in weights.pairing.pairs.values() for part in pair.parts]
    counts = Counter(use for pair in pairs for use in pair)
    for side, label, numbering in ((0, "A", weights.a), (1, "B", weights.b)):
        groups = defaultdict[str, list[tuple[Use, Use]]](list)
        # A fused matrix also meets several others, and is no tie.
        for pair in (each for each in pairs if counts[each[0]] == counts[each[1]] == 1):
            groups[pair[side].name].append(pair)
        for name, group in groups.items():
            others = list(dict.fromkeys(pair[1 - side].name for pair in group))
            size = sum(pair[side].rows * pair[side].columns for pair in group)
            if len(others) == 1 or size <= numbering.weights[name].size:
                continue
            a, b = next(pair for pair in group if pair[1 - side].name == others[1])
            apart = listed(f"`{each}`" for each in others)
            cause = f"`{name}` is tied in {label}, where the other has {apart} apart"
            found = Difference.at(a.place, b.place, "structure", cause, 1.0, b.position)
            names = [n for _, use in group for x in (use.operand, *use.biases) for n in x.tensors]
            yield Tie(found.model_copy(update={"explains_tensors": True}), label, names)


def frozen_differences(weights: WeightMap) -> Iterator[tuple[Difference, str]]:
    """Yield each with B's tensor. Of two biases that are added together, one may be frozen."""
    for name, weight in weights.b.weights.items():
        theirs = {each: weights.a.weights[each].trainable for each in weights.origins(name)}
        beside = [weights.b.weights[e] for e, holder in weights.idle.items() if holder == name]
        trains = any(each.trainable for each in (weight, *beside))
        if len(weights.terms(name)) > 1 and any(theirs.values()) == trains:
            continue
        if origin := next((each for each, does in theirs.items() if does != trains), None):
            cause = f"it is frozen in {'A, and trains in B' if trains else 'B, and trains in A'}"
            yield between_tensors(weights, origin, name, "gradient", cause), name


def setting_differences(weights: WeightMap, remark: str) -> Iterator[Difference]:
    """Compare penalties, constraints and factors on the learning rate."""
    for name, ours in weights.b.weights.items():
        for origin in weights.origins(name)[: ours.trainable]:
            theirs = weights.a.weights[origin]
            for key in theirs.settings | ours.settings:
                a, b = (each.settings.get(key, "none") for each in (theirs, ours))
                is_half = isinstance(a, float) and not (differ(2 * a, b) and differ(a / 2, b))
                hint = (
                    " (Paddle's `L2Decay(c)` is Keras's `l2(c / 2)`)"
                    if is_half and "L2" in key
                    else remark
                )
                if differ(a, b):
                    yield between_tensors(
                        weights, origin, name, "gradient", contrast(key, a, b) + hint
                    )


def initialiser_warnings(
    weights: WeightMap, theirs: Mapping[str, np.ndarray], ours: Mapping[str, np.ndarray]
) -> Iterator[Difference]:
    for name, weight in weights.b.weights.items():
        if not (weight.trainable and weight.size and (origins := weights.origins(name))):
            continue
        a, b = (
            np.asarray(e, np.float64)
            for e in (weights.converted(name, theirs, ours[name]), ours[name])
        )
        b = b + sum(
            ours[each].reshape(b.shape) for each, holder in weights.idle.items() if holder == name
        )
        margin = (
            max(_STANDARD_ERRORS / math.sqrt(a.size), 0.05) * max(a.std(), b.std())
            + 1e-6 * np.abs(a).max()
        )
        is_constant = (a.std() == 0) != (b.std() == 0)
        if is_constant or (
            a.size > 1 and max(abs(a.mean() - b.mean()) / 1.5, abs(a.std() - b.std())) > margin
        ):
            start = (f"{round(e.mean(), 2) + 0:g} ± {e.std():.2g}" for e in (a, b))
            cause = "the initialiser gives `{}` {} in A and {} in B".format(name, *start)
            yield between_tensors(weights, origins[0], name, "weights", cause)
