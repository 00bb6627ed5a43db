"""The worker behind `crosstrain export`."""

import importlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from crosstrain.backends.api import State
from crosstrain.backends.network import GraphNetwork
from crosstrain.errors import CrosstrainError
from crosstrain.exporters.preprocessing import preprocessed, served_dtype
from crosstrain.exporters.signature import Names
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import OUTPUTS, Fields, Graph
from crosstrain.graph.high_level import in_default_forms
from crosstrain.launch.job import WorkerSpec
from crosstrain.models.weights import read_weights
from crosstrain.objectives.objective import Objective
from crosstrain.stages.predict import inputs_file
from crosstrain.stages.restored import InferenceJob, as_examples, for_prediction, output_name
from crosstrain.training.transforms import Preprocessing

TOLERANCE = 1e-3
"""Relative to the largest logit. Rounding stays far below, and a wrong layer far above."""


class ExportJob(InferenceJob):
    """Write a model's files into the folder `output`.

    `data` holds only a manifest, and a few examples of each of `roles` to check the files with.
    """

    stage = "export"
    roles: tuple[str, ...]
    inputs: Names
    """Those that the exported model takes. Its outputs may not need the first."""
    for_onnx: bool = False

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        spec, backend, network = self.restore(worker, rank)
        graph, builder = for_prediction(spec.graph), Builder()
        preprocessing = Preprocessing.of(self.config, spec.graph.normalisation)
        given = {r: preprocessed(builder, preprocessing, self.manifest, r) for r in self.inputs}
        names = builder.copy(graph, given=given)
        predictions = {label: names[value] for label, value in graph.outputs.items()}
        outputs = served_outputs(builder, spec.objective, predictions)
        # The first output is the model's own, and so is any further one of the user's.
        trained = network.predict(self.trial_fields(spec.graph))
        expected = dict(zip(outputs, (trained[label] for label in predictions), strict=False))
        served_graph = builder.finish(outputs)
        self.output.mkdir(parents=True, exist_ok=True)
        if self.for_onnx:
            # The ONNX libraries have an environment of their own, in which `OnnxJob` goes on.
            served_graph.write(self.graph)
            np.savez(self.graph.with_suffix(".npz"), **expected)  # type: ignore[arg-type]
            return
        # An export is to run anywhere, on any batch, so it has the framework's own layers.
        served, weights = (
            GraphNetwork(backend, replace(spec, graph=exportable(served_graph), preset="stock")),
            network.read_state().weights,
        )
        served.write_state(State({name: weights[name] for name in served.graph.parameters}))
        exporter = importlib.import_module(f"crosstrain.exporters.{self.framework.backend}")
        exporter.save(served, self.inputs, list(outputs), self.output)
        check_outputs(exporter.load_and_run(self.output, list(outputs), *self.trial), expected)

    @property
    def trial(self) -> list[np.ndarray]:
        """The examples of each input, as the exported model takes them."""
        return [self._stored(r).astype(served_dtype(self.manifest, r)) for r in self.inputs]

    def _stored(self, role: str) -> np.ndarray:
        return np.asarray(np.load(inputs_file(self.data, self.roles.index(role))))

    def trial_fields(self, graph: Graph) -> Fields:
        """The same examples, as the trained network takes them."""
        stored = {role: self._stored(role) for role in self.roles}
        preprocessing = Preprocessing.of(self.config, graph.normalisation)
        return as_examples(stored, self.manifest).rows(slice(None), preprocessing)


def exportable(graph: Graph) -> Graph:
    """Write CTC out, since `torch.export` cannot tell the sizes inside its kernel."""
    return in_default_forms(graph, lambda node, _: node.op != "ctc_loss")


def served_outputs(
    builder: Builder, objective: Objective, predictions: dict[str, str]
) -> dict[str, str]:
    if objective.built_in:
        return objective.build_served(builder, predictions[OUTPUTS])
    return {output_name(label): value for label, value in predictions.items()}


class OnnxJob(ExportJob):
    """Write the graph that an `ExportJob` has left as an ONNX model."""

    stage = "onnx"

    def compute(self, worker: WorkerSpec, rank: int) -> None:
        from crosstrain.exporters import onnx

        graph, file = Graph.read(self.graph), self.output / "model.onnx"
        onnx.save(graph, read_weights(self.weights, graph.parameters.values()), file, self.inputs)
        with np.load(self.graph.with_suffix(".npz")) as expected:
            check_outputs(onnx.load_and_run(file, *self.trial), dict(expected))


def check_outputs(
    found: Sequence[np.ndarray], expected: Fields, remedy: str = "try another --framework"
) -> None:
    for values, (name, wanted) in zip(found, expected.items(), strict=False):
        values, wanted = (x.astype(np.float64).ravel() for x in (values, wanted))
        # A model may mask some of its outputs with infinities.
        differ = values != wanted
        error = np.abs(values[differ] - wanted[differ]).max(initial=0)
        if not error <= TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=1):
            raise CrosstrainError(
                f"the exported model's {name} differ from the trained one's by {error:.3g}, so "
                f"nothing was written; {remedy}"
            )
