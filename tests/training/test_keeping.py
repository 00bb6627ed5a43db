import math
from types import SimpleNamespace

import pytest

from crosstrain.backends.api import State
from crosstrain.objectives.classification import Classification
from crosstrain.objectives.own import Own
from crosstrain.objectives.regression import Regression
from crosstrain.study.experiments import Experiment
from crosstrain.training.checkpoints import Best
from crosstrain.training.history import EpochRow, StepRow
from crosstrain.training.keeping import Keeper

NAN = math.nan
EXPERIMENT = Experiment(
    dataset="d",
    model="m",
    optimizer={"name": "sgd", "lr": 1},
    batch_size=1,
    epochs=9,
    loss="loss.py:loss",
    keep="best",
    patience=2,
)
ACCURACY, RMSE, LOSS = Classification(2), Regression(1), Own(EXPERIMENT, None, 1)


@pytest.mark.parametrize(
    ("objective", "scores", "kept", "stops_after"),
    [
        (ACCURACY, [(1, 0.5), (2, 0.7), (0, 0.7), (0, 0.6), (0, 0.9)], 2, 4),
        (ACCURACY, [(1, 0.5), (1, 0.4), (1, 0.6), (1, 0.5)], 3, None),
        (ACCURACY, [(1, 0.1), (NAN, 0.5)], 1, None),
        (RMSE, [(0, NAN, 0), (0, 3, 0), (0, 2, 9), (0, 4, 0)], 3, None),
        (LOSS, [(2,), (1,), (3,), (NAN,), (0,)], 2, 4),
        (LOSS, [(NAN,), (math.inf,), (1,)], None, 2),
    ],
)
def test_the_first_best_epoch_is_kept_and_patience_counts_from_it(
    objective, scores, kept, stops_after
):
    keeper, stopped = Keeper(EXPERIMENT, SimpleNamespace(objective=objective), None), None
    for epoch, val in enumerate(scores, 1):
        row = EpochRow(epoch, epoch, val, "validation", val, None, 0, 0)
        keeper.consider(row, {"epoch": epoch}.copy)
        assert Best.model_validate_json(keeper.best.model_dump_json()) == keeper.best
        if keeper.is_out_of_patience:
            stopped = epoch
            break
    assert (keeper.kept_epoch, stopped) == (kept, stops_after)
    assert keeper.model(State({"epoch": "last"})) == {"epoch": kept or "last"}


def test_rows_with_a_loss_and_no_metric_survive_a_checkpoints_cells():
    step = StepRow(0, 1, 0.5, 0, (), 0.1, 8, 1, 0, 1)
    epoch = EpochRow(1, 4, (0.5,), "test", (0.6,), None, 1, 1)
    assert (StepRow.of(step.cells), EpochRow.of(epoch.cells)) == (step, epoch)
