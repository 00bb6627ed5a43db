"""Explain a gap between hand-written formulas, from its values and its constants."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from crosstrain.diff import arrays
from crosstrain.diff.causes.gaps import Gap, Stretch
from crosstrain.diff.causes.settings import differ
from crosstrain.diff.findings import UNKNOWN, contrast, dimensions, number
from crosstrain.diff.tracing import activations
from crosstrain.diff.tracing.randomness import QUANTILE
from crosstrain.diff.tracing.tape import Step
from crosstrain.wording import listed

_ROOTS = ("pow", "rsqrt", "sqrt")
_VERBS = {
    "add": "adds",
    "subtract": "subtracts",
    "multiply": "multiplies by",
    "divide": "divides by",
}


class Explanation(NamedTuple):
    cause: str
    a: Step | None
    b: Step | None
    sources: tuple[int | None, int | None] = (None, None)
    """For a side with no step, the value after which it lacks one."""
    is_extra: bool = False


def explain(gap: Gap) -> Explanation:
    for attempt in (_activation, _normalisation, _extra_step, _operand, _constants, _affine):
        if found := attempt(gap):
            return found
    if not (gap.a.steps or gap.b.steps):
        makers = [
            each.trace.tape.producer(each.trace.tape.source(each.end)) for each in (gap.a, gap.b)
        ]
        a, b = (
            e.trace.place(m).module.name or m.op if m else "the input"
            for e, m in zip((gap.a, gap.b), makers, strict=True)
        )
        return Explanation(
            f"its input comes from `{a}` in A, and from `{b}` in B, which do not correspond",
            gap.a.reader,
            gap.b.reader,
        )
    a, b = (listed(f"`{e.op}`" for e in each.steps) or "nothing" for each in (gap.a, gap.b))
    cause = f"{UNKNOWN}: " + (
        f"both compute {a} here" if a == b else f"A computes {a} here, and B {b}"
    )
    shapes = [each.trace.tape.values[each.end] for each in (gap.a, gap.b)]
    if shapes[0].size != shapes[1].size:
        cause += "; " + contrast(
            "the result's shape", *(dimensions(each.shape[1:]) for each in shapes)
        )
    return Explanation(cause, _first(gap.a), _first(gap.b))


def _first(stretch: Stretch) -> Step | None:
    return next(iter(stretch.steps), None)


def _functions(stretch: Stretch, source: int) -> Iterator[tuple[np.ndarray, Step, Step]]:
    """Yield what depends on one value alone and has its shape, longest first, with its steps."""
    tape, reached, found = stretch.trace.tape, {source}, []
    for step in (tape.steps[place] for place in stretch.numbers):
        if step.inputs and reached.issuperset(step.inputs):
            reached.update(step.outputs)
            found.append(step)
    computing = [each for each in found if each.kind != "view"]
    for step in reversed(computing):
        if tape.values[step.outputs[0]].shape == tape.values[source].shape:
            yield stretch.trace.array(step.outputs[0]), computing[0], step


def _shared_sources(gap: Gap) -> list[tuple[int, int]]:
    return [(a, b) for a in gap.a.sources for b in gap.b.sources if gap.twins.are_same(a, b)]


def _activation(gap: Gap) -> Explanation | None:
    tolerance = gap.twins.tolerance

    def named(stretch: Stretch, source: int) -> tuple[str | None, Step | None]:
        x = stretch.trace.array(source)
        for y, first, last in _functions(stretch, source):
            is_single = first is last and last.kind == "activation" and "function" in last.settings
            if (
                name := str(last.settings["function"])
                if is_single
                else activations.identify(x, y, tolerance)
            ):
                return name, first
        return None, None

    for sources in _shared_sources(gap):
        (theirs, a), (ours, b) = named(gap.a, sources[0]), named(gap.b, sources[1])
        if theirs and ours and theirs != ours:
            return Explanation(contrast("the activation", theirs, ours), a, b)
        if bool(theirs) != bool(ours):
            other, source = (gap.b, sources[1]) if theirs else (gap.a, sources[0])
            # The other side may apply it too, after a step that differs.
            if any(each.settings.get("function") == (theirs or ours) for each in other.steps):
                continue
            own = next(_functions(other, source), None)
            if own and not own[1].weights:
                cause = contrast(
                    "the activation", *(each or "a formula of its own" for each in (theirs, ours))
                )
                return Explanation(cause, a or own[1], b or own[1])
            return Explanation(
                contrast("the activation", theirs or "none", ours or "none"), a, b, sources
            )
    return None


def _normalisation(gap: Gap) -> Explanation | None:
    """Fit the usual forms of a norm over the last axis to each side's values."""
    for sources in _shared_sources(gap):
        forms = [
            _norm_form(own, source, gap.twins.tolerance)
            for own, source in zip((gap.a, gap.b), sources, strict=True)
        ]
        if forms[0] and forms[1]:
            (theirs, a), (ours, b) = forms[0], forms[1]
            if causes := [contrast(k, x, ours[k]) for k, x in theirs.items() if differ(x, ours[k])]:
                return Explanation("; ".join(causes), a, b)
    return None


def _norm_form(
    stretch: Stretch, source: int, tolerance: float
) -> tuple[dict[str, object], Step] | None:
    def form(
        epsilon: float, is_centred: bool, is_unbiased: bool, is_inside: bool
    ) -> dict[str, object]:
        return {
            "epsilon": epsilon,
            "the norm": "layer norm" if is_centred else "RMS norm",
            "the variance": "unbiased (n − 1)" if is_unbiased else "biased (n)",
            "epsilon's place": "inside the root" if is_inside else "outside the root",
        }

    x = stretch.trace.array(source).astype(np.float64)
    epsilons = {each for step in stretch.steps for each in step.constants if 0 < each < 0.5} or {
        0.0
    }
    for y, first, last in _functions(stretch, source):
        if last.kind == "norm" and last.settings["the norm"] in ("layer norm", "RMS norm"):
            return form(
                float(last.settings["epsilon"]),
                last.settings["the norm"] == "layer norm",
                False,
                True,
            ), last
        errors = {}
        for options in np.ndindex(2, 2, 2) if x.ndim and x.shape[-1] > 1 else ():
            centred = x - x.mean(-1, keepdims=True) * options[0]
            variance = np.square(centred).sum(-1, keepdims=True) / (x.shape[-1] - options[1])
            for epsilon in epsilons:
                root = np.sqrt(variance + epsilon) if options[2] else np.sqrt(variance) + epsilon
                errors[epsilon, *map(bool, options)] = arrays.relative_error(y, centred / root)
        if errors and errors[best := min(errors, key=errors.__getitem__)] <= tolerance:
            return form(*best), first  # type: ignore[arg-type]
    return None


def _extra_step(gap: Gap) -> Explanation | None:
    """One side takes steps where the other takes none, or takes one more before the same ones."""
    for own in (gap.a, gap.b):
        other = gap.other(own)
        kinds = [
            [each.kind if each.kind != "other" else each.op for each in e.steps]
            for e in (own, other)
        ]
        count = len(kinds[0]) - len(kinds[1])
        if count <= 0 or (kinds[1] and (count > 1 or kinds[0][1:] != kinds[1])):
            continue
        step, label = own.steps[0], own.trace.label
        if (
            count == 1
            and step.kind in _VERBS
            and len(step.inputs) == len(step.constants) == 1
            and not step.weights
        ):
            cause = f"only {label} {_VERBS[step.kind]} {number(step.constants[0])} here"
        elif own.trace.place(step).module.settings.get("mask_zero"):
            cause = f"only {label} masks the id 0 (`mask_zero`), which later layers then skip"
        elif count == 1 and step.kind == "add" and len(step.inputs) == 2:
            cause = f"only {label} adds a second value here, as a residual connection does"
        else:
            cause = (
                f"only {label} computes {listed(_named(each) for each in own.steps[:count])} here"
            )
        twin = (
            gap.twins.twin(own.trace, own.trace.tape.unpadded_input(step))
            if other.steps and step.inputs
            else None
        )
        return (
            Explanation(cause, step, None, (None, twin), True)
            if own is gap.a
            else Explanation(cause, None, step, (twin, None), True)
        )
    return None


def _named(step: Step) -> str:
    return f"a {step.settings['the norm']}" if step.kind == "norm" else f"`{step.op}`"


def _operand(gap: Gap) -> Explanation | None:
    """Both take one like step from the same value, so what else the step reads must differ."""
    a, b = _first(gap.a), _first(gap.b)
    if not (a and b and gap.share_input(a, b) and len(a.inputs) == len(b.inputs) == 1):
        return None
    if differ(theirs := a.settings.get("noise", 0.0), ours := b.settings.get("noise", 0.0)):
        return Explanation(
            contrast(f"the random noise, at its {QUANTILE} quantile,", theirs, ours), a, b
        )
    is_alike = a.kind == b.kind and (a.kind != "other" or a.op == b.op)
    if is_alike and a.has_table and b.has_table and not (a.weights or b.weights):
        return Explanation(
            f"`{b.op}` reads other constants, such as a mask or a table of positions", a, b
        )
    return None


def _constants(gap: Gap) -> Explanation | None:
    def constants(stretch: Stretch) -> list[tuple[float, Step]]:
        own = [
            (x, step)
            for step in stretch.steps
            for x in step.constants
            if step.kind != "pad" and x > arrays.MASKED
        ]
        return own + [(float(e.settings["epsilon"]), e) for e in stretch.steps if e.kind == "norm"]

    def is_among(x: float, others: list[tuple[float, Step]]) -> bool:
        return any(not differ(x, y) or not differ(x * y, 1.0) for y, _ in others)

    def is_epsilon(stretch: Stretch, x: float, step: Step) -> bool:
        has_root = any(each.op in _ROOTS for each in stretch.steps) or step.weights
        return step.kind == "norm" or (0 < x < 0.1 and bool(has_root))

    theirs, ours = constants(gap.a), constants(gap.b)
    odd = [
        [e for e in own if not is_among(e[0], other)]
        for own, other in ((theirs, ours), (ours, theirs))
    ]
    epsilons = [
        [e for e in own if is_epsilon(side, *e)]
        for own, side in zip(odd, (gap.a, gap.b), strict=True)
    ]
    for subject, (a, b) in (("epsilon", epsilons), ("a constant", odd)):
        if len(a) == len(b) == 1:
            return Explanation(contrast(subject, a[0][0], b[0][0]), a[0][1], b[0][1])
    return None


def _affine(gap: Gap) -> Explanation | None:
    theirs, ours = (each.trace.array(each.end) for each in (gap.a, gap.b))
    if not (
        np.isfinite(theirs).all() and np.isfinite(ours).all() and theirs.size > 3 and theirs.std()
    ):
        return None
    for layout in arrays.layouts(theirs.shape, ours.shape):
        scale, shift = np.polyfit(x := layout(theirs).ravel(), ours.ravel(), 1)
        if arrays.relative_error(ours.ravel(), scale * x + shift) <= gap.twins.tolerance:
            margin = 10 * gap.twins.tolerance
            times = f"{number(scale)} times " if abs(scale - 1) > margin else ""
            plus = f" plus {number(shift)}" if abs(shift) > margin * ours.std() else ""
            if times or plus:
                return Explanation(f"B's values are {times}A's{plus}", _first(gap.a), _first(gap.b))
    return None
