"""TensorFlow's own kernels for the high-level operations.

Under `stock`, recurrent layers keep their default form, a `while_loop` as in Keras.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from crosstrain.backends import kernels, lstm
from crosstrain.backends.api import Value
from crosstrain.backends.tensorflow.ops import Operations
from crosstrain.graph.graph import Graph, Node
from crosstrain.graph.operations import Pads, Pair, Shape, edges_of, same_pads


class Kernels(Operations):
    group_norm, lstm = kernels.group_norm, lstm.lstm

    def has_kernel(self, node: Node, graph: Graph) -> bool:
        spec, options, shape = self.spec, node.attributes, graph.types[node.inputs[0]].shape
        if not super().has_kernel(node, graph):
            return False
        if node.op == "lstm":
            return "lstm" in self.tuned_kernels and kernels.is_usual_recurrence(node, graph)
        if node.op == "conv_transpose":
            # The CPU has no kernel for the others.
            return options["groups"] == 1 and max(options["dilations"]) == 1
        # These three compute in float32, and neither XLA nor determinism takes all their gradients.
        is_plain = spec.dtype == "float32" and not spec.compiled
        is_plain &= not (spec.device == "gpu" and spec.deterministic)
        if node.op == "interpolate":
            kind = kernels.resizing(node, graph, spec.dtype)
            return is_plain and bool(kind) and len(shape) == 4
        return is_plain or node.op == "group_norm"

    def conv_transpose(
        self, x: Value, kernel: Value, strides: Shape, pads: Pads, layout: str, **_: Any
    ) -> Value:
        size = kernel.shape[:-2]
        whole = (np.array(x.shape[1:-1]) - 1) * strides + size
        area = whole - pads[::2] - pads[1::2]
        is_same = tuple(pads) == same_pads(area, size, strides)
        is_same &= np.array_equal(-(-area // strides), x.shape[1:-1])
        shape = [*(area if is_same else whole).tolist(), kernel.shape[-2]]
        convolve = tf.nn.conv2d_transpose if len(size) == 2 else tf.nn.conv3d_transpose
        y = convolve(x, kernel, [tf.shape(x)[0], *shape], strides, "SAME" if is_same else "VALID")
        y = tf.ensure_shape(y, (x.shape[0], *shape))
        return y if is_same else kernels.cropped(self, y, pads, layout)

    def unfold(self, x: Value, size: Pair, strides: Pair, pads: Pads, dilations: Pair) -> Value:
        image = self.pad(tf.transpose(x, (0, 2, 3, 1)), edges_of(pads))
        window = ([1, *each, 1] for each in (size, strides, dilations))
        patches = tf.image.extract_patches(image, *window, "VALID")
        count, taps = patches.shape[1] * patches.shape[2], size[0] * size[1]
        columns = tf.transpose(tf.reshape(patches, (-1, count, taps, x.shape[1])), (0, 3, 2, 1))
        return tf.reshape(columns, (-1, x.shape[1] * taps, count))

    def interpolate(self, x: Value, mode: kernels.Resizing, axes: Shape, taps: Any) -> Value:
        order = [0, *axes, *({1, 2, 3} - set(axes))]
        resize = (
            tf.raw_ops.ResizeNearestNeighbor if mode == "nearest" else tf.raw_ops.ResizeBilinear
        )
        how = {"align_corners": mode == "aligned", "half_pixel_centers": mode != "aligned"}
        y = resize(images=tf.transpose(x, order), size=list(map(len, taps)), **how)
        return tf.transpose(y, np.argsort(order))

    def ctc_loss(
        self, logits: Value, labels: Value, steps: Value, counts: Value, blank: int
    ) -> Value:
        labels, steps, counts = (tf.cast(each, tf.int32) for each in (labels, steps, counts))
        return tf.nn.ctc_loss(labels, logits, counts, steps, False, blank_index=blank)
