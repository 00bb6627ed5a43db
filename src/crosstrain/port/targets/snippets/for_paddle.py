"""What a port to Paddle may need."""

import math
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn
from paddle.nn import initializer


class VarianceScaling(initializer.Initializer):
    """Fills a weight so that its variance is `scale` over its fan."""

    def __init__(self, scale: float, mode: str, kind: str) -> None:
        super().__init__()
        self.scale, self.mode, self.kind = scale, mode, kind

    def forward(self, tensor: Tensor, block: Any = None) -> Any:
        fan_in, fan_out = self._compute_fans(tensor)
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        std = math.sqrt(self.scale / fans[self.mode])
        if self.kind == "uniform":
            return initializer.Uniform(-std * 3**0.5, std * 3**0.5)(tensor, block)
        if self.kind == "normal":
            return initializer.Normal(std=std)(tensor, block)
        std /= 0.87962566  # The cut at two deviations leaves this share.
        return initializer.TruncatedNormal(std=std, a=-2 * std, b=2 * std)(tensor, block)


def uniform_start(layer: nn.Layer) -> None:
    """Start a layer's weight and bias as PyTorch does."""
    is_linear = isinstance(layer, nn.Linear)
    bound = (len(layer.weight) if is_linear else layer.weight[0].size) ** -0.5
    for tensor in layer.parameters():
        initializer.Uniform(-bound, bound)(tensor)


class PadSame(nn.Layer):
    """Pads as "same" does in other frameworks."""

    def __init__(self, kernel_size: Any, stride: Any, value: float = 0.0) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.value = kernel_size, stride, value

    def forward(self, x: Tensor) -> Tensor:
        widths = []
        for length, size, stride in np.broadcast(x.shape[2:], self.kernel_size, self.stride):
            total = int(max((-length) % stride + size - stride, 0))
            widths = [total // 2, total - total // 2, *widths]
        return F.pad(x, widths, value=self.value)


class RMSNorm(nn.Layer):
    def __init__(self, features: int, epsilon: float, has_scale: bool = True) -> None:
        super().__init__()
        self.epsilon, self.weight = epsilon, None
        if has_scale:
            ones = initializer.Constant(1.0)
            self.weight = self.create_parameter([features], default_initializer=ones)

    def forward(self, x: Tensor) -> Tensor:
        x = x * paddle.rsqrt(x.square().mean(axis=-1, keepdim=True) + self.epsilon)
        return x if self.weight is None else x * self.weight


def over_lengths(layer: nn.Layer, x: Tensor, lengths: Tensor, state: Any = None) -> Any:
    """Run a recurrent layer over each sequence's own steps. Past them, it gives zeros."""
    y, state = layer(x, state, sequence_length=lengths)
    counts = paddle.arange(x.shape[1]) < lengths[:, None]
    return y * counts[..., None].astype(y.dtype), state


def over_mask(
    layer: nn.Layer, x: Tensor, mask: Tensor, state: Any = None, repeats: bool = False
) -> Any:
    """Go step by step. A masked one keeps the state, and gives zeros or the output before."""
    inner, is_lstm = layer[0], isinstance(layer, nn.LSTM)
    cells = [inner.cell_fw, inner.cell_bw] if layer.num_directions > 1 else [inner.cell]
    if state is None:
        zeros = paddle.zeros([layer.num_directions, len(x), layer.hidden_size], x.dtype)
        state = (zeros, zeros) if is_lstm else zeros
    outputs, finals = [], []
    for side, cell in enumerate(cells):
        own = [each[side] for each in (state if is_lstm else [state])]
        ys, direction = [paddle.zeros_like(own[0])], -1 if side else 1
        for step in range(x.shape[1])[::direction]:
            y, new = cell(x[:, step], own if is_lstm else own[0])
            new, counts = new if is_lstm else [new], mask[:, step, None]
            own = [paddle.where(counts, a, b) for a, b in zip(new, own, strict=True)]
            ys.append(paddle.where(counts, y, ys[-1 if repeats else 0]))
        outputs.append(paddle.stack(ys[1:][::direction], 1))
        finals.append(own)
    state = tuple(paddle.stack(each) for each in zip(*finals, strict=True))
    return paddle.concat(outputs, -1), state if is_lstm else state[0]


def safe_sqrt(x: Tensor) -> Tensor:
    """Take a square root whose gradient at 0 is 0, as the source's is, and not NaN."""
    root = paddle.sqrt(paddle.where(x == 0, paddle.ones_like(x), x))
    return paddle.where(x == 0, paddle.zeros_like(x), root)


def first_max(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    """Take a maximum whose whole gradient goes to the first of a tie, as the source's does."""
    largest = x.take_along_axis(x.argmax(axis, keepdim=True), axis)
    return largest if keepdims else largest.squeeze(axis)


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of units, one from each half of the last axis, by its angle."""
    first, second = x.split(2, axis=-1)
    return x * cos + paddle.concat([-second, first], axis=-1) * sin


def mean_cross_entropy(
    logits: Tensor, labels: Tensor, ignored: int = -100, smoothing: float = 0.0
) -> Tensor:
    """Average over the labels that are not `ignored`. The classes are the last axis."""
    logs, counts = F.log_softmax(logits), labels != ignored
    picked = logs.take_along_axis(labels.masked_fill(~counts, 0)[..., None], axis=-1)
    losses = -picked[..., 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logs.mean(axis=-1)
    return losses.masked_fill(~counts, 0).sum() / counts.astype(logs.dtype).sum()


def run(model: nn.Layer, inputs: list, cotangents: list, training: bool) -> tuple[list, dict]:
    """Give the model's outputs, and its gradients for these cotangents."""
    model.train() if training else model.eval()
    # Paddle's recurrent kernel has no gradient in evaluation.
    for layer in model.sublayers():
        if isinstance(layer, nn.LSTM | nn.GRU | nn.SimpleRNN):
            layer.train()
    outputs = flat(model(*map(paddle.to_tensor, inputs)))
    pairs = zip(outputs, map(paddle.to_tensor, cotangents), strict=False)
    if terms := [(y * weights).sum() for y, weights in pairs if not y.stop_gradient]:
        sum(terms).backward()
    learnt = ((name, x.grad) for name, x in model.named_parameters())
    gradients = {name: x.numpy() for name, x in learnt if x is not None}
    return [y.numpy() for y in outputs], gradients
