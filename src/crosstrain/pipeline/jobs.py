"""A job as the planner hands it to `crosstrain stage`: complete, with no need of the study."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from crosstrain.pipeline.keys import Inputs
from crosstrain.pipeline.upstream import Upstream
from crosstrain.study.datasets import Dataset
from crosstrain.study.records import Record, Software, StudyIndex
from crosstrain.study.schema import Setup
from crosstrain.training.work import Comparing, Evaluating, Probing, Training


class Building(Record):
    stage: Literal["environment"] = "environment"
    name: str
    lock: Path


class Downloading(Record):
    stage: Literal["download"] = "download"
    place: str
    dataset: Dataset | None = None
    backbone: str | None = None


class Preparing(Record):
    stage: Literal["prepare"] = "prepare"
    place: str
    dataset: Dataset
    digest: str
    """The source's, when the study was planned."""
    folder: Path


class Checked(Record):
    setup: Setup
    data: Path
    has_files: bool
    """False while its starting files are absent, or are yet to be written by another run."""
    runs: dict[Path, Path]
    """Each run's checkpoint folder, by its stamp."""


class Checking(Record):
    stage: Literal["check"] = "check"
    experiments: tuple[Checked, ...]


class Reporting(Record):
    stage: Literal["report"] = "report"
    index: StudyIndex


Duty = (
    Building
    | Downloading
    | Preparing
    | Checking
    | Probing
    | Comparing
    | Training
    | Evaluating
    | Reporting
)


class Job(Record):
    duty: Annotated[Duty, Field(discriminator="stage")]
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
