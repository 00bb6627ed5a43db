"""A random model in any framework, with names and orders of its own, and at most one fault.

`plan` decides the model, and `Scrambled` how it is written: each layer's name, the order in which
the layers are made, and the order in which parallel ones run.
"""

import importlib
import random
from typing import NamedTuple

SIDE, WIDTH = 8, 6
FAULTS = {
    "conv": {"dilation": "dilation", "no_bias": "bias", "frozen": "frozen"},
    "batch_norm": {"epsilon": "epsilon", "momentum": "momentum"},
    "layer_norm": {"epsilon": "epsilon"},
    "activation": {"other": "activation"},
    "pool": {"other": "pooling"},
    "dropout": {"rate": "rate"},
    "dense": {"no_bias": "bias", "frozen": "frozen"},
}
"""For each kind of layer, its faults and a word that the cause must hold."""
_BLOCKS = {
    "plain": "conv batch_norm activation",
    "residual": "conv batch_norm activation conv",
    "branches": "conv activation conv conv",
    "pooled": "pool",
    "flat": "dense activation",
    "gated": "dense activation dense dense dropout",
    "attention": "layer_norm dense dense dense dense",
}


class Layer(NamedTuple):
    kind: str
    inputs: int
    activation: str


def plan(seed):
    """List the blocks, each with its layers."""
    generator, blocks = random.Random(seed), []
    images = generator.choices(
        ["plain", "residual", "branches", "pooled"], k=generator.randint(1, 3)
    )
    tokens = generator.choices(["gated", "attention"], k=generator.randint(1, 2))
    for block in ["plain", *images, *tokens, "flat"]:
        sizes = {(0, 0): 3, ("branches", 3): 2 * WIDTH, ("flat", 0): SIDE * SIDE * WIDTH}
        layers = []
        for n, kind in enumerate(_BLOCKS[block].split()):
            inputs = sizes.get((len(blocks), n), sizes.get((block, n), WIDTH))
            layers.append(Layer(kind, inputs, generator.choice(["relu", "tanh", "gelu"])))
        blocks.append((block, layers))
    return blocks


def layers_of(seed):
    return [layer for _, layers in plan(seed) for layer in layers]


def names(seed, style):
    return [
        f"n{n}" for n in random.Random(f"{seed} {style}").sample(range(99), len(layers_of(seed)))
    ]


def choose_fault(seed):
    """Give the number of a layer, and its fault."""
    generator, layers = random.Random(f"{seed} fault"), layers_of(seed)
    kind = generator.choice(sorted({each.kind for each in layers}))
    number = generator.choice([n for n, each in enumerate(layers) if each.kind == kind])
    return number, generator.choice(sorted(FAULTS[kind]))


def Scrambled(framework, seed, style, is_faulty=False):
    kit, own = importlib.import_module(f"kit_{framework}"), names(seed, style)
    faults = dict([choose_fault(seed)] if is_faulty else [])
    made = list(enumerate(layers_of(seed)))
    random.Random(style).shuffle(made)

    def forward(model, x):
        generator, left, is_image = random.Random(f"{seed} {style}"), iter(own), True

        def side_by_side(*functions):
            order = generator.sample(range(len(functions)), len(functions))
            results = {n: functions[n]() for n in order}
            return [results[n] for n in range(len(functions))]

        for block, layers in plan(seed):
            if is_image and block in ("gated", "attention"):
                x, is_image = kit.to_tokens(x), False
            f = [getattr(model, next(left)) for _ in layers]
            x = _run(kit, block, f, x, side_by_side)
        return x

    return kit.model({own[n]: kit.layer(own[n], *each, faults.get(n)) for n, each in made}, forward)


def _run(kit, block, f, x, side_by_side):
    if block == "branches":
        return f[3](kit.join(side_by_side(lambda: f[1](f[0](x)), lambda: f[2](x))))
    if block == "gated":
        gate, value = side_by_side(lambda: f[1](f[0](x)), lambda: f[2](x))
        return x + f[4](f[3](gate * value))
    if block == "attention":
        y = f[0](x)
        return x + f[4](kit.attend(*side_by_side(*(lambda g=g: g(y) for g in f[1:4]))))
    y = kit.flatten(x) if block == "flat" else x
    for each in f:
        y = each(y)
    return x + y if block == "residual" else y
