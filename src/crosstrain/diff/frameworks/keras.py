"""Keras on TensorFlow, watched by replacing the functions of both."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops import custom_gradient

from crosstrain.diff import model
from crosstrain.diff.frameworks import keras_operations, patching
from crosstrain.diff.frameworks.keras_operations import describe
from crosstrain.diff.tracing.call import Call
from crosstrain.diff.tracing.tap import Tap
from crosstrain.diff.tracing.tape import Module, Settings
from crosstrain.errors import CrosstrainError
from crosstrain.importers.keras.importer import Original, in_floats

_KERNELS = "keras.src.backend.tensorflow."
_CORE = (
    "cast",
    "convert_to_tensor",
    "scatter",
    "slice",
    "slice_update",
    "stop_gradient",
    "unstack",
)
# These are seen as the calls that they make.
_SPELLED_OUT = ("dot_product_attention", "separable_conv")


class Model(model.Model):
    conventions = model.Conventions("Keras", channels_last=True)
    original_class, module_class, version = Original, keras.Layer, keras.__version__

    def remake(self, dtype: str, seed: int) -> None:
        _patch_once()
        kind, _, number = self.side.device.replace("cuda", "gpu").upper().partition(":")
        if int(number or 0) >= len(tf.config.list_physical_devices(kind)):
            raise CrosstrainError(f"--device {self.side.device}: TensorFlow sees no such GPU")
        self._device, self._tapes = f"/{kind}:{number or 0}", list[Any]()
        with tf.device(self._device):
            super().remake(dtype, seed)

    def prepare(self) -> None:
        if not isinstance(self.module, keras.Function):
            self.warm_up(self.dtype)

    def root(self) -> Module:
        return replace(_described(self.module, ""), path="")

    def forward(self, module: Any, tensors: Sequence[Any], training: bool) -> Any:
        given, parameters = tensors, set(inspect.signature(self.module.call).parameters)
        if isinstance(self.module, keras.Function) and len(tensors) > 1:
            given = [tf.nest.pack_sequence_as(self.module._inputs_struct, list(tensors))]
        elif len(tensors) > 1 and len(parameters - {"training", "mask", "kwargs"}) == 1:
            given = [list(tensors)]
        with in_floats(self.dtype), tf.device(self._device):
            return module(*given, training=training)

    @contextmanager
    def watched(self) -> Iterator[None]:
        real = keras.Layer.__call__

        def enter(layer: Any, *args: Any, **kwargs: Any) -> Any:
            tap, call = Tap.current, Call("", real, (layer, *args), kwargs)
            # A built-in layer's own layers are nothing that the user wrote.
            if not tap or layer is self.module or (tap.innermost.is_builtin and _is_builtin(layer)):
                return call.run()
            return tap.call_module(_described(layer, tap.innermost.path), call)

        with ExitStack() as stack:
            stack.enter_context(patch.object(keras.Layer, "__call__", enter))
            stack.enter_context(_eagerly(True))
            for each in self.module._flatten_layers():
                if isinstance(each, keras.layers.Normalization):
                    stack.enter_context(patch.dict(vars(each), call=partial(_normalised, each)))
                if isinstance(each, keras.layers.RNN) and each.go_backwards and not each.unroll:
                    own = partial(_backward_loop, each)
                    stack.enter_context(patch.dict(vars(each), inner_loop=own))
                for name, value in (("unroll", True), ("use_cudnn", False)):
                    if isinstance(each, keras.layers.RNN) and hasattr(each, name):
                        stack.enter_context(patch.dict(vars(each), {name: value}))
            yield

    @contextmanager
    def differentiating(self, is_on: bool) -> Iterator[model.Backward]:
        def backward(
            outputs: Sequence[Any], cotangents: Sequence[Any], sources: Sequence[Any]
        ) -> Any:
            handles = [each.value if isinstance(each, keras.Variable) else each for each in sources]
            assert tape
            found = tape.gradient(list(outputs), handles, list(cotangents))
            return [
                None if each is None else self.array(tf.convert_to_tensor(each)) for each in found
            ]

        with tf.GradientTape() if is_on else nullcontext() as tape:
            self._tapes.append(tape)
            try:
                yield backward
            finally:
                self._tapes.pop()

    def children(self, module: Any) -> list[tuple[Module, Any]]:
        layers = () if _is_builtin(module) else module._flatten_layers(False, False)
        return [(_described(each, ""), each) for each in layers]

    def compiled(self, module: Any) -> Callable[..., Any]:
        return tf.function(lambda *args, **kwargs: module(*args, **kwargs), jit_compile=True)

    def handles(self) -> Iterator[tuple[str, Any]]:
        return ((name, each) for name, x in self.variables.items() for each in (x, x.value))

    def settings(self, name: str) -> Settings:
        variable = self.variables[name]
        penalty, found = variable.regularizer, dict[str, Any]()
        if isinstance(
            penalty, keras.regularizers.L1 | keras.regularizers.L2 | keras.regularizers.L1L2
        ):
            found = {
                f"the {k.upper()} penalty": float(getattr(penalty, k, 0)) for k in ("l1", "l2")
            }
        elif penalty:
            with in_floats("float32"):
                found["its own penalty"] = float(penalty(tf.ones(variable.shape) / 3))
        if variable.constraint:
            found["the constraint"] = (
                f"{type(variable.constraint).__name__}{vars(variable.constraint)}"
            )
        return {key: value for key, value in found.items() if value}

    def added_loss(self) -> float:
        return float(sum(float(x) for each in self.module._flatten_layers() for x in each._losses))

    def load(self, tensors: Any) -> None:
        super().load(tensors)
        for each in self.module._flatten_layers():
            # It computes with copies of its weights.
            if tensors and isinstance(each, keras.layers.Normalization):
                each.finalize_state()

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, tf.Tensor | tf.Variable | keras.Variable)

    def dtype_of(self, tensor: Any) -> str:
        return tf.as_dtype(tensor.dtype).name

    def array(self, tensor: Any) -> np.ndarray:
        values = np.asarray(tensor._numpy() if isinstance(tensor, tf.Tensor) else tensor.numpy())
        if values.dtype.kind == "c":
            return np.stack([values.real, values.imag], -1)
        return values.astype(np.float32) if self.dtype_of(tensor).endswith("float16") else values

    def tensor(self, values: np.ndarray, dtype: str) -> Any:
        with tf.device(self._device):
            return tf.constant(np.asarray(values, tf.as_dtype(dtype).as_numpy_dtype))

    def leaf(self, values: np.ndarray, dtype: str) -> Any:
        tensor = self.tensor(values, dtype)
        if self._tapes[-1]:
            self._tapes[-1].watch(tensor)
        return tensor

    def copy(self, tensor: Any) -> Any:
        return tf.identity(tensor)

    def widened(self, argument: Any) -> Any:
        if isinstance(argument, tf.Tensor) and argument.dtype == tf.float32:
            return tf.cast(argument, tf.float64)
        is_name = isinstance(argument, str) and argument == "float32"
        return "float64" if is_name else tf.float64 if argument is tf.float32 else argument

    def has_gradient(self, tensor: Any) -> bool:
        """TensorFlow does not say, and stops gradients only through a function."""
        return False

    def assign(self, variable: Any, values: np.ndarray) -> None:
        variable.assign(self.tensor(values, self.dtype_of(variable)))

    def read_weights(self, file: Path) -> None:
        self._as_model().load_weights(file)

    def write_weights(self, file: Path) -> None:
        (self._as_model().save if file.suffix == ".keras" else self._as_model().save_weights)(file)

    def _as_model(self) -> Any:
        whole = (
            self.module if isinstance(self.module, keras.Model) else keras.Sequential([self.module])
        )
        whole.built = True
        return whole


def _normalised(layer: Any, x: Any) -> Any:
    """The layer computes with copies of its weights, so those are made where they can be seen."""
    layer.finalize_state()
    return type(layer).call(layer, x)


def _backward_loop(layer: Any, sequences: Any, initial_state: Any, mask: Any, **how: Any) -> Any:
    """Unrolled, Keras's backward loop zeroes its outputs by a mask that it has not reversed."""
    if mask is None:
        return type(layer).inner_loop(layer, sequences, initial_state, mask, **how)
    sequences, mask = keras.tree.map_structure(lambda x: keras.ops.flip(x, 1), (sequences, mask))
    with patch.dict(vars(layer), go_backwards=False):
        return type(layer).inner_loop(layer, sequences, initial_state, mask, **how)


def _is_builtin(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.src.layers") and not isinstance(
        layer, keras.Model
    )


def _described(layer: Any, parent: str) -> Module:
    inner = getattr(layer, "forward_layer", layer)
    settings = {"reset_after": inner.reset_after} if hasattr(inner, "reset_after") else {}
    settings |= {"mask_zero": True} if getattr(layer, "mask_zero", False) else {}
    line, path = vars(layer).get(patching.LINE, ""), f"{parent}/{layer.name}".lstrip("/")
    return Module(path, layer.name, type(layer).__name__, line, None, _is_builtin(layer), settings)


@contextmanager
def _eagerly(is_eager: bool) -> Iterator[None]:
    earlier = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(is_eager)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(earlier)


@cache
def _patch_once() -> None:
    patching.note_lines(keras.Layer)
    kernels = {n.rpartition(".")[2]: m for n, m in sys.modules.items() if n.startswith(_KERNELS)}
    _spell_out_separable_conv(kernels["nn"])
    own = [(name, getattr(kernels["core"], name)) for name in _CORE]
    for module in map(kernels.__getitem__, ("numpy", "nn", "math", "image", "linalg", "random")):
        functions = patching.public_functions(module)
        own += [
            (n, f)
            for n, f in functions
            if f.__module__ == module.__name__ and n not in _SPELLED_OUT
        ]
    patching.tap_functions(own, ("keras.src",), describe)
    spaces = (tf, tf.math, tf.nn, tf.linalg, tf.image, tf.random, tf.signal, tf.compat.v1.image)
    public = [each for space in spaces for each in patching.public_functions(space)]
    operations = [(name, f) for name, f in public if hasattr(f, "_tf_fallback_dispatchers")]
    patching.tap_functions(operations, ("tensorflow._api",), describe)
    vars(tf).update(
        {
            name: patching.tapped(name, f, describe)
            for name, f in operations
            if vars(tf).get(name) is f
        }
    )
    for kind in (type(tf.constant(0)), type(tf.Variable(0))):
        patching.tap_methods(kind, [*patching.OPERATORS, "numpy"], describe)
    for name in keras_operations.LAYERS:
        if layer := getattr(keras.layers, name, None):
            layer.call = _as_one_step(name, layer.call)
    eager = custom_gradient._eager_mode_decorator
    custom_gradient._eager_mode_decorator = patching.marked(eager, patching.OWN_GRADIENT)


def _spell_out_separable_conv(kernels: Any) -> None:
    real, conv = kernels.separable_conv, kernels.conv

    def separable_conv(
        x: Any,
        depthwise: Any,
        pointwise: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: Any = None,
        dilation_rate: Any = 1,
    ) -> Any:
        options = strides, padding, data_format, dilation_rate
        if not Tap.current:
            return real(x, depthwise, pointwise, *options)
        return kernels.conv(
            kernels.depthwise_conv(x, depthwise, *options), pointwise, data_format=data_format
        )

    # Groups need XLA on a CPU, which does not run while functions run eagerly.
    patching.replace_everywhere(
        {id(real): separable_conv, id(conv): _eagerly(False)(conv)}, ("keras.src",)
    )


def _as_one_step(name: str, real: Any) -> Any:
    @wraps(real)
    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not (tap := Tap.current):
            return real(layer, *args, **kwargs)
        return tap.call(Call(name, real, (layer, *args), kwargs, describe, [layer, *layer.weights]))

    return call
