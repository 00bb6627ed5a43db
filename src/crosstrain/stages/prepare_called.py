"""Prepare a dataset that is the user's own code, in that code's environment."""

import importlib
from contextlib import suppress
from pathlib import Path

from crosstrain import events, workspace
from crosstrain.bundle import BACKENDS
from crosstrain.data.prepared import digest_of_examples
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import write_atomically
from crosstrain.importers.data_reads import DataRecord, DataWatch, changes_in
from crosstrain.launch.group import LONE_SETTINGS, run_alone
from crosstrain.launch.job import LoneJob, Placement
from crosstrain.models.calls import files_of
from crosstrain.results.layout import DataFiles
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Dataset


class CalledJob(LoneJob):
    stage = "prepare"
    place: str
    dataset: Dataset
    folder: Path
    like: Manifest | None = None
    """Outside a study, the data that a trained model was given."""

    def run(self, placement: Placement) -> list[Path]:
        try:
            with naming(self.place):
                run_alone(self, placement)
        except CrosstrainError as error:
            if not self._stored_data_stands():
                raise
            events.warn(f"{error}\nFiles that it once read are absent, so the stored data stands.")
        return [file for file in self.folder.iterdir() if file.suffix != ".stamp"]

    def compute_alone(self) -> None:
        from crosstrain.importers.datasets import prepare_called

        if self.like:
            prepare_called(self.dataset, self.folder, like=self.like)
            return
        # What a framework reads as it loads says nothing of the data, and differs between machines.
        if (framework := self.environment.name.partition("-")[0]) in BACKENDS:
            with suppress(ImportError):
                importlib.import_module(framework)
        software = self.environment.digest
        with (watch := DataWatch(LONE_SETTINGS)).watching():
            manifest = prepare_called(self.dataset, self.folder)
        assert manifest.digest
        watch.write(DataFiles(self.folder), manifest.digest, software)

    def note_what_is_absent(self) -> None:
        """Only the planner can tell, since a container or a node may not see what is there."""
        files = DataFiles(self.folder)
        record = DataRecord.find(files.record) if files.reads.exists() else None
        changes = record and changes_in(files, record)
        is_lacking = changes and changes.signs_of_a_pull
        write_atomically(self._note, changes.absent_digest if changes and is_lacking else "")

    @property
    def _note(self) -> Path:
        return workspace.DATA_READS / f"{self.folder.name}.absent"

    def _stored_data_stands(self) -> bool:
        """Only running the code tells an optional file from one that was not pulled."""
        files, absent = DataFiles(self.folder), self._note.exists() and self._note.read_text()
        record = DataRecord.find(files.record)
        if not (absent and record and digest_of_examples(self.folder) == record.digest):
            return False
        record.model_copy(update={"required": absent}).write(files.record)
        return True

    @property
    def local_files(self) -> list[tuple[str, Path | Dataset]]:
        return [(f"{self.place}.call", file) for file in files_of(self.dataset.call)]
