"""A network with saved weights, ready to predict."""

from crosstrain.backends import load_backend
from crosstrain.backends.protocol import Network, Session, State
from crosstrain.data.prepared import read_manifest
from crosstrain.model.graph import build_graph
from crosstrain.model.weights import read_weights
from crosstrain.training.blueprints import make_blueprint
from crosstrain.training.work import Assignment, Evaluating, Exporting, Predicting


def restore(
    work: Evaluating | Predicting | Exporting, assignment: Assignment, rank: int
) -> tuple[Session, Network]:
    graph = build_graph(work.setup, read_manifest(work.data))
    weights = read_weights(work.weights, graph.tensors.values())
    blueprint = make_blueprint(work.setup, graph, assignment.placement, trains=False)
    session = load_backend(work.framework.backend).start(blueprint, assignment.team(rank))
    network = session.build(blueprint)
    network.write_state(State(weights))
    return session, network
