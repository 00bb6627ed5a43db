"""Find the step at which a forward pass parts, and why."""

import math
from collections.abc import Iterator

import numpy as np

from crosstrain.diff import arrays
from crosstrain.diff.causes import formulas
from crosstrain.diff.causes.attention import attention_cause
from crosstrain.diff.causes.gaps import Diagnosis, Gap, Stretch
from crosstrain.diff.causes.settings import dropout_scaling, setting_causes
from crosstrain.diff.findings import UNKNOWN, Difference, Place, Stage, contrast, dimensions, number
from crosstrain.diff.following import Repair
from crosstrain.diff.tracing.tape import Step

_WITH_SETTINGS = ("norm", "pool", "resize", "pad", "softmax", "conv", "product", "dropout")
_LANDMARKS = ("norm", "pool", "resize", "softmax", "conv", "product")
_ALL_DIGITS_LOST = 0.1


def diagnose(gap: Gap) -> list[Diagnosis]:
    if found := _lost_digits(gap) or _module_settings(gap):
        return [found]
    if gap.has_same_ends:
        return [_own_step(gap)]
    if certain := list(_unlike_settings(gap)):
        return certain
    for a, b in gap.like_steps(_LANDMARKS):
        if gap.share_input(a, b):
            continue
        inner = Gap.before_steps(gap.twins, a, b, gap.error)
        if a.kind == "softmax" and (cause := attention_cause(inner)):
            return [_at_steps(gap, a, b, cause, places=(inner.a, inner.b))]
        if len({each.trace.tape.values[each.end].size for each in (inner.a, inner.b)}) == 1:
            return diagnose(inner)
    return [_dropouts(gap) or _formula(gap)]


def _at_steps(
    gap: Gap,
    a: Step,
    b: Step,
    cause: str,
    stage: Stage = "forward",
    places: tuple[Stretch, Stretch] | None = None,
) -> Diagnosis:
    repairs, error = gap.at_outputs(a, b)
    if stage == "dropout" and b.factor:
        repairs = {b.key: Repair(factor=a.factor / b.factor)}
    at = [gap.a.trace.place(a), gap.b.trace.place(b)]
    for side, stretch in enumerate(places or ()):
        # A softmax is often a layer of its own, and the scores are then its parent's work.
        at[side] = stretch.trace.place(stretch.steps[-1]) if stretch.steps else stretch.absent()
    return Diagnosis(
        Difference.at(at[0], at[1], stage, cause, error, gap.position(b)), b, repairs, True
    )


def _at_end(
    gap: Gap,
    a: Place,
    b: Place,
    cause: str,
    blamed: Step | None,
    stage: Stage = "forward",
    is_certain: bool = False,
) -> Diagnosis:
    repairs, error = gap.at_end()
    return Diagnosis(
        Difference.at(a, b, stage, cause, error, gap.position(blamed)), blamed, repairs, is_certain
    )


def _lost_digits(gap: Gap) -> Diagnosis | None:
    for own in (gap.b, gap.a):
        for step in filter(None, (*own.steps, own.reader)):
            if step.rounding > _ALL_DIGITS_LOST:
                is_finite = np.isfinite(own.trace.array(step.outputs[0])).all()
                fault = "loses its digits" if is_finite else "overflows"
                cause = f"`{step.op}` {fault} in {own.trace.label}'s precision, and not in float64"
                other = gap.other(own)
                same = next(
                    (e for e in filter(None, (*other.steps, other.reader)) if e.key == step.key),
                    None,
                )
                places = [own.trace.place(step), other.trace.place(same) if same else other.place]
                a, b = places if own is gap.a else places[::-1]
                return _at_end(gap, a, b, cause, step if own is gap.b else same, is_certain=True)
    return None


def _module_settings(gap: Gap) -> Diagnosis | None:
    """Some settings, as of a GRU, decide which steps a layer takes."""
    if not (gap.a.steps and gap.b.steps):
        return None
    a, b = (each.trace.place(each.steps[0]) for each in (gap.a, gap.b))
    for name, value in a.module.settings.items():
        if b.module.settings.get(name, value) != value:
            cause = contrast(f"`{name}`", value, b.module.settings[name])
            cause += ": whether the reset gate applies after the recurrent product or before it"
            return _at_end(gap, a, b, cause, gap.b.steps[0], is_certain=True).explaining_tensors()
    return None


def _own_step(gap: Gap) -> Diagnosis:
    """The gap is empty: both sides hand the same numbers to the step that differs."""
    a, b, twins = gap.a.reader, gap.b.reader, gap.twins
    if (
        a
        and b
        and (causes := setting_causes(twins.a.tape, a, twins.b.tape, b, math.isinf(gap.error)))
    ):
        at = twins.a.place(a), twins.b.place(b)
        found = Difference.at(*at, "forward", "; ".join(causes), gap.error, gap.position(b))
        return Diagnosis(found, b, {}, True)
    theirs, ours = twins.a.array(gap.a.end), twins.b.array(gap.b.end)
    if a and b and a.input_axes and b.input_axes:
        theirs, ours = arrays.by_units(theirs, a.input_axes), arrays.by_units(ours, b.input_axes)
    is_in_order = arrays.relative_error(ours.ravel(), theirs.ravel()) <= twins.tolerance
    if a and b and is_in_order:
        places = [twins.a.place(a), twins.b.place(b)]
        if a.kind == "lookup" and a.settings != b.settings:
            cause = contrast(
                "`padding_idx`", a.settings["padding_idx"], b.settings.get("padding_idx", "none")
            )
        else:
            cause = f"{UNKNOWN}: it gets the same input and the same weights in both"
        return Diagnosis(
            Difference.at(places[0], places[1], "forward", cause, gap.error, gap.position(b)),
            b,
            {},
            False,
        )
    places = [_last_rearrangement(each) for each in (gap.a, gap.b)]
    shapes = [dimensions(each.trace.tape.values[each.end].shape) for each in (gap.a, gap.b)]
    cause = "the same values lie in another order, as when a reshape stands for a transposition"
    cause += f" ({contrast('the shape', *shapes)})" if shapes[0] != shapes[1] else ""
    return Diagnosis(
        Difference.at(places[0], places[1], "forward", cause, gap.error, gap.position(None)),
        b,
        {},
        False,
    )


def _last_rearrangement(stretch: Stretch) -> Place:
    maker = stretch.trace.tape.producer(stretch.end)
    return stretch.trace.place(maker) if maker and maker.kind == "view" else stretch.absent()


def _unlike_settings(gap: Gap) -> Iterator[Diagnosis]:
    seen = set[str]()
    for a, b in gap.like_steps(_WITH_SETTINGS):
        if b.key in seen or not gap.share_input(a, b):
            continue
        if causes := setting_causes(gap.a.trace.tape, a, gap.b.trace.tape, b):
            seen.add(b.key)
            stage: Stage = "dropout" if a.kind == "dropout" else "forward"
            yield _at_steps(gap, a, b, "; ".join(causes), stage).explaining_tensors(
                a.kind == "norm"
            )


def _dropouts(gap: Gap) -> Diagnosis | None:
    """Dropouts whose inputs differ, since one lies across a ReLU or on one side only."""
    tapes = gap.a.trace.tape, gap.b.trace.tape
    theirs, ours = (
        [e for n in own.numbers if (e := own.trace.tape.steps[n]).kind == "dropout"]
        for own in (gap.a, gap.b)
    )
    for a, b in zip(theirs, ours, strict=False):
        if abs(a.factor - b.factor) > gap.twins.tolerance and (
            causes := setting_causes(tapes[0], a, tapes[1], b)
        ):
            return _at_steps(gap, a, b, "; ".join(causes), "dropout")
    active = [[each for each in own if each.factor != 1] for own in (theirs, ours)]
    if len(active[0]) == len(active[1]):
        return None
    own = gap.a if len(active[0]) > len(active[1]) else gap.b
    step = active[own is gap.b][0]
    twin = gap.twins.twin(own.trace, step.inputs[0])
    label, rate = own.trace.label, number(float(step.settings["rate"]))
    cause = f"only {label} has a dropout here, at a rate of {rate}"
    cause = cause if step.settings["active"] else dropout_scaling(label, step)
    places = [own.trace.place(step), gap.missing(own, step, twin)]
    if idle := _idle_dropout(gap, own, step):
        pair = (step, idle) if own is gap.a else (idle, step)
        return _at_steps(
            gap,
            *pair,
            "; ".join(setting_causes(tapes[0], pair[0], tapes[1], pair[1])) or cause,
            "dropout",
        )
    if own is gap.a:
        return _at_end(gap, places[0], places[1], cause, None, "dropout", True)
    found = _at_end(gap, places[1], places[0], cause, step, "dropout", True)
    return (
        found._replace(repairs={step.key: Repair(factor=1 / step.factor)}) if step.factor else found
    )


def _idle_dropout(gap: Gap, own: Stretch, step: Step) -> Step | None:
    """The other side's dropout may be off, and so leave its input as it is, outside the gap."""
    order, steps = 1 if own is gap.a else -1, gap.other(own).trace.tape.steps
    idle = (each for each in steps if each.kind == "dropout" and each.factor == 1)
    return next((each for each in idle if gap.share_input(*(step, each)[::order])), None)


def _formula(gap: Gap) -> Diagnosis:
    cause, a, b, sources, is_extra = formulas.explain(gap)
    places = []
    for own, step, other, source in ((gap.a, a, b, sources[0]), (gap.b, b, a, sources[1])):
        if step:
            places.append(own.trace.place(step))
        else:
            places.append(
                gap.missing(gap.other(own), other, source) if other else own.absent(source)
            )
    return _at_end(gap, places[0], places[1], cause, b).explaining_tensors(is_extra)
