"""The version of what crosstrain computes, and the wrong results that each version corrected.

Raise it only to correct a wrong result, and say here which runs that fault touched. Those are made
again, and all others stand. tests/release fails on any other change to the numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from crosstrain.results.records import Manifest, Placement
from crosstrain.study.schema import Setup
from crosstrain.training.schedule import Schedule
from crosstrain.training.specs import graph_of

NUMERICS = 2


@dataclass(frozen=True)
class Trained:
    """It describes a finished run or a checkpoint, as far as a fault's reach depends on it."""

    numerics: int
    backend: str
    setup: Setup
    dataset: Manifest
    placement: Placement
    steps: int

    @property
    def fault(self) -> str | None:
        """Name the corrected fault that touched these steps, if there is one."""
        later = (each for each in _CORRECTIONS if each.numerics > self.numerics)
        return next((each.fault for each in later if each.touches(self)), None)


@dataclass(frozen=True)
class _Correction:
    numerics: int
    fault: str
    touches: Callable[[Trained], bool]


def _normalised_a_single_value_in_paddle(run: Trained) -> bool:
    experiment = run.setup.experiment
    on_its_kernel = experiment.execution.preset == "stock" or run.placement.device == "gpu"
    if not (run.backend == "paddle" and on_its_kernel and run.placement.workers == 1):
        return False
    schedule = Schedule(experiment, run.dataset.count("train"))
    if not run.steps or schedule.batch_size(min(run.steps, schedule.steps_per_epoch) - 1) != 1:
        return False
    graph = graph_of(run.setup, run.dataset)
    shapes = (graph.types[node.inputs[0]].shape for node in graph.of_op("batch_norm_training"))
    return any(math.prod(shape[1:-1]) == 1 for shape in shapes)


_CORRECTIONS = (
    _Correction(
        2, "Paddle skipped batch norm for a batch of one", _normalised_a_single_value_in_paddle
    ),
)
