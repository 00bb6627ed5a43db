"""Judge the readings of a health check's workers."""

import math
import statistics
from collections.abc import Mapping, Sequence

from crosstrain.results.timing import Check
from crosstrain.timing.stress import Readings
from crosstrain.wording import listed

TOLERANCE = 1e-4
LEAST_HELD, LEAST_ALIKE = 0.85, 0.9


def check_arithmetic(
    readings: Mapping[str, Readings], answers: Mapping[str, Sequence[float]]
) -> Check:
    errors = {
        f"{workload} in {who}": max(
            # A loss that is not a number must not pass for a small error.
            math.inf if math.isnan(got) else abs(got / wanted - 1)
            for got, wanted in zip(losses, answers[workload], strict=True)
        )
        for who, each in readings.items()
        for workload, losses in each.losses.items()
    }
    wrong = [name for name, error in errors.items() if error > TOLERANCE]
    worst = max(errors.values())
    detail = f"the largest error against the stored float64 losses is {worst:.1g}"
    detail += f", and {TOLERANCE:g} is allowed" + (f": see {listed(wrong)}" if wrong else "")
    return Check(check="arithmetic", ok=not wrong, detail=detail)


def check_rerun(first: Mapping[str, Readings], second: Mapping[str, Readings]) -> Check:
    differing = [who for who in first if first[who].digest != second[who].digest]
    detail = f"a second process trained other bytes in {listed(differing)}"
    same = "a second process trained the same bytes in every framework"
    return Check(check="rerun", ok=not differing, detail=detail if differing else same)


def check_load(readings: Mapping[str, Readings], seconds: float) -> Check:
    """Heat lowers even the best speed, while a passing neighbour leaves that alone."""

    def held(speeds: Sequence[float]) -> float:
        part = max(1, len(speeds) // 4)
        return max(speeds[-part:]) / max(speeds[:part])

    least, who = min((held(each.speeds), who) for who, each in readings.items())
    detail = f"after {seconds:g} s of load, {who} ran at {least:.0%} of its first speed"
    detail += f", and {LEAST_HELD:.0%} is needed"
    return Check(check="sustained speed", ok=least >= LEAST_HELD, detail=detail)


def check_alike(readings: Mapping[str, Readings]) -> Check:
    speeds = {who: statistics.median(each.speeds) for who, each in readings.items()}
    slowest, fastest = min(speeds, key=speeds.__getitem__), max(speeds, key=speeds.__getitem__)
    share = speeds[slowest] / speeds[fastest]
    detail = (
        f"{slowest} ran at {share:.0%} of the speed of {fastest}, and {LEAST_ALIKE:.0%} is needed"
    )
    return Check(check="GPUs alike", ok=share >= LEAST_ALIKE, detail=detail)
