"""Turn a model's layers into the graph that all later stages read."""

from pathlib import Path
from typing import Literal

from crosstrain.data.prepared import read_manifest
from crosstrain.errors import naming
from crosstrain.launch.job import Job
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.specs import graph_of


class ModelJob(Job):
    stage: Literal["model"] = "model"
    study_file: Path
    config: ExperimentConfig
    """It is that of the first experiment with this graph."""
    data: Path
    graph: Path


def run(job: ModelJob) -> list[Path]:
    with naming(job.study_file):
        graph_of(job.config, read_manifest(job.data)).write(job.graph)
    return [job.graph]
