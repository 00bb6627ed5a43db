"""summary.json. DVC shows mappings and passes over lists, so all that is not a metric is a list."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.comparisons import Comparison, Finding
from crosstrain.report.analysis.groups import Group
from crosstrain.report.analysis.sweeps import Ranking, Scaling
from crosstrain.report.render.verdict import Sentence
from crosstrain.results.records import FORMAT_VERSION
from crosstrain.statistics import Estimate


def summary_json(analysis: Analysis, verdict: Sequence[Sentence], warnings: Sequence[str]) -> str:
    experiments: dict[str, dict[str, Any]] = {}
    for group in analysis.groups:
        experiments.setdefault(group.experiment, {})[group.variant] = _group(group)
    summary = {
        "format_version": FORMAT_VERSION,
        "verdict": list(map(str, verdict)),
        "warnings": warnings,
        "experiments": experiments,
        "comparisons": list(map(_comparison, analysis.comparisons)),
        "sweeps": list(map(_ranking, analysis.rankings)),
        "scaling": list(map(_scaling, analysis.scalings)),
    }
    return json.dumps(summary, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def _group(group: Group) -> dict[str, Any]:
    return {
        **asdict(group.conditions),
        "runs": len(group.runs),
        "diverged": group.diverged,
        "notes": group.notes,
        **{
            name: _estimate(estimate) | {"seeds": list(group.by_seed(name))}
            for name, estimate in group.estimates.items()
        },
    }


def _comparison(comparison: Comparison) -> dict[str, Any]:
    return {
        "between": comparison.kind,
        "first": comparison.names[0],
        "second": comparison.names[1],
        "experiments": list(dict.fromkeys(g.experiment for pair in comparison.pairs for g in pair)),
        "frameworks": list(dict.fromkeys(group.variant for group in comparison.pairs[0])),
        "speed_ratio": comparison.speed and _finding(comparison.speed),
        f"{comparison.metric.name}_difference": comparison.score and _finding(comparison.score),
        "notes": comparison.notes,
    }


def _finding(finding: Finding) -> dict[str, Any]:
    p = None if finding.adjusted_p is None else _rounded(finding.adjusted_p)
    return _estimate(finding.estimate) | {
        "n": finding.estimate.n,
        "adjusted_p": p,
        "clear": finding.clear,
    }


def _ranking(ranking: Ranking) -> dict[str, Any]:
    return {
        "sweep": ranking.sweep,
        "framework": ranking.best.framework,
        "ranked_by": ranking.measure,
        "ranking": [place.group.experiment for place in ranking.places],
        "clear": all(place.behind for place in ranking.places[1:]),
    }


def _scaling(scaling: Scaling) -> dict[str, Any]:
    points = [
        {
            "workers": point.group.conditions.workers,
            "speed_up": _estimate(point.speed_up),
            "efficiency": _estimate(point.efficiency),
            "notes": point.group.notes,
        }
        for point in scaling.points
    ]
    return {
        "sweep": scaling.sweep,
        "framework": scaling.baseline.variant,
        "kind": scaling.kind,
        "points": points,
    }


def _estimate(estimate: Estimate) -> dict[str, Any]:
    interval = estimate.interval and [_rounded(end) for end in estimate.interval]
    return {"mean": _rounded(estimate.value), "interval": interval}


def _rounded(value: float) -> float:
    return float(f"{value:.9g}")
