"""What a worker process is asked to do, and where it finds itself."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from crosstrain.backends.protocol import Team
from crosstrain.study.records import Keys, Machine, Placement, Record
from crosstrain.study.schema import Framework, Setup, Tracking


class Work(Record):
    entry: ClassVar[str]
    """`module:function` under `training`, called with the work, the assignment and the rank."""

    setup: Setup
    framework: Framework
    seed: int
    data: Path
    """The prepared dataset."""
    digests: dict[Path, str] = {}
    """What the starting files held when the job was keyed."""


class Training(Work):
    entry = "run:train"
    stage: Literal["train"] = "train"
    run: Path
    checkpoints: Path
    keys: Keys
    tracking: Tracking | None = None
    spares_checkpoints: bool = False
    """The study asks for no interval, so those that would slow the run are left out."""
    pinned_steps: tuple[int, ...] = ()
    """Other experiments start from these checkpoints."""
    parity: tuple[Path, ...] = ()
    """The records that vouch for this run."""


class Evaluating(Work):
    entry = "evaluation:evaluate"
    stage: Literal["evaluate"] = "evaluate"
    weights: Path
    output: Path
    """The folder for the scores."""


class Predicting(Work):
    """Its `data` holds only a manifest and test images."""

    entry = "prediction:predict"
    stage: Literal["predict"] = "predict"
    weights: Path
    output: Path
    """An `.npy` file of logits, made beforehand, in which each worker fills its own rows."""


class Exporting(Work):
    """Its `data` holds only a manifest."""

    entry = "exporting:export"
    stage: Literal["export"] = "export"
    weights: Path
    output: Path
    """The folder for the framework's files."""


class Probing(Work):
    """The first framework's half of a parity check."""

    entry = "parity.probes:probe"
    stage: Literal["probe"] = "probe"
    probe: Path


class Comparing(Work):
    """Another framework's half."""

    entry = "parity.comparison:compare"
    stage: Literal["parity"] = "parity"
    probe: Path
    reference: str
    record: Path


AnyWork = Annotated[
    Training | Evaluating | Predicting | Exporting | Probing | Comparing,
    Field(discriminator="stage"),
]


class Assignment(Record):
    work: AnyWork
    machine: Machine
    placement: Placement
    started_at: float
    """When the job began, in seconds since the epoch, so that start-up can be timed."""
    members: int = 1
    """The processes of the team."""
    addresses: tuple[str, ...] = ()
    """One for each member, filled in when they have met."""
    scratch: Path | None = None
    """A folder that all members see, and that is removed when they have ended."""

    def team(self, rank: int) -> Team:
        return Team(rank, self.addresses)
