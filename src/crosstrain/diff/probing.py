"""Hold B to one of A's passes: mend the pairing, name each fault, and repair it to go on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from crosstrain.diff.arrays import CLEARLY_BETTER
from crosstrain.diff.causes.forward import diagnose
from crosstrain.diff.causes.gaps import Diagnosis, Gap, Twins, traces_of
from crosstrain.diff.findings import Difference, LayerError
from crosstrain.diff.following import Anchor, Follower, Pass, Repair
from crosstrain.diff.judge import Judge
from crosstrain.diff.matching.matcher import Matcher
from crosstrain.diff.matching.pairing import Choice
from crosstrain.diff.model import Model
from crosstrain.diff.record import Probe, RecordFile
from crosstrain.diff.tolerance import precision_of
from crosstrain.diff.tracing.tape import Axes


@dataclass
class Probing:
    model: Model
    record: RecordFile
    probe: Probe
    matcher: Matcher
    input_axes: Sequence[Axes]
    known: Sequence[Difference]
    """What earlier probes found, which needs no second search."""
    may_search: bool = True
    differences: list[Difference] = field(default_factory=list)
    is_stale: bool = False
    """Whether the pairing changed after a difference was found."""
    faulty: set[str] = field(default_factory=set)
    """B's steps that a fault lies in, or that were repaired."""
    theirs_faulty: set[str] = field(default_factory=set)
    """A's steps that B has nothing for, whose gradients it then lacks too."""
    wrong: set[str] = field(default_factory=set)
    """B's steps that still get wrong inputs, since no repair was found."""
    _first_errors: dict[str, float] = field(default_factory=dict)
    _repairs: dict[str, Repair] = field(default_factory=dict)
    _released: set[str] = field(default_factory=set)
    _explained: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._precision = precision_of(self.model.dtype, self.record.contents.side.dtype)
        self.judge = Judge(
            self.record, self._precision, lambda back, size: self.follow(back, jitter=size)
        )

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

    def follow(
        self,
        goes_back: bool = False,
        until: str | None = None,
        jitter: float = 0.0,
        releasing: str = "",
    ) -> Pass:
        self.matcher.load()
        setting = self.model, self.record, self.probe, self.matcher.weights, self.input_axes
        released = self._released | {releasing}
        return Follower(*setting, self._repairs, released, until, jitter).run(goes_back)

    def twins(self, done: Pass) -> Twins:
        return Twins(*traces_of(self.record, done), self.judge.closeness(done))

    def layer_errors(self, done: Pass) -> Iterator[LayerError]:
        """Yield the error at each anchor, as it was before any repair."""
        tapes = self.probe.tape, done.tap.tape
        for anchor in done.anchors:
            a = b = "output"
            if anchor.step is not None:
                steps = zip(tapes, (anchor.their_steps[0], anchor.step), strict=True)
                a, b = (e.modules[e.steps[n].module].name or e.steps[n].op for e, n in steps)
            for quantity, key in (
                (self.probe.name, anchor.key),
                ("gradient", f"gradient {anchor.key}"),
            ):
                if key in self.judge.judged and key in done.errors:
                    error = min(self._first_errors.get(key, done.errors[key]), 10)
                    yield LayerError(
                        a=a, b=b, quantity=quantity, error=error, tolerance=self.judge.judged[key]
                    )

    def _mend(self, done: Pass) -> bool:
        """Deal with the failing anchors in order. Return whether B must run again."""
        twins, repaired, seen = self.twins(done), set[str](), set[object]()
        for anchor in done.anchors:
            if anchor.key in self._explained or not self.judge.fails(done, anchor.key):
                continue
            gap, use = self._gap(done, twins, anchor), anchor.pair and anchor.pair.use
            behind = {each.key for each in gap.b.steps}
            awaits_repair = (behind | gap.b.makers) & repaired
            # A recurrent layer repeats its fault at every step.
            is_repeat = use and len(use.steps) > 4 and use.key in seen
            found = [] if is_repeat else diagnose(gap)
            if is_repeat or awaits_repair or behind & self.wrong:
                found = [
                    e
                    for e in found
                    if e.is_certain and e.blamed and e.blamed.key not in self.faulty
                ]
            elif (choices := self._open_choices(done, anchor, found)) and repaired:
                # Most of them will be settled once these repairs are made.
                continue
            elif self._rematch(done, anchor, gap, found, choices) or self._is_loose(
                done, anchor, found
            ):
                return True
            error = max((each.difference.error for each in found), default=anchor.error)
            self._first_errors.setdefault(anchor.key, error)
            seen.add(use and use.key)
            if any(each.difference.stage != "dropout" for each in found):
                self.theirs_faulty.update(each.key for each in gap.a.steps)
            new = self._accept(found)
            repaired |= new
            if not new and (is_repeat or not awaits_repair):
                self._explained.add(anchor.key)
                self.wrong |= behind
                self.faulty |= behind | {anchor.key}
        return bool(repaired)

    def _open_choices(self, done: Pass, anchor: Anchor, found: Sequence[Diagnosis]) -> list[Choice]:
        if not self.may_search or self._is_known(found):
            return []

        def holds(each: Anchor) -> bool:
            return each.key in self._explained or not self.judge.fails(done, each.key)

        return self.matcher.open_choices(done, anchor, holds)

    def _gap(self, done: Pass, twins: Twins, anchor: Anchor) -> Gap:
        """Shared values are as close as rounding allows, and closer than the fault makes them."""
        close = min(
            max(twins.tolerance, 2 * self.judge.tolerance(done, anchor.key)), anchor.error / 2
        )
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

    def _rematch(
        self,
        done: Pass,
        anchor: Anchor,
        gap: Gap,
        found: Sequence[Diagnosis],
        choices: Sequence[Choice],
    ) -> bool:
        """Say whether another pairing of the weights does better at this anchor."""
        orders = self.matcher.new_unit_orders(anchor, gap)
        is_certain = all(each.is_certain for each in found)
        sound = [e.key for e in done.anchors if not self.judge.fails(done, e.key)]
        enough = max(self.judge.tolerance(done, anchor.key), min(anchor.error, 1) * 1e-3)

        def score(is_tie: bool) -> float:
            trial = self.follow(until=anchor.key)
            own = next((each for each in trial.anchors if each.key == anchor.key), None)
            if not own or any(trial.errors.get(key, 0) > self._precision.cap for key in sound):
                return math.inf
            if own.error <= enough:
                return 0.0
            if orders or gap.has_same_ends:
                return math.inf
            new = self._gap(trial, self.twins(trial), replace(own, key=""))
            if new.has_same_ends:
                return enough
            if is_certain or not is_tie:
                return math.inf
            return own.error * (1e-3 if all(each.is_certain for each in diagnose(new)) else 1)

        if choices and self.matcher.search(choices, score, CLEARLY_BETTER * min(anchor.error, 1e3)):
            self.is_stale |= bool(self.differences)
            return True
        if not orders:
            return False
        # A model that joins its branches in another order does so in many places.
        for each in done.anchors:
            if each.key not in sound and each.key not in self._explained:
                orders |= self.matcher.new_unit_orders(each, self._gap(done, gap.twins, each))
        self.matcher.reorder(orders)
        return True

    def _is_loose(self, done: Pass, anchor: Anchor, found: Sequence[Diagnosis]) -> bool:
        """An anchor may differ and what follows agree, as when a factor is moved across it."""
        is_own = any(each.blamed and each.blamed.key == anchor.key for each in found)
        if anchor.step is None or anchor.error <= self._precision.cap or self._is_known(found):
            return False
        after = _next_anchors(done, anchor.key)
        is_harmful = done.failure or any(self.judge.fails(done, key) for key in after)
        if not is_harmful or (found[0].is_certain and not is_own):
            return False
        until = after[-1] if after and not done.failure else None
        trial = self.follow(releasing=anchor.key, until=until)
        twins, after = self.twins(trial), _next_anchors(trial, anchor.key)
        output = next((e.outputs[0] for e in trial.tap.tape.steps if e.key == anchor.key), None)
        is_reordered = output is None or twins.twin(twins.b, output) is not None

        def has_rejoined(each: Anchor) -> bool:
            if each.error <= twins.tolerance:
                return True
            return not is_reordered and all(
                e.key != anchor.key for e in Gap.at(twins, each).b.steps
            )

        if not after or not all(has_rejoined(each) for each in trial.anchors if each.key in after):
            return False
        self._released.add(anchor.key)
        return True

    def _is_known(self, found: Sequence[Diagnosis]) -> bool:
        """Say whether another probe met this fault, or this one met its cause in another layer."""
        first = found[0].difference
        if any((each.path_a, each.path_b) == (first.path_a, first.path_b) for each in self.known):
            return True
        alike = (each for each in self.differences if each.cause == first.cause)
        return any(found[0].is_certain or each.line_b == first.line_b for each in alike)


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
