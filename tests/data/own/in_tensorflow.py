"""Pipelines as tf.data's users write them. Example n holds n in every value of its input."""

import keras
import numpy as np
import tensorflow as tf

AUTOTUNE = tf.data.AUTOTUNE


def numbers(first, count):
    values = np.arange(first, first + count)
    return tf.data.Dataset.from_tensor_slices((np.ones((2, 4)) * values[:, None, None], values % 3))


def with_test(train):
    return {"train": train, "test": numbers(30, 6).batch(4)}


def same(x, y):
    return x * 1, y


def plain():
    return with_test(numbers(0, 30))


def shuffled():
    train = numbers(0, 30).map(same, num_parallel_calls=AUTOTUNE).cache().shuffle(100)
    return with_test(train.batch(8, drop_remainder=True).prefetch(AUTOTUNE))


def mapped():
    return with_test(numbers(0, 30).shuffle(100).batch(2).map(same).prefetch(AUTOTUNE))


def streamed():
    spec = numbers(0, 30).element_spec
    return with_test(tf.data.Dataset.from_generator(lambda: numbers(0, 30), output_signature=spec))


def taken():
    return with_test(numbers(0, 30).repeat().take(30).batch(8))


def augmented():
    tf.random.set_seed(1)

    def jitter(x, y):
        return x + tf.random.uniform((), 0, 0.5, x.dtype), y

    return numbers(0, 36).shuffle(100).map(jitter, num_parallel_calls=AUTOTUNE).batch(8)


def with_a_layer():
    dropout = keras.layers.Dropout(0.5, seed=1)

    def jitter(x, y):
        return tf.cast(x, "float32") + dropout(tf.ones_like(x), training=True) / 8, y

    return numbers(0, 36).shuffle(100).batch(8).map(jitter)


def with_python():
    rng = np.random.default_rng(0)

    def jitter(x, y):
        return x + tf.numpy_function(lambda: rng.random() / 2, [], "float64"), y

    return numbers(0, 36).map(jitter, num_parallel_calls=AUTOTUNE).batch(8)


def sequences(is_mapped=False):
    def pipeline(lengths):
        rows = tf.data.Dataset.from_tensor_slices(lengths)
        batches = rows.map(lambda n: (tf.range(n, 0, -1), n % 2)).shuffle(9).padded_batch(2)
        return batches.map(same) if is_mapped else batches

    return {"train": pipeline([2, 5, 3, 4]), "test": pipeline([6])}


def dropping():
    return with_test(numbers(0, 30).shuffle(100).batch(8, drop_remainder=True).map(same))


def ragged_batches():
    rows = tf.data.Dataset.from_tensor_slices([2, 5, 3, 4]).map(lambda n: (tf.range(n, 0, -1), 1))
    return {"train": rows.ragged_batch(2).map(same), "test": sequences()["test"]}


def windows():
    rows = tf.data.Dataset.range(50).batch(5, drop_remainder=True)
    return rows.map(lambda row: (row[:-1], row[1:]))


def failing():
    numbers = tf.data.Dataset.range(400).map(lambda n: tf.cast(n, "float32"))
    return numbers.map(lambda x: (tf.debugging.check_numerics(1 / (x - 300), "inverse"), 0))


def with_names():
    columns = {"a": [0.5] * 5, "b": np.arange(5), "name": list("abcde")}
    return tf.data.Dataset.from_tensor_slices((columns, [1] * 5)).batch(2)


def endless():
    return numbers(0, 30).repeat().filter(lambda _, y: y > 0).batch(8)
