"""The worker behind `crosstrain export`."""

import importlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from crosstrain.backends.network import GraphNetwork
from crosstrain.errors import CrosstrainError
from crosstrain.exporters.preprocessing import preprocessed
from crosstrain.files import write_atomically
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, OUTPUTS, PADDING, Graph
from crosstrain.importers.factory import ModelSource, make_original
from crosstrain.importers.input_spec import InputSpec
from crosstrain.launch.job import WorkerSpec
from crosstrain.models.model import imported_layers
from crosstrain.models.weights import Tensors, read_weights, write_weights
from crosstrain.objectives import objective_of
from crosstrain.results.layout import folder_name
from crosstrain.results.records import HubPin, Manifest
from crosstrain.stages.restored import InferenceJob
from crosstrain.training.transforms import Preprocessing

TOLERANCE = 1e-3
"""Relative to the largest logit. Rounding stays far below, and a wrong layer far above."""
Format = Literal["native", "onnx", "original"]
OTHER_LAYERS = "other-layers.safetensors"
"""`--original` writes here the tensors that belong to no imported layer, such as a new head."""
LABELS_FILE = "labels.json"
"""Beside the job's manifest, the names of an original's logits, if they are not the classes."""


class ExportJob(InferenceJob):
    """Write a model's files into the folder `output`. `data` holds only a manifest."""

    stage = "export"
    format: Format = "native"
    folder: Path = Path()
    """The folder that the study's paths are relative to."""
    pins: dict[str, HubPin] = {}

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        manifest, graph = self.manifest, Graph.read(self.graph)
        weights = read_weights(self.weights, graph.parameters.values())
        self.output.mkdir(parents=True, exist_ok=True)
        if self.format == "original":
            _save_originals(self, graph, weights, manifest)
            return
        spec, backend, network = self.restore(worker, rank)
        preprocessing = Preprocessing.of(self.config, graph.normalisation)
        examples = _trial_examples(manifest)
        expected = network.predict({INPUTS: preprocessing(examples)})[OUTPUTS]

        builder = Builder()
        names = builder.copy(graph, given={INPUTS: preprocessed(builder, preprocessing, manifest)})
        outputs = spec.objective.build_served(builder, names[graph.outputs[OUTPUTS]])
        if self.format == "onnx":
            # The ONNX libraries have an environment of their own, in which `OnnxJob` goes on.
            builder.finish(outputs).write(self.graph)
            np.savez(self.graph.with_suffix(".npz"), examples=examples, expected=expected)
            return
        served = GraphNetwork(backend, replace(spec, graph=builder.finish(outputs)))
        served.write_state(network.read_state())
        exporter = importlib.import_module(f"crosstrain.exporters.{self.framework.backend}")
        exporter.save(served, list(outputs), self.output)
        _check(exporter.load_and_run(self.output, list(outputs), examples), expected)


def _trial_examples(manifest: Manifest) -> np.ndarray:
    vocabulary, random = manifest.vocabulary, np.random.default_rng(0)
    examples = random.integers(0, vocabulary.size if vocabulary else 256, (3, *manifest.shape))
    if vocabulary and vocabulary.padding is not None:
        examples[0, -(-manifest.shape[0] // 2) :] = PADDING
    return examples.astype(manifest.dtype)


class OnnxJob(InferenceJob):
    """Write the graph that an `ExportJob` has left as an ONNX model."""

    stage = "onnx"

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        from crosstrain.exporters import onnx

        graph, file = Graph.read(self.graph), self.output / "model.onnx"
        onnx.save(graph, read_weights(self.weights, graph.parameters.values()), file)
        with np.load(self.graph.with_suffix(".npz")) as trial:
            _check(onnx.load_and_run(file, trial["examples"]), trial["expected"])


def _check(found: np.ndarray, expected: np.ndarray) -> None:
    error = np.abs(found.reshape(expected.shape) - expected).max()
    if not error <= TOLERANCE * max(1.0, np.abs(expected).max()):
        raise CrosstrainError(
            f"the exported model's logits differ from the trained one's by {error:.3g}, so nothing "
            "was written; try another --framework"
        )


def _save_originals(job: ExportJob, graph: Graph, weights: Tensors, manifest: Manifest) -> None:
    classes = objective_of(job.config.experiment, manifest).outputs
    os.chdir(job.folder)
    imported = {n for n, each in graph.parameters.items() if each.init.distribution == "imported"}
    if others := {name: value for name, value in weights.items() if name not in imported}:
        write_weights(job.output / OTHER_LAYERS, others)
    if not _picks_its_logits(graph):
        # The head is then in the classes' own order, as in every run of version 0.2.
        manifest = manifest.model_copy(update={"classes": ()})
    for name, layer in imported_layers(job.config.model).items():
        input_spec = InputSpec.of(job.config, manifest, name, graph.imports[name])
        source = ModelSource.fetched(layer, input_spec, f"the layer {name}", job.pins.get(name))
        own = {n.removeprefix(f"{name}."): weights[n] for n in imported if n.startswith(f"{name}.")}
        original = make_original(source, classes, job.seed)
        shapes = {tensor: each.value.shape for tensor, each in original.tensors().items()}
        if changed := [n for n, value in own.items() if shapes.get(n) != value.shape]:
            raise CrosstrainError(
                f"{source.place}: its code has changed since this run, and no longer has "
                f'"{changed[0]}" in the shape that was trained'
            )
        original.save(own, job.output / folder_name(name))
        if manifest.classes and (labels := original.loading.labels):
            write_atomically(job.data / LABELS_FILE, json.dumps(labels))


def _picks_its_logits(graph: Graph) -> bool:
    """Say whether a classifier's classes were matched to the rows of its trained head."""
    taken = (graph.types[e.inputs[0]] for e in graph.of_op("take") if e.attributes["axis"] == 1)
    return any(len(shape) == 2 and dtype == "float" for shape, dtype in taken)
