"""Which study Snakemake was asked to run, and how."""

import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosstrain.bundle import ROOT
from crosstrain.errors import CrosstrainError
from crosstrain.study.document import parse_yaml

DEFAULT_STUDY = ROOT / "config" / "config.yaml"


@dataclass(frozen=True)
class Options:
    study_file: Path
    changes: dict[str, str]
    """Each value is YAML, as it was typed."""
    fresh: bool

    @classmethod
    def of(cls, workflow: Any) -> "Options":
        # Snakemake's own `config` is not used: it reads 1e-3 as text, and merges files.
        given = dict(workflow.config_settings.config)
        files = list(workflow.overwrite_configfiles)
        if len(files) > 1:
            raise CrosstrainError("a study is one file, but --configfile names several")
        file = Path(
            decode(given.pop("study")) if "study" in given else files[0] if files else DEFAULT_STUDY
        ).absolute()
        fresh = str(given.pop("fresh", "false")).lower()
        if fresh not in ("true", "false", "1", "0"):
            raise CrosstrainError(f"--config fresh={fresh}: expected true or false")
        changes = decode(given.pop("set")) if "set" in given else {}
        forced = workflow.dag_settings is not None and workflow.dag_settings.forceall
        near = file.is_relative_to(Path.cwd())
        return cls(
            Path(os.path.relpath(file)) if near else file,
            {key: json.dumps(value, ensure_ascii=False) for key, value in given.items()} | changes,
            forced or fresh in ("true", "1"),
        )

    @property
    def overrides(self) -> dict[str, Any]:
        return parse_changes(self.changes)

    @property
    def command(self) -> str:
        """Reproduces the study, from the working directory."""
        if self.study_file.absolute() == DEFAULT_STUDY and not self.changes:
            return "make run"
        changes = (("--set", f"{key}={value}") for key, value in self.changes.items())
        study = self.study_file.name if self.study_file.is_absolute() else str(self.study_file)
        return shlex.join(
            ["crosstrain", "run", study, *(part for pair in changes for part in pair)]
        )


def parse_changes(changes: dict[str, str]) -> dict[str, Any]:
    return {key: parse_yaml(value, f"--set {key}") for key, value in changes.items()}


def encode(value: Any) -> str:
    """A `--config` value that survives Snakemake's parsing, and a cluster job's shell."""
    return "x" + json.dumps(value).encode().hex()


def decode(text: Any) -> Any:
    try:
        return json.loads(bytes.fromhex(str(text).removeprefix("x")))
    except ValueError:
        raise CrosstrainError("--config study and --config set are for `crosstrain run`") from None
