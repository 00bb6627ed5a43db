"""Check a conversion of weights: B's own against what the map makes of A's."""

from collections.abc import Iterator, Mapping

import numpy as np

from crosstrain.diff.arrays import relative_error, same_values
from crosstrain.diff.causes.tensors import between_tensors
from crosstrain.diff.findings import UNKNOWN, Difference, number
from crosstrain.diff.matching.uses import Use
from crosstrain.diff.matching.weight_map import WeightMap

Tensors = Mapping[str, np.ndarray]
_FLOAT32 = 1e-6
_SIXTEEN_BITS = 5e-3


def conversion_differences(
    weights: WeightMap, theirs: Tensors, ours: Tensors
) -> Iterator[Difference]:
    def compared(names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        shape = ours[names[0]].shape
        return (
            np.sum(
                [weights.converted(name, theirs, ours[name]).reshape(shape) for name in names], 0
            ),
            np.sum([ours[name].reshape(shape) for name in names], 0),
        )

    for name in weights.b.weights:
        if not (origins := weights.origins(name)):
            continue
        if (
            relative_error(*compared([name])[::-1]) <= _FLOAT32
            and name not in weights.idle.values()
        ):
            continue
        # Only the sum of two biases that are added together matters.
        use = weights.pairing.b.of_tensor(name)
        is_bias = use is not None and use.name != name
        beside = (
            [x.tensors[0] for e in use.summed_with for x in e.biases] if use and is_bias else []
        )
        beside = [
            each for each in beside[:1] if each != name and ours[each].size == ours[name].size
        ]
        wanted, found = compared([name, *beside])
        if (error := relative_error(found, wanted)) > _FLOAT32:
            cause = _cause(weights, name, theirs, ours, (wanted, found), beside)
            yield between_tensors(weights, origins[0], name, "weights", f"`{name}` {cause}", error)


def _cause(
    weights: WeightMap,
    name: str,
    theirs: Tensors,
    ours: Tensors,
    values: tuple[np.ndarray, np.ndarray],
    beside: list[str],
) -> str:
    wanted, found = values
    origins, use = weights.origins(name), weights.pairing.b.of_tensor(name)
    if same_values(found, wanted, _FLOAT32):
        return _order_cause(
            use if use and use.name == name else None, wanted, found, theirs[origins[0]]
        )
    if len(terms := weights.terms(name)) > 1:
        for term in terms:
            if same_values(found, weights.a.gather(theirs, term), _FLOAT32):
                return (
                    f"holds only `{weights.a.names(term)[0]}`, and needs the sum of A's two biases"
                )
    if beside:
        return f"and `{beside[0]}` are two biases that are added together, and their sum is not A's"
    for other, weight in weights.b.weights.items():
        fits = (
            other != name and weight.size == found.size and weights.origins(other) and np.ptp(found)
        )
        if fits and same_values(found, weights.converted(other, theirs, ours[other]), _FLOAT32):
            return f"holds the values that belong in `{other}`"
    if relative_error(found, wanted) <= _SIXTEEN_BITS:
        return "differs by about the rounding of 16 bits"
    ratio = float(np.vdot(found, wanted) / (np.vdot(wanted, wanted) or 1))
    if ratio and relative_error(found, ratio * wanted) <= _FLOAT32:
        return f"is {number(ratio)} times A's `{origins[0]}`"
    return f"has other values than A's `{origins[0]}`, as if it was never loaded"


def _order_cause(use: Use | None, wanted: np.ndarray, found: np.ndarray, source: np.ndarray) -> str:
    def equal(x: np.ndarray, y: np.ndarray) -> bool:
        return relative_error(x, y) <= _FLOAT32

    squeezed = [each.squeeze() for each in (wanted, found)]
    if squeezed[0].ndim == 2 and equal(squeezed[1].T, squeezed[0]):
        return "is transposed: a square matrix loads either way"
    blocks = (
        "has its blocks in another order, such as the gates of an LSTM or a GRU, or fused "
        "queries, keys and values"
    )
    if not (use and use.role == "matrix" and use.operand.shape == wanted.shape):
        return (
            blocks if use is None else "has its values in another order, such as that of a flatten"
        )
    a, b = use.arranged(wanted), use.arranged(found)
    if equal(np.sort(b, 2), np.sort(a, 2)):
        return "has its kernel flipped, or its height and width transposed"
    if equal(np.sort(b, 1), np.sort(a, 1)):
        return "has its inputs in another order: the flatten order, or a concatenation's, differs"
    if equal(np.sort(b, 0), np.sort(a, 0)):
        return blocks
    if a.shape[0] == a.shape[1] and equal(b.swapaxes(0, 1), a):
        return "has its inputs and its outputs transposed"
    if equal(found.ravel(), source.ravel()):
        return "was copied or reshaped, and needs to be transposed"
    return f"has the right values in another order; {UNKNOWN}"
