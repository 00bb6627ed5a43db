"""The user's own examples, as they reach an imported layer."""

import itertools
import math
from pathlib import Path

import numpy as np

from crosstrain.backends import start_backend
from crosstrain.backends.api import NetworkSpec, ProcessGroup, State
from crosstrain.backends.base import Backend
from crosstrain.backends.network import GraphNetwork
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.graph.graph import INPUTS, OUTPUTS, PADDING, Graph
from crosstrain.models.weights import Tensors
from crosstrain.objectives.objective import Objective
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
        data: Path,
        preprocessing: Preprocessing,
        weights: Tensors,
    ) -> None:
        """The spec's graph holds the layers before the import."""
        self._inputs, self._preprocessing = open_split(data, "train").inputs, preprocessing
        vocabulary = read_manifest(data).vocabulary
        self._is_padded = bool(vocabulary and vocabulary.padding is not None)
        self._network = GraphNetwork(backend, spec) if spec.graph.nodes else None
        if self._network:
            self._network.write_state(State({n: weights[n] for n in spec.graph.parameters}))

    def __call__(self, count: int, start: int = 0) -> np.ndarray:
        """Take examples from all over the split, since a file's first rows are often alike."""
        total = len(self._inputs)
        stride = next(
            n for n in itertools.count(int(total * 0.618) or 1) if math.gcd(n, total) == 1
        )
        rows = np.arange(start, start + count) * stride % total
        examples = self._preprocessing(np.asarray(self._inputs[rows]))
        if self._is_padded:
            # The checks must see padding, whatever the texts are like.
            examples[0, -(-examples.shape[1] // 2) :] = PADDING
        if self._network is None:
            return examples
        return np.array(self._network.predict({INPUTS: examples})[OUTPUTS])
