"""Record what a framework computes at each step of a trial.

A large model's probes would not fit in memory together, so each is read a tensor at a time.
"""

import gc
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from crosstrain.backends.api import Network, NetworkSpec, Observation, State
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.files import explaining_full_disk, replacing
from crosstrain.graph.graph import OUTPUTS, OWN_LOSS
from crosstrain.models.weights import TensorSource
from crosstrain.training.parity.trial import Trial, TrialStep

VALUES_KEPT_PER_LAYER = 100_000
EXPLODED_LOSS_FACTOR = 100
MASKED = -1e8
"""Attention hides a key with a score below this, which is no measure of a layer's size."""


class OnDemand(Mapping[str, np.ndarray]):
    """A mapping that makes a tensor each time that it is asked for, and keeps none."""

    def __init__(self, names: Iterable[str], make: Callable[[str], np.ndarray]) -> None:
        self._names, self._make = dict.fromkeys(names), make

    def __getitem__(self, name: str) -> np.ndarray:
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class Probe:
    seen: Observation
    weights_after: TensorSource


def norm(values: np.ndarray) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return math.sqrt(np.square(values, dtype=np.float64).sum())


def gradient_norm(gradients: TensorSource) -> float:
    """The norm, with a floor, since a gradient that has all but vanished is mostly rounding."""
    return max(math.hypot(*map(norm, gradients.values())), 0.01)


def all_finite(*groups: TensorSource) -> bool:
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
    weights: TensorSource = OnDemand(
        trial.weights, lambda name: trial.weights[name].astype(trial.spec.dtype)
    )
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

    def slot(name: str) -> np.ndarray:
        shape = trial.weights[State.tensor_of(name)].shape
        return np.full(shape, usual if name.endswith(":v") else 0, trial.spec.dtype)

    return State(weights, OnDemand(trial.spec.slots, slot))


def take_step(
    network: Network,
    spec: NetworkSpec,
    step: TrialStep,
    state: State,
    given: TensorSource | None = None,
) -> Probe:
    """An observed step updates from the `given` gradients, or else from its own."""
    network.write_state(state)
    last = spec.graph.last_layer
    if step.method == "predict" or not spec.graph.trainable:
        fields, has_loss = step.batch.fields, OWN_LOSS in spec.graph.outputs
        loss = float(network.score(fields)[OWN_LOSS]) if has_loss else 0.0
        seen = Observation(loss, {last: network.predict(fields)[OUTPUTS]}, {})
    elif step.method == "train":
        seen = Observation(network.train(step.batch, step.update)().loss, {}, {})
    else:
        whole = network.observe(step.batch, step.update.loss_scale)
        outputs = {
            name: values[: max(1, VALUES_KEPT_PER_LAYER // values[0].size)]
            for name, values in whole.outputs.items()
        }
        outputs = {name: np.where(values < MASKED, 0, values) for name, values in outputs.items()}
        seen = Observation(whole.loss, outputs | {last: whole.outputs[last]}, whole.gradients)
        del whole
        network.apply(given or seen.gradients, step.update)
    weights = network.read_state(with_slots=False).weights
    if step.method == "predict":
        # Of the state, a prediction could only move the statistics, by running in the wrong mode.
        weights = {n: v for n, v in weights.items() if spec.graph.parameters[n].kind == "statistic"}
    return Probe(seen, weights)


def write_probes(path: Path, backend: Backend, trials: Iterable[Trial]) -> None:
    with replacing(path) as draft, explaining_full_disk(path):
        for trial in trials:
            _add_probes(draft, backend, trial)
            gc.collect()  # A network holds itself, through its compiled steps.


def _add_probes(path: Path, backend: Backend, trial: Trial) -> None:
    """A step that blows up is the last, and is kept: the other framework must blow up too."""
    network, precision = build_network(backend, trial.spec), trial.spec.precision
    ZipFile(path, "a").close()
    for number, step in enumerate(trial.steps):
        with read_probes(path) as stored:
            earlier = stored[precision]
            probe = take_step(network, trial.spec, step, state_before(trial, earlier))
            is_last = blew_up(step, probe, earlier)
        with ZipFile(path, "a") as file:
            _add(file, f"{precision}/{number}", probe)
        del probe
        if is_last:
            break


def _add(file: ZipFile, prefix: str, probe: Probe) -> None:
    parts = {
        "loss": {"loss": np.array(probe.seen.loss)},
        "output": probe.seen.outputs,
        "gradient": probe.seen.gradients,
        "after": probe.weights_after,
    }
    for part, tensors in parts.items():
        for name, values in tensors.items():
            with file.open(f"{prefix}/{part}/{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(values), allow_pickle=False)


@contextmanager
def read_probes(path: Path) -> Iterator[dict[str, list[Probe]]]:
    """Yield each precision's probes."""
    with np.load(path, allow_pickle=False) as file:

        def part(prefix: str) -> TensorSource:
            names = (key.removeprefix(prefix) for key in file.files if key.startswith(prefix))
            return OnDemand(names, lambda name: file[prefix + name])

        probes = defaultdict[str, list[Probe]](list)
        for key in file.files:
            if match := re.fullmatch(r"((\w+)/\d+)/loss/loss", key):
                outputs, gradients, after = (
                    part(f"{match[1]}/{each}/") for each in ("output", "gradient", "after")
                )
                seen = Observation(float(file[key]), outputs, gradients)
                probes[match[2]].append(Probe(seen, after))
        yield probes
