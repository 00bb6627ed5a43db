"""Import a Keras model, through TensorFlow's trace of it. `ops.py` has the operations.

The trace has the inside of every layer, the user's own too.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops import custom_gradient

from crosstrain.backends.api import Value
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import PENALTY
from crosstrain.graph.operations import DType, Shape
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import calling, modules, original, user_code
from crosstrain.importers.keras import float64, pixels, saved
from crosstrain.importers.keras.float32_sections import float32_layers, note_request
from crosstrain.importers.keras.patching import patched, promoting, widening
from crosstrain.importers.keras.random_ops import with_graph_draws
from crosstrain.importers.keras.recording import TraceRecord, keeping_outputs, place_of
from crosstrain.importers.keras.translator import Translator
from crosstrain.importers.modules import Generators
from crosstrain.importers.original import INPUT, Loading, Pass, PassInputs, Tensor
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer, dtype_named
from crosstrain.models.layers.imported import Imported, Keras
from crosstrain.models.weights import Tensors
from crosstrain.study.losses import Loss

_DTYPES = {"float": tf.float64, "int": tf.int64, "bool": tf.bool}
_TRAINING_METHODS = ("compute_loss", "losses", "train_step", "test_step")


class Original(original.Original):
    generators = Generators(lambda seed: keras.utils.set_random_seed(seed % 2**32))
    as_tensor, is_tensor = staticmethod(tf.constant), staticmethod(tf.is_tensor)

    def _make(self, layer: Imported, args: dict[str, Any], seed: int) -> Any:
        assert isinstance(layer, Keras)
        # Keras numbers unnamed layers from the start of the process.
        keras.backend.clear_session()
        keras.config.disable_traceback_filtering()
        self.generators.seed(seed)
        with in_floats(self._dtype):
            if layer.file:
                model = saved.load(layer.file)
            else:
                model = modules.call(layer, args, seed, self.generators)
        if not isinstance(model, keras.Layer):
            raise CrosstrainError(f"call: it returned {type(model).__name__}, not a Keras model")
        return model

    @cached_property
    def loading(self) -> Loading:  # type: ignore[override]
        with user_code.user_traceback():
            return pixels.expected(self.call, self._input_spec)

    def call(self, *xs: np.ndarray) -> None:
        for layer in self.model._flatten_layers():
            if isinstance(layer, keras.layers.RNN) and layer.stateful:
                raise CrosstrainError(
                    f"its layer {layer.name} is stateful, but a batch does not continue the one "
                    "before it; set `stateful=False`, and give it whole sequences"
                )
        with in_floats(self._dtype), float64.stand_ins() if self._exact else nullcontext():
            self.results(self._tensors_of(xs), False)

    def results(self, xs: Sequence[Value], training: bool, *given: Any) -> dict[str, Value]:
        found = super().results(xs, training, *given)
        # L2 terms are each weight's own.
        terms = [x for layer in self.model._flatten_layers() for x in layer._get_own_losses()]
        terms += (x.regularizer(x) for x in self.model.trainable_weights if _is_penalised(x))
        sums = [tf.cast(tf.reduce_sum(each), keras.config.floatx()) for each in terms]
        return found | ({PENALTY: sum(sums[1:], sums[0])} if sums else {})

    def _forward(self, xs: Sequence[Value], training: bool) -> Any:
        """Several inputs go as one list or mapping, unless `call` has an argument for each."""
        model, spec = self.model, self._input_spec
        args, named = calling.model_arguments(spec, xs, model.call)
        own = inspect.signature(model.call).parameters
        is_functional = isinstance(model, keras.Sequential | keras.Function)
        if isinstance(spec.model_inputs, dict) and (is_functional or not own.keys() >= {*named}):
            args, named = [named], {}
        elif spec.model_inputs is None and is_functional:
            # With one input, it must find the padding for itself.
            args = [args] if model.built and len(model.inputs) == len(args) > 1 else args[:1]
        elif spec.model_inputs and len(args) > 1:
            needed = [
                e
                for e in own.values()
                if e.default is e.empty
                and e.kind is e.POSITIONAL_OR_KEYWORD
                and e.name not in ("training", "mask")
            ]
            args = args if len(needed) == len(args) and not is_functional else [args]
        return model(*args, **named, training=training)

    def _function(self, figure: Loss) -> calling.Function:
        with in_floats(self._dtype), widening(self._exact):
            function = super()._function(figure)
        if isinstance(function, keras.metrics.Metric):
            raise CrosstrainError(
                f"{figure.call} keeps state from batch to batch; give a function of one batch"
            )
        is_keras_order = list(inspect.signature(function).parameters)[:2] == ["y_true", "y_pred"]

        @wraps(function)
        def call(outputs: Any, *targets: Value) -> Value:
            with widening(self._exact):
                if not is_keras_order:
                    return function(outputs, *targets)
                # As `compile` has it.
                return keras.ops.mean(function(targets[0], outputs, *targets[1:]))

        return call

    def variables(self) -> dict[str, Value]:
        return named_weights(self.model)

    def find_counters(self, *xs: np.ndarray) -> Iterable[str]:
        return [name for name, each in self.variables().items() if "float" not in each.dtype]

    def as_array(self, value: object) -> np.ndarray | None:
        if isinstance(value, keras.Variable | tf.Variable | tf.Tensor):
            return np.zeros(0) if tf.is_symbolic_tensor(value) else np.asarray(value.numpy())
        return None

    def assign(self, tensor: Value, value: np.ndarray) -> None:
        if hasattr(tensor, "assign"):
            tensor.assign(value.astype(tensor.numpy().dtype))

    def overridden_methods(self) -> Iterable[Callable[..., Any]]:
        if not isinstance(self.model, keras.Model):
            return ()
        return original.overrides(self.model, keras.Model, _TRAINING_METHODS)

    def tensors(self) -> dict[str, Tensor]:
        learning = set(map(id, self.model.trainable_weights))
        norms = (e for e in self.model._flatten_layers() if hasattr(e, "moving_variance"))
        statistics = {id(x) for each in norms for x in (each.moving_mean, each.moving_variance)}
        return {
            name: Tensor(
                np.asarray(each.numpy(), np.float32),
                name.rpartition("/")[0],
                id(each) in learning,
                id(each) in statistics or "float" not in each.dtype,
                _l2_of(each.regularizer) or 0.0 if id(each) in learning else 0.0,
            )
            for name, each in self.variables().items()
        }

    def trace(self, tracer: Tracer, *xs: Symbol) -> dict[str, Any]:
        model, notes = self.model, TraceRecord(float32_layers(self.model))
        tracer.refusals += _unsupported_settings(model)

        def forward(*inputs: Value) -> None:
            functions = {k: partial(notes.figure, k, each) for k, each in self.functions.items()}
            notes.results = self.results(inputs, tracer.training, functions)
            tracer.may_cross |= PENALTY in notes.results

        def normalise(real: Any, layer: Any, x: Value) -> Value:
            if tracer.keeps_statistics:
                layer.finalize_state()
            return real(layer, x)

        try:
            with (
                float64.stand_ins(),
                patched(keras.layers.Normalization, "call", normalise),
                notes.taken(),
            ):
                graph = _graph_of(forward, [(x.shape, tracer.dtype(x)) for x in xs])
        except CrosstrainError:
            raise
        except Exception as error:
            cause = f"{error}".strip().partition("\n")[0]
            if isinstance(error, tf.errors.OperatorNotAllowedInGraphError):
                cause = DATA_DEPENDENT
            tracer.refusals.append(
                notes.refusal(cause, place_of(user_code.frames_of(error)), notes.failed)
            )
            return {}
        return Translator(tracer, notes, self.variables()).read(graph, xs)

    def outline(self, xs: Sequence[np.ndarray], training: bool) -> list[object]:
        types = [(x.shape, dtype_named(x.dtype.name)) for x in xs]
        with float64.stand_ins():
            graph = _graph_of(lambda *x: self.results(x, training), types)
        return [
            (op.type, *op.get_attr("value").double_val) if op.type == "Const" else op.type
            for op in graph.get_operations()
        ]

    def _run(self, tensors: Tensors, given: PassInputs) -> Pass:
        self._load(tensors)
        model, outputs, xs = self.model, dict[str, Value](), self._tensors_of(given.xs)
        learning = set(map(id, model.trainable_weights))
        sources = {n: each.value for n, each in self.variables().items() if id(each) in learning}
        sources |= {INPUT: xs[0]} if given.to_input else {}
        with user_code.user_traceback():
            with (
                in_floats("float64"),
                keeping_outputs(outputs),
                with_graph_draws(given.draw),
                float64.stand_ins(),
                patched(tf, "cast", self._cast),
                patched(custom_gradient, "_eager_mode_decorator", self._note_function),
                tf.GradientTape() as tape,
            ):
                tape.watch(list(sources.values()))
                results = self.results(xs, given.training)
            gradients = {}
            if ends := [
                (results[k], x) for k, x in (given.cotangents or {}).items() if k in results
            ]:
                weights = [tf.constant(x, y.dtype, y.shape) for y, x in ends]
                gradients = tape.gradient([y for y, _ in ends], sources, weights)
        found = {n: tf.convert_to_tensor(g).numpy() for n, g in gradients.items() if g is not None}
        given_back, inside = ({n: np.asarray(x) for n, x in e.items()} for e in (results, outputs))
        return Pass(given_back, inside, found)

    def _cast(self, real: Any, x: Value, dtype: Any, name: str | None = None) -> Value:
        return real(x, tf.float64 if self.widens(tf.float32 == dtype) else dtype, name)

    def _note_function(self, real: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Keep a way to differentiate a `custom_gradient` by its own rule, and without it."""
        floats = [n for n, x in enumerate(args) if tf.is_tensor(x) and x.dtype.is_floating]

        def differentiate(arrays: list[np.ndarray], weight: Any, by_hand: bool) -> list[Any]:
            xs = {n: tf.constant(x, args[n].dtype) for n, x in zip(floats, arrays, strict=True)}
            given = [xs.get(n, x) for n, x in enumerate(args)]
            with tf.GradientTape() as tape:
                tape.watch(xs)
                y = real(function, given, kwargs) if by_hand else function(*given, **kwargs)[0]
            ys = tf.nest.flatten(y)
            weights = [tf.constant(weight(each.shape), each.dtype) for each in ys]
            found = tape.gradient(ys, list(xs.values()), weights, unconnected_gradients="zero")
            return [tf.convert_to_tensor(each).numpy() for each in found]

        self.gradients.note(function, lambda: [args[n].numpy() for n in floats], differentiate)
        return real(function, args, kwargs)

    def save(self, tensors: Tensors, stem: Path) -> None:
        self._load(tensors)
        is_model = isinstance(self.model, keras.Model)
        model = self.model if is_model else keras.Sequential([self.model])
        model.built = True
        model.save_weights(f"{stem}.weights.h5")


def _graph_of(forward: Callable[..., object], types: Iterable[tuple[Shape, DType]]) -> Any:
    signature = [tf.TensorSpec(shape, _DTYPES[dtype]) for shape, dtype in types]
    with in_floats("float64"):
        return tf.function(forward, autograph=False).get_concrete_function(*signature).graph


@contextmanager
def in_floats(dtype: str) -> Iterator[None]:
    """Every layer that is made computes in this type. Only 16 bits yield to a layer's float32."""

    def layer(real: Any, self: Any, *given: Any, **named: Any) -> None:
        is_kept = "16" in dtype and named.get("dtype") == "float32"
        real(self, *given, **named if is_kept else named | {"dtype": dtype})
        note_request(self, named.get("dtype"))

    def source(real: Any, self: Any, *given: Any, **named: Any) -> None:
        is_float = "float" in str(named.get("dtype") or "float")
        real(self, *given, **named | {"dtype": stored} if is_float else named)

    stored = "float32" if dtype.startswith("mixed") else dtype
    keras.config.set_floatx(stored)
    with (
        patched(keras.Layer, "__init__", layer),
        patched(keras.layers.InputLayer, "__init__", source),
        promoting(dtype == "float64"),
    ):
        yield


def named_weights(model: Any) -> dict[str, Any]:
    """Integers count if a float32 holds them, but for a Normalization's, which no pass reads."""
    norms = (e for e in model._flatten_layers() if isinstance(e, keras.layers.Normalization))
    seen, found, unread = Counter[str](), {}, {id(x) for each in norms for x in each.weights}
    for each in model.weights:
        if "float" in each.dtype or (id(each) not in unread and np.all(abs(each.numpy()) <= 2**24)):
            seen[each.path] += 1
            found[each.path if seen[each.path] == 1 else f"{each.path}_{seen[each.path]}"] = each
    return found


def _l2_of(regularizer: Any) -> float | None:
    """Return None for any other kind of regulariser."""
    kinds = (keras.regularizers.L2, keras.regularizers.L1L2)
    is_l2 = type(regularizer) in kinds and not getattr(regularizer, "l1", 0)
    return float(regularizer.l2) if is_l2 else None


def _is_penalised(weight: Any) -> bool:
    return bool(weight.regularizer) and _l2_of(weight.regularizer) is None


def _unsupported_settings(model: Any) -> Iterator[user_code.Refusal]:
    for name, each in named_weights(model).items():
        if each.constraint:
            yield "a constraint", name
