"""Trackers. Each is a process of its own that reads a run's CSV files as they grow.

So no tracker's code is in the training process or in its key, and none can fail or stall a run.
"""

from pathlib import Path
from typing import Any, Literal, Protocol

from crosstrain.results.records import Record
from crosstrain.study.schema import Wandb

TENSORBOARD_FOLDER = "tensorboard"
"""A folder inside a run's."""


class Watch(Record):
    """What one tracker is asked to follow."""

    tracker: Literal["tensorboard", "wandb"]
    run: Path
    results: Path
    name: str
    hardware: str
    config: dict[str, Any]
    wandb: Wandb | None = None
    patience_s: float
    """How long it may take to finish after the run has ended."""


class Tracker(Protocol):
    """The class `Tracker` of a tracker's module, which is made from a `Watch`."""

    def log(self, step: int, scalars: dict[str, float]) -> None: ...

    def flush(self) -> None: ...

    def finish(self, outcome: dict[str, Any]) -> None:
        """`outcome` holds the run's `status`: ok, diverged or interrupted."""
