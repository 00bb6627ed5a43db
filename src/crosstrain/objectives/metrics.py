"""What a score means. The terminal's summary reads this, so it imports no numeric library."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A sum over examples, divided by their count, and then given to `of_mean`."""

    name: str
    title: str
    higher_is_better: bool
    bounds: tuple[float, float] = (0, math.inf)
    is_share: bool = False
    """A share of the examples is shown in percent, and a difference between two in points."""
    comparative: str = "better"
    """The word that completes the sentence "A is ... than B"."""
    heading: str = ""
    """`crosstrain evaluate` prints this in place of the title."""
    of_mean: Callable[[float], float] = float
    with_loss: bool = False
    """Whether the report shows the loss beside the metric, as its literature does."""

    @property
    def sign(self) -> int:
        """A change multiplied by this is positive when it is a gain."""
        return 1 if self.higher_is_better else -1

    def resolution(self, examples: int) -> float:
        """Return the smallest step that a score over this many examples can take."""
        return 1 / max(examples, 1) if self.is_share else 0.0


def _share(name: str, title: str, heading: str) -> Metric:
    return Metric(name, title, True, (0, 1), True, "more accurate", heading)


LOSS = Metric("loss", "loss", higher_is_better=False)
PERPLEXITY = Metric(
    "perplexity",
    "perplexity",
    higher_is_better=False,
    of_mean=lambda loss: math.inf if loss > 700 else math.exp(loss),
    with_loss=True,
)
RMSE = Metric("rmse", "RMSE", higher_is_better=False, of_mean=math.sqrt)
MAE = Metric("mae", "MAE", higher_is_better=False)
SHARES = (
    _share("accuracy", "accuracy", "top-1"),
    _share("top5", "top-5", "top-5"),
    _share("balanced_accuracy", "balanced accuracy", "balanced"),
)
"""runs.csv has their columns in any study, and the terminal knows them by name."""
