"""Models as people write them: with branches, shared layers, draws and gradients of their own."""

import re
from typing import NamedTuple

import pytest
from harness.diffs import MODELS, Pair, compare_all, model

from crosstrain.bundle import import_lock

pytestmark = pytest.mark.slow


def maker(framework):
    return lambda name, **args: model(
        framework, name, file=MODELS / f"habits_{framework}.py", **args
    )


paddle, keras, torch = map(maker, ("paddle", "keras", "torch"))


class Case(NamedTuple):
    a: object
    b: object
    verdict: str = "same"
    says: str = ""
    """A pattern for its only difference, as `a|b|stage|cause`, or for what it left out."""
    inputs: str = "4"


WITHOUT_TORCH = {
    "both ways of a branch": Case(paddle("branching"), keras("branching")),
    "a fault in the rare way": Case(
        paddle("branching", limit=30.0),
        keras("branching", limit=30.0, factor=3.0),
        "different",
        r"\|between\|forward\|a constant is 2 in A and 3 in B",
    ),
    "a way that never runs": Case(
        paddle("branching", limit=1e30),
        keras("branching", limit=1e30),
        "undecided",
        r"A's branch at habits_paddle.py:\d+.*B's branch",
    ),
    "a branch on a number": Case(
        paddle("branching_on_a_number"), paddle("Two"), "undecided", "A's branch"
    ),
    "a guard that raises": Case(paddle("guarded"), paddle("Two")),
    "a layer that never runs": Case(
        paddle("with_a_spare"),
        paddle("with_a_spare"),
        "undecided",
        "`spare.weight` and `spare.bias`, which no pass used",
    ),
    "a missing layer": Case(
        paddle("deeper"),
        keras("Two"),
        "different",
        r"extra\|between\|forward\|only A computes `linear`",
    ),
    "an extra layer": Case(
        paddle("Two"), paddle("deeper"), "different", r"\|extra\|forward\|only B computes `linear`"
    ),
    "a layer used twice": Case(paddle("twice", is_shared=True), keras("twice", is_shared=True)),
    "shared in A only": Case(
        paddle("twice", is_shared=True),
        keras("twice", is_shared=False),
        "different",
        r"one\|other\|structure\|.* is tied in A",
    ),
    "shared in B only": Case(
        paddle("twice", is_shared=False),
        keras("twice", is_shared=True),
        "different",
        r"other\|one\|structure\|.* is tied in B",
    ),
    "a hand-written dropout": Case(paddle("drop_path"), keras("drop_path")),
    "its rate": Case(
        paddle("drop_path"),
        keras("drop_path", rate=0.5),
        "different",
        r"\|between\|dropout\|.*0.25 in A and 0.5 in B",
    ),
    "a dropout that a norm hides": Case(
        paddle("dropping_before_a_norm", rate=0.1),
        paddle("dropping_before_a_norm", rate=0.2),
        "different",
        r"drop\|drop\|dropout\|.*0.1 in A and 0.2 in B",
    ),
    "noise": Case(paddle("noisy"), keras("noisy")),
    "more noise": Case(
        paddle("noisy"),
        keras("noisy", deviation=0.2),
        "different",
        r"\|between\|forward\|the random noise",
    ),
    "a hand-written gradient": Case(paddle("reversing"), keras("reversing")),
    "another one": Case(
        paddle("reversing"),
        keras("reversing", factor=-0.5),
        "different",
        r"\|between\|gradient\|each has a hand-written gradient",
    ),
    "a lost one": Case(
        paddle("reversing"),
        keras("Two"),
        "different",
        r"\|between\|gradient\|only A has a hand-written gradient",
    ),
    "a clip that only large inputs reach": Case(
        paddle("clipping"),
        keras("not_clipping"),
        "different",
        r"\|between\|forward\|on very large .* only A computes `clip`",
    ),
    "a factor on the other side of a layer": Case(paddle("scaled_before"), keras("scaled_after")),
    "a branch behind a faint scale": Case(
        paddle("faintly_scaled", function="relu"),
        paddle("faintly_scaled", function="silu"),
        "different",
        r"\|\|forward\|the activation is ReLU in A and SiLU in B",
    ),
    "a lost residual": Case(
        paddle("blocks"),
        paddle("blocks", lacks="residual"),
        "different",
        r"1\|1\|forward\|only A adds a second value",
    ),
    "a lost ReLU": Case(
        paddle("blocks"),
        paddle("blocks", lacks="relu"),
        "different",
        r"1.relu\|1\|forward\|the activation is ReLU in A and none in B",
    ),
    "a softmax's axis": Case(
        paddle("over_an_axis", axis=-1),
        paddle("over_an_axis", axis=1),
        "different",
        r"1\|1\|forward\|the softmax is over other axes",
        "4x4",
    ),
    "a hand-written batch norm": Case(paddle("batch_norm"), paddle("hand_written_batch_norm")),
    "its momentum": Case(
        paddle("batch_norm"),
        paddle("hand_written_batch_norm", rate=0.3),
        "different",
        r"norm\|\|statistics\|by its momentum, .* 3 times as far",
    ),
    "a hand-written LSTM": Case(paddle("lstm"), paddle("hand_written_lstm"), inputs="5x4"),
    "causal padding, and a norm after a flatten": Case(
        paddle("Causal"), keras("Causal"), inputs="4x10"
    ),
    "a cast to float32": Case(paddle("in_float32"), paddle("Two")),
    "bfloat16's rounding": Case(keras("squaring"), keras("squaring", dtype="bfloat16")),
    "sums in bfloat16": Case(
        keras("summing"), keras("summing", dtype="mixed_bfloat16"), inputs="48x48x4"
    ),
    "an overflow": Case(
        keras("squaring"),
        keras("squaring", dtype="float16"),
        "different",
        r"between\|between\|forward\|`square` overflows in B",
    ),
    "an added loss": Case(
        keras("penalising", weight=0.1),
        keras("penalising", weight=0.2),
        "different",
        r"two\|two\|gradient\|the loss that the model adds",
    ),
    "XLA": Case(paddle("Two"), keras("Two", compile=True)),
    "a fault under XLA": Case(
        keras("compiled_otherwise", compile=True),
        paddle("Two"),
        "different",
        r"between\|between\|forward\|compiled, A gives other outputs",
    ),
    "a static graph": Case(paddle("Two"), paddle("Two", compile=True)),
    "a fault in a static graph": Case(
        paddle("Two"),
        paddle("compiled_otherwise", compile=True),
        "different",
        r"sly\|sly\|forward\|compiled, B",
    ),
    "two inputs and two outputs": Case(paddle("Towers"), keras("Towers"), inputs="4 5:ids=9"),
    "inputs as one list": Case(paddle("Towers"), keras("Subclassed"), inputs="4 5:ids=9"),
    "every kind of convolution": Case(paddle("Separable"), keras("Separable"), inputs="4x7x7"),
    "a transposed convolution's crop": Case(
        paddle("Separable", padding=1),
        keras("Separable", padding=1),
        "different",
        r"5\|grow\|forward\|the padding is 1 on each side in A",
        "4x7x7",
    ),
    "the two rotary layouts": Case(
        paddle("Rotary", by_halves=True), paddle("Rotary", by_halves=False), inputs="5x8"
    ),
    "a rotary base": Case(
        paddle("Rotary", by_halves=True),
        paddle("Rotary", by_halves=True, base=9),
        "different",
        r"\|\|forward\|.*other constants",
        "5x8",
    ),
}
WITH_TORCH = {
    "writes in place in A": Case(torch("in_place"), paddle("Two")),
    "writes in place in B": Case(paddle("Two"), torch("in_place")),
    "packed sequences": Case(paddle("lstm"), torch("packed"), inputs="5x4"),
    "experts": Case(torch("Experts"), torch("Experts"), inputs="9x4"),
    "checkpointing": Case(paddle("Two"), torch("checkpointed")),
    "a mask drawn in place": Case(paddle("drop_path"), torch("drop_path")),
    "a trip through NumPy": Case(
        paddle("Two"), torch("through_numpy"), "different", r"\|outside\|gradient\|only B stops"
    ),
    "no_grad in A": Case(
        torch("without_gradients"),
        paddle("Two"),
        "different",
        r"first\|first\|gradient\|only A stops",
    ),
    "no_grad in B": Case(
        paddle("Two"),
        torch("without_gradients"),
        "different",
        r"first\|first\|gradient\|only B stops",
    ),
    "a hook": Case(
        paddle("Two"), torch("hooked"), "different", r"first\|first\|gradient\|only B has a hook"
    ),
    "a fixed buffer is code": Case(
        torch("masked"),
        torch("masked", is_wrong=True),
        "different",
        r"\|\|forward\|`mul` reads other constants",
    ),
    "a random buffer is a weight": Case(torch("projected", seed=1), torch("projected", seed=2)),
    "weight norm": Case(torch("normalised"), torch("normalised")),
    "autocast": Case(torch("Two"), torch("Two", dtype="mixed_bfloat16")),
    "torch.compile": Case(torch("Two"), torch("Two", compile=True)),
    "a fault under torch.compile": Case(
        torch("Two"),
        torch("compiled_otherwise", compile=True),
        "different",
        r"sly\|sly\|forward\|compiled, B",
    ),
}
FAILING = {
    "fails": Pair(paddle("Two"), paddle("failing"), "4"),
    "counts": Pair(paddle("Two"), paddle("counting"), "4"),
}


def outcomes_of(cases, folder, **more):
    pairs = {name: Pair(each.a, each.b, each.inputs) for name, each in cases.items()}
    return compare_all(pairs | more, folder, import_lock("torch"))


@pytest.fixture(scope="module")
def without_torch(tmp_path_factory):
    return outcomes_of(WITHOUT_TORCH, tmp_path_factory.mktemp("habits"), **FAILING)


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    return outcomes_of(WITH_TORCH, tmp_path_factory.mktemp("habits"))


def check(case, found):
    assert found.verdict == case.verdict, found.differences
    assert (found.side_a.dtype, found.side_b.dtype) == (
        case.a.dtype or "float64",
        case.b.dtype or "float64",
    )
    if case.verdict == "different":
        (each,) = found.differences
        assert re.match(case.says, "|".join((each.a, each.b, each.stage, each.cause))), each
    elif case.verdict == "undecided":
        assert not found.same and re.search(case.says, " ".join(found.not_compared))


@pytest.mark.xdist_group("diff-habits")
@pytest.mark.parametrize("name", WITHOUT_TORCH)
def test_a_habit_gets_the_right_verdict(name, without_torch):
    check(WITHOUT_TORCH[name], without_torch[name].findings)


@pytest.mark.xdist_group("diff-habits-torch")
@pytest.mark.parametrize("name", WITH_TORCH)
def test_a_habit_in_torch_gets_the_right_verdict(name, with_torch):
    check(WITH_TORCH[name], with_torch[name].findings)


@pytest.mark.xdist_group("diff-habits")
def test_an_error_shows_the_users_frames_and_none_of_ours(without_torch):
    error = without_torch["fails"].error
    assert re.findall(r'File "(.*?)"', error) == ["habits_paddle.py"] * 2
    assert error.endswith("has no attribute 'no_such_method'\n")


@pytest.mark.xdist_group("diff-habits")
def test_a_model_that_changes_from_call_to_call_is_not_compared(without_torch):
    assert "its outputs change from call to call" in without_torch["counts"].error
