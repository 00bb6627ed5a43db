"""The tests of a port, which are the same in every framework."""

from pathlib import Path
from typing import Any

import numpy as np
from model import load
from safetensors.numpy import load_file

REFERENCE = load_file(Path(__file__).with_name("reference.safetensors"))


def stored(prefix: str) -> dict[str, np.ndarray]:
    return {k.removeprefix(prefix): x for k, x in REFERENCE.items() if k.startswith(prefix)}


def listed(prefix: str) -> list[np.ndarray]:
    return [REFERENCE[f"{prefix}{n}"] for n in range(len(stored(prefix)))]


def flat(outputs: Any) -> list:
    if isinstance(outputs, dict):
        outputs = list(outputs.values())
    if isinstance(outputs, tuple | list):
        return [y for each in outputs for y in flat(each)]
    return [outputs]


def error(found: Any, wanted: np.ndarray, floor: float = 1e-30) -> float:
    assert found.shape == wanted.shape, f"the shape is {found.shape}, not {wanted.shape}"
    difference = np.asarray(found, float) - wanted
    return float(np.linalg.norm(difference) / max(np.linalg.norm(wanted * 1.0), floor))


def check(case: str, training: bool = False) -> None:
    """Run the model on a case's inputs, and hold it to all that the case has stored."""
    cotangents = listed(f"{case}/cotangent/")
    outputs, gradients = run(load(), listed(f"{case}/input/"), cotangents, training)
    for found, wanted in zip(outputs, listed(f"{case}/output/"), strict=True):
        assert (own := error(found, wanted)) <= OUTPUT_TOLERANCE, f"an output is off by {own:.1e}"
    # The file has evenly spaced values of each gradient. Some are zero but for rounding.
    samples = stored(f"{case}/gradient/")
    floor = 0.01 * max(map(np.linalg.norm, samples.values()), default=0) + 1e-30
    for name, wanted in samples.items():
        assert name in gradients, f"{name} has no gradient"
        found = np.ravel(gradients[name])
        own = error(found[np.linspace(0, found.size - 1, wanted.size).astype(int)], wanted, floor)
        assert own <= GRADIENT_TOLERANCE, f"the gradient of {name} is off by {own:.1e}"
