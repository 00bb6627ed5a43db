"""Settle which of the source's modules become classes, and tell their calls apart.

Afterwards each module's path, and each layer's label, is relative to the module round it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from crosstrain.port.program import MOVEMENTS, RANDOM, Call, Module, Op, Path, Program, shared_start

Chain = tuple[Module, ...]
Calls = tuple[Call, ...]
_MOST_IN_A_LAYER = 2
"""A module with no more operations than this, beside its one layer, is written in its caller."""
_SEVERAL_LAYERS = ("SeparableConv1D", "SeparableConv2D", "LSTM", "GRU", "RNN", "SimpleRNN")


def chain_of(calls: Sequence[Call]) -> Chain:
    return tuple(call.module for call in calls)


def relative(path: Path, module: Module) -> Path:
    # Flax's sequence holds its layers in an attribute.
    outer = (*module.path, "layers") if module.kind == "Sequential" else module.path
    shared = next(
        (n for n, (a, b) in enumerate(zip(path, outer, strict=False)) if a != b), len(outer)
    )
    return path[shared:] or path[-1:]


def hoist_tables(program: Program) -> None:
    """A table that one block works out for all, as T5's position bias is, moves to their owner."""
    makers, readers, tables = program.makers(), program.readers(), set[Op]()
    for op in program.ops:
        is_drawn = op.name in (*RANDOM, "dropout") or op.training is not None
        if op.outputs and not is_drawn and all(makers.get(x) in tables for x in op.inputs):
            tables.add(op)
    # The modules that work on the data.
    blocks = {e.calls[:n] for e in program.ops if e not in tables for n in range(len(e.calls) + 1)}
    for op in [op for op in program.ops if op in tables]:
        block = next(own for n in range(len(op.calls), -1, -1) if (own := op.calls[:n]) in blocks)
        users = [each.calls for y in op.outputs for each in readers[y]]
        owner = shared_start(block, *users)
        if owner != block and block in users and owner not in users:
            _hoist(program, op, block, owner)


def _hoist(program: Program, last: Op, block: Calls, owner: Calls) -> None:
    """Move an operation, and those that it is computed from, ahead of the block's call."""
    makers, moved, child = program.makers(), [last], block[: len(owner) + 1]
    inside = [op for op in program.ops if op.calls[: len(child)] == child]
    for op in moved:
        moved += [makers[x] for x in op.inputs if makers[x] in inside and makers[x] not in moved]
    start = program.ops.index(inside[0])
    program.ops[start:] = sorted(program.ops[start:], key=lambda op: op not in moved)
    old, new = block[-1].module.path, owner[-1].module.path if owner else ()
    for op in moved:
        inner = (call.module for call in op.calls[len(block) :])
        op.calls = (*owner, *(Call(Module((*new, *e.path[len(old) :]), e.kind)) for e in inner))


def with_relative_paths(program: Program) -> None:
    """Write a module that is one of the target's layers, or a few, as those layers."""
    _without_wrappers(program)
    inside = defaultdict[Chain, list[Op]](list)
    for op in program.ops:
        inside[chain_of(op.calls)].append(op)
    parents = {chain[:n] for chain in inside for n in range(len(chain))}
    small = {e for e, ops in inside.items() if e and e not in parents and _is_small(e[-1], ops)}
    for op in program.ops:
        chain = chain_of(op.calls)
        if chain in small:
            *path, name = chain[-1].path
            if chain[-1].kind.startswith("Separable") and op.name == "conv" and not name.isdigit():
                name += f"_{op.label[-1]}"
            chain, op.label = chain[:-1], op.label if op.name == "weight" else (*path, name)
        outers = [Module((), ""), *chain]
        op.label = op.label and relative(op.label, outers[-1])
        pairs = zip(chain, outers, strict=False)
        op.calls = tuple(Call(Module(relative(e.path, outer), e.kind)) for e, outer in pairs)


def _without_wrappers(program: Program) -> None:
    """A module that is one operation, or is itself a layer, takes in the modules inside it."""
    below = defaultdict[Chain, list[Op]](list)
    for op in program.ops:
        for depth in range(1, len(op.calls) + 1):
            below[chain_of(op.calls[:depth])].append(op)
    for chain, ops in below.items():
        layers = [op for op in ops if "layer" in op.args]
        is_layer = [op.label for op in layers] == [chain[-1].path]
        is_lone = not layers and len([op for op in ops if op.name not in MOVEMENTS]) == 1
        if (is_layer or is_lone) and _is_small(chain[-1], ops):
            for op in ops:
                op.calls = op.calls[: len(chain)]


def _is_small(module: Module, ops: list[Op]) -> bool:
    if len({op.training for op in ops}) > 1:
        return False
    layers = {op["layer"] for op in ops if "layer" in op.args}
    has_own_tensor = any(e.kind == "tensor" and e.weights["weight"].sources for e in layers)
    # A norm of the module's own weight, as in weight standardisation, is not what the module is.
    own = (each for each in layers if each.weights or not has_own_tensor)
    count = sum(each.kind != "tensor" and not each.is_tied for each in own)
    others = {op.name for op in ops if "layer" not in op.args} - MOVEMENTS
    is_one_layer = (
        count <= 1 and len(others) <= _MOST_IN_A_LAYER and bool(count or not has_own_tensor)
    )
    is_paddles_embedding = module.kind == "Embedding" and count == 1 and not has_own_tensor
    return is_one_layer or is_paddles_embedding or module.kind in _SEVERAL_LAYERS


def number_calls(program: Program) -> None:
    numbers = defaultdict[Chain, int](int)

    def number(ops: list[Op], depth: int) -> None:
        for key, group in groupby(ops, lambda op: op.calls[depth : depth + 1]):
            for own in _repeats(list(group), depth) if key else ():
                chain = chain_of(own[0].calls[: depth + 1])
                call = Call(chain[-1], numbers[chain])
                numbers[chain] += 1
                for op in own:
                    op.calls = (*op.calls[:depth], call, *op.calls[depth + 1 :])
                number(own, depth + 1)

    number(program.ops, 0)


def _repeats(ops: list[Op], depth: int) -> Iterator[list[Op]]:
    """Part the calls of a module that follow each other directly, as in a loop."""
    keys = [(op.name, op.calls[depth:], op.label, op.line, op.args.get("layer")) for op in ops]
    periods = (n for n in range(1, len(ops) + 1) if len(ops) % n == 0)
    period = next(n for n in periods if keys[n:] == keys[:-n])
    return (ops[start : start + period] for start in range(0, len(ops), period))


def dissolve(program: Program, chain: Chain) -> None:
    """Write a module's operations in its callers."""
    depth, path = len(chain) - 1, chain[-1].path
    for op in (op for op in program.ops if chain_of(op.calls[: depth + 1]) == chain):
        own, *inner = op.calls[depth:]
        if inner:
            (child, number), *others = inner
            renamed = Module((*path, *child.path), child.kind)
            inner = [Call(renamed, own.number * len(program.ops) + number), *others]
        elif op.label or "layer" in op.args:
            op.label = (*path, *op.label)
        op.calls = (*op.calls[:depth], *inner)
