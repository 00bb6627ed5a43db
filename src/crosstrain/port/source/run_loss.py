"""Write a run's own loss as loss.py, with a test against the loss that the run's graph computes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from safetensors.numpy import load_file

from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import OUTPUTS, OWN_LOSS
from crosstrain.port.printing.printer import Printer
from crosstrain.port.printing.tree import tree_of
from crosstrain.port.program import Op, Program, Value, channel_order, inverse, substitute
from crosstrain.port.reference import save
from crosstrain.port.source import run_graphs
from crosstrain.port.source.run_listener import Order
from crosstrain.port.source.run_source import RunSource, loss_reads
from crosstrain.port.source.run_tracing import Pass
from crosstrain.port.source.source import Source
from crosstrain.port.starts import fit_starts
from crosstrain.port.summary import LOSS, LOSS_TEST, REFERENCE, SAME_LOSS, Argument, TargetName
from crosstrain.port.tensors import tensors_of
from crosstrain.port.translation import is_random, joined, target_named, translated

_TEST = '''"""Hold loss.py to the loss that the run's graph gives for the same outputs."""

import numpy as np
{imports}
from loss import Loss
from test_model import error, listed


def {name}() -> None:
    given = listed("loss/input/")
    off = error(np.asarray({call}), *listed("loss/output/"))
    assert off <= 1e-4, f"it is off by {{off:.1e}}"
'''
_CALLS = {
    "torch": ("import torch", "Loss()(*map(torch.tensor, given))"),
    "paddle": ("import paddle", "Loss()(*map(paddle.to_tensor, given))"),
    "keras": ("", "Loss()(given if len(given) > 1 else given[0])"),
    "flax": (
        "import jax.numpy as jnp\nfrom flax import nnx",
        "Loss(rngs=nnx.Rngs(0))(*map(jnp.asarray, given))",
    ),
}


def followed_by(first: Order | None, second: Order | None) -> Order | None:
    whole = tuple(first[axis] for axis in second) if first and second else first or second
    return whole if whole and list(whole) != sorted(whole) else None


def write_loss(
    source: RunSource, output_orders: Sequence[Order], name: TargetName, folder: Path
) -> tuple[Argument, ...]:
    """Return the targets that the loss takes after the port's outputs."""
    run, target = source.run, target_named(name)
    images = channel_order(4, 3, target.channels_last)
    axes = {role: images if each.kind == "image" else None for role, each in run.fields.items()}
    # From the layout of the first layer, in which a pass has its fields.
    orders = {
        role: followed_by((e := run.order(role)) and inverse(e), axes[role]) for role in run.fields
    }
    programs = [_cut(source, each, output_orders, orders) for each in source.first.values()]
    count, readers = len(source.labels), [each.readers() for each in programs]
    places = {role: count + number for number, role in enumerate(run.fields)}
    roles = [
        role
        for role, place in places.items()
        if any(own[each.inputs[place]] for each, own in zip(programs, readers, strict=True))
    ]
    for each in programs:
        each.inputs[count:] = [each.inputs[places[role]] for role in roles]
    # Its inputs are in the target's layouts already.
    facts = SimpleNamespace(
        traits={}, flat_kinds=(), kind="Loss", channels_last=target.channels_last
    )
    program = joined(programs[:1], programs[1:], source.batch)
    program = translated(program, cast(Source, facts), target).program
    if is_random(program, True) or is_random(program, False):
        raise CrosstrainError("it draws at random, so no test could hold it to the run's")
    tensors = tensors_of(program, {}, target, "")
    fit_starts([x for own in tensors.values() for x in own.values()], [{}, {}])
    said = "Takes the model's outputs, and then the targets, of the size that the run had."
    printer = Printer(tree_of(program, tensors, target, "Loss"), target, said)
    loss = run.config.experiment.loss
    heading = f"{loss and loss.call} in {target.title}, as `crosstrain port` wrote it."
    text = printer.text(heading, loads=False)
    if target.constants:
        raise CrosstrainError("it has a large table of constants")

    fields = source.examples(source.shapes, 3)
    outputs = source.computed(source.graph(source.shapes, False), fields)
    stored = run_graphs.stored_graph(run, source.roles, [(OWN_LOSS, None)], False)
    pairs = [*zip(outputs, output_orders, strict=True), *((fields[e], orders[e]) for e in roles)]
    arrays = {f"loss/input/{n}": x.transpose(e) if e else x for n, (x, e) in enumerate(pairs)}
    arrays["loss/output/0"] = source.computed(stored, fields)[0]
    save(load_file(folder / REFERENCE) | arrays, folder / REFERENCE)
    (folder / LOSS).write_text(text, encoding="utf-8")
    test = _TEST.format(name=SAME_LOSS, imports=_CALLS[name][0], call=_CALLS[name][1])
    (folder / LOSS_TEST).write_text(test, encoding="utf-8")
    return tuple(Argument(name=role, role=role, axes=axes[role]) for role in roles)


def _cut(
    source: RunSource, own: Pass, output_orders: Sequence[Order], orders: dict[str, Order | None]
) -> Program:
    """Take the operations that lead from the model's outputs, and the fields, to the loss."""
    listener, program, same = own.listener, Program([]), dict[Value, Value]()
    listener.at("", ())
    loss = listener.value_of(listener.cast(listener.reshape(own.loss, ()), "float"))

    def take(old: Value, order: Order | None, hint: str) -> None:
        shape = tuple(old.shape[axis] for axis in order or range(old.rank))
        program.inputs.append(same.setdefault(old, x := Value(shape, old.dtype, hint)))
        if order:
            same[old] = Value(old.shape, old.dtype)
            program.ops.append(Op("transpose", {"x": x, "order": inverse(order)}, (same[old],)))

    for label, key, order in zip(source.labels, source.keys, output_orders, strict=True):
        hint = key if isinstance(key, str) else f"output{'s' if key is None else key}"
        take(listener.value_of(own.returned[label]), followed_by(own.order(label), order), hint)
    for role, x in zip(own.given, listener.inputs, strict=True):
        take(x, orders[role], source.field_name(role) or "source")
    for op in listener.ops:
        if op.name != "assign" and not (op.outputs and op.output in same):
            program.ops.append(copy := replace(op, calls=()))
            substitute(copy, same)
    program.ops.append(Op("return", {"xs": (same.get(loss, loss),), "labels": (OUTPUTS,)}, ()))
    program.prune()
    if program.named("tensor") or not set(loss_reads(own)) <= set(source.labels):
        raise CrosstrainError("it reads more of the model than its outputs, such as its weights")
    return program
