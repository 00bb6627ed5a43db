"""What the processes that port a run hand to each other."""

from pathlib import Path
from typing import Any

from pydantic import field_serializer

from crosstrain.diff.sides import Input
from crosstrain.results.records import HubPin, Manifest, Record, as_written
from crosstrain.study.schema import BackendName, ExperimentConfig

GRAPHS = {True: "training.json", False: "evaluation.json"}
"""The run's graph in each mode, with the port's arguments and outputs."""


class RunSpec(Record):
    """A run as the command has read it. Its own paths are absolute."""

    name: str
    config: ExperimentConfig
    manifest: Manifest
    seed: int
    graph: str
    weights: Path
    backend: BackendName
    """The framework of the process that writes the port."""
    working_directory: Path
    pins: dict[str, HubPin]
    imported_at: Path | None
    """The file of the same graph, beside which its import left the starting weights."""
    examples: Path
    """A file with a few rows of each field that random numbers would not do for."""
    has_passed_audit: bool
    side: Path
    """The folder for `GRAPHS`, from which `diff` makes its side."""

    @field_serializer("config")
    def _as_written(self, config: ExperimentConfig) -> dict[str, Any]:
        return as_written(config)


class RunSide(Record):
    """How `diff` calls the run."""

    roles: tuple[str, ...]
    inputs: tuple[Input, ...]
    orders: tuple[tuple[int, ...] | None, ...]
    """The transposition of each input from PyTorch's layout to the graph's."""
    output_orders: tuple[tuple[int, ...], ...]
    """The transposition of each output from the graph's layout to the port's."""
