"""Which study Snakemake was asked to run, and how."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from crosstrain import workspace
from crosstrain.bundle import ROOT
from crosstrain.errors import CrosstrainError
from crosstrain.files import write_atomically
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.engine.workflow import Engine
from crosstrain.pipeline.notices import hinting_at_folder
from crosstrain.pipeline.plan import Plan
from crosstrain.study.document import parse_yaml
from crosstrain.study.loading import load_study

_OWN_STUDY = Path("config/config.yaml")
DEFAULT_STUDY = ROOT / _OWN_STUDY
# Snakemake's parser reads such a number as text.
_EXPONENT = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+")


@dataclass(frozen=True)
class Options:
    study_file: Path
    changes: dict[str, str]
    """Values in YAML, as they were typed."""
    fresh: bool

    @classmethod
    def of(cls, engine: Engine, config: Mapping[str, Any]) -> "Options":
        """Prefer the study's file to `config`, since Snakemake merges files and reads 010 as 8."""
        given = dict(config if engine.is_embedded else engine.given_config)
        fresh = str(given.pop("fresh", "false")).lower()
        if fresh not in ("true", "false", "1", "0"):
            raise CrosstrainError(f"--config fresh={fresh}: expected true or false")
        changes: dict[str, str] = {}
        if engine.is_embedded:
            file, given = engine.file_of(given) or _save_config(given), {}
        elif len(engine.given_files) > 1:
            raise CrosstrainError("a study is one file, but --configfile names several")
        elif "study" in given:
            file, changes = _read_options(Path(str(given.pop("study"))))
        else:
            file = next(filter(Path.exists, [*engine.given_files, _OWN_STUDY]), DEFAULT_STUDY)
        return cls(
            Path(os.path.relpath(file)) if file.is_relative_to(Path.cwd()) else file,
            {key: json.dumps(value, ensure_ascii=False) for key, value in given.items()} | changes,
            engine.forces_all or fresh in ("true", "1"),
        )

    @property
    def command(self) -> str:
        """The command that reproduces the study, from the working directory."""
        if self.study_file.absolute() == DEFAULT_STUDY and not self.changes:
            return "make run"
        changes = (
            part for key, value in self.changes.items() for part in ("--set", f"{key}={value}")
        )
        study = self.study_file.name if self.study_file.is_absolute() else str(self.study_file)
        return shlex.join(["crosstrain", "run", study, *changes])

    def plan(self, deployment: Deployment, targets: Sequence[Path] = ()) -> Plan:
        loaded = load_study(self.study_file, parse_changes(self.changes))
        with hinting_at_folder(loaded):
            return Plan(loaded, self.command, deployment, self.changes, self.fresh, targets)


def parse_changes(changes: dict[str, str]) -> dict[str, Any]:
    return {key: parse_yaml(value, f"--set {key}") for key, value in changes.items()}


def save_options(study: Path, changes: dict[str, str], working_directory: Path) -> Path:
    """Write what `crosstrain run` was given, and return its path from the working directory."""
    text = json.dumps([str(study.absolute()), changes])
    # This path needs no quoting in a cluster job's shell, and other options never take it.
    file = workspace.OPTIONS / f"{sha256(text.encode()).hexdigest()[:16]}.json"
    write_atomically(working_directory / file, text)
    return file


def _read_options(file: Path) -> tuple[Path, dict[str, str]]:
    if file.parent != workspace.OPTIONS:
        raise CrosstrainError("--config study is for `crosstrain run`; use --configfile")
    study, changes = json.loads(file.read_bytes())
    return Path(study), changes


def _save_config(config: Mapping[str, Any]) -> Path:
    if not config:
        raise CrosstrainError(
            "crosstrain's workflow takes its study from `config`, which is empty. Put "
            "`configfile:` above the `include:`, or give the `module` a `config:`."
        )
    text = json.dumps(_with_numbers(config), indent=1, ensure_ascii=False, default=str) + "\n"
    file = workspace.OPTIONS / f"config-{sha256(text.encode()).hexdigest()[:16]}.yaml"
    write_atomically(file, text)
    return file


def _with_numbers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value
