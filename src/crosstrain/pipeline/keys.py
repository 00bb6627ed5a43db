"""Content keys: what a result depends on, and nothing about where or when it was made."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from crosstrain.bundle import ROOT, lock_file
from crosstrain.data.digests import Digests, MissingSource
from crosstrain.errors import naming
from crosstrain.files import write_atomically
from crosstrain.model.pretrained import HUB_WEIGHTS, pretrained_backbones
from crosstrain.pipeline import workspace
from crosstrain.pipeline.code import Code
from crosstrain.runtime.environments import lock_lines
from crosstrain.study.datasets import SOURCES, Dataset
from crosstrain.study.layout import Results
from crosstrain.study.optimizers import Cosine
from crosstrain.study.records import Keys
from crosstrain.study.schema import Framework, Setup

_LABELS = ("dataset", "model", "frameworks", "extends", "sweep")
_LENGTH = ("epochs", "max_steps")
_BOOKKEEPING = ("checkpoint_every", "keep_checkpoints", "target_accuracy")
_MANNER = ("execution", "distribute", "precision", "cache_features", "eval_batch_size")


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def stage_modules(stage: str, backend: str | None = None) -> tuple[str, ...]:
    entry = {
        "prepare": "data.prepare",
        "check": "training.checks",
        "probe": "training.parity.comparison",
        "parity": "training.parity.comparison",
        "train": "training.run",
        "evaluate": "training.evaluation",
        "report": "report.aggregate",
    }[stage]
    parts: tuple[str, ...] = ("backend", "settings") if backend else ()
    others: tuple[str, ...] = ()
    if (stage, backend) == ("train", "tensorflow"):
        parts, others = (*parts, "servers"), ("training.asynchronous",)
    return (entry, *others, *(f"backends.{backend}.{part}" for part in parts))


@dataclass(frozen=True)
class ExperimentKeys:
    data: str
    result: str
    trajectory: str
    job: str
    parity: str


class KeyMaker:
    def __init__(self, results: Results) -> None:
        self.code = Code(workspace.CODE_DIGESTS)
        self._digests = Digests(workspace.DATA_DIGESTS)
        self._record = results.source_digests
        self._recorded: dict[str, str] = {}
        with suppress(OSError, ValueError, LookupError):
            self._recorded = json.loads(self._record.read_bytes())["digests"]
        self._found: dict[str, str] = {}
        self.absent: dict[str, MissingSource] = {}
        """Local files that are not here, whose recorded digests stand in for them."""

    def save(self) -> None:
        self.code.save()
        self._digests.save()
        if not self._found.items() <= self._recorded.items():
            record = {"format_version": 1, "digests": self._recorded | self._found}
            write_atomically(self._record, json.dumps(record, indent=1, sort_keys=True) + "\n")

    def digest(self, source: Dataset | Path) -> str:
        if isinstance(source, Dataset) and (source.is_remote or source.sample):
            return self._digests.of_source(source)
        name = source_name(source)
        if name not in self._found:
            try:
                if isinstance(source, Path):
                    self._found[name] = self._digests.of_file(source)
                else:
                    self._found[name] = self._digests.of_source(source)
            except MissingSource as error:
                if name not in self._recorded:
                    raise
                self.absent[name] = error
                self._found[name] = self._recorded[name]
        return self._found[name]

    def content_key(self, dataset: Dataset) -> str:
        """The examples that the study asks for, whichever release prepares them."""
        located = {*SOURCES, "manual_dir", "url", "sha256"}
        options = dataset.model_dump(mode="json", exclude_defaults=True, exclude=located)
        return key_of(dataset.source, self.digest(dataset), _without_empty(options))

    def data_key(self, dataset: Dataset) -> str:
        modules = stage_modules("prepare") + (("data.tfds",) if dataset.tfds else ())
        locks = [_pins("workflow", ("numpy==", "pillow=="))]
        if dataset.tfds:
            locks.append(_lock_key(lock_file("tfds")))
        return key_of(self.content_key(dataset), self.code.digest(modules), locks)

    def experiment_keys(self, setup: Setup) -> ExperimentKeys:
        with naming(f"datasets.{setup.experiment.dataset}.{setup.dataset.source}"):
            content, data = self.content_key(setup.dataset), self.data_key(setup.dataset)
        whole = self._described(setup)
        path = _without(whole, _BOOKKEEPING + (() if _schedule_spans_run(setup) else _LENGTH))
        path["execution"] = _without(whole.get("execution", {}), ("resources",))
        distribute = setup.experiment.distribute
        # Synchronous workers change nothing that is learned. Asynchronous ones do.
        if distribute.strategy == "all_reduce":
            path = _without(path, ("distribute",))
        return ExperimentKeys(
            data=data,
            result=key_of(data, whole),
            trajectory=key_of(data, _without_empty(path)),
            job=key_of(content, _without(whole, _BOOKKEEPING + _MANNER)),
            parity=key_of(data, _without_empty(_without(path, ("distribute", "eval_batch_size")))),
        )

    def run_keys(self, experiment: ExperimentKeys, framework: Framework, seed: int) -> Keys:
        code = self.code.digest(stage_modules("train", framework.backend))
        lock = framework_key(framework)
        return Keys(
            result=key_of(experiment.result, framework.backend, seed, code, lock),
            trajectory=key_of(experiment.trajectory, framework.backend, seed, code, lock),
            job=experiment.job,
            data=experiment.data,
            code=code,
            lock=lock,
        )

    def _described(self, setup: Setup) -> dict[str, Any]:
        """The experiment and its model, with each file's content in place of its path."""
        experiment = setup.experiment
        described = experiment.model_dump(mode="json", exclude_defaults=True, exclude=set(_LABELS))
        if groups := described["optimizer"].get("groups"):
            # The first match wins, so here the order of keys matters.
            described["optimizer"]["groups"] = list(groups.items())
        if experiment.weights:
            with naming(f"{setup.place}.weights"):
                described["weights"]["file"] = self.digest(experiment.weights.file)
        if experiment.resume_from:
            with naming(f"{setup.place}.resume_from"):
                described["resume_from"] = self.digest(experiment.resume_from)
        with naming(f"models.{experiment.model}"):
            backbones = [
                (
                    each.name,
                    self.digest(each.local_file)
                    if each.local_file
                    else HUB_WEIGHTS[each.kind].sha256,
                )
                for each in pretrained_backbones(setup.model)
            ]
        layers = _without_key(
            setup.model.model_dump(mode="json", exclude_defaults=True), "pretrained"
        )
        return _without_empty(described) | {"model": layers, "pretrained": backbones}


def source_name(source: Dataset | Path) -> str:
    return f"file:{source}" if isinstance(source, Path) else f"{source.source}:{source.path}"


def framework_key(framework: Framework) -> str:
    """Covers the locks of both devices, since the device is chosen where the job runs."""
    bundled = (lock_file(framework.backend), lock_file(f"{framework.backend}-gpu"))
    files = [framework.lock] if framework.lock else list(filter(Path.exists, bundled))
    return key_of([_lock_key(file) for file in (*files, *ROOT.glob("docker/Dockerfile"))])


def _lock_key(path: Path) -> str:
    return _key_of_lock_with(path, path.read_bytes() if path.is_file() else None)


@cache
def _key_of_lock_with(path: Path, content: bytes | None) -> str:
    """`content` is only for the cache: a large study asks thousands of times."""
    return key_of(lock_lines(path))


@cache
def _pins(environment: str, prefixes: tuple[str, ...]) -> str:
    return key_of(
        [line for line in lock_lines(lock_file(environment)) if line.startswith(prefixes)]
    )


def _schedule_spans_run(setup: Setup) -> bool:
    optimizer = setup.experiment.optimizer
    schedules = (each.schedule for each in (optimizer, *optimizer.groups.values()))
    return any(isinstance(schedule, Cosine) and schedule.steps is None for schedule in schedules)


def _without(mapping: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _without_empty(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value != {}}


def _without_key(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _without_key(item, key) for name, item in value.items() if name != key}
    return [_without_key(item, key) for item in value] if isinstance(value, list) else value
