"""Tell from the scores before two softmaxes how two attentions differ."""

import math

import numpy as np

from crosstrain.diff.arrays import MASKED, relative_error
from crosstrain.diff.causes.gaps import Gap, Stretch
from crosstrain.diff.findings import contrast, dimensions, number

_PRODUCTS = ("baddbmm", "bmm", "einsum", "matmul")


def attention_cause(gap: Gap) -> str | None:
    """`gap` ends in the inputs of the softmaxes."""
    a, b = gap.a.trace.array(gap.a.end), gap.b.trace.array(gap.b.end)
    if a.ndim < 3 or b.ndim < 3 or not all(_follows_a_product(each) for each in (gap.a, gap.b)):
        return None
    if a.shape[-2:] != b.shape[-2:]:
        return contrast(
            "the shape of the attention scores", dimensions(a.shape[-2:]), dimensions(b.shape[-2:])
        )
    if a.size != b.size:
        each_head = math.prod(a.shape[-2:]) * gap.a.trace.tape.values[0].shape[0]
        return contrast("the number of attention heads", a.size // each_head, b.size // each_head)
    b = b.reshape(a.shape)
    masked_a, masked_b = ~(a > MASKED), ~(b > MASKED)
    causes = [] if np.array_equal(masked_a, masked_b) else [_mask_cause(masked_a, masked_b)]
    if (both := ~(masked_a | masked_b)).any() and a[both].any():
        ratio = float(b[both] @ a[both] / (a[both] @ a[both]))
        tolerance = 4 * gap.twins.tolerance
        if abs(ratio - 1) > tolerance >= relative_error(b[both], ratio * a[both]):
            causes.append(_scale_cause(gap, ratio))
    return "; ".join(causes) or None


def _follows_a_product(stretch: Stretch) -> bool:
    tape = stretch.trace.tape
    steps = tape.upstream([stretch.end], stretch.trace.is_from_anchor)
    return any(tape.steps[number].op in _PRODUCTS for number in steps)


def _mask_cause(a: np.ndarray, b: np.ndarray) -> str:
    if not (a.any() and b.any()):
        return f"only {'A' if a.any() else 'B'} masks its attention scores"
    # The mirror of a causal mask keeps the diagonal too.
    elsewhere = np.eye(a.shape[-2], a.shape[-1]) == 0
    if (a != b)[..., elsewhere].all():
        return "the attention mask has the opposite sense: B hides the positions that A attends to"
    return f"the attention masks differ: A hides {a.mean():.0%} of the scores, and B {b.mean():.0%}"


def _scale_cause(gap: Gap, ratio: float) -> str:
    theirs, ours = map(_scale, (gap.a, gap.b))
    if math.isclose(theirs * ratio, ours, rel_tol=1e-2):
        return contrast("the scale of the attention scores", theirs, ours)
    return f"the scale of the attention scores is {number(ratio)} times A's in B"


def _scale(stretch: Stretch) -> float:
    """Multiply the factors from the projections to the softmax, but for those of a mask."""
    tape, scale = stretch.trace.tape, 1.0
    for place in tape.upstream([stretch.end], stretch.trace.is_from_anchor):
        step = tape.steps[place]
        if (
            step.kind in ("multiply", "divide")
            and step.constants
            and 0 < step.constants[0] < -MASKED
        ):
            scale *= step.constants[0] ** (1 if step.kind == "multiply" else -1)
    return scale
