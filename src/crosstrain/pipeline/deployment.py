"""Where and how Snakemake was told to run the jobs. None of this reaches a key."""

from dataclasses import dataclass

from crosstrain.backends.info import Device
from crosstrain.machine.gpus import visible_gpus
from crosstrain.study.schema import ExperimentConfig

POD_EXECUTORS = ("kubernetes", "crosstrain-kubernetes")
_GPU_REQUESTS = ("gpu", "gpu_model")


@dataclass(frozen=True)
class Deployment:
    executor: str = "local"
    leads: bool = True
    """False in a cluster job, which parses the Snakefile again on its node."""
    uses_apptainer: bool = False
    gives_gpus: bool = False
    """Whether `device: auto` asks a cluster for a GPU."""

    @property
    def is_local(self) -> bool:
        return self.executor == "local"

    @property
    def uses_pods(self) -> bool:
        return self.executor in POD_EXECUTORS

    def asks_for_gpu(self, config: ExperimentConfig) -> bool:
        execution = config.experiment.execution
        if execution.device != "auto":
            return execution.device == "gpu"
        if self.is_local:
            return bool(visible_gpus())
        asked = execution.resources
        if asked.get("gpu") == 0:
            return False
        return self.gives_gpus or any(map(asked.get, _GPU_REQUESTS)) or has_gres_gpu(config)

    def expected_device(self, config: ExperimentConfig) -> Device:
        """The submitting host goes by what it asks for, and a node by what it has."""
        if self.leads or config.experiment.execution.device != "auto":
            return "gpu" if self.asks_for_gpu(config) else "cpu"
        return "gpu" if visible_gpus() else "cpu"


def has_gres_gpu(config: ExperimentConfig) -> bool:
    return str(config.experiment.execution.resources.get("gres", "")).startswith("gpu")
