"""The optimizers, on TensorFlow's fused kernels.

Keras's are not used: its Adam adds epsilon before the bias correction, and its momentum keeps the
learning rate inside the velocity.
"""

import numpy as np
import tensorflow as tf

from crosstrain.backends.api import Group, Update, corrected_rate_and_epsilon
from crosstrain.backends.forward import Value
from crosstrain.study.optimizers import AdamW, Sgd


class Optimizers:
    def __init__(self, groups: tuple[Group, ...], variables: dict[str, tf.Variable]) -> None:
        self.groups = groups
        self.variables = variables
        self.slots = {
            f"{name}:{slot}": tf.Variable(tf.zeros_like(variables[name]), trainable=False)
            for group in groups
            for name in group.tensors
            for slot in group.slots
        }

    def coefficients(self, update: Update) -> np.ndarray:
        """What changes from step to step, as one row for each group, to feed to `apply`."""
        rows = [
            (rate, 0.0, 0.0)
            if isinstance(optimizer := group.optimizer, Sgd)
            else (rate, *corrected_rate_and_epsilon(optimizer, rate, update.number))
            for group, rate in zip(self.groups, update.rates, strict=True)
        ]
        return np.reshape(rows, (-1, 3))

    def apply(self, gradients: dict[str, Value], coefficients: Value) -> None:
        for row, group in enumerate(self.groups):
            rate, corrected_rate, epsilon = tf.unstack(coefficients[row], 3)
            for name in group.tensors:
                if isinstance(group.optimizer, Sgd):
                    self._sgd(group.optimizer, name, gradients[name], rate)
                    continue
                weight, adam = self.variables[name], group.optimizer
                if isinstance(adam, AdamW) and adam.weight_decay:
                    weight.assign_sub(rate * adam.weight_decay * weight)
                zero = tf.zeros_like(rate)
                tf.raw_ops.ResourceApplyAdam(
                    var=weight.handle,
                    m=self.slots[f"{name}:m"].handle,
                    v=self.slots[f"{name}:v"].handle,
                    beta1_power=zero,
                    beta2_power=zero,
                    lr=corrected_rate,
                    beta1=tf.constant(adam.beta1, rate.dtype),
                    beta2=tf.constant(adam.beta2, rate.dtype),
                    epsilon=epsilon,
                    grad=gradients[name],
                )

    def _sgd(self, sgd: Sgd, name: str, gradient: Value, rate: Value) -> None:
        weight = self.variables[name]
        if sgd.weight_decay:
            gradient += sgd.weight_decay * weight
        if sgd.momentum:
            tf.raw_ops.ResourceApplyMomentum(
                var=weight.handle,
                accum=self.slots[f"{name}:velocity"].handle,
                lr=rate,
                grad=gradient,
                momentum=tf.constant(sgd.momentum, rate.dtype),
            )
        else:
            tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=rate, delta=gradient)
