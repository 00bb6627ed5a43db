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


@dataclass(frozen=True)
class RunFiles:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.safetensors"

    @property
    def steps(self) -> Path:
        return self.folder / "steps.csv"

    @property
    def epochs(self) -> Path:
        return self.folder / "epochs.csv"

    @property
    def record(self) -> Path:
        return self.folder / "run.json"

    @property
    def evaluation(self) -> Path:
        return self.folder / "evaluation.json"

    @property
    def audit(self) -> Path:
        return self.folder / "audit.json"

    @property
    def mistakes(self) -> Path:
        """uint8, N×H×W×C: a small picture for each of the evaluation's `mistakes`."""
        return self.folder / "mistakes.npy"

    @property
    def predictions(self) -> Path:
        """It holds the answer for each test example, in the prepared order."""
        return self.folder / "predictions.npy"

    @property
    def profile(self) -> Path:
        return self.folder / "profile"


@dataclass(frozen=True)
class ModelFiles:
    """An import leaves these beside the graph."""

    folder: Path

    @property
    def record(self) -> Path:
        return self.folder / "import.json"

    @property
    def graph(self) -> Path:
        return self.folder / "graph.json"

    @property
    def traces(self) -> Path:
        return self.folder / "traces.json"

    def weights(self, digest: str) -> Path:
        return self.folder / f"start-{digest}.safetensors"


@dataclass(frozen=True)
class Results:
    folder: Path

    @classmethod
    def of(cls, study_name: str) -> "Results":
        return cls(Path("results") / folder_name(study_name))

    @property
    def index(self) -> Path:
        return self.folder / "study.json"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def summary(self) -> Path:
        return self.folder / "summary.json"

    @property
    def runs_table(self) -> Path:
        return self.folder / "runs.csv"

    @property
    def parity_table(self) -> Path:
        return self.folder / "parity.csv"

    @property
    def timing_table(self) -> Path:
        return self.folder / "timing.csv"

    @property
    def health(self) -> Path:
        return self.folder / "runs" / "health" / "health.json"

    def timing(self, key: str) -> Path:
        """Among the runs, which DVC tracks and `compare` reads."""
        return self.folder / "runs" / "timing" / key / "timing.json"

    def timing_records(self) -> list[Path]:
        return sorted(self.folder.glob(str(self.timing("*").relative_to(self.folder))))

    @property
    def curves(self) -> Path:
        return self.folder / "curves.csv"

    @property
    def source_digests(self) -> Path:
        return self.folder / "data" / "sources.json"

    def create_tracked_folders(self) -> None:
        """DVC fails on a missing output, and a study may have no parity or no checkpoints."""
        for name in ("data", "checkpoints", "parity"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)

    def data(self, key: str) -> Path:
        return self.folder / "data" / key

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
