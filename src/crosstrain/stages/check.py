"""Find what is wrong with an experiment once its data is known, before anything trains."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import psutil
from rich.filesize import decimal

from crosstrain import events
from crosstrain.data.prepared import read_manifest
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import size_of
from crosstrain.graph.division import Division
from crosstrain.graph.graph import INPUTS, Graph, Node
from crosstrain.graph.rewrites.modes import split_frozen_prefix
from crosstrain.launch.job import Job, Placement
from crosstrain.machine.gpus import visible_gpus
from crosstrain.models.weights import Tensors
from crosstrain.results.layout import ModelFiles
from crosstrain.results.records import ImportRecord, Manifest, Record
from crosstrain.results.stamps import read_stamp
from crosstrain.study.experiments import Experiment
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.checkpoint_folder import given_checkpoint
from crosstrain.training.ids import check_ids
from crosstrain.training.schedule import Schedule
from crosstrain.training.specs import given_weights, optimizer_groups, starting_weights
from crosstrain.training.transforms import Preprocessing

# A row of steps.csv and its copy in the last checkpoint, and a file's header or a run's record.
_STEP_BYTES, _HEADER_BYTES = 170, 4000


class Checked(Record):
    config: ExperimentConfig
    data: Path
    graph: Path
    has_files: bool
    """False while the starting files are absent, or are yet to be written by another run."""
    runs: dict[Path, tuple[str, Path]]
    """Each run's key and checkpoint folder, by its stamp."""

    def untrained(self) -> list[Path]:
        stamps = ((read_stamp(path), *run) for path, run in self.runs.items())
        return [folder for stamp, key, folder in stamps if not (stamp and stamp.key == key)]


class CheckJob(Job):
    stage = "check"
    study_file: Path
    experiments: tuple[Checked, ...]

    def run(self, placement: Placement) -> list[Path]:
        problems: dict[str, None] = {}
        looked_up = set[tuple[object, ...]]()
        for each in self.experiments:
            try:
                with naming(self.study_file):
                    graph, manifest = Graph.read(each.graph), read_manifest(each.data, each.config)
                    check_experiment(each.config, manifest, graph, with_files=each.has_files)
                    if not graph.imports:
                        continue
                    record = ImportRecord.read(ModelFiles(each.graph.parent).record)
                    _check_new_head(each.config, manifest, graph, record.must_train)
                    experiment = each.config.experiment
                    way = (each.graph, each.data, experiment.input, experiment.weights)
                    if way not in looked_up:
                        looked_up.add(way)
                        _check_ids(each, manifest, graph, min(record.weights))
            except CrosstrainError as error:
                problems[str(error)] = None
        if problems:
            raise CrosstrainError("\n".join(list(problems)[:10]))
        if needed := sum(bytes_needed(each, each.untrained()) for each in self.experiments):
            events.note(describe_need(needed, self.results))
        return []


def check_experiment(
    config: ExperimentConfig, manifest: Manifest, graph: Graph, *, with_files: bool = True
) -> None:
    _check_input(config, manifest)
    experiment, channels = config.experiment, manifest.shape[-1] if manifest.has_images else 0
    if manifest.has_images and not Preprocessing.of(config, graph.normalisation).fits(channels):
        raise CrosstrainError(
            f"{config.place}.input: the model's own mean and deviation are for other channels than "
            f"the images' {channels}; set the dataset's `channels: 3`, or give `input` a `mean` "
            "and a `std`"
        )
    schedule = Schedule(experiment, manifest.count("train"))
    if schedule.total_steps and not graph.trainable:
        raise CrosstrainError(
            f"{config.place}: no tensor is left to train; to score weights as they are, set "
            "`epochs: 0`"
        )
    _check_division(config, Division(graph))
    if experiment.augment.mixup:
        _check_mixup(config, graph)
    if (experiment.keep == "best" or experiment.patience) and not manifest.count("validation"):
        raise CrosstrainError(
            f"{config.place}.{'keep' if experiment.keep == 'best' else 'patience'}: needs a "
            "validation split, since the test split must not choose the model, and the dataset "
            f'"{experiment.dataset}" has none; give it `split: {{validation: 0.1}}`'
        )
    if experiment.cache_features and manifest.draws > 1:
        raise CrosstrainError(f"{config.place}.cache_features: `draws` makes the features vary")
    if experiment.cache_features:
        _check_feature_cache(config, graph)
    if experiment.distribute.launcher == "local":
        _check_memory(config, graph)
    if with_files:
        given_checkpoint(config, graph, optimizer_groups(config, graph), schedule)
        given_weights(config, graph)


def _check_division(config: ExperimentConfig, division: Division) -> None:
    def described(node: Node) -> str:
        return f"`{node.op}` " + (f"at {line}" if (line := node.scope.line) else f"in {node.layer}")

    is_cut = config.experiment.micro_batches > 1
    if (node := division.mixing) and (is_cut or _has_several_shares(config.experiment)):
        key = "micro_batches" if is_cut else "distribute.workers"
        raise CrosstrainError(
            f"{config.place}.{key}: {described(node)} mixes the examples of a batch, so it needs "
            "the whole batch in one place; set this to 1"
        )
    if is_cut and (node := division.reducing):
        raise CrosstrainError(
            f"{config.place}.micro_batches: because of {described(node)}, the loss is not a mean "
            "over the examples (as with Dice), so the parts' gradients do not add up to the "
            "batch's; set this to 1, or divide the batch with `distribute.workers`"
        )


def _has_several_shares(experiment: Experiment) -> bool:
    distribute, execution = experiment.distribute, experiment.execution
    if distribute.workers != "auto" or distribute.strategy != "all_reduce":
        return distribute.shares > 1
    # On a cluster this job does not see the GPUs that a run asks for.
    asked = int(execution.resources.get("gpu") or 1)
    return execution.device != "cpu" and max(asked, len(visible_gpus())) > 1


def _check_ids(checked: Checked, manifest: Manifest, graph: Graph, seed: int) -> None:
    def weights() -> Tensors:
        return starting_weights(checked.config, graph, seed, checked.graph)

    preprocessing = Preprocessing.of(checked.config, graph.normalisation)
    with naming(checked.config.place):
        check_ids(
            graph, checked.data, manifest, preprocessing, weights if checked.has_files else None
        )


def _check_input(config: ExperimentConfig, manifest: Manifest) -> None:
    options, augment = config.experiment.input, config.experiment.augment
    if manifest.vocabulary or (manifest.fields and not manifest.has_images):
        what = "text" if manifest.vocabulary else "fields, which reach the model as they are"
        is_set = options.model_dump(exclude_defaults=True)
        for key, is_used in (("input", is_set), ("augment", augment.moves_pixels)):
            if is_used:
                raise CrosstrainError(f"{config.place}.{key}: does not apply to {what}")
        return
    if options.size and manifest.objective == "segmentation":
        raise CrosstrainError(
            f"{config.place}.input.size: would not resize the masks; set the dataset's `size`"
        )
    channels, is_image = manifest.shape[-1], manifest.has_images
    for key, values in (("mean", options.mean), ("std", options.std)):
        if values is not None and len(values) not in (1, channels):
            raise CrosstrainError(
                f"{config.place}.input.{key}: {len(values)} values, but the data has {channels} "
                + ("channel(s)" if is_image else "features")
            )
    if not is_image and (options.size or augment.moves_pixels):
        key = "input.size" if options.size else "augment"
        raise CrosstrainError(
            f"{config.place}.{key}: needs images, and the data is feature vectors"
        )
    if is_image and augment.crop > max(manifest.shape[:2]):
        raise CrosstrainError(f"{config.place}.augment.crop: is larger than the images")
    for name in manifest.roles.values() if augment.moves_pixels else ():
        field = manifest.fields[name]
        if field.kind == "mask" and field.shape[:2] != manifest.shape[:2]:
            raise CrosstrainError(
                f'{config.place}.augment: cannot move the masks "{name}" with the images, whose '
                "size is another; set the dataset's `size`"
            )


def _check_mixup(config: ExperimentConfig, graph: Graph) -> None:
    experiment = config.experiment
    if experiment.loss:
        cause = "cannot mix the targets of your own loss"
    elif config.objective not in ("classification", "multi_label"):
        cause = f"is for classification and multi_label, not for {config.objective}"
    elif len(experiment.input_fields) > 1:
        cause = "mixes one input, and the model takes several"
    elif graph.inputs[INPUTS].dtype != "float":
        cause = "mixes images or floats, and the model takes tokens or whole numbers"
    else:
        return
    raise CrosstrainError(f"{config.place}.augment.mixup: {cause}; remove it")


def _check_new_head(
    config: ExperimentConfig, manifest: Manifest, graph: Graph, must_train: dict[str, str]
) -> None:
    experiment = config.experiment
    if experiment.weights or experiment.resume_from:
        return
    trained = graph.trainable if Schedule(experiment, manifest.count("train")).total_steps else ()
    for tensor, cause in must_train.items():
        if tensor not in trained:
            raise CrosstrainError(
                f"{config.place}: it would score a new head that it does not train, since {cause}"
            )


def _check_feature_cache(config: ExperimentConfig, graph: Graph) -> None:
    augment, place = config.experiment.augment, f"{config.place}.cache_features"
    if augment.moves_pixels or augment.mixup:
        raise CrosstrainError(f"{place}: `augment` makes the features differ from step to step")
    if not split_frozen_prefix(graph)[0].parameters:
        raise CrosstrainError(
            f"{place}: the model must start with frozen layers, ahead of any dropout; see `freeze`"
        )


def _slot_count(config: ExperimentConfig, graph: Graph) -> int:
    groups = optimizer_groups(config, graph)
    own = sum(len(g.slots) * graph.parameters[name].size for g in groups for name in g.tensors)
    experiment = config.experiment
    average = graph.trainable_count if experiment.ema else 0
    return own + average + (graph.parameter_count if experiment.keep == "best" else 0)


def _check_memory(config: ExperimentConfig, graph: Graph) -> None:
    # Weights, gradients and optimizer state, each four bytes. A real run needs more than this.
    needed = 4 * (graph.parameter_count + graph.trainable_count + _slot_count(config, graph))
    if needed > (memory := psutil.virtual_memory().total):
        raise CrosstrainError(
            f"models.{config.experiment.model}: its {graph.parameter_count:,} parameters need at "
            f"least {needed / 2**30:,.0f} GiB of memory to train, and this machine has "
            f"{memory / 2**30:,.0f} GiB"
        )


def bytes_needed(experiment: Checked, checkpoint_folders: Iterable[Path]) -> int:
    """Size the runs with these checkpoint folders, less what those hold already."""
    config, manifest = experiment.config, read_manifest(experiment.data, experiment.config)
    graph = Graph.read(experiment.graph)
    schedule = Schedule(config.experiment, manifest.count("train"))
    weights = 4 * sum(tensor.size for tensor in graph.parameters.values()) + _HEADER_BYTES
    slots = 4 * _slot_count(config, graph)
    written = -(-schedule.total_steps // schedule.in_steps(config.experiment.checkpoint_every))
    keep = config.experiment.keep_checkpoints
    checkpoints = (written if keep == "all" else min(written, keep)) * (weights + slots)
    results = weights + _HEADER_BYTES + _STEP_BYTES * schedule.total_steps
    held = (size_of(folder) if folder.exists() else 0 for folder in checkpoint_folders)
    return sum(results + max(0, checkpoints - each) for each in held)


def describe_need(needed: int, folder: Path) -> str:
    """Fail if the disk that holds `folder` lacks the room."""
    free = shutil.disk_usage(folder).free
    text = f"the runs will add up to {decimal(needed)} to {folder}, which has {decimal(free)} free"
    if needed > free:
        raise CrosstrainError(f"{text}; lower keep_checkpoints, or free some space")
    return text
