import numpy as np
import pytest
from harness.support import tiny_study

from crosstrain.backends.api import State
from crosstrain.machine.description import describe_machine
from crosstrain.results.records import Manifest, Timing, Usage, WorkerPlacement
from crosstrain.study.loading import resolve_study
from crosstrain.training.checkpoint_folder import CheckpointFolder
from crosstrain.training.checkpoints import Header, Origin, Position
from crosstrain.training.history import History
from crosstrain.training.loop import warmup_steps
from crosstrain.training.schedule import Schedule

STUDY = resolve_study(tiny_study(), "study.yaml")


def origin(workers):
    return Origin(
        config=STUDY.configs[0],
        dataset=Manifest(classes=("a", "b"), shape=(8, 8, 1), class_counts={"train": (32, 32)}),
        framework=STUDY.study.frameworks[0],
        seed=0,
        machine=describe_machine(None, None),
        placement=WorkerPlacement(device="cpu", threads=1, workers=workers),
    )


def save(folder, step, workers):
    position, measured = Position(step=step), {"timing": Timing(), "usage": Usage(), "marks": ()}
    header = Header(origin=origin(workers), position=position, **measured)
    folder.save(header, State({"w": np.zeros(3, np.float32)}), History(), is_last=False)


def test_a_run_that_is_measured_again_starts_afresh_and_then_resumes(tmp_path):
    folder = CheckpointFolder(tmp_path, keep=3)
    for step in (4, 6, 8):
        save(folder, step, workers=1)
    assert folder.newest(origin(workers=1), 8).header.position.step == 8
    assert folder.newest(origin(workers=2), 8) is None
    save(folder, 3, workers=2)
    assert folder.newest(origin(workers=2), 8).header.position.step == 3


@pytest.mark.parametrize(
    ("megabytes", "training_s", "spent_s", "expected"),
    [(0.01, 0.001, 0, True), (45, 0.3, 0, False), (45, 60, 1, True), (45, 60, 3, False)],
)
def test_default_checkpoints_take_a_small_share(tmp_path, megabytes, training_s, spent_s, expected):
    timing = Timing(training_s=training_s, checkpoint_s=spent_s)
    assert CheckpointFolder(tmp_path).can_afford(megabytes * 1e6, timing) == expected


@pytest.mark.parametrize(
    ("examples", "first", "expected"),
    [(130, 0, {0, 1, 2, 8}), (128, 0, {0, 1, 2}), (130, 10, {10, 11, 17}), (130, 8, {8, 9})],
)
def test_the_first_step_of_each_batch_size_is_warmup(examples, first, expected):
    assert warmup_steps(Schedule(STUDY.configs[0].experiment, examples), first) == expected
