"""A tracer that notes the outermost idioms that a model's trace is written in."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from crosstrain.graph.graph import Input, Parameter
from crosstrain.graph.symbols import Symbol, Unsupported, compact
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.tracer import Tracer
from crosstrain.importers.user_code import UNKNOWN_PLACE
from crosstrain.port.program import Call, Module, Op, Path, Value, mapped
from crosstrain.port.source.idioms import IDIOMS, tidy

# These may do nothing at one size of input, and something at another.
_SIZED = ("index", "pad", "resize", "adaptive_pool")
_FOLLOWS = "`port` has no form for it"
_signature = cache(inspect.signature)


class Listener(Tracer):
    keeps_operations, keeps_statistics = False, True

    def __init__(
        self,
        name: str,
        spec: InputSpec,
        parameters: dict[str, Parameter],
        training: bool,
        path_of: Callable[[str], Path],
        resizes: frozenset[str],
    ) -> None:
        """`resizes` are the kinds that the target has. Any other is noted as its matrices."""
        self.ops: list[Op] = []
        self.values: dict[str, Value] = {}
        self.resizes, self._path_of = resizes, path_of
        self._calls: tuple[Call, ...] = ()
        self._line: str | None = None
        # The arguments are the port's own, so what makes them is not noted.
        self._is_inside = True
        super().__init__(name, spec, parameters, training)
        self._is_inside = False
        self.inputs = [self._value(each) for each in self.arguments]

    def enter(self, operation: str, modules: Sequence[tuple[str, str]], line: str) -> None:
        super().enter(operation, modules, line)
        own = (Module(self._path_of(path), kind) for path, kind in modules)
        self._calls = tuple(Call(each) for each in dict.fromkeys(own) if each.path)
        self._line = None if line == UNKNOWN_PLACE else line

    def written(self, form: Callable[..., Any], given: Any, named: Any) -> Any:
        if self._is_inside or not (read := IDIOMS.get(form.__name__)):
            return form(self, *given, **named)
        (bound := _signature(form).bind(self, *given, **named)).apply_defaults()
        if not (found := read(*bound.args, **bound.kwargs)):
            return form(self, *given, **named)
        self._is_inside = self.keeps_operations = True
        try:
            result = form(self, *given, **named)
            is_old = isinstance(result, Symbol) and result.name in self.values
            if is_old and found[0] in _SIZED:
                result, is_old = self.apply("identity", result), False
        finally:
            self._is_inside = self.keeps_operations = False
        made = result if isinstance(result, list) else [result]
        if not is_old and all(isinstance(each, Symbol) for each in made):
            self.note(*found, [self._value(each) for each in made])
        return result

    def draw(self, shape: Sequence[int]) -> Symbol:
        own = Input(f"draw/{len(self.builder.types)}", self._symbolic(shape), "int", "draws")
        drawn = self._declare(own)
        self.note("draw", {"shape": drawn.shape}, [self._value(drawn)])
        return drawn

    def note(self, name: str, args: Mapping[str, Any], outputs: Sequence[Value]) -> None:
        own = mapped(self._operand, dict(args))
        self.ops.append(Op(name, own, tuple(outputs), self._calls, self._line))

    def refusal(self) -> str:
        """List the causes, without the steps that are refused only since they follow one."""
        causes = [each for each in self.refusals if _FOLLOWS not in each[0]] or self.refusals
        lines = (f"\n  {place}: {cause}" for cause, place in dict.fromkeys(causes))
        return f"it cannot be written:{''.join(lines)}"

    def _value(self, x: Symbol) -> Value:
        self.values[x.name] = Value(tuple(map(int, x.shape)), self.dtype(x))  # type: ignore[arg-type]
        return self.values[x.name]

    def _operand(self, x: Any) -> Any:
        if isinstance(x, np.generic):
            x = x.item()
        if isinstance(x, np.ndarray):
            return self._constant_value(x)
        if not isinstance(x, Symbol):
            return tidy(x) if isinstance(x, float) else x
        if self.is_stored(x):
            # One for each use, so that each lies where it is used.
            self.note("tensor", {"name": x.name}, [value := Value(x.shape)])
            self.values[x.name] = value
        elif x.name not in self.values:
            raise Unsupported(_FOLLOWS)
        return self.values[x.name]

    def _constant_value(self, x: np.ndarray) -> Value:
        short, dtype = compact(x), self.dtype(x)
        whole = Value(x.shape, dtype)  # type: ignore[arg-type]
        if short.size == 1:
            self.note("full", {"shape": x.shape, "value": short.item()}, [whole])
            return whole
        own = Value(short.shape, whole.dtype)
        self.ops.append(Op("constant", {"array": short}, (own,), self._calls, self._line))
        if short.shape == x.shape:
            return own
        self.note("expand", {"x": own, "shape": x.shape}, [whole])
        return whole
