"""Give a trained model's work to a framework, here or on a cluster, however it was trained."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from crosstrain import workspace
from crosstrain.environments.interpreter import environment_of
from crosstrain.errors import CrosstrainError
from crosstrain.events import Event
from crosstrain.inference.trained import TrainedModel
from crosstrain.launch.joblog import JobLog
from crosstrain.launch.local import Allocation, run_workers
from crosstrain.launch.ranks import DEFAULT_THREADS
from crosstrain.scratch import scratch_folder
from crosstrain.stages.evaluate import EvaluateJob
from crosstrain.stages.export import ExportJob
from crosstrain.stages.predict import PredictJob
from crosstrain.study.experiments import Distribute, Execution, Preset, Spark
from crosstrain.study.schema import BackendName, ExperimentConfig, Framework

# A batch that suited a rack of GPUs may not fit this machine.
LARGEST_DEFAULT_BATCH = 256
MOST_WORKERS_A_CORE = 4


@dataclass(frozen=True)
class Launch:
    framework: BackendName | None = None
    """It defaults to the one that trained the model."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    workers: int = 1
    batch_size: int | None = None
    preset: Preset | None = None
    """It defaults to the run's."""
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
        self,
        kind: type[EvaluateJob | PredictJob | ExportJob],
        model: TrainedModel,
        data: Path,
        output: Path,
        scratch: Path,
        **fields: Any,
    ) -> None:
        """`fields` are the job's own, or replace those that all jobs have."""
        backend = self.framework or model.backend
        framework = Framework(name=backend, backend=backend, python=self.python)
        job = kind(
            **{"framework": framework} | fields,
            config=self._adapt(model.config),
            seed=model.seed,
            data=data,
            graph=scratch / "graph.json",
            weights=model.weights,
            output=output,
        )
        model.graph.write(job.graph)
        log, threads = _QuietLog(backend, None), _cores()
        if self.launcher != "local":
            # The other machines may have no network, and other cores than this one.
            environment_of(framework, "gpu" if self.device == "gpu" else "cpu").build()
            threads = DEFAULT_THREADS
        try:
            run_workers(job, Allocation(threads, log, time.time()))
        except CrosstrainError as error:
            said = "".join(f"\n  | {line}" for line in log.tail)
            raise CrosstrainError(f"{error}{said}") from None
        finally:
            log.end_progress()

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """Meanwhile whatever is printed goes to stderr, since stdout is for the result alone."""
        shared = None
        if self.launcher != "local":
            workspace.create_workspace()
            shared = workspace.WORKSPACE.absolute()
        with (
            scratch_folder(shared) as folder,
            redirect_stdout(sys.stderr),
        ):
            yield folder

    def _adapt(self, config: ExperimentConfig) -> ExperimentConfig:
        trained = config.experiment
        usual = min(trained.scoring_batch_size, LARGEST_DEFAULT_BATCH)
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
        return config.model_copy(update={"experiment": trained.model_copy(update=changes)})


class _QuietLog(JobLog):
    """It keeps a framework's chatter for the case that it fails."""

    def hear(self, event: Event) -> None:
        if event.kind in ("warning", "progress"):
            super().hear(event)
        else:
            self.tail.append(str(event))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
