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
        comparisons += compare_trial(session, trial, probes)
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


def compare_trial(session: Session, trial: Trial, probes: Iterable[Probe]) -> list[Comparison]:
    """For each quantity its first failure, or else its largest error."""
    precision = trial.blueprint.precision
    network = session.build(trial.blueprint)
    kept: dict[str, Comparison] = {}
    before = {name: value.astype(trial.blueprint.dtype) for name, value in trial.weights.items()}
    for step, (theirs, (batch, update)) in enumerate(zip(probes, trial.steps, strict=False)):
        # The optimizer's state is its own, built from the same gradients.
        network.write_state(State(before))
        ours = observe(network, trial, batch, update)
        network.apply(theirs.seen.gradients, update)
        after = network.read_state().weights
        for quantity, layer, error in (
            *_forward_errors(trial, ours, theirs.seen),
            *_gradient_errors(trial, ours.gradients, theirs.seen.gradients),
            *_state_errors(trial, before, after, theirs.weights_after),
        ):
            tolerance = getattr(TOLERANCES[precision], quantity)
            name = quantity + ("_float64" if precision == "float64" else "")
            if name not in kept or (kept[name].ok and not error <= kept[name].error):
                kept[name] = Comparison(
                    quantity=name,
                    error=error,
                    tolerance=tolerance,
                    ok=error <= tolerance,
                    layer=layer,
                    step=step,
                )
        before = theirs.weights_after
    return list(kept.values())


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
