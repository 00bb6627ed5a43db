"""Write a run's port, in the process that has its imported layers' framework."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from crosstrain import events
from crosstrain.diff.sides import Input
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, PENALTY
from crosstrain.models.weights import read_weights
from crosstrain.port.program import channel_order
from crosstrain.port.source import run_graphs
from crosstrain.port.source.run_files import GRAPHS, RunSide, RunSpec
from crosstrain.port.source.run_listener import Order
from crosstrain.port.source.run_loss import followed_by, write_loss
from crosstrain.port.source.run_source import RunSource
from crosstrain.port.summary import LOSS, START, Summary, TargetName
from crosstrain.port.translation import target_named
from crosstrain.port.weights import Tensors
from crosstrain.port.writing import Port, Porter, write_tensors
from crosstrain.training.specs import given_weights, starting_weights
from crosstrain.wording import listed

_DIFF_EXAMPLES = 24


def write_run(spec: RunSpec, target: TargetName, fixed_because: str, folder: Path) -> Summary:
    os.chdir(spec.working_directory)
    source = RunSource(spec, target_named(target).resizes)
    if spec.has_passed_audit:
        source.check_that_it_is_unchanged()
    porter = Porter(source, target, fixed_because)
    summary = porter.write(port := porter.port(), folder)
    run, loss_label = source.run, source.first[True].loss_label
    orders = port.translation.output_orders
    output_orders = orders.get(False) or orders[None]
    arguments = (
        each.model_copy(update={"role": role, "axes": followed_by(run.order(role), each.axes)})
        for each, role in zip(summary.arguments, source.roles, strict=True)
    )
    facts = {
        "arguments": tuple(arguments),
        "outputs": tuple(source.keys),
        "output_axes": followed_by(source.stored_order(source.labels[0]), output_orders[0]),
        "loss_output": source.labels.index(loss_label) if loss_label else None,
        "side": _write_side(source, output_orders, spec.side),
    }
    problem = source.loss_problem
    if source.first[True].loss is not None and not problem:
        events.status("writing its loss")
        try:
            facts["loss_arguments"] = write_loss(source, output_orders, target, folder)
        except CrosstrainError as error:
            problem = " ".join(str(error).split())
    obstacle = f"{LOSS} could not be written: {problem}" if problem else ""
    if PENALTY in run.graph.outputs:
        obstacle = "the model adds a loss other than an L2 penalty, which the port leaves out"
    notes = list(summary.notes)
    if not obstacle and run.graph.trainable:
        try:
            write_tensors(port.printer.tensors, source.completed(_start(source)), folder / START)
            notes += _notes_on_training(source, port)
        except (CrosstrainError, OSError) as error:
            obstacle = f"the weights that the run started from are gone: {error}"
    return summary.model_copy(update=facts | {"notes": tuple(notes), "no_recipe_because": obstacle})


def _start(source: RunSource) -> Tensors:
    spec, graph = source.run.spec, source.run.graph
    if checkpoint := spec.config.experiment.resume_from:
        return read_weights(checkpoint, graph.parameters.values())
    if spec.imported_at or not graph.imports:
        return starting_weights(spec.config, graph, spec.seed, spec.imported_at)
    return {**source.fresh(spec.seed), **given_weights(spec.config, graph)}


def _notes_on_training(source: RunSource, port: Port) -> list[str]:
    spec, notes = source.run.spec, []
    if source.run.graph.imports and not (spec.imported_at or spec.config.experiment.resume_from):
        notes.append(
            f"the import's files were not found, so {START} was made again from the model's code "
            "and the run's seed"
        )
    weights, sums = source.weights, []
    for name, tensor in port.printer.tensors.items():
        own = [each for each in tensor.stored.sources if source.traits[each].trainable]
        # Where tensors are only joined, each value has one source.
        ones = {k: np.full_like(weights[k], k in own) for k in tensor.stored.sources}
        zeros = {k: np.zeros_like(x) for k, x in ones.items()}
        if len(own) > 1:
            terms = tensor.stored.compute(ones, False) - tensor.stored.compute(zeros, False)
            sums += [f"`{name}`"] if np.max(terms) > 1.5 else []
    if sums:
        notes.append(
            f"{listed(sums)}: the sum of two tensors that the run trained, each at the full rate, "
            "so train.py's losses differ from the run's after the first step"
        )
    return notes


def _write_side(source: RunSource, output_orders: Sequence[Order], folder: Path) -> RunSide | None:
    """Write what `diff` makes the run from, unless it draws in a way that `diff` cannot follow."""
    folder.mkdir(exist_ok=True)
    rebuilt = (source.rebuilt_graph(source.shapes, training) for training in GRAPHS)
    if any(
        x.kind == "draws" for e in rebuilt for x in run_graphs.with_given_masks(e).inputs.values()
    ):
        return None
    for training, name in GRAPHS.items():
        run_graphs.with_given_masks(source.graph(source.shapes, training)).write(folder / name)
    fields, inputs, orders = source.examples(source.shapes, _DIFF_EXAMPLES), [], []
    for number, role in enumerate(source.roles):
        x, rank = fields[role], fields[role].ndim
        is_moved = source.channels_last and rank > 3 and x.dtype.kind == "f"
        x = x.transpose(channel_order(rank, rank - 1, False)) if is_moved else x
        orders.append(channel_order(rank, 1, True) if is_moved else None)
        np.save(file := folder / f"input{number}.npy", x)
        is_noise = role == INPUTS and role not in source.real_examples
        inputs.append(Input(shape=x.shape[1:], file=None if is_noise else file))
    return RunSide(
        roles=tuple(source.roles),
        inputs=tuple(inputs),
        orders=tuple(orders),
        output_orders=tuple(output_orders),
    )
