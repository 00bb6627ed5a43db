"""A listener that hears all of a run's layers, typed and imported, as one model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Input, Node, Parameter
from crosstrain.graph.symbols import Symbol
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.original import Original
from crosstrain.importers.user_code import UNKNOWN_PLACE
from crosstrain.port.program import Call, Module, Path, Value
from crosstrain.port.source.listener import Listener
from crosstrain.port.source.paths import paths_of
from crosstrain.port.source.run_layers import Modules

Order = tuple[int, ...]


class Refused(CrosstrainError):
    pass


class RunListener(Listener):
    keeps_statistics = False  # The run's graph has them as constants.

    def __init__(
        self,
        spec: InputSpec,
        parameters: Mapping[str, Parameter],
        training: bool,
        resizes: frozenset[str],
    ) -> None:
        """`parameters` are under the run's names."""
        self._outer: Modules = ()
        self._turned: dict[str, tuple[Symbol, Order]] = {}
        self.paths: dict[str, Path] = {}
        """The path of each tensor that a layer has shown."""
        super().__init__("", spec, dict(parameters), training, lambda _: (), resizes)

    def parameter(self, name: str) -> Symbol:
        if (full := f"{self.name}.{name}") not in self._parameters:
            raise Refused(f'the layer {self.name} has a tensor "{name}" that the run lacks')
        return super().parameter(full)

    def is_stored(self, x: Any) -> bool:
        return isinstance(x, Symbol) and x.name in self._parameters

    def enter(self, operation: str, modules: Sequence[tuple[str, str]], line: str) -> None:
        super().enter(operation, modules, line)
        above = self._outer[-1].path if self._outer else ()
        inner = (Module((*above, *e.module.path), e.module.kind) for e in self._calls)
        self._calls = tuple(map(Call, (*self._outer, *inner)))

    def at(self, layer: str, modules: Modules) -> None:
        self.name, self._outer = layer, modules
        self.enter("layer", (), UNKNOWN_PLACE)

    def value_of(self, x: Any) -> Value:
        return self._operand(x if isinstance(x, Symbol) else np.asarray(x))

    def stand_in(self, shape: Sequence[int]) -> Symbol:
        own = Input(f"stand-in/{len(self.builder.types)}", self._symbolic(shape), "float", "mask")
        self._value(x := self._declare(own))
        return x

    def turned(self, x: Symbol, order: Order | None) -> Symbol:
        """Transpose, so that two changes of layout which undo each other leave nothing."""
        if not order:
            return x
        base, earlier = self._turned.get(x.name, (x, tuple(range(x.ndim))))
        whole = tuple(earlier[axis] for axis in order)
        if (y := self.transpose(base, whole)).name != base.name:
            self._turned[y.name] = base, whole
        return y

    def typed(self, node: Node, xs: Sequence[Any]) -> Any:
        """Hear a node of a typed layer. A parameter comes as itself."""
        above = self._outer[-1].path if self._outer else ()
        for each in (each for each in xs if isinstance(each, Parameter)):
            self.paths[each.name] = (*above, each.name.rpartition(".")[2])
        op, options = node.op, node.attributes
        xs = [
            self._declare(self._parameters.get(x.name, x))
            if isinstance(x, Input | Parameter)
            else x
            for x in xs
        ]
        if op == "constant":
            return np.asarray(options["value"])
        if op == "transpose":
            return self.turned(xs[0], options["order"])
        if op == "identity" or (op == "dropout" and not self.training):
            return xs[0]
        if op == "batch_norm_training" and not self.training:
            return self.apply("batch_norm", *xs, axis=options["axis"], epsilon=options["epsilon"])
        made = self.apply(op, *xs, **options)
        if op != "batch_norm_training":
            return made
        for old, new in zip(xs[3:], made[1:], strict=True):
            self.update(old, new)
        return made[0]

    def imported(self, original: Original, xs: Sequence[Symbol], trains: bool) -> dict[str, Any]:
        """Hear an imported layer. Unless it `trains`, it runs as in evaluation."""
        self._path_of, tensors = paths_of(original)
        above, training = self._outer[-1].path if self._outer else (), self.training
        self.paths |= {f"{self.name}.{name}": (*above, *own) for name, own in tensors.items()}
        self.training = training and trains
        results = original.trace(self, *xs)
        self.training = training
        if self.refusals:
            raise Refused(self.refusal())
        self.at(self.name, ())
        return results
