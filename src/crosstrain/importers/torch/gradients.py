"""Watch a PyTorch model's gradient hooks, and its `autograd.Function`s."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from crosstrain.importers.proof.gradients import GradientWatch

_REGISTERING = {
    torch.Tensor: ("register_hook", "register_post_accumulate_grad_hook"),
    torch.nn.Module: (
        "register_backward_hook",
        "register_full_backward_hook",
        "register_full_backward_pre_hook",
    ),
}
Exactly = Callable[[], AbstractContextManager[None]]


@contextmanager
def watching_hooks(watch: GradientWatch) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, methods in _REGISTERING.items():
            for method in methods:
                stack.enter_context(watch.watching(owner, method))
        yield


@contextmanager
def noting_functions(watch: GradientWatch, exactly: Exactly) -> Iterator[None]:
    """Note the `autograd.Function`s that run. `exactly` makes them compute in float64."""
    with ExitStack() as stack:
        for function in _subclasses(torch.autograd.Function):
            if not function.__module__.startswith("torch."):
                noting = staticmethod(_noting(function, watch, exactly))
                stack.enter_context(patch.object(function, "forward", noting))
        yield


def _subclasses(base: Any) -> list[Any]:
    """List each subclass after its own subclasses, so that none inherits a patched method."""
    return [each for own in base.__subclasses__() for each in (*_subclasses(own), own)]


def _noting(function: Any, watch: GradientWatch, exactly: Exactly) -> Callable[..., Any]:
    forward = function.forward
    takes_context = function.setup_context is torch.autograd.Function.setup_context

    @wraps(forward)
    def noting(*given: Any) -> Any:
        args = given[takes_context:]
        places = [n for n, x in enumerate(args) if getattr(x, "requires_grad", False)]

        def differentiate(arrays: list[np.ndarray], weight: Any, by_hand: bool) -> list[np.ndarray]:
            xs = [torch.tensor(each, requires_grad=True) for each in arrays]
            own = dict(zip(places, xs, strict=True))
            inputs = [own[n].clone() if n in own else x for n, x in enumerate(args)]
            context = [MagicMock()] if takes_context else []
            with exactly():
                ys = function.apply(*inputs) if by_hand else forward(*context, *inputs)
                ys = [y for y in tree_leaves(ys) if getattr(y, "requires_grad", False)]
                if ys:
                    torch.autograd.backward(ys, [torch.tensor(weight(y.shape)) for y in ys])
            return [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in xs]

        if places:
            watch.note(
                function.backward,
                lambda: [args[n].detach().double().numpy().copy() for n in places],
                differentiate,
            )
        return forward(*given)

    return noting
