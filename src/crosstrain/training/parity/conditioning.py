"""How far float32's rounding alone can move a step's results.

It is measured in float64, so that no fault in a float32 kernel can excuse itself.
"""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from crosstrain.backends.api import Network, NetworkSpec, State
from crosstrain.models.weights import TensorSource
from crosstrain.training.parity.errors import errors
from crosstrain.training.parity.probes import take_step
from crosstrain.training.parity.trial import TrialStep, in_float64

ROUNDING = float(np.finfo(np.float32).eps)
NUDGES = 4
# A nudge stands for one rounding, and a kernel's sums make many.
ROUNDINGS_ALLOWED = 8


def explained_errors(
    exact: Network, spec: NetworkSpec, step: TrialStep, state: State
) -> dict[tuple[str, str | None], float]:
    """Return the largest error that rounding explains, for each quantity and layer.

    `exact` is the float64 twin of the network that `spec` describes.
    """
    step, random = in_float64(step), np.random.default_rng(0)

    def noise(values: np.ndarray) -> np.ndarray:
        return ROUNDING * values * random.standard_normal(values.shape)

    plain = take_step(exact, spec, step, state)
    offsets = _batch_norm_offsets(spec, state.weights, plain.weights_after)
    explained: dict[tuple[str, str | None], float] = defaultdict(float)
    for _ in range(NUDGES):
        shifts = {n: noise(abs(w) + offsets.get(n, 0)) for n, w in state.weights.items()}
        weights = {name: value + shifts[name] for name, value in state.weights.items()}
        batch = step.batch
        if batch.inputs.dtype.kind == "f":
            batch = batch.having(inputs=batch.inputs + noise(batch.inputs.astype(np.float64)))
        nudged = take_step(exact, spec, replace(step, batch=batch), replace(state, weights=weights))
        after = {name: value - shifts[name] for name, value in nudged.weights_after.items()}
        nudged = replace(nudged, weights_after=after)
        for place, error in errors(spec, step, state.weights, nudged, plain):
            # An observed update is compared on the same gradients, so no model is to blame for it.
            if math.isfinite(error) and place[0] != "update":
                explained[place] = max(explained[place], ROUNDINGS_ALLOWED * error)
    return explained


def _batch_norm_offsets(
    spec: NetworkSpec, before: TensorSource, after: TensorSource
) -> TensorSource:
    """A batch norm subtracts the batch's scaled mean, so its bias feels that mean's rounding."""
    offsets = {}
    for node in spec.graph.of_op("batch_norm", "batch_norm_training"):
        if not spec.graph.parameters.keys() >= {*node.inputs[1:]}:
            continue
        (_, weight, bias, *statistics), momentum = node.inputs, node.attributes.get("momentum", 0)
        if momentum < 1:
            mean, variance = (
                (after[name] - momentum * before[name].astype(float)) / (1 - momentum)
                for name in statistics
            )
            scale = before[weight] / np.sqrt(abs(variance) + node.attributes["epsilon"])
            offsets[bias] = abs(mean * scale)
    return offsets
