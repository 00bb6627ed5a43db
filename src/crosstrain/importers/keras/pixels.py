"""Find the range of pixels that a Keras model was written for.

The model is called on a black and a white image, as far as its first layer that learns. What that
layer gets shows how the model scales its input, whether by a layer, a function or plain arithmetic.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import keras
import numpy as np

from crosstrain.graph.graph import Normalisation
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.original import Loading
from crosstrain.models.pretrained import IMAGENET_MEAN, IMAGENET_STD

_BYTES: Normalisation = (0.0,), (1 / 255,)
# The modes of `keras.applications.imagenet_utils.preprocess_input`.
_MODES: dict[str, Normalisation] = {
    "caffe": (tuple(each / 255 for each in (123.68, 116.779, 103.939)), (1 / 255,), (2, 1, 0)),
    "tf": ((0.5,), (0.5,)),
    "torch": (IMAGENET_MEAN, IMAGENET_STD),
}
# A network's name is the user's to change, and its layers' names are not. Each row has the family,
# its first layer, a layer that tells it from the rows below, and its mode. The last four scale
# their own pixels unless they are made with `include_preprocessing=False`.
_APPLICATIONS = (
    ("DenseNet", "conv1_conv", "conv2_block1_concat", "torch"),
    ("ResNetV2", "conv1_conv", "conv2_block1_preact_bn", "tf"),
    ("ResNet", "conv1_conv", "conv2_block1_add", "caffe"),
    ("Xception", "block1_conv1", "block2_sepconv1", "tf"),
    ("VGG", "block1_conv1", "block5_conv3", "caffe"),
    ("MobileNet", "conv1", "conv_pw_13_relu", "tf"),
    ("MobileNetV2", "Conv1", "expanded_conv_depthwise", "tf"),
    ("NASNet", "stem_conv1", "reduction_conv_1_stem_1", "tf"),
    ("InceptionV3", r"conv2d(_\d+)?", "mixed9_1", "tf"),
    ("InceptionResNetV2", r"conv2d(_\d+)?", "mixed_7a", "tf"),
    ("MobileNetV3", "conv", "expanded_conv_depthwise", "tf"),
    ("EfficientNetV2", "stem_conv", "block6o_project_conv", "tf"),
    ("EfficientNetV2", "stem_conv", "block6h_project_conv", "torch"),
    ("ConvNeXt", ".*_stem_conv", ".*_stage_0_block_0_layer_scale", "torch"),
)
# A model for bytes shrinks the step from 0 to 1 to 1/255 or so, beside its own offset. One for
# pixels from 0 to 1 has no reason to shrink it at all.
_LEAST_STEP, _MOST_STEP = 1e-3, 1 / 15
_OVERRIDE = "; the experiment's `input: {mean: ..., std: ...}` overrides that"


@dataclass
class _Arrival(BaseException):
    """Ends a pass at the first layer that learns. Keras would reword any `Exception`."""

    layer: Any
    inputs: np.ndarray
    inside: list[Any]
    is_rescaled: bool


def expected(model: Callable[..., object], input_spec: InputSpec) -> Loading:
    """The model must serve nothing else, since a pass may change it."""
    if not input_spec.takes_default_pixels:
        return Loading()
    images, *others = input_spec.arguments(input_spec.zeros(2))
    images[1] = 1
    if not (arrival := _first_learning(lambda x: model(x, *others), images)):
        return Loading()
    black, white = arrival.inputs
    step = np.abs(white - black).max() / max(1, np.abs(black).max())
    if _LEAST_STEP < step < _MOST_STEP:
        return Loading(_BYTES, (f"it scales its own pixels, so it gets 0 to 255{_OVERRIDE}",))
    is_untouched = not black.any() and abs(white.max() - 1) < 1e-5 and not arrival.is_rescaled
    if is_untouched and (found := _application(arrival)):
        family, mode = found
        # A network for other than three channels has no ImageNet weights, or means.
        if mode == "tf" or black.shape[-1] == 3:
            note = f"it gets its pixels as keras.applications prepares them for {family}"
            return Loading(_MODES[mode], (note + _OVERRIDE,))
    return Loading()


def _first_learning(model: Callable[[np.ndarray], object], images: np.ndarray) -> _Arrival | None:
    real, inside, called = keras.Layer.__call__, list[Any](), list[Any]()

    def call(layer: Any, *given: Any, **named: Any) -> Any:
        if _learns(layer):
            first = next(filter(keras.ops.is_tensor, keras.tree.flatten((given, named))), ())
            is_rescaled = any(isinstance(each, keras.layers.Rescaling) for each in called)
            raise _Arrival(layer, np.asarray(first), inside[:], is_rescaled)
        called.append(layer)
        inside.append(layer)
        output = real(layer, *given, **named)
        inside.pop()
        return output

    try:
        with patch.object(keras.Layer, "__call__", call):
            model(images)
    except _Arrival as arrival:
        return arrival if arrival.inputs.shape[:1] == (len(images),) else None
    return None


def _learns(layer: Any) -> bool:
    """A norm's stored statistics tell of the pixels that it has seen, so the pass goes through."""
    norms = keras.layers.Normalization | keras.layers.BatchNormalization
    inner = layer._flatten_layers(include_self=False, recursive=False)
    return bool(layer.weights) and not (isinstance(layer, norms) or any(e.weights for e in inner))


def _application(arrival: _Arrival) -> tuple[str, str] | None:
    names = [
        each.name
        for outer in arrival.inside
        for each in outer._flatten_layers(include_self=False, recursive=False)
    ]
    for family, first, marker, mode in _APPLICATIONS:
        is_first = re.fullmatch(first, arrival.layer.name)
        if is_first and any(re.fullmatch(marker, name) for name in names):
            return family, mode
    return None
