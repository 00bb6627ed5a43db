"""Which rewrite a shape gets, where the wrong one would cost time or memory."""

import pytest
from harness.lab import Lab
from harness.support import tiny_study

from crosstrain.backends.api import Group, NetworkSpec
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, OUTPUTS, Graph, Init, Input, Parameter
from crosstrain.graph.operations import BATCH
from crosstrain.graph.rewrites.convolutions import DESCRIPTIONS, Choices
from crosstrain.graph.rewrites.idioms import with_biases, with_own_padding
from crosstrain.graph.rewrites.sequences import joined_slices, tokens_read
from crosstrain.graph.rewrites.windows import Window
from crosstrain.results.records import Manifest, WorkerPlacement
from crosstrain.training.specs import graph_of, network_spec

EMPTY = Graph({}, {}, (), {})


@pytest.mark.parametrize(
    ("side", "inputs", "filters", "size", "examples", "expected"),
    [
        (14, 32, 64, 5, 64, "fourier"),
        # One example does not pay for transforming the kernel.
        (14, 32, 64, 5, 1, "patches"),
        (224, 16, 16, 3, 32, "patches"),
        (2, 512, 512, 3, 32, "taps"),
        # Each of these would hold many copies of its map or its kernel.
        (14, 256, 256, 7, 8, "patches"),
        (4, 512, 512, 7, 256, "patches"),
        (224, 3, 64, 7, 32, "patches"),
        (28, 1, 32, 5, 64, "thin"),
    ],
)
def test_a_convolution_is_rewritten_only_where_that_pays(
    side, inputs, filters, size, examples, expected
):
    window = Window((side, side, inputs), (side, side, filters), size, 1, (size // 2,) * 4)
    assert Choices(tuple(DESCRIPTIONS)).method_for(window, examples, False) == expected


def test_a_quick_kernel_raises_the_bar_for_the_fourier_domain_but_not_against_taps():
    narrow, tiny = (Window(*[shape] * 2, 3, 1, (1,) * 4) for shape in ((14, 14, 32), (4, 4, 256)))
    slow, quick = (Choices(("fourier", "taps"), least) for least in (1.05, 1.4))
    assert [each.method_for(narrow, 64, True) for each in (slow, quick)] == ["fourier", None]
    assert [each.method_for(tiny, 32, True) for each in (slow, quick)] == ["fourier"] * 2


@pytest.mark.parametrize(("examples", "shards"), [(1, 1), (3, 1), (8, 2), (128, 2)])
def test_threads_take_shards_only_if_there_are_examples_for_all(examples, shards):
    spec = NetworkSpec(EMPTY, None, (Group(None, ()),), threads=2, share_size=examples)
    assert spec.shards == shards


def test_predictions_do_not_depend_on_the_size_of_a_training_batch():
    small, large = (NetworkSpec(EMPTY, None, threads=2, share_size=n) for n in (1, 512))
    assert (small.shards, small.shard_size(2)) == (large.shards, large.shard_size(2))


def test_parity_on_one_worker_checks_the_rewrites_that_several_will_train_with(tmp_path):
    config = Lab(tmp_path).config(
        tiny_study(batch_size=64, micro_batches=2), distribute={"workers": 4}
    )
    manifest = Manifest(classes=("a", "b"), shape=(8, 8, 1), class_counts={})
    for workers in (1, 4):
        placement = WorkerPlacement(device="cpu", threads=1, workers=workers)
        assert network_spec(config, manifest, graph_of(config, manifest), placement).share_size == 8


def sliced(*bounds, also_pooled=False):
    builder = Builder()
    x = builder.declare(Input(INPUTS, (BATCH, 6, 4), "float", "features"))
    weight = builder.declare(Parameter("w", (4, 4), "weight", Init("normal", 1), "net", True))
    x = builder.linear(x, weight, weight_layout="OI")
    parts = [builder.slice(x, axis=1, start=start, stop=stop) for start, stop in bounds]
    parts += [builder.mean(x, axes=(1,), keep=True)] * also_pooled
    return builder.finish({OUTPUTS: builder.concat(*parts, axis=1)})


@pytest.mark.parametrize("bounds", [[(0, 2), (3, 6)], [(0, 4), (2, 6)], [(0, 2), (2, 4)], [(0, 6)]])
def test_slices_that_do_not_share_out_their_axis_stay(bounds):
    assert joined_slices(graph := sliced(*bounds)) is graph


def test_a_layer_is_spared_the_tokens_that_nothing_reads():
    assert tokens_read(graph := sliced((0, 1))).training_flops * 6 == graph.training_flops
    assert tokens_read(graph := sliced((0, 1), also_pooled=True)) is graph


def convolved(bias_shape=(1, 4, 1, 1), widths=((0, 0), (0, 0), (1, 2), (0, 1)), value=0.0):
    """Pad, convolve and add a bias, as three operations."""
    builder, init = Builder(), Init("normal", 1)
    x = builder.declare(Input(INPUTS, (BATCH, 3, 4, 6), "float", "features"))
    x = builder.pad(x, widths=widths, value=value)
    kernel = builder.declare(
        Parameter("w", (4, builder.shape(x)[1], 1, 1), "weight", init, "", True)
    )
    bias = builder.declare(Parameter("b", (max(bias_shape),), "bias", init, "", True))
    window = {"strides": (1, 1), "pads": (1, 0, 0, 0), "dilations": (1, 1), "groups": 1}
    x = builder.conv2d(x, kernel, **window, layout="NCHW", kernel_layout="OIHW")
    return builder.finish({OUTPUTS: builder.add(x, builder.reshape(bias, shape=bias_shape))})


def test_a_layer_that_is_written_in_parts_becomes_one_operation():
    (node,) = with_own_padding(with_biases(convolved())).nodes
    assert (node.inputs, node.attributes["pads"]) == ((INPUTS, "w", "b"), (2, 2, 0, 1))


def test_a_vector_along_another_axis_is_no_bias_of_the_convolution():
    *_, conv, added = with_biases(convolved(bias_shape=(7,))).nodes
    assert (len(conv.inputs), added.op, added.attributes) == (2, "bias_add", {"axis": 3})


@pytest.mark.parametrize("padding", [{"value": -1.0}, {"widths": ((0, 0), (0, 1), (1, 1), (1, 1))}])
def test_other_padding_than_zeros_round_a_map_stays(padding):
    assert with_own_padding(convolved(**padding)).nodes[0].op == "pad"
