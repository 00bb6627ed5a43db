"""Run a PyTorch model in float64, with the draws of its graph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from crosstrain.graph import draws
from crosstrain.importers.original import Draws


def as_float64(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if value is torch.float32 else value


class _Float64Mode(TorchDispatchMode):
    """Keeps a model that casts to float32 in float64, and hands it its graph's draws."""

    def __init__(self, draw: Draws | None) -> None:
        super().__init__()
        self._draw = draw

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        result = op(*tree_map(as_float64, args), **tree_map(as_float64, kwargs or {}))
        name = op.overloadpacket.__name__.rstrip("_")
        is_write = op._schema.is_mutable and op.overloadpacket.__name__.endswith("_")
        if is_write and isinstance(args[0], torch.Tensor) and result is not args[0]:
            # It wrote to a float64 copy.
            result = args[0].copy_(result)
        if self._draw and name in ("bernoulli", "rand", "rand_like", "uniform"):
            shape, given = tuple(result.shape), all_arguments(op, args, kwargs or {})
            if name == "bernoulli":
                chances = given[0] if op.__name__ == "bernoulli.default" else given[1]
                chance = float(torch.as_tensor(chances, dtype=torch.float64).flatten()[0])
                values = draws.is_below(self._draw(shape), chance)
            else:
                values = self._draw.uniform(shape, *(given[1:3] if name == "uniform" else (0, 1)))
            result.copy_(torch.as_tensor(values))
        return result


@contextmanager
def in_float64(draw: Draws | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stack.enter_context(_Float64Mode(draw))
        yield


def all_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """List all of an operator's arguments in its schema's order, with their defaults."""
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
