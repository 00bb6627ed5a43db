"""Flax as a side of `diff`: faithful ports, planted faults, and files of weights."""

import re

import pytest
from harness.diffs import MODELS, Pair, compare_all, model
from harness.port_faults import INPUTS, KERAS_INPUTS

from crosstrain.diff.job import WEIGHTS
from crosstrain.diff.sides import parse_side

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("diff-flax")]
PORTS = ("ConvNet", "Transformer", "Recurrent")
# For each fault in Flax's model: its stage, its layers in PyTorch and in Flax, and its cause.
FAULTS = {
    "ConvNet same": ("forward", "stem", "entry", "padding is 1 on each side in A and 0 before"),
    "ConvNet epsilon": ("forward", "block.norm", "res.bn", "epsilon is 1e-5 in A and 1e-3 in B"),
    "ConvNet momentum": ("statistics", "block.norm", "res.bn", "0.1 in A and 0.01 in B"),
    "ConvNet counted": ("forward", "mean", "", "padding is counted in the average in B"),
    "ConvNet gelu": ("forward", "act", "", "exact GELU in A and GELU's tanh approximation in B"),
    "ConvNet keep_rate": ("dropout", "drop", "thin", "0.2 in A and 0.8 in B: one is the keep"),
    "ConvNet detach": ("gradient", "block", "res", "only B stops the gradient"),
    "Transformer epsilon": ("forward", "layers.1.ln_2", "second.late", "1e-5 in A and 1e-6 in B"),
}
DECODER = model("torch", "Decoder", file=MODELS / "flax_twins.py")


def from_torch(name, options=None, **flax):
    return Pair(model("torch", name), model("flax", name, **flax), INPUTS[name], options or {})


def pairs():
    found = {name: from_torch(name) for name in PORTS}
    found |= {key: from_torch(key.split()[0], fault=key.split()[1]) for key in FAULTS}
    conv, last = "ConvNet", KERAS_INPUTS["ConvNet"]
    own = {"own_weights": True}
    return found | {
        "from Keras": Pair(model("keras", conv), model("flax", conv), last),
        "to PyTorch": Pair(model("flax", conv), model("torch", conv), last),
        "lost stop": Pair(model("flax", conv, fault="detach"), model("flax", conv), last),
        "float32": from_torch(conv, {"weights_name": "nnx.msgpack"}, dtype="float32"),
        "compiled": from_torch("Transformer", {"weights_name": "linen.msgpack"}, compile=True),
        "converted": Pair(DECODER, model("flax", "Decoder"), "12", own),
        "transposed": Pair(DECODER, model("flax", "Decoder", fault="transposed"), "12", own),
        "mixed": from_torch(conv, dtype="mixed_bfloat16"),
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return compare_all(pairs(), tmp_path_factory.mktemp("flax"))


@pytest.mark.parametrize("name", [*PORTS, "from Keras", "to PyTorch", "converted", "compiled"])
def test_a_faithful_port_is_the_same_in_float64(outcomes, name):
    found = outcomes[name].findings
    assert found.same, found.differences
    assert (found.side_a.dtype, found.side_b.dtype) == ("float64", "float64")
    assert {each.quantity for each in found.layers} == {"evaluation", "training", "gradient"}
    assert max(each.error for each in found.layers) < 1e-6


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_at_its_layer_with_its_cause(outcomes, name):
    stage, a, b, cause = FAULTS[name]
    differences = outcomes[name].findings.differences
    assert differences
    for each in differences:
        assert (each.stage, each.a, each.b) == (stage, a, b) and re.search(cause, each.cause), each
        assert re.fullmatch(r"in_flax.py:\d+", each.line_b)


def test_a_lost_stop_gradient_and_a_transposed_weight_are_named(outcomes):
    [lost] = outcomes["lost stop"].findings.differences
    assert (lost.a, lost.stage) == ("res", "gradient") and "only A stops" in lost.cause
    [turned] = outcomes["transposed"].findings.differences
    assert (turned.b, turned.stage) == ("square", "weights") and "transposed" in turned.cause


def test_float32_is_compared_and_autocast_is_refused(outcomes):
    assert outcomes["float32"].findings.same
    assert "JAX has no autocast" in outcomes["mixed"].error


def test_saved_weights_load_and_are_those_of_the_first_side(outcomes, tmp_path):
    nnx = outcomes["float32"].folder / WEIGHTS / "nnx.msgpack"
    linen, own = outcomes["compiled"].folder / WEIGHTS / "linen.msgpack", {"own_weights": True}
    again = {
        "nnx": from_torch("ConvNet", own, weights=nnx),
        "linen": from_torch("Transformer", own, weights=linen),
        "unloaded": from_torch("ConvNet", own),
        "other": from_torch("ConvNet", own, weights=linen),
    }
    found = compare_all(again, tmp_path)
    assert found["nnx"].findings.same and found["linen"].findings.same
    assert {each.stage for each in found["unloaded"].findings.differences} == {"weights"}
    assert "the model cannot load it: it lacks entry.bias" in found["other"].error


def test_imports_or_a_prefix_name_the_framework():
    assert parse_side(f"{MODELS}/in_flax.py:ConvNet").framework == "flax"
    assert parse_side(f"flax:{MODELS}/arrays.py:blocks").framework == "flax"
