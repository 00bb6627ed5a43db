import json

import pytest
from harness.support import tiny_study

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Graph
from crosstrain.graph.rewrites.layouts import Layouts, in_layouts
from crosstrain.graph.rewrites.modes import split_frozen_prefix
from crosstrain.results.records import Manifest
from crosstrain.study.loading import resolve_study
from crosstrain.training.specs import graph_of

MANIFEST = Manifest(classes=("a", "b"), shape=(32, 32, 3), class_counts={})
RESNET = ["resnet18", "global_avg_pool", {"dropout": {"rate": 0.1}}, {"dense": {"units": 2}}]


def graph(layers=RESNET, **experiment):
    config = resolve_study(tiny_study(layers=layers, **experiment), "study.yaml").configs[0]
    return graph_of(config, MANIFEST)


def test_a_graph_reads_back_as_it_was_written(tmp_path):
    written = graph()
    written.write(tmp_path / "graph.json")
    read = Graph.read(tmp_path / "graph.json")
    assert (read.types, read.parameters) == (written.types, written.parameters)
    assert [vars(node) for node in read.nodes] == [vars(node) for node in written.nodes]


def test_a_graph_of_a_later_version_is_refused(tmp_path):
    (tmp_path / "graph.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(CrosstrainError, match="newer crosstrain"):
        Graph.read(tmp_path / "graph.json")


def test_another_layout_costs_a_resnet_one_transposition():
    lowered = in_layouts(graph(), Layouts("NCHW", "HWIO", "IO"))
    assert [node.inputs for node in lowered.of_op("transpose")] == [("inputs",)]
    assert lowered.parameters["backbone.conv1.weight"].shape == (7, 7, 3, 64)


def test_a_frozen_prefix_never_ends_inside_a_residual_block():
    frozen = ["backbone.conv1", "backbone.bn1", "backbone.layer1.0.conv1", "backbone.layer1.0.bn1"]
    prefix, rest = split_frozen_prefix(graph(freeze=frozen))
    assert prefix.nodes[-1].layer == "backbone.maxpool"
    assert prefix.out_shape == rest.in_shape == (8, 8, 64)


def test_a_dilated_window_counts_with_its_holes():
    head = ["flatten", {"dense": {"units": 2}}]
    fits = graph([{"conv": {"filters": 1, "kernel": 3, "dilation": 15}}, *head])
    assert fits.parameters["dense1.weight"].shape == (2, 4)
    with pytest.raises(CrosstrainError, match="its 33×33 window does not fit"):
        graph([{"conv": {"filters": 1, "kernel": 3, "dilation": 16}}, *head])
