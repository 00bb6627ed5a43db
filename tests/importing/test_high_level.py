"""An import keeps its operations as the user wrote them, each with its scope."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness.backends import Target, run_script
from harness.lab import Lab
from harness.support import tiny_study, write_npz

from crosstrain.graph import functions, windows
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import OUTPUTS, Graph, Init, Parameter
from crosstrain.graph.high_level import in_default_forms
from crosstrain.graph.operations import HIGH_LEVEL
from crosstrain.importers.fragments import attach
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.tracer import Tracer
from crosstrain.results.records import ImportRecord

TORCH = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.ConvTranspose2d(3, 4, 2), nn.GroupNorm(2, 4), nn.ELU())

    def forward(self, x):
        return self.inner(x).roll(1, 2)  # here

def net():
    return nn.Sequential(Block(), nn.Upsample(6, mode="bilinear"))
"""
PADDLE = TORCH.replace("torch", "paddle").replace("Module", "Layer").replace("(6,", "((6, 6),")
KERAS = """
import keras
import tensorflow as tf

class Block(keras.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.inner = keras.layers.Conv2DTranspose(4, 2, activation="elu", name="inner")

    def call(self, x):
        return tf.roll(self.inner(x), 1, 2)  # here

def net():
    return keras.Sequential([Block(), keras.layers.Resizing(6, 6)], name="net")
"""
SOURCES = {
    "torch": TORCH,
    "paddle": PADDLE.replace("ConvTranspose2d", "Conv2DTranspose"),
    "keras": KERAS,
}


@pytest.fixture(
    scope="module", params=[pytest.param("torch", marks=pytest.mark.slow), "paddle", "keras"]
)
def imported(request, tmp_path_factory):
    kind, lab, files = request.param, Lab(tmp_path_factory.mktemp("high_level"), threads=1), []
    write_npz(lab.folder / "data.npz", shape=(4, 4, 3))
    moved = "\n\n" + SOURCES[kind].replace("x):\n", "x):\n        # A comment.\n")
    for name, source in (("model", SOURCES[kind]), ("moved", moved)):
        (lab.folder / f"{name}.py").write_text(source)
        layers = [{kind: {"call": f"{name}.py:net"}}, "flatten", {"dense": {"units": "classes"}}]
        files.append(lab.import_model(lab.config(tiny_study(layers=layers))))
    printed = lab.run()
    assert all(each.record.exists() for each in files), printed
    graph, moved = (Graph.read(each.graph) for each in files)
    return SimpleNamespace(kind=kind, files=files[0], graph=graph, moved=moved)


def test_each_high_level_operation_is_one_node_and_the_proof_holds(imported):
    # Keras writes its group norm in simpler operations itself.
    norm = [] if imported.kind == "keras" else ["group_norm"]
    found = [node.op for node in imported.graph.of_op(*HIGH_LEVEL)]
    assert found == ["conv_transpose", *norm, "elu", "roll", "interpolate"]
    assert not any(imported.graph.of_op("conv2d", "layer_norm", "exp", "multiply", "split"))
    assert ImportRecord.read(imported.files.record).proof("").failure is None


def test_a_node_has_the_path_and_class_of_each_module_round_it_and_its_line(imported):
    expected = {
        "torch": [("0", "Block"), ("0.inner", "Sequential"), ("0.inner.2", "ELU")],
        "keras": [
            ("net", "Sequential"),
            ("net/block", "Block"),
            ("net/block/inner", "Conv2DTranspose"),
        ],
    }["keras" if imported.kind == "keras" else "torch"]
    [number] = (n for n, e in enumerate(SOURCES[imported.kind].split("\n"), 1) if "# here" in e)
    [elu], [roll] = imported.graph.of_op("elu"), imported.graph.of_op("roll")
    assert elu.scope.modules == tuple((f"backbone.{path}", kind) for path, kind in expected)
    assert roll.scope.modules[-1][1] == "Block"
    assert elu.scope.line == roll.scope.line == f"model.py:{number}"
    assert [node.scope.line for node in imported.moved.of_op("roll")] == [f"moved.py:{number + 3}"]


def test_moving_the_codes_lines_keeps_the_digest(imported):
    assert imported.graph.to_json() != imported.moved.to_json()
    assert imported.graph.digest == imported.moved.digest


@pytest.mark.slow
@pytest.mark.parametrize("imported", ["torch"], indirect=True)
def test_a_backends_own_kernel_gives_the_numbers_of_the_default_form(imported, tmp_path):
    worker = Path(__file__).with_name("kernels_worker.py")
    run_script(Target("torch"), worker, "torch", imported.files.graph, cwd=tmp_path, threads=1)
    own, default = (dict(np.load(tmp_path / f"{name}.npz")) for name in ("kernels", "default"))
    kernels = set(own.pop("operations")) & HIGH_LEVEL.keys()
    assert kernels == {"conv_transpose", "group_norm", "interpolate"}
    assert HIGH_LEVEL.keys().isdisjoint(default.pop("operations"))
    assert own.keys() == default.keys() == {OUTPUTS, *imported.graph.parameters}
    for name, value in own.items():
        np.testing.assert_allclose(value, default[name], rtol=1e-9, atol=1e-10, err_msg=name)


def attached(form, keeps_operations):
    kernel = Parameter("kernel", (3, 2, 3, 3), "weight", Init("imported", 0), "net", True)
    t = Tracer("net", InputSpec((3, 4, 4)), {"kernel": kernel}, training=False)
    t.keeps_operations, builder = keeps_operations, Builder()
    graph = t.builder.finish({OUTPUTS: form(t, t.input).name})
    x = builder.declare(*graph.inputs.values())
    return builder.finish({OUTPUTS: attach(builder, {"inputs": x}, None, graph)[OUTPUTS]})


def stored(graph):
    return Graph.from_json(graph.to_json())


FORMS = {
    "hard sigmoid": functions.hard_sigmoid,
    "group norm": lambda t, x: functions.group_norm(t, x, 3, np.arange(3.0), None, 1e-5),
    "rms norm": lambda t, x: functions.rms_norm(t, x, 1, None, 1e-5),
    "flipped mask": lambda t, x: functions.bitwise(
        t, "multiply", windows.flip(t, t.cast(x > 0, "int"), [2]), x > 1
    ),
    "bound for each row of a batch": lambda t, x: functions.clip(
        t, t.reshape(x, (-1, 16)), np.zeros((3 * t.batch, 1)), None, 1.0
    ),
    "transposed convolution": lambda t, x: windows.conv_transposed(
        t, x, t.parameter("kernel"), "NCHW", 2, (0, 0), (9, 9), 1
    ),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_lowering_late_gives_the_graph_that_lowering_at_once_gives(form):
    late, at_once = attached(form, True), attached(form, False)
    assert stored(in_default_forms(stored(late))).structure == stored(at_once).structure
    assert in_default_forms(late).training_flops == at_once.training_flops


def test_flops_are_those_of_the_model_and_not_of_a_default_form():
    def upsampled(t, x):
        return windows.resize(t, x, "bilinear", {2: np.full((8, 4), 0.25)})

    def by_a_constant(t, x):
        return windows.conv_transposed(t, x, np.ones((3, 1, 2, 2)), "NCHW", 2, (0, 0), (8, 8), 1)

    def along_rows(t, x):
        kernel = t.reshape(t.parameter("kernel"), (2, 3, 9))
        rows = t.reshape(x, (-1, 3, 16))
        return windows.conv(t, rows, kernel, None, ("NCHW", "OIHW"), 1, (0, 0))

    # Forward, and the kernel's gradient, at two FLOPs for each product of two numbers.
    transposed = attached(FORMS["transposed convolution"], True)
    assert transposed.training_flops == 2 * 2 * (3 * 4 * 4) * (2 * 3 * 3)
    assert attached(by_a_constant, True).training_flops == 2 * (3 * 4 * 4) * (2 * 2)
    assert attached(along_rows, True).training_flops == 2 * 2 * (2 * 8) * (3 * 9)
    assert attached(upsampled, True).training_flops == 0
