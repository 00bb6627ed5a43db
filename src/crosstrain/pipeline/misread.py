"""Find the data that version 0.2 prepared wrongly, and move it and its runs to new keys.

A data key says nothing of how the source was read, and must stay as it is where that was right.
So a source that 0.2 prepared is read once more, and the readers say whether 0.2 erred on it.
"""

from functools import cached_property

from crosstrain import workspace
from crosstrain.data.prepared import MANIFEST
from crosstrain.data.sources.remote import download_folder
from crosstrain.files import write_atomically
from crosstrain.pipeline.keys import Inputs, experiment_keys
from crosstrain.pipeline.sources import Sources, source_names
from crosstrain.results.layout import Results
from crosstrain.results.records import Manifest, run_records
from crosstrain.scratch import scratch_folder
from crosstrain.study.datasets import TABLES, Dataset
from crosstrain.study.schema import ExperimentConfig


class Rereading:
    def __init__(self, results: Results, sources: Sources) -> None:
        self._results, self._sources = results, sources
        self.faults: dict[str, str] = {}
        """What was wrong with the data of each key that is given up."""

    def corrected(self, config: ExperimentConfig, inputs: Inputs) -> Inputs:
        if not _may_have_been_misread(config.dataset):
            return inputs
        moved = inputs.model_copy(update={"was_misread": True})
        usual, new = (experiment_keys(config, each).data for each in (inputs, moved))
        manifest = self._manifest(usual)
        is_old = manifest is not None and "readers" not in manifest.versions
        if is_old and self._is_here(config.dataset) and (fault := _fault_in(config, usual)):
            self.faults[usual] = fault
            return moved
        # The source may be absent by now, or the wrong data deleted.
        return moved if self._manifest(new) else inputs

    def _manifest(self, key: str) -> Manifest | None:
        return Manifest.find(self._results.data(key) / MANIFEST) or self._trained_on.get(key)

    @cached_property
    def _trained_on(self) -> dict[str, Manifest]:
        """Runs outlive their prepared data, and each has a copy of its manifest."""
        return {run.keys.data: run.dataset for run in run_records(self._results)}

    def _is_here(self, dataset: Dataset) -> bool:
        remote = (part for part in dataset.parts.values() if part.is_remote)
        is_fetched = all(download_folder(part).is_dir() for part in remote)
        return is_fetched and self._sources.absent.keys().isdisjoint(source_names(dataset))


def _may_have_been_misread(dataset: Dataset) -> bool:
    """A local folder is left out, since its digest lists it with today's reader."""
    if dataset.folder:
        parts = dataset.parts.values()
        return any(part.is_remote or not (part.path and part.path.is_dir()) for part in parts)
    return dataset.source in ("npz", "idx", *TABLES)


def _fault_in(config: ExperimentConfig, key: str) -> str:
    """Name what 0.2 got wrong, if anything. A source that is now refused stops the study."""
    from crosstrain.data.sources.readers import Reader
    from crosstrain.data.tokenizing import Bytes

    if (memo := workspace.REREADINGS / key).exists():
        return memo.read_text(encoding="utf-8")
    workspace.create_workspace()
    # Not in the system's temporary folder, which may be too small to unpack an archive in.
    with scratch_folder(workspace.WORKSPACE.absolute()) as scratch:
        reader = Reader(config.dataset, scratch, config.objective)
        with reader.naming_origins():
            tokenizer = Bytes() if config.dataset.has_tokens else None
            source = reader.source(tokenizer)
    write_atomically(memo, fault := "; ".join(source.corrections))
    return fault
