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
    rnn = nn.utils.rnn
    packed = rnn.pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False)
    y, state = layer(packed, state)
    return rnn.pad_packed_sequence(y, True, total_length=x.shape[1])[0], state


def over_mask(
    layer: nn.RNNBase, x: Tensor, mask: Tensor, state: Any = None, repeats: bool = False
) -> Any:
    """Skip the masked steps. They give zeros or, with `repeats`, the output before."""
    order = (~mask).argsort(dim=1, stable=True)[..., None]
    y, state = over_lengths(layer, x.take_along_dim(order, 1), mask.sum(1), state)
    counts = mask.cumsum(1)[..., None]
    y = y.take_along_dim((counts - 1).clamp(min=0), 1)
    return y * (counts > 0 if repeats else mask[..., None]), state


def run(model: nn.Module, inputs: list, cotangents: list, training: bool) -> tuple[list, dict]:
    """Give the model's outputs, and its gradients for these cotangents."""
    outputs = flat(model.train(training)(*map(torch.tensor, inputs)))  # noqa: F821
    pairs = zip(outputs, map(torch.tensor, cotangents), strict=False)
    if terms := [(y * weights).sum() for y, weights in pairs if y.requires_grad]:
        sum(terms).backward()
    learnt = ((name, x.grad) for name, x in model.named_parameters())
    gradients = {name: x.numpy() for name, x in learnt if x is not None}
    return [y.detach().numpy() for y in outputs], gradients
