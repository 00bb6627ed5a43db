"""Take another framework through a trial from the first one's states, and compare the two."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from crosstrain.backends import load_backend
from crosstrain.backends.protocol import Observation, Session, State, Team
from crosstrain.model.nodes import Bias, walk
from crosstrain.model.weights import Tensors
from crosstrain.study.records import Comparison, ParityRecord
from crosstrain.training.parity.probes import Probe, observe, read_probes
from crosstrain.training.parity.trial import Trial, trials
from crosstrain.training.work import Assignment, Comparing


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

Errors = Iterator[tuple[str, str | None, float]]
"""Quantity, layer and relative error, in the order of computation."""


def compare(work: Comparing, assignment: Assignment, rank: int) -> None:
    both = list(trials(work, assignment.placement))
    session = load_backend(work.framework.backend).start(both[0].blueprint, Team())
    comparisons, notes = [], []
    for trial in both:
        probes = list(read_probes(work.probe, trial.blueprint.precision))
        found = list(_compare_trial(session, trial, probes))
        if tipped := _tipped(found):
            found.remove(tipped)
            notes.append(
                f"{trial.blueprint.precision}: step {tipped.step}'s gradients differ by "
                f"{tipped.error:.2g} at {tipped.layer} and another step's agree, as when rounding "
                "tips a ReLU; for that step, the float64 gradients decide"
            )
        comparisons += _worst(found)
        if len(probes) < len(trial.steps):
            notes.append(
                f"{trial.blueprint.precision}: compared {len(probes)} of {len(trial.steps)} steps, "
                f"since the numbers then blew up in {work.reference}"
            )
    # A fault shows first where it is, and then in all that follows from it.
    stages = {name: position for position, name in enumerate(Tolerances._fields)}
    comparisons.sort(
        key=lambda each: (
            each.ok,
            0 if each.ok else stages[each.quantity.removesuffix("_float64")],
            each.ok == each.quantity.endswith("_float64"),
        )
    )
    ParityRecord(
        experiment=work.setup.name,
        framework=work.framework.name,
        reference=work.reference,
        comparisons=tuple(comparisons),
        notes=tuple(notes),
    ).write(work.record)


def _compare_trial(session: Session, trial: Trial, probes: Iterable[Probe]) -> Iterator[Comparison]:
    """One comparison for each step and quantity."""
    precision = trial.blueprint.precision
    network = session.build(trial.blueprint)
    before = {name: value.astype(trial.blueprint.dtype) for name, value in trial.weights.items()}
    for step, (theirs, (batch, update)) in enumerate(zip(probes, trial.steps, strict=False)):
        # The optimizer's state is its own, built from the same gradients.
        network.write_state(State(before))
        ours = observe(network, trial, batch, update)
        network.apply(theirs.seen.gradients, update)
        after = network.read_state().weights
        yield from _worst(
            Comparison(
                quantity=quantity + ("_float64" if precision == "float64" else ""),
                error=error,
                tolerance=getattr(TOLERANCES[precision], quantity),
                ok=error <= getattr(TOLERANCES[precision], quantity),
                layer=layer,
                step=step,
            )
            for quantity, layer, error in (
                *_forward_errors(trial, ours, theirs.seen),
                *_gradient_errors(trial, ours.gradients, theirs.seen.gradients),
                *_state_errors(trial, before, after, theirs.weights_after),
            )
        )
        before = theirs.weights_after


def _worst(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """For each quantity its first failure, or else its largest error."""
    kept: dict[str, Comparison] = {}
    for each in comparisons:
        earlier = kept.get(each.quantity)
        if earlier is None or (earlier.ok and not each.error <= earlier.error):
            kept[each.quantity] = each
    return list(kept.values())


def _tipped(found: list[Comparison]) -> Comparison | None:
    """The one step, if there is just one, whose gradients disagree in the run's own precision.

    A gradient jumps when rounding tips a ReLU, and a batch norm can magnify that without bound, so
    no tolerance holds on every batch. A faulty kernel is wrong on the other batches too.
    """
    steps = [each for each in found if each.quantity == "gradient"]
    apart = [each for each in steps if not each.ok]
    return apart[0] if len(apart) == 1 < len(steps) and math.isfinite(apart[0].error) else None


def _norm(values: np.ndarray) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return math.sqrt(np.square(values, dtype=np.float64).sum())


def _relative(ours: np.ndarray, theirs: np.ndarray, scale: float) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    distance = _norm(ours.astype(np.float64) - theirs)
    return distance / scale if scale else math.inf if distance else 0.0


def _forward_errors(trial: Trial, ours: Observation, theirs: Observation) -> Errors:
    nodes = trial.blueprint.nodes
    # An output whose true value is zero is all rounding, so the largest layer sets a floor.
    largest = max(_norm(values) / math.sqrt(values.size) for values in theirs.outputs.values())
    for node in walk(nodes):
        if node.name in theirs.outputs and not isinstance(node, Bias):
            values = theirs.outputs[node.name]
            scale = max(_norm(values), 1e-3 * largest * math.sqrt(values.size))
            quantity = "logits" if node is nodes[-1] else "layer_output"
            yield quantity, node.name, _relative(ours.outputs[node.name], values, scale)
    yield "loss", None, abs(ours.loss - theirs.loss) / max(theirs.loss, 0.01)


def _gradient_errors(trial: Trial, ours: Tensors, theirs: Tensors) -> Errors:
    # So is the gradient of a bias before a batch norm.
    floor = 0.01 * max(math.hypot(*map(_norm, theirs.values())), 0.01)
    graph = trial.blueprint.graph
    for name in reversed(graph.trainable):
        error = _relative(ours[name], theirs[name], max(_norm(theirs[name]), floor))
        yield "gradient", graph.tensors[name].node.name, error


def _state_errors(trial: Trial, before: Tensors, ours: Tensors, theirs: Tensors) -> Errors:
    blueprint = trial.blueprint
    rounding = 4 * float(np.finfo(blueprint.dtype).eps) / TOLERANCES[blueprint.precision].update
    for name, tensor in blueprint.graph.tensors.items():
        layer = tensor.node.name
        if tensor.is_parameter:
            # A tiny update cannot be known more exactly than the weight that it is added to.
            scale = _norm(theirs[name] - before[name]) + rounding * _norm(before[name])
            yield "update", layer, _relative(ours[name], theirs[name], scale)
        else:
            deviation = _norm(np.sqrt(np.abs(theirs[f"{layer}.running_var"])))
            scale = _norm(theirs[name]) + (deviation if tensor.role == "running_mean" else 0)
            yield "batch_norm_statistics", layer, _relative(ours[name], theirs[name], scale)
