"""A plain training loop round a user's own Keras model, to time it beside its import."""

from collections.abc import Callable, Collection

import keras
import tensorflow as tf

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.backends.program import Values
from crosstrain.importers.keras.importer import Original, named_weights
from crosstrain.study.optimizers import Optimizer, Rmsprop, Sgd


class Loop:
    def __init__(self, original: Original, spec: NetworkSpec, learning: Collection[str]) -> None:
        self._model = original.model
        self._learning = [x for name, x in named_weights(self._model).items() if name in learning]

    def set_mode(self, training: bool) -> None:
        """Keras takes the mode with each call."""

    def trainer(
        self,
        optimizer: Optimizer,
        state: Values,
        trainable: Collection[str],
        loss: Callable[[Values, Values], Value],
    ) -> Callable[[Values], Value]:
        added = {name: keras.Variable(state[name].numpy()) for name in trainable}
        variables = [*self._learning, *added.values()]
        decay = getattr(optimizer, "weight_decay", None) or None
        options = {"weight_decay": decay, "global_clipnorm": optimizer.clip_norm}
        if isinstance(optimizer, Sgd):
            own = keras.optimizers.SGD(0.0, optimizer.momentum, optimizer.nesterov, **options)
        elif isinstance(optimizer, Rmsprop):
            own = keras.optimizers.RMSprop(0.0, optimizer.rho, optimizer.momentum, **options)
        else:
            own = keras.optimizers.Adam(0.0, **options)
        own.build(variables)
        held = state | {name: each.value for name, each in added.items()}

        def step(arrays: Values) -> Value:
            with tf.GradientTape() as tape:
                value = loss(held, arrays) + sum(self._model.losses)
            own.apply(tape.gradient(value, [each.value for each in variables]), variables)
            return value

        return tf.function(step, autograph=False)

    def predictor(self, outputs: Callable[[Values], Value]) -> Callable[[Values], Value]:
        return tf.function(lambda arrays: outputs(arrays), autograph=False)
