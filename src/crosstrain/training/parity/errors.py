"""How far apart two probes of one step are, and how far apart they may be."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from crosstrain.backends.api import NetworkSpec, Observation
from crosstrain.graph.graph import OWN_LOSS
from crosstrain.models.weights import TensorSource
from crosstrain.results.records import Comparison
from crosstrain.training.parity.probes import Probe, gradient_norm, norm
from crosstrain.training.parity.trial import TrialStep


class Tolerances(NamedTuple):
    layer_output: float
    logits: float
    loss: float
    batch_norm_statistics: float
    gradient: float
    update: float


_TEN_BITS = Tolerances(5e-2, 5e-2, 2e-2, 5e-2, 0.5, 1e-3)
TOLERANCES = {
    "float64": Tolerances(1e-9, 1e-9, 1e-9, 1e-9, 1e-9, 1e-9),
    "float32": Tolerances(2e-3, 2e-3, 5e-4, 2e-3, 0.1, 1e-3),
    "tf32": _TEN_BITS,
    "mixed_float16": _TEN_BITS,
    "mixed_bfloat16": Tolerances(0.2, 0.2, 0.1, 0.2, 0.7, 1e-3),
}

# Each quantity and the tolerance that it takes. A fault shows first where it is, and then in all
# that follows from it, so they are in the order of computation.
QUANTITIES = {name: name for name in Tolerances._fields} | {
    "train_loss": "loss",
    "train_batch_norm_statistics": "batch_norm_statistics",
    # Each framework updates from its own gradients here.
    "train_update": "gradient",
    "predict_logits": "logits",
    "predict_loss": "loss",
    "predict_batch_norm_statistics": "batch_norm_statistics",
}

Errors = Iterator[tuple[tuple[str, str | None], float]]
"""Pairs of a quantity with its layer, and the relative error there."""


def tolerance_of(quantity: str, spec: NetworkSpec) -> float:
    return getattr(TOLERANCES[spec.precision], QUANTITIES[quantity])


def errors(
    spec: NetworkSpec, step: TrialStep, before: TensorSource, ours: Probe, theirs: Probe
) -> Errors:
    prefix = "" if step.method == "observe" else f"{step.method}_"
    found = [*_output_errors(spec, ours.seen, theirs.seen)] if theirs.seen.outputs else []
    if step.method != "predict" or OWN_LOSS in spec.graph.outputs:
        loss = abs(ours.seen.loss - theirs.seen.loss) / max(abs(theirs.seen.loss), 0.01)
        found.append((("loss", None), loss))
    if step.method != "predict":
        found += _update_errors(spec, step, before, ours.weights_after, theirs.weights_after)
    if step.method == "observe":
        found += _gradient_errors(spec, ours.seen.gradients, theirs.seen.gradients)
    found += _statistics_errors(spec, ours.weights_after, theirs.weights_after)
    return (((prefix + quantity, layer), error) for (quantity, layer), error in found)


def worst_of(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Keep each quantity's first failure, or else its largest error."""
    kept: dict[str, Comparison] = {}
    for each in comparisons:
        earlier = kept.get(each.quantity)
        if earlier is None or (earlier.ok and not each.error <= earlier.error):
            kept[each.quantity] = each
    return list(kept.values())


def _relative(ours: np.ndarray, theirs: np.ndarray, scale: float) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    distance = _distance(ours, theirs)
    return distance / scale if scale else math.inf if distance else 0.0


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return norm(ours.astype(np.float64) - theirs)


def _output_errors(spec: NetworkSpec, ours: Observation, theirs: Observation) -> Errors:
    last = spec.graph.last_layer
    # An output whose true value is zero is all rounding, so the largest layer sets a floor.
    largest = max(norm(values) / math.sqrt(values.size) for values in theirs.outputs.values())
    for layer in filter(theirs.outputs.__contains__, spec.ordered.layer_outputs):
        values = theirs.outputs[layer]
        scale = max(norm(values), 1e-3 * largest * math.sqrt(values.size))
        quantity = "logits" if layer == last else "layer_output"
        yield (quantity, layer), _relative(ours.outputs[layer], values, scale)


def _gradient_errors(spec: NetworkSpec, ours: TensorSource, theirs: TensorSource) -> Errors:
    # The gradient of a bias before a batch norm is all rounding, so the whole one sets a floor.
    floor = 0.01 * gradient_norm(theirs)
    for name in filter(theirs.__contains__, reversed(spec.graph.trainable)):
        error = _relative(ours[name], theirs[name], max(norm(theirs[name]), floor))
        yield ("gradient", spec.graph.parameters[name].layer), error


def _update_errors(
    spec: NetworkSpec,
    step: TrialStep,
    before: TensorSource,
    ours: TensorSource,
    theirs: TensorSource,
) -> Errors:
    parameters = spec.graph.parameters
    changes = {
        n: _distance(theirs[n], before[n])
        for n, each in parameters.items()
        if each.kind != "statistic"
    }
    floor, tolerance = 0.0, tolerance_of("update", spec)
    if step.method == "train":
        floor = 0.01 * max(math.hypot(*changes.values()), 0.01 * max(step.update.rates))
        tolerance = tolerance_of("train_update", spec)
        # An Adam that keeps no second moment always moves by the sign, which rounding can decide.
        for group in spec.groups:
            if getattr(group.optimizer, "beta2", getattr(group.optimizer, "rho", 1)) == 0:
                changes = {n: change for n, change in changes.items() if n not in group.tensors}
    # A tiny update cannot be known more exactly than the weight that it is added to.
    rounding = 4 * float(np.finfo(spec.dtype).eps) / tolerance
    for name, change in changes.items():
        scale = max(change, floor) + rounding * norm(before[name])
        yield ("update", parameters[name].layer), _relative(ours[name], theirs[name], scale)


def _statistics_errors(spec: NetworkSpec, ours: TensorSource, theirs: TensorSource) -> Errors:
    for node in spec.graph.of_op("batch_norm", "batch_norm_training"):
        if not spec.graph.parameters.keys() >= {*node.inputs[3:]}:
            continue
        mean, variance = node.inputs[3:]
        for name, deviation in ((mean, norm(np.sqrt(np.abs(theirs[variance])))), (variance, 0)):
            error = _relative(ours[name], theirs[name], norm(theirs[name]) + deviation)
            yield ("batch_norm_statistics", node.layer), error
