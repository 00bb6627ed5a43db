"""Hold B to one of A's passes: mend the pairing, name each fault, and repair it to go on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from crosstrain.diff import tolerance
from crosstrain.diff.causes.forward import diagnose
from crosstrain.diff.causes.gaps import Diagnosis, Gap, Twins, traces_of
from crosstrain.diff.findings import Difference
from crosstrain.diff.following import Anchor, Follower, Pass, Repair
from crosstrain.diff.matching.matcher import Matcher
from crosstrain.diff.model import Model
from crosstrain.diff.record import Probe, RecordFile
from crosstrain.diff.tracing.tape import Axes, Tape

_GRADIENTS = ("gradient ", "input ", "weight ")
_CLEARLY_BETTER = 0.7


@dataclass
class Probing:
    model: Model
    record: RecordFile
    probe: Probe
    matcher: Matcher
    input_axes: Sequence[Axes]
    known: Sequence[Difference]
    """What earlier probes found, which needs no second search."""
    differences: list[Difference] = field(default_factory=list)
    faulty: set[str] = field(default_factory=set)
    """B's steps that a fault lies in, or that were repaired."""
    wrong: set[str] = field(default_factory=set)
    """B's steps that still get wrong inputs, since no repair was found."""
    first_errors: dict[str, float] = field(default_factory=dict)
    """The error of each anchor when it was found to fail."""
    _repairs: dict[str, Repair] = field(default_factory=dict)
    _released: set[str] = field(default_factory=set)
    _explained: set[str] = field(default_factory=set)
    _noise: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.precision = tolerance.precision_of(self.model.dtype, self.record.contents.side.dtype)

    def settle(self) -> Pass:
        """Repeat the pass until each anchor agrees or is explained."""
        training = self.probe.tape.training
        goes_back = training and not self.known
        while True:
            done = self.follow(goes_back)
            if self.matcher.learn(done.tap.tape) or self._mend(done):
                goes_back = False
            elif training and not goes_back and not done.failure:
                goes_back = True
            else:
                return done
            del done

    def follow(self, goes_back: bool = False, **changes: object) -> Pass:
        self.matcher.load()
        follower = Follower(
            self.model,
            self.record,
            self.probe,
            self.matcher.weights,
            self.input_axes,
            self._repairs,
            self._released,
        )
        return replace(follower, **changes).run(goes_back)  # type: ignore[arg-type]

    def twins(self, done: Pass) -> Twins:
        rounding = sum(self._rounding(tape.steps) for tape in (self.probe.tape, done.tap.tape))
        return Twins(
            *traces_of(self.record, done),
            self.precision.tolerance(4 * self.precision.jitter + rounding),
        )

    def tolerance(self, done: Pass, key: str) -> float:
        """The noise is measured only once an error needs it."""
        error, is_gradient = done.errors.get(key, 0.0), key.startswith(_GRADIENTS)
        if key not in self._noise and self.precision.jitter < error <= self.precision.tolerance(
            math.inf, is_gradient
        ):
            up, down = (
                self.follow(is_gradient, jitter=e * self.precision.jitter).errors for e in (1, -1)
            )
            noise = tolerance.noise(done.errors, up, down)
            self._noise |= {key: 0.0} | {
                k: x for k, x in noise.items() if done.errors[k] <= self.precision.gradient_cap
            }
        found = self._noise.get(key, 0.0)
        if error > max(found, self.precision.jitter):
            found += 2 * self._observed_rounding(done, key)
        return self.precision.tolerance(found, is_gradient)

    def fails(self, done: Pass, key: str) -> bool:
        return not done.errors.get(key, 0.0) <= self.tolerance(done, key)

    def _observed_rounding(self, done: Pass, key: str) -> float:
        """Add up what the steps since the last anchors lost against float64, on both sides."""
        anchor = next((each for each in done.anchors if each.key == key), None)
        traces = traces_of(self.record, done)
        if not anchor:
            return sum(self._rounding(each.tape.steps) for each in traces) * 4
        if anchor.outputs:
            ends = [[each] for each in anchor.outputs]
        else:
            steps = zip(traces, (anchor.their_steps[0], anchor.step or 0), strict=True)
            ends = [trace.tape.steps[number].outputs for trace, number in steps]
        total = 0.0
        for trace, end in zip(traces, ends, strict=True):
            tape: Tape = trace.tape
            local = tape.upstream(
                end, lambda x, t=trace, e=end: x not in e and t.tape.values[x].step in t.anchors
            )  # type: ignore[misc]
            total += sum(
                tape.steps[n].rounding for n in local if tape.steps[n].rounding < self.precision.cap
            )
        return total

    def _rounding(self, steps: Sequence[object]) -> float:
        return max(
            (r for e in steps if (r := getattr(e, "rounding")) < self.precision.cap), default=0.0
        )

    def _mend(self, done: Pass) -> bool:
        """Deal with the failing anchors in order. Return whether B must run again."""
        twins, repaired, seen = self.twins(done), set[str](), set[object]()
        for anchor in done.anchors:
            if anchor.key in self._explained or not self.fails(done, anchor.key):
                continue
            gap = self._gap(done, twins, anchor)
            behind = {each.key for each in gap.b.steps}
            # A recurrent layer repeats its fault at every step.
            is_repeat = (
                anchor.pair and len(anchor.pair.use.steps) > 4 and anchor.pair.use.key in seen
            )
            found = [] if is_repeat else diagnose(gap)
            if is_repeat or behind & (repaired | self.wrong):
                found = [
                    e
                    for e in found
                    if e.is_certain and e.blamed and e.blamed.key not in self.faulty
                ]
            elif self._rematch(done, anchor, gap, found) or self._is_loose(done, anchor, found):
                return True
            self.first_errors.setdefault(anchor.key, anchor.error)
            seen.add(anchor.pair and anchor.pair.use.key)
            new = self._accept(found)
            repaired |= new
            if not new and (is_repeat or not behind & repaired):
                self._explained.add(anchor.key)
                self.wrong |= behind
                self.faulty |= behind | {anchor.key}
        return bool(repaired)

    def _gap(self, done: Pass, twins: Twins, anchor: Anchor) -> Gap:
        """Values count as shared if they are as close as rounding allows, and closer than the fault."""
        close = min(max(twins.tolerance, 2 * self.tolerance(done, anchor.key)), anchor.error / 2)
        return Gap.at(twins if close == twins.tolerance else Twins(twins.a, twins.b, close), anchor)

    def _accept(self, found: Sequence[Diagnosis]) -> set[str]:
        new = {
            key: each for e in found for key, each in e.repairs.items() if key not in self._repairs
        }
        for each in found:
            # What is left after a repair at the same place is no second fault.
            if each.is_certain or not each.repairs or each.repairs.keys() & new.keys():
                self.differences.append(each.difference)
            if each.blamed and each.difference.stage != "dropout":
                self.faulty.add(each.blamed.key)
        self._repairs |= new
        self.faulty.update(key for key, each in new.items() if each.layout)
        return set(new)

    def _rematch(self, done: Pass, anchor: Anchor, gap: Gap, found: Sequence[Diagnosis]) -> bool:
        """Say whether another pairing of the weights does better at this anchor."""
        orders = self.matcher.new_unit_orders(anchor, gap)
        choices = self.matcher.open_choices(
            done, anchor, lambda each: not self.fails(done, each.key)
        )
        is_certain, is_known = all(each.is_certain for each in found), self._is_known(found)
        sound = [e.key for e in done.anchors if not self.fails(done, e.key)]
        enough = max(self.tolerance(done, anchor.key), min(anchor.error, 1) * 1e-3)

        def score() -> float:
            trial = self.follow(until=anchor.key)
            own = next((each for each in trial.anchors if each.key == anchor.key), None)
            if not own or any(trial.errors.get(key, 0) > self.precision.cap for key in sound):
                return math.inf
            if own.error <= enough:
                return 0.0
            if orders or gap.has_same_ends:
                return math.inf
            new = self._gap(trial, self.twins(trial), replace(own, key=""))
            if new.has_same_ends:
                return enough
            if is_certain:
                return math.inf
            return own.error * (1e-3 if all(each.is_certain for each in diagnose(new)) else 1)

        if (
            choices
            and not is_known
            and self.matcher.search(choices, score, _CLEARLY_BETTER * min(anchor.error, 1e3))
        ):
            return True
        if orders:
            self.matcher.reorder(orders)
        return bool(orders)

    def _is_loose(self, done: Pass, anchor: Anchor, found: Sequence[Diagnosis]) -> bool:
        """An anchor may differ and what follows agree, as when a factor is applied before or after."""
        is_own = any(each.blamed and each.blamed.key == anchor.key for each in found)
        if anchor.step is None or anchor.error <= self.precision.cap or self._is_known(found):
            return False
        after = _next_anchors(done, anchor.key)
        is_harmful = done.failure or any(self.fails(done, key) for key in after)
        if not is_harmful or (found[0].is_certain and not is_own):
            return False
        until = after[-1] if after and not done.failure else None
        trial = self.follow(released=self._released | {anchor.key}, until=until)
        after = _next_anchors(trial, anchor.key)
        if not after or any(trial.errors[key] > self.twins(trial).tolerance for key in after):
            return False
        self._released.add(anchor.key)
        return True

    def _is_known(self, found: Sequence[Diagnosis]) -> bool:
        """Say whether another probe met this fault, or this one met its cause in another layer."""
        first = found[0].difference
        if any((each.path_a, each.path_b) == (first.path_a, first.path_b) for each in self.known):
            return True
        return found[0].is_certain and any(each.cause == first.cause for each in self.differences)


def _next_anchors(done: Pass, key: str) -> list[str]:
    tape, numbers = done.tap.tape, {each.step for each in done.anchors}
    start = [value for step in tape.steps if step.key == key for value in step.outputs]
    after = tape.downstream(start, numbers.__contains__)
    values = {
        *start,
        *(value for n in after if n not in numbers for value in tape.steps[n].outputs),
    }
    return [
        e.key for e in done.anchors if e.step in after or (e.outputs and e.outputs[1] in values)
    ]
