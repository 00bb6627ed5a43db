"""The tidy table that every estimate is made from: one row for each value that was measured."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

Subject = tuple[str | int, str]
"""An experiment and a framework, or a timing job's position and a contender's key."""


class Measurement(NamedTuple):
    subject: Subject
    replicate: int
    """A run's seed, or a launch of the timing rounds."""
    measure: str
    """A name from `measures_of`. The rounds have a kind of `Work`, as a logarithm of its speed."""
    value: float


class Measurements:
    """One results folder's rows. A value that is unmeasured, unproven or not finite has none."""

    def __init__(self, rows: Iterable[Measurement]) -> None:
        self._index: dict[tuple[Subject, str], dict[int, float]] = defaultdict(dict)
        for row in rows:
            self._index[row.subject, row.measure][row.replicate] = row.value

    def select(self, subject: Subject, measure: str) -> dict[int, float]:
        """Return each replicate's value."""
        return self._index.get((subject, measure), {})
