"""Undo what importing spelt out, and drop what does nothing."""

import math
from dataclasses import replace
from typing import Any

from crosstrain.port.lengths import Shape, broadcast, combined, is_free
from crosstrain.port.passes.matching import Context, Rule
from crosstrain.port.program import BROADCASTING, REDUCTIONS, Op, Span, Value
from crosstrain.port.source.idioms import tidy

_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "equal": "equal"}
_MIRRORED |= {"not_equal": "not_equal"}
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "pow": 1}


def is_number(x: Any) -> bool:
    return isinstance(x, int | float)


def _idle(_: Context, op: Op) -> Value | None:
    x = op["x"]
    return x if (x.shape, x.dtype) == (op.output.shape, op.output.dtype) else None


def _reshape(c: Context, op: Op) -> Any:
    if inner := c.made(op["x"], "reshape"):
        op.args["x"] = inner["x"]
    elif inner := c.made(op["x"], "full"):
        op.become("full", shape=op.output.shape, value=inner["value"])
    elif inner := c.sole(op["x"], *REDUCTIONS):
        lengths, keep = enumerate(inner["x"].shape), not inner["keep"]
        shape = [
            1 if a in inner["axes"] else n for a, n in lengths if keep or a not in inner["axes"]
        ]
        if tuple(shape) != op.output.shape:
            return None
        inner.args["keep"], inner.output.shape = keep, op.output.shape
    elif inner := c.sole(op["x"], "index"):
        return _selection(inner, op)
    elif inner := c.sole(op["x"], "expand"):
        kept = [own for own, n in zip(inner["x"].shape, op["x"].shape, strict=True) if n != 1]
        is_squeezed = tuple(n for n in op["x"].shape if n != 1) == op.output.shape
        if not is_squeezed or len(kept) == inner["x"].rank:
            return None
        x = c.add(op, "reshape", tuple(kept), op.output.dtype, x=inner["x"])
        op.become("expand", x=x, shape=op.output.shape)
    return bool(inner)


def _selection(index: Op, reshape: Op) -> bool:
    """A slice of one value whose axis is then dropped is an index."""
    keys, lengths = list(index["keys"]), index.output.shape
    if not all(isinstance(key, Span) for key in keys):
        return False
    single = [axis for axis, key in enumerate(keys) if key != Span() and lengths[axis] == 1]
    shape = tuple(length for axis, length in enumerate(lengths) if axis not in single)
    if not single or shape != reshape.output.shape:
        return False
    index.args["keys"] = tuple(e.start or 0 if a in single else e for a, e in enumerate(keys))
    index.output.shape = shape
    return True


def _index(c: Context, op: Op) -> Any:
    keys = tuple(map(_from_end, op["keys"], op["x"].shape))
    if keys != op["keys"]:
        op.args["keys"] = keys
        return True
    if op["x"].shape == op.output.shape:
        return op["x"]
    picked = [axis for axis, key in enumerate(keys) if key != Span()]
    if inner := c.made(op["x"], "full"):
        op.become("full", shape=op.output.shape, value=inner["value"])
        return True
    if (inner := c.made(op["x"], "concat")) and picked == [inner["axis"]]:
        first, *_, last = inner["xs"]
        ends = {Span(None, first.shape[picked[0]]): first}
        ends[Span(op["x"].shape[picked[0]] - last.shape[picked[0]])] = last
        return ends.get(keys[picked[0]])
    if (inner := c.made(op["x"], "stack")) and picked == [inner["axis"]]:
        return inner["xs"][key] if isinstance(key := keys[picked[0]], int) else None
    inner = c.sole(op["x"], "index")
    if not inner or inner.calls != op.calls:
        return None
    left, joined = iter(keys), []
    for own in inner["keys"]:
        later = next(left) if isinstance(own, Span) else Span()
        if Span() not in (own, later):
            return None
        joined.append(later if own == Span() else own)
    op.become("index", x=inner["x"], keys=tuple(joined))
    return True


def _from_end(key: Any, length: Any) -> Any:
    """Count from the end where that makes a free bound a number."""

    def bound(n: Any) -> Any:
        return n - length if is_free(n) and not is_free(n - length) else n

    if not isinstance(key, Span):
        return bound(key)
    is_end = key.stop is not None and combined(min, key.stop, length) == length
    return Span(bound(key.start), None if is_end else bound(key.stop), key.step)


def _cast(c: Context, op: Op) -> Any:
    inner, dtype = c.made(op["x"], "cast"), op.output.dtype
    if inner and (inner["x"].dtype == "bool" or (inner["x"].dtype, dtype) == ("int", "int")):
        op.args["x"] = inner["x"]
        return True
    if inner := c.made(op["x"], "expand"):
        op.become("expand", x=c.add(op, "cast", inner["x"].shape, dtype, x=inner["x"]))
        op.args["shape"] = op.output.shape
        return True
    if (inner := c.made(op["x"], "reshape")) and c.made(inner["x"], "cast"):
        op.become("reshape", x=c.add(op, "cast", inner["x"].shape, dtype, x=inner["x"]))
        return True
    return None


def _take_all(c: Context, op: Op) -> Any:
    """Transformers picks every place of a mask in turn."""
    index = shaped["x"] if (shaped := c.made(op["index"], "reshape")) else op["index"]
    if (places := c.made(index, "arange")) and places["length"] == op["x"].shape[op["axis"]]:
        op.become("reshape", x=op["x"])
    return op.name != "take"


def _and_true(c: Context, op: Op) -> Any:
    if (found := c.either(op, "full")) and found[0]["value"]:
        x = c.add(
            op,
            "reshape",
            (1,) * (op.output.rank - found[1].rank) + found[1].shape,
            "bool",
            x=found[1],
        )
        op.become("expand", x=x, shape=op.output.shape)
    return op.name == "expand"


def _implicit_broadcast(c: Context, op: Op) -> bool:
    """Drop an operand's `expand`, or a `full`, where broadcasting does the same."""
    for name, x in op.args.items():
        if not (inner := c.made(x, "expand", "full")):
            continue
        short = inner["x"] if inner.name == "expand" else inner["value"]
        others = [e for key, e in op.args.items() if key != name and isinstance(e, Value)]
        shapes = [each.shape for each in (*others, short) if isinstance(each, Value)]
        needs_tensor = name in ("condition", "x") or op.name.startswith("logical")
        if not shapes or (needs_tensor and inner.name == "full") or op.name == "by_mode":
            continue
        op.args[name] = short
        if (shape := broadcast(*shapes)) != op.output.shape:
            own = c.add(op, op.name, shape, op.output.dtype, **op.args)
            op.become("expand", x=own, shape=op.output.shape)
        return True
    return False


def _expand(c: Context, op: Op) -> Any:
    if inner := c.made(op["x"], "full"):
        op.become("full", shape=op.output.shape, value=inner["value"])
    elif inner := c.made(op["x"], "expand"):
        op.args["x"] = inner["x"]
    elif [n for n in op["x"].shape if n != 1] == [n for n in op.output.shape if n != 1]:
        op.become("reshape", x=op["x"])
        return True
    return bool(inner)


def _arithmetic(c: Context, op: Op) -> Any:
    a, b = op["a"], op["b"]
    if is_number(b) and b == _NEUTRAL[op.name] and a.dtype == op.output.dtype:
        return a
    if op.name == "multiply" and a is b:
        op.become("pow", a=a, b=2) if a.dtype == "float" else None
        return a.dtype == "float"
    if op.name in ("add", "multiply") and not isinstance(a, Value) and isinstance(b, Value):
        op.args = {"a": b, "b": a}
        return True
    if (
        op.name == "multiply"
        and isinstance(b, float)
        and 1e-6 < b < 0.5
        and b != round(b, 5)
        and abs(b * round(1 / b) - 1) < 1e-7
    ):
        op.become("divide", a=a, b=round(1 / b))
        return True
    if op.name == "add" and is_number(b) and b < 0:
        op.become("subtract", a=a, b=-b)
        return True
    inner = c.sole(a, "sum") if op.name == "divide" else None
    if (
        inner
        and not isinstance(b, Value)
        and b == math.prod(inner["x"].shape[n] for n in inner["axes"])
    ):
        op.become("mean", **inner.args)
        return True
    return None


def _comparison(c: Context, op: Op) -> Any:
    a, b = op["a"], op["b"]
    if op.name in _MIRRORED and not isinstance(a, Value):
        op.become(_MIRRORED[op.name], a=b, b=a)
        return True
    inner = c.made(a, "cast")
    if inner and inner["x"].dtype == "bool" and is_number(b) and b == 0:
        if op.name in ("not_equal", "greater"):
            return inner["x"]
        if op.name == "equal":
            op.become("logical_not", x=inner["x"])
            return True
    return None


def _negation(c: Context, op: Op) -> Any:
    if inner := c.made(op["x"], op.name):
        return inner["x"]
    opposite = {"equal": "not_equal", "not_equal": "equal"}
    if op.name == "logical_not" and (inner := c.sole(op["x"], *opposite)):
        op.become(opposite[inner.name], **inner.args)
    elif (inner := c.sole(op["x"], "max")) and (below := c.made(inner["x"], "negative")):
        op.become("min", **inner.args | {"x": below["x"]})
    else:
        return None
    return True


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (is_number(a) and is_number(b) and a == b)


def _where(c: Context, op: Op) -> Any:
    a, b = op["a"], op["b"]
    if (test := c.made(op["condition"], "is_nan")) and test["x"] is a:
        # JAX's maximum, which the importer has kept from losing a NaN.
        inner = c.made(b, "maximum", "minimum")
        return b if inner and a in inner.inputs else None
    if not (test := c.made(op["condition"], "less", "less_equal", "greater", "greater_equal")):
        return None
    low, high = (test["a"], test["b"])[:: 1 if test.name.startswith("less") else -1]
    inner = c.made(b, "where", "clip")
    if inner and inner.name == "where" and (half := c.made(inner["b"], "multiply")):
        # PyTorch's maximum, whose third branch shares a tie's gradient.
        b = inner["a"] if half["b"] == 0.5 and c.made(half["a"], "add") else b
    for name, (first, second) in (("maximum", (high, low)), ("minimum", (low, high))):
        if _is_same(a, first) and _is_same(b, second):
            op.become(name, **dict(zip("ab", sorted((a, b), key=is_number), strict=True)))
            return True
    inner = c.made(b, "minimum")
    if inner and is_number(a) and _is_same(a, high) and inner["a"] is low and is_number(inner["b"]):
        op.become("clip", x=low, a=a, b=inner["b"])
        return True
    if is_number(low) and low == 0 and a is high and (alpha := _exponential(c, b, a)):
        op.become("elu", x=a, alpha=float(alpha))
        return True
    if is_number(low) and low == 0 and a is high and (inner := c.made(b, "multiply")):
        if inner["a"] is a and is_number(inner["b"]):
            op.become("leaky_relu", x=a, slope=inner["b"])
        return op.name != "where"
    return None


def _exponential(c: Context, y: Any, x: Value) -> float | None:
    """Give the factor if `y` is the lower branch of JAX's ELU."""
    scaled = c.made(y, "multiply")
    curve = c.made(scaled["a"] if scaled else y, "expm1")
    below = curve and c.made(curve["x"], "minimum")
    factor = scaled["b"] if scaled else 1
    return factor if below and below.args == {"a": x, "b": 0} and is_number(factor) else None


def _bounds(c: Context, op: Op) -> Any:
    inner = c.sole(op["a"], "maximum" if op.name == "minimum" else "minimum")
    if not (inner and is_number(op["b"]) and is_number(inner["b"])):
        return None
    low, high = (inner["b"], op["b"])[:: 1 if op.name == "minimum" else -1]
    if low <= high:
        op.become("clip", x=inner["a"], a=low, b=high)
    return low <= high


def _clip(_: Context, op: Op) -> Any:
    for name, own, other in (("maximum", "a", "b"), ("minimum", "b", "a")):
        if op[other] is None and isinstance(op[own], Value):
            op.become(name, a=op["x"], b=op[own])
            return True
    return None


def _hard_sigmoid(c: Context, op: Op) -> Any:
    factor = 6 if op.name == "divide" else 1 / 6
    inner = c.sole(op["a"], "relu6") if is_number(op["b"]) else None
    if inner and tidy(op["b"] / factor) == 1 and (moved := c.sole(inner["x"], "add")):
        op.become("hard_sigmoid", x=moved["a"]) if moved["b"] == 3 else None
    return op.name == "hard_sigmoid"


def _gated(c: Context, op: Op) -> Any:
    found = c.either(op, "sigmoid", "hard_sigmoid")
    if found and found[0]["x"] is found[1]:
        op.become("silu" if found[0].name == "sigmoid" else "hard_swish", x=found[1])
    return op.name != "multiply"


def _split(c: Context, op: Op) -> Any:
    """PyTorch's trace joins the pieces again after each write to one."""
    joined = c.made(op["x"], "concat")
    if not joined or [x.shape for x in joined["xs"]] != [y.shape for y in op.outputs]:
        return None
    for x, y in zip(joined["xs"], op.outputs, strict=True):
        c.added.append(replace(op, name="identity", args={"x": x}, outputs=(y,)))
    op.name, op.outputs = "merged", ()
    return True


def _turned_product(c: Context, op: Op) -> Any:
    """Keras and Flax multiply attention's operands the other way round, and turn the result."""
    inner = c.sole(op["x"], "matmul")
    if not inner or op["order"][-1] != 2 or [x.rank for x in inner.inputs] != [4, 4]:
        return None

    def turned(shape: Shape) -> Shape:
        return *shape[:2], shape[3], shape[2]

    b, a = (c.add(op, "transpose", turned(x.shape), x=x, order=(0, 1, 3, 2)) for x in inner.inputs)
    y = c.add(inner, "matmul", turned(inner.output.shape), a=a, b=b)
    order = tuple((0, 1, 3, 2)[axis] for axis in op["order"])
    op.become("transpose", x=y, order=order)
    return y if order == (0, 1, 2, 3) else True


def _flip(c: Context, op: Op) -> Any:
    inner = c.made(op["x"], "flip")
    return inner["x"] if inner and inner["axes"] == op["axes"] else None


def _take_along(_: Context, op: Op) -> Any:
    """One index for each example leaves its axis out of the idiom's result."""
    shapes = enumerate(zip(op["x"].shape, op["index"].shape, strict=True))
    shape = tuple(own if axis == op["axis"] else whole for axis, (whole, own) in shapes)
    if shape == op.output.shape:
        return None
    op.become("reshape", x=_.add(op, "take_along", shape, op.output.dtype, **op.args))
    return True


RULES: dict[str, list[Rule]] = {name: [_implicit_broadcast] for name in BROADCASTING}
for _rule, _names in (
    (lambda _, op: op["x"], "identity"),
    (_idle, "reshape cast expand pad resize adaptive_pool"),
    (lambda _, op: op["xs"][0] if len(op["xs"]) == 1 else None, "concat"),
    (_reshape, "reshape"),
    (_index, "index"),
    (_cast, "cast"),
    (_expand, "expand"),
    (_hard_sigmoid, "divide multiply"),
    (_gated, "multiply"),
    (_arithmetic, " ".join(_NEUTRAL)),
    (_comparison, "greater " + " ".join(_MIRRORED)),
    (_negation, "negative logical_not"),
    (_where, "where"),
    (_bounds, "maximum minimum"),
    (_clip, "clip"),
    (_flip, "flip"),
    (_turned_product, "transpose"),
    (_split, "split"),
    (_take_all, "take"),
    (_and_true, "logical_and"),
    (_take_along, "take_along"),
):
    for _name in _names.split():
        RULES.setdefault(_name, []).append(_rule)
