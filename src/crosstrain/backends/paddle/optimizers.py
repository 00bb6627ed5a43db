"""The optimizers, on Paddle's in-place kernels.

`paddle.optimizer` is not used: it rounds its coefficients to float32, which float64 parity would
see, and it keeps its state under names from a global counter.
"""

import paddle

from crosstrain.backends.forward import Value
from crosstrain.backends.protocol import Group, Update, corrected_rate_and_epsilon
from crosstrain.study.optimizers import Adam, AdamW, Sgd


class Optimizers:
    def __init__(self, groups: tuple[Group, ...], variables: dict[str, Value]) -> None:
        self.groups = groups
        self.variables = variables
        self.slots = {
            f"{name}:{slot}": paddle.zeros_like(variables[name])
            for group in groups
            for name in group.tensors
            for slot in group.slots
        }

    @paddle.no_grad()
    def apply(self, gradients: dict[str, Value], update: Update) -> None:
        for group, rate in zip(self.groups, update.rates, strict=True):
            if isinstance(group.optimizer, Sgd):
                for name in group.tensors:
                    self._sgd(group.optimizer, name, gradients[name], rate)
            elif group.tensors:
                self._adam(group.optimizer, {n: gradients[n] for n in group.tensors}, rate, update)

    def _adam(
        self, adam: Adam | AdamW, gradients: dict[str, Value], rate: float, update: Update
    ) -> None:
        corrected_rate, epsilon = corrected_rate_and_epsilon(adam, rate, update.number)
        dtype = next(iter(gradients.values())).dtype
        lr = paddle.full([1], corrected_rate, dtype)
        powers = paddle.zeros([1], dtype), paddle.zeros([1], dtype)
        for name, gradient in gradients.items():
            weight = self.variables[name]
            if isinstance(adam, AdamW) and adam.weight_decay:
                weight.subtract_(weight * (rate * adam.weight_decay))
            moments = self.slots[f"{name}:m"], self.slots[f"{name}:v"]
            tensors = (weight, gradient, lr, *moments, None, *powers, None, None)
            # After the coefficients: not lazy, its row threshold, one precision, fixed powers,
            # no AMSGrad.
            options = (adam.beta1, adam.beta2, epsilon, False, 1000, False, True, False)
            paddle._C_ops.adam_(*tensors, *options)

    def _sgd(self, sgd: Sgd, name: str, gradient: Value, rate: float) -> None:
        weight = self.variables[name]
        if sgd.weight_decay:
            gradient = gradient + weight * sgd.weight_decay
        if sgd.momentum:
            gradient = self.slots[f"{name}:velocity"].scale_(sgd.momentum).add_(gradient)
        paddle._C_ops.sgd_(weight, paddle.full([1], rate, weight.dtype), gradient, None, False)
