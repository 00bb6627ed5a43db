"""Carry `x[mask]`, whose length depends on the data, as far as the sum or mean that ends it.

The graph keeps every row, and leaves out those that the mask rejects when it reduces them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from crosstrain.graph import losses
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.torch.losses import LOSSES
from crosstrain.importers.tracer import Tracer

_ADVICE = "its length depends on the data; multiply by the mask, and divide by the mask's sum"


class Selections:
    def __init__(self, tracer: Tracer) -> None:
        self._t = tracer
        self._masks: dict[str, Symbol] = {}
        """The flat mask behind each length that PyTorch does not know, by that length's name."""

    def applies(self, operation: str, node: Any, given: list[Any]) -> bool:
        is_mask = (
            operation == "index" and len(given[1]) == 1 and self._t.dtype(given[1][0]) == "bool"
        )
        return is_mask or operation == "masked_select" or any(map(_unknown, _values(node.args)))

    def result(
        self, operation: str, node: Any, given: list[Any], handler: Callable[..., Any]
    ) -> Any:
        """`handler` takes a stand-in for the result, and then the operator's arguments."""
        t, made = self._t, node.meta["val"]
        selected = next(filter(_unknown, _values(node.args)), None)
        if selected is None:
            return self._select(made, given[0], tree_leaves(given[1])[0])
        mask = self._masks.get(str(selected.shape[0]))
        if mask is None or _unknown(selected) != [0]:
            raise Unsupported(_ADVICE)
        count = losses.reduced(t, mask, "sum")
        if operation == "sym_size":
            return count if given[1] == 0 else selected.shape[given[1]]
        first = tree_leaves(made)[0]
        has_rows = _unknown(first) == [0] and str(first.shape[0]) in self._masks
        if has_rows and not _is_along_rows(node, given):
            whole = tree_map(
                lambda x: torch.empty(mask.shape + x.shape[1:], dtype=x.dtype, device="meta"), made
            )
            return handler(whole, *given)
        names = [each.name for each in node.target._schema.arguments]
        if "ignore_index" in names:
            is_kept = t.reshape(mask, (-1, *[1] * (given[1].ndim - 1)))
            labels = t.where(is_kept, given[1], given[names.index("ignore_index")])
            if t.dtype(labels) != "float":
                return handler(made, given[0], labels, *given[2:])
        elif operation in LOSSES:
            at = names.index("reduction")
            terms = handler(made, *given[:at], 0, *given[at + 1 :])
            return self._reduced(terms, mask, count, "mean" if given[at] == 1 else "sum")
        elif operation in ("sum", "mean") and not made.ndim:
            return self._reduced(given[0], mask, count, operation)
        raise Unsupported(_ADVICE)

    def _select(self, made: Any, x: Any, mask: Any) -> Symbol:
        t = self._t
        if _unknown(made) != [0] or (made.ndim == 1 and x.shape != mask.shape):
            raise Unsupported(_ADVICE)
        self._masks[str(made.shape[0])] = flat = t.reshape(mask, (-1,))
        rows = t.reshape(x, (-1, *made.shape[1:]))
        # The rows that are left out must do no harm meanwhile, as a NaN or an unknown id would.
        harmless = 1.0 if t.dtype(x) == "float" else 0
        return t.cast(t.where(_like(t, flat, rows), rows, harmless), t.dtype(x))

    def _reduced(self, x: Symbol, mask: Symbol, count: Symbol, how: str) -> Symbol:
        t = self._t
        total = losses.reduced(t, t.where(_like(t, mask, x), x, 0.0), "sum")
        return total / (count * t.count(x, range(1, x.ndim))) if how == "mean" else total


def _like(t: Tracer, mask: Symbol, x: Symbol) -> Symbol:
    return t.reshape(mask, (-1, *[1] * (x.ndim - 1)))


def _is_along_rows(node: Any, given: list[Any]) -> bool:
    pairs = zip(node.target._schema.arguments, given, strict=True)
    rank = _values(node.args)[0].ndim
    return any(
        each.name == "dim" and value in (0, -rank) for each, value in pairs
    ) and "squeeze" not in str(node.target)


def _values(args: Any) -> list[Any]:
    values = (each.meta.get("val") for each in tree_leaves(args) if hasattr(each, "meta"))
    return [each for each in values if isinstance(each, torch.Tensor)]


def _unknown(value: Any) -> list[int]:
    return [axis for axis, n in enumerate(getattr(value, "shape", ())) if not isinstance(n, int)]
