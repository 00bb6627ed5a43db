"""What Keras 2 computed and Keras 3 does not: its hard sigmoid, its masks and its operations."""

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask
from keras.src.layers.merging.base_merge import Merge

from crosstrain.backends.api import Value
from crosstrain.errors import CrosstrainError

OPERATION_LAYERS = ("TFOpLambda", "SlicingOpLambda")
# A file may name these alone, since others of TensorFlow's read files or call Python.
_PLAIN = """
    abs add add_n argmax argmin broadcast_to cast clip_by_value concat convert_to_tensor cos cumsum
    depth_to_space divide einsum elu equal erf exp expand_dims floor floordiv floormod gather gelu
    greater greater_equal identity l2_normalize leaky_relu less less_equal log log1p log_softmax
    logical_and logical_not logical_or matmul maximum minimum multiply negative norm not_equal
    one_hot ones_like pad pow range reduce_max reduce_mean reduce_min reduce_prod reduce_std
    reduce_sum reduce_variance relu relu6 repeat reshape resize reverse roll round rsqrt selu shape
    sigmoid sign silu sin slice softmax softplus space_to_depth split sqrt square squared_difference
    squeeze stack stop_gradient subtract swish tanh tensordot tile transpose truediv unstack where
    zeros_like
"""
_MODULES = ("", "math", "nn", "linalg", "image", "compat.v1", "compat.v1.nn")
_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": lambda x, y, name=None: x + y,
    "eq": lambda self, other: tf.equal(self, other),
    "ne": lambda self, other: tf.not_equal(self, other),
    "getitem": lambda tensor, slice_spec, var=None: tensor[_index(slice_spec)],
}


@keras.saving.register_keras_serializable("crosstrain", "keras2_hard_sigmoid")
def hard_sigmoid(x: Value) -> Value:
    """Keras 3's has a slope of 1/6."""
    return keras.ops.clip(x * 0.2 + 0.5, 0.0, 1.0)


def as_in_keras2(kind: type, minor: int, options: dict[str, Any]) -> Any:
    """Make a layer that treats masks as Keras 2.`minor` did."""
    layer: Any = _class_of(kind, minor)(**options)
    if issubclass(type(layer), keras.layers.RNN | _Wrapping):
        layer.supports_masking = True
    elif kind.__name__ in ("Identity", "Normalization", "Rescaling"):
        layer.supports_masking = False
    return layer


@cache
def _class_of(kind: type, minor: int) -> type:
    if kind in (keras.layers.Bidirectional, keras.layers.TimeDistributed):
        return type(kind.__name__, (_Wrapping, kind), {})
    if kind is keras.layers.MultiHeadAttention:
        return type(kind.__name__, (_Attending, kind), {"reads_masks": minor >= 10})
    is_merge = issubclass(kind, Merge) and kind is not keras.layers.Dot
    return type(kind.__name__, (_Merging, kind), {}) if is_merge else kind


class _Wrapping:
    """A sequence that comes out has the mask of the one that went in."""

    def compute_mask(self, _: Value, mask: Value) -> list[Value] | None:
        count = 1 if getattr(self, "merge_mode", True) else 2
        return [mask] * count if getattr(self, "return_sequences", True) else None


class _Attending:
    """The inputs keep their masks, and a padded query weighs all keys alike."""

    reads_masks: bool

    def call(
        self,
        query: Value,
        value: Value,
        key: Value = None,
        attention_mask: Value = None,
        training: bool | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
    ) -> Any:
        inputs = query, value, value if key is None else key
        masks = [] if attention_mask is None else [tf.cast(attention_mask, tf.bool)]
        for x, axis in zip(inputs, (2, 1, 1), strict=True):
            if self.reads_masks and (mask := get_keras_mask(x)) is not None:
                masks.append(tf.expand_dims(mask, axis))
        return super().call(  # type: ignore[misc]
            *map(tf.identity, inputs),
            attention_mask=reduce(tf.logical_and, masks) if masks else None,
            training=training,
            use_causal_mask=use_causal_mask,
            return_attention_scores=return_attention_scores,
        )

    def compute_mask(self, _: Value, mask: Value) -> Value | None:
        return mask if self.reads_masks else None

    def _masked_softmax(self, scores: Value, mask: Value = None) -> Value:
        """The scores' axes are the batch, the heads, the queries and the keys."""
        if mask is not None:
            mask = mask[:, None] if len(mask.shape) == 3 else mask
            scores = tf.where(mask, scores, tf.constant(-1e9, scores.dtype))
        return super()._masked_softmax(scores)  # type: ignore[misc]


class _Merging:
    """A step counts only if it does in every input, and one that does not keeps its values."""

    def _merge_function(self, inputs: list[Value]) -> Value:
        # A copy has no mask.
        return super()._merge_function(list(map(tf.identity, inputs)))  # type: ignore[misc]

    def compute_mask(self, inputs: list[Value], mask: Any = None) -> Value | None:
        masks = [each for each in mask or () if each is not None]
        axis, rank = getattr(self, "axis", -1), len(inputs[0].shape)
        if masks and axis % rank != rank - 1:
            return super().compute_mask(inputs, mask)  # type: ignore[misc]
        return reduce(keras.ops.logical_and, masks) if masks else None


class Operation(keras.Layer):
    """One call of a function of TensorFlow's, with the constants that the file gives it."""

    def __init__(self, function: str, name: str) -> None:
        super().__init__(name=name, autocast=False)
        module, _, last = function.rpartition(".")
        if module == "__operators__" and last in _OPERATORS:
            self._function = _OPERATORS[last]
        elif module in _MODULES and last in _PLAIN.split():
            self._function = operator.attrgetter(function)(tf)
        else:
            raise CrosstrainError(
                f'its layer "{name}" calls tf.{function}, which is not among the plain operations '
                "that a file may name; give `call` a function that builds the model"
            )

    def applied(self, first: Any, named: dict[str, Any]) -> Any:
        parts = tf.nest.flatten((first, named))
        places = [n for n, each in enumerate(parts) if isinstance(each, keras.KerasTensor)]

        def call(tensors: list[Value]) -> Any:
            given = dict(zip(places, tensors, strict=True))
            own = [given.get(n, _in_type(each, self.compute_dtype)) for n, each in enumerate(parts)]
            x, options = tf.nest.pack_sequence_as((first, named), own)
            # TensorFlow would make a number on the left a float32.
            if all(isinstance(each, float) for each in tf.nest.flatten(x)):
                x = tf.constant(x, self.compute_dtype)
            return self._function(x, **options)

        self._call = call
        return self([parts[n] for n in places])

    def call(self, tensors: list[Value]) -> Any:
        return self._call(tensors)


def _in_type(value: Any, dtype: str) -> Any:
    return dtype if isinstance(value, str) and value == "float32" else value


def _index(spec: Any) -> Any:
    if isinstance(spec, dict):
        return slice(spec["start"], spec["stop"], spec["step"])
    return tuple(map(_index, spec)) if isinstance(spec, list | tuple) else spec
