"""What the process that wrote a port says about it."""

from crosstrain.port.source.run_files import RunSide
from crosstrain.results.records import Record

TargetName = str
"""One of `TARGETS`."""
MODEL, WEIGHTS, TEST, REFERENCE = (
    "model.py",
    "weights.safetensors",
    "test_model.py",
    "reference.safetensors",
)
ALWAYS = (MODEL, WEIGHTS, TEST, REFERENCE)
CONSTANTS = "constants.safetensors"
"""The large tables that a source's code works out, if it has any."""
TRAIN, START, LOSS = "train.py", "start.safetensors", "loss.py"
"""The further files of a run: its recipe, the weights that it started from, and its own loss."""
LOSS_TEST, SAME_LOSS = "test_loss.py", "test_the_loss_is_that_of_the_run"


class Argument(Record):
    name: str
    role: str = ""
    """For a run, the graph's input that it is, or `attention_mask` for padded tokens' mask."""
    axes: tuple[int, ...] | None = None
    """The transposition from the source's layout, or from that of the run's graph."""


class Summary(Record):
    target: TargetName
    description: str = ""
    arguments: tuple[Argument, ...]
    """The model's positional arguments."""
    outputs: tuple[int | str | None, ...] = (None,)
    """The index or key of each tensor that the model returns, or None for a lone one."""
    main_output: int = 0
    """The place among `outputs` of the one that a run's objective reads."""
    output_axes: tuple[int, ...] | None = None
    """The transposition of that one, as for an argument."""
    tensors: dict[str, tuple[str, ...]] = {}
    """For each tensor in the weights' file, the source's tensors that it is made of."""
    has_penalty: bool = False
    """Whether the model has a method `penalty`, which a training loop must add to its loss."""
    loss_output: int | None = None
    """The place among `outputs` of the loss, where a run's model returns its own."""
    loss_arguments: tuple[Argument, ...] | None = None
    """What `loss.Loss()` takes after all that the model returns, where a run has its own loss."""
    no_recipe_because: str = ""
    """What keeps a run from having a train.py."""
    side: RunSide | None = None
    """How `diff` calls a run, if it can."""
    unused: tuple[str, ...] = ()
    """The source's tensors that no output depends on, which the port leaves out."""
    notes: tuple[str, ...] = ()
