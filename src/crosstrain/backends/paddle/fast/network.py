"""A training step, with each of gradients, reduce and apply shared among the threads."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
from paddle import _C_ops as ops

from crosstrain.backends.api import (
    FEWEST_EXAMPLES,
    Batch,
    NetworkSpec,
    Observation,
    State,
    StepResult,
    Update,
    Value,
    odd_runs,
    share_of,
)
from crosstrain.backends.base import Backend, coefficients_of
from crosstrain.backends.lowering import tuning_of
from crosstrain.backends.paddle.fast.convolutions import Fourier
from crosstrain.backends.paddle.fast.kernels import product, rows, shaped, tensor
from crosstrain.backends.paddle.fast.layers import Layers, supports
from crosstrain.backends.paddle.fast.shard import Shard, load, unload
from crosstrain.backends.paddle.fast.shared_sum import SharedSum
from crosstrain.backends.threads import ThreadPool
from crosstrain.graph.graph import INPUTS, OUTPUTS, Fields
from crosstrain.models.weights import Tensors
from crosstrain.objectives.classification import Classification

_WORTH_SPLITTING = 2**16
_CACHED_VALUES = 2**20
_FEWEST_PREDICTED = 15

Portion = dict[str, slice]
"""The values of each flattened tensor that one thread sums and updates."""


def is_supported(spec: NetworkSpec) -> bool:
    graph = spec.ordered
    ends = [name for name, each in graph.inputs.items() if each.kind != "mask"] + [*graph.outputs]
    is_plain = ends == [INPUTS, OUTPUTS] and isinstance(spec.objective, Classification)
    # Its layers know vectors and images, and no other inputs.
    return is_plain and len(graph.in_shape) in (1, 3) and supports(graph)


class FastNetwork:
    def __init__(self, backend: Backend, spec: NetworkSpec) -> None:
        self.backend, self.spec = backend, spec
        self.pool = ThreadPool(spec.threads)
        self.layers = Layers(spec, spec.shard_size(self._shards(spec.share_size)))
        variables = self.layers.variables
        self._slots = {
            name: tensor(np.zeros(variables[State.tensor_of(name)].shape, spec.dtype))
            for name in spec.slots
        }
        self._portions = self._share_out(spec.graph.trainable)
        self._views = [_cut(variables | self._slots, portion) for portion in self._portions]
        self._fourier = [c for c in self.layers.convolutions if isinstance(c, Fourier)]
        self._stale = self._fourier

    @property
    def tuning(self) -> tuple[str, ...]:
        kinds = dict.fromkeys(each.description for each in self.layers.convolutions)
        fast = "a fast path of Paddle's own, with gradients written out"
        return tuning_of(self.spec, self._shards(self.spec.share_size), fast, *kinds)

    def train(self, batch: Batch, update: Update) -> Callable[[], StepResult]:
        passes = [p for part in (*batch.earlier, batch) for p in self._gradients(part, False)]
        result, gradients = self._reduce(passes, update.stop)
        self._apply(gradients, update)
        self.backend.average(self.spec, self.layers.variables | self._slots)
        return lambda: result

    def observe(self, batch: Batch, loss_scale: float = 1.0) -> Observation:
        passes = self._gradients(batch, observed=True)
        result, gradients = self._reduce(passes, stop=False)
        outputs = [shard.outputs or {} for shard, _ in passes]
        variables = self.layers.variables
        return Observation(
            result.loss,
            {name: np.concatenate([each[name] for each in outputs]) for name in outputs[0]},
            {n: g.numpy().reshape(variables[n].shape).T for n, g in gradients.items()},
        )

    def apply(self, gradients: Tensors, update: Update) -> None:
        self._apply({n: tensor(g.T, self.spec.dtype) for n, g in gradients.items()}, update)

    def predict(self, fields: Fields) -> Fields:
        return {OUTPUTS: self._logits(fields[INPUTS])}

    def _logits(self, inputs: np.ndarray) -> np.ndarray:
        self._refresh()
        graph = self.spec.ordered
        widest = max(math.prod(graph.types[node.outputs[0]].shape[1:]) for node in graph.nodes)
        at_once = max(_FEWEST_PREDICTED, _CACHED_VALUES // widest) | 1
        out_shape = self.spec.graph.out_shape

        def answer(run: slice) -> list[np.ndarray]:
            pieces = np.split(inputs[run], range(at_once, run.stop - run.start, at_once))
            return [
                unload(self.layers.run(load(p, self.spec.dtype), Shard(len(p)))[0], out_shape)
                for p in pieces
            ]

        predictions = self.pool.each(answer, self._runs(len(inputs)))
        return np.concatenate([piece for pieces in predictions for piece in pieces])

    score = predict

    def read_state(self, with_slots: bool = True) -> State:
        both = self.layers.variables, self._slots if with_slots else {}
        return State(*({n: value.numpy().T.copy() for n, value in each.items()} for each in both))

    def write_state(self, state: State) -> None:
        variables = self.layers.variables | self._slots
        for name, value in state.items():
            # In place, since the layers and the updaters hold views.
            ops.assign_out_(tensor(value.T, self.spec.dtype), variables[name])
        self._stale = self._fourier

    def _shards(self, examples: int) -> int:
        """No kernel here uses a second thread, so even a small batch is split as far as it goes."""
        return min(self.pool.size, -(-examples // FEWEST_EXAMPLES))

    def _runs(self, examples: int) -> list[slice]:
        return odd_runs(examples, self._shards(examples))

    def _share_out(self, names: tuple[str, ...]) -> list[Portion]:
        portions: list[Portion] = [{} for _ in range(self.pool.size)]
        for name in names:
            size = self.spec.graph.parameters[name].size
            count = min(self.pool.size, -(-size // _WORTH_SPLITTING))
            for index in range(count):
                portions[index][name] = share_of(size, index, count)
        return [portion for portion in portions if portion]

    def _refresh(self) -> None:
        stale, self._stale, size = self._stale, [], self.pool.size
        turns = [stale[start::size] for start in range(min(size, len(stale)))]

        def refresh(turn: list[Fourier]) -> None:
            for convolution in turn:
                convolution.refresh()

        self.pool.each(refresh, turns)

    def _gradients(self, batch: Batch, observed: bool) -> list[tuple[Shard, Value]]:
        """Each shard, with its gradients filled in, and its loss and count of correct answers."""
        self._refresh()
        objective = self.spec.objective
        assert isinstance(objective, Classification)
        runs, dtype = self._runs(len(batch)), self.spec.dtype
        shared_sum = SharedSum(len(runs), self.backend.all_reduce_many)

        def learn(number: int) -> tuple[Shard, Value]:
            own = batch.rows(runs[number])
            outputs: Tensors | None = {} if observed else None
            shard = Shard(
                len(own), shared_sum, number, own.total, own.present, own.fields, {}, outputs
            )
            targets = objective.dense_targets(own.fields) * own.present
            try:
                logits, backward = self.layers.run(load(own.inputs, dtype), shard)
                loss, gradient = _cross_entropy(logits, tensor(targets, dtype))
                backward(gradient)
            except BaseException:
                shared_sum.leave()
                raise
            correct = (
                np.count_nonzero(logits.numpy().argmax(1) == own.fields["labels"]) * own.present
            )
            return shard, tensor(np.array([loss, correct, 0]), dtype)

        return self.pool.each(learn, range(len(runs)))

    def _reduce(
        self, passes: list[tuple[Shard, Value]], stop: bool
    ) -> tuple[StepResult, dict[str, Value]]:
        """Sum over the shards and the workers, and add the L2 terms, which no share has."""
        gradients, *others = (shard.gradients for shard, _ in passes)

        def add_parts(portion: Portion) -> None:
            sums = _cut(gradients, portion)
            for other in others:
                for name, more in _cut(other, portion).items():
                    ops.add_(sums[name], more)

        if others:
            self.pool.each(add_parts, self._portions)
        wish = tensor(np.array([0, 0, stop]), self.spec.dtype)
        figures = reduce(ops.add, (figures for _, figures in passes), wish)
        figures, *sums = self.backend.all_reduce_many([figures, *gradients.values()])
        gradients = dict(zip(gradients, sums, strict=True))
        l2_loss = 0.0
        for name, l2 in self.spec.graph.penalties.items():
            weight = shaped(self.layers.variables[name], -1)
            l2_loss += l2 * float(product(weight, weight).numpy())
            if name in gradients:
                # A descent at a negative rate adds a multiple in one pass.
                rate = tensor(np.array([-2 * l2]), self.spec.dtype)
                ops.sgd_(shaped(gradients[name], -1), rate, weight, None, False)
        loss, correct, stops = figures.numpy().tolist()
        return StepResult(loss + l2_loss, l2_loss, (correct,), stops > 0), gradients

    def _apply(self, gradients: dict[str, Value], update: Update) -> None:
        numbers = coefficients_of(self.spec.groups, update)
        if limit := self.spec.clip_norm:
            flat = [shaped(gradient, -1) for gradient in gradients.values()]
            norm = math.sqrt(sum(float(product(each, each).numpy()) for each in flat))
            factor = tensor(np.array([limit / max(norm, limit)]), self.spec.dtype)
            gradients = {name: ops.multiply(each, factor) for name, each in gradients.items()}

        def update_portion(place: int) -> None:
            own = _cut(gradients, self._portions[place])
            self.backend.update(self.spec, self._views[place], own, numbers)

        self.pool.each(update_portion, range(len(self._portions)))
        self._stale = [each for each in self._fourier if each in self._stale or each.learns]


def _cut(tensors: dict[str, Value], portion: Portion) -> dict[str, Value]:
    """Flat views of a portion of some tensors, or of their optimizer's slots."""
    runs = {name: portion.get(State.tensor_of(name)) for name in tensors}
    return {
        name: rows(shaped(tensors[name], -1), run.start, run.stop - run.start)
        for name, run in runs.items()
        if run
    }


def _cross_entropy(logits: Value, targets: Value) -> tuple[float, Value]:
    # Paddle's log_softmax clips at -64, which would cap the loss of a badly wrong answer.
    shifted = ops.subtract(logits, ops.max(logits, [1], True))
    odds = ops.exp(shifted)
    sums, weights = (ops.sum(each, [1], each.dtype, True) for each in (odds, targets))
    surprise = ops.subtract(ops.log(sums), shifted)
    loss = product(shaped(targets, -1), shaped(surprise, -1))
    return float(loss.numpy()), ops.subtract_(
        ops.multiply(odds, ops.divide(weights, sums)), targets
    )
