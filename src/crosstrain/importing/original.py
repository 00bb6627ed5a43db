"""A user's model in its own framework, which a backend's `importer.py` subclasses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph import draws
from crosstrain.graph.graph import Normalisation
from crosstrain.graph.operations import Shape
from crosstrain.importing.intake import Intake
from crosstrain.importing.tracer import Symbol, Tracer
from crosstrain.models.layers.imported import Imported
from crosstrain.models.weights import Tensors


class Tensor(NamedTuple):
    value: np.ndarray
    module: str
    trainable: bool
    is_statistic: bool = False
    l2: float = 0.0


@dataclass
class Pass:
    """It is what one forward and backward pass gave, under the model's own names."""

    output: np.ndarray
    modules: Tensors
    gradients: Tensors
    statistics: Tensors


@dataclass
class Draws:
    """It hands the original, call by call, the draws that its graph makes from the same keys."""

    name: str
    keys: np.ndarray
    batch_axes: list[int]
    count: int = field(default=0, init=False)

    def __call__(self, shape: Shape) -> np.ndarray:
        number, self.count = self.count, self.count + 1
        axis = self.batch_axes[number] if number < len(self.batch_axes) else 0
        index = np.arange(-(-math.prod(shape) // len(self.keys)))
        drawn = draws.draws(self.keys[:, :1], self.keys[:, 1:], index, f"{self.name}/{number}")
        moved = (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])
        return np.moveaxis(np.resize(drawn, moved), 0, axis) if shape else drawn[0, 0]


class Original(ABC):
    layout = "NCHW"
    """It takes and gives images in this layout."""
    normalisation: Normalisation | None = None
    """It holds the mean and the deviation that a pretrained model expects."""

    @abstractmethod
    def __init__(self, layer: Imported, args: dict[str, Any], intake: Intake, seed: int) -> None:
        """Seed the framework, make the model, and call it once in case that makes its weights."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Tied tensors have one name, which is the first that the model gives them."""

    def constants(self) -> Tensors:
        """List the arrays that a trace takes as they are, which every seed must then share."""
        return {}

    @abstractmethod
    def trace(self, tracer: Tracer, *xs: Symbol) -> Any: ...

    @abstractmethod
    def run(
        self, tensors: Tensors, xs: Sequence[np.ndarray], cotangent: np.ndarray, draw: Draws | None
    ) -> Pass:
        """Run the model itself in float64. Given `draw`, that is in training mode."""

    @abstractmethod
    def save(self, tensors: Tensors, stem: Path) -> None:
        """Write the model's weights with these in place of its own, as its framework loads them."""


def only_output(output: Any, flatten: Callable[[Any], list[Any]]) -> Any:
    """`flatten` is the framework's own, which lists the tensors in any structure."""
    outputs = flatten(output.get("logits", output) if isinstance(output, dict) else output)
    if len(outputs) != 1:
        raise CrosstrainError(f"it returns {len(outputs)} tensors; return one, or name it `logits`")
    return outputs[0]
