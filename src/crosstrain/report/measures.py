"""The figures that are measured for each run, and how a reader sees each of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from crosstrain import statistics
from crosstrain.objectives.metrics import LOSS, Metric
from crosstrain.report.metrics import TEST_LOSS, definition_of
from crosstrain.statistics import Estimate


def percent(fraction: float) -> str:
    return f"{fraction * 100:.2f}"


def amount(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.2e}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def points(difference: float) -> str:
    """A difference between two fractions, in percentage points."""
    text = f"{difference * 100:+.2f}"
    return "0.00" if float(text) == 0 else text.replace("-", "−")


def signed(difference: float) -> str:
    return ("+" if difference > 0 else "") + amount(difference).replace("-", "−")


def times(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 10 else amount(ratio)


def within(margin: float) -> str:
    return f"within {margin * 100:g}%"


def scientific(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def span(interval: Sequence[float], show: Callable[[float], str]) -> str:
    low, high = map(show, interval)
    return f"{low} to {high}" if show in (points, signed) or interval[0] < 0 else f"{low}–{high}"


@dataclass(frozen=True)
class Notation:
    """How a metric's values and differences are written, in text and as Vega's formats."""

    show: Callable[[float], str] = amount
    show_gap: Callable[[float], str] = signed
    gap_unit: str = ""
    axis: str = ",~r"


def notation(metric: Metric) -> Notation:
    return Notation(percent, points, " points", ".2~%") if metric.is_share else Notation()


def capitalised(text: str) -> str:
    """Leave a name such as mAP as it is."""
    return text if text[1:2].isupper() else text[0].upper() + text[1:]


@dataclass(frozen=True)
class Measure:
    name: str
    """The column in runs.csv, and the key in summary.json."""
    title: str
    show: Callable[[float], str] = amount
    timed: bool = False
    """A resume, a profiler or a busy machine would distort it."""
    bounds: tuple[float, float] = (0, math.inf)
    sign: int = -1
    """1 where more is better."""
    is_score: bool = False
    definition: str = ""
    """Tells apart the user's own scores that share a name."""

    def estimate(self, values: Sequence[float]) -> Estimate:
        if self.is_score:
            return statistics.mean(values).within(*self.bounds)
        return statistics.positive_mean(values)


TIME_PARTS = {
    "startup_s": "Start-up",
    "warmup_s": "Warm-up",
    "training_s": "Training",
    "input_wait_s": "Input wait",
    "evaluation_s": "Evaluation",
    "checkpoint_s": "Checkpoints",
}

MEASURES = {
    measure.name: measure
    for measure in (
        Measure("samples_per_s", "Samples/s", timed=True, sign=1),
        Measure("tokens_per_s", "Tokens/s", timed=True, sign=1),
        Measure("train_s", "Training (s)", timed=True),
        Measure("peak_memory_mb", "Peak memory (MB)"),
        Measure("step_median_ms", "Median step (ms)", timed=True),
        Measure("step_p95_ms", "95th-percentile step (ms)", timed=True),
        Measure("gflop_per_s", "GFLOP/s", timed=True, sign=1),
        Measure("time_to_target_s", "Time to target (s)", timed=True),
        Measure("latency_ms", "Latency at batch 1 (ms)", timed=True),
        Measure("inference_samples_per_s", "Inference samples/s", timed=True, sign=1),
        Measure("peak_device_memory_mb", "Device memory (MB)"),
        Measure("energy_j", "Energy of the processors and any GPU (J)", timed=True),
        Measure("gpu_energy_j", "Energy of the GPU alone (J)", timed=True),
        Measure("wall_s", "Wall time (s)", timed=True),
        *(
            Measure(f"wall_{part}", f"{title} (s)", timed=True)
            for part, title in TIME_PARTS.items()
        ),
    )
}


def measure_on(split: str, metric: Metric) -> str:
    return metric.name if split == "test" else f"val_{stem_of(metric)}"


def stem_of(metric: Metric) -> str:
    """Give a metric's name without its split, as steps.csv has it."""
    return LOSS.name if metric.name == TEST_LOSS.name else metric.name


@cache
def measures_of(metrics: tuple[Metric, ...], loss: Metric = TEST_LOSS) -> dict[str, Measure]:
    """Put an objective's scores, of which the first leads, before the figures of every run."""

    def score(name: str, title: str, metric: Metric) -> Measure:
        title = f"{title} (%)" if metric.is_share else title
        how: dict[str, Any] = {"bounds": metric.bounds, "definition": definition_of(metric)}
        return Measure(name, title, notation(metric).show, sign=metric.sign, is_score=True, **how)

    lead, *others = metrics
    scores = (
        score(lead.name, f"Test {lead.title}", lead),
        *(score(each.name, capitalised(each.title), each) for each in others),
        score("test_loss", "Test loss", loss),
        score(measure_on("validation", lead), f"Validation {lead.title}", lead),
        score("val_loss", "Validation loss", loss),
    )
    return {each.name: each for each in scores} | MEASURES
