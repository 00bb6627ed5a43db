"""Put together the layers that a source wrote in pieces: a bias, a padding, a dropout."""

import math
from typing import Any

from crosstrain.graph.draws import PRIME
from crosstrain.port.lengths import is_free, product
from crosstrain.port.passes.matching import Context, Rule
from crosstrain.port.passes.simplify import is_number
from crosstrain.port.program import Op, Value
from crosstrain.port.source.idioms import tidy

_UNIFORM_STEPS = 2**24
_EMBEDDINGS = ("Embedding", "Embed")
_PER_SIDE = {"size", "strides", "dilations", "pads"}


def _bias(c: Context, op: Op) -> Any:
    y, bias = op["a"], op["b"]
    if not (isinstance(y, Value) and c.is_stored(bias) and y.shape == op.output.shape):
        return None
    moves = []
    while moved := c.sole(y, "reshape", "transpose"):
        moves.append(moved)
        y = moved["x"]
    layer = c.sole(y, "linear", "conv", "conv_transpose")
    if not layer or layer["bias"] is not None or not c.is_stored(layer["weight"]):
        return None
    # The bias must lie along the channels, and along nothing else.
    lengths, whole = (1,) * (op.output.rank - bias.rank) + bias.shape, op.output.shape
    for moved in moves:
        if moved.name == "transpose":
            lengths = tuple(lengths[moved["order"].index(axis)] for axis in range(len(lengths)))
        else:
            count = next(
                n
                for n in range(len(whole) + 1)
                if product(whole[n:]) == product(lengths) or n == len(whole)
            )
            if lengths[count:] != whole[count:] or product(lengths[count:]) != product(lengths):
                return None
            lengths = (*[1] * (moved["x"].rank - 1), product(lengths))
        whole = moved["x"].shape
    channel = layer.args.get("channel", y.rank - 1)
    if lengths != tuple(n if axis == channel else 1 for axis, n in enumerate(y.shape)):
        return None
    if op.calls != layer.calls and len(layer.calls) > len(op.calls):
        return None
    flat = c.add(op, "reshape", (y.shape[channel],), x=bias)
    y = c.add(layer, layer.name, y.shape, **layer.args | {"bias": flat})
    for moved in reversed(moves):
        y = c.add(moved, moved.name, moved.output.shape, **moved.args | {"x": y})
    return y


def _padding(c: Context, op: Op) -> Any:
    pad = c.made(op["x"], "pad")
    if (
        not pad
        or pad["mode"] != "constant"
        or any(pad["widths"][n] != (0, 0) for n in (0, op["channel"]))
    ):
        return None
    value = pad["value"]
    if op.name == "max_pool":
        # Zeros win nothing that matters after a ReLU.
        is_hidden = value == -math.inf or (value == 0 and c.made(pad["x"], "relu", "relu6"))
    else:
        is_hidden = value == 0
    widths = [each for axis, each in enumerate(pad["widths"]) if axis not in (0, op["channel"])]
    is_pool = op.name != "conv"
    if not is_hidden or (is_pool and (op["rounds_up"] or set(op["pads"]) != {(0, 0)})):
        return None
    sums = tuple((a + c, b + d) for (a, b), (c, d) in zip(widths, op["pads"], strict=True))
    op.args |= {"x": pad["x"], "pads": sums}
    op.args |= {"counts_padding": True} if op.name == "avg_pool" else {}
    return True


def _whole_pool(_: Context, op: Op) -> Any:
    axes = tuple(axis for axis in range(1, op["x"].rank) if axis != op["channel"])
    area = tuple(op["x"].shape[axis] for axis in axes)
    may_stay = op.name == "max_pool" and not is_free(*area)
    if may_stay or area != op["size"] or set(op["pads"]) != {(0, 0)}:
        return None
    long = tuple(axis for axis in axes if op["x"].shape[axis] != 1)
    if op.name == "max_pool":
        op.become("first_max" if len(long) == 1 else "max", x=op["x"], axes=long, keep=True)
    else:
        op.become("mean", x=op["x"], axes=axes, keep=True)
    return True


def _embedding(c: Context, op: Op) -> Any:
    table = c.made(op["x"], "tensor")
    if not (table and op["axis"] == 0 and op["x"].rank == 2):
        return None
    if c.is_stored(op["index"]) and not (op.calls and op.calls[-1].module.kind in _EMBEDDINGS):
        return None
    ids, wrapped = op["index"], c.made(op["index"], "where")
    # Keras counts a negative id from the end.
    if (
        wrapped
        and (moved := c.made(wrapped["a"], "add"))
        and moved.args == {"a": wrapped["b"], "b": op["x"].shape[0]}
    ):
        ids = wrapped["b"]
    op.become("embedding", x=ids, weight=op["x"], padding=None)
    return True


def _padding_row(c: Context, op: Op) -> Any:
    """PyTorch gives the padding's row no gradient."""
    rows, held = c.made(op["b"], "embedding"), c.made(op["a"], "stop_gradient")
    shaped = c.made(op["condition"], "reshape")
    test = shaped and c.made(shaped["x"], "equal")
    if not (rows and held and test and held["x"] is rows.output and test["a"] is rows["x"]):
        return None
    op.become("embedding", **rows.args | {"padding": test["b"]})
    return True


def _bernoulli(c: Context, op: Op) -> Any:
    draw = c.made(op["a"], "draw")
    if draw and is_number(op["b"]):
        op.become("bernoulli", shape=draw["shape"], chance=tidy(op["b"] / PRIME))
    elif (cast := c.made(op["a"], "cast")) and (draw := c.made(cast["x"], "draw")):
        op.args["a"] = c.add(op, "uniform", draw["shape"], shape=draw["shape"])
        op.args["b"] = c.made(op["b"], "multiply")["a"]  # type: ignore[index]
    return bool(draw)


def _random(c: Context, op: Op) -> Any:
    cast = c.made(op["a"], "cast")
    steps = cast and c.made(cast["x"], "randint")
    if steps and steps["high"] == _UNIFORM_STEPS:
        op.become("uniform", shape=steps["shape"])
        return True
    # Box and Muller's transform, as `graph.draws` writes it.
    cosine, radius = c.made(op["b"], "cos"), c.made(op["a"], "sqrt")
    angle = cosine and c.made(cosine["x"], "multiply")
    uniform = angle and angle["b"] == math.tau and c.made(angle["a"], "uniform")
    if uniform and radius:
        op.become("normal", shape=uniform["shape"])
    return op.name == "normal"


def _randint(c: Context, op: Op) -> Any:
    if draw := c.made(op["a"], "draw"):
        op.become("randint", shape=draw["shape"], high=op["b"])
    return bool(draw)


def _floored(c: Context, op: Op) -> Any:
    moved = c.sole(op["x"], "add")
    uniform = (
        moved and is_number(moved["b"]) and 0 < moved["b"] < 1 and c.sole(moved["a"], "uniform")
    )
    if moved and uniform:
        kept = c.add(op, "bernoulli", uniform["shape"], "bool", **uniform.args, chance=moved["b"])
        op.become("cast", x=kept)
    return bool(uniform)


def _dropout(c: Context, op: Op) -> Any:
    """A product of x, a mask and the reciprocal of its chance, in any order."""
    factors, scale, waiting = [], 1.0, [op]
    while waiting:
        own = waiting.pop()
        if own.name == "where" and not (is_number(own["b"]) and own["b"] == 0):
            return None
        if own.name == "divide" and not is_number(own["b"]):
            return None
        for x in (own["a"], own["condition" if own.name == "where" else "b"]):
            inner = c.sole(x, "multiply", "divide")
            if is_number(x):
                scale *= 1 / x if own.name == "divide" and x else x
            elif (
                inner
                and inner.calls == op.calls
                and (is_number(inner["b"]) or c.either(inner, "cast"))
            ):
                waiting.append(inner)
            else:
                factors.append(x)
    for x, mask in (factors, factors[::-1]) if len(factors) == 2 else ():
        while inner := c.sole(mask, "cast", "expand"):
            mask = inner["x"]
        drawn = c.sole(mask, "bernoulli") or _threshold(c, mask)
        fits = isinstance(x, Value) and x.shape == op.output.shape
        if drawn and fits and math.isclose(scale * drawn["chance"], 1, rel_tol=1e-6):
            lengths = (1,) * (x.rank - mask.rank) + mask.shape
            shared = tuple(a for a, n in enumerate(lengths) if n == 1 and lengths != x.shape)
            op.become("dropout", x=x, rate=round(1 - drawn["chance"], 9), shared=shared)
            return True
    return None


def _threshold(c: Context, mask: Value) -> Op | None:
    """Paddle keeps a channel where a uniform number reaches the rate."""
    test = c.sole(mask, "greater_equal")
    if not (test and is_number(test["b"]) and c.sole(test["a"], "uniform")):
        return None
    return test.beside("bernoulli", mask.shape, chance=1 - test["b"])


def _both_directions(c: Context, op: Op) -> Any:
    """The backward layer takes in the forward one, if their outputs are only ever joined."""
    if not op["reverse"] or len(op["weights"]) > 1:
        return None
    same = ("kind", "lengths", "mask", "repeats", "activation", "reset_after")
    for other in c.readers[op["x"]]:
        is_twin = other.name == "recurrent" and not other["reverse"] and len(other["weights"]) == 1
        if not is_twin or any(other[key] != op[key] for key in same):
            continue
        ys, joins = (other.output, op.output), c.readers[op.output]
        is_joined = all(e.name == "concat" and (e["xs"], e["axis"]) == (ys, 2) for e in joins)
        if not is_joined or joins != c.readers[ys[0]] or ys[0].shape != ys[1].shape:
            continue
        y = Value((*ys[0].shape[:2], 2 * ys[0].shape[2]))
        op.args |= {key: other[key] + op[key] for key in ("weights", "state")} | {"reverse": False}
        op.outputs, other.outputs = (y, *other.outputs[1:], *op.outputs[1:]), ()
        op.calls = tuple(a for a, b in zip(op.calls, other.calls, strict=False) if a == b)
        other.name = "merged"
        for each in joins:
            each.become("identity", x=y)
        return True
    return None


def _mask(c: Context, op: Op) -> Any:
    """Attention broadcasts its mask itself."""
    if spread := c.made(op["mask"], "expand"):
        op.args["mask"] = spread["x"]
    return bool(spread)


def _statistics(c: Context, op: Op) -> Any:
    """Flax's trace hands on the moved statistics, which the layer keeps for itself."""
    if earlier := c.made(op["mean"], "batch_norm"):
        op.args |= {role: earlier[role] for role in ("mean", "variance")}
    return bool(earlier)


def _over_sequence(c: Context, op: Op) -> Any:
    """Paddle and TensorFlow work on a sequence as on an image that is one pixel high."""
    x, shaped = op["x"], c.made(op["x"], "reshape")
    if not (shaped and x.rank == 4 and shaped["x"].rank == 3):
        return None
    first = 2 if op["channel"] == 1 else 1
    size = op["size"] if "size" in op.args else op["weight"].shape[2:]
    for side in (0, 1):
        axis = first + side
        is_flat = (x.shape[axis], size[side], op["pads"][side]) == (1, 1, (0, 0))
        if is_flat and _without(x.shape, axis) == shaped["x"].shape:
            args = op.args | {"x": shaped["x"], "channel": min(op["channel"], 2)}
            args |= {k: _without(op[k], side) for k in args.keys() & _PER_SIDE}
            if weight := op.args.get("weight"):
                args["weight"] = c.add(op, "reshape", _without(weight.shape, 2 + side), x=weight)
            op.become("reshape", x=c.add(op, op.name, _without(op.output.shape, axis), **args))
            return True
    return None


def _without(items: tuple[Any, ...], place: int) -> tuple[Any, ...]:
    return items[:place] + items[place + 1 :]


AFTERWARDS: dict[str, list[Rule]] = {
    name: [_over_sequence, *([_padding] if name != "conv_transpose" else [])]
    for name in ("conv", "conv_transpose", "max_pool", "avg_pool")
}
"""These come when no bias is left to fuse."""
RULES: dict[str, list[Rule]] = {
    "attention": [_mask],
    "batch_norm": [_statistics],
    "add": [_bias],
    "conv": [_padding],
    **{name: [_padding, _whole_pool] for name in ("max_pool", "avg_pool")},
    "take": [_embedding],
    "where": [_padding_row, _dropout],
    "less": [_bernoulli],
    "remainder": [_randint],
    "floor": [_floored],
    "multiply": [_random, _dropout],
    "divide": [_dropout],
    "recurrent": [_both_directions],
}
