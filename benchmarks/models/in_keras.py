"""The models of in_torch.py, in Keras."""

import keras
from keras import layers


def Lstm(classes: int, steps: int, inputs: int, width: int) -> keras.Model:
    both_ways = (layers.Bidirectional(layers.LSTM(width, return_sequences=True)) for _ in range(2))
    start = keras.Input((steps * inputs,)), layers.Reshape((steps, inputs))
    return keras.Sequential(
        [*start, *both_ways, layers.GlobalAveragePooling1D(), layers.Dense(classes)]
    )


def block(x: keras.KerasTensor, outputs: int) -> keras.KerasTensor:
    for _ in range(2):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv3D(outputs, 3, padding="same")(x)))
    return x


def UNet(classes: int, side: int, width: int) -> keras.Model:
    source = keras.Input((side**3,))
    skips = [block(layers.Reshape((side, side, side, 1))(source), width)]
    for channels in (2 * width, 4 * width):
        skips.append(block(layers.MaxPool3D(2)(skips[-1]), channels))
    x = skips.pop()
    for channels in (2 * width, width):
        x = layers.Concatenate()([layers.Conv3DTranspose(channels, 2, 2)(x), skips.pop()])
        x = block(x, channels)
    return keras.Model(source, layers.GlobalAveragePooling3D()(layers.Conv3D(classes, 1)(x)))
