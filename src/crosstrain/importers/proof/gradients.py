"""Find the hooks and hand-written backward passes that change a gradient. A trace holds neither."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import wraps
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np

from crosstrain.graph.operations import Shape
from crosstrain.importers import user_code

Differentiate = Callable[[list[np.ndarray], Callable[[Shape], np.ndarray], bool], list[np.ndarray]]
"""Gradients from a function's inputs, a cotangent maker, and whether to use its own backward."""
COTANGENT_SIZES = (1e-6, 1e6)
# Clamps and straight-through estimators part from the true gradient only far from zero.
_INPUT_SIZES = (1 / 64, 1, 8, 4096)
_TOLERANCE = 1e-6


@dataclass
class GradientWatch:
    as_array: Callable[[object], np.ndarray | None]
    has_hooks: bool = False
    _changing: dict[Any, None] = field(default_factory=dict)
    _functions: dict[str, tuple[Any, list[np.ndarray], Differentiate]] = field(default_factory=dict)

    def watching(self, owner: object, method: str) -> AbstractContextManager[object]:
        """Watch each hook that is registered through this method meanwhile."""
        real = getattr(owner, method)

        def register(target: object, hook: Callable[..., Any], *given: Any, **named: Any) -> Any:
            return real(target, self._watched(hook), *given, **named)

        return patch.object(owner, method, register)

    def note(
        self, function: Any, inputs: Callable[[], list[np.ndarray]], differentiate: Differentiate
    ) -> None:
        """Keep the first call of a function with a backward pass of its own."""
        place = user_code.place_of_code(function)
        file = getattr(getattr(function, "__code__", None), "co_filename", "")
        if place not in self._functions and user_code.is_model_code(file):
            self._functions[place] = function, inputs(), differentiate

    def refusals(self) -> Iterator[user_code.Refusal]:
        for hook in self._changing:
            yield "a hook that changes a gradient", user_code.place_of_code(hook)
        for place, (function, inputs, differentiate) in list(self._functions.items()):
            if _differs_from_autodiff(inputs, differentiate):
                cause = "a hand-written backward pass that is not the gradient of its forward pass"
                yield f"{function.__qualname__}: {cause}", place

    def _watched(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(hook)
        def watched(*given: Any) -> Any:
            self.has_hooks = True
            before = [each.copy() for each in self._arrays(given)]
            result = hook(*given)
            # A module's hook is given the module, and then the gradients that it may replace.
            replaced = self._arrays(given[len(given) > 1 :][:1]) if result is not None else []
            pairs = (
                *zip(before, self._arrays(given), strict=False),
                *zip(replaced, self._arrays([result]), strict=False),
            )
            if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
                self._changing[hook] = None
            return result

        return watched

    def _arrays(self, values: Any) -> list[np.ndarray]:
        flat = [x for e in values for x in (e if isinstance(e, list | tuple) else [e])]
        # A hook that runs after accumulation is given the weight, and changes its `grad`.
        flat += [x.grad for x in flat if getattr(x, "is_leaf", False) and x.grad is not None]
        return [array for x in flat if (array := self.as_array(x)) is not None]


def _differs_from_autodiff(inputs: list[np.ndarray], differentiate: Differentiate) -> bool:
    random = np.random.default_rng(0)
    noise = [random.standard_normal(x.shape) for x in inputs]
    trials = [inputs, *([np.asarray(size * x) for x in noise] for size in _INPUT_SIZES)]
    for arrays, size in product(trials, COTANGENT_SIZES):

        def cotangent(shape: Shape, size: float = size) -> np.ndarray:
            return np.asarray(size * np.random.default_rng(1).standard_normal(tuple(shape)))

        try:
            own, true = (differentiate(arrays, cotangent, by_hand) for by_hand in (True, False))
        except Exception:  # It cannot be shown to be right on its real inputs, or takes no others.
            if arrays is inputs:
                return True
            continue
        for a, b in zip(own, true, strict=True):
            known = np.isfinite(a) & np.isfinite(b)
            scale = max(float(np.linalg.norm(b[known])), size)
            if np.linalg.norm(a[known] - b[known]) > _TOLERANCE * scale:
                return True
    return False
