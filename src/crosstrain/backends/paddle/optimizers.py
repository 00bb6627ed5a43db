"""The optimizers, on Paddle's in-place kernels.

`paddle.optimizer` is not used: it rounds its coefficients to float32, which float64 parity would
see, and it keeps its state under names from a global counter.
"""

import paddle
from paddle import _C_ops as ops

from crosstrain.backends.api import Group, Update, corrected_rate_and_epsilon
from crosstrain.backends.forward import Value
from crosstrain.study.optimizers import Adam, AdamW, Sgd


class Optimizers:
    def __init__(
        self,
        groups: tuple[Group, ...],
        variables: dict[str, Value],
        slots: dict[str, Value] | None = None,
    ) -> None:
        """Given `slots`, it updates one thread's views of another optimizer's tensors."""
        self.groups = groups
        self.variables = variables
        self._merged = slots is not None
        self.slots = slots or {
            f"{name}:{slot}": paddle.zeros_like(variables[name])
            for group in groups
            for name in group.tensors
            for slot in group.slots
            if name in variables
        }

    @paddle.no_grad()
    def apply(self, gradients: dict[str, Value], update: Update) -> None:
        for group, rate in zip(self.groups, update.rates, strict=True):
            own = {name: gradients[name] for name in group.tensors if name in self.variables}
            if isinstance(group.optimizer, Sgd):
                for name, gradient in own.items():
                    self._sgd(group.optimizer, name, gradient, rate)
            elif own:
                self._adam(group.optimizer, own, rate, update)

    def _adam(
        self, adam: Adam | AdamW, gradients: dict[str, Value], rate: float, update: Update
    ) -> None:
        corrected_rate, epsilon = corrected_rate_and_epsilon(adam, rate, update.number)
        weights = [self.variables[name] for name in gradients]
        first, second = ([self.slots[f"{name}:{slot}"] for name in gradients] for slot in "mv")
        lr = _scalar(corrected_rate, weights[0])
        powers = _scalar(0, weights[0]), _scalar(0, weights[0])
        if isinstance(adam, AdamW) and adam.weight_decay:
            for weight in weights:
                ops.sgd_(weight, _scalar(rate * adam.weight_decay, weight), weight, None, False)
        # The flags that end both calls: one precision, fixed powers, no AMSGrad.
        coefficients, flags = (adam.beta1, adam.beta2, epsilon), (False, True, False)
        if self._merged:
            # On the CPU only this kernel is vectorised, and eight times as quick.
            rates, *fixed = ([each] * len(weights) for each in (lr, *powers))
            lists = (weights, list(gradients.values()), rates, first, second, None, *fixed, None)
            ops.merged_adam_(*lists, *coefficients, *flags)
            return
        for weight, gradient, m, v in zip(weights, gradients.values(), first, second, strict=True):
            tensors = (weight, gradient, lr, m, v, None, *powers, None, None)
            # Not lazy, and the row threshold for that.
            ops.adam_(*tensors, *coefficients, False, 1000, *flags)

    def _sgd(self, sgd: Sgd, name: str, gradient: Value, rate: float) -> None:
        weight = self.variables[name]
        if sgd.weight_decay:
            gradient = gradient + weight * sgd.weight_decay
        if sgd.momentum:
            gradient = self.slots[f"{name}:velocity"].scale_(sgd.momentum).add_(gradient)
        ops.sgd_(weight, _scalar(rate, weight), gradient, None, False)


def _scalar(value: float, like: Value) -> Value:
    return ops.full([1], value, like.dtype, like.place)
