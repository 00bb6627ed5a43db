"""An experiment's settings under their dotted keys, and a study file that would run them."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ruamel.yaml import YAML

from crosstrain.models.layer import walk
from crosstrain.models.model import name_layers
from crosstrain.report.runs import Source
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


def study_text(source: Source) -> str:
    """Version 0.1 kept no copy of the file, so there it is written from the runs' records."""
    if source.index.source:
        return source.index.source
    records = [run.record for run in source.runs]
    backends = {record.framework: record.backend for record in records}
    study: dict[str, Any] = {
        "name": source.index.name,
        "frameworks": [n if n == b else {"name": n, "backend": b} for n, b in backends.items()],
        "seeds": sorted({record.seed for record in records}),
        **{section: {} for section in ("datasets", "models", "experiments")},
    }
    for config in (record.config for record in records):
        experiment = config.experiment.model_dump(mode="json", exclude_defaults=True)
        for part in ("dataset", "model"):
            section, value = study[f"{part}s"], getattr(config, part)
            written = value.model_dump(mode="json", exclude_defaults=True)
            # A sweep gives an experiment a dataset or a model of its own under the same name.
            if section.setdefault(experiment[part], written) != written:
                section[config.name], experiment[part] = written, config.name
        study["experiments"][config.name] = experiment
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(study, text := io.StringIO())
    return text.getvalue()
