"""Fetch a dataset or pretrained weights into the cache."""

from pathlib import Path
from typing import Literal

from crosstrain.errors import naming
from crosstrain.launch.job import Job
from crosstrain.models.hub_model import HubModel
from crosstrain.results.records import HubPin
from crosstrain.study.datasets import Dataset


class DownloadJob(Job):
    stage: Literal["download"] = "download"
    place: str
    dataset: Dataset | None = None
    backbone: str | None = None
    hub_model: HubModel | None = None
    pin: HubPin | None = None
    beside: HubModel | None = None
    """With no pin yet, a tokenizer takes the commit that the cache holds of this, its model."""


def run(job: DownloadJob) -> list[Path]:
    # Imports are local, since each environment has only its own stage's dependencies.
    with naming(job.place):
        if job.hub_model:
            from crosstrain import hub

            hub.fetch(job.hub_model, job.pin, job.beside)
        elif job.dataset is None:
            from crosstrain.models.pretrained import HUB_WEIGHTS, fetch_weights

            fetch_weights(HUB_WEIGHTS[str(job.backbone)])
        elif job.dataset.tfds:
            from crosstrain.data.sources import tfds

            tfds.fetch(job.dataset)
        else:
            from crosstrain.data.sources import downloads

            downloads.fetch(job.dataset)
    return []
