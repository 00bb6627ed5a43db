"""Decode, split and resize a dataset into arrays."""

from pathlib import Path

from crosstrain import workspace
from crosstrain.data.sources.remote import download_folder
from crosstrain.errors import naming
from crosstrain.launch.job import Job, Placement
from crosstrain.stages.download import DownloadJob
from crosstrain.study.datasets import Dataset
from crosstrain.study.experiments import ObjectiveName


class PrepareJob(Job):
    stage = "prepare"
    place: str
    dataset: Dataset
    objective: ObjectiveName = "classification"
    digest: str
    """The source had this digest when the study was planned."""
    folder: Path
    tokenizer: DownloadJob | None = None
    """The job that fetched the dataset's tokenizer, if that is from the hub."""

    def run(self, placement: Placement) -> list[Path]:
        from crosstrain import hub
        from crosstrain.data.digests import Digests
        from crosstrain.data.prepare import prepare
        from crosstrain.data.prepared import TOKENIZER
        from crosstrain.data.tokenizing import FromFile

        with naming(self.place):
            confirm = Digests(workspace.DATA_DIGESTS).watch(self.dataset, self.digest)
            own = None
            if self.tokenizer and (model := self.tokenizer.hub_model):
                folder = hub.fetch(model, self.tokenizer.pin, self.tokenizer.beside)
                own = FromFile(folder / TOKENIZER, hub.pin_of(model).commit)
            prepare(
                self.dataset,
                self.folder,
                objective=self.objective,
                tokenizer=own,
                confirm=confirm,
            )
        return [file for file in self.folder.iterdir() if file.suffix != ".stamp"]

    @property
    def local_files(self) -> list[tuple[str, Path | Dataset]]:
        return [(self.place, self.dataset)]

    @property
    def cache_entries(self) -> list[Path]:
        remote = [download_folder(each) for each in self.dataset.parts.values() if each.is_remote]
        return remote + (self.tokenizer.cache_entries if self.tokenizer else [])
