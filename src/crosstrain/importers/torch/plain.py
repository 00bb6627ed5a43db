"""A plain training loop round a user's own PyTorch model, to time it beside its import."""

from collections.abc import Callable, Collection

import torch

from crosstrain.backends.api import NetworkSpec, Value
from crosstrain.backends.program import Values
from crosstrain.importers.torch.importer import Original
from crosstrain.study.optimizers import Optimizer, Rmsprop, Sgd


class Loop:
    def __init__(self, original: Original, spec: NetworkSpec, learning: Collection[str]) -> None:
        device = "cuda" if spec.device == "gpu" else "cpu"
        self._model = original.model.to(device)
        torch.nn.ModuleList(original.functions.values()).to(device)
        for name, each in self._model.named_parameters():
            each.requires_grad_(name in learning)

    def set_mode(self, training: bool) -> None:
        if self._model.training != training:
            self._model.train(training)

    def trainer(
        self,
        optimizer: Optimizer,
        state: Values,
        trainable: Collection[str],
        loss: Callable[[Values, Values], Value],
    ) -> Callable[[Values], Value]:
        tensors = [each for each in self._model.parameters() if each.requires_grad]
        tensors += [state[name].requires_grad_() for name in trainable]
        own = _optimizer(optimizer, tensors)

        def step(arrays: Values) -> Value:
            own.zero_grad()
            (value := loss(state, arrays)).backward()
            if optimizer.clip_norm:
                torch.nn.utils.clip_grad_norm_(tensors, optimizer.clip_norm)
            own.step()
            return value.detach()

        return step

    def predictor(self, outputs: Callable[[Values], Value]) -> Callable[[Values], Value]:
        return torch.no_grad()(outputs)


def _optimizer(chosen: Optimizer, tensors: list[Value]) -> torch.optim.Optimizer:
    if isinstance(chosen, Sgd):
        nesterov = chosen.nesterov and chosen.momentum > 0
        return torch.optim.SGD(tensors, 0, chosen.momentum, 0, chosen.weight_decay, nesterov)
    if isinstance(chosen, Rmsprop):
        options = chosen.rho, chosen.epsilon, chosen.weight_decay, chosen.momentum
        return torch.optim.RMSprop(tensors, 0, *options)
    return torch.optim.AdamW(tensors, 0, weight_decay=chosen.decay)
