"""The timing stage's job. `timing/turns.py` runs it, and `timing/contender.py` is its workers'."""

from pathlib import Path
from typing import Literal

from crosstrain.launch.job import SharedJob
from crosstrain.study.schema import TimingOptions
from crosstrain.timing.contender import ContenderJob


class TimingJob(SharedJob):
    stage: Literal["timing"] = "timing"
    members: tuple[ContenderJob, ...]
    contrasts: tuple[dict[str, float], ...]
    """Each weighs contenders by their keys, and its interval must become precise."""
    options: TimingOptions
    budget_share: float
    """A study whose contenders need several machines divides its budget among their jobs."""
    one_image: bool
    record: Path
