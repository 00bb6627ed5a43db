"""Make one program, with free lengths, of the traces of a model at several sizes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from crosstrain.port.lengths import is_free, length_of
from crosstrain.port.program import Op, Program, Span, Unwritable, Value

BATCHES = (1009, 2003, 3001, 4001, 5003, 6007, 7001, 8009)
"""Each trace is taken to have had a batch of its own, so that the batch is a free length too."""


def outline(program: Program) -> list[object]:
    """Give what the traces of one model at two sizes must share."""
    numbers = {value: n for n, value in enumerate([*program.inputs, *program.makers()])}
    return [(op.name, op.calls, [numbers[x] for x in op.inputs]) for op in program.ops]


def first_difference(a: Program, b: Program) -> Op:
    rows = zip(a.ops, outline(a), outline(b), strict=False)
    return next((op for op, own, other in rows if own != other), a.ops[-1])


def unified(traces: Sequence[Program], batch: int) -> Program:
    """The traces have one outline. `batch` is the size that they were traced with."""
    traces = [*traces, *traces][: max(2, len(traces))]
    values: dict[Value, Value] = {}

    def joined(samples: Sequence[Any], op: Op) -> Any:
        first = samples[0]
        if isinstance(first, Value):
            return values[first]
        if isinstance(first, frozenset):
            return frozenset.intersection(*samples) or _varies(op, "the way that it resizes")
        if isinstance(first, tuple) and all(len(each or ()) == len(first) for each in samples):
            parts = [joined(each, op) for each in zip(*samples, strict=True)]
            return Span(*parts) if isinstance(first, Span) else tuple(parts)
        if all(map(_is_whole, samples)):
            pairs = zip(map(int, samples), BATCHES, strict=False)
            length = length_of(n // batch * own if n % batch == 0 else n for n, own in pairs)
            return length if is_free(length) else first
        if any(each != first and each == each for each in samples):
            _varies(op, "a number in it")
        return first

    def value(samples: Sequence[Value], op: Op) -> Value:
        shape = joined([each.shape for each in samples], op)
        return values.setdefault(samples[0], replace(samples[0], shape=shape))

    columns = zip(*(each.inputs for each in traces), strict=True)
    program = Program([value(each, traces[0].ops[0]) for each in columns])
    for ops in zip(*(each.ops for each in traces), strict=True):
        op = ops[0]
        outputs = tuple(value(e, op) for e in zip(*(each.outputs for each in ops), strict=True))
        if op.name == "constant":
            program.ops += _constant(replace(op, outputs=outputs), [e["array"] for e in ops])
        else:
            args = {name: joined([each[name] for each in ops], op) for name in op.args}
            program.ops.append(replace(op, args=args, outputs=outputs))
    return program


def _is_whole(x: Any) -> bool:
    return type(x) in (int, float) and abs(x) < 2**40 and x == int(x)


def _varies(op: Op, what: str) -> NoReturn:
    raise Unwritable(op, f"{what} depends on the size of the input")


def _constant(op: Op, arrays: Sequence[np.ndarray]) -> list[Op]:
    """Write a range or a triangle as one, since its length may be free."""
    is_long = max(each.size for each in arrays) > 4
    for recognise in (partial(_range, is_long), _triangle):
        found = {recognise(each.squeeze()) for each in arrays}
        if len(found) == 1 and (form := found.pop()):
            ops = _computed(op, *form)
            return [*ops, replace(op, name="reshape", args={"x": ops[-1].output})]
    if is_free(*op.output.shape) or not all(np.array_equal(e, arrays[0], True) for e in arrays):
        _varies(op, "a constant in it")
    return [op]


def _range(is_long: bool, x: np.ndarray) -> tuple[Any, ...] | None:
    if x.ndim != 1 or x.dtype == bool or not np.isfinite(x).all() or (x[0] % 1 or x[1] % 1):
        return None
    start, step = int(x[0]), int(x[1] - x[0])
    is_range = np.array_equal(x, np.arange(len(x)) * step + start)
    return ("range", start, step) if is_range and (is_long or (start, step) == (0, 1)) else None


def _triangle(x: np.ndarray) -> tuple[Any, ...] | None:
    if x.ndim != 2:
        return None
    lower, upper = x[-1, 0].item(), x[0, -1].item()
    for offset in (0, -1):
        if np.array_equal(x, np.where(np.tri(len(x), x.shape[1], offset, bool), lower, upper)):
            return "triangle", offset, lower, upper
    return None


def _computed(op: Op, kind: str, *options: Any) -> list[Op]:
    shape, dtype = tuple(n for n in op.output.shape if n != 1), op.output.dtype
    if kind == "triangle":
        offset, lower, upper = options
        ops = [op.beside("triangle", shape, "bool", rows=shape[0], columns=shape[1], offset=offset)]
        if dtype != "bool":
            ops.append(op.beside("where", shape, dtype, condition=ops[0].output, a=lower, b=upper))
        elif upper:
            ops.append(op.beside("logical_not", shape, dtype, x=ops[0].output))
        return ops
    ops = [op.beside("arange", shape, "int", length=shape[0])]
    for name, number, neutral in (("multiply", options[1], 1), ("add", options[0], 0)):
        if number != neutral:
            ops.append(op.beside(name, shape, "int", a=ops[-1].output, b=number))
    return [*ops, op.beside("cast", shape, dtype, x=ops[-1].output)]
