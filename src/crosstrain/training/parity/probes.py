"""Record what the first framework computes at each step of a trial."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from crosstrain.backends import load_backend
from crosstrain.backends.protocol import Batch, Network, Observation, Session, State, Team, Update
from crosstrain.model.tensor_files import write_tensors
from crosstrain.model.weights import Tensors
from crosstrain.training.parity.trial import Trial, trials
from crosstrain.training.work import Assignment, Probing

VALUES_KEPT_PER_LAYER = 100_000
EXPLODED_LOSS_FACTOR = 100


@dataclass(frozen=True)
class Probe:
    seen: Observation
    weights_after: Tensors


def observe(network: Network, trial: Trial, batch: Batch, update: Update) -> Observation:
    """With each layer's output cut to its first few examples, and the logits whole."""
    seen = network.observe(batch, update.loss_scale) if trial.blueprint.graph.trainable else None
    if seen is None:
        return Observation(0.0, {trial.blueprint.nodes[-1].name: network.predict(batch.inputs)}, {})
    outputs = {
        name: values[: max(1, VALUES_KEPT_PER_LAYER // values[0].size)].copy()
        for name, values in seen.outputs.items()
    }
    last = trial.blueprint.nodes[-1].name
    return Observation(seen.loss, outputs | {last: seen.outputs[last]}, seen.gradients)


def take_probes(session: Session, trial: Trial) -> Iterator[Probe]:
    """Ends early if the run blows up: rounding would then decide, and training will report it."""
    network = session.build(trial.blueprint)
    network.write_state(State(trial.weights))
    ceiling = math.inf
    for batch, update in trial.steps:
        seen = observe(network, trial, batch, update)
        if not seen.loss < ceiling:
            return
        ceiling = min(ceiling, EXPLODED_LOSS_FACTOR * max(seen.loss, 1))
        network.apply(seen.gradients, update)
        after = network.read_state().weights
        if not all(np.isfinite(v).all() for v in (*after.values(), *seen.gradients.values())):
            return
        yield Probe(seen, after)


def probe(work: Probing, assignment: Assignment, rank: int) -> None:
    both = list(trials(work, assignment.placement))
    session = load_backend(work.framework.backend).start(both[0].blueprint, Team())
    write_probes(work.probe, {t.blueprint.precision: list(take_probes(session, t)) for t in both})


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
