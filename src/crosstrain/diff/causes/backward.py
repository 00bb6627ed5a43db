"""Find why gradients differ where the forward passes agree."""

from collections.abc import Collection, Iterator, Sequence

from crosstrain.diff.causes.gaps import Trace, Twins
from crosstrain.diff.findings import UNKNOWN, Difference, Place, contrast
from crosstrain.diff.following import Pass
from crosstrain.diff.judge import Judge
from crosstrain.diff.matching.weight_map import WeightMap
from crosstrain.diff.tracing.operations import STOPS_GRADIENT
from crosstrain.diff.tracing.tape import Step


def gradient_differences(
    done: Pass,
    twins: Twins,
    weights: WeightMap,
    judge: Judge,
    faulty: tuple[Collection[str], Collection[str]],
    excused: Collection[str],
) -> Iterator[Difference]:
    """`faulty` are each side's steps that differ forward, and `excused` B's tensors that do."""
    a, b = twins.a, twins.b
    blamed = set(faulty[1])
    starts = [
        (
            f"gradient {e.key}",
            [a.tape.steps[n].outputs[0] for n in e.their_steps],
            b.tape.steps[e.step].outputs[0],
        )
        for e in reversed(done.anchors)
        if e.step is not None
    ]
    starts += [(f"input {n}", [n], n) for n in b.tape.inputs]
    sound = set[str]()
    for key, theirs, ours in starts:
        regions = _region(a, theirs), _region(b, [ours])
        if any(
            e.key in own
            for own, region in zip((faulty[0], blamed), regions, strict=True)
            for e in region
        ):
            # Behind another fault the gradients differ anyway, but a lone `detach` is plain to see.
            stops = _live_stops(a, regions[0]), _live_stops(b, regions[1])
            for side in (0, 1):
                if stops[side] and not any(each.mark for each in regions[1 - side]):
                    own = [e for e in regions[side] if not e.mark or e in stops[side]]
                    pair = (own, regions[1]) if side == 0 else (regions[0], own)
                    yield from (each for _, each in _marked(twins, pair, 1.0))
            continue
        if not judge.fails(done, key):
            sound.update(each.key for each in regions[1][1:])
            continue
        found = list(_marked(twins, regions, done.errors[key]))
        for step, difference in found or [_unknown(twins, regions, sound, done.errors[key])]:
            blamed.update([step.key] if step else [])
            yield difference
    behind = _behind(a, faulty[0]), _behind(b, blamed)
    for name in weights.b.weights:
        steps = steps_with(a, weights.origins(name)), steps_with(b, [name])
        is_inherited = any(
            e.key in own for own, side in zip(behind, steps, strict=True) for e in side
        )
        key = f"weight {name}"
        if not (name in excused or is_inherited) and all(steps) and judge.fails(done, key):
            yield _of_weight(twins, name, steps[0][0], steps[1][0], done.errors[key])


def _behind(trace: Trace, keys: Collection[str]) -> set[str]:
    """Add to these steps those whose gradients come through them."""
    tape = trace.tape
    inputs = [value for step in tape.steps if step.key in keys for value in step.inputs]
    found = tape.upstream(inputs, trace.is_from_anchor)
    return {*keys, *(tape.steps[number].key for number in found)}


def steps_with(trace: Trace, names: Collection[str]) -> list[Step]:
    return [
        e for e in trace.tape.steps if any(name in x.tensors for x in e.weights for name in names)
    ]


def _region(trace: Trace, values: Sequence[int]) -> list[Step]:
    """List a value's own step, and the steps through which its gradient comes back."""
    after = trace.tape.downstream(values, lambda number: number in trace.anchors)
    return [*filter(None, [trace.tape.producer(values[0])]), *(trace.tape.steps[n] for n in after)]


def _live_stops(trace: Trace, region: list[Step]) -> list[Step]:
    """Leave out those that only feed a statistic, or detach a maximum that a softmax subtracts."""
    tape, found = trace.tape, []
    for step in (each for each in region if each.op in STOPS_GRADIENT):
        after = tape.downstream(step.outputs, lambda number: number in trace.anchors)
        is_live = any(
            n in trace.anchors or set(tape.steps[n].outputs) & set(tape.outputs) for n in after
        )
        maker = tape.producer(tape.source(step.outputs[0]))
        if is_live and not (maker and "max" in maker.op and maker.kind == "other"):
            found.append(step)
    return found


def _marked(
    twins: Twins, regions: tuple[list[Step], list[Step]], error: float
) -> Iterator[tuple[Step | None, Difference]]:
    def first_marks(region: list[Step]) -> list[Step]:
        marked = [each for each in region if each.mark]
        made = {value for each in marked for value in each.outputs}
        return [e for e in marked if not any(value in made for value in e.inputs)]

    theirs, ours = first_marks(regions[0]), first_marks(regions[1])
    both = [
        (x, y)
        for x in theirs
        for y in ours
        if x.inputs and y.inputs and twins.are_same(x.inputs[0], y.inputs[0])
    ]
    single = [(twins.a, e) for e in theirs if all(e is not x for x, _ in both)]
    single += [(twins.b, e) for e in ours if all(e is not y for _, y in both)]
    for trace, step in single:
        other = twins.other(trace)
        reader, place = _counterpart(twins, trace, step, regions[other is twins.b])
        places = [trace.place(step), place][:: 1 if trace is twins.a else -1]
        own = reader if trace is twins.a else step
        cause = f"only {trace.label} {step.mark}"
        yield (
            own,
            Difference.at(places[0], places[1], "gradient", cause, error, _position(twins.b, own)),
        )
    for x, y in both if not single else ():
        if "stops" not in x.mark + y.mark or ("stops" in x.mark) != ("stops" in y.mark):
            cause = (
                f"A {x.mark}, and B {y.mark}"
                if x.mark != y.mark
                else f"each {x.mark}, and the two differ"
            )
            yield (
                y,
                Difference.at(
                    twins.a.place(x),
                    twins.b.place(y),
                    "gradient",
                    cause,
                    error,
                    _position(twins.b, y),
                ),
            )


def _counterpart(
    twins: Twins, trace: Trace, step: Step, region: list[Step]
) -> tuple[Step | None, Place]:
    """Find the other side's step that gives what this one does or, for a `detach`, its reader."""
    other, tape, order = twins.other(trace), trace.tape, 1 if trace is twins.a else -1
    following = [tape.steps[number] for number in tape.through_views(step.outputs[0])]
    for mine in following if step.kind == "view" else [step]:
        for each in (each for each in region if each.kind != "view"):
            if twins.are_same(*(mine.outputs[0], each.outputs[0])[::order]):
                is_inside = mine.module == step.module or not each.inputs
                return each, other.place(each) if is_inside else other.between(each.inputs[0], each)
    value = twins.twin(trace, step.outputs[0])
    reader = next((each for each in region if value in each.inputs), region[-1] if region else None)
    return reader, other.between(other.tape.inputs[0] if value is None else value, reader)


def _unknown(
    twins: Twins, regions: tuple[list[Step], list[Step]], sound: Collection[str], error: float
) -> tuple[Step | None, Difference]:
    suspects = [e for e in regions[1][1:] if e.key not in sound and e.kind != "view"] or regions[1]
    ours = suspects[0] if suspects else None
    alike = (e for e in regions[0] if ours and twins.are_same(e.outputs[0], ours.outputs[0]))
    theirs = next(alike, regions[0][-1] if regions[0] else None)
    a, b = (
        t.place(e) if e else Place(t.tape.modules[0])
        for t, e in ((twins.a, theirs), (twins.b, ours))
    )
    cause = f"{UNKNOWN}: the outputs agree, and the gradients from about here back do not"
    return ours, Difference.at(a, b, "gradient", cause, error, _position(twins.b, ours))


def _of_weight(twins: Twins, name: str, a: Step, b: Step, error: float) -> Difference:
    cause = (
        f"{UNKNOWN}: the gradient of `{name}` differs, as when a weight is detached or has a hook"
    )
    if a.kind == "lookup" and a.settings != b.settings:
        padding = (each.settings.get("padding_idx", "none") for each in (a, b))
        cause = contrast("`padding_idx`", *padding) + ", and that row gets no gradient"
    return Difference.at(
        twins.a.place(a), twins.b.place(b), "gradient", cause, error, _position(twins.b, b)
    )


def _position(trace: Trace, step: Step | None) -> tuple[int, int]:
    return trace.tape.position(trace.tape.values[step.outputs[0]].step or 0 if step else 0)
