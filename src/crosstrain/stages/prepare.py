"""Decode, split and resize a dataset into arrays."""

from pathlib import Path
from typing import Literal

from crosstrain import workspace
from crosstrain.errors import naming
from crosstrain.stages.job import Job
from crosstrain.study.datasets import Dataset


class PrepareJob(Job):
    stage: Literal["prepare"] = "prepare"
    place: str
    dataset: Dataset
    is_regression: bool = False
    digest: str
    """The source had this digest when the study was planned."""
    folder: Path


def run(job: PrepareJob) -> list[Path]:
    from crosstrain.data.digests import Digests
    from crosstrain.data.prepare import prepare

    with naming(job.place):
        confirm = Digests(workspace.DATA_DIGESTS).watch(job.dataset, job.digest)
        prepare(job.dataset, job.folder, is_regression=job.is_regression, confirm=confirm)
    return list(job.folder.iterdir())
