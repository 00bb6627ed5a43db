"""Hold a dataset's tokenizer to what its study has read, and to its model's commit."""

from contextlib import suppress
from pathlib import Path

from crosstrain import hub
from crosstrain.data.padding import own_padding
from crosstrain.data.prepared import MANIFEST, TOKENIZER
from crosstrain.errors import CrosstrainError
from crosstrain.models.hub_model import HubModel
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.keyed import KeyedExperiment
from crosstrain.pipeline.pins import earlier_runs, pins_of
from crosstrain.results.layout import Results
from crosstrain.results.records import Manifest, Vocabulary
from crosstrain.stages.download import DownloadJob


def tokenizer_downloads(results: Results, keyed: KeyedExperiment, place: str) -> list[DownloadJob]:
    """The last one is the tokenizer's. One before it is that of the model whose commit it takes."""
    if not (tokenizer := keyed.config.dataset.hub_tokenizer):
        return []
    model, commit = _own_model(results, keyed, tokenizer)
    known = _vocabulary(keyed.data) or _of_earlier_runs(results, keyed)
    if known or commit:
        pin = hub.tokenizer_pin(tokenizer, known, commit)
        return [DownloadJob(place=place, hub_model=tokenizer, pin=pin)]
    first = [DownloadJob(place=place, hub_model=model)] if model else []
    return [*first, DownloadJob(place=place, hub_model=tokenizer, beside=model)]


def changed_padding(keyed: KeyedExperiment, download: DownloadJob | None) -> int | None:
    """Give the id that the tokenizer's settings name, if the prepared data has another."""
    file = keyed.config.dataset.tokenizer_file
    if download and download.hub_model:
        folder = hub.cached(download.hub_model, download.pin, download.beside)
        file = folder and folder / TOKENIZER
    known = _vocabulary(keyed.data)
    if not (file and file.is_file() and known and known.padding is not None):
        return None
    with suppress(CrosstrainError):  # The job that prepares the data says what is wrong.
        padding = own_padding(file)
        return None if padding == known.padding else padding
    return None


def _own_model(
    results: Results, keyed: KeyedExperiment, tokenizer: HubModel
) -> tuple[HubModel | None, str | None]:
    """Find the model of the same repository, and the commit that its import pinned."""
    for name, layer in imported_layers(keyed.config.model).items():
        if (model := layer.hub_model) and model.is_of(tokenizer):
            pin = pins_of(results, keyed.config, keyed.keys.data).get(name)
            return model, pin.commit if pin else None
    return None, None


def _vocabulary(data: Path) -> Vocabulary | None:
    manifest = Manifest.find(data / MANIFEST)
    return manifest.vocabulary if manifest else None


def _of_earlier_runs(results: Results, keyed: KeyedExperiment) -> Vocabulary | None:
    """A run outlives its prepared data, and its key has only the tokenizer's name."""
    name = keyed.config.dataset.tokenizer
    alike = (run for run in earlier_runs(results) if run.config.dataset.tokenizer == name)
    return next((run.dataset.vocabulary for run in alike), None)
