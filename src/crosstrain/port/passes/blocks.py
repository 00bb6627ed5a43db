"""Find the blocks of a model that has no classes for them, such as a functional Keras model."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import groupby

from crosstrain.port.passes.calls import Chain, chain_of
from crosstrain.port.program import UNARY, Call, Module, Op, Path, Program
from crosstrain.port.syntax import snake_case

_FEWEST_LAYERS = 9
_SERIES = 5
"""With this many numbered children, the source made them in a loop."""
_PREFIXES = (r"(.*block_?\d+[a-z]?)_(.+)", r"(.*?\d+[a-z]?)_(.*[a-z].*)")
Block = tuple[Path, list[Op]]


def with_blocks(program: Program, flat_kinds: Container[str], root_kind: str) -> None:
    """`flat_kinds` are the classes whose layers have names, and not attributes."""
    inside = defaultdict[Chain, list[Op]](list)
    for op in program.ops:
        for depth in range(len(op.calls) + 1):
            inside[chain_of(op.calls[:depth])].append(op)
    series = {e[-1].kind for e, ops in inside.items() if e and _series(ops, len(e)) >= _SERIES}
    for chain, ops in sorted(inside.items(), key=lambda item: -len(item[0])):
        if chain and chain[-1].kind in series and _series(ops, len(chain)):
            _in_lists(ops, len(chain), fewest=1)
            continue
        if (chain[-1].kind if chain else root_kind) not in flat_kinds:
            continue
        depth, blocks = len(chain), list[Block]()
        if _count([op for op in ops if len(op.calls) == depth]) >= _FEWEST_LAYERS:
            blocks = _named_blocks(ops, depth) or _alike_blocks(program, ops, depth)
        _enclose(blocks, depth) if blocks else _in_lists(ops, depth)


def _count(ops: Sequence[Op]) -> int:
    return sum("layer" in op.args and op.name != "weight" for op in ops)


def _numbered(name: str) -> tuple[str, str]:
    """Part a name such as `block2a` or `Block_3` into that of a list, and a place in it."""
    found = re.fullmatch(r"(.*\d)([a-z])|(.*?)_?(\d*)", name, re.DOTALL)
    assert found
    stem = found[1] or found[3] or "block"
    place = str(ord(found[2])) if found[2] else found[4] or "0"
    return stem + "s" if stem[-1].isalpha() and not stem.endswith("s") else stem, place


def _series(ops: Sequence[Op], depth: int) -> int:
    """Count a module's children if all are of one class, and named as `layer1` and `layer2` are."""
    children = {op.calls[depth].module for op in ops if len(op.calls) > depth}
    stems = {(re.sub(r"(?<=\D)\d+$", "#", ".".join(path)), kind) for path, kind in children}
    return len(children) * (len(stems) == 1 and bool(re.fullmatch(r"\w+#", min(stems)[0])))


def _in_lists(ops: Sequence[Op], depth: int, fewest: int = 2) -> None:
    """Modules that differ only in their names' numbers become one list."""
    children = {op.calls[depth].module for op in ops if len(op.calls) > depth}
    paths = {each: _numbered(each.path[0]) for each in children if len(each.path) == 1}
    counts = Counter((path[0], each.kind) for each, path in paths.items())
    for op in (op for op in ops if len(op.calls) > depth):
        module = op.calls[depth].module
        if module in paths and counts[paths[module][0], module.kind] >= fewest:
            own = Call(Module(paths[module], module.kind))
            op.calls = (*op.calls[:depth], own, *op.calls[depth + 1 :])


def _name(op: Op, depth: int) -> str:
    return (op.calls[depth].module.path if len(op.calls) > depth else op.label or ("",))[0]


def _named_blocks(ops: Sequence[Op], depth: int) -> list[Block]:
    """Layers whose names start alike, as `block3_conv` and `block3_norm` do, are one block."""
    for pattern in _PREFIXES:
        matches = [re.fullmatch(pattern, _name(op, depth)) for op in ops]
        spans: dict[str, tuple[int, int]] = {}
        for place, found in enumerate(matches):
            if found:
                spans[found[1]] = spans.get(found[1], (place,))[0], place + 1
        spans = {k: span for k, span in spans.items() if _count(ops[slice(*span)]) > 1}
        ends = [end for span in spans.values() for end in span]
        if len(spans) > 1 and ends == sorted(ends):
            for prefix, span in spans.items():
                for op in ops[slice(*span)]:
                    _rename(op, depth, _name(op, depth).partition(f"{prefix}_")[2])
            return [(_numbered(prefix), list(ops[slice(*span)])) for prefix, span in spans.items()]
    return []


def _rename(op: Op, depth: int, name: str) -> None:
    # A name such as `1_conv` is no attribute.
    name = re.sub(r"^(\d+)_(.+)", r"\2\1", name)
    if len(op.calls) > depth:
        path, kind = op.calls[depth].module
        own = Call(Module((name or snake_case(kind), *path[1:]), kind))
        op.calls = (*op.calls[:depth], own, *op.calls[depth + 1 :])
    else:
        op.label = (name, *op.label[1:]) if name else ()


def _alike_blocks(program: Program, ops: Sequence[Op], depth: int) -> list[Block]:
    """Branches that part and join again are a block, if the model has several such."""
    parts = [each for each in _between_joins(program, ops) if _count(each) > 1]

    counts = Counter(tuple(op.name for op in each) for each in parts)
    if max(counts.values(), default=0) < 2:
        return []
    for op in (op for each in parts for op in each):
        _rename(op, depth, "")
    return [(("blocks", str(number)), each) for number, each in enumerate(parts)]


def _between_joins(program: Program, ops: Sequence[Op]) -> Iterator[list[Op]]:
    """Cut wherever one value is all that is needed further on. An activation stays with a join."""
    places = {op: place for place, op in enumerate(ops)}
    last = {
        x: max(places.get(op, len(ops)) for op in own)
        for x, own in program.readers().items()
        if own
    }
    live, numbers, number = set(ops[0].inputs[:1]), [], 0
    for place, op in enumerate(ops):
        numbers.append(number)
        live = {x for x in (*live, *op.outputs) if last.get(x, 0) > place}
        is_activated = place + 1 < len(ops) and ops[place + 1].name in UNARY
        number += len(live) == 1 and not is_activated and op.name != "weight"
    return ([ops[n] for n in own] for _, own in groupby(range(len(ops)), numbers.__getitem__))


def _enclose(blocks: Sequence[Block], depth: int) -> None:
    counts = Counter(path[0] for path, _ in blocks)
    for path, ops in blocks:
        own = path if counts[path[0]] > 1 else (path[0].removesuffix("s"),)
        for op in (op for op in ops if op.name != "return"):
            op.calls = (*op.calls[:depth], Call(Module(own, "Block")), *op.calls[depth:])
