"""Build a lock's environment into the cache."""

from pathlib import Path
from typing import Literal

from crosstrain.environments.virtual import Environment
from crosstrain.launch.job import Job


class EnvironmentJob(Job):
    stage: Literal["environment"] = "environment"
    name: str
    lock: Path


def run(job: EnvironmentJob) -> list[Path]:
    Environment(job.name, job.lock).build()
    return []
