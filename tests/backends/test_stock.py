"""`stock` must be what a user's own port would get, and no quicker."""

import pytest
from harness.backends import Target, run_script
from harness.lab import Lab
from harness.support import tiny_study

from crosstrain.results.records import Manifest
from crosstrain.training.specs import graph_of

SCRIPT = """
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
    network.predict(np.ones((2, *graph.in_shape), np.float32))
"""


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
def test_only_tuned_gives_pytorch_channels_last(tmp_path, channels):
    layers = [{"conv": {"filters": 4, "kernel": 3}}, "flatten", {"dense": {"units": "classes"}}]
    manifest = Manifest(classes=("a", "b"), shape=(8, 8, channels), class_counts={})
    graph_of(Lab(tmp_path).setup(tiny_study(layers=layers)), manifest).write(
        tmp_path / "graph.json"
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    printed = run_script(Target("torch"), "script.py", "stock", "tuned", cwd=tmp_path)
    assert printed.splitlines() == ["channels first", "channels last"]
