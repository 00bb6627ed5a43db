"""Open what earlier versions stored. The rest of the package knows only today's formats.

Both releases call themselves 0.1.0, so everything here goes by the stored data.
"""

import csv
import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from crosstrain.graph.graph import Graph
from crosstrain.graph.high_level import in_default_forms
from crosstrain.results.layout import ModelFiles, RunFiles
from crosstrain.results.records import ORIGINAL, ImportRecord, RunRecord, StudyIndex
from crosstrain.results.timing import Timed
from crosstrain.study.schema import ExperimentConfig

# Version 0.1 had digests of its code and locks where keys now have versions. They stay as the
# spelling of those first versions, so that its results and checkpoints keep their keys.
READERS = ("49f44cc11e0972ec", ["ad5038d6602c865e"])


TFDS_READERS = ("60f867b1f6702c70", ["ad5038d6602c865e", "0c60e317b70ec220"])


_SPELLING = {
    "tensorflow training": "a365a91e21ca996b",
    "tensorflow evaluation": "76c8487394861428",
    "tensorflow 2.22.0": "8f95f268b5818853",
    "paddle training": "0b95ab9d7c72548b",
    "paddle evaluation": "290b8e6e84f5745e",
    "paddle 3.3.1": "1269a1961bded0e1",
}


def spelt(backend: str, version: str) -> str:
    return _SPELLING.get(f"{backend} {version}", version)


def old_stamps(path: Path) -> list[Path]:
    """Before format 3, a stamp had its plan key in its name."""
    return list(path.parent.glob(f"{path.stem}-*.key"))


def old_stamp(path: Path) -> dict[str, Any]:
    """Read the stamp that an earlier version left in place of this one, or raise."""
    file = max(old_stamps(path), key=lambda each: each.stat().st_mtime)
    stored, key = json.loads(file.read_bytes()), file.stem.partition("-")[2]
    if stored["format_version"] == 1:
        sizes = {name: _size_if_whole(file.parent / name) for name in stored["files"]}
        stored = {"content": key, "numerics": 1, "files": sizes}
    return stored | {"key": key}


def _size_if_whole(file: Path) -> int:
    """Stamps of format 1 have no sizes, so a file's own structure tells whether it is whole."""
    if file.suffix == ".json":
        json.loads(file.read_bytes())
    elif file.suffix == ".safetensors":
        safe_open(file, "numpy")
    elif file.suffix == ".npy":
        np.load(file, mmap_mode="r")
    run = RunFiles(file.parent)
    if file in (run.steps, run.epochs) and not _reaches_the_last_step(file, run):
        raise EOFError(file)
    return file.stat().st_size


def _reaches_the_last_step(table: Path, run: RunFiles) -> bool:
    record, text = json.loads(run.record.read_bytes()), table.read_text(encoding="utf-8")
    rows = list(csv.DictReader(text.splitlines()))
    if record["status"] != "ok" or not record["steps"]:
        return text.endswith("\n")
    # steps.csv counts from 0, and epochs.csv gives the steps done.
    last = record["steps"] - 1 if table == run.steps else record["steps"]
    return text.endswith("\n") and int(rows[-1]["step"]) == last


def compiled_from_cache(timed: Timed, config: ExperimentConfig) -> bool:
    """Version 0.2 timed `torch.compile` with the disk cache that parity or training had filled."""
    is_compiled = config.experiment.execution.compile and timed.framework != ORIGINAL
    return is_compiled and "torch" in timed.versions and not timed.is_cold


def whole_energy(record: RunRecord) -> float | None:
    """Version 0.2 stored a GPU's energy alone, or with the processors', under the one name."""
    is_whole = record.placement.device == "cpu" or record.usage.gpu_energy_j is not None
    return record.usage.energy_j if is_whole else None


def warmup_flags(record: RunRecord, warmup: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Under XLA, version 0.1 counted the compiling of each further batch size as training."""
    if record.numerics == 1 and record.config.experiment.execution.xla:
        warmup[np.unique(samples, return_index=True)[1]] = 1
    return warmup


def study_text(index: StudyIndex, records: Sequence[RunRecord]) -> str:
    """Version 0.1 kept no copy of the study, so there it is written from the runs' records."""
    from ruamel.yaml import YAML

    if index.source:
        return index.source
    backends = {record.framework: record.backend for record in records}
    study: dict[str, Any] = {
        "name": index.name,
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


def inherited_digests(graph: Graph, files: ModelFiles, runs: Iterable[Path]) -> dict[str, str]:
    """Map an import's digest to the one that version 0.2 keyed its runs by, if it is that model.

    A graph of format 1 holds the default forms of today's high-level operations, and has neither
    tags nor scopes. It is looked for beside the import, and in the records of these `runs`.
    """
    if (record := ImportRecord.find(files.record)) and record.inherited is not None:
        return record.inherited
    texts = [files.graph.read_text(encoding="utf-8").rstrip()] if files.graph.exists() else []
    texts += (run.graph for run in map(RunRecord.find, runs) if run and run.graph)

    def essence(each: Graph) -> object:
        return each.structure, each.inputs, each.parameters, each.imports

    for text in dict.fromkeys(each for each in texts if each.startswith('{"format_version": 1')):
        # A default form with a loop cannot be stored, and no graph of that format has one.
        with suppress(ValueError, AttributeError):
            lowered = Graph.from_json(in_default_forms(graph).to_json())
            if essence(Graph.from_json(text)) == essence(lowered):
                return {graph.digest: hashlib.sha256(f"{text}\n".encode()).hexdigest()}
    return {}
