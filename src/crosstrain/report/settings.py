"""An experiment's settings under their dotted keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from crosstrain.models.layer import walk
from crosstrain.models.model import name_layers
from crosstrain.results.records import as_written
from crosstrain.study.schema import ExperimentConfig
from crosstrain.study.sweeps import value_label

ALWAYS_SHOWN = ("model", "dataset", "optimizer.name", "optimizer.lr", "batch_size", "epochs")
_STRUCTURE = ("frameworks", "extends", "sweep")


def settings_of(config: ExperimentConfig) -> dict[str, str]:
    """A mapping stands under its own key too, since a sweep may set it whole."""
    experiment = {k: v for k, v in as_written(config.experiment).items() if k not in _STRUCTURE}
    layers = {each.name: as_written(each.layer) for each in walk(name_layers(config.model))}
    found = dict(_entries({"dataset": as_written(config.dataset), "model": layers}))
    found |= dict(_entries(experiment)) | config.swept
    return {key: value_label(value) for key, value in found.items()}


def _entries(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        yield prefix + key, value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{key}.")


def differing(configs: Sequence[ExperimentConfig]) -> list[str]:
    """List the keys that are swept or differ. A model's or a dataset's name tells its options."""
    tables = [settings_of(config) for config in configs]
    keys = dict.fromkeys(key for table in tables for key in table)
    parents = {key.rpartition(".")[0] for key in keys}
    own = [key for key in keys if key not in parents and not key.startswith(("model.", "dataset."))]
    found = [key for key in own if len({table.get(key) for table in tables}) > 1]
    return list(
        dict.fromkeys([*sorted({key for config in configs for key in config.swept}), *found])
    )
