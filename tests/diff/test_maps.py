"""Any rearrangement of weights survives being written to a map file, and is found from values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosstrain.diff.arrays import relative_error, unit_order
from crosstrain.diff.matching.map_file import MapFile, Rule, rule_for
from crosstrain.diff.weights import Numbering, Weight
from crosstrain.errors import CrosstrainError
from crosstrain.study.problems import validate


def numbering(**shapes):
    return Numbering({name: Weight(shape, "", True) for name, shape in shapes.items()})


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 2**30), st.data())
def test_a_rule_gives_back_the_elements_that_it_was_made_from(shape, seed, data):
    a, generator = numbering(x=tuple(shape), y=tuple(shape)), np.random.default_rng(seed)
    index = a.index("x")
    for step in data.draw(
        st.lists(st.sampled_from(["transpose", "take", "join", "merge"]), max_size=4)
    ):
        axis = generator.integers(index.ndim)
        if step == "transpose":
            index = index.transpose(generator.permutation(index.ndim))
        elif step == "take":
            index = index.take(
                generator.permutation(index.shape[axis])[: generator.integers(1, 9)], axis
            )
        elif step == "join" and index.max() < a.starts["y"]:
            index = np.concatenate([index + a.starts["y"], index], axis)
        elif step == "merge":
            index = index.reshape(*index.shape[:axis], -1)
    (found,) = Rule.model_validate(rule_for(a, index)).terms(a)
    assert np.array_equal(found.ravel(), index.ravel())


def test_the_usual_rearrangements_have_short_rules():
    a = numbering(conv=(8, 3, 5, 5), fc=(10, 16 * 49), qkv=(12, 4))
    flat = a.index("fc").reshape(10, 16, 49).T.reshape(-1, 10)
    assert rule_for(a, a.index("conv").transpose(2, 3, 1, 0)) == {
        "tensor": "conv",
        "transpose": [2, 3, 1, 0],
    }
    assert rule_for(a, flat) == {"tensor": "fc", "reshape": (10, 16, 49), "transpose": [2, 1, 0]}
    assert rule_for(a, a.index("qkv")[4:8].T) == {
        "tensor": "qkv",
        "take": {0: "4:8"},
        "transpose": [1, 0],
    }


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"kernal": "w"}, 'B has no tensor "kernal"; did you mean "kernel"'),
        ({"kernel": "ww"}, 'tensors.kernel: A has no tensor "ww"; did you mean "w"'),
        ({"kernel": {"tensor": "w", "take": {0: "0:1"}}}, "does not give the shape 3x2"),
        ({"kernel": {"tensor": "w", "take": {0: "0:99999999999"}}}, "does not give the shape 3x2"),
        ({"kernel": {"tensor": "w", "take": {0: "first"}}}, "expected ranges such as"),
        ({"kernel": {"tensor": "w", "transpose": [0, 0]}}, "does not give the shape"),
        ({"kernel": {"transpose": [1, 0]}}, "give one of tensor, join and sum"),
        ({"kernel": {"tensor": "w", "transposed": [1, 0]}}, 'did you mean "transpose"'),
    ],
)
def test_a_wrong_map_is_refused_with_its_place(tensors, message):
    with pytest.raises(CrosstrainError, match=message):
        validate(MapFile, {"tensors": tensors}).resolved(
            numbering(w=(2, 3)), numbering(kernel=(3, 2))
        )


@pytest.mark.parametrize(
    "order",
    [np.arange(60).reshape(4, 15).T.ravel(), np.r_[25:60, 0:10, 10:25], np.arange(60)],
    ids=["flatten", "concatenation", "none"],
)
def test_an_order_of_units_is_found_though_many_are_dead(order):
    theirs = np.random.default_rng(0).standard_normal((2, 60)).clip(0)
    assert (~theirs.any(0)).sum() > 8
    assert np.array_equal(unit_order(theirs, theirs[::-1, order], 1e-7), order)
    assert unit_order(theirs, theirs[:, order] * 1.01, 1e-7) is None


def test_nan_agrees_only_with_nan_and_hides_nothing_beside_it():
    theirs = np.array([np.nan, -np.inf, 1.0])
    assert relative_error(theirs, theirs) == 0
    assert relative_error(np.array([np.nan, -np.inf, 2.0]), theirs) == 1
    assert relative_error(np.array([0, -np.inf, 1.0]), theirs) == np.inf
    assert relative_error(theirs, np.ones(3)) == np.inf
