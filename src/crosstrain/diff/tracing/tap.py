"""Note each call that a model makes of its framework, and let an observer replace its results."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from crosstrain.diff.arrays import relative_error
from crosstrain.diff.tracing import activations, lines, operations, randomness
from crosstrain.diff.tracing.branches import watch_branches
from crosstrain.diff.tracing.call import Call, leaves, mapped
from crosstrain.diff.tracing.operations import Operation
from crosstrain.diff.tracing.origins import Origin, Origins
from crosstrain.diff.tracing.tape import Module, Operand, Role, Step, Tape, Value

if TYPE_CHECKING:
    from crosstrain.diff.model import Model

Observer = Callable[["Tap", Step, list[Any]], list[Any]]
UNSEEN = "code that cannot be watched"
_TO_PYTHON = ("bool", "float", "index", "int", "item", "numpy", "tolist")
_RANDOM = ("categorical", "multinomial", "poisson", "randint", "randperm", "shuffle")


class Interrupted(BaseException):
    """Ends a pass early. The model's own `except Exception` does not catch it."""


class ObserverFailed(BaseException):
    """A fault of crosstrain's, which must not pass for one of the model's."""


class Tap:
    current: ClassVar["Tap | None"] = None
    """The tap that a framework's patched functions report to. None inside a step."""

    def __init__(
        self,
        model: "Model",
        training: bool,
        observer: Observer | None = None,
        until: str | None = None,
    ) -> None:
        self.model, self.tape, self._observer = model, Tape(training), observer
        self._until = until
        self.tensors: list[Any] = []
        """The tensor of each of the tape's values."""
        self._origins = Origins(model)
        self._replaced: dict[int, tuple[Any, Any]] = {}
        self._numbers: dict[str, int] = {}
        self._open: list[int] = []
        self._counts: Counter[str] = Counter()
        self._mark, self._may_anchor = "", True
        self._inner_rounding: list[float] | None = None

    @contextmanager
    def listening(self, is_on: bool = True) -> Iterator[None]:
        earlier, Tap.current = Tap.current, self if is_on else None
        try:
            yield
        finally:
            Tap.current = earlier

    @contextmanager
    def inside(self, module: Module) -> Iterator[None]:
        if module.path not in self._numbers:
            self._numbers[module.path] = len(self.tape.modules)
            self.tape.modules.append(replace(module, parent=self._open[-1] if self._open else None))
        self._open.append(self._numbers[module.path])
        try:
            yield
        finally:
            self._open.pop()

    def call_module(self, module: Module, call: Call) -> Any:
        """A result that came from no known call, as from NumPy or C++, counts as one step."""
        start = len(self.tensors)
        with self.inside(module):
            result = call.run()
            known = [x for x in call.arguments if self._origins.of(x).value is not None]
            unseen = [
                x for x in leaves(result) if self.model.is_float(x) and x not in self._origins
            ]
            if not (known and unseen):
                return result
            given = (*known, *self.tensors[start:][-1:])
            swaps = {
                id(x): self.call(Call(UNSEEN, lambda x, *_: self.model.copy(x), (x, *given), {}))
                for x in unseen
            }
        return mapped(result, lambda x: swaps.get(id(x), x))

    @contextmanager
    def marking(self, mark: str) -> Iterator[None]:
        earlier, self._mark = self._mark, mark
        try:
            yield
        finally:
            self._mark = earlier

    @contextmanager
    def unanchored(self) -> Iterator[None]:
        self._may_anchor = False
        try:
            yield
        finally:
            self._may_anchor = True

    @property
    def innermost(self) -> Module:
        return self.tape.modules[self._open[-1]]

    def mark_hook(self, tensor: Any) -> None:
        if (value := self._origins.of(tensor).value) is not None and (
            step := self.tape.producer(value)
        ):
            step.mark = "has a hook on its gradient"

    def value_of(self, tensor: Any) -> int:
        """Give a tensor's number on the tape, which it joins if it is not there."""
        tensor = self._replaced.get(id(tensor), (None, tensor))[1]
        value = self._origins.of(tensor).value
        return self._new_value(tensor, None) if value is None else value

    def add_input(self, tensor: Any) -> None:
        self.tape.inputs.append(self._track(tensor, None))

    def release(self) -> None:
        """Forget the observer, which holds this tap, so that the tensors go as soon as it does."""
        self._observer = None

    def call(self, call: Call) -> Any:
        with self.listening(False):
            if self._inner_rounding is not None:
                result = call.run()
                self._inner_rounding.append(self._rounding(call, result))
                return result
            return self._step(self._prepared(call))

    def _prepared(self, call: Call) -> Call:
        if self._replaced:
            call = call.with_each(lambda x: self._replaced.get(id(x), (None, x))[1])
        if self.model.dtype != "float64":
            return call
        # A float32 section's rounding would pass for a fault.
        target = call.args[0] if call.is_in_place else None
        return call.with_each(lambda x: x if x is target else self._origins.widened(x))

    def _step(self, call: Call) -> Any:
        given = [
            self._origins.of(x) for x in (*call.arguments, *call.held) if self.model.is_tensor(x)
        ]
        operation = self._described(call)
        if operation.kind == "draw":
            self.tape.is_random, drawn = True, randomness.draw(self._origins, call, operation)
            if call.is_in_place:
                self._replace(call.args[0], drawn)
            return drawn
        self.tape.has_free_draws |= call.op in _RANDOM
        if operations.READS_ONLY_A_SHAPE.fullmatch(call.op):
            return call.run()
        has_data = any(each.value is not None for each in given)
        if has_data or operation.matrix_axes or operation.kind == "dropout":
            return self._data_step(call, operation, given)
        return self._origins.derive(call, given)

    def _described(self, call: Call) -> Operation:
        found = None
        # An unusual form of a known function is still a step, of which less is known.
        with suppress(TypeError, ValueError, AttributeError, IndexError):
            found = call.describe and call.describe(call)
        if not found:
            return Operation(operations.KINDS.get(call.op, "other"))
        if not found.matrix_axes:
            return found
        for each in filter(None, (found, found.mirrored)):
            # Looking up fixed ids, as of positions, only rearranges a table.
            is_fixed = each.kind == "lookup" and self._origins.of(each.data).value is None
            if self._origins.of(each.weights["matrix"]).layout and not is_fixed:
                return each
        return Operation("other")

    def _data_step(self, call: Call, operation: Operation, given: list[Origin]) -> Any:
        model = self.model
        if call.is_in_place and given and given[0].value is not None:
            self.tensors[given[0].value] = model.copy(given[0].tensor)
        untouched = self._origins.on_copy(call) if model.dtype != "float64" else call
        factor = 1.0
        if operation.kind == "dropout":
            result, factor = randomness.mean_of_dropout(self._origins, call, operation)
            self.tape.is_random |= bool(operation.settings["active"])
        elif masked := randomness.mean_of_mask(self._origins, call, given):
            result, operation, factor = masked
        else:
            result, inner = self._run(call)
        is_write = call.op == "setitem"
        outputs = [x for x in leaves(call.args[0] if is_write else result) if model.is_tensor(x)]
        if call.op in _TO_PYTHON:
            watch_branches(self.tape.branches, result if call.op == "bool" else None)
        if not outputs or (not call.is_in_place and any(outputs[0] is e.tensor for e in given)):
            return result
        step = self._new_step(call, operation, given, outputs)
        if operation.kind == "dropout":
            step.factor = factor
        elif model.dtype != "float64" and not masked:
            step.rounding = sum(inner) if call.held else self._rounding(untouched, result)
        number = len(self.tape.steps)
        self.tape.steps.append(step)
        try:
            changed = self._observer(self, step, outputs) if self._observer else outputs
        except Exception as error:
            raise ObserverFailed from error
        step.outputs = [self._track(each, number) for each in changed]
        if step.key == self._until:
            raise Interrupted
        swaps = {id(x): (x, y) for x, y in zip(outputs, changed, strict=True) if x is not y}
        if call.is_in_place:
            self._replace(call.args[0], changed[0])
        return mapped(result, lambda x: swaps.get(id(x), (x, x))[1])

    def _run(self, call: Call) -> tuple[Any, list[float]]:
        """A whole layer cannot be run again in float64, so the calls inside it are."""
        if not call.held or self.model.dtype == "float64":
            return call.run(), []
        inner = self._inner_rounding = list[float]()
        try:
            with self.listening():
                return call.run(), inner
        finally:
            self._inner_rounding = None

    def _replace(self, old: Any, new: Any) -> None:
        """The model may go on with the tensor that it wrote to, and not with what it got back."""
        if old is not new:
            self._replaced = {
                n: (x, new if y is old else y) for n, (x, y) in self._replaced.items()
            }
            self._replaced[id(old)] = old, new

    def _new_step(
        self, call: Call, operation: Operation, given: list[Origin], outputs: list[Any]
    ) -> Step:
        module, owner = self._open[-1], self.innermost
        self._counts[name := f"{owner.path} {call.op}"] += 1
        data = [] if operation.data is None else [self.value_of(operation.data)]
        step = Step(
            f"{name} {self._counts[name]}",
            call.op,
            operation.kind,
            module,
            (owner.is_builtin and owner.line) or call.line or lines.current_line(),
            list(dict.fromkeys([*data, *(e.value for e in given if e.value is not None)])),
            settings=operation.settings,
            input_axes=operation.input_axes,
            output_axes=operation.output_axes,
            window=operation.window,
            may_anchor=self._may_anchor,
            mark=self._mark_of(call, given, outputs),
        )
        self._note_operands(step, call, operation, given)
        if (bias := operation.weights.get("bias")) is not None:
            step.bias = self.value_of(bias)
        if operation.kind == "pad":
            step.constants = [float(n) for pair in operation.pads for n in pair]
        if step.window:
            self._fold_padding(step)
        if step.kind == "activation" and (len(step.inputs) != 1 or step.weights or step.has_table):
            step.kind = "other"
        elif step.kind == "activation":
            step.settings = activations.settings_of(self._origins, call, step.constants)
        return step

    def _note_operands(
        self, step: Step, call: Call, operation: Operation, given: list[Origin]
    ) -> None:
        roles = {id(tensor): role for role, tensor in operation.weights.items()}
        usual: Role = operations.ROLES.get(step.kind, "other")
        for each in given:
            if each.weights:
                role, shape = roles.get(id(each.tensor), usual), tuple(each.tensor.shape)
                axes = operation.matrix_axes if role == "matrix" else None
                step.weights.append(Operand(role, each.weights, shape, each.layout, axes))
                if usual != "other":
                    step.input_axes = tuple(n - len(shape) for n, k in enumerate(shape) if k > 1)
            elif each.value is None and self.model.is_float(each.tensor):
                step.has_table |= self._origins.scalar(each.tensor) is None
        if noise := next(
            (self._origins.scalar(each.tensor) for each in given if each.redraw), None
        ):
            step.settings = step.settings if step.kind == "dropout" else {"noise": noise}
        if operation.data is None and step.kind not in ("view", "slice"):
            step.constants = self._origins.constants(call, given)

    def _mark_of(self, call: Call, given: list[Origin], outputs: list[Any]) -> str:
        if call.op in operations.STOPS_GRADIENT:
            return f"stops the gradient, with `{call.op}`"
        if self._mark:
            return self._mark
        tracked = [each for each in given if each.has_gradient]
        is_cut = any(not self.model.has_gradient(each.tensor) for each in tracked)
        is_lost = (
            tracked and self.model.is_float(outputs[0]) and not self.model.has_gradient(outputs[0])
        )
        return "stops the gradient" if is_cut or is_lost else ""

    def _fold_padding(self, step: Step) -> None:
        before = self.tape.producer(step.inputs[0])
        if not (step.window and before and before.kind == "pad"):
            return
        pairs = np.delete(np.reshape(before.constants, (-1, 2)), step.input_axes[0], 0)[1:]
        padding = tuple((int(a), int(b)) for a, b in pairs + step.window.padding)
        step.window = replace(step.window, padding=padding, fill=str(before.settings["fill"]))

    def _rounding(self, call: Call, result: Any) -> float:
        model, outputs = self.model, list(leaves(result))
        if operations.KINDS.get(call.op) == "slice" or not model.is_float(
            next(iter(outputs), None)
        ):
            return 0.0

        def wide(x: Any) -> Any:
            return model.tensor(model.array(x), "float64") if model.is_float(x) else x

        # Not every kernel has a float64 form.
        with suppress(Exception):
            exact = model.array(next(leaves(call.with_each(wide).run())))
            return min(relative_error(model.array(outputs[0]), exact), 1e9)
        return 0.0

    def _new_value(self, tensor: Any, step: int | None) -> int:
        self.tape.values.append(Value(tuple(tensor.shape), step))
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _track(self, tensor: Any, step: int | None) -> int:
        value = self._new_value(tensor, step)
        self._origins.add(Origin(tensor, value, self.model.has_gradient(tensor)))
        return value
