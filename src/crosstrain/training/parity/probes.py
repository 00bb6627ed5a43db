"""Record what a framework computes at each step of a trial."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from crosstrain.backends.api import Network, NetworkSpec, Observation, State
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.models.weights import Tensors, write_tensors
from crosstrain.training.parity.trial import Trial, TrialStep

VALUES_KEPT_PER_LAYER = 100_000
EXPLODED_LOSS_FACTOR = 100


@dataclass(frozen=True)
class Probe:
    seen: Observation
    weights_after: Tensors


def norm(values: np.ndarray) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return math.sqrt(np.square(values, dtype=np.float64).sum())


def gradient_norm(gradients: Tensors) -> float:
    """It has a floor, since a gradient that has all but vanished is mostly rounding."""
    return max(math.hypot(*map(norm, gradients.values())), 0.01)


def all_finite(*groups: Tensors) -> bool:
    return all(np.isfinite(values).all() for group in groups for values in group.values())


def blew_up(step: TrialStep, probe: Probe, earlier: Sequence[Probe]) -> bool:
    """Say whether the numbers have grown so large that rounding would decide a comparison."""
    seen, ceiling = probe.seen, math.inf
    if earlier and step.method == "observe":
        ceiling = EXPLODED_LOSS_FACTOR * max(min(each.seen.loss for each in earlier), 1)
    finite = all_finite(seen.outputs, seen.gradients, probe.weights_after)
    return not (finite and seen.loss < ceiling)


def state_before(trial: Trial, earlier: Sequence[Probe]) -> State:
    """Return the next step's starting state, after the first framework's `earlier` probes."""
    weights = {name: value.astype(trial.spec.dtype) for name, value in trial.weights.items()}
    for step, each in zip(trial.steps, earlier, strict=False):
        if step.method == "observe":
            weights = each.weights_after
    if trial.steps[len(earlier)].method != "train":
        # The optimizer's state is each framework's own, built from the same gradients.
        return State(weights)
    # From nothing, Adam moves by each gradient's sign, and rounding decides a tiny one's. With a
    # second moment of the usual size, the step is in proportion to the gradient.
    gradients = earlier[0].seen.gradients
    usual = gradient_norm(gradients) ** 2 / sum(each.size for each in gradients.values())
    slots = {
        name: np.full_like(weights[State.tensor_of(name)], usual if name.endswith(":v") else 0)
        for name in trial.spec.slots
    }
    return State(weights, slots)


def take_step(
    network: Network, spec: NetworkSpec, step: TrialStep, state: State, given: Tensors | None = None
) -> Probe:
    """An observed step updates from the `given` gradients, or else from its own."""
    network.write_state(state)
    last = spec.graph.nodes[-1].layer
    if step.method == "predict" or not spec.graph.trainable:
        seen = Observation(0.0, {last: network.predict(step.batch.inputs)}, {})
    elif step.method == "train":
        seen = Observation(network.train(step.batch, step.update)().loss, {}, {})
    else:
        whole = network.observe(step.batch, step.update.loss_scale)
        outputs = {
            name: values[: max(1, VALUES_KEPT_PER_LAYER // values[0].size)].copy()
            for name, values in whole.outputs.items()
        }
        seen = Observation(whole.loss, outputs | {last: whole.outputs[last]}, whole.gradients)
        network.apply(given or seen.gradients, step.update)
    weights = network.read_state().weights
    if step.method == "predict":
        # Of the state, a prediction could only move the statistics, by running in the wrong mode.
        weights = {n: v for n, v in weights.items() if spec.graph.parameters[n].kind == "statistic"}
    return Probe(seen, weights)


def take_probes(backend: Backend, trial: Trial) -> list[Probe]:
    """A step that blows up is the last, and is kept: the other framework must blow up too."""
    network = build_network(backend, trial.spec)
    probes: list[Probe] = []
    for step in trial.steps:
        probes.append(take_step(network, trial.spec, step, state_before(trial, probes)))
        if blew_up(step, probes[-1], probes[:-1]):
            break
    return probes


def write_probes(path: Path, probes_by_precision: dict[str, list[Probe]]) -> None:
    tensors: Tensors = {}
    for precision, probes in probes_by_precision.items():
        for step, each in enumerate(probes):
            parts = {
                "loss": {"": np.array([each.seen.loss])},
                "output": each.seen.outputs,
                "gradient": each.seen.gradients,
                "after": each.weights_after,
            }
            for part, values in parts.items():
                tensors |= {f"{precision}/{step}/{part}/{n}": v for n, v in values.items()}
    write_tensors(path, tensors, {})


def read_probes(path: Path, precision: str) -> Iterator[Probe]:
    with safe_open(path, "numpy") as file:
        keys = file.keys()

        def part(step: int, name: str) -> Tensors:
            prefix = f"{precision}/{step}/{name}/"
            return {
                k.removeprefix(prefix): file.get_tensor(k) for k in keys if k.startswith(prefix)
            }

        step = 0
        while loss := part(step, "loss"):
            seen = Observation(float(loss[""][0]), part(step, "output"), part(step, "gradient"))
            yield Probe(seen, part(step, "after"))
            step += 1
