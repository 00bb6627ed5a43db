"""The wrong results that each version of the numerics corrected.

Raise `NUMERICS` only to correct a wrong result, and say here which runs that fault touched. Those
are made again, and all others stand. tests/release fails on any other change to the numbers.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from crosstrain.data.prepared import MANIFEST, read_manifest
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Graph, Node
from crosstrain.models.model import imported_layers
from crosstrain.results.layout import RunFiles
from crosstrain.results.records import Manifest, RunRecord, WorkerPlacement
from crosstrain.study.schema import ExperimentConfig
from crosstrain.training.ids import check_ids
from crosstrain.training.schedule import Schedule
from crosstrain.training.specs import graph_of
from crosstrain.training.transforms import Preprocessing


@dataclass(frozen=True)
class Trained:
    """A finished run or a checkpoint, as far as a fault's reach depends on it."""

    numerics: int
    backend: str
    config: ExperimentConfig
    dataset: Manifest
    placement: WorkerPlacement
    steps: int
    graph: str | None = None
    """An imported model's graph, as it was trained."""
    data: Path | None = None
    """The folder of the prepared data."""
    gave_nan: bool = False

    @classmethod
    def of(cls, files: RunFiles, data: Path) -> "Trained":
        run = RunRecord.read(files.record)
        how = (run.backend, run.config, run.dataset, run.placement, run.steps)
        gave_nan = run.status == "diverged" or (bool(run.graph) and _scored_nan(files))
        return cls(run.numerics, *how, run.graph, data, gave_nan)

    @property
    def fault(self) -> str | None:
        """Name the corrected fault that touched these steps, if there is one."""
        for numerics, fault, touches in _CORRECTIONS:
            if numerics > self.numerics and touches(self):
                return fault
        return None


def _scored_nan(files: RunFiles) -> bool:
    """Say whether an example that training never saw gave a loss that is not a number."""
    texts = (f.read_text(encoding="utf-8") for f in (files.epochs, files.evaluation) if f.exists())
    return any(re.search(r'(?m),nan(,|$)|"loss": *(null|"?NaN)', text) for text in texts)


def _normalised_a_single_value_in_paddle(run: Trained) -> bool:
    experiment = run.config.experiment
    on_its_kernel = experiment.execution.preset == "stock" or run.placement.device == "gpu"
    if not (run.backend == "paddle" and on_its_kernel and run.placement.workers == 1):
        return False
    schedule = Schedule(experiment, run.dataset.count("train"))
    if not run.steps or schedule.batch_size(min(run.steps, schedule.steps_per_epoch) - 1) != 1:
        return False
    graph = graph_of(run.config, run.dataset)
    shapes = (graph.types[node.inputs[0]].shape for node in graph.of_op("batch_norm_training"))
    return any(math.prod(shape[1:-1]) == 1 for shape in shapes)


def _ran_an_import_in_16_bits(run: Trained) -> bool:
    is_mixed = run.config.experiment.precision.startswith("mixed_")
    return is_mixed and bool(imported_layers(run.config.model))


def _gave_a_needless_nan(run: Trained) -> bool:
    """Look for the forms of a power, a `std`, a softplus, and masked attention."""
    if not (run.gave_nan and run.graph):
        return False
    graph = Graph.from_json(run.graph)
    makers = {node.outputs[0]: node for node in graph.nodes}

    def follows(node: Node, op: str, *earlier: str) -> bool:
        before = [makers[value] for value in node.inputs if value in makers]
        if node.op != op:
            return node.op == "reshape" and any(follows(n, op, *earlier) for n in before)
        return not earlier or any(follows(each, *earlier) for each in before)

    forms = (
        ("exp", "multiply", "log"),
        ("sqrt", "divide", "sum", "multiply"),
        ("log", "add", "exp"),
        ("dropout", "softmax", "add"),
    )
    is_masked = any(len(node.inputs) > 3 for node in graph.of_op("attention"))
    has_form = any(follows(node, *form) for node in graph.nodes for form in forms)
    return has_form or (is_masked and run.backend != "torch")


def _clamped_an_id(run: Trained) -> bool:
    """The others stopped at such an id, unless TensorFlow ran on a GPU or under XLA."""
    is_lenient = run.placement.device == "gpu" or run.config.experiment.execution.xla
    clamps = run.backend == "jax" or (run.backend == "tensorflow" and is_lenient)
    if not (clamps and run.graph and run.data and (run.data / MANIFEST).exists()):
        return False
    graph = Graph.from_json(run.graph)
    try:
        preprocessing = Preprocessing.of(run.config, graph.normalisation)
        check_ids(graph, run.data, read_manifest(run.data), preprocessing)
    except CrosstrainError:
        return True
    return False


def _learnt_through_integers(run: Trained) -> bool:
    if not (run.backend == "paddle" and run.graph):
        return False
    graph = Graph.from_json(run.graph)
    reached, through = set(graph.trainable), []
    for node in graph.nodes:
        if node.op == "stop_gradient" or graph.types[node.outputs[0]].dtype == "bool":
            continue
        inputs = node.inputs[:1] if node.op == "take" else node.inputs
        if node.op not in ("argmax", "one_hot") and not reached.isdisjoint(inputs):
            reached.update(node.outputs)
            if node.op == "cast" and graph.types[inputs[0]].dtype == "int":
                through.append(node.outputs[0])
    return bool(graph.differentiable_in(through))


# The version that corrected each fault, the fault, and whether it touched a run.
_CORRECTIONS = (
    (2, "Paddle skipped batch norm for a batch of one", _normalised_a_single_value_in_paddle),
    (3, "an import's float32 sections ran in 16 bits", _ran_an_import_in_16_bits),
    (3, "an import gave NaN where its original may not", _gave_a_needless_nan),
    (3, "an id outside an import's table was clamped", _clamped_an_id),
    (3, "Paddle passed a gradient back through integers", _learnt_through_integers),
)
