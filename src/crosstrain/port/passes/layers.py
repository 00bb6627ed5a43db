"""Give each operation that reads only its own tensors a layer, which holds them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from crosstrain.port.lengths import is_free
from crosstrain.port.passes.matching import STORED_MOVEMENTS
from crosstrain.port.program import (
    RANDOM,
    Op,
    Path,
    Program,
    Span,
    Value,
    inverse,
    leaves,
    shared_start,
    substitute,
)
from crosstrain.port.weights import Layer, Stored, Traits

ROLES = {
    **dict.fromkeys(("linear", "conv", "conv_transpose"), ("weight", "bias")),
    **dict.fromkeys(("layer_norm", "group_norm"), ("weight", "bias")),
    **dict.fromkeys(("rms_norm", "prelu", "embedding"), ("weight",)),
    "batch_norm": ("weight", "bias", "mean", "variance"),
    "recurrent": ("weights",),
}
RECURRENT_ROLES = ("weight", "recurrent_weight", "bias", "recurrent_bias")
_SUFFIXES = ("weight", "kernel", "gamma", "scale", "embedding", "embeddings", "alpha")


class _Use(NamedTuple):
    op: Op
    stored: Stored


def with_layers(
    program: Program, traits: Mapping[str, Traits], matrix_order: Callable[[str], tuple[int, ...]]
) -> None:
    """`matrix_order` gives the target's layout of a layer's matrix, for one that is tied."""
    stored = _stored_values(program)
    uses, wanted = defaultdict[str, list[_Use]](list), dict[Op, dict[str, Stored]]()
    for op in (op for op in program.ops if not (op.outputs and op.output in stored)):
        for own in (stored[x] for x in op.inputs if x in stored):
            for name in own.sources:
                uses[name].append(_Use(op, own))
        if (weights := _weights(op, stored)) is not None:
            wanted[op] = weights
    shapes = {op["name"]: op.output.shape for op in program.named("tensor")}
    keys = {op: _signature(op, weights) for op, weights in wanted.items()}
    shared = {name for name, own in uses.items() if _is_shared(name, own, keys, shapes)}
    layers, owners = dict[Any, Layer](), dict[str, tuple[Layer, Stored]]()
    for op, weights in wanted.items():
        tied = {name: x for x in weights.values() for name in x.sources if name in shared}
        may_tie = op.name in ("linear", "embedding") and all(
            x.order and x is weights["weight"] and uses[name][0].op is op
            for name, x in tied.items()
        )
        if tied and not (may_tie or keys[op] in layers):
            continue
        layer = layers.setdefault(keys[op], Layer(op.name, weights, bool(tied)))
        owners |= {name: (layer, x) for name, x in tied.items()}
        sources = [name for each in weights.values() for name in each.sources]
        op.label = _layer_path(traits[sources[0]].path) if sources else ()
        op.args = {k: x for k, x in op.args.items() if k not in ROLES[op.name]} | {"layer": layer}
        op.outputs = op.outputs[:1] if op.name == "batch_norm" else op.outputs
    program.prune()
    _with_lone_tensors(program, stored, owners, traits, matrix_order)


def _with_lone_tensors(
    program: Program,
    stored: Mapping[Value, Stored],
    owners: Mapping[str, tuple[Layer, Stored]],
    traits: Mapping[str, Traits],
    matrix_order: Callable[[str], tuple[int, ...]],
) -> None:
    lone, before = dict[Any, Layer](), dict[Op, list[Op]]()
    for op in program.named("tensor", "constant"):
        own, name = stored[op.output], op.args.get("name", "")
        if name in owners:
            layer, weight = owners[name]
            target = weight.transposed(*matrix_order(layer.kind))
            before[op] = [op.beside("weight", target.shape, layer=layer)]
            op.become("transpose", x=before[op][0].output, order=inverse(target.order or ()))
            continue
        # Each module keeps its own constants.
        key = name or (own.key, tuple(call.module for call in op.calls))
        op.become("weight", layer=lone.setdefault(key, Layer("tensor", {"weight": own})))
        op.label = traits[name].path if name else ()
    program.insert(before)
    same = {op.output: op["x"] for op in program.named("assign")}
    for op in program.ops:
        substitute(op, same)
        op.outputs = () if op.name == "assign" else op.outputs
    for op in program.named("assign"):
        _beside_its_value(program, op)


def _beside_its_value(program: Program, assign: Op) -> None:
    """PyTorch's trace writes its buffers last, in whichever module ran last."""
    makers = program.makers()
    own = makers[assign["tensor"]]
    if assign["x"] not in makers or own.name != "weight":
        return
    old = {op.output for op in program.named("weight") if op["layer"] is own["layer"]}
    ops = [op for op in program.ops if op not in (assign, own)]
    before = [op for op in ops if op is makers[assign["x"]] or not old.isdisjoint(op.inputs)]
    place, calls = ops.index(before[-1]) + 1, shared_start(*(op.calls for op in before))
    inner = before[-1].calls[: len(calls) + 1]
    while inner != calls and ops[place].calls[: len(inner)] == inner:
        place += 1
    if before[-1].name != "return":
        assign.calls = own.calls = calls
        program.ops = [*ops[:place], own, assign, *ops[place:]]


def _stored_values(program: Program) -> dict[Value, Stored]:
    found: dict[Value, Stored] = {}
    for op in program.ops:
        if not op.outputs or is_free(
            *(n for x in op.outputs for n in x.shape), *leaves((*op.args.values(),))
        ):
            continue
        if op.name == "tensor":
            found[op.output] = Stored.tensor(op["name"], op.output.shape)
        elif op.name == "constant":
            found[op.output] = Stored.constant(op["array"])
        elif op.name == "full":
            found[op.output] = Stored.constant(np.broadcast_to(op["value"], op["shape"]))
        elif op.name in STORED_MOVEMENTS and all(x in found for x in op.inputs):
            parts = [found[x] for x in op.inputs]
            found.update((x, _moved(op, n, parts)) for n, x in enumerate(op.outputs))
    return found


def _moved(op: Op, number: int, parts: list[Stored]) -> Stored:
    shape, axis = op.outputs[number].shape, op.args.get("axis", 0)
    if op.name == "transpose":
        return parts[0].transposed(*op["order"])
    if op.name == "reshape":
        return parts[0].reshaped(*shape)
    if op.name in ("concat", "stack"):
        join = np.concatenate if op.name == "concat" else np.stack
        return Stored.joined((op.name, axis), parts, lambda *xs: join(xs, axis))
    if op.name == "flip":
        axes = op["axes"]
        return parts[0].then((op.name, axes), lambda x: np.flip(x, axes))
    if op.name == "index":
        keys = op["keys"]
    else:
        start = sum(each.shape[axis] for each in op.outputs[:number]) if op.name == "split" else 0
        keys = (
            *[Span()] * axis,
            Span(start, start + shape[axis]) if op.name == "split" else number,
        )
    index = tuple(slice(*each) if isinstance(each, Span) else each for each in keys)
    return parts[0].then(keys, lambda x: x[index])


def _weights(op: Op, stored: Mapping[Value, Stored]) -> dict[str, Stored] | None:
    """Give an operation's tensors by role, unless it computes one or has only constants."""
    if op.name == "recurrent":
        sides = (zip(RECURRENT_ROLES, each, strict=True) for each in op["weights"])
        given = {f"{role}{n}": x for n, own in enumerate(sides) for role, x in own}
    else:
        given = {role: op[role] for role in ROLES.get(op.name, ())}
    values = {role: x for role, x in given.items() if x is not None}
    if not given or not all(x in stored for x in values.values()):
        return None
    weights = {role: stored[x] for role, x in values.items()}
    is_constant = "weight" in weights and not weights["weight"].sources
    return None if is_constant else weights


def _signature(op: Op, weights: Mapping[str, Stored]) -> object:
    """Two calls with one signature are of one layer."""
    options = (x for x in op.args.items() if not any(isinstance(e, Value) for e in leaves(x[1])))
    own = tuple(options), *((role, each.key) for role, each in weights.items())
    return (op.name, *own) if any(each.sources for each in weights.values()) else op


def _is_shared(
    name: str, uses: list[_Use], keys: Mapping[Op, object], shapes: Mapping[str, tuple[int, ...]]
) -> bool:
    """Say whether any part of a tensor is read by more than one layer, or by something else."""
    distinct = {(keys.get(op, op), own.key): own for op, own in uses}
    if len(distinct) == 1:
        return False
    if any(op not in keys for op, _ in uses):
        return True
    numbers = np.arange(1, np.prod(shapes[name]) + 1).reshape(shapes[name])
    read = []
    for own in distinct.values():
        tensors = {other: np.zeros(shapes[other], int) for other in own.sources} | {name: numbers}
        read.append(own.compute(tensors, True).ravel())
    return bool(np.bincount(np.concatenate(read).astype(int))[1:].max() > 1)


def _layer_path(weight: Path) -> Path:
    *module, name = weight
    stem, _, suffix = name.rpartition("_")
    return (*module, stem) if suffix in _SUFFIXES and stem else tuple(module)


def fold_movements(program: Program) -> None:
    """Store a lone tensor in the layout that its one reader wants, and draw in that layout too."""
    counts = defaultdict[Layer, int](int)
    for op in program.named("weight"):
        counts[op["layer"]] += 1
    makers, readers = program.makers(), program.readers()
    for op in program.named("reshape", "transpose"):
        maker = makers.get(op["x"])
        if not maker or len(readers[op["x"]]) > 1:
            continue
        drawn = makers.get(maker["a"]) if maker.name == "multiply" else None
        if maker.name in ("full", *RANDOM):
            op.become(maker.name, **maker.args | {"shape": op.output.shape})
        elif (
            drawn
            and drawn.name in RANDOM
            and readers[drawn.output] == [maker]
            and len(maker.inputs) == 1
        ):
            drawn.args["shape"] = drawn.output.shape = op.output.shape
            op.become("multiply", **maker.args)
        elif maker.name == "weight" and maker["layer"].kind == "tensor":
            layer = maker["layer"]
            if counts[layer] == 1:
                layer.weights["weight"] = _moved(op, 0, [layer.weights["weight"]])
                op.become("weight", layer=layer)
                op.label, op.calls = maker.label, maker.calls
    program.prune()
