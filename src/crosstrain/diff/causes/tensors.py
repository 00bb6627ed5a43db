"""Differences between the weights themselves: unmatched, tied, frozen, penalised, initialised."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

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
    """Give one for each pair of layers with unmatched tensors, but for those already `explained`."""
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
    """Find the other side's layer: by a paired tensor of this one, or else by its place in the order."""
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


def tie_differences(weights: WeightMap) -> Iterator[tuple[Difference, list[str]]]:
    """Yield each with the tensors of B whose gradients it explains."""
    parts = [(pair.use, part) for pair in weights.pairing.pairs.values() for part in pair.parts]
    for side in "AB":
        groups = defaultdict[str, list[tuple[Use, Use]]](list)
        for ours, part in parts:
            own, other = (part.use, ours) if side == "A" else (ours, part.use)
            if sum(p.use is part.use for _, p in parts) == sum(u is ours for u, _ in parts) == 1:
                groups[own.name].append((own, other))
        for name, group in groups.items():
            numbering = weights.a if side == "A" else weights.b
            size = sum(own.rows * own.columns for own, _ in group)
            if (
                len(others := dict.fromkeys(e.name for _, e in group)) > 1
                and size > numbering.weights[name].size
            ):
                a, b = next(each for each in group if each[1].name != group[0][1].name)[
                    :: 1 if side == "A" else -1
                ]
                cause = f"`{name}` is tied in {side}, where the other has {listed(f'`{e}`' for e in others)} apart"
                uses = [each[side == "A"] for each in group]
                names = [n for use in uses for x in (use.operand, *use.biases) for n in x.tensors]
                found = Difference.at(a.place, b.place, "structure", cause, 1.0, b.position)
                yield found.model_copy(update={"explains_tensors": True}), names


def training_differences(
    weights: WeightMap, compares_settings: bool
) -> Iterator[tuple[Difference, str]]:
    """Compare what is frozen and what is penalised. Yield each with B's tensor."""
    for name, weight in weights.b.weights.items():
        if not (origins := weights.origins(name)):
            continue
        theirs = [weights.a.weights[each] for each in origins]
        beside = [
            weights.b.weights[each] for each, holder in weights.idle.items() if holder == name
        ]
        trains = any(each.trainable for each in (weight, *beside))
        is_sum = len(weights.terms(name)) > 1
        states = {any(e.trainable for e in theirs)} if is_sum else {e.trainable for e in theirs}
        if states != {trains}:
            origin = next(
                n for n, each in zip(origins, theirs, strict=True) if each.trainable != trains
            )
            cause = f"it is frozen in {'A, and trains in B' if trains else 'B, and trains in A'}"
            yield between_tensors(weights, origin, name, "gradient", cause), name
        for key in (
            dict.fromkeys([*theirs[0].settings, *weight.settings])
            if compares_settings and trains
            else ()
        ):
            a, b = (each.settings.get(key, "none") for each in (theirs[0], weight))
            if differ(a, b):
                is_half = (
                    "L2" in key
                    and isinstance(a, float)
                    and not (differ(2 * a, b) and differ(a / 2, b))
                )
                hint = " (Paddle's `L2Decay(c)` is Keras's `l2(c / 2)`)" if is_half else ""
                yield (
                    between_tensors(
                        weights, origins[0], name, "gradient", contrast(key, a, b) + hint
                    ),
                    "",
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
            _STANDARD_ERRORS / math.sqrt(a.size) * max(a.std(), b.std()) + 1e-6 * np.abs(a).max()
        )
        is_constant = (a.std() == 0) != (b.std() == 0)
        if is_constant or (
            a.size > 1 and max(abs(a.mean() - b.mean()) / 1.5, abs(a.std() - b.std())) > margin
        ):
            start = (f"{round(e.mean(), 2) + 0:g} ± {e.std():.2g}" for e in (a, b))
            cause = f"the initialiser differs: {contrast(f'`{name}`', *start)}"
            yield between_tensors(weights, origins[0], name, "weights", cause)
