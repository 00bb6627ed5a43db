"""Estimates from the timing stage's rounds."""

import math
from collections.abc import Iterable

from crosstrain import statistics
from crosstrain.report.measurements import Measurements
from crosstrain.report.runs import Rounds
from crosstrain.statistics import Estimate
from crosstrain.timing.speeds import without_drift
from crosstrain.timing.stopping import STRICTNESS

ROUND_MEASURES = {
    "training": "samples_per_s",
    "latency": "latency_ms",
    "inference": "inference_samples_per_s",
}


def over_launches(logarithms: Iterable[float]) -> Estimate:
    return statistics.mapped(statistics.mean(list(logarithms), strictness=STRICTNESS), math.exp)


def estimate_rounds(table: Measurements, rounds: Rounds, keep_drift: bool) -> dict[str, Estimate]:
    """An interval must keep its machine's drift if it is to be set against other machines."""
    found = {}
    for work, name in ROUND_MEASURES.items():
        if logs := table.select((rounds.job, rounds.timed.key), work):
            rivals = (table.select((rounds.job, e.key), work) for e in rounds.record.contenders)
            if not keep_drift and len(everyone := list(filter(None, rivals))) > 1:
                logs = without_drift(logs, everyone)
            found[name] = over_launches(logs.values())
    if "latency_ms" in found:
        found["latency_ms"] = statistics.mapped(found["latency_ms"], lambda rate: 1000 / rate)
    return found
