"""Keys: what a result depends on, and nothing about where, when or by which code it was made."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosstrain.files import key_of
from crosstrain.models.model import KINDS, imported_layers
from crosstrain.models.pretrained import HUB_WEIGHTS, pretrained_backbones
from crosstrain.results.migrations import READERS, TFDS_READERS, spelt
from crosstrain.results.records import Keys, Record, Software
from crosstrain.study.datasets import SOURCES
from crosstrain.study.optimizers import Decaying
from crosstrain.study.schema import ExperimentConfig

PARITY_VERSION = 3
"""Raised when the check covers more, so that every experiment is checked again."""


# The objective is in the data's key, or among `_own_parts`.
_LABELS = ("dataset", "model", "objective", "frameworks", "extends", "sweep")
_LENGTH = ("epochs", "max_steps")
_BOOKKEEPING = ("checkpoint_every", "keep_checkpoints", "target_accuracy")
_MANNER = ("execution", "distribute", "precision", "cache_features", "eval_batch_size")
_NO_COST = (
    *("lr", "schedule", "beta1", "beta2", "epsilon", "mean", "std", "init", "pretrained", "slope"),
    *("rho", "keep", "patience", "weights", "resume_from", "profile", *_LENGTH, *_BOOKKEEPING),
)


class Inputs(Record):
    """Digests of all that an experiment reads."""

    source: str
    """The digest of the dataset's source."""
    was_misread: bool = False
    """The data's usual key is taken by what an earlier version prepared wrongly."""
    files: dict[Path, str] = {}
    """Each file's digest or, in a plan, the key of the run that will write it."""


@dataclass(frozen=True)
class ExperimentKeys:
    data: str
    result: str
    trajectory: str
    job: str
    parity: str
    model: str

    def of_run(self, backend: str, version: str, seed: int, software: Software) -> Keys:
        """`version` is the framework's. The software is only recorded."""
        run = (backend, seed, spelt(backend, "training"), version)
        return Keys(
            result=key_of(self.result, *run),
            trajectory=key_of(self.trajectory, *run),
            job=self.job,
            data=self.data,
            code=software.code,
            lock=software.lock,
        )


def evaluation_key(result: str, backend: str) -> str:
    return key_of(result, spelt(backend, "evaluation"))


def experiment_keys(
    config: ExperimentConfig, inputs: Inputs, graph: str | None = None
) -> ExperimentKeys:
    """`graph` identifies an imported model, once the model stage has run."""
    examples = _examples_key(config, inputs.source)
    if inputs.was_misread:
        examples = key_of(examples, "read again")
    data = key_of(examples, *(TFDS_READERS if config.dataset.tfds else READERS))
    whole = _described(config, inputs.files)
    if graph:
        # How the study and the code spell a model no longer matters.
        whole["model"] = graph
    path = _without(whole, _BOOKKEEPING + (() if _schedule_spans_run(config) else _LENGTH))
    path["execution"] = _without(whole.get("execution", {}), ("resources",))
    # Synchronous workers change nothing that is learned. Asynchronous ones do.
    is_synchronous = config.experiment.distribute.strategy == "all_reduce"
    trajectory = _without(path, ("distribute",)) if is_synchronous else path
    return ExperimentKeys(
        data=data,
        result=key_of(data, whole),
        trajectory=key_of(data, _without_empty(trajectory)),
        job=key_of(examples, _without(whole, _BOOKKEEPING + _MANNER)),
        model=model_key(config, data),
        parity=key_of(data, _without_empty(path), PARITY_VERSION),
    )


def model_key(config: ExperimentConfig, data: str) -> str:
    options, imports = config.experiment.input, imported_layers(config.model).values()
    # These kinds find out for themselves how to scale their pixels, unless the study says how.
    adapts = any(each.kind in ("keras", "huggingface") for each in imports)
    scaled = ["scaled by the study"] if adapts and (options.mean or options.std) else []
    freeze = list(config.experiment.freeze) or None
    return key_of(data, _layers(config), freeze, options.size, *scaled, *_own_parts(config))


def _own_parts(config: ExperimentConfig) -> list[Any]:
    """Describe the fields that the model takes, and what is traced with it. Order matters."""
    keys = {"model_inputs", "loss", "metrics"}
    parts = config.experiment.model_dump(mode="json", exclude_defaults=True, include=keys)
    if config.experiment.objective and (parts or config.dataset.has_fields):
        parts["objective"] = config.objective
    return [json.dumps(parts)] if parts else []


def speed_key(config: ExperimentConfig, data: str) -> str:
    """Key an experiment by all that can change a step's time."""
    experiment = config.experiment.model_dump(
        mode="json", exclude_defaults=True, exclude=set(_LABELS)
    )
    layers = config.model.model_dump(mode="json", exclude_defaults=True)
    # A fraction among an imported model's arguments may well be its width.
    imports = [
        each.model_dump(mode="json", exclude_defaults=True)
        for each in imported_layers(config.model).values()
    ]
    return key_of(data, _costs(experiment), _costs(layers), imports, *_own_parts(config))


def _costs(value: Any) -> Any:
    """A coefficient costs the same whatever its value, but for zero, which may skip the work."""
    if isinstance(value, dict):
        kept = {key: _costs(item) for key, item in value.items() if key not in _NO_COST}
        return _without_empty(kept) or {key: True for key in kept if key in KINDS}
    if isinstance(value, list):
        return [_costs(item) for item in value]
    return bool(value) if isinstance(value, float) else value


def _examples_key(config: ExperimentConfig, digest: str) -> str:
    dataset, located = config.dataset, {*SOURCES, "manual_dir", "url", "sha256"}
    # The digest covers what these select, so saying outright what was read before trains nothing.
    located |= {"root", "class_depth"}
    if dataset.tokenizer_file or dataset.tokenizer == "characters":
        located.add("tokenizer")
    options = dataset.model_dump(mode="json", exclude_defaults=True, exclude=located)
    if config.objective in ("regression", "multi_label") and not dataset.has_fields:
        options["objective"] = config.objective
    return key_of(dataset.source, digest, _without_empty(options))


def _described(config: ExperimentConfig, files: dict[Path, str]) -> dict[str, Any]:
    """Describe the experiment and its model, with each file's content in place of its path.

    Defaults are left out, so that a new option changes no key.
    """
    experiment = config.experiment
    described = experiment.model_dump(mode="json", exclude_defaults=True, exclude=set(_LABELS))
    if groups := described["optimizer"].get("groups"):
        # The first match wins, so here the order of keys matters.
        described["optimizer"]["groups"] = list(groups.items())
    if experiment.weights:
        described["weights"]["file"] = files[experiment.weights.file]
    if experiment.resume_from:
        described["resume_from"] = files[experiment.resume_from]
    backbones = [
        (each.name, files[each.local_file] if each.local_file else HUB_WEIGHTS[each.kind].sha256)
        for each in pretrained_backbones(config.model)
    ]
    if own := _own_parts(config):
        described["own"] = own
    return _without_empty(described) | {"model": _layers(config), "pretrained": backbones}


def _layers(config: ExperimentConfig) -> dict[str, Any]:
    layers = config.model.model_dump(mode="json", exclude_defaults=True)
    return layers if imported_layers(config.model) else _without_key(layers, "pretrained")


def _schedule_spans_run(config: ExperimentConfig) -> bool:
    optimizer = config.experiment.optimizer
    schedules = (each.schedule for each in (optimizer, *optimizer.groups.values()))
    return any(isinstance(schedule, Decaying) and schedule.steps is None for schedule in schedules)


def _without(mapping: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _without_empty(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value != {}}


def _without_key(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _without_key(item, key) for name, item in value.items() if name != key}
    return [_without_key(item, key) for item in value] if isinstance(value, list) else value
