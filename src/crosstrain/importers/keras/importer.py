"""Import a Keras model, through TensorFlow's trace of it. `ops.py` has the operations.

The trace has the inside of every layer, the user's own too. While it is made, calls of Keras's
composites are noted, so that those stay whole.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src import backend as kernels
from tensorflow.python.ops import custom_gradient

from crosstrain.backends.api import Value
from crosstrain.errors import CrosstrainError
from crosstrain.graph import draws
from crosstrain.graph.graph import PENALTY
from crosstrain.graph.operations import DType, Shape
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import calling, modules, original, user_code
from crosstrain.importers.keras import pixels
from crosstrain.importers.keras.float32_sections import float32_layers, note_request
from crosstrain.importers.keras.ops import FUNCTIONS, LAYERS, OPERATIONS
from crosstrain.importers.keras.patching import patched, promoting, widening
from crosstrain.importers.modules import Generators
from crosstrain.importers.operators import Handler
from crosstrain.importers.original import INPUT, Draws, Loading, Pass, PassInputs, Tensor
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer, dtype_named
from crosstrain.models.layers.imported import Imported, Keras
from crosstrain.models.weights import Tensors
from crosstrain.study.losses import Loss

_DTYPES = {"float": tf.float64, "int": tf.int64, "bool": tf.bool}
_SHAPE_READERS = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")
_CONTROL_FLOW = ("If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase")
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
                model = keras.saving.load_model(layer.file, compile=False, safe_mode=True)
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
        with in_floats(self._dtype):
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
                id(each) in statistics,
                _l2_of(each.regularizer) or 0.0 if id(each) in learning else 0.0,
            )
            for name, each in named_weights(self.model).items()
        }

    def trace(self, tracer: Tracer, *xs: Symbol) -> dict[str, Any]:
        model, notes = self.model, _TraceRecord(float32_layers(self.model))
        tracer.refusals += _unsupported_settings(model)

        def forward(*inputs: Value) -> None:
            functions = {k: partial(notes.figure, k, each) for k, each in self.functions.items()}
            notes.results = self.results(inputs, tracer.training, functions)
            tracer.may_cross |= PENALTY in notes.results

        try:
            with notes.taken():
                graph = _graph_of(forward, [(x.shape, tracer.dtype(x)) for x in xs])
        except CrosstrainError:
            raise
        except Exception as error:
            cause = f"{error}".strip().partition("\n")[0]
            if isinstance(error, tf.errors.OperatorNotAllowedInGraphError):
                cause = DATA_DEPENDENT
            tracer.refusals.append((cause, _place(user_code.frames_of(error))))
            return {}
        named = {id(each.value.handle): name for name, each in named_weights(model).items()}
        return _Translator(tracer, notes, named).read(graph, xs)

    def outline(self, xs: Sequence[np.ndarray], training: bool) -> list[object]:
        types = [(x.shape, dtype_named(x.dtype.name)) for x in xs]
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
                _keeping_outputs(outputs),
                _with_graph_draws(given.draw),
                patched(tf, "cast", self._cast),
                patched(custom_gradient, "_eager_mode_decorator", self._note_function),
                tf.GradientTape() as tape,
            ):
                tape.watch(list(sources.values()))
                results = self.results(xs, given.draw is not None)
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


@contextmanager
def _with_graph_draws(draw: Draws | None) -> Iterator[None]:
    """Hand the model its graph's draws, and spare its GELU TensorFlow's float32 constants."""

    def dropout(_: Any, inputs: Any, rate: float, noise_shape: Any = None, seed: Any = None) -> Any:
        if not draw or rate in (0, 1):
            return inputs * (1 - rate)
        shape = [n or own for n, own in zip(noise_shape or inputs.shape, inputs.shape, strict=True)]
        return inputs * (draws.is_below(draw(tuple(shape)), 1 - rate) / (1 - rate))

    def uniform(_: Any, shape: Any, minval: Any = 0.0, maxval: Any = 1.0, **__: Any) -> Value:
        assert draw
        return tf.constant(draw.uniform(shape, 0, 1)) * (maxval - minval) + minval

    def gelu(real: Any, x: Value, approximate: bool = True) -> Value:
        return real(x, True) if approximate else 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))

    with (
        patched(kernels.random, "dropout", dropout),
        patched(kernels.random, "uniform", uniform),
        patched(tf.random, "uniform", uniform),
        patched(kernels.ops.nn, "gelu", gelu),
    ):
        yield


def _keeping_outputs(outputs: dict[str, Value]) -> Any:
    def call(real: Any, self: Any, *given: Any, **named: Any) -> Any:
        if tf.is_tensor(output := real(self, *given, **named)):
            outputs.setdefault(self.path or self.name, output)
        return output

    return patched(keras.Layer, "__call__", call)


def named_weights(model: Any) -> dict[str, Any]:
    seen, found = Counter[str](), {}
    for each in model.weights:
        if "float" in each.dtype:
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


def _place(frames: Any) -> str:
    return user_code.place_of(frames, "tensorflow", "keras")


class _Composite(NamedTuple):
    name: str
    handler: Handler
    arguments: list[Any]


class _TraceRecord:
    """What Keras did during a trace, by the names or numbers of the operations."""

    def __init__(self, float32_layers: set[int]) -> None:
        self._float32_layers = float32_layers
        self.in_float32: set[int] = set()
        self.results: dict[str, Value] = {}
        self.figures: dict[int, str] = {}
        """The label of the loss or metric that an operation is a part of."""
        self.composites: dict[str, _Composite] = {}
        self.inside_composites: set[int] = set()
        self.modules: dict[str, Value] = {}
        self.layers: dict[int, list[tuple[str, str]]] = {}
        """The path and the class of each layer round an operation, the outermost first."""

    @contextmanager
    def taken(self) -> Iterator[None]:
        owners = {"uniform": [kernels.random, tf.random], "dropout": [kernels.random]}
        with ExitStack() as stack:
            # Keras compiles some convolutions apart, which would hide them from this trace.
            stack.callback(tf.config.run_functions_eagerly, False)
            tf.config.run_functions_eagerly(True)
            for name, handler in FUNCTIONS.items():
                for owner in owners.get(name, [kernels.ops.nn]):
                    stack.enter_context(patched(owner, name, partial(self._call, name, handler)))
            for name, handler in LAYERS.items():
                note = partial(self._call, name, handler)
                stack.enter_context(patched(getattr(keras.layers, name), "call", note))
            stack.enter_context(_keeping_outputs(self.modules))
            stack.enter_context(patched(keras.Layer, "__call__", self._layer))
            yield

    def figure(self, label: str, function: calling.Function, *given: Any) -> Value:
        first, value = _operations_so_far(), function(*given)
        self.figures |= dict.fromkeys(range(first, _operations_so_far()), label)
        self.in_float32.update(range(first, _operations_so_far()))
        return value

    def _call(self, name: str, handler: Handler, real: Any, *given: Any, **named: Any) -> Value:
        bound = inspect.signature(real).bind(*given, **named)
        bound.apply_defaults()
        arguments = list(tf.nest.map_structure(_as_tensor, list(bound.arguments.values())))
        if "seed" in bound.arguments:
            # The trace is never run, and making a seed would draw from Python's generator.
            bound.arguments["seed"] = 0
        first, output = _operations_so_far(), tf.identity(real(*bound.args, **bound.kwargs))
        self.inside_composites.update(range(first, _operations_so_far()))
        self.composites[output.op.name] = _Composite(name, handler, arguments)
        return output

    def _layer(self, real: Any, layer: Any, *given: Any, **named: Any) -> Any:
        first, output = _operations_so_far(), real(layer, *given, **named)
        module = layer.path or layer.name, type(layer).__name__
        for number in range(first, _operations_so_far()):
            if number not in self.layers and id(layer) in self._float32_layers:
                self.in_float32.add(number)
            self.layers.setdefault(number, []).insert(0, module)
        return output


def _operations_so_far() -> int:
    return tf.compat.v1.get_default_graph().num_operations()


def _as_tensor(value: Any) -> Any:
    return tf.convert_to_tensor(value.value) if isinstance(value, keras.Variable) else value


class _Translator:
    """Translates a trace, and computes the values that no input or weight reaches."""

    def __init__(self, tracer: Tracer, notes: _TraceRecord, named: dict[int, str]) -> None:
        self._tracer, self._notes, self._named = tracer, notes, named
        self._values: dict[str, Any] = {}

    def read(self, graph: Any, xs: Sequence[Symbol]) -> dict[str, Any]:
        tracer, notes, values = self._tracer, self._notes, self._values
        values.update(zip((each.name for each in graph.inputs), xs, strict=False))
        for outer, inner in graph.captures:
            if id(outer) in self._named:
                values[inner.name] = tracer.parameter(self._named[id(outer)])
            elif outer.dtype != tf.resource:
                values[inner.name] = outer.numpy()
        for number, op in self._needed(graph):
            place = _place((each.filename, each.lineno) for each in op.traceback)
            tracer.enter(notes.figures.get(number, op.type), notes.layers.get(number, ()), place)
            name = notes.composites[op.name].name if op.name in notes.composites else op.type
            # Keras casts only between layers, so what follows a cast in one stays in float32.
            dtype = op.outputs[0].dtype.name if op.outputs else ""
            try:
                with tracer.tagging("float32", number in notes.in_float32 or dtype == "float32"):
                    results = tracer.computed(partial(self._results, op), dtype)
            except Exception as error:
                if place == user_code.UNKNOWN_PLACE and number in notes.layers:
                    place = f"the layer {notes.layers[number][-1][0]}"
                shapes = ([n or 1 for n in y.shape] if y.shape.rank else [] for y in op.outputs)
                results = tracer.refuse(name, error, place, map(tuple, shapes))
            results = results if isinstance(results, list) else [results]
            values.update(zip((each.name for each in op.outputs), results, strict=False))
        tracer.modules = {name: values.get(each.name) for name, each in notes.modules.items()}
        return {label: values[each.name] for label, each in notes.results.items()}

    def _inputs(self, op: Any) -> list[Value]:
        if composite := self._notes.composites.get(op.name):
            return list(filter(tf.is_symbolic_tensor, tf.nest.flatten(composite.arguments)))
        return list(op.inputs)

    def _needed(self, graph: Any) -> list[Any]:
        """A draw that nothing reads still takes its turn, and a write to a weight is refused."""
        notes, found = self._notes, []
        drawing = (n for n, each in notes.composites.items() if each.name in ("dropout", "uniform"))
        needed = {*(each.op.name for each in notes.results.values()), *drawing}
        for number, op in reversed(list(enumerate(graph.get_operations()))):
            writes = op.type.endswith("VariableOp") and op.type.startswith("Assign")
            if op.name in needed or (writes and number not in notes.inside_composites):
                needed.update(each.op.name for each in self._inputs(op))
                if not (op.outputs and op.outputs[0].name in self._values):
                    found.append((number, op))
        return found[::-1]

    def _value(self, given: Any) -> Any:
        if tf.is_symbolic_tensor(given):
            return self._values[given.name]
        return given.numpy() if tf.is_tensor(given) else given

    def _results(self, op: Any) -> Any:
        if composite := self._notes.composites.get(op.name):
            arguments = tf.nest.map_structure(self._value, composite.arguments)
            if composite.name in LAYERS:
                weights = {
                    name: self._tracer.parameter(self._named[id(x.value.handle)])
                    for name, x in vars(arguments[0]).items()
                    if isinstance(x, keras.Variable)
                }
                arguments.insert(1, weights)
            return composite.handler(self._tracer, *arguments)
        inputs = list(map(self._value, op.inputs))
        if op.type == "Const":
            return tf.make_ndarray(op.get_attr("value"))
        if op.type in _CONTROL_FLOW:
            raise Unsupported(DATA_DEPENDENT)
        if op.type.startswith("Assign"):
            raise Unsupported("it changes a variable of the model")
        if op.type in _SHAPE_READERS:
            return _of_shape(op)
        varies = op.op_def.is_stateful or "Placeholder" in op.type
        if not (varies or any(isinstance(x, Symbol) for x in inputs)):
            return _computed(op, inputs)
        if op.type not in OPERATIONS:
            raise Unsupported
        return OPERATIONS[op.type](self._tracer, op, *inputs)


def _of_shape(op: Any) -> np.ndarray:
    shape, dtype = op.inputs[0].shape, op.outputs[0].dtype.as_numpy_dtype
    if op.type.endswith("Like"):
        return np.broadcast_to(dtype(op.type == "OnesLike"), shape)
    return np.array({"Shape": shape, "Size": np.prod(shape), "Rank": len(shape)}[op.type], dtype)


def _computed(op: Any, inputs: list[Any]) -> list[np.ndarray]:
    function = getattr(tf.raw_ops, op.type)
    left = map(tf.constant, inputs, (x.dtype for x in op.inputs))
    named, wanted = {}, inspect.signature(function).parameters
    # The function's inputs come first, in order, and a few have other names than the operation's.
    for name, each in zip(wanted, op.op_def.input_arg, strict=False):
        count = op.get_attr(each.number_attr) if each.number_attr else None
        named[name] = next(left) if count is None else [next(left) for _ in range(count)]
    named |= {each.name: op.get_attr(each.name) for each in op.op_def.attr if each.name in wanted}
    return [np.asarray(each) for each in tf.nest.flatten(function(**named))]
