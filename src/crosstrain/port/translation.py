"""From a source's traces to its port: the passes, in their order."""

import importlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crosstrain.port.passes import fuse, regroup, simplify
from crosstrain.port.passes.blocks import with_blocks
from crosstrain.port.passes.calls import hoist_tables, number_calls, with_relative_paths
from crosstrain.port.passes.layers import fold_movements, with_layers
from crosstrain.port.passes.layouts import Layouts, image_orders
from crosstrain.port.passes.lowering import lower
from crosstrain.port.passes.matching import rewrite
from crosstrain.port.passes.modes import merged
from crosstrain.port.passes.pieces import with_growing_concats, with_splits
from crosstrain.port.passes.shapes import with_shapes
from crosstrain.port.passes.sizes import first_difference, outline, unified
from crosstrain.port.passes.views import Order
from crosstrain.port.printing.hints import with_hints
from crosstrain.port.program import RANDOM, Program, Unwritable
from crosstrain.port.source.source import Source
from crosstrain.port.targets.target import Target

_TABLES = simplify.RULES, fuse.RULES, regroup.RULES
_RULES = {
    name: [rule for table in _TABLES for rule in table.get(name, ())]
    for name in set().union(*_TABLES)
}


def target_named(name: str) -> Target:
    return getattr(importlib.import_module(f"crosstrain.port.targets.{name}"), name.title())()


@dataclass
class Translation:
    program: Program
    input_orders: list[Order | None]
    output_orders: Mapping[bool | None, Sequence[Order]]
    """The transposition of each output, for both modes or for each."""


def joined(training: Sequence[Program], evaluation: Sequence[Program], batch: int) -> Program:
    """Make one program of the traces in each mode, which are of the same sizes."""
    for each in (*training, *evaluation):
        rewrite(each, regroup.FOR_EACH_TRACE)
    groups = defaultdict[str, list[int]](list)
    for number, both in enumerate(zip(training, evaluation, strict=True)):
        groups[repr(list(map(outline, both)))].append(number)
    # The given size may be a special case, which the others' code serves all the same.
    alike = max(groups.values(), key=len)
    if len(alike) < min(2, len(training)):
        raise Unwritable(
            first_difference(*training[:2]), "its steps depend on the size of the input"
        )
    modes = [unified([traces[n] for n in alike], batch) for traces in (training, evaluation)]
    for each in modes:
        rewrite(each, _RULES)
        rewrite(each, _RULES | fuse.AFTERWARDS)
    return merged(*modes)


def translated(program: Program, source: Source, target: Target) -> Translation:
    hoist_tables(program)
    with_layers(program, source.traits, target.matrix_order)
    with_growing_concats(program)
    with_relative_paths(program)
    with_blocks(program, source.flat_kinds, source.kind)
    lower(program, target)
    number_calls(program)
    orders = image_orders(program, source.channels_last, target)
    layouts = Layouts(program, source.channels_last, target)
    program = layouts.rewrite(orders)
    fold_movements(program)
    with_splits(program)
    with_shapes(program, target)
    with_hints(program)
    return Translation(program, orders, layouts.output_orders)


def is_random(program: Program, training: bool) -> bool:
    return any(
        op.training in (None, training)
        and (op.name in RANDOM or op.args.get("always") or (training and op.args.get("rate")))
        for op in program.ops
    )
