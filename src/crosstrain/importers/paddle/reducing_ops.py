"""Paddle's reductions, running sums and sorting."""

import math
from functools import partial
from typing import Any

from crosstrain.graph import functions, losses, ordering
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.operators import Handler
from crosstrain.importers.paddle.arguments import number, numbers, with_attributes
from crosstrain.importers.tracer import Tracer


def _reduction(name: str, t: Tracer, op: Any, x: Symbol, axes: Any) -> Symbol:
    return t.reduce(name, x, numbers(axes) or range(x.ndim), op.attrs()["keepdim"])


def _axes(op: Any, x: Symbol) -> list[int]:
    options = op.attrs()
    is_whole = options.get("reduce_all") or options.get("asvector") or options["axis"] == []
    return list(range(x.ndim)) if is_whole else numbers(options["axis"])


def _any(is_all: bool, t: Tracer, op: Any, x: Symbol) -> Symbol:
    return functions.any_of(t, x, _axes(op, x), op.attrs()["keepdim"], is_all)


def _norm(t: Tracer, op: Any, x: Symbol) -> Symbol:
    order, axes, keep = op.attrs()["porder"], _axes(op, x), op.attrs()["keepdim"]
    if math.isinf(order):
        sign = math.copysign(1, order)
        return t.reduce("max", t.apply("abs", x) * sign, axes, keep) * sign
    return functions.norm(t, x, order, axes, keep)


def _argmax(is_largest: bool, t: Tracer, op: Any, x: Symbol, axis: Any) -> Symbol:
    options = op.attrs()
    flat = t.reshape(x, (-1,)) if options["flatten"] else x
    y = functions.argmax(t, flat if is_largest else -flat, number(axis))
    if not options["keepdims"]:
        return y
    return t.reshape(y, (1,) * x.ndim) if options["flatten"] else t.unsqueeze(y, number(axis))


def _running(function: Handler, t: Tracer, op: Any, x: Any, axis: Any = None) -> Any:
    options = op.attrs()
    if options.get("exclusive") or options.get("reverse"):
        raise Unsupported("it is exclusive or reversed")
    axis = options.get("dim", options.get("axis")) if axis is None else number(axis)
    return function(t, t.reshape(x, (-1,)) if options.get("flatten") else t.lift(x), axis)


def _cummin(t: Tracer, x: Symbol, axis: int) -> list[Symbol]:
    values, indices = ordering.cummax(t, -x, axis)
    return [-values, indices]


def _kth(t: Tracer, x: Symbol, count: int, axis: int, keep: bool) -> list[Symbol]:
    last = [t.select(each, axis, -1) for each in ordering.top_k(t, x, count, axis, False)]
    return [t.unsqueeze(each, axis) for each in last] if keep else last


def _median(t: Tracer, op: Any, x: Symbol) -> list[Symbol]:
    axes, keep = sorted(axis % x.ndim for axis in _axes(op, x)), op.attrs()["keepdim"]
    others = [axis for axis in range(x.ndim) if axis not in axes]
    rows = t.reshape(t.transpose(x, (*others, *axes)), (*(x.shape[a] for a in others), -1))
    length = rows.shape[t.own_axis(rows, -1)]
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keep or a in others]
    found = ordering.top_k(t, rows, length // 2 + 1, -1, False)
    low, index = (t.select(each, -1, (length - 1) // 2) for each in found)
    middle = (low + t.select(found[0], -1, -1)) * 0.5 if op.attrs()["mode"] == "avg" else low
    return [t.reshape(middle, shape), t.reshape(index, shape)]


def _search(t: Tracer, op: Any, edges: Any, x: Any) -> Symbol:
    edges, x = t.unsqueeze(edges, -2), t.unsqueeze(x, -1)
    is_before = edges <= x if op.attrs()["right"] else edges < x
    return t.cast(t.reduce("sum", is_before, [-1], False), "int")


REDUCING: dict[str, Handler] = {
    **{name: partial(_reduction, name) for name in ("sum", "mean", "max")},
    "min": lambda t, op, x, axes: -_reduction("max", t, op, -x, axes),
    "amax": lambda t, op, x: _reduction("max", t, op, x, op.attrs()["axis"]),
    "amin": lambda t, op, x: -_reduction("max", t, op, -x, op.attrs()["axis"]),
    "prod": lambda t, op, x, axes: functions.prod(
        t, x, numbers(axes) or range(x.ndim), op.attrs()["keepdim"]
    ),
    "mean_all": lambda t, _, x: losses.reduced(t, x, "mean"),
    **{name: partial(_any, name == "all") for name in ("any", "all")},
    **{name: partial(_argmax, name == "argmax") for name in ("argmax", "argmin")},
    "logsumexp": lambda t, op, x: functions.logsumexp(t, x, _axes(op, x), op.attrs()["keepdim"]),
    "p_norm": _norm,
    "dist": lambda t, op, a, b: functions.norm(
        t, gaps := a - b, op.attrs()["p"], range(gaps.ndim), False
    ),
    "frobenius_norm": lambda t, op, x, axes: functions.norm(
        t, x, 2, numbers(axes) or range(x.ndim), op.attrs()["keep_dim"]
    ),
    "cumsum": partial(_running, ordering.cumsum),
    "cumprod": partial(_running, ordering.cumprod),
    "logcumsumexp": partial(_running, ordering.logcumsumexp),
    "cummax": partial(_running, ordering.cummax),
    "cummin": partial(_running, _cummin),
    "topk": lambda t, op, x, count: ordering.top_k(
        t, x, int(number(count)), op.attrs()["axis"], op.attrs()["largest"]
    ),
    "argsort": lambda t, op, x: ordering.top_k(
        t, t.lift(x), None, op.attrs()["axis"], op.attrs()["descending"]
    ),
    "kthvalue": with_attributes(_kth, "k", "axis", "keepdim"),
    "median": _median,
    "searchsorted": _search,
}
