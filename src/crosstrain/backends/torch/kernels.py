"""PyTorch's own kernels for the high-level operations."""

import warnings
from typing import Any

import torch
from torch.nn import functional

from crosstrain.backends import kernels
from crosstrain.backends.api import Value
from crosstrain.backends.torch.ops import Operations, view
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import Pads, Pair, Shape, edges_of, in_rank

_UNREPEATABLE = ("ctc_loss", "grid_sample", "interpolate")
"""On a GPU, the gradients of these add up in no fixed order."""


class Kernels(Operations):
    def has_kernel(self, node: Node, graph: Graph) -> bool:
        spec = self.spec
        # A CUDA graph cannot wait for CTC's lengths to reach the host.
        is_strict = spec.deterministic or (node.op == "ctc_loss" and spec.preset == "tuned")
        if not super().has_kernel(node, graph):
            return False
        if node.op in _UNREPEATABLE and spec.device == "gpu" and is_strict:
            return False
        if node.op == "interpolate":
            return bool(kernels.resizing(node, graph, spec.dtype))
        return node.op not in ("lstm", "gru", "rnn") or kernels.is_usual_recurrence(node, graph)

    def group_norm(
        self, x: Value, groups: int, weight: Value, bias: Value, epsilon: float, axis: int
    ) -> Value:
        first = x.movedim(axis, 1).contiguous()
        return torch.group_norm(first, groups, weight, bias, epsilon).movedim(1, axis).contiguous()

    def rms_norm(self, x: Value, count: int, weight: Value, epsilon: float) -> Value:
        y = functional.rms_norm(x, x.shape[-count:], eps=epsilon)
        return y if weight is None else y * weight

    def conv_transpose(
        self, x: Value, kernel: Value, strides: Shape, pads: Pads, layout: str, **window: Any
    ) -> Value:
        own, kernel_layout = in_rank("NCHW", x.ndim), in_rank("OIHW", x.ndim)
        x, kernel = view(x, layout, own), view(kernel, window["kernel_layout"], kernel_layout)
        padding, extra, rest = kernels.transposed_padding(pads, strides)
        options = strides, padding, window["dilations"], True, extra, window["groups"]
        y = torch.convolution(x, kernel, None, *options)
        return view(kernels.cropped(self, y, rest, own), own, layout)

    def unfold(self, x: Value, size: Pair, strides: Pair, pads: Pads, dilations: Pair) -> Value:
        if pads[::2] != pads[1::2]:
            x, pads = self.pad(x, ((0, 0), *edges_of(pads)[:-1])), (0, 0, 0, 0)
        return functional.unfold(x, size, dilations, pads[::2], strides)

    def grid_sample(
        self, x: Value, grid: Value, mode: str, padding: str, align_corners: bool
    ) -> Value:
        return functional.grid_sample(x, grid, mode, padding, align_corners)

    def interpolate(self, x: Value, mode: kernels.Resizing, axes: Shape, taps: Any) -> Value:
        order, size = [0, *(set(range(1, x.ndim)) - set(axes)), *axes], list(map(len, taps))
        linear = ("linear", "bilinear", "trilinear")[len(axes) - 1]
        how = {} if mode == "nearest" else {"mode": linear, "align_corners": mode == "aligned"}
        return functional.interpolate(x.permute(order), size, **how).movedim(
            list(range(x.ndim)), order
        )

    def ctc_loss(
        self, logits: Value, labels: Value, steps: Value, counts: Value, blank: int
    ) -> Value:
        logs = logits.log_softmax(2).transpose(0, 1)
        return functional.ctc_loss(logs, labels, steps, counts, blank, "none")

    def lstm(self, **given: Any) -> list[Value]:
        return self._recurrent(torch.lstm, "hc", **given)

    def gru(self, **given: Any) -> list[Value]:
        return self._recurrent(torch.gru, "h", **given)

    def rnn(self, **given: Any) -> list[Value]:
        return self._recurrent(getattr(torch, f"rnn_{given['activation']}"), "h", **given)

    def _recurrent(self, function: Any, states: str, x: Value, **given: Any) -> list[Value]:
        gates, width = given["recurrent_kernel"].shape

        def or_zeros(name: str, *shape: int) -> Value:
            return (x.new_zeros(shape) if given[name] is None else given[name]).contiguous()

        weights = [or_zeros(name, gates) for name in kernels.RECURRENT_WEIGHTS]
        first = [or_zeros(name, x.shape[0], width)[None] for name in states]

        def kernel(x: Value) -> list[Value]:
            # With biases, one layer, no dropout, one direction, and the batch first.
            options = True, 1, 0.0, torch.is_grad_enabled(), False, True
            y, *last = function(x, first if len(first) > 1 else first[0], weights, *options)
            return [y, *(each[0] for each in last)]

        return kernels.over_steps(self, kernel, x, first[0][0], given["lengths"], given["reverse"])


# cuDNN copies the weights into one block, as it does for a module.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
