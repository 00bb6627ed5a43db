"""What a backend says about itself before its framework is imported."""

from dataclasses import dataclass
from typing import Literal, Protocol

from crosstrain.study.experiments import Experiment, Preset

Device = Literal["cpu", "gpu"]

# glibc hands large blocks back to the kernel, so each step would fault all its pages in again.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_TOP_PAD_": str(2**24),
    # A thread's own arena would hand them back all the same.
    "MALLOC_ARENA_MAX": "1",
}


@dataclass(frozen=True)
class Processor:
    vendor: str
    flags: frozenset[str]


class Settings(Protocol):
    """A backend's `settings` module."""

    PACKAGE: str
    """The framework's name on the package index, whose version is part of a run's key."""

    def refusal(self, experiment: Experiment, device: Device | None) -> str | None:
        """`key: why` for something that the framework cannot do; `device` is None if not known."""

    def variables(
        self, preset: Preset, device: Device, threads: int, processor: Processor
    ) -> dict[str, str]:
        """Environment variables for a worker. They are read when the framework loads."""
