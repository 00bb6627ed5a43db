"""Note what Keras does during a trace: the layers, and the composites that are to stay whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src import backend as kernels
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from crosstrain.backends.api import Value
from crosstrain.graph.symbols import Unsupported
from crosstrain.importers import calling, user_code
from crosstrain.importers.keras import random_ops, recurrent
from crosstrain.importers.keras.composites import FUNCTIONS, LAYERS, stays_whole
from crosstrain.importers.keras.float64 import is_augmentation
from crosstrain.importers.keras.patching import bound, in_passes, patched
from crosstrain.importers.keras.unrolling import unrolled
from crosstrain.importers.operators import Handler

# Each is refused at once, since its trace may take minutes.
_NOT_CARRIED = {
    getattr(keras.layers, name): cause
    for cause, names in {
        "it counts the pixels of each image": "Equalization RandAugment AugMix",
        "it mixes images, and a model cannot mix their labels": "MixUp CutMix",
        "it loops over the batch in Python": "RandomElasticTransform",
    }.items()
    for name in names.split()
}
_AUGMENT = (
    "this augmentation is not carried ({}); take it out of the model, and use the experiment's "
    "`augment`, or augment in a dataset's `call` with `draws`"
)


def keeping_outputs(outputs: dict[str, Value]) -> Any:
    def call(real: Any, self: Any, *given: Any, **named: Any) -> Any:
        if tf.is_tensor(output := real(self, *given, **named)):
            outputs.setdefault(self.path or self.name, output)
        return output

    return in_passes(keras.Layer, "__call__", call)


def place_of(frames: Any) -> str:
    return user_code.place_of(frames, "tensorflow", "keras")


class _Composite(NamedTuple):
    name: str
    handler: Handler
    arguments: list[Any]


class TraceRecord:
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
        self.drawing: set[str] = set()
        self.failed: list[tuple[str, str]] = []
        """The layers round an error that ended the trace, in the same form."""
        self._augmentations: set[tuple[str, str]] = set()

    @contextmanager
    def taken(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Keras compiles some convolutions apart, which would hide them from this trace.
            stack.callback(tf.config.run_functions_eagerly, False)
            tf.config.run_functions_eagerly(True)
            for owner, name, handler in FUNCTIONS:
                stack.enter_context(in_passes(owner, name, partial(self._call, name, handler)))
            for each in random_ops.DRAWS:
                stack.enter_context(in_passes(each.owner, each.name, partial(self._draw, each)))
            for name in LAYERS:
                note = partial(self._norm, name)
                stack.enter_context(in_passes(getattr(keras.layers, name), "call", note))
            loop = partial(recurrent.inner_loop, self.whole)
            stack.enter_context(in_passes(keras.layers.RNN, "inner_loop", loop))
            for kind, cause in _NOT_CARRIED.items():
                stack.enter_context(patched(kind, "call", partial(_refuse, cause)))
            stack.enter_context(unrolled())
            stack.enter_context(keeping_outputs(self.modules))
            stack.enter_context(in_passes(keras.Layer, "__call__", self._layer))
            yield

    def figure(self, label: str, function: calling.Function, *given: Any) -> Value:
        first, value = _operations_so_far(), function(*given)
        self.figures |= dict.fromkeys(range(first, _operations_so_far()), label)
        self.in_float32.update(range(first, _operations_so_far()))
        return value

    def refusal(
        self, cause: str, place: str, layers: Sequence[tuple[str, str]]
    ) -> user_code.Refusal:
        """Name the layer where the user's code has no line, or where it is an augmentation."""
        for path, kind in (each for each in layers if each in self._augmentations):
            return _AUGMENT.format(cause), f"the {kind} layer {path}"
        if place == user_code.UNKNOWN_PLACE and layers:
            return cause, f"the {layers[-1][1]} layer {layers[-1][0]}"
        return cause, place

    def whole(
        self,
        name: str,
        handler: Handler,
        arguments: Sequence[Any],
        outputs: Callable[[], list[Value]],
    ) -> list[Value]:
        """Have the handler translate a composite. Of its `outputs`, only the shapes count."""
        tensors = tf.nest.map_structure(_as_tensor, list(arguments))
        first, made = _operations_so_far(), tf.identity_n(outputs())
        self.inside_composites.update(range(first, _operations_so_far()))
        self.composites[made[0].op.name] = _Composite(name, handler, tensors)
        return made

    def _call(self, name: str, handler: Handler, real: Any, /, *given: Any, **named: Any) -> Value:
        arguments = list(bound(real, given, named).arguments.values())
        return self.whole(name, handler, arguments, lambda: [real(*given, **named)])[0]

    def _norm(self, name: str, real: Any, /, *given: Any, **named: Any) -> Value:
        if not stays_whole(*bound(real, given, named).args):
            return real(*given, **named)
        return self._call(name, LAYERS[name], real, *given, **named)

    def _draw(self, draw: random_ops.Draw, real: Any, /, *given: Any, **named: Any) -> Value:
        call = bound(real, given, named)
        repeats = draw.owner is kernels.random and isinstance(call.arguments["seed"], int)
        # The trace is never run, and making a seed would draw from Python's generator.
        call.arguments["seed"] = 0
        handler = random_ops.repeating if repeats else draw.traced
        output = self._call(draw.name, handler, real, *call.args, **call.kwargs)
        self.drawing.add(output.op.name)
        return output

    def _layer(self, real: Any, layer: Any, /, *given: Any, **named: Any) -> Any:
        first = _operations_so_far()
        try:
            output = real(layer, *given, **named)
        except Exception:
            self.failed.insert(0, self._module(layer))
            raise
        module = self._module(layer)
        for number in range(first, _operations_so_far()):
            if number not in self.layers and id(layer) in self._float32_layers:
                self.in_float32.add(number)
            self.layers.setdefault(number, []).insert(0, module)
        return output

    def _module(self, layer: Any) -> tuple[str, str]:
        module = layer.path or layer.name, type(layer).__name__
        self._augmentations.update([module] if is_augmentation(layer) else [])
        return module


def _refuse(cause: str, _: Any, __: Any, data: Any, training: Any = True) -> Any:
    if training and not in_symbolic_scope():
        raise Unsupported(cause)
    return data


def _operations_so_far() -> int:
    return tf.compat.v1.get_default_graph().num_operations()


def _as_tensor(value: Any) -> Any:
    return tf.convert_to_tensor(value.value) if isinstance(value, keras.Variable) else value
