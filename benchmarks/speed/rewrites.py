"""The parts of `tuned`, and how to undo each one inside a worker."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from crosstrain.backends import api, load_part, network
from crosstrain.backends.operations import Operations
from crosstrain.graph.rewrites import convolutions, sequences, volumes

ALL = ("tensorflow", "paddle", "torch", "jax")


class Rewrite(NamedTuple):
    workload: str
    """A workload to which the rewrite applies."""
    frameworks: tuple[str, ...]
    undo: Callable[[str], None]


def _method(name: str) -> Callable[[str], None]:
    choose = convolutions.Choices.method_for

    def method_for(choices: convolutions.Choices, *given: Any) -> Any:
        return choose(replace(choices, methods=set(choices.methods) - {name}), *given)

    return lambda _: setattr(convolutions.Choices, "method_for", method_for)


def _preferring(change: Callable[[Any], dict[str, Any]]) -> Callable[[str], None]:
    def undo(backend: str) -> None:
        own = load_part(backend, "backend").Backend
        preferences = own.preferences
        own.preferences = lambda *given: replace(wants := preferences(*given), **change(wants))

    return undo


def _pass(left_out: sequences.Pass) -> Callable[[str], None]:
    return _preferring(lambda wants: {"passes": [p for p in wants.passes if p is not left_out]})


def _pools(wants: Any) -> dict[str, Any]:
    methods = set(wants.convolutions.methods) - {"pools"}
    return {"convolutions": replace(wants.convolutions, methods=methods)}


def _one_shard(backend: str) -> None:
    api.NetworkSpec.shards = 1
    _preferring(lambda _: {"shards": 1})(backend)


def _even_shards(backend: str) -> None:
    network.odd_runs = lambda length, count: [api.share_of(length, n, count) for n in range(count)]


def _own_max_pool(backend: str) -> None:
    own = load_part(backend, "ops").Operations
    pool = own.max_pool
    own.max_pool = lambda ops, *x, **how: pool(own(replace(ops.spec, preset="stock")), *x, **how)


def _setting(part: str, path: str, value: Callable[[Any], Any]) -> Callable[[str], None]:
    def undo(backend: str) -> None:
        module, (owner, _, name) = load_part(backend, part), path.rpartition(".")
        setattr(getattr(module, owner) if owner else module, name, value(module))

    return undo


REWRITES = {
    "the Fourier domain": Rewrite("lenet", ALL, _method("fourier")),
    "pool first": Rewrite("lenet", ALL, lambda _: setattr(api, "pool_first", lambda graph: graph)),
    "skipped taps": Rewrite("resnet18", ALL, _method("taps")),
    "the first convolution as a product": Rewrite("pool-cnn", ("paddle", "jax"), _method("thin")),
    "pools on slabs": Rewrite("pool-cnn", ("paddle", "torch", "jax"), _preferring(_pools)),
    "pools by comparisons": Rewrite("pool-cnn", ("jax",), _own_max_pool),
    "odd shards": Rewrite("convnet", ("tensorflow", "paddle"), _even_shards),
    "gathered patches": Rewrite("resnet18", ("paddle",), _method("patches")),
    "3-D convolutions by slices": Rewrite("unet", ("paddle", "jax"), _pass(volumes.by_slices)),
    "dense layers as convolutions": Rewrite(
        "vit", ("torch",), _setting("ops", "_FEWEST_ROWS", lambda _: math.inf)
    ),
    "1×1 convolutions as products": Rewrite("depthwise", ("paddle", "jax"), _method("pointwise")),
    "shifted maps": Rewrite("depthwise", ("paddle", "jax"), _method("shifts")),
    "shards on threads": Rewrite("vit", ("tensorflow", "paddle"), _one_shard),
    "joined slices": Rewrite(
        "indexed vit", ("tensorflow", "torch"), _pass(sequences.joined_slices)
    ),
    "only the tokens read": Rewrite("vit", ALL, _pass(sequences.tokens_read)),
    "flat linear layers": Rewrite("gpt", ("tensorflow", "jax"), _pass(sequences.flat_linear)),
    "a fused GELU": Rewrite(
        "gpt", ("tensorflow",), _setting("ops", "Operations.gelu", lambda _: Operations.gelu)
    ),
}


def undo(name: str, backend: str) -> None:
    REWRITES[name].undo(backend)
