"""Train a port's `model.py` in each framework's usual loop."""

import itertools
import runpy
from collections.abc import Iterator
from typing import Any

import numpy as np
from turns import Request, Turns, noise


def batches(request: Request, channels_first: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    parts = [
        np.split(each, len(each) // request["batch_size"])
        for each in noise(request, channels_first)
    ]
    return itertools.cycle(zip(*parts, strict=True))


def in_torch(model: Any, request: Request, turns: Turns) -> None:
    import torch

    # `stock` updates with these calls, and it is the models that are compared.
    optimizer = torch.optim.Adam(model.train().parameters(), request["lr"], foreach=True)
    for batch in batches(request, channels_first=True):
        inputs, labels = map(torch.from_numpy, batch)
        loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())
        # `stock` frees its gradients here too. Any earlier, glibc would hand back the whole heap.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        turns.step_ended()


def in_paddle(model: Any, request: Request, turns: Turns) -> None:
    import paddle

    model.train()
    optimizer = paddle.optimizer.Adam(request["lr"], parameters=model.parameters())
    for batch in batches(request, channels_first=True):
        inputs, labels = map(paddle.to_tensor, batch)
        logits = model(inputs).flatten(0, -2)
        paddle.nn.functional.cross_entropy(logits, labels.flatten()).backward()
        optimizer.step()
        optimizer.clear_grad()
        turns.step_ended()


def in_keras(model: Any, request: Request, turns: Turns) -> None:
    import keras
    import tensorflow as tf

    class Timing(keras.callbacks.Callback):
        on_train_batch_end = turns.step_ended

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(request["lr"]), loss)
    data = tf.data.Dataset.from_tensor_slices(noise(request)).repeat()
    # As in `stock`, the graph then knows the batch's size.
    data = data.batch(request["batch_size"], drop_remainder=True).prefetch(1)
    model.fit(data, steps_per_epoch=10**6, shuffle=False, verbose=0, callbacks=[Timing()])


def in_flax(model: Any, request: Request, turns: Turns) -> None:
    import optax
    from flax import nnx

    @nnx.jit
    def step(model: Any, optimizer: Any, inputs: Any, labels: Any) -> Any:
        def loss_of(model: Any) -> Any:
            return optax.softmax_cross_entropy_with_integer_labels(model(inputs), labels).mean()

        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return loss

    model.train()
    optimizer = nnx.Optimizer(model, optax.adam(request["lr"]), wrt=nnx.Param)
    for batch in batches(request, channels_first=False):
        step(model, optimizer, *batch).block_until_ready()
        turns.step_ended()


def train(request: Request, turns: Turns) -> None:
    loop = {"torch": in_torch, "paddle": in_paddle, "tensorflow": in_keras, "jax": in_flax}
    model = runpy.run_path(f"{request['ports']}/{request['framework']}/model.py")["load"]()
    loop[request["framework"]](model, request, turns)
