"""Each fault that ports are known to have is found at its layer, with its cause."""

import itertools
import re

import pytest
from harness.diffs import Pair, compare_all, model
from harness.port_faults import FAULTS, FRAMEWORKS, INPUTS, KERAS_INPUTS

from crosstrain.diff.job import MAP
from crosstrain.diff.matching.map_file import MapFile
from crosstrain.study.document import parse_yaml


def is_quick(a, b, fault):
    """`make test` plants each fault once: in Paddle, which is quicker, or else in Keras."""
    is_keras_only = fault and "paddle" not in fault.planted_in
    return "torch" not in (a, b) and (b == "paddle" or bool(is_keras_only))


def parameters(cases):
    for a, b in itertools.permutations(FRAMEWORKS, 2):
        for name, fault in cases:
            if not fault or b in fault.planted_in:
                marks = [pytest.mark.xdist_group(f"diff-faults-{a}-{b}")]
                marks += [] if is_quick(a, b, fault) else [pytest.mark.slow]
                label = f"{a}-{b}-{name}{f'-{fault.name}' if fault else ''}"
                yield pytest.param((a, b, name, fault), marks=marks, id=label)


@pytest.fixture(scope="module")
def findings(request, tmp_path_factory):
    """The selected cases of two frameworks are compared together, when the first is asked for."""
    selected = [
        item.callspec.params.get("case")
        for item in request.session.items
        if item.module is request.module and hasattr(item, "callspec")
    ]
    outcomes = {}

    def pair(a, b, name, fault):
        inputs = (KERAS_INPUTS if a == "keras" else INPUTS)[name]
        faulty = model(b, name, fault=fault.name if fault else "")
        return Pair(model(a, name), faulty, inputs, {"own_weights": name == "Converted"})

    def of(case):
        if case not in outcomes:
            own = {each: pair(*each) for each in selected if each and each[:2] == case[:2]}
            outcomes.update(compare_all(own, tmp_path_factory.mktemp("faults")))
        return outcomes[case].findings

    return of


@pytest.mark.parametrize("case", list(parameters([(name, None) for name in INPUTS])))
def test_a_faithful_port_is_the_same_in_float64(case, findings):
    found = findings(case)
    assert found.same, found.differences
    assert (found.side_a.dtype, found.side_b.dtype) == ("float64", "float64")
    assert not found.unmatched_a + found.unmatched_b
    assert {each.quantity for each in found.layers} == {"evaluation", "training", "gradient"}
    assert max(each.error for each in found.layers) < 1e-6
    kinds = [each.cause for each in found.warnings if each.stage == "statistics"]
    expected = {
        0: ["the stored variance is unbiased in A and biased in B"],
        1: ["the stored variance is biased in A and unbiased in B"],
    }
    has_both_kinds = case[2] == "ConvNet" and "torch" in case[:2]
    assert kinds == (expected[case.index("torch")] if has_both_kinds else [])


@pytest.mark.parametrize("case", list(parameters([(each.model, each) for each in FAULTS])))
def test_a_fault_is_found_at_its_layer_with_its_cause(case, findings):
    (a, b, _, fault), found = case, findings(case)
    assert found.verdict == "different"
    # A larger pool makes the next matrix larger too, which is a difference of its own.
    for each in found.differences[: 1 if fault.name == "ceil_mode" else None]:
        assert re.fullmatch(fault.stage, each.stage) and re.search(fault.cause, each.cause), each
        assert (each.a or ".") in fault.place(a).split("|"), each
        assert (each.b or ".") in fault.place(b).split("|"), each
        assert re.fullmatch(rf"in_{a}\.py:\d+ in_{b}\.py:\d+", f"{each.line_a} {each.line_b}")


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    faults = "epsilon momentum detach counted gelu keep_rate"
    pairs = {
        "six": Pair(model("paddle", "ConvNet"), model("keras", "ConvNet", fault=faults), "3x16x20"),
        "same_penalty": Pair(
            model("paddle", "ConvNet", l2=0.02), model("keras", "ConvNet", l2=0.01), "3x16x20"
        ),
        "twice_the_penalty": Pair(
            model("paddle", "ConvNet", l2=0.02), model("keras", "ConvNet", l2=0.02), "3x16x20"
        ),
        "float32": Pair(
            model("paddle", "ConvNet", "float32"), model("keras", "ConvNet", "float32"), "3x16x20"
        ),
        "float32_fault": Pair(
            model("paddle", "ConvNet", "float32"),
            model("keras", "ConvNet", "float32", fault="gelu"),
            "3x16x20",
        ),
    }
    return compare_all(pairs, tmp_path_factory.mktemp("several"))


@pytest.mark.xdist_group("diff-several")
class TestSeveral:
    def test_one_run_finds_six_faults_in_the_order_of_the_forward_pass(self, several):
        found = [(each.b, each.stage) for each in several["six"].findings.differences]
        assert found == [
            ("bn", "forward"),
            ("bn", "statistics"),
            ("skip", "gradient"),
            ("average", "forward"),
            ("wide", "forward"),
            ("thin", "dropout"),
        ]

    def test_paddles_l2_decay_is_twice_kerass_l2(self, several):
        assert several["same_penalty"].findings.same
        (found,) = several["twice_the_penalty"].findings.differences
        assert (found.a, found.b) == ("fc0", "wide")
        assert "the L2 penalty is 0.01 in A and 0.02 in B (Paddle's `L2Decay(c)`" in found.cause

    def test_float32s_rounding_is_told_from_a_small_fault(self, several):
        clean = several["float32"].findings
        assert clean.same and 1e-8 < max(each.error for each in clean.layers) < 1e-4
        (found,) = several["float32_fault"].findings.differences
        assert found.b == "wide" and "tanh approximation" in found.cause

    def test_other_initialisers_are_a_warning(self, several):
        warnings = several["float32"].findings.warnings
        assert any(e.a == "res.c" and "the initialiser gives" in e.cause for e in warnings)


@pytest.mark.slow
@pytest.mark.parametrize(("a", "b"), [("keras", "paddle"), ("paddle", "keras")])
def test_a_saved_map_gives_the_same_verdict_and_is_saved_again_as_it_was(a, b, tmp_path):
    def compared(folder, maps):
        inputs = KERAS_INPUTS if a == "keras" else INPUTS
        options = {name: {"writes_map": True, "map": each} for name, each in maps.items()}
        pairs = {n: Pair(model(a, n), model(b, n), inputs[n], own) for n, own in options.items()}
        outcomes = compare_all(pairs, folder)
        assert all(each.findings.same for each in outcomes.values())
        return {name: (each.folder / MAP).read_text() for name, each in outcomes.items()}

    saved = compared(tmp_path / "found", dict.fromkeys(("Transformer", "Recurrent"), MapFile()))
    assert '"sum"' in saved["Recurrent"] and "unmatched" not in "".join(saved.values())
    given = {name: MapFile.model_validate(parse_yaml(text, name)) for name, text in saved.items()}
    assert compared(tmp_path / "given", given) == saved
