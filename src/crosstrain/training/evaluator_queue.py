"""The files that carry weights, scores and usage between a coordinator and its team."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from crosstrain.files import write_atomically
from crosstrain.models.weights import Tensors, write_weights
from crosstrain.results.records import Record, Usage

POLL_S = 0.05


class Score(Record):
    loss: float
    accuracy: float


@dataclass(frozen=True)
class EvaluatorQueue:
    folder: Path

    def _has(self, name: str) -> bool:
        # Listing the folder, unlike asking for a name, makes NFS look at the server again.
        return name in os.listdir(self.folder)  # noqa: PTH208

    def _wait_for(self, name: str) -> None:
        while not self._has(name):
            time.sleep(POLL_S)

    def submit(self, weights: Tensors) -> None:
        """One set at a time: the last one's score must have been collected."""
        write_weights(self.folder / "unscored", weights)

    def submitted(self) -> Tensors | None:
        return load_file(self.folder / "unscored") if self._has("unscored") else None

    def answer(self, score: Score) -> None:
        (self.folder / "unscored").unlink()
        write_atomically(self.folder / "score", score.model_dump_json(), durable=False)

    @property
    def has_score(self) -> bool:
        return self._has("score")

    def collect(self) -> Score:
        self._wait_for("score")
        score = Score.model_validate_json((self.folder / "score").read_bytes())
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
