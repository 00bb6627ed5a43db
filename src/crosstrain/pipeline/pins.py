"""Find the commits of the hub's models that a study has read."""

from collections.abc import Iterator

from crosstrain.models.hub_model import HubModel
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.keys import model_key
from crosstrain.results.layout import Results
from crosstrain.results.records import HubPin, ImportRecord, RunRecord
from crosstrain.study.schema import ExperimentConfig


def pins_of(results: Results, config: ExperimentConfig, data_key: str) -> dict[str, HubPin]:
    """Give each layer the pin of its own import, or else that of a run with the same model.

    So other data, or other frozen layers, do not bring another commit with them.
    """
    wanted = {name: e.hub_model for name, e in imported_layers(config.model).items() if e.hub_model}
    found = _pinned(results, config, data_key) if wanted else {}
    if any(model not in found for model in wanted.values()):
        for run in earlier_runs(results):
            found = _pinned(results, run.config, run.keys.data) | found
    return {name: found[model] for name, model in wanted.items() if model in found}


def earlier_runs(results: Results) -> Iterator[RunRecord]:
    """Yield one run of each experiment."""
    for experiment in sorted(results.folder.glob("runs/*")):
        if file := min(experiment.glob("*/seed*/run.json"), default=None):
            yield from filter(None, [RunRecord.find(file)])


def _pinned(results: Results, config: ExperimentConfig, data_key: str) -> dict[HubModel, HubPin]:
    # Version 0.2 kept a model's import in one place, however the study scaled its pixels.
    unscaled = config.experiment.input.model_copy(update={"mean": None, "std": None})
    layers = imported_layers(config.model).items()
    for each in (config, config.changed(input=unscaled)):
        if record := ImportRecord.find(results.import_record(model_key(each, data_key))):
            pins = record.pins
            return {e.hub_model: pins[name] for name, e in layers if e.hub_model and name in pins}
    return {}
