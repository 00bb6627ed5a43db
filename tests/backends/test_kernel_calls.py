"""What reaches a framework's kernels, where its form changes the speed and not the numbers."""

import pytest
from harness.backends import Target, run_script
from harness.lab import Lab
from harness.support import tiny_study

from crosstrain.results.records import Manifest
from crosstrain.training.specs import graph_of

LAYOUTS = """
import sys
import numpy as np
from torch.nn import functional
from crosstrain.backends import start_backend
from crosstrain.backends.api import NetworkSpec, ProcessGroup
from crosstrain.backends.network import build_network
from crosstrain.graph.graph import Graph
from pathlib import Path

def conv2d(*arguments, own=functional.conv2d):
    print("channels first" if (y := own(*arguments)).is_contiguous() else "channels last")
    return y

functional.conv2d, graph = conv2d, Graph.read(Path("graph.json"))
for preset in sys.argv[1:]:
    spec = NetworkSpec(graph, None, preset=preset)
    network = build_network(start_backend("torch", spec, ProcessGroup()), spec)
    for size in 8, 1:
        network.predict({"inputs": np.ones((size, *graph.in_shape), np.float32)})
"""
PADDING = """
import tensorflow as tf
from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.tensorflow.ops import Operations

ops, window = Operations(NetworkSpec(None, None)), ((1, 1), (2,) * 4, (1, 1), 1)
window = dict(zip(("strides", "pads", "dilations", "groups"), window))
convolve = tf.function(lambda x: ops.conv2d(x, tf.ones((5, 5, 8, 8)), **window), autograph=False)
for area in (4, 4), (4, 14), (14, 4), (5, 5), (14, 14):
    graph = convolve.get_concrete_function(tf.ones((1, *area, 8))).graph
    print(any(op.type.startswith("Pad") for op in graph.get_operations()))
"""

GROUPS = """
import tensorflow as tf
from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.tensorflow.ops import Operations

window = dict(strides=(1, 1), pads=(0,) * 4, dilations=(1, 1), groups=4)
for device in "cpu", "gpu":
    ops = Operations(NetworkSpec(None, None, preset="stock", device=device))
    with tf.Graph().as_default() as graph:
        ops.conv2d(tf.ones((1, 5, 5, 8)), tf.ones((3, 3, 2, 8)), **window)
    print(sum(op.type == "Conv2D" for op in graph.get_operations()))
"""
ORDER = """
from unittest import mock
import numpy as np
import paddle
from crosstrain.backends.api import NetworkSpec
from crosstrain.backends.paddle.ops import Operations

ops, rng = Operations(NetworkSpec(None, None)), np.random.default_rng(0)
values, index = rng.normal(size=(3, 4, 5)), paddle.to_tensor([[0, 2], [2, 2], [1, 0]])

def compute():
    x = paddle.to_tensor(values, stop_gradient=False)
    ys = [ops.take(x, index, axis) for axis in range(3)] + [ops.gather(x, index)]
    ys.append(ops.scatter_add(x, x[:, :2], index))
    sum((y * y).sum() for y in ys).backward()
    return [each.numpy() for each in (*ys, x.grad)]

expected = compute()
with mock.patch.multiple(paddle, gather=None, scatter_nd_add=None):
    with mock.patch.object(Operations, "needs_fixed_order", True):
        for found, wanted in zip(compute(), expected):
            np.testing.assert_allclose(found, wanted, 1e-12)
print(ops.causal_mask(4, 4) is ops.causal_mask(4, 4))
"""


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
def test_only_a_batch_under_tuned_gives_pytorch_channels_last(tmp_path, channels):
    layers = [{"conv": {"filters": 4, "kernel": 3}}, "flatten", {"dense": {"units": "classes"}}]
    manifest = Manifest(classes=("a", "b"), shape=(8, 8, channels), class_counts={})
    graph_of(Lab(tmp_path).config(tiny_study(layers=layers)), manifest).write(
        tmp_path / "graph.json"
    )
    (tmp_path / "script.py").write_text(LAYOUTS)
    printed = run_script(Target("torch"), "script.py", "stock", "tuned", cwd=tmp_path)
    assert printed.splitlines() == [*["channels first"] * 2, "channels last", "channels first"]


def test_tensorflow_pads_only_the_maps_that_are_smaller_than_the_kernel(tmp_path):
    (tmp_path / "script.py").write_text(PADDING)
    printed = run_script(Target("tensorflow"), "script.py", cwd=tmp_path)
    assert printed.split()[-5:] == ["True"] * 3 + ["False"] * 2


@pytest.mark.slow
def test_tensorflow_splits_a_grouped_convolution_only_on_a_cpu(tmp_path):
    (tmp_path / "script.py").write_text(GROUPS)
    assert run_script(Target("tensorflow"), "script.py", cwd=tmp_path).split()[-2:] == ["4", "1"]


def test_paddles_repeatable_lookups_are_right_and_its_causal_mask_is_kept(tmp_path):
    (tmp_path / "script.py").write_text(ORDER)
    assert run_script(Target("paddle"), "script.py", cwd=tmp_path).split()[-1] == "True"
