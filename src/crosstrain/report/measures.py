"""The figures that are measured for each run, and how a reader sees each of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass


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


def times(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 10 else amount(ratio)


def scientific(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def span(interval: Sequence[float], show: Callable[[float], str]) -> str:
    low, high = map(show, interval)
    return f"{low} to {high}" if show is points else f"{low}–{high}"


@dataclass(frozen=True)
class Measure:
    name: str
    """Its column in runs.csv and its key in summary.json."""
    title: str
    show: Callable[[float], str] = amount
    timed: bool = False
    """A resume, a profiler or a busy machine would distort it."""

    @property
    def highest(self) -> float:
        return 1.0 if self.show is percent else math.inf


TIME_PARTS = {
    "startup_s": "Start-up",
    "warmup_s": "Compile and warm-up",
    "training_s": "Training",
    "input_wait_s": "Input wait",
    "evaluation_s": "Evaluation",
    "checkpoint_s": "Checkpoints",
}

MEASURES = {
    measure.name: measure
    for measure in (
        Measure("accuracy", "Test accuracy (%)", percent),
        Measure("top5", "Top-5 (%)", percent),
        Measure("balanced_accuracy", "Balanced accuracy (%)", percent),
        Measure("test_loss", "Test loss"),
        Measure("val_accuracy", "Validation accuracy (%)", percent),
        Measure("val_loss", "Validation loss"),
        Measure("samples_per_s", "Samples/s", timed=True),
        Measure("train_s", "Training (s)", timed=True),
        Measure("peak_memory_mb", "Peak memory (MB)"),
        Measure("step_median_ms", "Median step (ms)", timed=True),
        Measure("step_p95_ms", "95th-percentile step (ms)", timed=True),
        Measure("gflop_per_s", "GFLOP/s", timed=True),
        Measure("time_to_target_s", "Time to target (s)", timed=True),
        Measure("latency_ms", "Latency at batch 1 (ms)", timed=True),
        Measure("inference_samples_per_s", "Inference samples/s", timed=True),
        Measure("peak_device_memory_mb", "Device memory (MB)"),
        Measure("energy_j", "Energy (J)", timed=True),
        Measure("wall_s", "Wall time (s)", timed=True),
        *(
            Measure(f"wall_{part}", f"{title} (s)", timed=True)
            for part, title in TIME_PARTS.items()
        ),
    )
}
