"""Find the calls that a source spells out, such as a repeat, a PReLU or a rotary embedding."""

from collections.abc import Sequence
from typing import Any

from crosstrain.port.lengths import is_free, product
from crosstrain.port.passes.matching import Context, Rule
from crosstrain.port.program import (
    BROADCASTING,
    REDUCTIONS,
    UNARY,
    WINDOWS,
    Op,
    Span,
    Value,
    mapped,
)

_BY_ROW = (
    UNARY | BROADCASTING | REDUCTIONS | WINDOWS | {"linear", "softmax", "log_softmax", "identity"}
)


def _repeat(c: Context, op: Op) -> Any:
    """A new axis is stretched, and then joined to the one before it."""
    spread = c.sole(op["x"], "expand")
    if not spread or (x := spread["x"]).rank != spread.output.rank:
        return None
    wide = spread.output.shape
    axes = [axis - 1 for axis in range(x.rank) if x.shape[axis] != wide[axis]]
    if len(axes) != 1 or (axis := axes[0]) < 1 or is_free(wide[axis + 1]) or wide[axis] == 1:
        return None
    shape = (*wide[:axis], product(wide[axis : axis + 2]), *wide[axis + 2 :])
    if op.output.shape[: axis + 1] != shape[: axis + 1]:
        return None
    x = c.add(spread, "reshape", (*wide[: axis + 1], *wide[axis + 2 :]), x.dtype, x=x)
    op.args["x"] = c.add(spread, "repeat", shape, x.dtype, x=x, count=wide[axis + 1], axis=axis)
    return True


def _upsampling(c: Context, op: Op) -> Any:
    rows = c.sole(op["x"], "repeat")
    if not rows or op.output.rank != 4 or op.output.dtype != "float":
        return None
    axes = sorted((rows["axis"], op["axis"]))
    if axes not in ([1, 2], [2, 3]):
        return None
    sizes, kinds = tuple(op.output.shape[n] for n in axes), frozenset({"nearest", "nearest-exact"})
    op.become("resize", x=rows["x"], channel=3 if 1 in axes else 1, sizes=sizes, kinds=kinds)
    return True


def _prelu(c: Context, op: Op) -> Any:
    """It is `relu(x) + -alpha * relu(-x)`."""
    above, below = c.sole(op["a"], "relu"), c.sole(op["b"], "multiply")
    slope, part = below and c.made(below["a"], "negative"), below and c.made(below["b"], "relu")
    mirrored = part and c.made(part["x"], "negative")
    if not (above and slope and mirrored and mirrored["x"] is (x := above["x"])):
        return None
    alpha, width = slope["x"], x.shape[-1]
    if not c.is_stored(alpha) or product(alpha.shape) != width or alpha.shape[-1] != width:
        return None
    op.become("prelu", x=x, weight=c.add(op, "reshape", (width,), x=alpha), channel=x.rank - 1)
    return True


def _rotary(c: Context, op: Op) -> Any:
    """It is `x * cos + concat([-second half, first half]) * sin`."""
    for own, other in ("ab", "ba"):
        plain, turned = (
            c.sole(op[own], "multiply"),
            c.either(c.sole(op[other], "multiply"), "concat"),
        )
        if not (plain and turned and len(turned[0]["xs"]) == 2):
            continue
        second, first = c.made(turned[0]["xs"][0], "negative"), turned[0]["xs"][1]
        x = second and _halved(c, first, second["x"])
        is_last = x and turned[0]["axis"] == x.rank - 1 and x.shape == op.output.shape
        if is_last and x in plain.inputs:
            op.become("rotary", x=x, cos=plain["b" if plain["a"] is x else "a"], sin=turned[1])
            return True
    return None


def _halved(c: Context, first: Value, second: Value) -> Value | None:
    """Give the tensor whose last axis these are the two halves of."""
    if first.shape != second.shape or not (low := c.made(first, "split", "index")):
        return None
    x, high, half = low["x"], c.made(second, "index"), first.shape[-1]
    if x.shape != (*first.shape[:-1], 2 * half):
        return None
    if low.name == "split":
        return x if low.outputs == (first, second) else None
    are_ends = high and (low["keys"][-1], high["keys"][-1]) == (Span(None, half), Span(half))
    return x if high and are_ends and high["x"] is x else None


def _each_step(c: Context, op: Op) -> Any:
    """The same rows' operations on each step of a sequence are those on the whole of it."""
    known: dict[tuple[Value, ...], Value | None] = {}

    def whole(xs: tuple[Value, ...]) -> Value | None:
        if xs not in known:
            steps = [c.made(x, "reshape", *_BY_ROW) for x in xs]
            known[xs] = joined(steps) if all(steps) else None  # type: ignore[arg-type]
        return known[xs]

    def joined(steps: Sequence[Op]) -> Value | None:
        first, args = steps[0], dict[str, Any]()
        if any(each.name != first.name for each in steps):
            return None
        if first.name == "reshape" and (sliced := _sliced(c, steps)):
            return sliced
        for name, given in first.args.items():
            if isinstance(given, Value) and not c.is_stored(given):
                args[name] = whole(tuple(each[name] for each in steps))
                if not args[name] or (
                    first.name in BROADCASTING and given.rank != first.output.rank
                ):
                    return None
            elif len({_origin(c, each[name]) for each in steps}) > 1:
                return None
            else:
                args[name] = mapped(lambda n: n + 1, given) if name in ("axis", "axes") else given
        y = first.output
        if first.name in WINDOWS:
            # A window takes the steps as further examples.
            rows, x = len(steps) * y.shape[0], args["x"]
            args["x"] = c.add(first, "reshape", (rows, *x.shape[2:]), x=x)
            args = {"x": c.add(first, first.name, (rows, *y.shape[1:]), **args)}
            return c.add(first, "reshape", (len(steps), *y.shape), **args)
        return c.add(first, first.name, (len(steps), *y.shape), y.dtype, **args)

    return whole(op["xs"]) if op["axis"] == 0 and op.calls else None


def _sliced(c: Context, steps: Sequence[Op]) -> Value | None:
    """Give the tensor of which these are the slices along the first axis, in order."""
    if not (first := c.made(steps[0]["x"], "index")):
        return None
    x, parts = first["x"], [c.made(each["x"], "index") for each in steps]
    keys = ((Span(n or None, n + 1), *[Span()] * (x.rank - 1)) for n in range(x.shape[0]))
    is_whole = [each and each.args for each in parts] == [{"x": x, "keys": e} for e in keys]
    return x if is_whole and all(each.output.shape == x.shape[1:] for each in steps) else None


def _origin(c: Context, x: Any) -> Any:
    """Give what is equal for two readings of one tensor, or for equal options."""
    if not (op := c.makers.get(x) if isinstance(x, Value) else None):
        return x
    if op.name == "constant":
        return op["array"].shape, op["array"].tobytes()
    return op.name, x.shape, mapped(lambda each: _origin(c, each), tuple(op.args.values()))


RULES: dict[str, list[Rule]] = {
    "reshape": [_repeat],
    "repeat": [_upsampling],
    "add": [_prelu, _rotary],
}
FOR_EACH_TRACE: dict[str, list[Rule]] = {"stack": [_each_step]}
"""These undo a loop over a length, so they come before traces of several sizes are compared."""
