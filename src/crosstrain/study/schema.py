"""The whole study file, and an experiment with its dataset and model filled in."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WrapValidator, field_validator, model_validator

from crosstrain.bundle import BACKENDS
from crosstrain.errors import suggest
from crosstrain.models.calls import files_of
from crosstrain.models.model import Model, model_files
from crosstrain.sections import Count, FilePath, Name, Natural, Positive, Section, as_list
from crosstrain.study.datasets import Dataset
from crosstrain.study.experiments import Experiment, ObjectiveName

if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[BACKENDS]


class Framework(Section):
    name: Name
    """Fills the `framework` column and folder."""
    backend: BackendName
    lock: FilePath | None = None
    """A requirements file with hashes, in place of the bundled one."""
    python: FilePath | None = None
    """An interpreter that has the framework already, in place of a lock. Nothing in it changes."""

    @model_validator(mode="after")
    def _has_one_environment(self) -> Self:
        if self.lock and self.python:
            raise ValueError("give lock or python, not both")
        return self

    @classmethod
    def expand_shorthand(cls, raw: Any) -> Any:
        if not isinstance(raw, str):
            return raw
        if raw not in BACKENDS:
            raise ValueError(f'unknown framework "{raw}"; {suggest(raw, BACKENDS)}')
        return {"name": raw, "backend": raw}


class Parity(Section):
    on_failure: Literal["stop", "warn"] = "stop"


class Wandb(Section):
    project: str = "crosstrain"
    entity: str | None = None
    mode: Literal["online", "offline"] = "online"


class Tracking(Section):
    tensorboard: bool = False
    wandb: Wandb | None = None


class TimingOptions(Section):
    precision: Annotated[Positive, Field(lt=0.5)] = 0.03
    """Measure until each compared speed ratio's 95% interval is within this share of it."""
    budget: Positive = 120
    """Stop measuring sooner, once the study's rounds have taken this many seconds."""


def _parse_timing(raw: Any, handler: object) -> Any:
    if isinstance(raw, dict):
        return TimingOptions.model_validate(raw)
    if not isinstance(raw, bool | TimingOptions):
        raise ValueError(f"expected false or {{precision: ..., budget: ...}}, not {raw!r}")
    return TimingOptions() if raw is True else raw


FrameworkEntry = Annotated[
    Framework, BeforeValidator(lambda raw: raw, json_schema_input_type=BackendName | Framework)
]


class Study(Section):
    name: Name
    """Results go to results/<name>."""
    frameworks: Annotated[tuple[FrameworkEntry, ...], Field(min_length=1), BeforeValidator(as_list)]
    seeds: Annotated[tuple[Natural, ...], Field(min_length=1)]
    datasets: Annotated[dict[Name, Dataset], Field(min_length=1)]
    models: Annotated[dict[Name, Model], Field(min_length=1)]
    experiments: Annotated[dict[Name, Experiment], Field(min_length=1)]
    hardware: str | None = None
    """A label for runs made now. Detected when absent."""
    parity: Parity = Field(default_factory=Parity)
    timing: Annotated[
        TimingOptions | Literal[False],
        WrapValidator(_parse_timing, json_schema_input_type=TimingOptions | bool),
    ] = Field(default_factory=TimingOptions)
    """How speeds are decided. False leaves that to the seeds' own runs."""
    tracking: Tracking = Field(default_factory=Tracking)
    display_names: dict[Name, Annotated[str, Field(min_length=1)]] = {}
    """What the report, its tables and its figures call a framework or an experiment."""
    benchmark: Count | None = None
    """The version of the workloads. Only the study that `crosstrain benchmark` runs has it."""

    @field_validator("seeds")
    @classmethod
    def _seeds_differ(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is listed twice")
        return seeds

    @field_validator("frameworks")
    @classmethod
    def _frameworks_differ(cls, frameworks: tuple[Framework, ...]) -> tuple[Framework, ...]:
        if len({framework.name.casefold() for framework in frameworks}) < len(frameworks):
            raise ValueError("a framework's name is listed twice")
        return frameworks


class ExperimentConfig(Section):
    """One experiment after `extends` and `sweep`, with its own copy of the dataset and model."""

    name: str
    declared_as: str
    """The key under `experiments`, which a sweep's experiments share."""
    swept: dict[str, Any] = {}
    experiment: Experiment
    dataset: Dataset
    model: Model

    @property
    def place(self) -> str:
        return f"experiments.{self.name}"

    @property
    def objective(self) -> ObjectiveName:
        """How the labels are read, even under the user's own loss."""
        usual: ObjectiveName = "segmentation" if self.dataset.masks else "classification"
        return self.experiment.objective or ("language_model" if self.dataset.text else usual)

    @property
    def code_files(self) -> list[tuple[str, Path]]:
        """List the files that the model, the loss and the metrics name, each with its place."""
        own = (file for each in self.experiment.traced for file in files_of(each.call))
        return [*model_files(self.model), *((f"{self.place}: {file}", file) for file in own)]

    def changed(self, **changes: object) -> Self:
        """Copy the config, with these keys of its experiment replaced."""
        return self.model_copy(update={"experiment": self.experiment.model_copy(update=changes)})
