"""Note each call that a model makes of its framework, and let an observer replace its results."""
import random

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from crosstrain.diff.arrays import relative_error
from crosstrain.diff.tracing import activations, lines, operations, randomness
from crosstrain.diff.tracing.branches import watch_branches
from crosstrain.diff.tracing.call import Call, leaves, mapped
from crosstrain.diff.tracing.operations import Operation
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


@dataclass(frozen=True)
class _Origin:
    """Where a tensor comes from: the data, weights, a random draw, or none of them."""

    tensor: Any
    value: int | None = None
    has_gradient: bool = False
    weights: tuple[str, ...] = ()
    layout: str | None = None
    constants: tuple[float, ...] = ()
    redraw: Callable[[float], Any] | None = None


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
        self._origins = {id(x): _Origin(x, weights=(n,), layout=n) for n, x in model.handles()}
        self._replaced: dict[int, tuple[Any, Any]] = {}
        self._numbers: dict[str, int] = {}
        self._open: list[int] = []
        self._counts: Counter[str] = Counter()
        self._mark = ""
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
            known = [x for x in call.arguments if self._origin(x).value is not None]
            unseen = [
                x for x in leaves(result) if self.model.is_float(x) and id(x) not in self._origins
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

    @property
    def innermost(self) -> Module:
        return self.tape.modules[self._open[-1]]

    def mark_hook(self, tensor: Any) -> None:
        if (value := self._origin(tensor).value) is not None and (
            step := self.tape.producer(value)
        ):
            step.mark = "has a hook on its gradient"

    def value_of(self, tensor: Any) -> int:
        """Give a tensor's number on the tape, which it joins if it is not there."""
        tensor = self._replaced.get(id(tensor), (None, tensor))[1]
        value = self._origin(tensor).value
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
        return call.with_each(lambda x: x if x is target else self._widened(x))

    def _widened(self, x: Any) -> Any:
        wide = self.model.widened(x)
        if wide is not x and id(x) in self._origins:
            self._origins[id(wide)] = replace(self._origins[id(x)], tensor=wide)
        return wide

    def _step(self, call: Call) -> Any:
        given = [self._origin(x) for x in (*call.arguments, *call.held) if self.model.is_tensor(x)]
        operation = self._described(call)
        if operation.kind == "draw":
            return self._draw(call, operation)
        self.tape.has_free_draws |= call.op in _RANDOM
        if operations.READS_ONLY_A_SHAPE.fullmatch(call.op):
            return call.run()
        has_data = any(each.value is not None for each in given)
        if has_data or operation.matrix_axes or operation.kind == "dropout":
            return self._data_step(call, operation, given)
        return self._derive(call, given)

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
            is_fixed = each.kind == "lookup" and self._origin(each.data).value is None
            if self._origin(each.weights["matrix"]).layout and not is_fixed:
                return each
        return Operation("other")

    def _data_step(self, call: Call, operation: Operation, given: list[_Origin]) -> Any:
        model = self.model
        if call.is_in_place and given and given[0].value is not None:
            self.tensors[given[0].value] = model.copy(given[0].tensor)
        untouched = self._on_copy(call) if model.dtype != "float64" else call
        factor = 1.0
        if operation.kind == "dropout":
            result, factor = self._dropout(call, operation)
        elif masked := self._masked(call, given):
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
        self, call: Call, operation: Operation, given: list[_Origin], outputs: list[Any]
    ) -> Step:
        module, owner = self._open[-1], self.innermost
        self._counts[name := f"{owner.path} {call.op}"] += 1
        data = [] if operation.data is None else [self.value_of(operation.data)]
        step = Step(
            f"{name} {self._counts[name]}",
            call.op,
            operation.kind,
            module,
            (owner.is_builtin and owner.line) or lines.current_line(),
            list(dict.fromkeys([*data, *(e.value for e in given if e.value is not None)])),
            settings=operation.settings,
            input_axes=operation.input_axes,
            output_axes=operation.output_axes,
            window=operation.window,
            mark=self._mark_of(call, given, outputs),
        )
        self._note_operands(step, call, operation, given)
        if (bias := operation.weights.get("bias")) is not None:
            step.bias = self.value_of(bias)
        if operation.kind == "pad":
            step.constants = [float(n) for pair in operation.pads for n in pair]
        if step.window:
            self._fold_padding(step)
        if step.kind == "activation":
            self._name_activation(step, call)
        return step

    def _note_operands(
        self, step: Step, call: Call, operation: Operation, given: list[_Origin]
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
                step.has_table |= self._scalar(each.tensor) is None
        if noise := next((self._scalar(each.tensor) for each in given if each.redraw), None):
            step.settings = step.settings if step.kind == "dropout" else {"noise": noise}
        if operation.data is None and step.kind not in ("view", "slice"):
            step.constants = self._constants(call, given)

    def _constants(self, call: Call, given: list[_Origin]) -> list[float]:
        is_arithmetic = operations.KINDS.get(call.op) in operations.ROLES or "pow" in call.op
        kinds = (int, float, np.floating) if is_arithmetic else (float, np.floating)
        plain = [
            float(x) for x in call.arguments if isinstance(x, kinds) and not isinstance(x, bool)
        ]
        fixed = (e.tensor for e in given if e.value is None and not e.weights and not e.redraw)
        scalars = (self._scalar(x) for x in fixed if is_arithmetic or self.model.is_float(x))
        inherited = [number for each in given for number in each.constants]
        return [*plain, *(each for each in scalars if each is not None), *inherited]

    def _scalar(self, tensor: Any) -> float | None:
        values = self.model.array(tensor)
        return float(values.flat[0]) if values.size and (values == values.flat[0]).all() else None

    def _mark_of(self, call: Call, given: list[_Origin], outputs: list[Any]) -> str:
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

    def _name_activation(self, step: Step, call: Call) -> None:
        if len(step.inputs) != 1 or step.weights or step.has_table:
            step.kind = "other"
            return
        key = f"{call.op} {[x for x in call.arguments if not self.model.is_tensor(x)]} {step.constants}"

        def apply(x: Any) -> Any:
            def argument(each: Any) -> Any:
                if not self.model.is_tensor(each):
                    return each
                if self._origin(each).value is not None:
                    return self.model.copy(x)
                return self.model.tensor(np.full(1, self._scalar(each)), "float64")

            return call.with_each(argument).run()

        if key not in self.model.activations:
            self.model.activations[key] = {}
            # Nothing rests on the name, and some functions do not take the grid.
            with suppress(Exception):
                y, slopes = self.model.derivative(apply, activations.GRID)
                if name := activations.identify(activations.GRID, y):
                    self.model.activations[key] = {"function": name, "slope": float(slopes[0])}
        step.settings = self.model.activations[key]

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

    def _derive(self, call: Call, given: list[_Origin]) -> Any:
        """Run a call that the data does not reach, and pass on what is known of its arguments."""
        weights = tuple(dict.fromkeys(name for each in given for name in each.weights))
        is_drawn = any(each.redraw for each in given)
        repeatable = self._on_copy(call) if is_drawn else call
        result = call.run()
        for number, output in enumerate(leaves(result) if weights or is_drawn else ()):
            if not self.model.is_tensor(output) or (
                id(output) in self._origins and not call.is_in_place
            ):
                continue
            redraw = self._redrawing(repeatable, given, number) if is_drawn else None
            layout = self._layout(call, given, number, output) if weights else None
            constants = (
                () if is_drawn or call.op in ("getitem", "slice") else self._constants(call, given)
            )
            self._origins[id(output)] = _Origin(
                output, None, False, weights, layout, tuple(constants), redraw
            )
        return result

    def _layout(self, call: Call, given: list[_Origin], number: int, output: Any) -> str | None:
        """Find where a derived tensor's elements come from, by running the call on their numbers."""
        model, numbering = self.model, self.model.numbering
        sources = [each for each in given if each.weights]
        alike = next(
            (e.layout for e in sources if e.layout and e.tensor.shape == output.shape), None
        )
        if (
            call.is_in_place
            or not all(each.layout for each in sources)
            or not model.is_float(output)
        ):
            return alike
        if operations.KINDS.get(call.op) in operations.ROLES:
            return alike

        def spelled(x: Any) -> object:
            if not model.is_tensor(x):
                return x
            return self._origin(x).layout or hashlib.sha256(model.array(x).tobytes()).hexdigest()

        def numbered(x: Any) -> Any:
            layout = model.is_tensor(x) and self._origin(x).layout
            return model.tensor(numbering.index(layout), "float64") if layout else x

        key = f"{call.op}{list(map(spelled, call.arguments))}[{number}]"
        if key not in model.layouts:
            model.layouts[key] = alike
            # A call that does more than rearrange may refuse the numbers, or mangle them.
            with suppress(Exception):
                index = model.array(list(leaves(call.with_each(numbered).run()))[number])
                index = index.astype(numbering.dtype)
                stored = {
                    name: model.array(model.variables[name]) for name in numbering.names(index)
                }
                is_new = not (alike and np.array_equal(index, numbering.index(alike)))
                if (
                    is_new
                    and relative_error(model.array(output), numbering.gather(stored, index)) < 1e-2
                ):
                    model.layouts[key], numbering.derived[key] = key, index
        return model.layouts[key]

    def _draw(self, call: Call, operation: Operation) -> Any:
        # Keras seeds its draws from Python's generator, which is watched for the model's own.
        state, like = random.getstate(), call.run()
        self.tape.is_random = True
        random.setstate(state)

        def redraw(quantile: float) -> Any:
            assert operation.quantile
            values = np.broadcast_to(operation.quantile(quantile), tuple(like.shape))
            return self.model.tensor(values, self.model.dtype_of(like))

        drawn = redraw(randomness.QUANTILE)
        self._origins[id(drawn)] = _Origin(drawn, redraw=redraw)
        if call.is_in_place:
            self._replace(call.args[0], drawn)
        return drawn

    def _redrawing(self, call: Call, given: list[_Origin], number: int) -> Callable[[float], Any]:
        redraws = {id(each.tensor): each.redraw for each in given if each.redraw}
        if call.is_in_place and given[0].redraw:
            redraws[id(call.args[0])] = given[0].redraw

        def redraw(quantile: float) -> Any:
            again = call.with_each(lambda x: redraws[id(x)](quantile) if id(x) in redraws else x)
            return list(leaves(self._on_copy(again).run()))[number]

        return redraw

    def _dropout(self, call: Call, operation: Operation) -> tuple[Any, float]:
        """Measure what the real function does to a value that it keeps."""
        model, x, settings = self.model, operation.data, operation.settings
        rate, is_active = float(settings["rate"]), settings["active"]
        ones = model.tensor(np.ones(tuple(x.shape)), model.dtype_of(x))
        on_ones = self._on_copy(call.with_each(lambda each: ones if each is x else each))
        tries = (
            float(model.array(self._on_copy(on_ones).run()).max(initial=0)) for _ in range(200)
        )
        factor = next(filter(None, tries), 0.0) * (1 - rate if is_active else 1)
        settings["mean"] = round(factor, 2 if "16" in model.dtype else 6)
        if is_active:
            self.tape.is_random = True
            factor *= randomness.dropout_factor(rate, int(settings["draws"]))
        return x * factor, factor

    def _masked(self, call: Call, given: list[_Origin]) -> tuple[Any, Operation, float] | None:
        """Treat a hand-written mask as a dropout, or else take the mean over its two values."""
        mask = next((each for each in given if each.redraw), None)
        if not (mask and (redraw := mask.redraw)):
            return None
        if (chance := randomness.threshold(lambda u: self.model.array(redraw(u)))) is None:
            return None
        apply = self._redrawing(self._on_copy(call), given, 0)
        low, high = apply(randomness.LOWEST), apply(randomness.HIGHEST)
        if not self.model.is_float(low):
            return None
        for kept, dropped, rate in ((low, high, 1 - chance), (high, low, chance)):
            if not self.model.array(dropped).any():
                data = next(each.tensor for each in given if each.value is not None)
                operation = operations.dropout(data, round(rate, 7), True, mask.tensor.shape)
                factor = randomness.dropout_factor(rate, int(operation.settings["draws"]))
                return kept * ((1 - rate) * factor), operation, factor
        return low * chance + high * (1 - chance), Operation("other"), 1.0

    def _on_copy(self, call: Call) -> Call:
        if not (call.is_in_place and call.args and self.model.is_tensor(call.args[0])):
            return call
        return replace(call, args=(self.model.copy(call.args[0]), *call.args[1:]))

    def _origin(self, tensor: Any) -> _Origin:
        return self._origins.get(id(tensor)) or _Origin(tensor)

    def _new_value(self, tensor: Any, step: int | None) -> int:
        self.tape.values.append(Value(tuple(tensor.shape), step))
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _track(self, tensor: Any, step: int | None) -> int:
        value = self._new_value(tensor, step)
        self._origins[id(tensor)] = _Origin(tensor, value, self.model.has_gradient(tensor))
        return value
