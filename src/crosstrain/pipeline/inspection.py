"""Show what a study would train on, and what it would train. Prepared data is kept."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.console import Console

from crosstrain import workspace
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.data.sample_sheet import sample_rows, write_sample_sheet
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, Graph
from crosstrain.graph.operations import BATCH, describe_shape
from crosstrain.models.layer import NamedLayer
from crosstrain.models.layers.imported import Imported
from crosstrain.models.model import ResNet, is_covered, name_layers
from crosstrain.pipeline.commands import run_here
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import with_needs
from crosstrain.report.terminal import plain
from crosstrain.results.layout import folder_name
from crosstrain.results.records import Manifest
from crosstrain.study.loading import load_study
from crosstrain.study.schema import ExperimentConfig
from crosstrain.tables import padded
from crosstrain.wording import counted

_MODULES_SHOWN = 20
_NAMES_SHOWN = 5


def inspect_study(file: Path) -> None:
    loaded = load_study(file)
    workspace.create_workspace()
    plan = Plan(loaded, command="")
    plan.sources.save()
    _prepare_data(plan)
    console = Console(highlight=False)

    def show(lines: Iterable[str]) -> None:
        for line in lines:
            console.print(plain(console, line), soft_wrap=True)
        console.print()

    users: dict[tuple[str, str], list[ExperimentConfig]] = defaultdict(list)
    for config in loaded.configs:
        users[config.experiment.dataset, plan.experiments[config.name].keys.data].append(config)
    for (name, key), configs in users.items():
        folder = plan.results.data(key)
        manifest = read_manifest(folder, configs[0])
        show(_describe_dataset(name, folder, manifest, configs))
        if rows := sample_rows(open_split(folder, "train", manifest), manifest):
            # A sweep over a dataset's options makes several of one name.
            is_swept = sum(other == name for other, _ in users) > 1
            stem = folder_name(f"{name}-{key}" if is_swept else name)
            picture = plan.results.folder / "samples" / f"{stem}.png"
            write_sample_sheet(rows, picture)
            show([f"Samples: {picture}"])
        models: dict[tuple[str, str], list[ExperimentConfig]] = defaultdict(list)
        for config in configs:
            models[config.experiment.model, plan.experiments[config.name].keys.model].append(config)
        for (model, graph), alike in models.items():
            show(_describe_model(model, Graph.read(plan.results.graph(graph)), alike))


def _prepare_data(plan: Plan) -> None:
    """Run the workflow's own jobs, so that a later run finds them done."""
    needed = with_needs(plan.of_stage("prepare", "model", "importing"))
    plan.staleness.withdraw(plan.jobs.values(), needed)
    for planned in filter(needed.__contains__, plan.jobs.values()):
        if not run_here(planned.job_file, planned.spec.job):
            raise CrosstrainError(f"{plan.loaded.file}: nothing to inspect until that is put right")


def _describe_dataset(
    name: str, folder: Path, manifest: Manifest, configs: Sequence[ExperimentConfig]
) -> Iterator[str]:
    yield f"Dataset {name}: {_summary(manifest)} ({_used_by(configs)})"
    if manifest.fields:
        yield from _table(_field_rows(folder, manifest, configs), "<<<<")
    splits = {split: _by_class(folder, split, manifest) for split in manifest.class_counts}
    rows = [
        [str(number), label, *(counts[number] for counts in splits.values())]
        for number, label in enumerate(manifest.classes)
    ]
    counts = (f"{manifest.count(split):,}" for split in splits)
    total = ["", "examples" if manifest.labelled_for else "total", *counts]
    header = ["#", "class"] if manifest.classes else ["", ""]
    if manifest.labelled_for == "segmentation":
        header[1] = "class (share of pixels)"
    yield from _table([[*header, *splits], *rows, total], "<<" + ">" * len(splits))
    yield from (f"skipped: {each}" for each in manifest.skipped)
    yield from (f"warning: {each}" for each in manifest.warnings)


def _field_rows(
    folder: Path, manifest: Manifest, configs: Sequence[ExperimentConfig]
) -> list[list[str]]:
    uses: dict[str, dict[str, None]] = defaultdict(dict)
    for config in configs:
        for role, name in read_manifest(folder, config).roles.items():
            is_input = role == INPUTS or name in config.experiment.input_fields
            uses[name]["input" if is_input else "target"] = None
    rows = (
        [name, each.dtype, describe_shape(each.shape) or "()", ", ".join(uses[name]) or "unused"]
        for name, each in manifest.fields.items()
    )
    return [["field", "type", "shape", "used as"], *rows]


def _by_class(folder: Path, split: str, manifest: Manifest) -> list[str]:
    """Count the examples that have each class, or give its share of the pixels of masks."""
    if not manifest.labelled_for:
        return [f"{count:,}" for count in manifest.class_counts[split]]
    labels = open_split(folder, split, manifest).labels[: manifest.count(split)]
    if manifest.labelled_for == "multi_label":
        return [f"{count:,.0f}" for count in labels.sum(0, np.float64)]
    count = len(manifest.classes)
    pixels = sum(np.bincount(x[x != manifest.ignore], minlength=count) for x in labels)
    return [f"{share:.2%}" for share in np.divide(pixels, labels.size)]


def _summary(manifest: Manifest) -> str:
    shape = describe_shape(manifest.shape)
    parts = [f"{len(manifest.classes):,} classes"] if manifest.classes else []
    if manifest.labelled_for == "segmentation":
        ignored = "" if manifest.ignore is None else f" (pixels of {manifest.ignore} are left out)"
        parts[0] = f"masks of {parts[0]}{ignored}"
    elif manifest.labelled_for:
        parts[0] += ", any number to an example"
    parts += [counted(len(manifest.targets), "target")] if manifest.targets else []
    if manifest.fields:
        parts.append(counted(len(manifest.fields), "field"))
        parts += [f"{manifest.draws:,} draws of the training split"] if manifest.draws > 1 else []
    elif vocabulary := manifest.vocabulary:
        unit = "texts" if parts else "windows"
        parts.append(f"{unit} of {shape} tokens from a vocabulary of {vocabulary.size:,}")
    else:
        parts.append(f"{'images' if manifest.has_images else 'feature vectors'} of {shape}")
    return ", ".join(parts)


def _describe_model(name: str, graph: Graph, configs: Sequence[ExperimentConfig]) -> Iterator[str]:
    yield f"Model {name} ({_used_by(configs)})"
    flops = sum(map(graph.flops_of, graph.in_mode(training=True).nodes))
    rows = [
        ["layer", "kind", "output shape", "parameters", "FLOPs"],
        ["input", "", describe_shape(graph.in_shape), "", ""],
        *_layer_rows(graph, name_layers(configs[0].model), ""),
        ["total", "", "", f"{graph.parameter_count:,}", f"{flops:,}"],
    ]
    yield from _table(rows, "<<<>>")
    yield (
        f"{graph.trainable_count:,} parameters are trainable. Training on one example takes "
        f"about {graph.training_flops:,} FLOPs."
    )


def _layer_rows(graph: Graph, layers: Iterable[NamedLayer], indent: str) -> Iterator[list[str]]:
    for each in layers:
        if isinstance(each.layer, ResNet):
            yield from _layer_rows(graph, each.branches["layers"], indent)
            continue
        if isinstance(each.layer, Imported):
            yield from _module_rows(graph, each, indent)
            continue
        own = [
            p for p in graph.parameters.values() if p.layer == each.name and p.kind != "statistic"
        ]
        flops = sum(graph.flops_of(node) for node in graph.nodes if node.layer == each.name)
        counts = [f"{count:,}" if count else "" for count in (sum(p.size for p in own), flops)]
        kind = each.layer.kind + (", frozen" if own and not own[0].trainable else "")
        shape = describe_shape(graph.types[graph.layer_outputs[each.name]].shape)
        yield [indent + each.name, kind, shape, *counts]
        for option, branch in each.branches.items():
            yield from _layer_rows(graph, branch, indent + ("+ " if option == "shortcut" else "  "))


def _module_rows(graph: Graph, layer: NamedLayer, indent: str) -> Iterator[list[str]]:
    """Show an import by its modules, as deep as a short table allows."""
    inside = f"{layer.name}."
    trained = graph.in_mode(training=True).nodes
    nodes = [n for n in trained if n.layer.startswith(inside)]
    tensors = [
        p for p in graph.parameters.values() if p.name.startswith(inside) and p.kind != "statistic"
    ]

    def row(label: str, kind: str, module: str, output: str) -> list[str]:
        own = [p for p in tensors if is_covered(p.name, [module])]
        flops = sum(graph.flops_of(node) for node in nodes if is_covered(node.layer, [module]))
        kind = ", ".join(
            filter(None, [kind, "frozen" if own and not any(p.trainable for p in own) else ""])
        )
        counts = [f"{count:,}" if count else "" for count in (sum(p.size for p in own), flops)]
        return [indent + label, kind, describe_shape(graph.types[output].shape), *counts]

    def ends_at(depth: int) -> dict[str, str]:
        # A module may end by moving its statistics, which have no row for each example.
        batched = (n for n in nodes if graph.types[n.outputs[0]].shape[:1] == (BATCH,))
        paths = ((re.split(r"(?=[./])", n.layer[len(inside) :]), n.outputs[0]) for n in batched)
        ends = {inside + "".join(parts[:depth]): value for parts, value in paths}
        return {
            m: value for m, value in ends.items() if any(is_covered(p.name, [m]) for p in tensors)
        }

    # The layer's first nodes only put its input in the framework's layout.
    model = graph.computing(graph.predictions or graph.outputs).in_mode(training=True).nodes
    last = next(n for n in reversed([*trained, *model]) if n.layer == layer.name)
    yield row(layer.name, layer.layer.kind, layer.name, last.outputs[0])
    levels = [ends_at(depth) for depth in (3, 2, 1)]
    ends = next((each for each in levels if len(each) <= _MODULES_SHOWN), levels[-1])
    for module, value in list(ends.items())[:_MODULES_SHOWN]:
        yield row(f"  {module.removeprefix(inside)}", graph.classes.get(module, ""), module, value)
    if len(ends) > _MODULES_SHOWN:
        yield [f"{indent}  and {len(ends) - _MODULES_SHOWN:,} more", "", "", "", ""]


def _used_by(configs: Sequence[ExperimentConfig]) -> str:
    names = "; ".join(config.name for config in configs[:_NAMES_SHOWN])
    more = len(configs) - _NAMES_SHOWN
    return f"for {names}" + (f" and {more:,} more" if more > 0 else "")


def _table(rows: list[list[str]], alignment: str) -> Iterator[str]:
    return ("  ".join(["", *cells]).rstrip() for cells in padded(rows, alignment))
