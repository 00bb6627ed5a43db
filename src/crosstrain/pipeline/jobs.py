"""A job as the planner hands it to `crosstrain stage`: complete, with no need of the study."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from crosstrain.study.datasets import Dataset
from crosstrain.study.records import Record, StudyIndex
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
    folder: Path


class Checking(Record):
    stage: Literal["check"] = "check"
    experiments: tuple[tuple[Setup, Path], ...]
    """Each with its prepared data."""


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
