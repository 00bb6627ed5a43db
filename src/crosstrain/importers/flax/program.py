"""A jaxpr as one flat list of operations, which the proof, the translator and `diff` all read.

Calls are inlined and scans unrolled, so that each operation, and each random draw, runs once.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from crosstrain.graph.operations import Shape
from crosstrain.importers import user_code
from crosstrain.importers.flax import marks
from crosstrain.importers.flax.marks import Scope
from crosstrain.importers.flax.recognising import LIBRARIES

DRAW, BAD_DRAW = "draw", "a random draw"
WRAPPING = ("add", "sub", "mul", "neg", "integer_pow")
"""The operations whose integers may overflow."""
_CALLS = ("jit", "closed_call", "core_call", "remat2", "checkpoint")
_BY_HAND = ("custom_jvp_call", "custom_vjp_call")
_numbers = count()


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: Any
    constant: Any = None
    maker: "Op | None" = None
    is_random: bool = False
    """Whether it follows from one of the keys that change with each step."""

    @classmethod
    def like(cls, x: Any, constant: Any = None) -> "Value":
        return cls(tuple(x.shape), x.dtype, constant)


class Place(NamedTuple):
    scopes: tuple[Scope, ...] = ()
    line: str = user_code.UNKNOWN_PLACE


@dataclass(eq=False)
class Op:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any]
    function: Callable[..., Sequence[Any]]
    place: Place
    body: "Program | None" = None
    """The operations inside a mark, a function of JAX's own, or one with its own gradient."""
    by_hand: tuple[str, int] | None = None
    """The file and line of a function whose gradient is not JAX's."""
    number: int = field(default_factory=partial(next, _numbers))

    def holds(self, *names: str) -> bool:
        inner = self.body.ops if self.body else ()
        return self.name in names or any(each.holds(*names) for each in inner)


class Program(NamedTuple):
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    @classmethod
    def between(cls, inputs: Collection[Value], outputs: Sequence[Value]) -> "Program":
        """Collect the operations that the outputs need, back as far as the inputs."""
        ops, left, seen = set[Op](), list(outputs), set(inputs)
        while left:
            if (value := left.pop()) not in seen and value.maker:
                seen.add(value)
                ops.add(value.maker)
                left += value.maker.inputs
        return cls(list(inputs), sorted(ops, key=lambda op: op.number), list(outputs))

    @property
    def sources(self) -> set[Value]:
        """The values that it reads, and that are neither its inputs nor made in it."""
        read = {*self.outputs, *(x for op in self.ops for x in op.inputs)}
        return {x for x in read if not x.maker}.difference(self.inputs)

    def run(self, *given: Any, step: Callable[[Op, list[Any]], Any] | None = None) -> list[Any]:
        """`step` stands in for each operation's own function."""
        known = dict(zip(self.inputs, given, strict=True))
        for op in self.ops:
            xs = [known.get(each, each.constant) for each in op.inputs]
            known.update(zip(op.outputs, step(op, xs) if step else op.function(*xs), strict=True))
        return [known.get(each, each.constant) for each in self.outputs]

    def module_outputs(self) -> dict[str, Value]:
        """Take a module's output to be the last value of its first call."""
        found, ended, before = dict[str, Value](), set[str](), set[str]()
        for op in self.ops:
            paths = {each.path for each in op.place.scopes if each.kind != marks.FIGURE}
            ended, before = ended | (before - paths), paths
            found |= dict.fromkeys(paths - ended, op.outputs[0])
        return found


def flattened(closed: Any, inputs: list[Value]) -> list[Value]:
    """Give a closed jaxpr's outputs, each of which knows the operation that makes it."""
    return _Flattener().read(closed, inputs, Place())


class _Flattener:
    def __init__(self) -> None:
        self._draws: dict[bytes, Op] = {}
        self._lines: dict[int, str] = {}

    def read(self, closed: Any, xs: Sequence[Value], outer: Place, is_own: bool = True) -> Any:
        """Without `is_own` the code is JAX's, whose cached lines are those of another call."""
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, xs, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            known[var] = Value.like(var.aval, constant)

        def value(var: Any) -> Value:
            if isinstance(var, Literal):
                return Value.like(var.aval, np.asarray(var.val, var.aval.dtype))
            return known[var]

        for each in jaxpr.eqns:
            place = self._place(each, outer) if is_own else outer
            made = self._equation(each, list(map(value, each.invars)), place, is_own)
            known.update(zip(each.outvars, made, strict=True))
        return list(map(value, jaxpr.outvars))

    def _place(self, equation: Any, outer: Place) -> Place:
        scopes = {each.path: each for each in (*outer.scopes, *marks.scopes_of(equation))}
        stack = equation.source_info.traceback
        if id(equation) not in self._lines:
            frames = [(each.file_name, each.line_num) for each in stack.frames] if stack else []
            # What lies beyond the recording is whoever started crosstrain.
            end = next(
                (n for n, e in enumerate(frames) if e[0].endswith("flax/recording.py")), None
            )
            self._lines[id(equation)] = user_code.place_of(frames[:end][::-1], *LIBRARIES)
        line = self._lines[id(equation)]
        scopes.pop("", None)
        return Place(tuple(scopes.values()), outer.line if line == Place().line else line)

    def _equation(self, equation: Any, xs: list[Value], place: Place, is_own: bool) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        op = Op(name, xs, [], params, partial(_bind, equation), place)
        if equation.primitive is marks.WHOLE:
            return _whole(xs, place, **params)
        if name == "scan":
            return self._scan(xs, place, is_own, **params)
        if name == "cond" and (index := _concrete(xs[0])) is not None and not xs[0].is_random:
            return self.read(params["branches"][int(index)], xs[1:], place, is_own)
        if name in (*_CALLS, *_BY_HAND):
            inner = params.get("call_jaxpr") or params["jaxpr"]
            info = getattr(inner, "jaxpr", inner).debug_info
            file = info.func_filename or ""
            is_own &= not user_code.shortened(file or ".").startswith("jax/")
            if name in _CALLS and (is_own or name != "jit" or _has_draws(equation)):
                return self.read(inner, xs, place, is_own)
            given = list(map(Value.like, xs))
            op.body = Program.between(given, self.read(inner, given, place, is_own))
            op.name = f"{info.func_name}()" if is_own else info.func_name.strip("_")
            op.by_hand = (file, info.func_lineno) if is_own else None
        if name in WRAPPING and equation.outvars[0].aval.dtype == np.int64:
            op.function = partial(_in_32_bits, op.function)
        made = _made(op, [each.aval for each in equation.outvars])
        if equation.primitive is marks.DRAW:
            return self._draw(op)
        if any(x.is_random for x in xs) and _has_draws(equation):
            op.name, op.params = BAD_DRAW, {"cause": f"it is inside `{op.name}`"}
        return made

    def _draw(self, op: Op) -> list[Value]:
        """Draws with one key are one draw. With a key that never changes, it is a constant."""
        if not op.inputs[0].is_random:
            op.name = "a draw from a fixed key"
            return op.outputs
        op.outputs[0].is_random = False
        if (key := _concrete(op.inputs[0])) is None:
            op.name, op.params = BAD_DRAW, {"cause": "its key depends on the data"}
            return op.outputs
        rows = np.asarray(jax.random.key_data(key)).reshape(key.size, -1)
        first = self._draws.setdefault(rows.tobytes(), op)
        if first.params != op.params or len(np.unique(rows, axis=0)) < len(rows):
            op.name, op.params = BAD_DRAW, {"cause": "another draw has the same key; split it"}
            return op.outputs
        op.inputs, op.function = [], partial(op.function, key)
        return first.outputs

    def _scan(self, xs: list[Value], place: Place, is_own: bool, **params: Any) -> list[Value]:
        first, length = params["num_consts"], params["length"]
        last, order = first + params["num_carry"], -1 if params["reverse"] else 1
        state, steps = xs[first:last], []
        rows = [
            _made(Op("unstack", [x], [], {"axis": 0}, list, place), [_row(x)] * length)
            for x in xs[last:]
        ]
        for step in range(length)[::order]:
            given = [*xs[:first], *state, *(each[step] for each in rows)]
            made = self.read(params["jaxpr"], given, place, is_own)
            state = made[: last - first]
            steps.append(made[last - first :])
        return [*state, *(_stacked(list(e), place) for e in zip(*steps[::order], strict=True))]


def _made(op: Op, types: Sequence[Any]) -> list[Value]:
    is_random = any(each.is_random for each in op.inputs)
    op.outputs = [Value(tuple(each.shape), each.dtype, None, op, is_random) for each in types]
    # `jnp.pad` joins empty pieces, which it has cut along the batch's axis too.
    return [x if all(x.shape) else Value.like(x, np.zeros(x.shape, x.dtype)) for x in op.outputs]


def _row(x: Value) -> Value:
    return Value(x.shape[1:], x.dtype)


def _stacked(rows: list[Value], place: Place) -> Value:
    # A scan over layers gives its weights back, which is no write to them.
    if (maker := rows[0].maker) and maker.function is list and maker.outputs == rows:
        return maker.inputs[0]
    op = Op("stack", rows, [], {"axis": 0}, lambda *xs: [jnp.stack(xs)], place)
    return _made(op, [Value((len(rows), *rows[0].shape), rows[0].dtype)])[0]


def _whole(
    xs: list[Value], place: Place, count: int, name: str, operands: Any, options: Any
) -> list[Value]:
    """A mark holds only if its results follow from its operands alone."""
    body = Program.between(xs[count:], xs[:count])
    if _is_drawn(body) or any(x.constant is None or x.is_random for x in body.sources):
        return xs[:count]
    params = {"operands": operands, "options": dict(options)}
    return _made(Op(name, xs[count:], [], params, body.run, place, body), xs[:count])


def _is_drawn(body: Program) -> bool:
    return any(op.name in (DRAW, BAD_DRAW) for op in body.ops)


def _concrete(value: Value) -> Any:
    """Compute a value that follows from constants and keys alone. Otherwise give None."""
    program = Program.between([], [value])
    if _is_drawn(program) or any(each.constant is None for each in program.sources):
        return None
    return program.run()[0]


def _equations(equation: Any) -> Iterator[Any]:
    for jaxpr in jaxprs_in_params(equation.params):
        for each in jaxpr.eqns:
            yield each
            yield from _equations(each)


def _has_draws(equation: Any) -> bool:
    return any(each.primitive is marks.DRAW for each in _equations(equation))


def _in_32_bits(function: Callable[..., Sequence[Any]], *xs: Any) -> list[Any]:
    """A recording has wider integers than the model, so they must be made to wrap round."""
    return [(y + 2**31) % 2**32 - 2**31 for y in function(*xs)]


def _bind(equation: Any, *xs: Any, **changed: Any) -> Sequence[Any]:
    primitive = equation.primitive
    made = primitive.bind(*xs, **primitive.get_bind_params(equation.params | changed))
    return made if primitive.multiple_results else [made]
