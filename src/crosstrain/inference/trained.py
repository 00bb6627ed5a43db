"""Open what RUN names: a run's folder, its weights or a checkpoint."""

import sys
from contextlib import chdir
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open

from crosstrain import hub
from crosstrain.data.prepared import MANIFEST, TOKENIZER
from crosstrain.data.tokenizing import Tokenizer, find_tokenizer
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import INPUTS, Graph
from crosstrain.models.hub_model import HubModel
from crosstrain.models.weights import read_weights, refuse_other_formats
from crosstrain.objectives import objective_of
from crosstrain.objectives.objective import Objective
from crosstrain.pipeline.pins import pins_of
from crosstrain.results.diverged import audit_failure
from crosstrain.results.layout import Results, RunFiles
from crosstrain.results.records import HubPin, Manifest, RunRecord
from crosstrain.stages.restored import for_prediction
from crosstrain.study.datasets import Dataset
from crosstrain.study.schema import BackendName, ExperimentConfig, Framework
from crosstrain.training.checkpoints import read_checkpoint
from crosstrain.training.specs import graph_of

_Environed = TypeVar("_Environed", Dataset, Framework)


@dataclass(frozen=True)
class TrainedModel:
    weights: Path
    config: ExperimentConfig
    manifest: Manifest
    backend: BackendName
    seed: int
    results: Results | None
    """The study's results, unless the model was moved out of them."""
    data_key: str | None
    stored_graph: str | None
    audit_failure: str | None = None

    @cached_property
    def graph(self) -> Graph:
        stored = self.stored_graph
        return Graph.from_json(stored) if stored else graph_of(self.config, self.manifest)

    @cached_property
    def inputs(self) -> list[str]:
        """The graph's inputs that a prediction needs. A label that only the loss reads is none."""
        needed = for_prediction(self.graph).inputs
        return [role for role in self.graph.fields if role in needed or role == INPUTS]

    def check_that_it_predicts(self) -> None:
        if not self.graph.predicts:
            raise CrosstrainError(
                "this model returns no output with a row for each example, only its loss; have it "
                "return its outputs too, or take its weights with `export --original`"
            )

    @property
    def objective(self) -> Objective:
        return objective_of(self.config.experiment, self.manifest)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        dataset, folder = self.config.dataset, self.prepared_data
        vocabulary = self.manifest.vocabulary
        assert vocabulary
        with chdir(self.working_directory):
            if not folder and dataset.hub_tokenizer and (file := self.tokenizer_source):
                folder = file.parent
            return find_tokenizer(vocabulary, dataset, folder)

    @property
    def tokenizer_source(self) -> Path | None:
        """The file that the dataset names, or that came from the hub."""
        dataset, vocabulary = self.config.dataset, self.manifest.vocabulary
        assert vocabulary
        with chdir(self.working_directory):
            if model := dataset.hub_tokenizer:
                pin = hub.tokenizer_pin(model, vocabulary, self._commit(model))
                return hub.fetch(model, pin) / TOKENIZER
            return dataset.tokenizer_file and dataset.tokenizer_file.absolute()

    @cached_property
    def pins(self) -> dict[str, HubPin]:
        """What each imported layer read from the hub, while the run is among its results."""
        if self.results and self.data_key:
            return pins_of(self.results, self.config, self.data_key)
        return {}

    def _commit(self, model: HubModel) -> str | None:
        own = (pin.commit for pin in self.pins.values() if pin.repository == model.repository)
        return next(own, None)

    @property
    def prepared_data(self) -> Path | None:
        """Find what the run itself read, if that is still there."""
        if self.results and self.data_key:
            folder = self.results.data(self.data_key)
            return folder if (folder / MANIFEST).exists() else None
        return None

    @property
    def working_directory(self) -> Path:
        """Find the folder that the study's paths are relative to, as far as that can be told."""
        if self.results and self.results.folder.parent.name == "results":
            return self.results.folder.parents[1]
        return Path.cwd()

    def located(self, section: _Environed) -> _Environed:
        """Give a section with its `lock` or `python` as any directory finds it."""
        own = {"lock": section.lock, "python": section.python}
        moved = {key: self.working_directory / path for key, path in own.items() if path}
        # A bare name is an interpreter on PATH.
        return section.model_copy(update={k: path for k, path in moved.items() if path.exists()})


def open_model(path: Path) -> TrainedModel:
    if not path.exists():
        raise CrosstrainError(f"{path}: no such file or folder")
    if path.is_dir():
        model = _of_run(path, RunFiles(path).model)
    elif _is_checkpoint(path):
        model = _of_checkpoint(path)
    else:
        model = _of_run(path.parent, path)
    # Here a damaged file is found before a framework has been installed or started for nothing.
    read_weights(model.weights, model.graph.parameters.values())
    return model


def _is_checkpoint(path: Path) -> bool:
    refuse_other_formats(path)
    try:
        with safe_open(path, "numpy") as file:
            return "crosstrain_checkpoint_version" in (file.metadata() or {})
    except SafetensorError as error:
        raise CrosstrainError(
            f"{path}: damaged, or not safetensors ({error}); expected a run's folder, its "
            "model.safetensors or a checkpoint"
        ) from None


def _of_run(folder: Path, weights: Path) -> TrainedModel:
    files = RunFiles(folder)
    if not files.record.exists():
        raise CrosstrainError(_why_no_run(folder, weights))
    record = RunRecord.read(files.record)
    if record.status == "diverged":
        raise CrosstrainError(
            f"{folder}: this run diverged at step {record.diverged_at} and left no model; name "
            "one of its checkpoints, if it has any"
        )
    if not weights.exists():
        raise CrosstrainError(f"{weights}: missing; fetch it with `dvc pull`, or run the study")
    if failure := audit_failure(files, record):
        print(f"warning: {folder} failed its audit: {failure}", file=sys.stderr)
    return TrainedModel(
        weights.absolute(),
        record.config,
        record.dataset,
        record.backend,
        record.seed,
        _results_around(folder, "runs"),
        record.keys.data,
        record.graph,
        failure,
    )


def _why_no_run(folder: Path, weights: Path) -> str:
    if weights.exists():
        return (
            f"{weights}: there is no run.json beside it to say which model this is; for weights "
            "from elsewhere, run a study with `weights` and `epochs: 0`"
        )
    for pattern in ("run.json", "step-*.safetensors"):
        places = (folder.glob("*/" * depth + pattern) for depth in range(5))
        if found := next(filter(None, map(sorted, places)), None):
            one = found[0].parent if pattern == "run.json" else found[-1]
            return f"{folder}: not a run's folder; name one run or checkpoint, such as {one}"
    return (
        f"{folder}: holds no finished run; expected results/<study>/runs/<experiment>/<framework>/"
        "seed<k>, or a checkpoint file"
    )


def _of_checkpoint(path: Path) -> TrainedModel:
    origin, trajectory = read_checkpoint(path).header.origin, path.resolve().parent
    results, data_key = _results_around(trajectory.parent, "checkpoints"), None
    if results:
        file = results.run(origin.config.name, origin.framework.name, origin.seed).record
        # The run may have been trained again since, on other data.
        if file.exists() and (keys := RunRecord.read(file).keys).trajectory == trajectory.name:
            data_key = keys.data
    return TrainedModel(
        path.absolute(),
        origin.config,
        origin.dataset,
        origin.framework.backend,
        origin.seed,
        results,
        data_key,
        origin.graph,
    )


def _results_around(seed_folder: Path, section: str) -> Results | None:
    above = seed_folder.resolve().parents
    return Results(above[3]) if len(above) > 3 and above[2].name == section else None
