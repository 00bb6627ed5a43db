"""What both presets share: the variables' layout, dropout and batch norm. Images are N×C×H×W."""

import math
from typing import cast

import numpy as np
import paddle
from paddle.nn import functional

from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.forward import Forward, Pass, Value
from crosstrain.backends.paddle.peers import DifferentiableSum, Peers
from crosstrain.models import nodes


class Layers(Forward):
    variables: dict[str, Value]

    def __init__(self, spec: NetworkSpec, peers: Peers) -> None:
        self.spec = spec
        self.peers = peers

    def to_native(self, name: str, stored: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(stored.T if stored.ndim == 2 else stored, self.spec.dtype)

    def to_stored(self, name: str, native: np.ndarray) -> np.ndarray:
        return native.T if native.ndim == 2 else native

    def load(self, values: np.ndarray) -> Value:
        """A batch of inputs or of masks, as a tensor in these layers' layout."""
        values = values.transpose((0, 3, 1, 2)) if values.ndim == 4 else values
        if paddle.is_tensor(values):
            return cast("Value", values).contiguous()
        return paddle.to_tensor(np.ascontiguousarray(values))

    def unload(self, x: Value) -> np.ndarray:
        values = x.astype(self.spec.dtype).numpy()
        return values.transpose(0, 2, 3, 1) if values.ndim == 4 else values

    def dropout(self, node: nodes.Dropout, x: Value, now: Pass) -> Value:
        if not (now.training and node.rate):
            return x
        return x * (now.masks[node.name].astype(x.dtype) * (1 / (1 - node.rate)))

    def batch_norm(self, node: nodes.BatchNorm, x: Value, now: Pass) -> Value:
        weight, bias, mean, variance = (self.variables[f"{node.name}.{r}"] for r in node.tensors)
        if node.frozen or not now.training:
            return functional.batch_norm(
                x, mean, variance, weight, bias, epsilon=node.epsilon, use_global_stats=True
            )
        # Given a single value for each channel, Paddle's kernel returns its input as it is.
        if self.peers.size > 1 or x.shape[0] * math.prod(node.in_shape[:-1]) == 1:
            seen_mean = self._mean_over_batch(node, x, now)
            centred = x - _per_channel(seen_mean, x)
            seen_variance = self._mean_over_batch(node, centred * centred, now)
            scale = weight * paddle.rsqrt(seen_variance + node.epsilon)
            y = centred * _per_channel(scale, x) + _per_channel(bias, x)
        else:
            # The kernel's momentum is a float32. At 0 it just hands the batch's statistics over.
            seen_mean, seen_variance = paddle.zeros_like(mean), paddle.zeros_like(variance)
            y = functional.batch_norm(
                x, seen_mean, seen_variance, weight, bias, True, momentum=0.0, epsilon=node.epsilon
            )
            if self.spec.device == "gpu":
                # cuDNN hands over the unbiased variance.
                wide = x.detach().astype(mean.dtype)
                seen_variance = paddle.var(wide, [0, *range(2, x.ndim)], unbiased=False)
        with paddle.no_grad():
            for stored, seen in ((mean, seen_mean), (variance, seen_variance)):
                paddle.assign(stored * node.momentum + seen * (1 - node.momentum), stored)
        return y

    def _mean_over_batch(self, node: nodes.BatchNorm, x: Value, now: Pass) -> Value:
        sums = (x.sum([2, 3]) if x.ndim == 4 else x).sum(0).astype(self.spec.dtype)
        sums = DifferentiableSum.apply(sums * float(now.present), self.peers)
        return sums * (1 / (now.total * math.prod(node.in_shape[:-1])))


def _per_channel(values: Value, x: Value) -> Value:
    return values.reshape([-1, 1, 1]) if x.ndim == 4 else values
