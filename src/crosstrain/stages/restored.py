"""The base of the jobs that use a trained model: evaluate, predict and export."""

from dataclasses import replace
from pathlib import Path

from crosstrain.backends import start_backend
from crosstrain.backends.api import Network, NetworkSpec, State
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.graph.graph import Graph
from crosstrain.launch.job import WorkerJob, WorkerSpec
from crosstrain.models.weights import read_weights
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
