"""Build a lock's environment into the cache."""

from pathlib import Path

from crosstrain.environments.images import Image
from crosstrain.environments.virtual import Environment
from crosstrain.launch.job import Job, Placement
from crosstrain.study.datasets import Dataset


class EnvironmentJob(Job):
    stage = "environment"
    name: str
    lock: Path
    as_image: bool = False
    """Whether the rule `image` builds it, for Apptainer."""

    def run(self, placement: Placement) -> list[Path]:
        self.environment.build()
        return []

    @property
    def environment(self) -> Environment:
        return Environment(self.name, self.lock)

    @property
    def local_files(self) -> list[tuple[str, Path | Dataset]]:
        return [("frameworks", self.lock)]

    @property
    def cache_entries(self) -> list[Path]:
        return [Image(self.environment).sif if self.as_image else self.environment.folder]

    @property
    def is_cached(self) -> bool:
        return self.cache_entries[0].exists() if self.as_image else self.environment.is_built
