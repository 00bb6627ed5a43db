"""A network with saved weights, ready to predict."""

from pathlib import Path

from crosstrain.backends import load_backend
from crosstrain.backends.api import Network, Session, State
from crosstrain.data.prepared import read_manifest
from crosstrain.models.graph import build_graph
from crosstrain.models.weights import read_weights
from crosstrain.stages.job import WorkerJob, WorkerSpec
from crosstrain.training.specs import network_spec


def restore(
    job: WorkerJob, file: Path, worker_spec: WorkerSpec, rank: int
) -> tuple[Session, Network]:
    graph = build_graph(job.setup, read_manifest(job.data))
    weights = read_weights(file, graph.tensors.values())
    spec = network_spec(job.setup, graph, worker_spec.placement, trains=False)
    session = load_backend(job.framework.backend).start(spec, worker_spec.process_group(rank))
    network = session.build(spec)
    network.write_state(State(weights))
    return session, network
