"""What a backend's `export` module is given, and what it does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class InputSpec:
    """From a stored example to the network's input: (x / divisor - mean) / std, then resizing."""

    shape: tuple[int, ...]
    dtype: str
    divisor: float
    mean: np.ndarray
    std: np.ndarray
    resizing: tuple[np.ndarray, np.ndarray] | None
    """For the rows and for the columns: a matrix of new length × old length."""


class Exporter(Protocol):
    def save(self, network: Any, input_spec: InputSpec, folder: Path) -> None:
        """Of one input, `inputs`, and two outputs, `logits` and `probabilities`."""

    def load_and_run(self, folder: Path, examples: np.ndarray) -> np.ndarray:
        """The logits that the saved files give."""
