"""summary.json. DVC shows mappings and passes over lists, so all that is not a metric is a list."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from crosstrain.report.groups import Group
from crosstrain.report.statistics import Estimate
from crosstrain.study.records import FORMAT_VERSION


def summary_json(groups: Sequence[Group]) -> str:
    experiments: dict[str, dict[str, Any]] = {}
    for group in groups:
        experiments.setdefault(group.experiment, {})[group.variant] = _group(group)
    summary = {
        "format_version": FORMAT_VERSION,
        "verdict": [],
        "warnings": [],
        "experiments": experiments,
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


def _estimate(estimate: Estimate) -> dict[str, Any]:
    interval = estimate.interval and [_rounded(end) for end in estimate.interval]
    return {"mean": _rounded(estimate.value), "interval": interval}


def _rounded(value: float) -> float:
    return float(f"{value:.9g}")
