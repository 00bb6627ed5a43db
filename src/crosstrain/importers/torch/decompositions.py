"""PyTorch's own forms of the operators that `ops.py` lacks, in terms of simpler ones."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from crosstrain.graph.symbols import Unsupported


def decomposed(op: Any, args: Any, kwargs: Any) -> tuple[Any, list[int]]:
    """Give a graph of the operator, and which of its arguments' leaves are that graph's inputs.

    The arguments' tensors only lend their shapes and types.
    """
    leaves, structure = tree_flatten((args, kwargs))
    places = [n for n, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
    for place in places:
        x = leaves[place]
        leaves[place] = tuple(x.shape), torch.float64 if x.is_floating_point() else x.dtype
    try:
        # The types tell 1 from 1.0 and True.
        kinds = tuple(map(type, leaves))
        return _traced(op, structure, tuple(leaves), tuple(places), kinds), places
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported from error


@cache
def _traced(op: Any, structure: Any, leaves: Any, places: Any, _kinds: object) -> Any:
    def call(*xs: Any) -> Any:
        given = dict(zip(places, xs, strict=True))
        args, kwargs = tree_unflatten([given.get(n, e) for n, e in enumerate(leaves)], structure)
        return _decomposition(op, args, kwargs)(*args, **kwargs)

    with FakeTensorMode(allow_non_fake_inputs=True):
        stand_ins = [torch.empty(leaves[n][0], dtype=leaves[n][1]) for n in places]
    return make_fx(call, tracing_mode="fake", _allow_non_fake_inputs=True)(*stand_ins)


def _decomposition(op: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
    if op._schema.is_mutable:
        name = op._schema.name.removesuffix("_")
        overload = torch._C._jit_resolve_packet(name, *args, **kwargs)
        op = getattr(getattr(torch.ops.aten, name.partition("::")[2]), overload)
    # Autograd differentiates this one itself, so its gradient is the original's at every kink.
    if op._can_decompose():
        return op.decompose
    if op not in decomposition_table:
        raise Unsupported
    return decomposition_table[op]
