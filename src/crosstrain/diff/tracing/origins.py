"""Keep track of where each tensor of a pass comes from."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from crosstrain.diff.arrays import relative_error
from crosstrain.diff.tracing import operations
from crosstrain.diff.tracing.call import Call, leaves

if TYPE_CHECKING:
    from crosstrain.diff.model import Model


@dataclass(frozen=True)
class Origin:
    """Where a tensor comes from: the data, weights, a random draw, or none of them."""

    tensor: Any
    value: int | None = None
    has_gradient: bool = False
    weights: tuple[str, ...] = ()
    layout: str | None = None
    constants: tuple[float, ...] = ()
    redraw: Callable[[float], Any] | None = None


class Origins:
    """It holds on to each tensor, so that no other takes its id."""

    def __init__(self, model: "Model") -> None:
        self.model = model
        self._known = {id(x): Origin(x, weights=(n,), layout=n) for n, x in model.handles()}

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._known

    def add(self, origin: Origin) -> None:
        self._known[id(origin.tensor)] = origin

    def of(self, tensor: Any) -> Origin:
        return self._known.get(id(tensor)) or Origin(tensor)

    def widened(self, x: Any) -> Any:
        wide = self.model.widened(x)
        if wide is not x and id(x) in self._known:
            self._known[id(wide)] = replace(self._known[id(x)], tensor=wide)
        return wide

    def derive(self, call: Call, given: list[Origin]) -> Any:
        """Run a call that the data does not reach, and pass on what is known of its arguments."""
        weights = tuple(dict.fromkeys(name for each in given for name in each.weights))
        is_drawn = any(each.redraw for each in given)
        repeatable = self.on_copy(call) if is_drawn else call
        result = call.run()
        for number, output in enumerate(leaves(result) if weights or is_drawn else ()):
            if not self.model.is_tensor(output) or (
                id(output) in self._known and not call.is_in_place
            ):
                continue
            redraw = self.redrawing(repeatable, given, number) if is_drawn else None
            layout = self._layout(call, given, number, output) if weights else None
            constants = (
                () if is_drawn or call.op in ("getitem", "slice") else self.constants(call, given)
            )
            self._known[id(output)] = Origin(
                output, None, False, weights, layout, tuple(constants), redraw
            )
        return result

    def _layout(self, call: Call, given: list[Origin], number: int, output: Any) -> str | None:
        """Find where a result's elements come from, by running the call on their numbers."""
        model, numbering = self.model, self.model.numbering
        sources = [each for each in given if each.weights]
        alike = next(
            (e.layout for e in sources if e.layout and e.tensor.shape == output.shape), None
        )
        if (
            call.is_in_place
            or not all(each.layout for each in sources)
            or not model.is_float(output)
        ):
            return alike
        if operations.KINDS.get(call.op) in operations.ROLES:
            return alike

        def spelled(x: Any) -> object:
            if not model.is_tensor(x):
                return x
            return self.of(x).layout or hashlib.sha256(model.array(x).tobytes()).hexdigest()

        def numbered(x: Any) -> Any:
            layout = model.is_tensor(x) and self.of(x).layout
            return model.tensor(numbering.index(layout), "float64") if layout else x

        key = f"{call.op}{list(map(spelled, call.arguments))}[{number}]"
        if key not in model.layouts:
            model.layouts[key] = alike
            # A call that does more than rearrange may refuse the numbers, or mangle them.
            with suppress(Exception):
                index = model.array(list(leaves(call.with_each(numbered).run()))[number])
                index = index.astype(numbering.dtype)
                stored = {
                    name: model.array(model.variables[name]) for name in numbering.names(index)
                }
                is_new = not (alike and np.array_equal(index, numbering.index(alike)))
                # A kernel that was scaled first, as under a weight norm, has other values.
                if is_new and (
                    call.op in operations.MOVES
                    or relative_error(model.array(output), numbering.gather(stored, index)) < 1e-2
                ):
                    model.layouts[key], numbering.derived[key] = key, index
        return model.layouts[key]

    def redrawing(self, call: Call, given: list[Origin], number: int) -> Callable[[float], Any]:
        redraws = {id(each.tensor): each.redraw for each in given if each.redraw}
        if call.is_in_place and given[0].redraw:
            redraws[id(call.args[0])] = given[0].redraw

        def redraw(quantile: float) -> Any:
            again = call.with_each(lambda x: redraws[id(x)](quantile) if id(x) in redraws else x)
            return list(leaves(self.on_copy(again).run()))[number]

        return redraw

    def constants(self, call: Call, given: list[Origin]) -> list[float]:
        is_arithmetic = operations.KINDS.get(call.op) in operations.ROLES or "pow" in call.op
        kinds = (int, float, np.floating) if is_arithmetic else (float, np.floating)
        plain = [
            float(x) for x in call.arguments if isinstance(x, kinds) and not isinstance(x, bool)
        ]
        fixed = (e.tensor for e in given if e.value is None and not e.weights and not e.redraw)
        scalars = (self.scalar(x) for x in fixed if is_arithmetic or self.model.is_float(x))
        inherited = [number for each in given for number in each.constants]
        return [*plain, *(each for each in scalars if each is not None), *inherited]

    def scalar(self, tensor: Any) -> float | None:
        values = self.model.array(tensor)
        return float(values.flat[0]) if values.size and (values == values.flat[0]).all() else None

    def on_copy(self, call: Call) -> Call:
        if not (call.is_in_place and call.args and self.model.is_tensor(call.args[0])):
            return call
        return replace(call, args=(self.model.copy(call.args[0]), *call.args[1:]))
