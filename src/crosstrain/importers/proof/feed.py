"""The user's own examples, as they reach an imported layer."""

import itertools
import math

import numpy as np

from crosstrain.backends import start_backend
from crosstrain.backends.api import NetworkSpec, ProcessGroup, State
from crosstrain.backends.base import Backend
from crosstrain.backends.network import GraphNetwork
from crosstrain.data.prepared import Examples
from crosstrain.graph.graph import INPUTS, OUTPUTS, PADDING, Fields, Graph
from crosstrain.graph.on_host import DTYPES
from crosstrain.models.weights import Tensors
from crosstrain.objectives.objective import Objective
from crosstrain.results.records import Manifest
from crosstrain.training.transforms import Preprocessing


def start_in_float64(name: str, objective: Objective, threads: int) -> tuple[Backend, NetworkSpec]:
    """Start the backend that runs an import's graph beside its original."""
    empty = Graph({}, {}, (), {})
    spec = NetworkSpec(empty, objective, preset="stock", precision="float64", threads=threads)
    return start_backend(name, spec, ProcessGroup()), spec


class ExampleFeed:
    def __init__(
        self,
        backend: Backend,
        spec: NetworkSpec,
        examples: Examples,
        manifest: Manifest,
        preprocessing: Preprocessing,
        weights: Tensors,
    ) -> None:
        """The spec's graph holds the layers before the import, and gives all that it takes."""
        self._examples, self._preprocessing, self._graph = (
            examples,
            preprocessing,
            spec.graph,
        )
        self._is_padded = bool(manifest.vocabulary and manifest.vocabulary.padding is not None)
        self._network = GraphNetwork(backend, spec) if spec.graph.nodes else None
        if self._network:
            self._network.write_state(State({n: weights[n] for n in spec.graph.parameters}))

    def __call__(self, count: int, start: int = 0) -> Fields:
        """Take examples from all over the split, since a file's first rows are often alike."""
        total = len(self._examples)
        stride = next(
            n for n in itertools.count(int(total * 0.618) or 1) if math.gcd(n, total) == 1
        )
        rows = np.arange(start, start + count) * stride % total
        x = self._preprocessing(np.asarray(self._examples.inputs[rows]))
        if self._is_padded:
            # The checks must see padding, whatever the texts are like.
            x[0, -(-x.shape[1] // 2) :] = PADDING
        fields = self._examples.beside_inputs(rows) | {INPUTS: x}
        if self._network:
            given = self._network.predict(fields)
        else:
            ends, types = self._graph.outputs.items(), self._graph.types
            given = {label: fields[name].astype(DTYPES[types[name].dtype]) for label, name in ends}
        return {INPUTS if label == OUTPUTS else label: np.array(x) for label, x in given.items()}
