"""The JSON files among a study's results. docs/results.md describes each field."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SerializeAsAny, ValidationError, field_serializer

from crosstrain.errors import CrosstrainError
from crosstrain.files import write_atomically
from crosstrain.graph.graph import INPUTS
from crosstrain.results.layout import Results, RunFiles, damaged
from crosstrain.sections import Section
from crosstrain.study.experiments import ObjectiveName
from crosstrain.study.schema import BackendName, ExperimentConfig, TimingOptions

FORMAT_VERSION = 1


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        ser_json_inf_nan="strings",
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Stored(Record):
    """A record that is a file of its own."""

    format_version: int = FORMAT_VERSION

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = path.read_bytes()
            version = Stored.model_validate_json(content).format_version
            if version > FORMAT_VERSION:
                raise CrosstrainError(
                    f"{path}: format version {version} comes from a newer crosstrain; upgrade it"
                )
            return cls.model_validate_json(content)
        except OSError as error:
            raise CrosstrainError(f"{path}: {error.strerror}") from None
        except ValidationError as error:
            first = error.errors()[0]
            cause = " ".join([*map(str, first["loc"]), first["msg"]])
            raise damaged(path, cause) from None

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """Read the record, or return None if it is absent or cannot be read."""
        try:
            return cls.read(path)
        except CrosstrainError:
            return None


def as_written(section: Section) -> dict[str, Any]:
    """A section of a study with every default filled in, in a form that validates again."""
    return section.model_dump(mode="json", exclude_none=True)


class Vocabulary(Record):
    """The identity of a dataset's tokenizer."""

    kind: Literal["characters", "bytes", "file"]
    size: int
    characters: str | None = None
    """In the order of their ids."""
    sha256: str | None = None
    """The digest of tokenizer.json, of which the prepared dataset has a copy."""
    padding: int | None = None
    """A model is given this id where a text has ended. Running text has none."""
    commit: str | None = None
    """For a tokenizer from the hub, the commit that it was read at."""
    is_paired: bool = False
    """Whether an example is two texts."""
    has_types: bool = False
    """Whether the field TOKEN_TYPES says which text of a pair each token is from."""


Floats = Literal["scaled", "as_given"]
"""How H×W×C examples that bytes cannot hold are stored: as pixels from 0 to 1, or unchanged."""


class FieldSpec(Record):
    """One of the named fields of a dataset's examples."""

    shape: tuple[int, ...]
    dtype: str
    kind: Literal["array", "image", "mask", "tokens"] = "array"
    """An array reaches the model as it is, and the others as crosstrain's own readers give them."""
    classes: tuple[str, ...] = ()
    """The names of 0, 1, 2 and so on, in a field of whole numbers that could be a label."""
    class_counts: dict[str, tuple[int, ...]] = {}
    """For each split, in a field with one class for each example."""


class TableEncoding(Record):
    """What a table's training split says of its columns, in the order that the study names them.

    A feature vector is the numbers, and then a one-hot part for each column of categories.
    """

    numbers: int
    columns: tuple[str, ...] = ()
    """In lower case: those of the numbers, and then those of the categories."""
    medians: tuple[float, ...] = ()
    """These fill empty cells, under `missing: median`."""
    means: tuple[float, ...] = ()
    deviations: tuple[float, ...] = ()
    """Under `standardise`, a filled number becomes (number - mean) / deviation."""
    categories: tuple[tuple[str, ...], ...] = ()
    """Each column's values. Its one-hot part has one more place, the last, for any other value."""


class Manifest(Stored):
    """Describes a prepared dataset.

    One with `fields` has no classes and no shape until `data/roles.py` chooses among them.
    """

    classes: tuple[str, ...]
    shape: tuple[int, ...]
    """(height, width, channels) for images, (features,) for float32 vectors, or (tokens,)."""
    class_counts: dict[str, tuple[int, ...]]
    """For train, test and, where there is one, validation. Without classes, each has one count."""
    targets: tuple[str, ...] = ()
    """The names of a regression's values."""
    vocabulary: Vocabulary | None = None
    skipped: tuple[str, ...] = ()
    """Each broken image that was left out, with its cause."""
    warnings: tuple[str, ...] = ()
    versions: dict[str, str] = {}
    """The libraries that decoded and resized it."""
    floats: Floats | None = None
    """Set where the images are float32, and not uint8."""
    encoding: TableEncoding | None = None
    """Set where a table's columns were filled, standardised or made one-hot."""
    labelled_for: Literal["segmentation", "multi_label"] | None = None
    """Set where a label is a mask of classes, or a 0 or 1 for each. A split then has one count."""
    ignore: int | None = None
    """The value of a mask's pixels that have no class."""
    fields: dict[str, FieldSpec] = {}
    draws: int = 1
    """How many passes over the training split its files hold, one after another."""
    digest: str | None = None
    """Of the examples, where the user's code gave them: it runs again into the same folder."""
    roles: dict[str, str] = {}
    """The fields that an experiment uses, by their names in its graph."""

    @property
    def input_field(self) -> FieldSpec | None:
        """The model's first input, in a dataset of named fields."""
        return self.fields[self.roles[INPUTS]] if self.roles else None

    @property
    def dtype(self) -> str:
        """The type of the prepared inputs."""
        if field := self.input_field:
            return field.dtype
        if self.vocabulary:
            return "int32"
        return "uint8" if self.has_images and not self.floats else "float32"

    @property
    def has_images(self) -> bool:
        field = self.input_field
        return field.kind == "image" if field else len(self.shape) == 3

    @property
    def kind(self) -> Literal["image", "features", "tokens"]:
        return "tokens" if self.vocabulary else "image" if self.has_images else "features"

    @property
    def objective(self) -> ObjectiveName | None:
        if self.classes:
            return self.labelled_for or "classification"
        return "regression" if self.targets else None if self.fields else "language_model"

    def count(self, split: str) -> int:
        return sum(self.class_counts.get(split, ()))

    @property
    def scoring_split(self) -> Literal["validation", "test"]:
        return "validation" if self.count("validation") else "test"


class Machine(Record):
    """Provenance: recorded with each run and never hashed."""

    hardware: str
    """The study's label, or the GPU's name, or the processor's."""
    cpu: str
    cpu_flags: tuple[str, ...] = ()
    cores: int
    memory_mb: int
    system: str
    gpu: str | None = None
    gpu_driver: str | None = None
    image: str | None = None
    """The container image's digest."""
    commit: str | None = None


class WorkerPlacement(Record):
    device: Literal["cpu", "gpu"]
    threads: int
    """For each worker."""
    workers: int = 1
    settings: dict[str, str] = {}
    """Environment variables that steer the framework's kernels."""


class Software(Record):
    """Digests of the training code and of the framework's lock. They are in no key."""

    code: str
    lock: str


class Keys(Record):
    result: str
    trajectory: str
    job: str
    """What is learned: the same for every framework, preset, version and machine."""
    data: str
    code: str
    lock: str

    @property
    def software(self) -> Software:
        return Software(code=self.code, lock=self.lock)


class Timing(Record):
    """Seconds. The parts other than `wall_s` add up to it."""

    wall_s: float = 0.0
    startup_s: float = 0.0
    warmup_s: float = 0.0
    training_s: float = 0.0
    input_wait_s: float = 0.0
    evaluation_s: float = 0.0
    checkpoint_s: float = 0.0


class Usage(Record):
    """Over all of a run's processes. None where the machine does not expose a figure."""

    peak_memory_mb: float | None = None
    peak_device_memory_mb: float | None = None
    energy_j: float | None = None
    """Of the processors and any GPU together."""
    gpu_energy_j: float | None = None
    foreign_cpu_share: float | None = None
    """The share of the run's cores that others took while it trained."""


Mark = Literal[
    "resumed",
    "disturbed",
    "profiled",
    "cached_features",
    "asynchronous",
    "unchecked",
    "nondeterministic",
]


class RunRecord(Stored):
    config: ExperimentConfig = Field(alias="setup")
    framework: str
    backend: BackendName
    seed: int
    status: Literal["ok", "diverged"]
    diverged_at: int | None = None
    """The step whose loss was not finite."""
    steps: int
    kept_epoch: int | None = None
    """Under `keep: best`, the epoch whose weights are the run's model."""
    stopped_early: bool = False
    """Whether `patience` ended the run before its last epoch."""
    parameters: int
    trainable_parameters: int
    flops_per_sample: int
    """Of the convolutions and matrix products in one training step, forward and backward."""
    dataset: Manifest
    keys: Keys
    numerics: int = 1
    machine: Machine
    placement: WorkerPlacement
    versions: dict[str, str]
    tuning: tuple[str, ...] = ()
    """What the `tuned` preset did."""
    attention: tuple[str, ...] = ()
    """How the model's attention was computed in training."""
    timing: Timing
    usage: Usage
    marks: tuple[Mark, ...] = ()
    graph: str | None = None
    """An imported model's graph, which cannot be built again from the study alone."""
    finished_at: datetime | None = None

    @field_serializer("config")
    def _as_written(self, config: ExperimentConfig) -> dict[str, Any]:
        return as_written(config)


class Scores(Record):
    """Each of the objective's metrics is a further field, under its name."""

    model_config = ConfigDict(extra="allow")

    samples: int
    loss: float

    def value(self, metric: str) -> float:
        # JSON spells a number that is not finite as text.
        return float(dict(self)[metric])


class Mistake(Record):
    index: int
    label: int
    predicted: int
    confidence: float


class Sample(Record):
    """A prompt and a language model's continuation of it, as tokens' ids."""

    prompt: tuple[int, ...]
    continuation: tuple[int, ...]


class Evaluation(Stored):
    classes: tuple[str, ...]
    test: SerializeAsAny[Scores]
    validation: SerializeAsAny[Scores] | None = None
    mistakes: tuple[Mistake, ...] = ()
    """The test examples with the highest loss among those predicted wrongly."""
    sample: Sample | None = None
    latency_ms: float | None = None
    """The median time to predict one example."""
    inference_samples_per_s: float | None = None

    def breakdowns(self) -> Iterable[tuple[str, list[tuple[str, ...]], str]]:
        """Give the caption, rows and alignment of each table that details the test scores."""
        return ()


class Comparison(Record):
    quantity: str
    """Such as `logits`, `gradient` or `update`; `<name>_float64` for the pass in float64."""
    error: float
    tolerance: float
    ok: bool
    layer: str | None = None
    """The first layer that disagrees, or the worst one when all agree."""
    step: int = 0
    examples: int | None = None
    """The size of that step's batch. Older records do not say."""


class ParityRecord(Stored):
    experiment: str
    framework: str
    reference: str
    """The framework that it was compared with."""
    comparisons: tuple[Comparison, ...]
    notes: tuple[str, ...] = ()
    device: Literal["cpu", "gpu"] | None = None
    """Where it was checked. Older records do not say."""
    unfinished: str | None = None
    """Why the check ended before its last step, if it did."""

    @property
    def failure(self) -> Comparison | None:
        return next((each for each in self.comparisons if not each.ok), None)

    @property
    def outcome(self) -> Literal["holds", "fails", "inconclusive"]:
        if self.failure:
            return "fails"
        return "inconclusive" if self.reason else "holds"

    @property
    def reason(self) -> str | None:
        """Why the outcome is inconclusive. It is None for the other outcomes."""
        if self.failure:
            return None
        return self.unfinished or (None if self.comparisons else "nothing was compared")


ORIGINAL = "original"
"""The reference of an import's proof, and the contender that runs the model's own code."""


class HubPin(Stored):
    repository: str
    commit: str
    files: dict[str, str]
    """The SHA-256 of each file."""


class Reads(Record):
    """What a model's code read besides its modules. None stands for what it did not find."""

    variables: dict[str, str | None] = {}
    files: dict[str, str | None] = {}
    """A path has `${NAME}` in place of a variable's value."""
    listings: dict[str, str | None] = {}
    folder: str | None = None
    """The digest of the working directory's path, where a move could change the others."""
    digest_key: str = ""
    """Tells apart the keys under which variables and small files are digested."""
    required: tuple[str, ...] = ()
    """The files and modules without which the code has been seen to fail."""
    is_complete: bool = True
    """False where the reads could not all be seen, so that the import runs every time."""


class ImportRecord(Stored):
    backend: BackendName
    graph: str
    """The digest that keys its runs: the graph's own, or the one that it has inherited."""
    inherited: dict[str, str] | None = None
    """The digests that an earlier version gave the same graphs."""
    mixed_tags: str = ""
    """The digest of the tags that count only in a mixed precision."""
    weights: dict[int, str]
    """The digest of each seed's starting weights."""
    sources: dict[Path, str]
    """The digest of each local file that the import read."""
    reads: Reads = Reads()
    key: str = ""
    """The content key of the job that wrote this record."""
    pins: dict[str, HubPin] = {}
    must_train: dict[str, str] = {}
    """The tensors of a new head that replaces a trained one, each with the reason."""
    comparisons: tuple[Comparison, ...]
    versions: dict[str, str]

    def proof(self, experiment: str) -> ParityRecord:
        names = {"experiment": experiment, "framework": self.backend, "reference": ORIGINAL}
        return ParityRecord.model_validate(names | {"comparisons": self.comparisons})


class TracedLayer(Record):
    """An imported layer as its proof saw it. Each graph is in the form of graph.json."""

    before: str
    """The layers that lead up to it."""
    training: str | None
    """None for a layer that is wholly frozen."""
    evaluation: str
    batch_axes: tuple[int | None, ...]
    evaluation_batch_axes: tuple[int | None, ...] = ()
    is_lazy: bool
    scratch: tuple[str, ...]
    counters: tuple[str, ...] = ()
    to_input: bool


class Traces(Stored):
    layers: dict[str, TracedLayer]


class AuditRecord(Stored):
    """The comparison of an imported model with its original, with a run's trained weights."""

    comparisons: tuple[Comparison, ...]
    failure: str | None = None
    """A sentence on where the two part. A run with a failure is `unproven`."""


class RunId(Record):
    experiment: str
    framework: str
    seed: int

    def __str__(self) -> str:
        return f"{self.experiment}/{self.framework}/seed{self.seed}"


class TimingIndex(Record):
    options: TimingOptions
    contenders: dict[str, dict[str, str]]
    """A key for each experiment and framework. Contenders that share one are timed once."""
    stock: dict[str, dict[str, str]] = {}
    """For each `tuned` experiment that compares frameworks, each one's key under `stock`."""
    untimed: dict[str, str] = {}
    """Why each other experiment cannot take turns."""


class StudyIndex(Stored):
    """Which runs belong to the study now. Folders of runs that have left it are not reported."""

    name: str
    runs: tuple[RunId, ...]
    parity: tuple[tuple[str, str], ...] = ()
    """The (experiment, framework) pairs that have a parity record."""
    imports: dict[str, str] = {}
    """The key of each experiment's model, where that has an imported layer."""
    command: str
    """Reproduces the study."""
    extends: dict[str, str] = {}
    """Each experiment's parent, which it is compared with."""
    software: dict[str, Software] = {}
    """For each framework, what would train a run now."""
    timing: TimingIndex | None = None
    benchmark: int | None = None
    display_names: dict[str, str] = {}
    source: str | None = None
    """The study file's text."""
    changes: dict[str, str] = {}
    """The values of `--set`."""


def run_records(results: Results) -> Iterator[RunRecord]:
    """Yield the readable records of all stored runs, even those that have left the study."""
    folders = sorted(results.folder.glob("runs/*/*/seed*"))
    return filter(None, (RunRecord.find(RunFiles(each).record) for each in folders))
