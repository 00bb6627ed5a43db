"""Run B beside A's record.

Each product with a weight is an *anchor*: its output is compared with A's, and then replaced by
it. The backward pass is cut there in the same way. So each stretch between anchors is checked on
its own, and neither rounding nor a fault reaches the next one.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from crosstrain.diff import arrays, tolerance
from crosstrain.diff.arrays import Layout, by_units, relative_error
from crosstrain.diff.matching.pairing import Pair, Part
from crosstrain.diff.matching.weight_map import WeightMap
from crosstrain.diff.model import Backward, Model
from crosstrain.diff.record import Probe, RecordFile
from crosstrain.diff.tracing.operations import STOPS_GRADIENT
from crosstrain.diff.tracing.tap import Interrupted, Tap
from crosstrain.diff.tracing.tape import Axes, Operand, Step, Tape
from crosstrain.importers.user_code import ModelFailed, user_traceback

GRADIENT_KEYS = ("gradient ", "input ", "weight ")
"""How the keys of gradients start, among the errors of a pass."""
_MOST_CALLS_TRIED = 8


@dataclass(frozen=True)
class Repair:
    """Gives a faulty step of B what A has there, or scales a dropout as A's is."""

    value: int | None = None
    layout: Layout | None = None
    output: int = 0
    factor: float = 1.0


@dataclass
class Anchor:
    """A product of B with its counterparts in A, or an output of both."""

    key: str
    error: float
    step: int | None = None
    their_steps: Sequence[int] = ()
    pair: Pair | None = None
    outputs: tuple[int, int] | None = None
    """For an output, its value in A and in B."""
    gradient: Callable[[], np.ndarray] | None = None
    """Reads A's gradient there, in B's layout."""
    computed: Any = None
    leaf: Any = None


@dataclass
class Pass:
    probe: Probe
    tap: Tap
    anchors: list[Anchor] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    """Of each anchor and, after a backward pass, of each gradient and statistic."""
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    added_loss: float = 0.0
    failure: ModelFailed | None = None


@dataclass
class Follower:
    model: Model
    record: RecordFile
    probe: Probe
    weights: WeightMap
    input_axes: Sequence[Axes]
    repairs: Mapping[str, Repair]
    released: Collection[str] = ()
    """Anchors that keep B's own value."""
    until: str | None = None
    """The anchor at which to stop."""
    jitter: float = 0.0

    def run(self, goes_back: bool = False) -> Pass:
        model, training = self.model, self.probe.tape.training
        self._calls = Counter[str]()
        done = self._pass = Pass(self.probe, Tap(model, training, self._observe, self.until))
        batch = [self._theirs(n).transpose(axes) for n, axes in enumerate(self.input_axes)]
        try:
            with model.differentiating(goes_back) as backward:
                inputs = model.inputs(batch, as_leaves=True)
                self._pair_outputs(model.watch(done.tap, inputs))
                done.added_loss = model.added_loss()
                if goes_back:
                    self._go_back(backward, inputs)
        except Interrupted:
            pass
        except ModelFailed as failure:
            done.failure = failure
        done.statistics = model.moved_statistics()
        done.errors |= {each.key: each.error for each in done.anchors}
        self._compare_statistics()
        # Both hold this follower, which holds the pass: its tensors would wait for the collector.
        done.tap.release()
        for each in done.anchors:
            each.gradient = each.computed = each.leaf = None
        return done

    def _theirs(self, value: int) -> np.ndarray:
        return self.record.array(self.probe.name, value)

    def _observe(self, tap: Tap, step: Step, outputs: list[Any]) -> list[Any]:
        model, outputs = self.model, list(outputs)
        outputs = self._jittered(step, outputs)
        if step.matrix and (forced := self._anchor(step, outputs[0])) is not None:
            outputs[:1] = self._jittered(step, [forced], 1)
        if repair := self.repairs.get(step.key):
            given = outputs[repair.output]
            if repair.value is None or not repair.layout:
                outputs[0], step.factor = given * repair.factor, step.factor * repair.factor
            else:
                values = repair.layout(self._theirs(repair.value))
                outputs[repair.output] = model.copy(model.leaf(values, model.dtype_of(given)))
        return outputs

    def _jittered(self, step: Step, outputs: list[Any], salt: int = 0) -> list[Any]:
        model, seed = self.model, 2 * len(self._pass.tap.tape.steps) + salt
        if not self.jitter or step.kind in ("view", "slice", "pad"):
            return outputs
        size = math.copysign(
            max(abs(self.jitter), tolerance.TABLE_JITTER * step.has_table), self.jitter
        )
        return [
            y * model.tensor(tolerance.jitter(tuple(y.shape), size, seed), model.dtype_of(y))
            if model.is_float(y)
            else y
            for y in outputs
        ]

    def _anchor(self, step: Step, output: Any) -> Any:
        assert step.matrix
        model, nth = self.model, self._calls[step.matrix.key]
        self._calls[step.matrix.key] += 1
        if step.key in self.released or not (
            pair := self.weights.pairing.of_call(step.matrix.key, nth)
        ):
            return None
        calls = [self.probe.tape.calls.get(part.use.key[0], []) for part in pair.parts]
        own = pair.parts[0].use.key[1]
        first, count = (
            nth if own is None and pair.use.key[1] is None else own or 0,
            min(map(len, calls)),
        )
        others = range(count) if own is None and count <= _MOST_CALLS_TRIED else ()
        found, computed = [], model.array(output)
        for call in (each for each in dict.fromkeys([first, *others]) if each < count):
            steps = [each[call] for each in calls]
            if expected := self._expected(step, computed, pair, steps):
                found.append((relative_error(computed, expected[0]), steps, *expected))
                if found[-1][0] < arrays.UNRELATED / 10:
                    break
        if not found:
            return None
        error, steps, values, carry = min(
            found, key=lambda each: min(each[0], arrays.UNRELATED / 10)
        )
        if lost := self.weights.lost_biases.get(pair.use.key):
            values = self._with_biases(values, step, lost)
        leaf = model.leaf(values, model.dtype_of(output))
        gradient = partial(carry, partial(self._their_gradient, step))
        number = len(self._pass.tap.tape.steps) - 1
        self._pass.anchors.append(
            Anchor(step.key, error, number, steps, pair, None, gradient, output, leaf)
        )
        return model.copy(leaf)

    def _expected(
        self, step: Step, computed: np.ndarray, pair: Pair, numbers: Sequence[int]
    ) -> tuple[np.ndarray, Callable[..., np.ndarray]] | None:
        """Give A's output in B's form, and the function that carries such arrays over."""
        steps = [self.probe.tape.steps[n] for n in numbers]
        ours = by_units(computed, step.output_axes)
        if not all(each.may_anchor for each in (step, *steps)):
            return None
        if (
            len(
                {
                    self.probe.tape.values[e.outputs[0]].size // p.use.rows
                    for e, p in zip(steps, pair.parts, strict=True)
                }
            )
            > 1
        ):
            return None

        def gathered(units_of: Callable[[Step], np.ndarray]) -> np.ndarray:
            pieces = list(map(units_of, steps))
            if len(pieces) == 1 and np.array_equal(
                pair.parts[0].theirs, np.arange(pair.parts[0].use.rows)
            ):
                return pieces[0]
            whole = np.empty((*pieces[0].shape[:-1], pair.use.rows))
            for piece, part in zip(pieces, pair.parts, strict=True):
                whole[..., part.ours] = piece[..., part.theirs].reshape(*whole.shape[:-1], -1)
            return whole

        theirs = gathered(
            lambda e: (
                by_units(self._theirs(e.outputs[0]), e.output_axes) - self._bias(e, self._theirs)
            )
        )
        if theirs.shape[-1] != ours.shape[-1]:
            return None
        theirs = theirs + self._bias(
            step, lambda value: self.model.array(self._pass.tap.tensors[value])
        )
        layout = None
        is_map = step.window and steps[0].window and theirs.ndim == ours.ndim
        # One side may go through a video's frames in turn, and the other take them all at once.
        if is_map and len(theirs) != len(ours):
            return None
        if not is_map:
            mix = np.cos(np.arange(ours.shape[-1]))
            if not (layout := arrays.best_layout(theirs @ mix, ours @ mix)[0]):
                return None

        def in_our_form(units: np.ndarray) -> np.ndarray:
            if layout:
                units = Layout(
                    (*layout.split, -1), (*layout.axes, len(layout.axes)), (*layout.shape, -1)
                )(units)
            axes = step.output_axes
            split = units.reshape(*units.shape[:-1], *(computed.shape[axis] for axis in axes))
            return np.moveaxis(split, range(-len(axes), 0), axes)

        def carry(array_of: Callable[[Step], np.ndarray]) -> np.ndarray:
            return in_our_form(gathered(lambda each: by_units(array_of(each), each.output_axes)))

        return in_our_form(theirs), carry

    def _bias(self, step: Step, array_of: Callable[[int], np.ndarray]) -> np.ndarray | float:
        if step.bias is None:
            return 0.0
        bias = array_of(step.bias)
        return bias.ravel() if step.window else bias

    def _with_biases(
        self, values: np.ndarray, step: Step, lost: Sequence[tuple[Operand, Part]]
    ) -> np.ndarray:
        """Add the biases that B lacks, so that what follows can still be compared."""
        numbering, axes = self.weights.a, [axis % values.ndim for axis in step.output_axes]
        shape = [n if axis in axes else 1 for axis, n in enumerate(values.shape)]
        added = np.zeros(math.prod(shape))
        for bias, part in lost:
            index = numbering.index(str(bias.layout)).ravel()[part.theirs]
            added[part.ours] = numbering.gather(self.record.tensors("tried"), index)
        return values + added.reshape(shape)

    def _gradient(self, value: int) -> np.ndarray:
        folder = f"{self.probe.name}-gradients"
        has_one = self.record.has(folder, value)
        return (
            self.record.array(folder, value)
            if has_one
            else np.zeros(self.probe.tape.values[value].shape)
        )

    def _their_gradient(self, ours: Step, theirs: Step) -> np.ndarray:
        kept = _learning_rows(theirs, self._theirs, self._pass.tap.tape, ours)
        return self._gradient(theirs.outputs[0]) * kept

    def _own_gradient(self, key: str, gradient: np.ndarray) -> np.ndarray:
        tap = self._pass.tap
        anchor = next((e for e in self._pass.anchors if key == f"gradient {e.key}"), None)
        if not anchor or anchor.step is None:
            return gradient
        ours, theirs = tap.tape.steps[anchor.step], self.probe.tape.steps[anchor.their_steps[0]]
        ids = lambda value: self.model.array(tap.tensors[value])  # noqa: E731
        return gradient * _learning_rows(ours, ids, self.probe.tape, theirs)

    def _cotangent(self, number: int, layout: Layout) -> np.ndarray:
        return layout(self.record.array(f"{self.probe.name}-cotangents", number))

    def _pair_outputs(self, outputs: list[Any]) -> None:
        theirs = list(map(self._theirs, self.probe.tape.outputs))
        moves = self.record.contents.channels_last != self.model.conventions.channels_last
        moves |= any(tuple(axes) != tuple(sorted(axes)) for axes in self.input_axes)
        for ours, (other, layout, error) in pair_outputs(
            theirs, list(map(self.model.array, outputs)), moves
        ).items():
            values = self.probe.tape.outputs[other], self._pass.tap.tape.outputs[ours]
            folder, gradient = f"{self.probe.name}-cotangents", None
            if layout and self.record.has(folder, other):
                gradient = partial(self._cotangent, other, layout)
            anchor = Anchor(
                f"output {ours}", error, outputs=values, gradient=gradient, computed=outputs[ours]
            )
            self._pass.anchors.append(anchor)

    def _go_back(self, backward: Backward, inputs: list[Any]) -> None:
        model, errors = self.model, self._pass.errors
        expected = {e.key: e.gradient() for e in self._pass.anchors if e.gradient}
        ends = [
            e
            for e in self._pass.anchors
            if e.key in expected and expected[e.key].shape == tuple(e.computed.shape)
        ]
        ends = [each for each in ends if model.is_float(each.computed)]
        sources = {f"gradient {e.key}": e.leaf for e in self._pass.anchors if e.leaf is not None}
        wanted = {key: expected[key.removeprefix("gradient ")] for key in sources}
        for number, (x, axes) in enumerate(zip(inputs, self.input_axes, strict=True)):
            if model.is_float(x):
                sources[f"input {number}"], wanted[f"input {number}"] = (
                    x,
                    self._gradient(number).transpose(axes),
                )
        weights = {
            f"weight {name}": x for name, x in model.trainable().items() if self.weights.terms(name)
        }
        cotangents = [model.tensor(expected[e.key], model.dtype_of(e.computed)) for e in ends]
        with user_traceback():
            found = backward(
                [e.computed for e in ends], cotangents, [*sources.values(), *weights.values()]
            )
        share = tolerance.precision_of(model.dtype, self.record.contents.side.dtype).least_gradient
        least = share * max(map(arrays.norm, wanted.values()), default=0)
        for (key, theirs), ours in zip(wanted.items(), found, strict=False):
            errors[key] = relative_error(
                np.zeros(theirs.shape) if ours is None else self._own_gradient(key, ours),
                theirs,
                least,
            )
        recorded, found = (
            self.record.tensors(f"{self.probe.name}-weight-gradients"),
            found[len(sources) :],
        )
        least = share * max((arrays.norm(each) for each in found if each is not None), default=0)
        for key, ours in zip(weights, found, strict=True):
            terms = self.weights.terms(key.removeprefix("weight "))
            term = max(
                terms, key=lambda each: any(name in recorded for name in self.weights.a.names(each))
            )
            theirs = self.weights.a.gather(recorded, term)
            errors[key] = relative_error(
                np.zeros(term.shape) if ours is None else ours, theirs, least
            )

    def _compare_statistics(self) -> None:
        done, tried = self._pass, self.record.tensors("tried")
        moved = self.record.tensors(f"{self.probe.name}-statistics")
        if self.until or done.failure or not (moved or done.statistics):
            return
        rates = [e.settings["momentum"] for e in done.tap.tape.steps if e.settings.get("momentum")]
        for name, weight in self.weights.b.weights.items():
            origins = [] if weight.trainable else self.weights.origins(name)
            if origins and (name in done.statistics or any(each in moved for each in origins)):
                after = {each: moved[each] if each in moved else tried[each] for each in origins}
                theirs, before = (
                    self.weights.a.gather(e, self.weights.terms(name)[0]) for e in (after, tried)
                )
                # A momentum is kept in float32, so the batch's own statistic sets the scale.
                batch = arrays.norm(theirs - before) / float(min(rates, default=0.1))
                done.errors[f"statistic {name}"] = relative_error(
                    done.statistics.get(name, before), theirs, batch
                )


def _learning_rows(
    lookup: Step, array_of: Callable[[int], np.ndarray], tape: Tape, other: Step
) -> Any:
    """Mask a `padding_idx`'s rows, where the other side stops their gradient after its lookup."""
    padding = lookup.settings.get("padding_idx", "none")
    stops = (each for each in tape.steps if each.op in STOPS_GRADIENT)
    if padding == "none" or not any(other.outputs[0] in each.inputs for each in stops):
        return True
    return (array_of(lookup.inputs[0]) != padding)[..., None]


def pair_outputs(
    theirs: Sequence[np.ndarray], ours: Sequence[np.ndarray], may_move_channels: bool
) -> dict[int, tuple[int, Layout | None, float]]:
    """For each of B's outputs, find A's, the layout that joins them, and their error."""
    options = []
    for (n, a), (k, b) in ((x, y) for x in enumerate(theirs) for y in enumerate(ours)):
        found: list[tuple[Layout | None, float]] = []
        for axes in arrays.channel_moves(a.ndim)[: None if may_move_channels else 1]:
            if [a.shape[axis] for axis in axes if a.shape[axis] != 1] == [
                n for n in b.shape if n != 1
            ]:
                layout = Layout(a.shape, axes, b.shape)
                found.append((layout, relative_error(b, layout(a))))
        best = min(found, key=lambda each: min(each[1], arrays.UNRELATED), default=(None, math.inf))
        options.append(((not found, min(best[1], arrays.UNRELATED), abs(n - k)), k, n, best))
    paired: dict[int, tuple[int, Layout | None, float]] = {}
    for _, k, n, best in sorted(options, key=lambda each: each[0]):
        if k not in paired and all(n != each[0] for each in paired.values()):
            paired[k] = n, *best
    return dict(sorted(paired.items()))
