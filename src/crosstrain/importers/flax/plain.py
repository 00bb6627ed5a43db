"""A plain training loop round a user's own Flax model, to time it beside its import."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.backends.program import Values
from crosstrain.importers.flax.importer import Original
from crosstrain.study.optimizers import Optimizer, Rmsprop, Sgd


class Loop:
    def __init__(self, original: Original, spec: NetworkSpec, learning: Collection[str]) -> None:
        self._model, own = original.flax, original.flax.variables
        self._learning = [x for name, x in own.items() if name in learning]
        self._others = [x for name, x in own.items() if name not in learning]
        self._others += self._model.generators

    def set_mode(self, training: bool) -> None:
        """The mode goes with each call."""

    def trainer(
        self,
        optimizer: Optimizer,
        state: Values,
        trainable: Collection[str],
        loss: Callable[[Values, Values], Value],
    ) -> Callable[[Values], Value]:
        def forward(weights: Any, others: list[Value], arrays: Values) -> tuple[Value, Any]:
            with self._model.lent():
                _fill([*self._learning, *self._others], [*weights[0], *others])
                return loss(state | weights[1], arrays), _values(self._others)

        @jax.jit(donate_argnums=(0, 1, 2))
        def update(weights: Any, others: list[Value], slots: Any, arrays: Values) -> Any:
            differentiated = jax.value_and_grad(forward, has_aux=True)
            (value, others), gradients = differentiated(weights, others, arrays)
            changes, slots = own.update(gradients, slots, weights)
            return value, optax.apply_updates(weights, changes), others, slots

        weights = _values(self._learning), {name: state[name] for name in trainable}
        own = _optimizer(optimizer)
        # The step takes over its state's memory, and the predictor still reads the model's.
        held = jax.tree.map(jnp.copy, [weights, _values(self._others), own.init(weights)])

        def step(arrays: Values) -> Value:
            value, *held[:] = update(*held, arrays)
            return value

        return step

    def predictor(self, outputs: Callable[[Values], Value]) -> Callable[[Values], Value]:
        variables = [*self._learning, *self._others]

        @jax.jit
        def predict(values: list[Value], arrays: Values) -> Value:
            with self._model.lent():
                _fill(variables, values)
                return outputs(arrays)

        return lambda arrays: predict(_values(variables), arrays)


def _values(variables: list[Any]) -> list[Value]:
    return [each.get_raw_value() for each in variables]


def _fill(variables: list[Any], values: list[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set_raw_value(value)


def _optimizer(chosen: Optimizer) -> Any:
    """The rate is 0, and is part of the state so that XLA cannot drop the step."""

    def made(rate: Value) -> Any:
        clipping = [optax.clip_by_global_norm(chosen.clip_norm)] if chosen.clip_norm else []
        if not isinstance(chosen, Sgd | Rmsprop):
            return optax.chain(*clipping, optax.adamw(rate, weight_decay=chosen.decay))
        decay = [optax.add_decayed_weights(chosen.weight_decay)] if chosen.weight_decay else []
        if isinstance(chosen, Sgd):
            own = optax.sgd(rate, chosen.momentum or None, chosen.nesterov)
        else:
            own = optax.rmsprop(rate, chosen.rho, chosen.epsilon, momentum=chosen.momentum or None)
        return optax.chain(*clipping, *decay, own)

    return optax.inject_hyperparams(made)(0.0)
