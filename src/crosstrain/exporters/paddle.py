"""An inference model: model.json and model.pdiparams."""

from pathlib import Path

import numpy as np
import paddle

from crosstrain.backends.api import Value
from crosstrain.backends.network import GraphNetwork
from crosstrain.graph.graph import INPUTS


def save(network: GraphNetwork, outputs: list[str], folder: Path) -> None:
    # Traced as it runs: left alone, Paddle would rewrite the source of all that this calls.
    @paddle.jit.not_to_static
    def serve(inputs: Value) -> tuple[Value, ...]:
        # A loaded model checks no input against its spec, but a join checks both type and size.
        like = paddle.zeros([1, *source.shape[1:]], dtype)
        inputs = paddle._C_ops.concat([inputs, like], 0)[:-1]
        (results,), _ = network.evaluation(*outputs)(parameters, [{INPUTS: inputs}])
        return tuple(results.values())

    class Served(paddle.nn.Layer):
        def forward(self, inputs: Value) -> tuple[Value, ...]:
            return serve(inputs)

    layer, parameters, source = Served(), {}, network.graph.inputs[INPUTS]
    for number, (name, variable) in enumerate(network.state.items()):
        parameters[name] = layer.create_parameter(variable.shape, dtype=variable.dtype)
        parameters[name].set_value(variable)
        layer.add_parameter(f"tensor{number}", parameters[name])
    layer.eval()
    shape, dtype = [None, *source.shape[1:]], network.ops.dtype(source.dtype)
    paddle.jit.save(layer, str(folder / "model"), [paddle.static.InputSpec(shape, dtype, INPUTS)])


def load_and_run(folder: Path, outputs: list[str], examples: np.ndarray) -> np.ndarray:
    results = paddle.jit.load(str(folder / "model"))(paddle.to_tensor(examples))
    return paddle.utils.flatten(results)[0].numpy()
