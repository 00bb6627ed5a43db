"""JAX as its tutorials write it: one jitted step over a tree of arrays, with nothing set."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from turns import Request, Turns, noise


def initial(layer: Request) -> Any:
    inputs, outputs = layer["in_shape"][-1], layer["out_shape"][-1]
    match layer["kind"]:
        case "residual":
            return [list(map(initial, layer[side])) for side in ("layers", "shortcut")]
        case "batch_norm":
            return jnp.ones(inputs), jnp.zeros(inputs)
        case "conv" | "dense":
            shape = (
                (*[layer["size"]] * 2, inputs // layer["groups"]) if "size" in layer else [inputs]
            )
            weight = jax.nn.initializers.he_normal()(jax.random.key(0), (*shape, outputs))
            return weight, jnp.zeros(outputs) if layer["bias"] else None
    return None


def apply(described: list[Request], parameters: Any, x: Any, key: Any) -> Any:
    for layer, own in zip(described, parameters, strict=True):
        if "pads" in layer:
            size, strides = [layer["size"]] * 2, [layer["stride"]] * 2
            pads = layer["pads"][:2], layer["pads"][2:]
        match layer["kind"]:
            case "conv":
                layouts = "NHWC", "HWIO", "NHWC"
                x = lax.conv_general_dilated(
                    x, own[0], strides, pads, None, None, layouts, layer["groups"]
                )
            case "dense":
                x = x @ own[0]
            case "max_pool":
                window = (1, *size, 1), (1, *strides, 1), ((0, 0), *pads, (0, 0))
                x = lax.reduce_window(x, -np.inf, lax.max, *window)
            case "batch_norm":
                x = jax.nn.standardize(x, (0, 1, 2)) * own[0] + own[1]
            case "dropout":
                x = x * jax.random.bernoulli(key, 1 - layer["rate"], x.shape) / (1 - layer["rate"])
            case "residual":
                main = apply(layer["layers"], own[0], x, key)
                x = main + apply(layer["shortcut"], own[1], x, key)
            case "relu":
                x = jax.nn.relu(x)
            case "global_avg_pool":
                x = x.mean((1, 2))
            case "flatten":
                x = x.reshape(len(x), -1)
        if layer.get("bias"):
            x = x + own[1]
    return x


def train(request: Request, turns: Turns) -> None:
    def loss_of(parameters: Any, images: Any, labels: Any, number: Any) -> Any:
        logits = apply(request["layers"], parameters, images, jax.random.key(number))
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    @jax.jit
    def step(parameters: Any, m: Any, v: Any, images: Any, labels: Any, number: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(parameters, images, labels, number)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, gradients)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, gradients)
        rate = request["lr"] * jnp.sqrt(1 - 0.999**number) / (1 - 0.9**number)
        moved = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), parameters, m, v)
        return loss, moved, m, v

    parameters, (images, labels) = list(map(initial, request["layers"])), noise(request)
    state = [parameters, *[jax.tree.map(jnp.zeros_like, parameters)] * 2]
    for number in itertools.count(1):
        rows = np.random.default_rng(number).choice(len(labels), request["batch_size"])
        loss, *state = step(*state, images[rows], labels[rows], number)
        loss.block_until_ready()
        turns.step_ended()
