"""Give a trained model's work to a framework, here or on a cluster, however it was trained."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.progress import Progress

from crosstrain import workspace
from crosstrain.environments.interpreter import environment_of
from crosstrain.errors import CrosstrainError
from crosstrain.events import Event, sent_to
from crosstrain.inference.trained import TrainedModel
from crosstrain.launch.group import run_group
from crosstrain.launch.job import Placement, WorkerJob
from crosstrain.launch.joblog import TAIL_LINES
from crosstrain.launch.ranks import DEFAULT_THREADS
from crosstrain.machine.cores import usable_cores
from crosstrain.scratch import scratch_folder
from crosstrain.stages.restored import InferenceJob
from crosstrain.study.experiments import Distribute, Execution, Preset, Spark
from crosstrain.study.schema import BackendName, ExperimentConfig, Framework

# A batch that suited a rack of GPUs may not fit this machine.
LARGEST_DEFAULT_BATCH = 256
MOST_WORKERS_A_CORE = 4


@dataclass(frozen=True)
class Launch:
    framework: BackendName | None = None
    """Defaults to the one that trained the model."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    workers: int = 1
    batch_size: int | None = None
    preset: Preset | None = None
    """Defaults to the run's."""
    python: Path | None = None
    launcher: Literal["local", "slurm", "spark"] = "local"
    spark: Spark | None = None

    def __post_init__(self) -> None:
        if self.launcher == "slurm" and self.workers == 1:
            raise CrosstrainError("--launcher slurm needs --workers; for one, start this with srun")
        # Each loads a framework, so a slip of the finger could fill the memory.
        if self.launcher == "local" and self.workers > (most := MOST_WORKERS_A_CORE * _cores()):
            raise CrosstrainError(f"--workers: at most {most} on this machine's {_cores()} core(s)")

    def perform(
        self, kind: type[InferenceJob], model: TrainedModel, scratch: Path, **fields: Any
    ) -> InferenceJob:
        """Run a job whose `data` and `output` are `scratch`, unless its `fields` say otherwise."""
        backend = self.framework or model.backend
        framework = Framework(name=backend, backend=backend, python=self.python)
        job = kind(
            **{"framework": framework, "data": scratch, "output": scratch} | fields,
            config=self._adapt(model.config),
            seed=model.seed,
            graph=scratch / "graph.json",
            weights=model.weights,
        )
        model.graph.write(job.graph)
        if self.launcher != "local":
            # The other machines may have no network, and other cores than this one.
            environment_of(framework, "gpu" if self.device == "gpu" else "cpu").build()
        run_quietly(job, Placement(_cores() if self.launcher == "local" else DEFAULT_THREADS))
        return job

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """Yield a folder, and meanwhile print to stderr, since stdout is for the result alone."""
        shared = None
        if self.launcher != "local":
            workspace.create_workspace()
            shared = workspace.WORKSPACE.absolute()
        with scratch_folder(shared) as folder, redirect_stdout(sys.stderr):
            yield folder

    def _adapt(self, config: ExperimentConfig) -> ExperimentConfig:
        trained = config.experiment
        usual = trained.scoring_batch_size
        # The user's own loss and metrics may depend on the size of a batch.
        usual = usual if trained.traced else min(usual, LARGEST_DEFAULT_BATCH)
        preset = self.preset or trained.execution.preset
        changes = {
            "precision": "float32",
            "execution": Execution(preset=preset, device=self.device),
            "distribute": Distribute(
                workers=self.workers, launcher=self.launcher, spark=self.spark
            ),
            "eval_batch_size": self.batch_size or usual,
            "cache_features": False,
        }
        return config.changed(**changes)


def run_quietly(job: WorkerJob, placement: Placement) -> None:
    """Show warnings and progress, and keep the framework's output for the case that it fails."""
    console, tail = Console(stderr=True), deque[str](maxlen=TAIL_LINES)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=None, visible=False)

    def hear(event: Event) -> None:
        if event.kind == "progress":
            bar.update(
                task, description=event.text, completed=event.done, total=event.total, visible=True
            )
            return
        tail.append(str(event))
        if event.kind == "warning":
            print(f"{job.framework.backend}: {event}", file=sys.stderr)

    try:
        with bar, sent_to(hear):
            run_group(job, placement)
    except CrosstrainError as error:
        raise CrosstrainError(f"{error}" + "".join(f"\n  | {line}" for line in tail)) from None


def _cores() -> int:
    return len(usable_cores()) or os.cpu_count() or 1
