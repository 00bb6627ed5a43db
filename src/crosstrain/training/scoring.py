"""Score a network on a split, counting every example once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from crosstrain.backends.api import Network, share_of
from crosstrain.backends.base import Backend
from crosstrain.data.prepared import Examples
from crosstrain.graph.graph import LABELS
from crosstrain.objectives.objective import Objective, WholeSplit
from crosstrain.training.batches import Transform, ahead


@dataclass(frozen=True)
class Scorer:
    backend: Backend
    network: Network
    objective: Objective
    transform: Transform
    batch_size: int

    def judge(
        self, examples: Examples, stop: Callable[[], bool] = lambda: False
    ) -> np.ndarray | None:
        """Return the objective's row for each example, or None if any worker was told to stop."""
        group = self.backend.process_group
        share = share_of(len(examples), group.rank, group.world_size)
        if self.objective.built_in is not self.objective:
            # The user's own figures depend on the batches, so workers take whole ones.
            own = share_of(-(-len(examples) // self.batch_size), group.rank, group.world_size)
            share = slice(
                own.start * self.batch_size, min(own.stop * self.batch_size, len(examples))
            )
        starts = range(share.start, share.stop, self.batch_size)
        batches = [slice(start, min(start + self.batch_size, share.stop)) for start in starts]
        # The last row carries the wish to stop.
        table = np.zeros((len(examples) + 1, self.objective.judged_columns))
        read = ahead(lambda rows: examples.rows(rows, self.transform), batches)
        for rows, fields in zip(batches, read, strict=True):
            if stop():
                table[-1] = 1
                break
            table[rows] = self.objective.judge(self.network.score(fields), fields)
        table = self.backend.total(table)
        return None if table[-1, 0] else table[:-1]

    def means(
        self, examples: Examples, stop: Callable[[], bool] = lambda: False
    ) -> tuple[float, ...] | None:
        """Return the loss and each metric, before its `of_mean`."""
        if (judged := self.judge(examples, stop)) is None:
            return None
        scores = self.objective.scores(judged, np.asarray(examples.fields.get(LABELS, ())))
        return scores.loss, *(
            scores.value(each.name) if isinstance(each, WholeSplit) else float(column.mean())
            for each, column in zip(self.objective.metrics, judged.T[1:], strict=False)
        )
