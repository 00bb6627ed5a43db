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
    network.predict({"inputs": np.ones((2, *graph.in_shape), np.float32)})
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


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
def test_only_tuned_gives_pytorch_channels_last(tmp_path, channels):
    layers = [{"conv": {"filters": 4, "kernel": 3}}, "flatten", {"dense": {"units": "classes"}}]
    manifest = Manifest(classes=("a", "b"), shape=(8, 8, channels), class_counts={})
    graph_of(Lab(tmp_path).config(tiny_study(layers=layers)), manifest).write(
        tmp_path / "graph.json"
    )
    (tmp_path / "script.py").write_text(LAYOUTS)
    printed = run_script(Target("torch"), "script.py", "stock", "tuned", cwd=tmp_path)
    assert printed.splitlines() == ["channels first", "channels last"]


def test_tensorflow_pads_only_the_maps_that_are_smaller_than_the_kernel(tmp_path):
    (tmp_path / "script.py").write_text(PADDING)
    printed = run_script(Target("tensorflow"), "script.py", cwd=tmp_path)
    assert printed.split()[-5:] == ["True"] * 3 + ["False"] * 2
