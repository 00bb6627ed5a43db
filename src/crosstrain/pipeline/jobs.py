"""A job as the planner hands it to `crosstrain stage`, with its stamp and its keys."""

from pathlib import Path

from crosstrain.pipeline.keys import Inputs
from crosstrain.pipeline.upstream import Upstream
from crosstrain.results.records import Record, Software
from crosstrain.stages.job import AnyJob


class JobSpec(Record):
    job: AnyJob
    title: str
    stamp: Path
    content: str = ""
    """The content key, as far as the plan knows it."""
    upstream: tuple[Upstream, ...] = ()
    inputs: Inputs | None = None
    version: str | None = None
    software: Software | None = None
    """With the two above, what a run's keys are made from again once its upstream is done."""
    results: Path
    study_file: Path
    """Only for messages."""
    modules: tuple[str, ...] = ()
    code: str | None = None
    """The digest that `modules` had when the job was planned."""
    hardware: str | None = None
    stops_on_disagreement: bool = True
    parity_records: tuple[Path, ...] = ()
    """All of the study's, from which parity.csv is made."""
