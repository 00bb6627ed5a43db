"""A training step as one graph: gradients, reduce, apply."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from crosstrain.backends.api import (
    Batch,
    NetworkSpec,
    Observation,
    State,
    StepResult,
    Update,
    odd_runs,
)
from crosstrain.backends.forward import Pass, Value
from crosstrain.backends.tensorflow.optimizers import Optimizers
from crosstrain.backends.tensorflow.peers import Peers
from crosstrain.backends.tensorflow.stock import StockLayers
from crosstrain.backends.tensorflow.tuned import TunedLayers
from crosstrain.backends.windows import DESCRIPTIONS
from crosstrain.models.nodes import Conv, walk
from crosstrain.models.weights import Tensors

Feed = tuple[Value, Value, Value, dict[str, Value], Value]
"""A share's inputs, labels, targets and masks, and then its total and presence as one pair."""


def parallel_parts(spec: NetworkSpec) -> int:
    """Parts of a batch on a thread each beat kernels that spread themselves over all threads."""
    splits = spec.preset == "tuned" and spec.device == "cpu" and not spec.xla
    return spec.threads if splits else 1


class Network:
    def __init__(self, spec: NetworkSpec, peers: Peers) -> None:
        self.spec = spec
        self.peers = peers
        self.parts = parallel_parts(spec)
        self.layers = (TunedLayers if spec.preset == "tuned" else StockLayers)(spec, peers)
        self.optimizers = Optimizers(spec.groups, self.layers.variables)

    @property
    def tuning(self) -> tuple[str, ...]:
        if not isinstance(self.layers, TunedLayers):
            return ()
        kinds = (text for method, text in DESCRIPTIONS.items() if method in self._methods)
        split = [f"batch split in {self.parts} parallel parts"] if self.parts > 1 else []
        return ("TensorFlow operations without Keras layers", *kinds, *split)

    @cached_property
    def _methods(self) -> set[str]:
        if not isinstance(self.layers, TunedLayers):
            return set()
        convolutions = (node for node in walk(self.spec.nodes) if isinstance(node, Conv))
        return {self.layers.method(node) for node in convolutions}

    def train(self, batch: Batch, update: Update) -> Callable[[], StepResult]:
        coefficients = self.optimizers.coefficients(update).astype(self.spec.dtype)
        controls = np.array([update.loss_scale, update.stop], self.spec.dtype)
        figures = self._train(self.feeds(batch), coefficients, controls)

        def result() -> StepResult:
            loss, correct, stop, l2_loss, overflowed = figures.numpy().tolist()
            return StepResult(loss + l2_loss, l2_loss, round(correct), stop > 0, overflowed > 0)

        return result

    def observe(self, batch: Batch, loss_scale: float = 1.0) -> Observation:
        controls = np.array([loss_scale, 0], self.spec.dtype)
        figures, gradients, outputs = self._observe(self.feeds(batch), controls)
        filled = [part for i, part in enumerate(outputs) if batch.share(i, self.parts).present]
        return Observation(
            float(figures[0] + figures[3]),
            {name: np.concatenate([part[name] for part in filled]) for name in outputs[0]},
            {name: self.layers.to_stored(name, value.numpy()) for name, value in gradients.items()},
        )

    def apply(self, gradients: Tensors, update: Update) -> None:
        native = {
            name: tf.constant(self.layers.to_native(name, g)) for name, g in gradients.items()
        }
        coefficients = self.optimizers.coefficients(update).astype(self.spec.dtype)
        self.optimizers.apply(native, tf.constant(coefficients))

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        # Every part needs a row, and the spare ones cost no time on otherwise idle threads.
        # oneDNN's stacked product is twenty times slower with one row than with two.
        fewest = self.parts * (2 if "fourier" in self._methods else 1)
        if len(inputs) < fewest:
            return self.predict(np.resize(inputs, (fewest, *inputs.shape[1:])))[: len(inputs)]
        return self._predict([inputs[run] for run in odd_runs(len(inputs), self.parts)]).numpy()

    def read_state(self) -> State:
        def read(variables: dict[str, tf.Variable]) -> Tensors:
            return {
                name: self.layers.to_stored(State.tensor_of(name), variable.numpy()).copy()
                for name, variable in variables.items()
            }

        return State(read(self.layers.variables), read(self.optimizers.slots))

    def write_state(self, state: State) -> None:
        variables = self.layers.variables | self.optimizers.slots
        for name, value in (state.weights | state.slots).items():
            variables[name].assign(self.layers.to_native(State.tensor_of(name), value))

    def logits(self, inputs: Value, now: Pass) -> Value:
        return self._logits([inputs], [now])[0]

    def _logits(self, parts: list[Value], nows: list[Pass]) -> list[Value]:
        parts = [tf.cast(x, self.spec.compute_dtype) for x in parts]
        parts = self.layers.forward_parts(self.spec.nodes, parts, nows)
        return [tf.cast(x, self.spec.dtype) for x in parts]

    def gradients(
        self, feeds: list[Feed], loss_scale: Value, outputs: list[dict[str, Value]] | None = None
    ) -> tuple[Value, list[Value]]:
        """This worker's cross-entropy and count of correct answers, and the former's gradients."""
        trainable = [self.layers.variables[name] for name in self.spec.graph.trainable]
        nows = [
            Pass(True, masks, counts[0], counts[1], outputs[part] if outputs else None)
            for part, (*_, masks, counts) in enumerate(feeds)
        ]
        losses, correct = [], []
        # Watching only these keeps the backward pass out of the frozen layers below them.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(trainable)
            predictions = self._logits([inputs for inputs, *_ in feeds], nows)
            for logits, (_, labels, targets, *_) in zip(predictions, feeds, strict=True):
                losses.append(-tf.reduce_sum(targets * tf.nn.log_softmax(logits)))
                correct.append(tf.reduce_sum(tf.cast(tf.argmax(logits, 1) == labels, logits.dtype)))
            loss = tf.add_n(losses)
        gradients = tape.gradient(loss, trainable, output_gradients=loss_scale)
        return tf.stack([loss, tf.add_n(correct)]), gradients

    def reduce(
        self, figures: Value, gradients: list[Value], controls: Value
    ) -> tuple[Value, dict[str, Value]]:
        """Sum over the team, undo the loss scale, and add the L2 terms, which no share has."""
        figures, *gradients = self.peers.sum([tf.concat([figures, controls[1:]], 0), *gradients])
        if self.spec.precision == "mixed_float16":
            gradients = [gradient / controls[0] for gradient in gradients]
        named = dict(zip(self.spec.graph.trainable, gradients, strict=True))
        l2_loss = tf.zeros((), self.spec.dtype)
        for name, l2 in self.spec.graph.penalties.items():
            weight = self.layers.variables[name]
            l2_loss += 2 * l2 * tf.nn.l2_loss(weight)
            if name in named:
                named[name] += 2 * l2 * weight
        return tf.concat([figures, [l2_loss]], 0), named

    def step(self, feeds: list[Feed], coefficients: Value, controls: Value) -> Value:
        figures, gradients = self.reduce(*self.gradients(feeds, controls[0]), controls)
        finite = tf.constant(True)
        if self.spec.precision == "mixed_float16":
            finite = tf.reduce_all(
                [tf.reduce_all(tf.math.is_finite(g)) for g in gradients.values()]
            )
            tf.cond(finite, lambda: self.optimizers.apply(gradients, coefficients), lambda: None)
        else:
            self.optimizers.apply(gradients, coefficients)
        return tf.concat([figures, [tf.cast(~finite, figures.dtype)]], 0)

    def feeds(self, batch: Batch) -> list[Feed]:
        shares = [batch.rows(run) for run in odd_runs(len(batch.labels), self.parts)]
        dtype = self.spec.dtype
        return [
            (s.inputs, s.labels, s.targets, s.masks, np.array([s.total, s.present], dtype))
            for s in shares
        ]

    def _rows(self, shape: tuple[int, ...], dtype: str | None = None) -> tf.TensorSpec:
        # An open batch size, so that the last, smaller batch is not traced again.
        return tf.TensorSpec((None, *shape), dtype or self.spec.dtype)

    @cached_property
    def feeds_spec(self) -> list[Feed]:
        graph = self.spec.graph
        masks = {node.name: self._rows(node.out_shape, "uint8") for node in graph.dropouts}
        inputs, targets = self._rows(graph.in_shape), self._rows(graph.out_shape)
        return [(inputs, self._rows((), "int64"), targets, masks, self._pair)] * self.parts

    @property
    def _pair(self) -> tf.TensorSpec:
        return tf.TensorSpec((2,), self.spec.dtype)

    def _compile(self, function: Callable[..., Any], *signature: Any) -> Any:
        xla = self.spec.xla or None
        return tf.function(function, signature, autograph=False, jit_compile=xla)

    @cached_property
    def _train(self) -> Any:
        def train(feeds: list[Feed], coefficients: Value, controls: Value) -> Value:
            return self.peers.run(self.step, feeds, coefficients, controls)

        return self._compile(train, self.feeds_spec, self._rows((3,)), self._pair)

    @cached_property
    def _observe(self) -> Any:
        def observe(feeds: list[Feed], controls: Value) -> Any:
            outputs: list[dict[str, Value]] = [{} for _ in feeds]
            reduced = self.reduce(*self.gradients(feeds, controls[0], outputs), controls)
            return *reduced, tf.nest.map_structure(lambda x: tf.cast(x, controls.dtype), outputs)

        return self._compile(observe, self.feeds_spec, self._pair)

    @cached_property
    def _predict(self) -> Any:
        def predict(parts: list[Value]) -> Value:
            return tf.concat(self._logits(parts, [Pass()] * len(parts)), 0)

        return self._compile(predict, [self._rows(self.spec.graph.in_shape)] * self.parts)
