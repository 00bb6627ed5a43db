"""Write a port's files, in the process that has its source."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from crosstrain import events
from crosstrain.errors import CrosstrainError
from crosstrain.port.lengths import is_free
from crosstrain.port.printing.printer import Printer
from crosstrain.port.printing.tree import tree_of
from crosstrain.port.program import Program, Unwritable
from crosstrain.port.reference import save, write_test
from crosstrain.port.source.probing import other_sizes
from crosstrain.port.source.source import Shapes, Source
from crosstrain.port.starts import Tensor, fit_starts
from crosstrain.port.summary import CONSTANTS, MODEL, WEIGHTS, Argument, Summary, TargetName
from crosstrain.port.tensors import tensors_of
from crosstrain.port.translation import Translation, joined, target_named, translated
from crosstrain.port.weights import Tensors
from crosstrain.wording import listed

_MOST_SEEDS, _MOST_VALUES, _ENOUGH_VALUES = 12, 3e7, 256


@dataclass
class Port:
    translation: Translation
    printer: Printer
    text: str
    sizes: Sequence[Shapes]
    """The other sizes that it is to take."""
    notes: list[str]


@dataclass
class Porter:
    source: Source
    target: TargetName
    fixed_because: str = ""
    """The reason to keep to the given size, if an earlier attempt found one."""

    def port(self) -> Port:
        source, resizes = self.source, target_named(self.target).resizes
        events.status("trying other sizes")
        sizes, traces, reason = other_sizes(source), list[list[Program]](), self.fixed_because
        for shapes in (source.shapes, *(() if reason else sizes)):
            events.status(f"tracing it at {' and '.join(map(_dimensions, shapes))}")
            try:
                traces.append([source.trace(shapes, mode, resizes) for mode in (True, False)])
            except CrosstrainError as error:
                if not traces:
                    raise
                reason = _cause(error)
                break
        events.status("writing it")
        if not reason:
            try:
                return self._port(traces, sizes, "")
            except Unwritable as error:
                if not sizes:
                    raise
                reason = _cause(error)
        return self._port(traces[:1], (), reason)

    def _port(self, traces: list[list[Program]], sizes: Sequence[Shapes], reason: str) -> Port:
        source, target = self.source, target_named(self.target)
        training, evaluation = zip(*traces, strict=True)
        translation = translated(joined(training, evaluation, source.batch), source, target)
        tensors = tensors_of(translation.program, source.traits, target, source.framework)
        notes = []
        if not fit_starts([x for own in tensors.values() for x in own.values()], self._models):
            notes.append(
                "the source loads trained weights, "
                f"so a new model starts as {target.title}'s layers do"
            )
        model = tree_of(translation.program, tensors, target, source.kind)
        shapes = [
            f"`{name}` of "
            + " x ".join(["batch", *("any" if is_free(n) else str(n) for n in x.shape[1:])])
            for name, x in zip(model.arguments, model.inputs, strict=True)
        ]
        if reason:
            notes.append(
                f"the input's size is fixed, though the source takes others, since {reason}"
            )
        printer = Printer(model, target, f"Takes {_joined(shapes)}.", bool(reason))
        heading = f"{source.name} in {target.title}, as `crosstrain port` wrote it."
        return Port(translation, printer, printer.text(heading), sizes, notes)

    @cached_property
    def _models(self) -> list[Tensors]:
        """Make new models until each random tensor has shown enough values."""
        models = [self.source.fresh(seed) for seed in (1, 2)]
        sizes = [x.size for name, x in models[0].items() if not np.array_equal(x, models[1][name])]
        wanted = math.ceil(_ENOUGH_VALUES / min(sizes, default=_ENOUGH_VALUES))
        affordable = int(_MOST_VALUES // max(1, sum(x.size for x in models[0].values())))
        return [
            *models,
            *map(self.source.fresh, range(3, 1 + min(wanted, affordable, _MOST_SEEDS))),
        ]

    def write(self, port: Port, folder: Path) -> Summary:
        source, printer, tensors = self.source, port.printer, port.printer.tensors
        (folder / MODEL).write_text(port.text, encoding="utf-8")
        write_tensors(tensors, source.weights, folder / WEIGHTS)
        if printer.target.constants:
            save(printer.target.constants, folder / CONSTANTS)
        events.status("storing its results")
        write_test(folder, source, port.sizes, port.translation, tensors, printer.target)
        used = {name for each in tensors.values() for name in each.stored.sources}
        unused = [name for name in source.weights if name not in used]
        if learning := [name for name in unused if source.traits[name].trainable]:
            paths = (f"`{'.'.join(source.traits[name].path)}`" for name in learning)
            port.notes.append(f"no output depends on {listed(paths)}, which the port leaves out")
        pairs = zip(printer.model.arguments, port.translation.input_orders, strict=True)
        return Summary(
            target=self.target,
            description=printer.description,
            arguments=tuple(Argument(name=name, axes=order) for name, order in pairs),
            tensors={name: each.stored.sources for name, each in tensors.items()},
            has_penalty=printer.target.penalty(tensors) is not None,
            unused=tuple(filter(source.is_compared, unused)),
            notes=tuple(port.notes),
        )


def write_tensors(tensors: Mapping[str, Tensor], values: Tensors, file: Path) -> None:
    save({name: np.asarray(x.stored.compute(values, False)) for name, x in tensors.items()}, file)


def _joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _dimensions(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _cause(error: CrosstrainError) -> str:
    place, _, cause = (
        str(error).split("\n")[1 if "\n" in str(error) else 0].strip().rpartition(": ")
    )
    return f"{cause} ({place})" if place else cause
