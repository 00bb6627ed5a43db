"""Decode, split and resize a dataset into arrays."""

from pathlib import Path
from typing import Literal

from crosstrain import workspace
from crosstrain.errors import naming
from crosstrain.launch.job import Job
from crosstrain.stages.download import DownloadJob
from crosstrain.study.datasets import Dataset


class PrepareJob(Job):
    stage: Literal["prepare"] = "prepare"
    place: str
    dataset: Dataset
    is_regression: bool = False
    digest: str
    """The source had this digest when the study was planned."""
    folder: Path
    tokenizer: DownloadJob | None = None
    """The job that fetched the dataset's tokenizer, if that is from the hub."""


def run(job: PrepareJob) -> list[Path]:
    from crosstrain import hub
    from crosstrain.data.digests import Digests
    from crosstrain.data.prepare import prepare
    from crosstrain.data.prepared import TOKENIZER
    from crosstrain.data.tokenizing import FromFile

    with naming(job.place):
        confirm = Digests(workspace.DATA_DIGESTS).watch(job.dataset, job.digest)
        own = None
        if job.tokenizer and (model := job.tokenizer.hub_model):
            folder = hub.fetch(model, job.tokenizer.pin, job.tokenizer.beside)
            own = FromFile(folder / TOKENIZER, hub.pin_of(model).commit)
        prepare(
            job.dataset, job.folder, is_regression=job.is_regression, tokenizer=own, confirm=confirm
        )
    return list(job.folder.iterdir())
