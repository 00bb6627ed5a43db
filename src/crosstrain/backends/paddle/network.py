"""A training step: gradients, reduce, apply."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import paddle

from crosstrain.backends.api import Batch, NetworkSpec, Observation, State, StepResult, Update
from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.paddle.optimizers import Optimizers
from crosstrain.backends.paddle.peers import Peers
from crosstrain.backends.paddle.stock import StockLayers
from crosstrain.backends.paddle.tuned import TunedLayers
from crosstrain.models.weights import Tensors


class Network:
    def __init__(self, spec: NetworkSpec, peers: Peers) -> None:
        self.spec = spec
        self.peers = peers
        self.layers = (TunedLayers if spec.preset == "tuned" else StockLayers)(spec, peers)
        self.optimizers = Optimizers(spec.groups, self.layers.variables)

    @property
    def tuning(self) -> tuple[str, ...]:
        return ()

    def train(self, batch: Batch, update: Update) -> Callable[[], StepResult]:
        figures, gradients = self.reduce(*self.gradients(batch, update.loss_scale), update)
        overflowed = self.spec.precision == "mixed_float16" and not all(
            paddle.stack(
                [paddle.isfinite(gradient).all() for gradient in gradients.values()]
            ).numpy()
        )
        if not overflowed:
            self.optimizers.apply(gradients, update)

        def result() -> StepResult:
            loss, correct, stop, l2_loss = figures.numpy().tolist()
            return StepResult(loss + l2_loss, l2_loss, round(correct), stop > 0, overflowed)

        return result

    def observe(self, batch: Batch, loss_scale: float = 1.0) -> Observation:
        outputs: dict[str, Value] = {}
        local = self.gradients(batch, loss_scale, outputs)
        figures, gradients = self.reduce(*local, Update((), 1, loss_scale))
        return Observation(
            float(figures[0] + figures[3]),
            {name: self.layers.unload(value) for name, value in outputs.items()},
            {name: self.layers.to_stored(name, value.numpy()) for name, value in gradients.items()},
        )

    def apply(self, gradients: Tensors, update: Update) -> None:
        native = {n: paddle.to_tensor(self.layers.to_native(n, g)) for n, g in gradients.items()}
        self.optimizers.apply(native, update)

    @paddle.no_grad()
    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.layers.unload(self.logits(self.layers.load(inputs), Pass()))

    def read_state(self) -> State:
        def read(variables: dict[str, Value]) -> Tensors:
            return {
                name: self.layers.to_stored(State.tensor_of(name), variable.numpy()).copy()
                for name, variable in variables.items()
            }

        return State(read(self.layers.variables), read(self.optimizers.slots))

    def write_state(self, state: State) -> None:
        variables = self.layers.variables | self.optimizers.slots
        for name, value in (state.weights | state.slots).items():
            variables[name].set_value(self.layers.to_native(State.tensor_of(name), value))

    def logits(self, inputs: Value, now: Pass) -> Value:
        dtype, compute_dtype = self.spec.dtype, self.spec.compute_dtype
        with nullcontext() if dtype == compute_dtype else paddle.amp.auto_cast(dtype=compute_dtype):
            x = self.layers.forward(self.spec.nodes, inputs, now)
        return x.astype(dtype)

    def gradients(
        self, batch: Batch, loss_scale: float, outputs: dict[str, Value] | None = None
    ) -> tuple[Value, list[Value]]:
        """This worker's cross-entropy and count of correct answers, and the former's gradients."""
        trainable = [self.layers.variables[name] for name in self.spec.graph.trainable]
        masks = {name: self.layers.load(mask) for name, mask in batch.masks.items()}
        now = Pass(True, masks, batch.total, batch.present, outputs)
        logits = self.logits(self.layers.load(batch.inputs), now)
        # Paddle's log_softmax clips at -64, which would cap the loss of a badly wrong answer.
        shifted = logits - logits.detach().max(1, keepdim=True)
        surprise = shifted.exp().sum(1, keepdim=True).log() - shifted
        loss = (paddle.to_tensor(batch.targets) * surprise).sum()
        correct = (logits.argmax(1) == paddle.to_tensor(batch.labels)).astype(loss.dtype).sum()
        gradients = paddle.grad([loss * loss_scale], trainable)
        return paddle.stack([loss.detach(), correct]), gradients

    @paddle.no_grad()
    def reduce(
        self, figures: Value, gradients: list[Value], update: Update
    ) -> tuple[Value, dict[str, Value]]:
        """Sum over the team, undo the loss scale, and add the L2 terms, which no share has."""
        stop = paddle.full([1], float(update.stop), figures.dtype)
        figures, *gradients = self.peers.sum([paddle.concat([figures, stop]), *gradients])
        if update.loss_scale != 1:
            gradients = [gradient * (1 / update.loss_scale) for gradient in gradients]
        named = dict(zip(self.spec.graph.trainable, gradients, strict=True))
        l2_loss = paddle.zeros([1], figures.dtype)
        for name, l2 in self.spec.graph.penalties.items():
            weight = self.layers.variables[name]
            flat = weight.reshape([1, -1])
            l2_loss += paddle.matmul(flat, flat, transpose_y=True).reshape([1]) * l2
            if name in named:
                named[name] = named[name] + weight * (2 * l2)
        return paddle.concat([figures, l2_loss]), named
