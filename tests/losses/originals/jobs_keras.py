"""Models, losses and metrics as people write them in Keras."""

import keras
import tensorflow as tf
from keras import layers, ops, regularizers


class Spread(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x


def penalised():
    numbers, ids = keras.Input((5,)), keras.Input((4,), dtype="int32")
    words = layers.GlobalAveragePooling1D()(layers.Embedding(9, 3)(ids))
    hidden = layers.Dense(
        4,
        "tanh",
        kernel_regularizer=regularizers.L1(0.01),
        bias_regularizer=regularizers.L1L2(0.02, 0.03),
        activity_regularizer=regularizers.L2(0.01),
    )(numbers)
    joined = Spread()(layers.concatenate([words, hidden]))
    return keras.Model([numbers, ids], layers.Dense(3, kernel_regularizer="l2")(joined))


def named():
    inputs = {"x": keras.Input((5,)), "words": keras.Input((4,), dtype="int32")}
    words = layers.Flatten()(layers.Embedding(9, 3)(inputs["words"]))
    return keras.Model(inputs, {"a": layers.Dense(3)(inputs["x"]), "b": layers.Dense(3)(words)})


def dice(outputs, label):
    chances, wanted = tf.nn.softmax(outputs["a"] + outputs["b"]), tf.one_hot(label, 3)
    both, either = (tf.reduce_sum(x, 0) for x in (chances * wanted, chances + wanted))
    return 1 - tf.reduce_mean((2 * both + 1) / (either + 1))


def right(outputs, label):
    return ops.mean(keras.metrics.sparse_categorical_accuracy(label, outputs["a"]))


def entropy(model, x):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return loss(x["label"], model([x["numbers"], x["ids"]]))


def by_name(function):
    return lambda model, x: function(model({"x": x["numbers"], "words": x["ids"]}), x["label"])


JOBS = {
    "penalised": (penalised, entropy, None),
    "compiled": (penalised, entropy, None),
    "dice": (named, by_name(dice), by_name(right)),
}


def trainer(make, loss):
    keras.utils.set_random_seed(0)
    model, optimizer = make(), keras.optimizers.SGD(0.2)

    def score(function, batch):
        return function(model, {name: tf.constant(x) for name, x in batch.items()})

    def step(batch):
        with tf.GradientTape() as tape:
            value = score(loss, batch) + sum(model.losses)
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        return float(value)

    return step, lambda *given: float(score(*given))
