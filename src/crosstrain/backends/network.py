"""The one training step, for every framework: gradients, reduce, apply."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from crosstrain.backends.api import (
    FEWEST_EXAMPLES,
    Batch,
    Network,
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
from crosstrain.backends.lowering import FIGURE, LAYER, LOSS, lowered, with_loss
from crosstrain.backends.operations import Shares
from crosstrain.backends.program import Program, Values
from crosstrain.backends.shards import Pass, ShardThreads
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, OUTPUTS, PENALTY, Fields, Graph, Node
from crosstrain.graph.operations import Type
from crosstrain.graph.rewrites.modes import for_evaluation
from crosstrain.models.weights import TensorSource

_SUM = ":sum"
"""A step's micro-batches add up under this slot, which is zero between steps and never stored."""


def build_network(backend: Backend, spec: NetworkSpec) -> Network:
    return GraphNetwork(backend, spec)


class _Forward(NamedTuple):
    graph: Graph
    run: Callable[..., Any]


class GraphNetwork:
    """A graph, lowered for one backend, with its state and its compiled steps.

    A step's *controls* are its loss scale, the request to stop, the batch's size, each shard's
    presence and the optimizers' coefficients. They travel as one vector, so nothing compiles again.
    """

    def __init__(self, backend: Backend, spec: NetworkSpec) -> None:
        self.backend, self.spec = backend, spec
        self.ops, self._wants = backend.operations(spec), backend.preferences(spec)
        graph, self.tuning = lowered(spec, self._wants, self.ops)
        self.graph = graph
        shapes = {name: each.shape for name, each in graph.parameters.items()}
        shapes |= {slot: shapes[State.tensor_of(slot)] for slot in spec.slots}
        if spec.accumulates and spec.groups:
            shapes |= {name + _SUM: shapes[name] for name in graph.trainable}
            shapes[FIGURE + _SUM] = (1 + len(spec.objective.metrics),)
        self.state = {
            name: backend.variable(name, np.zeros(shape, spec.dtype))
            for name, shape in shapes.items()
        }
        self._zero = self.ops.constant(np.zeros(1), (1,), "float")
        self._has_stepped, count = False, self._wants.shards
        self._remembered: dict[Node, Value] = {}
        """What predictions have worked out from the weights, until those change."""
        is_threaded = self._wants.is_eager and count > 1
        self._threads = ShardThreads(count, backend, self.ops, graph) if is_threaded else None

    def train(self, batch: Batch, update: Update) -> Callable[[], StepResult]:
        for part in batch.earlier:
            self._accumulate(*self._feed(part, update))
        figures = self._train(*self._feed(batch, update))
        if not self._has_stepped:
            self._has_stepped = True
            self._check_device(figures, *self.state.values())
        fetch = self.backend.fetch_later(figures)
        return lambda: step_result(fetch())

    def observe(self, batch: Batch, loss_scale: float = 1.0) -> Observation:
        still = Update((0.0,) * len(self.spec.groups), 1, loss_scale)
        figures, gradients, outputs = self._observe(*self._feed(batch, still))
        filled = [o for o, shard in zip(outputs, self._shards(batch), strict=True) if shard.present]
        layers = {label: [self.backend.fetch(o[label]) for o in filled] for label in filled[0]}
        return Observation(
            step_result(np.append(self.backend.fetch(figures), 0)).loss,
            {label.removeprefix(LAYER): np.concatenate(layers.pop(label)) for label in filled[0]},
            {name: self._stored(name, value) for name, value in gradients.items()},
        )

    def apply(self, gradients: TensorSource, update: Update) -> None:
        numbers = np.array(coefficients_of(self.spec.groups, update), self.spec.dtype)
        held = {name: self._held(name, value) for name, value in gradients.items()}
        self._remembered.clear()
        self._update(self.state, held, self.backend.scalars(numbers))

    def predict(self, fields: Fields) -> Fields:
        count, size = self._wants.shards, len(fields[INPUTS])
        # oneDNN's stacked product is twenty times slower with one row than with two.
        is_few = self._wants.for_few and size < max(FEWEST_EXAMPLES, 2 * count)
        count, (graph, run) = (1, self._predict_few) if is_few else (count, self._predict)
        shards = [Batch(fields, size).rows(share_of(size, n, count)) for n in range(count)]
        outputs = run([self._taken_by(graph, shard) for shard in shards])
        self._check_device(*outputs.values())
        return {label: self.backend.fetch(value) for label, value in outputs.items()}

    def score(self, fields: Fields) -> Fields:
        if not self._scored:
            return self.predict(fields)
        whole = self._taken_by(self._scoring.graph, Batch(fields, len(fields[INPUTS])))
        return {label: self.backend.fetch(value) for label, value in self._score([whole]).items()}

    def read_state(self, with_slots: bool = True) -> State:
        tensors = {
            name: self._stored(name, variable)
            for name, variable in self.state.items()
            if name in self.graph.parameters or (with_slots and not name.endswith(_SUM))
        }
        return State({name: tensors.pop(name) for name in self.graph.parameters}, tensors)

    def write_state(self, state: State) -> None:
        self._remembered.clear()
        for name, value in state.items():
            self.backend.assign(self.state, name, self._held(name, value))

    def step(self, state: Values, shards: list[Values], controls: Value) -> Value:
        """Return the loss, each metric, the request to stop, the L2 term and any overflow."""
        backend, ops, numbers = self.backend, self.ops, self.backend.scalars(controls)
        figures, gradients, _ = self._gradients(self._training, state, shards, numbers)
        if self.spec.accumulates:
            parts = gradients | {FIGURE: figures}
            gradients = {name: state[name + _SUM] + part for name, part in parts.items()}
            zero = ops.reshape(self._zero, ())
            for name, total in gradients.items():
                # Not the sum times zero, which would keep an overflow for ever.
                backend.assign(state, name + _SUM, ops.where(zero > 0, total, zero))
            figures = gradients.pop(FIGURE)
        figures, gradients = self._reduce(state, figures, gradients, numbers)

        def update(state: Values) -> None:
            self._update(state, gradients, numbers[3 + len(shards) :])

        if self.spec.precision != "mixed_float16":
            update(state)
            backend.average(self.spec, state)
            return ops.concat(figures, self._zero, axis=0)
        # Zero times anything that is not finite is not zero.
        finite = sum(ops.sum_of_squares(gradient * 0) for gradient in gradients.values()) == 0
        backend.when(finite, update, state)
        backend.average(self.spec, state)
        return ops.concat(figures, self._zero + 1 - ops.cast(finite, "float"), axis=0)

    def _add_up(self, state: Values, shards: list[Values], controls: Value) -> Value:
        """Take a micro-batch that is not its step's last. Only batch norms reduce meanwhile."""
        numbers = self.backend.scalars(controls)
        figures, gradients, _ = self._gradients(self._training, state, shards, numbers)
        for name, part in (gradients | {FIGURE: figures}).items():
            self.backend.assign(state, name + _SUM, state[name + _SUM] + part)
        return figures

    def _update(self, state: Values, gradients: Values, numbers: Sequence[Value]) -> None:
        update = self._threads.update if self._threads else self.backend.update
        update(self.spec, state, self._clipped(gradients), numbers)

    def _clipped(self, gradients: Values) -> Values:
        if not (limit := self.spec.clip_norm):
            return gradients
        ops = self.ops
        norm = ops.sqrt(sum(map(ops.sum_of_squares, gradients.values()), self._zero))
        factor = ops.reshape(limit / ops.maximum(norm, self._zero + limit), ())
        return {name: gradient * factor for name, gradient in gradients.items()}

    def _gradients(
        self, program: _Forward, state: Values, shards: list[Values], numbers: Sequence[Value]
    ) -> tuple[Value, Values, list[Values]]:
        """Return this worker's loss and metrics, the gradients, and the other outputs."""
        backend, ops = self.backend, self.ops
        loss_scale, _, total, *presence = numbers[: 3 + len(shards)]
        is_split = len(shards) * backend.process_group.world_size > 1
        together = is_split or self._wants.composes_batch_norm
        labels = [label for label in program.graph.outputs if label.startswith(FIGURE)]
        # A tensor that only an output outside the loss needs has no gradient, and stays as it is.
        trainable = {name: state[name] for name in self._training.graph.trainable}
        known = state | self._threads.planes(program.graph, state) if self._threads else state

        def forward(shares: Shares, given: list[Values], trainable: Values) -> tuple[Value, Any]:
            outputs, moved = program.run(known | trainable, given, shares if together else None)
            sums = []
            for label in labels:
                parts = [each.pop(label) for each in outputs]
                if is_split and not (self._wants.is_eager and all(shares.presence)):
                    parts = [x * present for x, present in zip(parts, shares.presence, strict=True)]
                sums.append(sum(parts[1:], parts[0]))
            loss = sums[0] * loss_scale if self.spec.precision == "mixed_float16" else sums[0]
            return loss, (sums, moved, outputs)

        def forward_and_back(own: slice, all_reduce: Callable[..., Any]) -> Pass:
            shares = Shares(presence[own], total, all_reduce)
            loss = partial(forward, shares, self._on_device(shards[own]))
            gradients, (sums, moved, outputs) = backend.differentiate(loss, trainable)
            figures = ops.concat(*(ops.reshape(ops.stop_gradient(x), (1,)) for x in sums), axis=0)
            return Pass(figures, gradients, outputs, moved)

        if self._threads:
            whole = self._threads.summed(forward_and_back)
        else:
            whole = forward_and_back(slice(None), backend.all_reduce_many)
        for name, value in whole.moved.items():
            backend.assign(state, name, value)
        return whole.figures, whole.gradients, whole.outputs

    def _reduce(
        self, state: Values, figures: Value, gradients: Values, numbers: Sequence[Value]
    ) -> tuple[Value, Values]:
        """Sum over the workers, undo the loss scale, and add the L2 terms, which no share has."""
        ops, (loss_scale, stop) = self.ops, numbers[:2]
        figures = ops.concat(figures, self._zero + stop, axis=0)
        figures, *sums = self.backend.all_reduce_many([figures, *gradients.values()])
        if self.spec.precision == "mixed_float16":
            sums = [gradient / loss_scale for gradient in sums]
        gradients, l2_loss = dict(zip(gradients, sums, strict=True)), self._zero
        for name, l2 in self.graph.penalties.items():
            l2_loss = l2_loss + ops.sum_of_squares(state[name]) * l2
            if name in gradients:
                gradients[name] = ops.accumulate(gradients[name], state[name], 2 * l2)
        return ops.concat(figures, l2_loss, axis=0), gradients

    def controls(self, update: Update, total: int, presence: Sequence[bool]) -> np.ndarray:
        own = [update.loss_scale, update.stop, total, *presence]
        with np.errstate(over="ignore"):
            return np.array(own + coefficients_of(self.spec.groups, update), self.spec.dtype)

    def _check_device(self, *values: Value) -> None:
        """A framework that lacks a device, or a kernel for it, may go on elsewhere in silence."""
        for device in set(map(self.backend.device_of, values)) - {self.spec.device}:
            raise CrosstrainError(
                f"execution.device: the network was set up for the {self.spec.device.upper()}, and "
                f"ran on the {device.upper()}, so nothing is recorded; run `crosstrain doctor`"
            )

    def _shards(self, batch: Batch) -> list[Batch]:
        count, workers = self._wants.shards, self.backend.process_group.world_size
        if self._wants.needs_even_shares and batch.total > workers and batch.total % workers:
            # Each worker has so many rows, and one more or none.
            common = batch.total // workers
            return [batch.rows(slice(0, common)), batch.rows(slice(common, len(batch)))]
        return [batch] if count == 1 else [batch.rows(rows) for rows in odd_runs(len(batch), count)]

    def _feed(self, batch: Batch, update: Update) -> tuple[list[Values], np.ndarray]:
        self._remembered.clear()
        shards = self._shards(batch)
        arrays = [self._taken_by(self._training.graph, shard) for shard in shards]
        return arrays, self.controls(update, batch.total, [shard.present for shard in shards])

    def _taken_by(self, graph: Graph, batch: Batch) -> Values:
        return {
            name: x.astype(self.ops.dtype(each.dtype), copy=False)
            if isinstance(x := batch.fields[name], np.ndarray)
            else x
            for name, each in graph.inputs.items()
        }

    def _held(self, name: str, stored: np.ndarray) -> Value:
        order = self.graph.parameters[State.tensor_of(name)].order or range(stored.ndim)
        return self.backend.put(np.array(stored.transpose(order), self.spec.dtype, order="C"))

    def _stored(self, name: str, held: Value) -> np.ndarray:
        order, values = self.graph.parameters[State.tensor_of(name)].order, self.backend.fetch(held)
        return (values.transpose(np.argsort(order)) if order else values).copy()

    def _forward(self, *prefixes: str) -> _Forward:
        graph = with_loss(self.graph, self.spec)
        chosen = {label: v for label, v in graph.outputs.items() if label.startswith(prefixes)}
        program = Program(graph.computing(chosen), self.ops)
        return _Forward(program.graph, self.backend.compile_forward(program, self.spec))

    def _on_device(self, shards: list[Values]) -> list[Values]:
        return [{name: self.backend.put(x) for name, x in shard.items()} for shard in shards]

    def _shard_types(self, graph: Graph) -> list[dict[str, Type]]:
        return [{name: graph.types[name] for name in graph.inputs}] * self._wants.shards

    def _compiled(self, compiler: Callable[..., Any], step: Any, graph: Graph) -> Any:
        controls = Type((3 + self._wants.shards + 4 * len(self.spec.groups),))
        return compiler(step, self.state, self.spec, [self._shard_types(graph), controls])

    @cached_property
    def _training(self) -> _Forward:
        return self._forward(FIGURE)

    @cached_property
    def _train(self) -> Any:
        return self._compiled(self.backend.compile_step, self.step, self._training.graph)

    @cached_property
    def _accumulate(self) -> Any:
        return self._compiled(self.backend.compile_step, self._add_up, self._training.graph)

    @cached_property
    def _observe(self) -> Any:
        program = self._forward(FIGURE, LAYER)

        def observe(state: Values, shards: list[Values], controls: Value) -> Any:
            numbers = self.backend.scalars(controls)
            figures, gradients, outputs = self._gradients(program, state, shards, numbers)
            return *self._reduce(state, figures, gradients, numbers), outputs

        return self._compiled(self.backend.compile, observe, program.graph)

    @cached_property
    def _scored(self) -> list[str]:
        return [label for label in self.spec.graph.figures if label != PENALTY]

    @cached_property
    def _scoring(self) -> Program:
        outputs = [OUTPUTS] if self.spec.objective.built_in else []
        return self.evaluation(*outputs, *self._scored)

    @cached_property
    def _score(self) -> Any:
        def score(state: Values, shards: list[Values]) -> Values:
            return self._scoring(state, self._on_device(shards))[0][0]

        signature = [self._shard_types(self._scoring.graph)[:1]]
        return self.backend.compile_reading(score, self.state, self.spec, signature)

    @cached_property
    def _predict(self) -> _Forward:
        return self._predicting(self.graph, self._wants.shards)

    @cached_property
    def _predict_few(self) -> _Forward:
        assert self._wants.for_few
        graph, _ = lowered(self.spec, self._wants.for_few, self.ops, beside=self.graph)
        return self._predicting(graph, 1)

    def _predicting(self, graph: Graph, count: int) -> _Forward:
        program = self.evaluation(*self.spec.graph.predictions, graph=graph)
        if self.spec.is_tuned_on_cpu and not self.backend.traces:
            program.remembered = self._remembered

        def predict(state: Values, shards: list[Values]) -> Values:
            given = self._on_device(shards)
            if self._threads:
                parts = self._threads.each(lambda shard: program(state, [shard])[0][0], given)
            else:
                parts, _ = program(state, given)
            if count == 1:
                return parts[0]
            return {k: self.ops.concat(*(each[k] for each in parts), axis=0) for k in parts[0]}

        signature = [self._shard_types(program.graph)[:count]]
        run = self.backend.compile_reading(predict, self.state, self.spec, signature)
        return _Forward(program.graph, run)

    def training(self, *labels: str) -> Program:
        """Compute some outputs, or the loss, in training mode."""
        graph = with_loss(self.graph, self.spec) if LOSS in labels else self.graph
        return Program(graph.computing({label: graph.outputs[label] for label in labels}), self.ops)

    def evaluation(self, *labels: str, graph: Graph | None = None) -> Program:
        graph = for_evaluation(graph or self.graph)
        return Program(graph.computing({label: graph.outputs[label] for label in labels}), self.ops)


def step_result(figures: np.ndarray) -> StepResult:
    loss, *metrics, stop, l2_loss, overflowed = figures.tolist()
    return StepResult(loss + l2_loss, l2_loss, tuple(metrics), stop > 0, overflowed > 0)
