"""Fresh weights, the same for every framework."""

import math

import numpy as np

from crosstrain.models.draws import generator
from crosstrain.models.graph import Tensor
from crosstrain.models.nodes import Shape, Weighted
from crosstrain.study.layers import Distribution, Init, VarianceScaling

# Of a standard normal that is cut at two deviations.
_DEVIATION_AFTER_CUT = math.sqrt(
    1 - 4 * math.exp(-2) / math.sqrt(math.tau) / math.erf(math.sqrt(2))
)


def initial_value(tensor: Tensor, seed: int) -> np.ndarray:
    if isinstance(tensor.node, Weighted) and tensor.role == "weight":
        rng = generator(seed, f"init/{tensor.name}")
        return _draw(tensor.node.init, tensor.shape, rng).astype(np.float32)
    return np.full(tensor.shape, tensor.role in ("weight", "running_var"), np.float32)


def _draw(init: Init, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    fan_in, fan_out = (count * math.prod(shape[2:]) for count in (shape[1], shape[0]))
    if init == "glorot_uniform":
        limit = math.sqrt(6 / (fan_in + fan_out))
        return rng.uniform(-limit, limit, shape)
    if init == "he_normal":
        init = Distribution(variance_scaling=VarianceScaling(scale=2, mode="fan_in"))
    if init.normal is not None:
        return init.normal * rng.standard_normal(shape)
    if init.truncated_normal is not None:
        return init.truncated_normal * _truncated_normal(shape, rng)
    assert init.variance_scaling
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    deviation = math.sqrt(init.variance_scaling.scale / fans[init.variance_scaling.mode])
    return deviation / _DEVIATION_AFTER_CUT * _truncated_normal(shape, rng)


def _truncated_normal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    values = rng.standard_normal(math.prod(shape))
    while len(outside := np.flatnonzero(np.abs(values) > 2)):
        values[outside] = rng.standard_normal(len(outside))
    return values.reshape(shape)
