"""Keras models that expect other pixels than 0 to 1, and what Keras itself would give each.

`python keras_pixels.py` writes how far the default input is from that.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
from keras import applications, layers

from crosstrain.importers.factory import ModelSource, OriginalFactory
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.keras.importer import Original
from crosstrain.models.layers.imported import Keras
from crosstrain.study.experiments import Input
from crosstrain.training.transforms import Preprocessing

SHAPE = (75, 75, 3)


def chain(*steps):
    x = images = keras.Input(SHAPE)
    for step in steps:
        x = step(x)
    return keras.Model(images, layers.Dense(3)(layers.GlobalAveragePooling2D()(x)))


def network(kind, **args):
    return getattr(applications, kind)(weights=None, include_top=False, input_shape=SHAPE, **args)


def from_file(model):
    model.save("saved.keras")
    return keras.saving.load_model("saved.keras")


class Dividing(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3)

    def call(self, x):
        return self.dense(keras.ops.mean(x / 127.5 - 1, (1, 2)))


def as_bytes(x):
    return x


def as_fractions(x):
    return x / 255


def of(module):
    return getattr(applications, module).preprocess_input


def application(kind, module, **args):
    return lambda: network(kind, **args), of(module)


BARE = {"include_preprocessing": False}
SMALL = {
    "plain": (chain, as_fractions),
    "rescaling": (lambda: chain(layers.Rescaling(1 / 255)), as_bytes),
    "nested": (
        lambda: chain(layers.ZeroPadding2D(), keras.Sequential([layers.Rescaling(1 / 127.5, -1)])),
        as_bytes,
    ),
    "subclassed": (Dividing, as_bytes),
    "adapted": (lambda: chain(layers.Normalization(mean=120.0, variance=4000.0)), as_bytes),
    "preprocess_input": (lambda: chain(of("resnet")), as_bytes),
    "the docs' wrapper": (lambda: chain(lambda x: of("resnet")(x * 255)), as_fractions),
    "there and back": (lambda: chain(lambda x: x * 255, layers.Rescaling(1 / 255)), as_fractions),
    "for fractions": (lambda: chain(layers.Rescaling(2, -1)), as_fractions),
    "further in": (lambda: chain(layers.Conv2D(2, 1), layers.Rescaling(1 / 255)), as_fractions),
}
LARGE = {
    "ResNet50": application("ResNet50", "resnet"),
    "ResNet50V2": application("ResNet50V2", "resnet_v2"),
    "DenseNet121": application("DenseNet121", "densenet"),
    "VGG16": application("VGG16", "vgg16"),
    "Xception": application("Xception", "xception"),
    "InceptionV3": application("InceptionV3", "inception_v3"),
    "InceptionResNetV2": application("InceptionResNetV2", "inception_resnet_v2"),
    "NASNetMobile": application("NASNetMobile", "nasnet"),
    "MobileNetV2": application("MobileNetV2", "mobilenet_v2", name="renamed"),
    "MobileNetV3Small": application("MobileNetV3Small", "mobilenet_v3"),
    "EfficientNetB0": application("EfficientNetB0", "efficientnet"),
    "EfficientNetV2B0": application("EfficientNetV2B0", "efficientnet_v2"),
    "ConvNeXtTiny": application("ConvNeXtTiny", "convnext"),
    "bare MobileNetV3": (lambda: network("MobileNetV3Small", **BARE), of("mobilenet")),
    "bare EfficientNetV2": (lambda: network("EfficientNetV2B0", **BARE), of("densenet")),
    "bare ConvNeXt": (lambda: network("ConvNeXtTiny", **BARE), of("densenet")),
    "wrapped and saved": (lambda: from_file(chain(network("MobileNet"))), of("mobilenet")),
    "wrapped with its scaling": (
        lambda: chain(lambda x: of("mobilenet")(x * 255), network("MobileNet")),
        as_fractions,
    ),
}


def make(name):
    return (SMALL | LARGE)[name][0]()


def error_of(name, preprocess):
    layer, input_spec = (
        Keras(call=f"{__file__}:make", args={"name": name}),
        InputSpec(SHAPE, takes_default_pixels=True),
    )
    maker = OriginalFactory.tried_out(ModelSource(Original, layer, input_spec, name), 3, 0)
    normalisation = maker.loading.normalisation
    pixels = np.random.default_rng(0).integers(0, 256, (2, *SHAPE), np.uint8)
    found = Preprocessing(Input(), *normalisation or ((0.0,), (1.0,)))(pixels)
    expected = preprocess(pixels.astype(np.float32))
    return float(np.abs(found - expected).max() / np.abs(expected).max())


if __name__ == "__main__":
    cases = {"small": SMALL, "large": LARGE}[sys.argv[1]]
    errors = {name: error_of(name, preprocess) for name, (_, preprocess) in cases.items()}
    Path("found.json").write_text(json.dumps(errors))
