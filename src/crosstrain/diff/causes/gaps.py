"""The steps of each model between the last values that they share and a mismatch."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from crosstrain.diff import arrays
from crosstrain.diff.arrays import Layout
from crosstrain.diff.findings import Difference, Place
from crosstrain.diff.following import Anchor, Pass, Repair
from crosstrain.diff.record import RecordFile
from crosstrain.diff.tracing.tape import Step, Tape


@dataclass
class Trace:
    """One side's tape of a pass, with its values."""

    label: str
    tape: Tape
    array: Callable[[int], np.ndarray]
    anchors: Collection[int]
    names_layers: bool
    """Whether a place is a Keras layer's name, which the model as a whole does not have."""

    @cached_property
    def by_size(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for number, value in enumerate(self.tape.values):
            found[value.size].append(number)
        return found

    def moments(self, value: int) -> tuple[float, ...]:
        own = self.tape.values[value]
        own.moments = own.moments or arrays.moments(self.array(value))
        return own.moments

    def is_from_anchor(self, value: int) -> bool:
        return self.tape.values[value].step in self.anchors

    def place(self, step: Step) -> Place:
        return Place.of(self.tape, step)

    def between(self, value: int, reader: Step | None) -> Place:
        """Place a step that this side lacks, after a value and before its reader."""
        modules, maker = self.tape.modules, self.tape.producer(self.tape.source(value))
        around = [self.around(each.module) if each else [0] for each in (maker, reader)]
        shared = next(each for each in around[0] if each in around[1])
        nearest = maker or reader
        if not shared and self.names_layers and nearest:
            return self.place(nearest)
        own = (each.line for each in (reader, maker) if each and each.module == shared)
        return Place(modules[shared], next(own, nearest.line if nearest else ""))

    def around(self, module: int | None) -> list[int]:
        """List a module and those that hold it, the innermost first."""
        return [] if module is None else [module, *self.around(self.tape.modules[module].parent)]


def traces_of(record: RecordFile, done: Pass) -> tuple[Trace, Trace]:
    model, name = done.tap.model, done.probe.name
    theirs = {number for anchor in done.anchors for number in anchor.their_steps}
    ours = {anchor.step for anchor in done.anchors if anchor.step is not None}
    return (
        Trace(
            "A",
            done.probe.tape,
            lambda n: record.array(name, n),
            theirs,
            record.contents.channels_last,
        ),
        Trace(
            "B",
            done.tap.tape,
            lambda n: model.array(done.tap.tensors[n]),
            ours,
            model.conventions.channels_last,
        ),
    )


@dataclass
class Twins:
    """Says which values of a pass both sides have."""

    a: Trace
    b: Trace
    tolerance: float
    _known: dict[tuple[int, int], bool] = field(default_factory=dict)

    def are_same(self, a: int, b: int) -> bool:
        if self.a.tape.values[a].size != self.b.tape.values[b].size:
            return False
        if (a, b) not in self._known:
            self._known[a, b] = arrays.moments_agree(
                self.b.moments(b), self.a.moments(a), self.tolerance
            ) and arrays.same_values(self.b.array(b), self.a.array(a), self.tolerance)
        return self._known[a, b]

    def twin(self, side: Trace, value: int) -> int | None:
        other = self.other(side)
        order = 1 if side is self.a else -1
        fits = other.by_size.get(side.tape.values[value].size, ())
        return next((each for each in fits if self.are_same(*(value, each)[::order])), None)

    def other(self, side: Trace) -> Trace:
        return self.b if side is self.a else self.a


@dataclass
class Stretch:
    """One side's steps that lead to `end`, and whose results the other side does not have."""

    trace: Trace
    end: int
    reader: Step | None
    numbers: list[int]

    @classmethod
    def before(cls, twins: Twins, trace: Trace, end: int, reader: Step | None) -> "Stretch":
        def is_shared(value: int) -> bool:
            return trace.is_from_anchor(value) or twins.twin(trace, value) is not None

        return cls(trace, end, reader, trace.tape.upstream([end], is_shared))

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that compute something."""
        tape = self.trace.tape
        steps = [tape.steps[number] for number in self.numbers]
        folded = {e.inputs[0] for e in steps if e.window and tape.unpadded_input(e) != e.inputs[0]}
        idle = (e for e in steps if e.kind == "view" or (e.kind == "dropout" and e.factor == 1))
        left_out = {each.key for each in idle}
        return [e for e in steps if e.key not in left_out and e.outputs[0] not in folded]

    @cached_property
    def sources(self) -> list[int]:
        """The shared values that it starts from."""
        tape, own = self.trace.tape, set(self.numbers)
        given = (value for number in self.numbers for value in tape.steps[number].inputs)
        return [x for x in dict.fromkeys(given) if tape.values[x].step not in own] or [self.end]

    @property
    def makers(self) -> set[str]:
        """The keys of the steps that give those values."""
        tape = self.trace.tape
        return {step.key for value in self.sources if (step := tape.producer(tape.source(value)))}

    @property
    def place(self) -> Place:
        return self.trace.place(self.steps[0]) if self.steps else self.absent()

    def absent(self, source: int | None = None) -> Place:
        """Place a step that only the other side takes."""
        tape = self.trace.tape
        source = self.sources[0] if source is None else source
        same = tape.source(source)
        readers = (e for e in self.steps if same in map(tape.source, e.inputs))
        return self.trace.between(source, next(readers, self.reader))


class Diagnosis(NamedTuple):
    difference: Difference
    blamed: Step | None
    repairs: dict[str, Repair]
    is_certain: bool

    def explaining_tensors(self, does: bool = True) -> "Diagnosis":
        return self._replace(
            difference=self.difference.model_copy(update={"explains_tensors": does})
        )


@dataclass
class Gap:
    twins: Twins
    a: Stretch
    b: Stretch
    error: float

    @classmethod
    def at(cls, twins: Twins, anchor: Anchor) -> "Gap":
        if anchor.outputs:
            return cls.before(twins, anchor.outputs, (None, None), anchor.error)
        assert anchor.step is not None
        a, b = twins.a.tape.steps[anchor.their_steps[0]], twins.b.tape.steps[anchor.step]
        return cls.before_steps(twins, a, b, anchor.error)

    @classmethod
    def before_steps(cls, twins: Twins, a: Step, b: Step, error: float) -> "Gap":
        return cls.before(
            twins, (twins.a.tape.unpadded_input(a), twins.b.tape.unpadded_input(b)), (a, b), error
        )

    @classmethod
    def before(
        cls,
        twins: Twins,
        ends: tuple[int, int],
        readers: tuple[Step | None, Step | None],
        error: float,
    ) -> "Gap":
        a, b = (
            Stretch.before(twins, *each)
            for each in zip((twins.a, twins.b), ends, readers, strict=True)
        )
        return cls(twins, a, b, error)

    def other(self, stretch: Stretch) -> Stretch:
        return self.b if stretch is self.a else self.a

    @property
    def has_same_ends(self) -> bool:
        return self.twins.are_same(self.a.end, self.b.end)

    def share_input(self, a: Step, b: Step) -> bool:
        if not (a.inputs and b.inputs):
            return False
        return self.twins.are_same(
            self.a.trace.tape.unpadded_input(a), self.b.trace.tape.unpadded_input(b)
        )

    def like_steps(self, kinds: Iterable[str]) -> list[tuple[Step, Step]]:
        return [
            (a, b)
            for b in self.b.steps
            if b.kind in kinds
            for a in self.a.steps
            if a.kind == b.kind
        ]

    def position(self, step: Step | None) -> tuple[int, int]:
        tape = self.b.trace.tape
        number = tape.values[step.outputs[0] if step and step.outputs else self.b.end].step
        return tape.position(number or 0)

    def at_outputs(self, a: Step, b: Step) -> tuple[dict[str, Repair], float]:
        """Repair B's step with A's output. Also give the error there."""
        theirs, ours = self.a.trace.array(a.outputs[0]), self.b.trace.array(b.outputs[0])
        x, y = (
            e.trace.array(e.trace.tape.unpadded_input(s)) for e, s in ((self.a, a), (self.b, b))
        )
        # Inputs that agree tell the layout better than outputs that do not.
        for axes in arrays.channel_moves(x.ndim) if x.ndim == theirs.ndim else ():
            if arrays.relative_error(y, x.transpose(axes)) <= self.twins.tolerance:
                moved = Layout(theirs.shape, axes, theirs.transpose(axes).shape)
                return {b.key: Repair(a.outputs[0], moved)}, arrays.relative_error(
                    ours, moved(theirs)
                )
        layout, error = arrays.best_layout(theirs, ours)
        return {b.key: Repair(a.outputs[0], layout)} if layout else {}, error

    def missing(self, own: Stretch, step: Step, source: int | None) -> Place:
        """Place a step that only one side has, in the other side's block that should hold it."""
        other, latest = self.other(own), max(step.inputs, default=0)
        tapes, twin = (own.trace.tape, other.trace.tape), self.twins.twin(own.trace, latest)
        makers = [
            None if x is None else e.producer(e.source(x))
            for e, x in zip(tapes, (latest, twin), strict=True)
        ]
        readers = (own.reader, other.reader) if not other.steps else (None, None)
        options = []
        for near, counterpart in (makers, readers):
            if near and counterpart:
                chain, mirror = (
                    own.trace.around(near.module),
                    other.trace.around(counterpart.module),
                )
                level = next(
                    n for n, each in enumerate(chain) if each in own.trace.around(step.module)
                )
                if chain[level] and level < len(mirror) - 1:
                    options.append(
                        (
                            len(chain) - level,
                            Place(tapes[1].modules[mirror[level]], counterpart.line),
                        )
                    )
        return max(options, key=lambda each: each[0])[1] if options else other.absent(source)

    def at_end(self) -> tuple[dict[str, Repair], float]:
        """Repair the value that the gap ends in, unless A also reads B's version of it."""
        a, b = self.a.trace, self.b.trace
        theirs, ours = a.tape.source(self.a.end), b.tape.source(self.b.end)
        layout, error = arrays.best_layout(a.array(theirs), b.array(ours))
        maker = b.tape.producer(ours)
        readers = len(a.tape.through_views(theirs)), len(b.tape.through_views(ours))
        if not self.b.steps and readers[1] > max(1, readers[0]):
            maker = None
        if not (layout and maker):
            return {}, error
        return {maker.key: Repair(theirs, layout, maker.outputs.index(ours))}, error
