"""`cache_features`: compute a model's frozen prefix once, and train the rest on its output."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from crosstrain import events
from crosstrain.backends.api import NetworkSpec, State
from crosstrain.backends.base import Backend
from crosstrain.backends.network import build_network
from crosstrain.data.prepared import Examples
from crosstrain.data.writing import write_array
from crosstrain.files import cache_root, remove_partials, replacing
from crosstrain.graph.graph import INPUTS, OUTPUTS
from crosstrain.locks import hold, locked
from crosstrain.models.weights import Tensors
from crosstrain.training.batches import Transform, ahead

FORMAT_VERSION = 1


@dataclass(frozen=True)
class FrozenPrefix:
    backend: Backend
    spec: NetworkSpec
    weights: Tensors
    transform: Transform
    batch_size: int
    conditions: str
    """All else that decides the features' bits, which seeds and learning rates do not."""

    @property
    def l2_loss(self) -> float:
        penalties = self.spec.graph.penalties.items()
        return sum(l2 * float(np.square(self.weights[n], dtype=float).sum()) for n, l2 in penalties)

    def features_of(self, split: str, examples: Examples) -> Examples:
        spec = self.spec
        identity = (
            split,
            spec.graph.to_json(),
            spec.preset,
            spec.precision,
            spec.compiled,
            spec.deterministic,
            self.transform,
            self.batch_size,
            self.conditions,
        )
        digest = hashlib.sha256(repr(identity).encode())
        for name in self.spec.graph.parameters:
            digest.update(self.weights[name].tobytes())
        folder = cache_root() / "features" / f"v{FORMAT_VERSION}-{digest.hexdigest()[:24]}"
        hold(folder)
        with locked(file := folder / "features.npy"):
            if not file.exists():
                remove_partials(folder)
                with replacing(file) as draft:
                    write_array(draft, self._compute(split, examples))
        return replace(examples, fields=examples.fields | {INPUTS: np.load(file, mmap_mode="r")})

    def _compute(self, split: str, examples: Examples) -> Iterator[np.ndarray]:
        network = build_network(self.backend, self.spec)
        network.write_state(State({n: self.weights[n] for n in self.spec.graph.parameters}))
        size = self.batch_size
        starts = range(0, len(examples), size)
        batches = ahead(lambda at: examples.rows(slice(at, at + size), self.transform), starts)
        for start, batch in zip(starts, batches, strict=True):
            yield (features := network.predict(batch)[OUTPUTS])
            events.progress(start + len(features), len(examples), f"features of the {split} split")
