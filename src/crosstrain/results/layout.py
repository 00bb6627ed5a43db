"""Where each file of a study's results lives, and what to say of one that is damaged."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from crosstrain.errors import CrosstrainError

_UNSAFE = re.compile(r'[/\\{}%:*?"<>|\x00-\x1f\x7f]|^\.')
_MAX_FOLDER_BYTES = 200


def folder_name(name: str) -> str:
    """The name itself, but for characters that a file system or Snakemake would read as syntax."""
    safe = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
    if len(safe.encode()) <= _MAX_FOLDER_BYTES:
        return safe
    start = safe.encode()[: _MAX_FOLDER_BYTES - 17].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def damaged(path: Path, cause: object = None) -> CrosstrainError:
    detail = f" ({cause})" if cause else ""
    return CrosstrainError(f"{path}: damaged{detail}; delete it and run the study to make it again")


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}.safetensors"


def checkpoint_step(path: Path) -> int | None:
    found = re.fullmatch(r"step-([0-9]+)\.safetensors", path.name)
    return int(found[1]) if found else None


class _File:
    """An attribute that gives a path inside its owner's `folder`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: "_Folder", _: type) -> Path:
        return owner.folder / self._name


@dataclass(frozen=True)
class _Folder:
    folder: Path


class RunFiles(_Folder):
    """A run's files. docs/results.md describes each."""

    model = _File("model.safetensors")
    steps = _File("steps.csv")
    epochs = _File("epochs.csv")
    record = _File("run.json")
    evaluation = _File("evaluation.json")
    audit = _File("audit.json")
    mistakes = _File("mistakes.npy")
    predictions = _File("predictions.npy")
    profile = _File("profile")


class ModelFiles(_Folder):
    """A model's graph, and what an import leaves beside it."""

    graph = _File("graph.json")
    record = _File("import.json")
    traces = _File("traces.json")

    def weights(self, digest: str) -> Path:
        return self.folder / f"start-{digest}.safetensors"


class DataFiles(_Folder):
    """What a dataset's own code leaves beside its prepared examples."""

    record = _File("call.json")
    reads = _File("reads.jsonl")


class Results(_Folder):
    index = _File("study.json")
    report = _File("report.html")
    summary = _File("summary.json")
    runs_table = _File("runs.csv")
    parity_table = _File("parity.csv")
    timing_table = _File("timing.csv")
    curves = _File("curves.csv")
    health = _File("runs/health/health.json")
    source_digests = _File("data/sources.json")

    @classmethod
    def of(cls, study_name: str) -> "Results":
        return cls(Path("results") / folder_name(study_name))

    def timing(self, key: str) -> Path:
        """Among the runs, which DVC tracks and `compare` reads."""
        return self.folder / "runs" / "timing" / key / "timing.json"

    def timing_records(self) -> list[Path]:
        return sorted(self.folder.glob(str(self.timing("*").relative_to(self.folder))))

    def create_tracked_folders(self) -> None:
        """DVC fails on a missing output, and a study may have no parity or no checkpoints."""
        for name in ("data", "checkpoints", "parity"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)

    def data(self, key: str) -> Path:
        return self.folder / "data" / key

    def pins(self, key: str) -> Path:
        return self.folder / "data" / "packages" / f"{key}.txt"

    def graph(self, key: str) -> Path:
        """Among the data, which DVC tracks."""
        return self.folder / "data" / "models" / key / "graph.json"

    def import_record(self, key: str) -> Path:
        return ModelFiles(self.graph(key).parent).record

    def run(self, experiment: str, framework: str, seed: int) -> RunFiles:
        return RunFiles(self.folder / "runs" / _run_path(experiment, framework, seed))

    def checkpoints(self, experiment: str, framework: str, seed: int) -> Path:
        """Holds one folder for each trajectory key."""
        return self.folder / "checkpoints" / _run_path(experiment, framework, seed)

    def parity(self, experiment: str, framework: str) -> Path:
        folder = self.folder / "parity" / folder_name(experiment) / folder_name(framework)
        return folder / "parity.json"


def _run_path(experiment: str, framework: str, seed: int) -> Path:
    return Path(folder_name(experiment), folder_name(framework), f"seed{seed}")
