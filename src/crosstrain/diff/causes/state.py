"""Differences that no forward pass need show: stored statistics, and a ReLU's slope at zero."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from crosstrain.diff import arrays
from crosstrain.diff.causes.backward import steps_with
from crosstrain.diff.causes.gaps import Trace, Twins
from crosstrain.diff.causes.settings import differ, setting_causes
from crosstrain.diff.causes.tensors import place_of_tensor
from crosstrain.diff.findings import UNKNOWN, Difference, Stage, contrast, number
from crosstrain.diff.following import Pass
from crosstrain.diff.judge import Judge
from crosstrain.diff.matching.weight_map import WeightMap
from crosstrain.diff.record import RecordFile
from crosstrain.diff.tracing.activations import RELU
from crosstrain.diff.tracing.tape import Step

_LATENT = {("norm", "epsilon"): "epsilon", ("activation", "slope"): "the ReLU's gradient at 0"}
_HIDDEN_BY_ROUNDING = {
    ("activation", "function"): "the activation",
    ("resize", "align_corners"): "align_corners",
}
_COARSE = 1e-4
_SOURCE = "the source of the statistics"


class Moved(NamedTuple):
    """A tensor before a training pass, and after it on each side."""

    before: np.ndarray
    a: np.ndarray
    b: np.ndarray


def latent_differences(twins: Twins) -> Iterator[tuple[Step, Difference]]:
    """Compare the settings of like steps that agree on these inputs, and would not on all."""
    compared = _LATENT if twins.tolerance < _COARSE else _LATENT | _HIDDEN_BY_ROUNDING
    for (kind, key), subject in compared.items():
        theirs = [e for e in twins.a.tape.steps if e.kind == kind and key in e.settings]
        for place, b in enumerate(twins.b.tape.steps):
            if (
                b.kind != kind
                or key not in b.settings
                or (key == "slope" and b.settings["function"] != RELU)
            ):
                continue
            if not any(differ(each.settings[key], b.settings[key]) for each in theirs):
                continue
            a = next((each for each in theirs if _agree(twins, each, b)), None)
            if a and differ(a.settings[key], b.settings[key]):
                cause, at = (
                    contrast(subject, a.settings[key], b.settings[key]),
                    (twins.a.place(a), twins.b.place(b)),
                )
                error = arrays.best_layout(
                    twins.a.array(a.outputs[0]), twins.b.array(b.outputs[0])
                )[1]
                stage: Stage = "gradient" if key == "slope" else "forward"
                yield (
                    b,
                    Difference.at(
                        *at,
                        stage,
                        cause,
                        1.0 if key == "slope" else error,
                        twins.b.tape.position(place),
                    ),
                )


def _agree(twins: Twins, a: Step, b: Step) -> bool:
    return twins.are_same(a.inputs[0], b.inputs[0]) and twins.are_same(a.outputs[0], b.outputs[0])


def hidden_dropouts(twins: Twins) -> Iterator[Difference]:
    """A norm undoes the factor that stands in for a dropout before it, so those are counted too."""

    def active(trace: Trace) -> dict[int, tuple[float, object]]:
        steps = (
            (n, e)
            for n, e in enumerate(trace.tape.steps)
            if e.kind == "dropout" and e.settings["active"]
        )
        return {n: (round(float(e.settings["rate"]), 6), e.settings["draws"]) for n, e in steps}

    for own, order in ((twins.a, 1), (twins.b, -1)):
        other = twins.other(own)
        ours, theirs = active(own), active(other)
        spare = Counter(ours.values()) - Counter(theirs.values())
        for step in (own.tape.steps[n] for n, kind in ours.items() if kind in spare):
            if twins.twin(own, step.outputs[0]) is not None:
                continue
            value = twins.twin(own, step.inputs[0]) or 0
            readers = other.tape.through_views(value)
            alike = next((other.tape.steps[n] for n in readers if n in theirs), None)
            rate = number(float(step.settings["rate"]))
            cause = f"only {own.label} has a dropout here, at a rate of {rate}"
            place = other.between(value, other.tape.steps[readers[-1]] if readers else None)
            if alike:
                a, b = (step, alike)[::order]
                cause, place = (
                    "; ".join(setting_causes(twins.a.tape, a, twins.b.tape, b)),
                    other.place(alike),
                )
            at = (own.place(step), place)[::order]
            position = own.tape.position(own.tape.values[step.outputs[0]].step or 0)
            yield Difference.at(at[0], at[1], "dropout", cause, 1.0, position)


def statistic_differences(
    record: RecordFile,
    done: Pass,
    twins: Twins,
    weights: WeightMap,
    judge: Judge,
    wrong: Collection[str],
) -> Iterator[tuple[Difference, bool]]:
    """Yield each with whether it is only a warning. `wrong` are the steps with wrong inputs."""
    moved, tried = record.tensors(f"{done.probe.name}-statistics"), record.tensors("tried")
    names = [name for name in weights.b.weights if f"statistic {name}" in done.errors]
    reported = set[int]()
    for name in names:
        (origin, *_), term = weights.origins(name), weights.terms(name)[0]
        theirs, ours = steps_with(twins.a, [origin]), steps_with(twins.b, [name])
        if any(each.key in wrong for each in ours) or (ours and ours[0].module in reported):
            continue
        settings = [each[0].settings if each else {} for each in (theirs, ours)]
        if len({each[_SOURCE] for each in settings if _SOURCE in each}) > 1:
            continue
        rates = [float(each["momentum"]) for each in settings if "momentum" in each]
        if not (judge.fails(done, f"statistic {name}") or (len(rates) == 2 and differ(*rates))):
            continue
        before, after = (
            weights.a.gather(e, term) for e in (tried, moved if origin in moved else tried)
        )
        values = Moved(before, after, done.statistics.get(name, before))
        norms = [
            (t, e[0]) for t, e in ((twins.a, theirs), (twins.b, ours)) if e and e[0].kind == "norm"
        ]
        count = next((t.tape.values[e.inputs[0]].size // before.size for t, e in norms), None)
        cause, is_warning = _statistic_cause(name, values, rates, count, 8 * twins.tolerance)
        places = [
            trace.place(steps[0]) if steps else place_of_tensor(weights, side, own)[0]
            for trace, steps, side, own in (
                (twins.a, theirs, "a", origin),
                (twins.b, ours, "b", name),
            )
        ]
        reported.update(each.module for each in ours[:1] if not is_warning)
        position = place_of_tensor(weights, "b", name)[1]
        yield (
            Difference.at(
                places[0],
                places[1],
                "statistics",
                cause,
                done.errors[f"statistic {name}"],
                position,
            ),
            is_warning,
        )


def _statistic_cause(
    name: str, moved: Moved, rates: list[float], count: int | None, tolerance: float
) -> tuple[str, bool]:
    steps = moved.a - moved.before, moved.b - moved.before
    if not (steps[0].any() and steps[1].any()):
        return f"training updates `{name}` only in {'A' if steps[0].any() else 'B'}", False
    if len(rates) == 2 and differ(*rates):
        others = " and ".join(number(1 - each) for each in rates)
        cause = f"{contrast('momentum', *rates)} as PyTorch counts it"
        return f"{cause}, or {others} as Keras and Paddle do", False
    ratio = float(np.vdot(*steps) / np.vdot(steps[0], steps[0]))
    if rates and count and count > 1:
        kept = (1 - rates[0]) * moved.before
        fits = {k: kept + (moved.a - kept) * k for k in (count / (count - 1), (count - 1) / count)}
    else:
        # Without the layer's settings, the factor on the batch's variance is fitted.
        basis = np.stack([moved.a.ravel(), moved.before.ravel()], 1)
        own, other = np.linalg.lstsq(basis, moved.b.ravel())[0]
        is_kind = len(basis) > 3 and 0.5 <= own <= 2 and abs(own + other - 1) > tolerance
        fits = {own: own * moved.a + other * moved.before} if is_kind else {}
    errors = {factor: arrays.relative_error(moved.b, fit) for factor, fit in fits.items()}
    if errors and errors[factor := min(errors, key=errors.__getitem__)] <= tolerance:
        kinds = ("biased", "unbiased")[:: 1 if factor > 1 else -1]
        return contrast("the stored variance", *kinds), True
    if (
        moved.before.size > 1
        and arrays.relative_error(moved.b, moved.before + ratio * steps[0]) <= tolerance
    ):
        return (
            f"by its momentum, a step moves `{name}` {number(ratio)} times as far in B as in A",
            False,
        )
    return f"{UNKNOWN}: a training step leaves other values in `{name}`", False
