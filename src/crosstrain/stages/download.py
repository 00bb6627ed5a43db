"""Fetch a dataset or pretrained weights into the cache."""

from pathlib import Path

from crosstrain import hub
from crosstrain.data.sources.remote import download_folder
from crosstrain.environments.virtual import Environment
from crosstrain.errors import naming
from crosstrain.launch.job import Job, Placement
from crosstrain.models.hub_model import HubModel
from crosstrain.models.pretrained import HUB_WEIGHTS, fetch_weights
from crosstrain.results.records import HubPin
from crosstrain.study.datasets import Dataset


class DownloadJob(Job):
    stage = "download"
    place: str
    dataset: Dataset | None = None
    backbone: str | None = None
    hub_model: HubModel | None = None
    pin: HubPin | None = None
    beside: HubModel | None = None
    """With no pin yet, a tokenizer takes the commit that the cache holds of this, its model."""

    def run(self, placement: Placement) -> list[Path]:
        # Imports are local, since each environment has only its own stage's dependencies.
        with naming(self.place):
            if self.hub_model:
                hub.fetch(self.hub_model, self.pin, self.beside)
            elif self.dataset is None:
                fetch_weights(HUB_WEIGHTS[str(self.backbone)])
            elif self.dataset.tfds:
                from crosstrain.data.sources import tfds

                tfds.fetch(self.dataset)
            else:
                from crosstrain.data.sources import downloads

                downloads.fetch(self.dataset)
        return []

    @property
    def cache_entries(self) -> list[Path]:
        if self.hub_model:
            return [self.hub_model.folder]
        if self.dataset:
            return [download_folder(self.dataset)]
        return [HUB_WEIGHTS[str(self.backbone)].path]

    @property
    def is_cached(self) -> bool:
        if self.hub_model:
            return bool(hub.cached(self.hub_model, self.pin, self.beside))
        return self.cache_entries[0].exists()

    @property
    def environment(self) -> Environment | None:
        """The environment of TFDS or of timm, or None for the workflow's own."""
        if self.dataset and self.dataset.tfds:
            return Environment.bundled("tfds")
        needs_timm = self.hub_model and self.hub_model.needs_timm
        return Environment.bundled("torch-import") if needs_timm else None
