"""How a model uses each of its weights, and which other weights come before and after it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from crosstrain.diff.findings import Place
from crosstrain.diff.tracing.tape import Operand, Role, Step, Tape
from crosstrain.diff.weights import Numbering

UseKey = tuple[str, int | None]
"""A matrix's key or a tensor's name, and its call if its calls are matched one by one."""
_STATISTICS: dict[Role, str] = {
    "mean": r"(running|moving)_mean$",
    "variance": r"(running|moving)_var\w*$",
}


@dataclass(eq=False)
class Use:
    """A matrix has a row for each output unit. Any other tensor counts as one row."""

    key: UseKey
    role: Role
    operand: Operand
    tape: Tape
    steps: list[int]
    before: int = 0
    """A bit for each input and each matrix that its input depends on."""
    after: int = 0
    bit: int = 0
    biases: list[Operand] = field(default_factory=list)
    summed_with: "list[Use]" = field(default_factory=list)
    """The matrices whose products are added to its own, so that one bias can serve them all."""

    @property
    def name(self) -> str:
        return self.operand.tensors[0]

    @property
    def step(self) -> Step:
        return self.tape.steps[self.steps[0]]

    @property
    def place(self) -> Place:
        return Place.of(self.tape, self.step)

    @property
    def position(self) -> tuple[int, int]:
        return self.tape.position(self.steps[0])

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its output units, its input units and the taps of its kernel."""
        shape, axes = self.operand.shape, self.operand.axes
        if not axes:
            return 1, math.prod(shape), 1
        rows, columns, taps = (math.prod(shape[axis] for axis in each) for each in axes)
        return rows, columns, taps

    def __post_init__(self) -> None:
        self.rows, self.columns = self.shape[0], self.shape[1] * self.shape[2]

    def index(self, numbering: Numbering) -> np.ndarray:
        assert self.operand.layout
        return self.arranged(numbering.index(self.operand.layout).reshape(self.operand.shape))

    def arranged(self, values: np.ndarray) -> np.ndarray:
        axes = [axis for each in self.operand.axes or () for axis in each]
        others = [axis for axis in range(values.ndim) if axis not in axes]
        return values.transpose(*axes, *others).reshape(self.shape)

    def splits(self) -> tuple[set[int], set[int]]:
        """Find into how many blocks its output is cut, and how many heads it may have."""
        tape, blocks, heads = self.tape, set[int](), set[int]()
        for number in tape.downstream(
            self.step.outputs, lambda n: tape.steps[n].kind not in ("view", "slice", "add")
        ):
            step = tape.steps[number]
            given, made = tape.values[step.inputs[0]], tape.values[step.outputs[0]]
            if step.kind == "slice" and made.size and given.size % made.size == 0:
                blocks.add(given.size // made.size)
            if step.kind == "view" and len(made.shape) >= 4:
                heads.update(made.shape[-3:-1])
        return {k for k in blocks if 1 < k <= 6 and self.rows % k == 0}, heads

    @cached_property
    def neighbours(self) -> tuple[object, ...]:
        """A pool just before it and the activations just after, which tell branches apart."""
        tape, step = self.tape, self.step
        before = tape.producer(tape.source(tape.unpadded_input(step))) if step.inputs else None
        passed = ("view", "add", "norm")
        after = tape.downstream(step.outputs, lambda n: tape.steps[n].kind not in passed)
        functions = {tape.steps[number].settings.get("function") for number in after} - {None}
        return bool(before and before.kind in ("pool", "resize")), bool(functions), functions

    @cached_property
    def rotated_heads(self) -> set[int]:
        """The sizes that its heads may have, if a rotary embedding turns its output."""
        tape, passed = self.tape, ("view", "slice", "add", "norm")
        after = tape.downstream(self.step.outputs, lambda n: tape.steps[n].kind not in passed)
        steps = [tape.steps[number] for number in after]
        if not any((e.kind == "multiply" and e.has_table) or "complex" in e.op for e in steps):
            return set()
        shapes = (tape.values[each.outputs[0]].shape for each in steps if each.kind == "view")
        return {
            shape[-1]
            for shape in shapes
            if len(shape) >= 4 and shape[-1] > 2 and shape[-1] % 2 == 0
        }


class Uses:
    def __init__(
        self, tapes: Sequence[Tape], numbering: Numbering, by_call: Collection[str] = ()
    ) -> None:
        """The calls of the weights in `by_call` are uses of their own."""
        self.tapes, self.numbering, self._by_call = tapes, numbering, by_call
        self.matrices: dict[UseKey, Use] = {}
        self.vectors: dict[UseKey, Use] = {}
        self._laid_out: set[str] = set()
        for tape in tapes:
            self._read(tape)

    def __iter__(self) -> Iterator[Use]:
        yield from (*self.matrices.values(), *self.vectors.values())

    def of_tensor(self, name: str) -> Use | None:
        named = (e for e in self if any(name in x.tensors for x in (e.operand, *e.biases)))
        return next(named, None)

    def mass(self, mask: int) -> int:
        """Count the elements of these matrices, which fusing them does not change."""
        return sum(each.rows * each.columns for each in self.matrices.values() if each.bit & mask)

    def _read(self, tape: Tape) -> None:
        at: dict[int, list[Use]] = defaultdict(list)
        matrices: dict[int, Use] = {}
        for key, steps in tape.calls.items():
            for own, calls in self._split(key, steps):
                operand = tape.steps[calls[0]].matrix
                assert operand
                bit = 1 << (len(tape.inputs) + len(self.matrices))
                use = self.matrices.setdefault(
                    own, Use(own, "matrix", operand, tape, calls, bit=bit)
                )
                self._laid_out.update(self.numbering.stored_in(operand))
                matrices |= dict.fromkeys(calls, use)
        self._attach_biases(tape, matrices)
        loose: dict[str, tuple[Role, list[int]]] = {}
        for number, step in enumerate(tape.steps):
            for each in step.weights:
                for name in (name for name in each.tensors if name not in self._laid_out):
                    role = _role(name, step, each, self.numbering.weights[name].trainable)
                    loose.setdefault(name, (role, []))[1].append(number)
        for name, (role, steps) in loose.items():
            operand = Operand(role, (name,), self.numbering.weights[name].shape, name)
            for own, calls in self._split(name, steps):
                self.vectors.setdefault(own, Use(own, role, operand, tape, calls))
        for use in (each for each in self if each.tape is tape):
            # A recurrent matrix's first call sees only the blank state.
            for number in use.steps[:2]:
                at[number].append(use)
        self._connect(tape, matrices, at)

    def _split(self, key: str, steps: list[int]) -> list[tuple[UseKey, list[int]]]:
        if key in self._by_call:
            return [((key, nth), [step]) for nth, step in enumerate(steps)]
        return [((key, None), steps)]

    def _attach_biases(self, tape: Tape, matrices: dict[int, Use]) -> None:
        terms: dict[int, list[Use]] = {}
        for number, step in enumerate(tape.steps):
            own = [matrices[number]] if number in matrices else []
            width = tape.values[step.outputs[0]].shape[-1:]
            # This cell cuts its two products into gates before it adds them.
            cuts_gates = tape.modules[step.module].kind == "OptimizedLSTMCell"
            if step.kind in ("add", "view") or (
                step.kind == "slice"
                and (cuts_gates or width == tape.values[step.inputs[0]].shape[-1:])
            ):
                own = list(dict.fromkeys(use for x in step.inputs for use in terms.get(x, ())))
            # A bias cannot move past a value that something else reads, such as a residual stream.
            own = own if len(own) <= 2 else []
            for value in step.outputs:
                kinds = [tape.steps[reader].kind for reader in tape.readers.get(value, ())]
                terms[value] = own if len(kinds) <= 1 or set(kinds) == {"slice"} else []
            if len(own) == 2 and own[0].rows == own[1].rows and own[1] not in own[0].summed_with:
                own[0].summed_with.append(own[1])
                own[1].summed_with.append(own[0])
            for each in step.weights if own else ():
                is_bias = each.role == "bias" or (step.kind == "add" and each.role == "shift")
                if not (is_bias and each.layout) or any(
                    each.layout == x.layout for e in own for x in e.biases
                ):
                    continue
                fits = (e for e in own if e.rows == math.prod(each.shape) and not e.biases)
                if use := min(fits, key=lambda e: e.bit, default=None):
                    use.biases.append(each)
                    self._laid_out.update(each.tensors)

    def _connect(self, tape: Tape, matrices: dict[int, Use], at: dict[int, list[Use]]) -> None:
        before = defaultdict(int, {value: 1 << n for n, value in enumerate(tape.inputs)})
        after = defaultdict[int, int](int)
        forward = [(n, step.inputs, step.outputs) for n, step in enumerate(tape.steps)]
        backward = [(n, outputs, inputs) for n, inputs, outputs in reversed(forward)]
        for reach, order, side in ((before, forward, "before"), (after, backward, "after")):
            for number, sources, targets in order:
                mask = 0
                for value in sources:
                    mask |= reach[value]
                for use in at.get(number, ()):
                    setattr(use, side, getattr(use, side) | mask)
                for value in targets:
                    reach[value] |= mask | (matrices[number].bit if number in matrices else 0)


def both_uses(a: Uses, b: Uses) -> tuple[Uses, Uses]:
    """Take calls one by one where a side calls one layer twice, and the other has two layers."""

    def counts(uses: Uses) -> tuple[Counter[object], Counter[object]]:
        shapes = [((each.role, each.rows, each.columns), len(each.steps)) for each in uses]
        return Counter(s for s, _ in shapes), Counter(
            s for s, calls in shapes for _ in range(calls)
        )

    (layers_a, calls_a), (layers_b, calls_b) = counts(a), counts(b)
    uneven = {s for s in calls_a if calls_a[s] == calls_b[s] and layers_a[s] != layers_b[s]}

    def remade(uses: Uses) -> Uses:
        keys = {
            e.key[0] for e in uses if (e.role, e.rows, e.columns) in uneven and len(e.steps) > 1
        }
        return Uses(uses.tapes, uses.numbering, keys) if keys else uses

    return remade(a), remade(b)


def _role(name: str, step: Step, operand: Operand, trains: bool) -> Role:
    """A hand-written norm's statistics are told by their names, or by what is done with them."""
    if named := next((e for e, pattern in _STATISTICS.items() if re.search(pattern, name)), None):
        return named
    if not trains and step.kind == "subtract":
        return "mean"
    if not trains and operand.role == "scale" and any(0 < each < 0.1 for each in step.constants):
        return "variance"
    return (
        "other" if operand.role == "matrix" else "shift" if operand.role == "bias" else operand.role
    )
