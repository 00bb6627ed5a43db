"""The base of the jobs that use a trained model: evaluate, predict and export."""

import re
from dataclasses import replace
from pathlib import Path

from crosstrain.backends import start_backend
from crosstrain.backends.api import Network, NetworkSpec, State
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.data.prepared import Examples
from crosstrain.graph.graph import INPUTS, Fields, Graph
from crosstrain.graph.rewrites.modes import for_evaluation
from crosstrain.launch.job import WorkerJob, WorkerSpec
from crosstrain.models.weights import read_weights
from crosstrain.results.records import Manifest
from crosstrain.training.specs import network_spec


class InferenceJob(WorkerJob):
    weights: Path
    output: Path

    def restore(self, worker: WorkerSpec, rank: int) -> tuple[NetworkSpec, Backend, Network]:
        """Build a network with the saved weights, ready to predict."""
        graph, manifest = Graph.read(self.graph), self.manifest
        weights = read_weights(self.weights, graph.parameters.values())
        spec = replace(network_spec(self.config, manifest, graph, worker.placement), groups=())
        backend = start_backend(self.framework.backend, spec, worker.process_group(rank))
        network = build_network(backend, spec)
        network.write_state(State(weights))
        return spec, backend, network


def for_prediction(graph: Graph) -> Graph:
    """Leave out all that only training, the loss or the metrics need."""
    graph = for_evaluation(graph)
    return graph.computing(graph.predictions)


def output_name(label: str) -> str:
    """Give `outputs/aux` a name that every format allows."""
    return re.sub(r"\W", "_", label, flags=re.ASCII)


def as_examples(fields: Fields, manifest: Manifest) -> Examples:
    """Wrap stored arrays, by their names in the graph, so that they are read as in training."""
    kinds = {role: manifest.fields[name].kind for role, name in manifest.roles.items()}
    images = (role for role in fields if role != INPUTS and kinds.get(role) == "image")
    return Examples(fields, further_images=tuple(images))
