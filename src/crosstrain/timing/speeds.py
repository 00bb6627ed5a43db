"""From contenders' turns to one speed a launch, which is what intervals are taken over."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from crosstrain.results.timing import Turn, Work

LogSpeeds = Mapping[int, float]
"""Each launch's mean logarithm of samples a second."""
Contrast = Mapping[str, float]
"""Weights for log speeds: 1 and -1 for a ratio, or shares of 1 for a geometric mean."""


def log_speeds(turns: Iterable[Turn], work: Work = "training") -> dict[int, float]:
    """A launch's rounds share its luck, so together they count once."""
    by_launch = defaultdict(list)
    for turn in turns:
        if turn.work == work:
            by_launch[turn.launch].append(math.log(turn.samples / turn.seconds))
    return {launch: math.fsum(logs) / len(logs) for launch, logs in by_launch.items()}


def combined(contrast: Contrast, speeds: Mapping[str, LogSpeeds]) -> dict[int, float]:
    """Apply the contrast within each launch that all of its contenders have."""
    launches = set.intersection(*(set(speeds[key]) for key in contrast))
    return {
        launch: math.fsum(weight * speeds[key][launch] for key, weight in contrast.items())
        for launch in sorted(launches)
    }


def without_drift(logs: LogSpeeds, everyone: Sequence[LogSpeeds]) -> dict[int, float]:
    """Take out what each launch did to all contenders alike, as Cousineau and Morey do."""
    level = {n: math.fsum(each[n] for each in everyone) / len(everyone) for n in logs}
    centre, usual = (math.fsum(each.values()) / len(logs) for each in (logs, level))
    # The level holds a part of this contender's own noise, which must not go with it.
    widening = math.sqrt(len(everyone) / (len(everyone) - 1))
    return {n: centre + widening * (log - centre - level[n] + usual) for n, log in logs.items()}
