"""Experiments as a study describes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from crosstrain.sections import (
    Count,
    FilePath,
    Globs,
    Name,
    Natural,
    Number,
    Positive,
    Section,
    Share,
    Size,
    as_list,
    expecting,
    respelled,
)
from crosstrain.study.augmentation import Augment
from crosstrain.study.losses import Loss, MetricName, OwnMetric
from crosstrain.study.optimizers import Epochs, Interval, Optimizer

Precision = Literal["float32", "tf32", "mixed_float16", "mixed_bfloat16"]
ObjectiveName = Literal[
    "classification", "language_model", "regression", "segmentation", "multi_label"
]
Preset = Literal["tuned", "stock"]
_per_channel = BeforeValidator(as_list, json_schema_input_type=float | list[float])


class Input(Section):
    """(pixel / 255 - mean) / std, each a number or one for each channel."""

    mean: Annotated[tuple[Number, ...], _per_channel] | None = None
    """Defaults to 0, or to a pretrained backbone's."""
    std: Annotated[tuple[Positive, ...], _per_channel] | None = None
    """Defaults to 1, or to a pretrained backbone's."""
    size: Size | None = None
    """Resize each batch."""
    resize: Literal["bilinear", "nearest"] = "bilinear"


class Weights(Section):
    file: FilePath
    skip: Globs = ()
    """Layers that keep their fresh initial weights."""

    @classmethod
    def expand_shorthand(cls, raw: Any) -> Any:
        return {"file": raw} if isinstance(raw, str | int | float) else raw


class Execution(Section):
    preset: Preset = "tuned"
    threads: Annotated[Count | Literal["all"], expecting("a number or all")] | None = None
    """Threads for each worker. `all` is every core that the job is given."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    xla: bool = False
    """Compile the step with XLA. TensorFlow only."""
    compile: bool = False
    """Use the framework's compiler: XLA or `torch.compile`. JAX is always compiled."""
    deterministic: bool = True
    """False allows the fastest kernels, and the run is not repeatable bit for bit."""
    profile: bool = False
    resources: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], int | str] = {}
    """Snakemake resources for this experiment's jobs, such as gpu_model or slurm_partition."""

    @property
    def is_compiled(self) -> bool:
        return self.xla or self.compile

    @property
    def thread_limit(self) -> int | None:
        return None if self.threads == "all" else self.threads

    @field_validator("resources", mode="before")
    @classmethod
    def _keep_names_as_typed(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        names = ("slurm_", "gpu_model", "constraint")
        return {k: respelled(v, as_text=k.startswith(names)) for k, v in raw.items()}


class Spark(Section):
    master: str
    deploy_mode: Literal["client", "cluster"] = "client"
    conf: dict[str, str | bool] = {}


class Distribute(Section):
    workers: Annotated[Count | Literal["auto"], expecting("a number or auto")] = 1
    """`auto` is one for each GPU."""
    strategy: Literal["all_reduce", "parameter_server"] = "all_reduce"
    servers: Count | None = None
    """How many parameter servers. Defaults to 1."""
    launcher: Literal["local", "slurm", "spark"] = "local"
    spark: Spark | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.servers is not None and self.strategy != "parameter_server":
            raise ValueError("servers needs strategy: parameter_server")
        if (self.spark is None) == (self.launcher == "spark"):
            raise ValueError("launcher: spark and spark: {master: ...} go together")
        if self.workers == "auto" and self.launcher != "local":
            raise ValueError(f"launcher: {self.launcher} needs a number of workers")
        return self

    @property
    def shares(self) -> int:
        """Parameter servers hand out whole batches, and a study cannot count a machine's GPUs."""
        return 1 if self.strategy == "parameter_server" or self.workers == "auto" else self.workers


ModelInputs = Annotated[
    Annotated[dict[str, str], Field(min_length=1)] | Annotated[Globs, Field(min_length=1)],
    Field(union_mode="left_to_right"),
    expecting("a list of fields, or a mapping from keywords to fields"),
]
Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class Experiment(Section):
    dataset: Name
    model: Name
    optimizer: Optimizer
    batch_size: Count
    """The global batch size, which workers divide."""
    epochs: Natural
    """0 scores the starting weights without training."""
    objective: ObjectiveName | None = None
    """Defaults to `language_model` for text, `segmentation` for masks, or `classification`."""
    model_inputs: ModelInputs | None = None
    """The fields that the model takes: a list for positional arguments, a mapping for keywords."""
    loss: (
        Annotated[Loss, BeforeValidator(lambda raw: raw, json_schema_input_type=str | Loss)] | None
    ) = None
    """The user's own, in place of the objective's."""
    metrics: dict[MetricName, OwnMetric] = {}
    """The user's own. The first leads the report."""
    extends: Name | None = None
    """Start from another experiment: mappings merge, lists replace, and null removes a key."""
    frameworks: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    batch_size_per_worker: Count | None = None
    """Instead of batch_size, for weak scaling."""
    micro_batches: Count = 1
    """Cut each batch into this many parts, and add up their gradients before the update."""
    max_steps: Natural | None = None
    eval_batch_size: Count | None = None
    shuffle: bool = True
    input: Input = Field(default_factory=Input)
    augment: Augment = Field(default_factory=Augment)
    label_smoothing: Share = 0.0
    class_weights: Literal["balanced"] | None = None
    weights: (
        Annotated[Weights, BeforeValidator(lambda raw: raw, json_schema_input_type=str | Weights)]
        | None
    ) = None
    resume_from: FilePath | None = None
    """A checkpoint of any framework to continue, with its optimizer state."""
    freeze: Globs = ()
    cache_features: bool = False
    precision: Precision = "float32"
    execution: Execution = Field(default_factory=Execution)
    distribute: Distribute = Field(default_factory=Distribute)
    checkpoint_every: Interval = Field(default_factory=lambda: Epochs(epochs=1))
    keep_checkpoints: Annotated[Count | Literal["all"], expecting("a number or all")] = 3
    target_accuracy: Share | None = None
    keep: Literal["last", "best"] = "last"
    """`best` makes the run's model that of its best validation epoch."""
    patience: Count | None = None
    """Stop after this many epochs with no better validation score."""
    ema: Annotated[Positive, Field(lt=1)] | None = None
    """Score and keep a moving average of the weights, with this decay."""
    sweep: Annotated[
        list[Grid], BeforeValidator(as_list, json_schema_input_type=Grid | list[Grid])
    ] = []
    """One experiment for each combination. A list of grids is their union."""

    @property
    def traced(self) -> list[Loss]:
        """The user's own loss and metrics, which are traced with the model."""
        return [*filter(None, [self.loss]), *self.metrics.values()]

    @property
    def input_fields(self) -> tuple[str, ...]:
        given = self.model_inputs or ()
        return tuple(given.values() if isinstance(given, dict) else given)

    @property
    def scoring_batch_size(self) -> int:
        return self.eval_batch_size or -(-self.batch_size // self.micro_batches)

    @classmethod
    def expand_shorthand(cls, raw: Any) -> Any:
        if not isinstance(raw, dict) or raw.get("batch_size_per_worker") is None:
            return raw
        if "batch_size" in raw:
            raise ValueError("give batch_size or batch_size_per_worker, not both")
        distribute = raw.get("distribute")
        workers = distribute.get("workers", 1) if isinstance(distribute, dict) else 1
        each = raw["batch_size_per_worker"]
        if not (isinstance(workers, int) and isinstance(each, int)):
            raise ValueError("batch_size_per_worker and distribute.workers must both be numbers")
        return {**raw, "batch_size": each * workers, "batch_size_per_worker": None}
