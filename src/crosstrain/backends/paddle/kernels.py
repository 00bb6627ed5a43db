"""Paddle's own kernels for the high-level operations."""

from typing import Any

import paddle
from paddle import _C_ops
from paddle.nn import functional

from crosstrain.backends import kernels
from crosstrain.backends.api import Value
from crosstrain.backends.paddle.ops import LARGEST_EPSILON, Operations, learning_alike, lengths_of
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import Pads, Pair, Shape

_IN_FLOAT32 = ("ctc_loss", "group_norm", "interpolate")
"""These kernels round to float32 on the way, which parity would see in float64."""


class Kernels(Operations):
    def has_kernel(self, node: Node, graph: Graph) -> bool:
        spec, options, shape = self.spec, node.attributes, graph.types[node.inputs[0]].shape
        if not super().has_kernel(node, graph):
            return False
        if node.op in _IN_FLOAT32 and spec.dtype == "float64":
            return False
        if (
            node.op in ("grid_sample", "interpolate")
            and spec.device == "gpu"
            and spec.deterministic
        ):
            return False
        if node.op == "interpolate":
            kind = kernels.resizing(node, graph, spec.dtype)
            return bool(kind) and len(shape) == 4
        if node.op == "group_norm":
            # `tuned` has a quicker layer norm for the default form.
            is_plain = len(shape) > 2 and not spec.is_tuned_on_cpu
            return is_plain and options["epsilon"] <= LARGEST_EPSILON
        if node.op == "grid_sample":
            return options["mode"] == "bilinear"
        return node.op not in ("lstm", "gru", "rnn") or kernels.is_usual_recurrence(node, graph)

    def group_norm(
        self, x: Value, groups: int, weight: Value, bias: Value, epsilon: float, axis: int
    ) -> Value:
        if axis != 1:
            y = self.group_norm(x.moveaxis(axis, 1), groups, weight, bias, epsilon, 1)
            return y.moveaxis(1, axis)
        weight = paddle.ones(x.shape[1:2], x.dtype) if weight is None else weight
        bias = paddle.zeros(x.shape[1:2], x.dtype) if bias is None else bias
        return _C_ops.group_norm(x, *learning_alike(weight, bias), epsilon, groups, "NCHW")

    def conv_transpose(
        self, x: Value, kernel: Value, strides: Shape, pads: Pads, layout: str, **window: Any
    ) -> Value:
        function = functional.conv2d_transpose if x.ndim == 4 else functional.conv3d_transpose
        padding, extra, rest = kernels.transposed_padding(pads, strides)
        options = {"groups": window["groups"], "dilation": window["dilations"]}
        y = function(x, kernel, None, strides, padding, extra, **options)
        return kernels.cropped(self, y, rest, layout)

    def unfold(self, x: Value, size: Pair, strides: Pair, pads: Pads, dilations: Pair) -> Value:
        paddings = [*pads[::2], *pads[1::2]]
        return functional.unfold(x, list(size), list(strides), paddings, list(dilations))

    def grid_sample(
        self, x: Value, grid: Value, mode: str, padding: str, align_corners: bool
    ) -> Value:
        return functional.grid_sample(*learning_alike(x, grid), mode, padding, align_corners)

    def interpolate(self, x: Value, mode: kernels.Resizing, axes: Shape, taps: Any) -> Value:
        how = {} if mode == "nearest" else {"mode": "bilinear", "align_corners": mode == "aligned"}
        order = [0, *({1, 2, 3} - set(axes)), *axes]
        if order != sorted(order):
            y = self.interpolate(x.transpose(order), mode, (2, 3), taps)
            return y.transpose(list(map(order.index, range(4))))
        return functional.interpolate(x, list(map(len, taps)), **how)

    def ctc_loss(
        self, logits: Value, labels: Value, steps: Value, counts: Value, blank: int
    ) -> Value:
        given = logits.transpose([1, 0, 2]), labels.astype("int32"), steps, counts
        return functional.ctc_loss(*given, blank, "none")

    def lstm(self, **given: Any) -> list[Value]:
        return self._recurrent("LSTM", "hc", **given)

    def gru(self, **given: Any) -> list[Value]:
        return self._recurrent("GRU", "h", **given)

    def rnn(self, **given: Any) -> list[Value]:
        return self._recurrent(f"RNN_{given['activation'].upper()}", "h", **given)

    def _recurrent(self, mode: str, states: str, x: Value, **given: Any) -> list[Value]:
        gates, width = given["recurrent_kernel"].shape

        def or_zeros(name: str, *shape: Any) -> Value:
            return paddle.zeros(shape, x.dtype) if given[name] is None else given[name]

        weights = [or_zeros(name, gates) for name in kernels.RECURRENT_WEIGHTS]
        first = [or_zeros(name, lengths_of(x)[0], width).unsqueeze(0) for name in states]

        def kernel(x: Value) -> list[Value]:
            steps, *own = learning_alike(x.transpose([1, 0, 2]), *weights, *first)
            # No lengths, a dropout's state and rate, and one direction. Then one layer and a seed.
            options = None, paddle.zeros([1], "uint8"), 0.0, False, x.shape[2], width, 1, mode, 0
            y, _, last = _C_ops.rnn(steps, own[4:], own[:4], *options, False)
            return [y.transpose([1, 0, 2]), *(each[0] for each in last)]

        return kernels.over_steps(self, kernel, x, first[0][0], given["lengths"], given["reverse"])
