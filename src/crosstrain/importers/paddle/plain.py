"""A plain training loop round a user's own Paddle model, to time it beside its import."""

from collections.abc import Callable, Collection

import paddle

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.backends.program import Values
from crosstrain.importers.paddle.importer import Original
from crosstrain.study.optimizers import Optimizer, Rmsprop, Sgd


class Loop:
    def __init__(self, original: Original, spec: NetworkSpec, learning: Collection[str]) -> None:
        self._model = original.model
        for name, each in self._model.named_parameters():
            each.stop_gradient = name not in learning

    def set_mode(self, training: bool) -> None:
        if self._model.training != training:
            self._model.train() if training else self._model.eval()

    def trainer(
        self,
        optimizer: Optimizer,
        state: Values,
        trainable: Collection[str],
        loss: Callable[[Values, Values], Value],
    ) -> Callable[[Values], Value]:
        added = {name: paddle.create_parameter(state[name].shape, "float32") for name in trainable}
        for name, each in added.items():
            each.set_value(state[name])
        tensors = [each for each in self._model.parameters() if not each.stop_gradient]
        options = {"learning_rate": 0.0, "parameters": [*tensors, *added.values()]}
        if optimizer.clip_norm:
            options["grad_clip"] = paddle.nn.ClipGradByGlobalNorm(optimizer.clip_norm)
        if isinstance(optimizer, Rmsprop):
            options["weight_decay"] = optimizer.weight_decay or None
            own = paddle.optimizer.RMSProp(
                rho=optimizer.rho, momentum=optimizer.momentum, **options
            )
        elif not isinstance(optimizer, Sgd):
            own = paddle.optimizer.AdamW(weight_decay=optimizer.decay, **options)
        elif optimizer.momentum:
            decay = optimizer.weight_decay or None
            own = paddle.optimizer.Momentum(
                momentum=optimizer.momentum,
                use_nesterov=optimizer.nesterov,
                weight_decay=decay,
                **options,
            )
        else:
            own = paddle.optimizer.SGD(weight_decay=optimizer.weight_decay or None, **options)

        def step(arrays: Values) -> Value:
            (value := loss(state | added, arrays)).backward()
            own.step()
            own.clear_grad()
            return value.detach()

        return step

    def predictor(self, outputs: Callable[[Values], Value]) -> Callable[[Values], Value]:
        return paddle.no_grad()(outputs)
