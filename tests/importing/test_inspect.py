"""`inspect` on an import whose framework takes images with their channels first."""

import re

from harness.lab import Lab
from harness.support import tiny_study, write_npz

from crosstrain.graph.graph import Graph
from crosstrain.pipeline.inspection import _describe_model

SOURCE = """
from paddle import nn
def features(): return nn.Sequential(nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4))
def head(): return nn.Sequential(nn.Flatten(), nn.Linear(144, 3))
"""


def test_an_imported_layers_row_has_its_output_shape(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "data.npz")
    (tmp_path / "model.py").write_text(SOURCE)
    layers = [{"paddle": {"call": f"model.py:{n}", "name": n}} for n in ("features", "head")]
    lab = Lab(tmp_path)
    config = lab.config(tiny_study(layers=layers))
    lab.import_model(config)
    lab.run()
    graph = Graph.read(lab.shared(config, "paddle", 0)["graph"])
    table = "\n".join(_describe_model("net", graph, [config]))
    assert re.findall(r"(?m)^  (\w+) +paddle +(\S+)", table) == [
        ("features", "6×6×4"),
        ("head", "3"),
    ]
    modules = re.findall(r"(?m)^    \d +(\w+) +(\S+)", table)
    assert modules == [("Conv2D", "4×6×6"), ("BatchNorm2D", "4×6×6"), ("Linear", "3")]
