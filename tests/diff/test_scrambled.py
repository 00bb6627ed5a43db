"""One fault in a random pair is found, whatever the names and the order of the layers."""

import itertools
import runpy

import pytest
from harness.diffs import MODELS, Pair, compare_all, model
from harness.port_faults import FRAMEWORKS

FILE = MODELS / "scrambled.py"
SCRAMBLED = runpy.run_path(FILE)
QUICK = [("keras", "paddle", range(5))]
SLOW = [
    (a, b, range(10 * n, 10 * n + 10))
    for n, (a, b) in enumerate(itertools.permutations(FRAMEWORKS, 2), 1)
]


def side(framework, seed, style, is_faulty=False):
    args = {"framework": framework, "seed": seed, "style": style, "is_faulty": is_faulty}
    return model(framework, "Scrambled", file=FILE).model_copy(update={"args": args})


@pytest.mark.parametrize(
    ("a", "b", "seeds"), [*QUICK, *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW)]
)
def test_the_faulty_pair_differs_at_its_fault_alone_and_the_other_passes(a, b, seeds, tmp_path):
    inputs = "8x8x3" if a == "keras" else "3x8x8"
    cases = itertools.product(seeds, (False, True))
    pairs = {
        (n, fault): Pair(side(a, n, "a"), side(b, n, "b", fault), inputs) for n, fault in cases
    }
    outcomes = compare_all(pairs, tmp_path)
    for seed in seeds:
        clean, faulty = (outcomes[seed, each].findings for each in (False, True))
        assert clean.same, (seed, clean.differences)
        number, fault = SCRAMBLED["choose_fault"](seed)
        names = tuple(SCRAMBLED["names"](seed, style)[number] for style in "ab")
        word = SCRAMBLED["FAULTS"][SCRAMBLED["layers_of"](seed)[number].kind][fault]
        assert {(each.a, each.b) for each in faulty.differences} == {names}, (
            seed,
            faulty.differences,
        )
        assert all(word in each.cause for each in faulty.differences), (seed, faulty.differences)
