"""The loop of a run on parameter servers, and how it reaches the other processes."""

import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from crosstrain.backends.api import StepResult, Update
from crosstrain.files import write_atomically
from crosstrain.models.weights import Tensors, write_weights
from crosstrain.results.records import Usage
from crosstrain.training.history import Tally
from crosstrain.training.loop import Control, TrainState

POLL_S = 0.05


def train_asynchronously(
    control: Control,
    train_state: TrainState,
    order: Callable[[int, int, Update], Callable[[], StepResult]],
    queue: "EvaluatorQueue",
    workers: int,
) -> None:
    """Steps overlap, and so does each epoch's scoring with the next, unless it may be the last.

    All steps in flight end before a checkpoint or a score, so those are of a definite step.
    """
    keeper, being_scored, submitted = train_state.keeper, list[Tally](), Tensors()

    def collect() -> None:
        if being_scored:
            train_state.add_epoch(being_scored.pop(), queue.collect(), submitted.copy)

    def end_epoch() -> None:
        if not (train_state.is_scored or train_state.history.tally in being_scored):
            collect()
            submitted.update(keeper.scored_weights())
            queue.submit(submitted)
            being_scored.append(train_state.history.tally)
            train_state.stopwatch.lap("evaluation")
            if keeper.may_stop:
                collect()

    def save(stops: bool) -> None:
        # A resumed run can score the checkpoint's own weights again, but no earlier ones.
        if train_state.history.tally not in being_scored:
            collect()
        control.save(stops=stops)

    if train_state.ends_epoch(train_state.steps_left.start):
        end_epoch()
    for step in train_state.steps_left:
        if keeper.is_out_of_patience:
            break
        control.before_step(step)
        update = train_state.update(step, control.asked_to_stop)
        train_state.launch(step, order(step, train_state.schedule.batch_size(step), update))
        done, saves = step + 1, control.is_checkpoint(step + 1)
        # One step at each worker, and one more waiting for it.
        train_state.settle(0 if saves or train_state.must_settle(done) else 2 * workers - 1)
        if being_scored and queue.has_score:
            collect()
        if train_state.stopping:
            save(stops=True)
        if train_state.ends_epoch(done):
            end_epoch()
        if saves or keeper.is_out_of_patience:
            save(stops=False)
    end_epoch()
    collect()


@dataclass(frozen=True)
class EvaluatorQueue:
    """Files that carry weights, scores and usage between the coordinator and the others."""

    folder: Path

    def _has(self, name: str) -> bool:
        # Listing the folder, unlike asking for a name, makes NFS look at the server again.
        return name in os.listdir(self.folder)  # noqa: PTH208

    def _wait_for(self, name: str) -> None:
        while not self._has(name):
            time.sleep(POLL_S)

    def submit(self, weights: Tensors) -> None:
        """Submit one set at a time: the last one's score must have been collected."""
        write_weights(self.folder / "unscored", weights)

    def submitted(self) -> Tensors | None:
        return load_file(self.folder / "unscored") if self._has("unscored") else None

    def answer(self, means: tuple[float, ...]) -> None:
        (self.folder / "unscored").unlink()
        write_atomically(self.folder / "score", json.dumps(means), durable=False)

    @property
    def has_score(self) -> bool:
        return self._has("score")

    def collect(self) -> tuple[float, ...]:
        self._wait_for("score")
        score = tuple(json.loads((self.folder / "score").read_bytes()))
        (self.folder / "score").unlink()
        return score

    def report_usage(self, rank: int, usage: Usage) -> None:
        write_atomically(self.folder / f"usage.{rank}", usage.model_dump_json(), durable=False)

    def usage_of(self, rank: int) -> Usage:
        self._wait_for(f"usage.{rank}")
        return Usage.model_validate_json((self.folder / f"usage.{rank}").read_bytes())

    def close(self) -> None:
        (self.folder / "closed").touch()

    def while_open(self) -> Iterator[None]:
        while not self._has("closed"):
            yield
            time.sleep(POLL_S)
