"""Turn a model's layers into the graph that all later stages read."""

from pathlib import Path

from crosstrain.data.prepared import read_manifest
from crosstrain.errors import naming
from crosstrain.launch.job import Job, Placement
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.specs import graph_of


class ModelJob(Job):
    stage = "model"
    study_file: Path
    config: ExperimentConfig
    """The first experiment with this graph."""
    data: Path
    graph: Path

    def run(self, placement: Placement) -> list[Path]:
        with naming(self.study_file):
            graph_of(self.config, read_manifest(self.data, self.config)).write(self.graph)
        return [self.graph]
