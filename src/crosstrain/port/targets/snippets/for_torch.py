"""What a port to PyTorch may need."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

WEIGHTS = Path(__file__).with_name("weights.safetensors")


def constant(name: str) -> np.ndarray:
    """Read a table that the source's code works out."""
    return load_file(WEIGHTS.with_name("constants.safetensors"))[name].numpy()


def variance_scaling_(tensor: Tensor, scale: float, mode: str, kind: str) -> Tensor:
    """Fill a weight so that its variance is `scale` over its fan."""
    fan_in, fan_out = tensor[0].numel(), tensor[:, 0].numel()
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    std = math.sqrt(scale / fans[mode])
    if kind == "uniform":
        return nn.init.uniform_(tensor, -std * 3**0.5, std * 3**0.5)
    if kind == "normal":
        return nn.init.normal_(tensor, std=std)
    std /= 0.87962566  # The cut at two deviations leaves this share.
    return nn.init.trunc_normal_(tensor, std=std, a=-2 * std, b=2 * std)


class PadSame(nn.Module):
    """Pads as "same" does in other frameworks, which PyTorch lacks under a stride."""

    def __init__(self, kernel_size: Any, stride: Any, value: float = 0.0) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.value = kernel_size, stride, value

    def forward(self, x: Tensor) -> Tensor:
        widths = []
        for length, size, stride in np.broadcast(x.shape[2:], self.kernel_size, self.stride):
            total = int(max((-length) % stride + size - stride, 0))
            widths = [total // 2, total - total // 2, *widths]
        return F.pad(x, widths, value=self.value)


class DropPath(nn.Module):
    """Drops whole examples: stochastic depth."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        ones = x.new_ones(len(x), *[1] * (x.ndim - 1))
        return x * F.dropout(ones, self.rate) if self.training and self.rate else x


class SharedDropout(nn.Module):
    """A dropout whose mask is the same along some axes."""

    def __init__(self, rate: float, axes: tuple[int, ...]) -> None:
        super().__init__()
        self.rate, self.axes = rate, axes

    def forward(self, x: Tensor) -> Tensor:
        shape = [1 if axis in self.axes else n for axis, n in enumerate(x.shape)]
        return x * F.dropout(x.new_ones(shape), self.rate) if self.training else x


class FrozenBatchNorm(nn.BatchNorm1d):
    """A batch norm of any rank that uses its stored statistics in training too."""

    def forward(self, x: Tensor) -> Tensor:
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(x, *tensors, eps=self.eps)


def over_lengths(layer: nn.RNNBase, x: Tensor, lengths: Tensor, state: Any = None) -> Any:
    """Run a recurrent layer over each sequence's own steps. Past them, it gives zeros."""
    mask = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    return over_mask(layer, x, mask, state)


def over_mask(
    layer: nn.RNNBase, x: Tensor, mask: Tensor, state: Any = None, repeats: bool = False
) -> Any:
    """Go step by step. A masked one keeps the state, and gives zeros or the output before."""
    cell, is_lstm = getattr(torch, f"{layer.mode.lower()}_cell"), layer.mode == "LSTM"
    if state is None:
        zeros = x.new_zeros(len(layer.all_weights), len(x), layer.hidden_size)
        state = (zeros, zeros) if is_lstm else zeros
    outputs, finals = [], []
    for side, weights in enumerate(layer.all_weights):
        own = [each[side] for each in (state if is_lstm else [state])]
        ys, direction = [torch.zeros_like(own[0])], -1 if side else 1
        for step in range(x.shape[1])[::direction]:
            new = cell(x[:, step], own if is_lstm else own[0], *weights)
            new, counts = new if is_lstm else [new], mask[:, step, None]
            own = [a.where(counts, b) for a, b in zip(new, own, strict=True)]
            ys.append(new[0].where(counts, ys[-1 if repeats else 0]))
        outputs.append(torch.stack(ys[1:][::direction], 1))
        finals.append(own)
    state = tuple(map(torch.stack, zip(*finals, strict=True)))
    return torch.cat(outputs, -1), state if is_lstm else state[0]


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of units, one from each half of the last axis, by its angle."""
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def run(model: nn.Module, inputs: list, cotangents: list, training: bool) -> tuple[list, dict]:
    """Give the model's outputs, and its gradients for these cotangents."""
    outputs = flat(model.train(training)(*map(torch.tensor, inputs)))
    pairs = zip(outputs, map(torch.tensor, cotangents), strict=False)
    if terms := [(y * weights).sum() for y, weights in pairs if y.requires_grad]:
        sum(terms).backward()
    learnt = ((name, x.grad) for name, x in model.named_parameters())
    gradients = {name: x.numpy() for name, x in learnt if x is not None}
    return [y.detach().numpy() for y in outputs], gradients
