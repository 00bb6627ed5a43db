"""Write in other operations what the target's layers cannot do by themselves."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from crosstrain.graph.operations import same_pads
from crosstrain.graph.windows import rounding
from crosstrain.port.lengths import Shape, combined, is_free
from crosstrain.port.passes.matching import Context, Rule, rewrite
from crosstrain.port.program import FLOAT32_MAX, Op, Program, Span, Unwritable, Value, leaves
from crosstrain.port.source.resizing import KINDS
from crosstrain.port.targets.target import Target
from crosstrain.port.weights import Layer

Pads = tuple[tuple[Any, Any], ...]


def lower(program: Program, target: Target) -> None:
    windows = program.named("conv", "max_pool", "avg_pool")
    for op in windows:
        if "weight" in op.args:
            op.args["size"] = kernel_of(op)
        if is_free(*kernel_of(op), *op["strides"]):
            raise Unwritable(op, "its window depends on the size of the input")
        if target.rounds_up and op.name != "conv" and _only_rounds_up(op):
            op.args |= {"pads": _zeros(op), "rounds_up": True}
    # Where one instance of a class pads apart, all do, so that they stay one class.
    apart = {_site(op) for op in windows if _padding(op, target) is None}
    uneven = {_site(op, True) for op in windows if not _keeps_size(op)}
    for op in windows:
        op.args["is_same"] = _keeps_size(op) and (
            _site(op, True) not in uneven or max(_spans(op)) == 1
        )
    padded = partial(_with_padding, target, apart)
    rules: dict[str, list[Rule]] = {name: [padded] for name in ("conv", "max_pool", "avg_pool")}
    rules |= {name: [_with_own_affine] for name in ("layer_norm", "group_norm", "rms_norm")}
    rules |= {"batch_norm": [_with_own_statistics], "prelu": [_with_own_slope]}
    rules |= {"conv_transpose": [partial(_cropped, target)], "resize": [_resize]}
    rules |= {"attention": [partial(_attention, target)]}
    rules |= {"embedding": [partial(_embedding, target)]}
    rules |= {"recurrent": [partial(_recurrent, target)], "stack": [_restacked]}
    rewrite(program, rules)


def _only_rounds_up(op: Op) -> bool:
    """Say whether a pool pads just as `ceil_mode` would, at every size."""
    sides = list(zip(_area(op), op["size"], op["strides"], strict=True))
    added = tuple((0, combined(rounding, *side, 0, 0)) for side in sides)
    holds = all(not is_free(length) or size == stride for length, size, stride in sides)
    return holds and not op["counts_padding"] and op["pads"] == added != _zeros(op)


def _site(op: Op, in_sequences: bool = False) -> object:
    is_named = op.calls and op.label and (in_sequences or not op.label[-1].isdigit())
    return (op.calls[-1].module.kind, op.label) if is_named else op


def _keeps_size(op: Op) -> bool:
    """Say whether `same` would do at any size, as it does for a window of one pixel."""
    is_point = max(_spans(op)) == 1 and set(op["pads"]) == {(0, 0)}
    return is_point or (_is_same(op) and max(op["strides"]) == 1)


def _spatial(op: Op) -> list[int]:
    return [axis for axis in range(1, op["x"].rank) if axis != op["channel"]]


def _area(op: Op) -> Shape:
    return tuple(op["x"].shape[axis] for axis in _spatial(op))


def kernel_of(op: Op) -> Shape:
    if "size" in op.args:
        return op["size"]
    return (op["layer"].weights["weight"] if "layer" in op.args else op["weight"]).shape[2:]


def _spans(op: Op) -> list[int]:
    gaps = op.args.get("dilations") or [1] * len(op["strides"])
    return [(size - 1) * gap + 1 for size, gap in zip(kernel_of(op), gaps, strict=True)]


def _is_same(op: Op) -> bool:
    """Say whether it pads as `same` does at every size, and not just at those that were tried."""
    sides = list(zip(_area(op), _spans(op), op["strides"], strict=True))
    same = tuple(
        tuple(
            combined(lambda n, e=e, at=at: same_pads([n], e[1:2], e[2:])[at], e[0]) for at in (0, 1)
        )
        for e in sides
    )
    may_be_explicit = all(a == b for a, b in op["pads"]) and max(op["strides"]) > 1
    return same == op["pads"] and not (may_be_explicit and is_free(*_area(op)))


def _padding(op: Op, target: Target) -> Any:
    """Give the layer's own `padding`: a pair for each axis, or `same`. None means it has none."""
    pads, ways = op["pads"], target.paddings[op.name]
    is_counted, is_fixed = op.args.get("counts_padding"), not is_free(*leaves(pads))
    if op.args.get("rounds_up") and not target.rounds_up:
        return None
    if set(pads) == {(0, 0)}:
        return pads
    if is_counted and not target.counts_padding:
        return None
    is_narrow = op.name == "conv" or (
        is_fixed and all(2 * a <= n for (a, _), n in zip(pads, _spans(op), strict=True))
    )
    if (
        is_fixed
        and "even" in ways
        and all(a == b for a, b in pads)
        and (is_narrow or "any" in ways)
    ):
        return pads
    is_dilated = max(op.args.get("dilations", [1])) > 1 and "undilated" in ways
    # Paddle's pool takes the padding at the end for that at the start, when it counts it.
    may_be_same = not (is_dilated or is_counted or op.args.get("rounds_up"))
    if "same" in ways and _is_same(op) and may_be_same:
        return "same"
    return pads if is_fixed and "any" in ways else None


def _with_padding(target: Target, apart: set[object], c: Context, op: Op) -> Any:
    if "padding" in op.args:
        return None
    padding = None if _site(op) in apart and set(op["pads"]) != {(0, 0)} else _padding(op, target)
    if padding is not None:
        op.args["padding"] = padding
        del op.args["pads"]
    elif op.args.get("counts_padding") and set(op["pads"]) != {(0, 0)}:
        op.args |= {"x": _padded(c, op, op["x"], 0.0), "pads": _zeros(op), "counts_padding": False}
    elif op.args.get("rounds_up") and (not target.rounds_up or set(op["pads"]) != {(0, 0)}):
        op.args |= {"pads": _rounded_up(op), "rounds_up": False, "counts_padding": False}
    elif op.name == "avg_pool":
        # The padding must not count, so each window's mean is divided by the share of it inside.
        shape = tuple(n if axis in _spatial(op) else 1 for axis, n in enumerate(op["x"].shape))
        means = []
        for x in (op["x"], c.add(op, "full", shape, shape=shape, value=1.0)):
            lengths = [
                new if n in _spatial(op) else x.shape[n] for n, new in enumerate(op.output.shape)
            ]
            args = op.args | {"x": _padded(c, op, x, 0.0), "pads": _zeros(op)}
            means.append(c.add(op, op.name, tuple(lengths), **args))
        op.become("divide", a=means[0], b=means[1])
    else:
        x = _padded(c, op, op["x"], -math.inf if op.name == "max_pool" else 0.0)
        op.args |= {"x": x, "pads": _zeros(op)}
    return True


def _zeros(op: Op) -> Pads:
    return ((0, 0),) * len(op["pads"])


def _padded(c: Context, op: Op, x: Value, value: float) -> Value:
    widths = dict(zip(_spatial(op), op["pads"], strict=True))
    shape = tuple(n + sum(widths.get(axis, ())) for axis, n in enumerate(x.shape))
    args: dict[str, Any] = {"x": x, "channel": op["channel"], "value": value}
    if is_free(*leaves(op["pads"])) and _is_same(op):
        y = c.add(op, "pad_same", shape, **args, size=tuple(_spans(op)), strides=op["strides"])
    else:
        y = c.add(op, "pad_map", shape, **args, pads=op["pads"])
    name = op.label[-1] if op.label else ""
    c.makers[y].label = (*op.label[:-1], name if name.isdigit() else f"{name}_pad".lstrip("_"))
    return y


def _rounded_up(op: Op) -> Pads:
    pads = []
    for length, span, stride, (before, after) in zip(
        _area(op), _spans(op), op["strides"], op["pads"], strict=True
    ):
        added = combined(rounding, length, span, stride, before, after)
        # All but a stride is never too much, unless a last window could start in the padding.
        pads.append(
            (before, after + (stride - 1 if is_free(length) and stride + before <= span else added))
        )
    return tuple(pads)


def _cropped(target: Target, c: Context, op: Op) -> Any:
    if "padding" in op.args:
        return None
    if "layer" not in op.args:
        raise Unwritable(op, "a transposed convolution whose kernel is computed or shared")
    pads = op.args.pop("pads")
    if target.transposes(op, pads, _spans(op)):
        op.args["padding"] = pads
        return True
    # Some frameworks give a whole stride for the last pixel, however small the kernel.
    spare = [
        max(step - span, 0) * target.fills_strides
        for step, span in zip(op["strides"], _spans(op), strict=True)
    ]
    cuts = {
        axis: (a, b + more) for axis, (a, b), more in zip(_spatial(op), pads, spare, strict=True)
    }
    if any(not is_free(each) and each < 0 for each in leaves(tuple(cuts.values()))):
        raise Unwritable(op, "a transposed convolution that pads its output")
    shape = tuple(n + sum(cuts.get(axis, ())) for axis, n in enumerate(op.output.shape))
    whole = c.add(op, op.name, shape, **op.args, padding=tuple((0, -more) for more in spare))
    keys = (
        Span(a or None, -b or None) for a, b in (cuts.get(n, (0, 0)) for n in range(len(shape)))
    )
    op.become("index", x=whole, keys=tuple(keys))
    return True


def _resize(_: Context, op: Op) -> Any:
    if "kinds" in op.args:
        kinds = op.args.pop("kinds")
        op.args["kind"] = next(each for each in KINDS if each in kinds)
        factors = [new // old for new, old in zip(op["sizes"], _area(op), strict=True)]
        is_whole = tuple(n * old for n, old in zip(factors, _area(op), strict=True)) == op["sizes"]
        if is_whole and not is_free(*factors):
            op.args |= {"sizes": None, "factors": tuple(factors)}
    return None


def _along(c: Context, op: Op, vector: Value) -> Value:
    after = op.output.rank - 1 - op.args.get("channel", op.output.rank - 1)
    return c.add(op, "reshape", (*vector.shape, *[1] * after), x=vector)


def _with_own_affine(c: Context, op: Op) -> Any:
    """A norm whose scale is computed or shared becomes one without, and a product."""
    if "layer" in op.args:
        return None
    options = {name: x for name, x in op.args.items() if name not in ("weight", "bias")}
    return _affine(c, op, c.add(op, op.name, op.output.shape, **options, layer=Layer(op.name)))


def _affine(c: Context, op: Op, y: Value) -> Value:
    for name, role in (("multiply", "weight"), ("add", "bias")):
        if op.args.get(role):
            y = c.add(op, name, y.shape, a=y, b=_along(c, op, op[role]))
    return y


def _with_own_statistics(c: Context, op: Op) -> Any:
    if "layer" in op.args:
        return None
    if op["momentum"] is not None:
        raise Unwritable(op, "a batch norm whose tensors are computed or shared")
    shape, variance = op.output.shape, op["variance"]
    padded = c.add(op, "add", variance.shape, a=variance, b=op["epsilon"])
    scale = _along(c, op, c.add(op, "rsqrt", variance.shape, x=padded))
    centred = c.add(op, "subtract", shape, a=op["x"], b=_along(c, op, op["mean"]))
    return _affine(c, op, c.add(op, "multiply", shape, a=centred, b=scale))


def _with_own_slope(c: Context, op: Op) -> Any:
    if "layer" in op.args:
        return None
    x, shape = op["x"], op.output.shape
    below = c.add(op, "multiply", shape, a=x, b=_along(c, op, op["weight"]))
    op.become("where", condition=c.add(op, "greater", shape, "bool", a=x, b=0), a=x, b=below)
    return True


def _embedding(target: Target, c: Context, op: Op) -> Any:
    ids, shape = op["x"], op.output.shape
    if op["padding"] is not None and not (target.holds_padding_row and "layer" in op.args):
        rows = c.add(op, op.name, shape, **op.args | {"padding": None})
        test = c.add(op, "equal", ids.shape, "bool", a=ids, b=op["padding"])
        condition = c.add(op, "reshape", (*ids.shape, 1), "bool", x=test)
        op.become("where", condition=condition, a=c.add(op, "stop_gradient", shape, x=rows), b=rows)
    elif "layer" not in op.args:
        op.become("take", x=op["weight"], index=ids, axis=0)
    return op.name != "embedding"


def _recurrent(target: Target, c: Context, op: Op) -> Any:
    if "directions" in op.args:
        return None
    if "layer" not in op.args:
        raise Unwritable(op, "a recurrent layer whose weights are computed or shared")
    if op["reverse"]:
        return _reversed(c, op)
    op.args["read"] = tuple(n for n, x in enumerate(op.outputs) if c.readers[x])
    op.args["directions"] = count = len(op["state"])
    given = [x for own in op["state"] for x in own if x is not None and not _is_zeros(c, x)]
    ends = op.outputs[1:]
    states = _states(c, op, ends, count) if given else None
    op.args |= {"state": states, "returns_state": any(c.readers[x] for x in ends)}
    op.args["returns_sequence"] = bool(c.readers[op.output])
    if not target.stacks_states:
        return True
    if states:
        shape = (count, *ends[0].shape)
        op.args["state"] = tuple(
            c.add(op, "stack", shape, xs=xs, axis=0) for xs in zip(*states, strict=True)
        )
    stacked = tuple(Value((count, *x.shape)) for x in ends[: len(ends) // count])
    c.added.append(replace(op, outputs=(op.output, *stacked)))
    for number, x in enumerate(ends):
        keys = (number // len(stacked), Span(), Span())
        picked = op.beside("index", x.shape, x=stacked[number % len(stacked)], keys=keys)
        c.added.append(replace(picked, outputs=(x,), label=()))
    op.name, op.outputs = "merged", ()
    return True


def _restacked(c: Context, op: Op) -> Any:
    """One recurrent layer hands its stacked state on to another."""
    picks = [c.made(x, "index") for x in op["xs"]]
    if not picks[0] or op["axis"] or (x := picks[0]["x"]).shape != op.output.shape:
        return None
    wanted = [{"x": x, "keys": (n, *[Span()] * (x.rank - 1))} for n in range(len(picks))]
    return x if [each and each.args for each in picks] == wanted else None


def _reversed(c: Context, op: Op) -> bool:
    """Run a backward layer forwards, over the steps in reverse."""
    x, mask, y = op["x"], op["mask"], op.output
    if op["lengths"]:
        steps = c.add(op, "arange", x.shape[1:2], "int", length=x.shape[1])
        column = c.add(op, "reshape", (x.shape[0], 1), "int", x=op["lengths"])
        mask = c.add(op, "less", x.shape[:2], "bool", a=steps, b=column)
    x, mask = (e and c.add(op, "flip", e.shape, e.dtype, x=e, axes=(1,)) for e in (x, mask))
    args = op.args | {"x": x, "mask": mask, "lengths": None, "reverse": False}
    c.added.append(replace(op, args=args, outputs=(replace(y), *op.outputs[1:])))
    op.become("flip", x=c.added[-1].output, axes=(1,))
    op.outputs, op.label = (y,), ()
    return True


def _attention(target: Target, c: Context, op: Op) -> Any:
    query, key, mask = op["query"], op["key"], op["mask"]
    # A query that sees no key, as under left padding, gives zeros.
    may_see_none = bool(mask and mask.dtype == "bool" and is_free(mask.shape[0]))
    if target.attends(op):
        if not may_see_none or target.zeroes_blind_queries or "is_guarded" in op.args:
            return None
        y = c.add(op, op.name, op.output.shape, **op.args, is_guarded=True)
        sees = c.add(op, "any", (*mask.shape[:3], 1), "bool", x=mask, axes=(3,), keep=True)
        op.become("where", condition=sees, a=y, b=0.0)
        return True
    shape = (*query.shape[:3], key.shape[2])
    turned = c.add(op, "transpose", (*key.shape[:2], *key.shape[:1:-1]), x=key, order=(0, 1, 3, 2))
    y = c.add(op, "matmul", shape, a=query, b=turned)
    if op["scale"] != 1:
        y = c.add(op, "multiply", shape, a=y, b=op["scale"])
    if op["causal"]:
        mask = c.add(op, "triangle", shape[2:], "bool", rows=shape[2], columns=shape[3], offset=0)
    if mask and mask.dtype == "bool":
        y = c.add(
            op, "where", shape, condition=mask, a=y, b=-FLOAT32_MAX if may_see_none else -math.inf
        )
    elif mask:
        y = c.add(op, "add", shape, a=y, b=mask)
    y = c.add(op, "softmax", shape, x=y, axis=3)
    if may_see_none:
        y = c.add(op, "where", shape, condition=mask, a=y, b=0.0)
    if op["rate"]:
        y = c.add(op, "dropout", shape, x=y, rate=op["rate"], shared=())
    op.become("matmul", a=y, b=op["value"])
    return True


def _is_zeros(c: Context, x: Value) -> bool:
    op = c.made(x, "full")
    return bool(op and op["value"] == 0)


def _states(c: Context, op: Op, ends: Sequence[Value], count: int) -> Any:
    width, shape = len(ends) // count, ends[0].shape
    return tuple(
        tuple(
            x or c.add(op, "full", shape, shape=shape, value=0.0)
            for x in (*own, None, None)[:width]
        )
        for own in op["state"]
    )
