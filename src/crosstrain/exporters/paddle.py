"""An inference model: model.json and model.pdiparams."""

from pathlib import Path

import numpy as np
import paddle
from paddle.jit.dy2static.convert_operators import convert_load

from crosstrain.backends.api import Value
from crosstrain.backends.network import GraphNetwork
from crosstrain.exporters.signature import Names


def save(network: GraphNetwork, inputs: Names, outputs: list[str], folder: Path) -> None:
    sources = [network.graph.inputs[role] for role in inputs]
    specs = [
        paddle.static.InputSpec([None, *each.shape[1:]], network.ops.dtype(each.dtype), name)
        for each, name in zip(sources, inputs.values(), strict=True)
    ]

    # Traced as it runs: left alone, Paddle would rewrite the source of all that this calls.
    @paddle.jit.not_to_static
    def serve(*xs: Value) -> tuple[Value, ...]:
        # A loaded model checks no input against its spec, but a join checks both type and size.
        given = {
            role: paddle._C_ops.concat([x, paddle.zeros([1, *spec.shape[1:]], spec.dtype)], 0)[:-1]
            for role, x, spec in zip(inputs, xs, specs, strict=True)
        }
        # Arithmetic on parameters alone would crash the trace, unless they are its own values.
        weights = {name: convert_load(each) for name, each in parameters.items()}
        (results,), _ = network.evaluation(*outputs)(weights, [given])
        return tuple(results.values())

    class Served(paddle.nn.Layer):
        def forward(self, xs: list[Value]) -> tuple[Value, ...]:
            return serve(*xs)

    layer, parameters = Served(), {}
    for number, (name, variable) in enumerate(network.state.items()):
        parameters[name] = layer.create_parameter(variable.shape, dtype=variable.dtype)
        parameters[name].set_value(variable)
        layer.add_parameter(f"tensor{number}", parameters[name])
    layer.eval()
    paddle.jit.save(layer, str(folder / "model"), [specs])


def load_and_run(folder: Path, outputs: list[str], *examples: np.ndarray) -> list[np.ndarray]:
    results = paddle.jit.load(str(folder / "model"))(*map(paddle.to_tensor, examples))
    return [each.numpy() for each in paddle.utils.flatten(results)]
