"""The worker behind `export --original` and `--format huggingface`, which runs the model's code."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from crosstrain import events, hub
from crosstrain.errors import CrosstrainError
from crosstrain.files import write_atomically
from crosstrain.graph.graph import INPUTS, OUTPUTS, Graph
from crosstrain.graph.operations import order_of
from crosstrain.importers.factory import ModelSource, make_original
from crosstrain.importers.input_spec import GIVEN, InputSpec
from crosstrain.importers.labels import are_unnamed, labels_of, rows_of
from crosstrain.importers.original import Original
from crosstrain.launch.job import WorkerSpec
from crosstrain.models.hub_model import HubModel
from crosstrain.models.layer import LAYOUT
from crosstrain.models.layers.imported import Called, HuggingFace, Imported
from crosstrain.models.model import Model, imported_layers
from crosstrain.models.weights import Tensors, read_weights, write_weights
from crosstrain.objectives import objective_of
from crosstrain.results.layout import folder_name
from crosstrain.results.records import HubPin
from crosstrain.stages.export import ExportJob, check_outputs
from crosstrain.stages.restored import for_prediction
from crosstrain.training.transforms import Preprocessing

OTHER_LAYERS = "other-layers.safetensors"
"""`--original` writes here the tensors that belong to no imported layer, such as a new head."""
LABELS_FILE = "labels.json"
"""Beside the job's manifest, the names of an original's logits, if they are not the classes."""
TOKENIZER_FOLDER = "tokenizer"
"""Beside the job's manifest, the run's tokenizer with its settings."""


def own_imports(model: Model) -> dict[str, Imported]:
    """List the imported layers, but for the identity that a study adds to trace a loss with."""
    return {
        name: layer
        for name, layer in imported_layers(model).items()
        if not (name == "loss" and isinstance(layer, Called) and ":Identity" in str(layer.call))
    }


class OriginalJob(ExportJob):
    """Write each imported layer's weights as its own class loads them."""

    folder: Path
    """The folder that the study's paths are relative to."""
    pins: dict[str, HubPin] = {}

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        graph, weights = self._start()
        imported = {n for n, e in graph.parameters.items() if e.init.distribution == "imported"}
        if others := {name: value for name, value in weights.items() if name not in imported}:
            write_weights(self.output / OTHER_LAYERS, others)
        for name in own_imports(self.config.model):
            original, _, own = self._original(name, graph, weights)
            original.save(own, self.output / folder_name(name))

    def _start(self) -> tuple[Graph, Tensors]:
        graph = Graph.read(self.graph)
        self.output.mkdir(parents=True, exist_ok=True)
        os.chdir(self.folder)
        return graph, read_weights(self.weights, graph.parameters.values())

    def _original(
        self, name: str, graph: Graph, weights: Tensors
    ) -> tuple[Original, InputSpec, Tensors]:
        """Make a layer's model again, and give its trained tensors under its own names."""
        manifest, layer = self.manifest, imported_layers(self.config.model)[name]
        spec = replace(InputSpec.of(self.config, manifest, name, graph.imports[name]), figures={})
        if not _picks_its_logits(for_prediction(graph)):
            # The head is then in the classes' own order, as in every run of version 0.2.
            spec = replace(spec, classes=())
        source = ModelSource.fetched(layer, spec, f"the layer {name}", self.pins.get(name))
        own = {
            tensor.removeprefix(f"{name}."): weights[tensor]
            for tensor, each in graph.parameters.items()
            if each.init.distribution == "imported" and tensor.startswith(f"{name}.")
        }
        classes = objective_of(self.config.experiment, manifest).outputs
        original = make_original(source, classes, self.seed)
        shapes = {tensor: each.value.shape for tensor, each in original.tensors().items()}
        if changed := [n for n, value in own.items() if shapes.get(n) != value.shape]:
            raise CrosstrainError(
                f"{source.place}: its code has changed since this run, and no longer has "
                f'"{changed[0]}" in the shape that was trained'
            )
        if spec.classes and (labels := original.loading.labels):
            write_atomically(self.data / LABELS_FILE, json.dumps(labels))
        return original, spec, own


def _picks_its_logits(graph: Graph) -> bool:
    """Say whether a classifier's classes were matched to the rows of its trained head."""
    taken = (graph.types[e.inputs[0]] for e in graph.of_op("take") if e.attributes["axis"] == 1)
    return any(len(shape) == 2 and dtype == "float" for shape, dtype in taken)


class HuggingFaceJob(OriginalJob):
    """Write a model of one imported layer as a folder for `from_pretrained`."""

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        try:
            from crosstrain.exporters import huggingface
        except ModuleNotFoundError as error:
            raise CrosstrainError(
                f"--format huggingface: the model's environment has no {error.name}, so it is not "
                "a transformers model; use --original for its weights"
            ) from None
        graph, weights = self._start()
        [(name, layer)] = own_imports(self.config.model).items()
        original, spec, own = self._original(name, graph, weights)
        huggingface.check_model(model := original.model)
        variables = original.variables()
        for tensor, value in own.items():
            original.assign(variables[tensor], value)
        is_named = objective_of(self.config.experiment, self.manifest).built_in is not None
        objective = self.manifest.objective if is_named else None
        huggingface.save(model, self._labels(original, graph), objective, self.output)
        self._save_preprocessors(name, layer, original, graph)

        fields = self.trial_fields(graph)
        expected = self.restore(worker, rank)[2].predict(fields)[OUTPUTS]
        arrays = spec.zeros(len(expected))
        for role, x in fields.items():
            is_image = graph.inputs[role].kind == "image"
            x = x.transpose(order_of(LAYOUT, layer.layout)) if is_image else x
            key = role if role == INPUTS else GIVEN + role
            arrays[key] = x.astype(np.float32 if x.dtype.kind == "f" else arrays[key].dtype)
        original.model = huggingface.load(model, self.output, isinstance(layer, HuggingFace))
        outputs = original.outputs(list(map(original.as_tensor, spec.arguments(arrays))))
        found = np.asarray(original.as_array(outputs[OUTPUTS]))
        if found.ndim == len(LAYOUT) and spec.needs_one_output:
            found = found.transpose(order_of(layer.layout, LAYOUT))
        check_outputs([found], {"logits": expected}, "use --original for its weights")

    def _labels(self, original: Original, graph: Graph) -> tuple[str, ...]:
        """Name the rows of the model's head, if it has one for the dataset's classes or targets."""
        config, manifest = original.model.config, self.manifest
        names = manifest.classes or manifest.targets
        if original.loading.labels:
            return original.loading.labels
        if len(names) != config.num_labels or len(names) not in graph.out_shape:
            return ()
        own = labels_of(config.id2label, config.label2id)
        # Classes that are mere numbers say less than the head's own names.
        is_numbered = all(map(str.isdigit, names)) and not are_unnamed(own)
        return own if is_numbered and rows_of(names, own) == tuple(range(len(own))) else names

    def _save_preprocessors(
        self, name: str, layer: Imported, original: Original, graph: Graph
    ) -> None:
        from crosstrain.exporters import huggingface

        manifest, model = self.manifest, original.model
        if manifest.vocabulary:
            source = self.data / TOKENIZER_FOLDER
            huggingface.save_tokenizer(model, manifest.vocabulary, source, self.output)
            return
        origin = model.config.name_or_path
        # The layer's hook resizes images as the model's own processor does.
        if manifest.has_images and not (
            isinstance(layer, HuggingFace) and model._forward_pre_hooks
        ):
            how = Preprocessing.of(self.config, graph.normalisation)
            fit = self.config.dataset.fit
            huggingface.save_image_processor(manifest, how, fit, origin, self.output)
            return
        if layer.hub_model and model.main_input_name == "input_ids":
            origin = self._hub_tokenizer(name, layer.hub_model)
        if not huggingface.copy_preprocessors(origin, self.output):
            events.warn("the model came with no tokenizer or image processor, so none is written")

    def _hub_tokenizer(self, name: str, model: HubModel) -> Path | str:
        files = replace(model, part="tokenizer_files")
        commit = (self.pins.get(name) or hub.pin_of(model)).commit
        try:
            return hub.fetch(files, HubPin(repository=model.repository, commit=commit, files={}))
        except CrosstrainError as error:
            events.warn(str(error))
            return ""
