"""Run a PyTorch model in float64, with the draws of its graph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from crosstrain.importers.original import Draws
from crosstrain.importers.torch import randomness

RMS_EPSILON = torch.finfo(torch.float32).eps
"""`rms_norm` takes its type's by default, which would make it another model in float64."""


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
        if self._draw and name in randomness.NAMES:
            given = all_arguments(op, args, kwargs or {})
            given = [x.numpy(force=True) if isinstance(x, torch.Tensor) else x for x in given]
            draw = partial(self._draw, tuple(result.shape))
            values = randomness.drawn(op.__name__, draw, lambda e, x: getattr(np, e)(x), given)
            result.copy_(torch.as_tensor(values))
        return result


@contextmanager
def in_float64(draw: Draws | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stack.enter_context(patch.object(torch, "rms_norm", partial(_rms_norm, torch.rms_norm)))
        stack.enter_context(_Float64Mode(draw))
        yield


def _rms_norm(real: Any, x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    return real(x, shape, weight, RMS_EPSILON if eps is None else eps)


def all_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """List all of an operator's arguments in its schema's order, with their defaults."""
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
