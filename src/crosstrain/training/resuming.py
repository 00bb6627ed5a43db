"""Check that the checkpoint that an experiment names can be continued."""

from crosstrain.backends.api import Group
from crosstrain.errors import CrosstrainError
from crosstrain.graph.graph import Graph
from crosstrain.models.weights import read_weights
from crosstrain.study.schema import Setup
from crosstrain.training.checkpoints import Checkpoint, read_checkpoint
from crosstrain.training.schedule import Schedule


def given_checkpoint(
    setup: Setup, graph: Graph, groups: tuple[Group, ...], schedule: Schedule
) -> Checkpoint | None:
    """The experiment's `resume_from`, once it is known to fit."""
    path, place = setup.experiment.resume_from, f"{setup.place}.resume_from"
    if path is None:
        return None
    try:
        checkpoint = read_checkpoint(path)
        read_weights(path, graph.parameters.values())
    except CrosstrainError as error:
        raise CrosstrainError(f"{place}: {error}") from None
    header = checkpoint.header
    slots = {f"{name}:{slot}" for group in groups for name in group.tensors for slot in group.slots}
    before = Schedule(header.origin.setup.experiment, header.origin.dataset.count("train"))
    if set(checkpoint.state.weights) != set(graph.parameters):
        cause = "it holds layers that this model lacks"
    elif differing := sorted(slots ^ set(checkpoint.state.slots)):
        cause = f'its optimizer state is not this experiment\'s: they differ in "{differing[0]}"'
    elif before.steps_per_epoch != schedule.steps_per_epoch:
        cause = f"its epochs had {before.steps_per_epoch} steps, not {schedule.steps_per_epoch}"
    elif header.position.step > schedule.total_steps:
        cause = (
            f"it is at step {header.position.step}, past this run's {schedule.total_steps} steps"
        )
    else:
        return checkpoint
    raise CrosstrainError(f"{place}: {path}: {cause}; to take its weights alone, use `weights`")
