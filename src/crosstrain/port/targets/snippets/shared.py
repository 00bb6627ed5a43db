"""What a port in any framework may need."""

import math  # noqa: F401 (for the printed classes)
from collections.abc import Callable, Iterator  # noqa: F401
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

WEIGHTS = Path(__file__).with_name("weights.safetensors")
FLOAT32_MAX = float(np.finfo("float32").max)


def constant(name: str) -> np.ndarray:
    """Read a table that the source's code works out."""
    return load_file(WEIGHTS.with_name("constants.safetensors"))[name]


def variable(model: Any, name: str) -> Any:
    """Follow a name such as `blocks.0.conv.kernel` to its variable."""
    for part in name.split("."):
        model = model[int(part)] if part.isdigit() else getattr(model, part)
    return model
