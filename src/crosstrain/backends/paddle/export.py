"""An inference model: model.json and model.pdiparams."""

from pathlib import Path

import numpy as np
import paddle

from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.paddle.network import Network
from crosstrain.backends.serving import InputSpec


def save(network: Network, input_spec: InputSpec, folder: Path) -> None:
    # Traced as it runs: left alone, Paddle would rewrite the source of all that this calls.
    @paddle.jit.not_to_static
    def serve(inputs: Value) -> tuple[Value, Value]:
        x = inputs.astype("float32") / input_spec.divisor
        x = (x - paddle.assign(input_spec.mean)) / paddle.assign(input_spec.std)
        if len(input_spec.shape) == 3:
            x = x.transpose([0, 3, 1, 2])
        if input_spec.resizing:
            rows, columns = map(paddle.assign, input_spec.resizing)
            x = paddle.matmul(rows, paddle.matmul(x, columns, transpose_y=True))
        logits = network.logits(x, Pass())
        return logits, paddle.nn.functional.softmax(logits)

    class Served(paddle.nn.Layer):
        def forward(self, inputs: Value) -> tuple[Value, Value]:
            return serve(inputs)

    layer = Served()
    for number, variable in enumerate(network.layers.variables.values()):
        layer.add_parameter(f"tensor{number}", variable)
    layer.eval()
    inputs = paddle.static.InputSpec([None, *input_spec.shape], input_spec.dtype, "inputs")
    paddle.jit.save(layer, str(folder / "model"), [inputs])


def load_and_run(folder: Path, examples: np.ndarray) -> np.ndarray:
    return paddle.jit.load(str(folder / "model"))(paddle.to_tensor(examples))[0].numpy()
