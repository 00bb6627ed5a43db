"""Read a Paddle program's operations into a graph, with the writes that they make in place."""

from typing import Any

import paddle

from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers.paddle.ops import OPERATORS
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer

# Their names say that they work in place, but they leave their first input as it was.
_NOT_IN_PLACE = ("share_data_", "batch_norm_", "rnn_")


class Translator:
    def __init__(
        self, tracer: Tracer, given: dict[str, Any], stored: dict[str, tuple[str, Any]]
    ) -> None:
        """Both tables are under the program's names. `stored` has the model's name and tensor."""
        self._tracer, self._given, self._stored = tracer, given, stored
        self._values = paddle.autograd.backward_utils.ValueDict()
        self._written = paddle.autograd.backward_utils.ValueDict()
        """For the result of a write in place, the value that first stood for the same tensor."""
        self._learning: set[int] = set()
        """The ids of the operations from whose results a gradient reaches a weight."""

    def __contains__(self, value: Any) -> bool:
        return self._first(value) in self._values

    def __getitem__(self, value: Any) -> Any:
        return self._values[self._first(value)]

    def read(self, op: Any, place: str, is_figure: bool) -> None:
        name = op.name().partition(".")[2]
        inputs = [self[each] if each.initialized() else None for each in op.operands_source()]
        try:
            results = self._results(op, inputs)
            results = results if isinstance(results, list) else [results]
            if self._is_without_gradient(op, is_figure) and isinstance(results[0], Symbol):
                results[0] = self._tracer.apply("stop_gradient", results[0])
            if name.endswith("_") and name not in _NOT_IN_PLACE:
                self._write(op, op.operand_source(int(name == "assign_out_")), results[0])
        except Exception as error:
            shapes = (
                tuple(y.shape) if y.is_dense_tensor_type() else ()
                for y in op.results()
                if y.initialized()
            )
            results = self._tracer.refuse(name, error, place, shapes)
        for each, result in zip(op.results(), results, strict=False):
            self._values[each] = result

    def _first(self, value: Any) -> Any:
        return self._written[value] if value in self._written else value  # noqa: SIM401

    def _results(self, op: Any, inputs: list[Any]) -> Any:
        tracer, name, options = self._tracer, op.name().partition(".")[2].rstrip("_"), op.attrs()
        if name in ("parameter", "data"):
            own = options.get("parameter_name") or options["name"]
            if own in self._stored:
                y = tracer.latest(tracer.parameter(self._stored[own][0]))
                return y if self._stored[own][1].is_floating_point() else tracer.cast(y, "int")
            if own not in self._given:
                raise Unsupported("it reads a weight that the model lacks; give it `add_parameter`")
            return self._given[own]
        if name in ("if", "while"):
            raise Unsupported(DATA_DEPENDENT)
        if op.name() in ("builtin.combine", "builtin.split"):
            return [tuple(inputs)] if name == "combine" else list(inputs[0])
        if name in ("shadow_output", "assert"):
            return []
        if name not in OPERATORS:
            raise Unsupported
        is_tensor = op.num_results() and op.result(0).is_dense_tensor_type()
        dtype = op.result(0).dtype.name.lower() if is_tensor else ""
        return tracer.computed(lambda: OPERATORS[name](tracer, op, *inputs), dtype)

    def _write(self, op: Any, target: Any, value: Any) -> None:
        first = self._written[op.result(0)] = self._first(target)
        if (own := first.get_defining_op().attrs().get("parameter_name")) in self._stored:
            name, tensor = self._stored[own]
            kept = self._tracer.carry(self._tracer.parameter(name), value)
            value = value if tensor.stop_gradient else kept
        elif own in self._given:
            raise Unsupported("it changes a tensor that is no parameter, and no buffer of numbers")
        self._values[first] = value

    def _is_without_gradient(self, op: Any, is_figure: bool) -> bool:
        """Say whether the operation ran under `no_grad`, which only its result shows."""
        if not (op.num_results() and op.result(0).initialized()):
            return False
        sources = [x for x in op.operands_source() if x.initialized() and not x.stop_gradient]
        learns = any(x.get_defining_op().id() in self._learning for x in sources)
        if not op.result(0).stop_gradient:
            self._learning.update([op.id()] if learns or op.name() == "builtin.parameter" else [])
            return False
        if is_figure:
            return bool(sources)
        is_float = op.result(0).is_dense_tensor_type() and "FLOAT" in op.result(0).dtype.name
        return learns and is_float and op.name() != "pd_op.share_data_"
