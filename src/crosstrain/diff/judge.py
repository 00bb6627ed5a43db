"""Decide whether each error of a pass is more than rounding explains."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from crosstrain.diff import tolerance
from crosstrain.diff.causes.gaps import Trace, traces_of
from crosstrain.diff.following import GRADIENT_KEYS, Pass
from crosstrain.diff.record import RecordFile
from crosstrain.diff.tolerance import Precision
from crosstrain.diff.tracing.tape import Tape


@dataclass
class Judge:
    record: RecordFile
    precision: Precision
    rerun: Callable[[bool, float], Pass]
    """Runs the pass again, backward too or not, with noise of a size and a sign."""
    judged: dict[str, float] = field(default_factory=dict)
    """The tolerance of each quantity that was held to one."""
    _noise: dict[str, float] = field(default_factory=dict)

    def fails(self, done: Pass, key: str) -> bool:
        self.judged[key] = self.tolerance(done, key)
        return not done.errors.get(key, 0.0) <= self.judged[key]

    def tolerance(self, done: Pass, key: str) -> float:
        """The noise is measured only once an error needs it."""
        error, is_gradient = done.errors.get(key, 0.0), key.startswith(GRADIENT_KEYS)
        least, most = self.precision.jitter, self.precision.tolerance(math.inf, is_gradient)
        if key not in self._noise and least < error <= most:
            up, down = (self.rerun(is_gradient, sign * least).errors for sign in (1, -1))
            # Beside a gross error, the noise says nothing of the pass that will have mended it.
            small = {k: x for k, x in done.errors.items() if x <= self.precision.gradient_cap}
            self._noise |= {key: 0.0} | tolerance.noise(small, up, down)
        found = self._noise.get(key, 0.0)
        if error > max(found, least):
            found += 2 * self._observed(done, key)
        return self.precision.tolerance(found, is_gradient)

    def closeness(self, done: Pass) -> float:
        """Say how close any two values of the pass must be to count as one."""
        return self.precision.tolerance(4 * self.precision.jitter + self._worst(done))

    def _observed(self, done: Pass, key: str) -> float:
        """Add up what the steps since the last anchors lost against float64, on both sides."""
        if not (anchor := next((each for each in done.anchors if each.key == key), None)):
            # A backward step cannot be run again. It may sum a whole tensor in the tensor's type.
            terms = max(each.size for each in done.probe.tape.values)
            return 4 * self._worst(done) + self.precision.unit * math.sqrt(terms) / 2
        a, b = traces_of(self.record, done)
        if anchor.outputs:
            return self._since_anchors(a, anchor.outputs[0]) + self._since_anchors(
                b, anchor.outputs[1]
            )
        steps = (a, anchor.their_steps[0]), (b, anchor.step or 0)
        return sum(self._since_anchors(e, e.tape.steps[n].outputs[0]) for e, n in steps)

    def _since_anchors(self, trace: Trace, end: int) -> float:
        tape = trace.tape
        local = tape.upstream([end], lambda x: x != end and trace.is_from_anchor(x))
        return sum(self._roundings(tape, local))

    def _worst(self, done: Pass) -> float:
        tapes = done.probe.tape, done.tap.tape
        return sum(max(self._roundings(e, list(range(len(e.steps)))), default=0.0) for e in tapes)

    def _roundings(self, tape: Tape, numbers: list[int]) -> list[float]:
        """A step that loses more than the cap, as by an overflow, is a fault and no excuse."""
        return [x for n in numbers if (x := tape.steps[n].rounding) < self.precision.cap]
