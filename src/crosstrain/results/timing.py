"""What the timing and health stages store. docs/results.md describes each field."""

from datetime import datetime
from typing import Literal

from crosstrain.results.layout import Results
from crosstrain.results.records import Machine, Record, Stored, WorkerPlacement
from crosstrain.study.schema import TimingOptions

Work = Literal["training", "latency", "inference"]


def stock_name(framework: str) -> str:
    """Name a framework's `stock` contender in a `tuned` experiment."""
    return f"{framework} (stock)"


class Turn(Record):
    """One contender's part of a round."""

    work: Work
    launch: int
    round: int
    samples: int
    seconds: float


class Timed(Record):
    """All that was measured of one contender."""

    key: str
    experiment: str
    """The first of the experiments that share this contender."""
    framework: str
    machine: Machine
    placement: WorkerPlacement
    versions: dict[str, str]
    compile_s: float
    """How much longer the first step took than a later one."""
    is_cold: bool = False
    """The compilers' disk caches were empty for that step. Version 0.2 did not empty them."""
    kernel_shares: dict[str, float]
    """The share of a profiled step that each kind of operation took."""
    turns: tuple[Turn, ...]


class TimingRecord(Stored):
    options: TimingOptions
    contenders: tuple[Timed, ...]
    together: bool
    """False where memory was short, so that contenders took turns by launch."""
    foreign_cpu_shares: tuple[float, ...]
    """The share of the cores that other programs took during each launch's rounds."""
    one_image: bool = False
    """The job could hold one framework's image only, as a pod does."""
    imports: dict[str, str] = {}
    """For each contender with an imported model, a digest of that model and its source."""
    finished_at: datetime

    @property
    def keys(self) -> set[str]:
        return {each.key for each in self.contenders}


class Check(Record):
    check: str
    ok: bool
    detail: str


class HealthRecord(Stored):
    checks: tuple[Check, ...]
    product_gflop_per_s: float
    """The best rate of a large float32 matrix product, on all cores or the first GPU."""


def read_timing(results: Results) -> list[TimingRecord]:
    return [TimingRecord.read(file) for file in results.timing_records()]
