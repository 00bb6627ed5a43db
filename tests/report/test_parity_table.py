import pytest

from crosstrain.report.parity_table import describe_disagreement, standing_apart
from crosstrain.results.records import Comparison, ParityRecord


def records(**errors):
    """Each framework's error against TensorFlow, with its layer. None compares nothing."""
    return [
        ParityRecord(
            experiment="base",
            framework=name,
            reference="tensorflow",
            comparisons=[
                Comparison(quantity="logits", error=e, layer=layer, tolerance=0.01, ok=e <= 0.01)
                for e, layer in filter(None, [found])
            ],
        )
        for name, found in errors.items()
    ]


SOUND, WRONG = (1e-7, "dense1"), (0.5, "conv1")


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ((SOUND, WRONG, SOUND), "torch stands apart, since tensorflow, paddle and jax agree"),
        ((None, WRONG, SOUND), "torch stands apart, since tensorflow and jax agree"),
        ((WRONG, WRONG, (0.5001, "conv1")), "tensorflow stands apart, since paddle, torch and jax"),
        ((WRONG, WRONG, (0.2, "conv1")), "no single framework stands apart"),
        ((WRONG, WRONG, (0.5, "dense1")), "no single framework stands apart"),
        ((WRONG, WRONG, SOUND), "no single framework stands apart: paddle and torch differ from"),
    ],
)
def test_the_framework_that_stands_apart_is_named_only_when_it_is_clear(errors, expected):
    found = records(**dict(zip(("paddle", "torch", "jax"), errors, strict=True)))
    assert describe_disagreement(found).startswith(f"parity: {expected}")


def test_two_frameworks_cannot_say_which_is_wrong():
    assert standing_apart(records(paddle=WRONG)) is None
    assert standing_apart(records(paddle=WRONG, torch=None)) is None
    assert standing_apart(records(paddle=SOUND, torch=SOUND)) is None
