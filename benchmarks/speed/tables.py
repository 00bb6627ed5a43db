"""The measurements as Markdown tables."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from crosstrain.report.analysis.measured import over_launches


def table(title: str, columns: Iterable[str], rows: dict[str, list[str]]) -> str:
    header = ["", *columns]
    lines = [header, ["---"] * len(header), *([name, *cells] for name, cells in rows.items())]
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def ratio(logarithms: dict[int, float]) -> str:
    """Give the geometric mean over launches, with the longer arm of its 95% interval."""
    estimate = over_launches(logarithms.values())
    return f"{estimate.value:.2f} ±{estimate.interval[1] / estimate.value - 1:.0%}"


def geometric_mean(ratios: Sequence[dict[int, float]]) -> str:
    return f"**{math.exp(fmean(fmean(each.values()) for each in ratios)):.2f}**" if ratios else ""
