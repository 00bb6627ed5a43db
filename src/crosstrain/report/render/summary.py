"""summary.json. DVC shows mappings and passes over lists, so all that is not a metric is a list."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.contrasts import Contrast
from crosstrain.report.analysis.findings import Difference, Ratio
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.report.analysis.scores import Score
from crosstrain.report.analysis.standings import SpeedRanking
from crosstrain.report.analysis.sweeps import Scaling, ScoreRanking
from crosstrain.report.render.table import as_text, footnote_lines
from crosstrain.report.render.tables import overview
from crosstrain.report.render.verdict import Verdict
from crosstrain.report.runs import Source
from crosstrain.results.records import FORMAT_VERSION
from crosstrain.statistics import Estimate

_NAMED_BY = {"frameworks": "variant", "experiments": "experiment", "sources": "source"}


def summary_json(analysis: Analysis, verdict: Verdict, warnings: Sequence[str]) -> str:
    (source,) = analysis.sources
    summary = {
        **opening(analysis, verdict, warnings),
        "experiments": _experiments(analysis.groups),
        "comparisons": list(map(_comparison, analysis.comparisons)),
        "rankings": list(map(_standing, analysis.standings)),
        "sweeps": [_ranking(each) for each in analysis.rankings if each.sweep],
        "scaling": list(map(_scaling, analysis.scalings)),
        **_benchmark(source, analysis.scores),
    }
    return _dumped(summary)


def comparison_json(
    analysis: Analysis, verdict: Verdict, warnings: Sequence[str], gate: dict[str, Any] | None
) -> str:
    sources = [
        {
            "label": source.label,
            "hardware": list(dict.fromkeys(run.record.machine.hardware for run in source.runs)),
            "experiments": _experiments(g for g in analysis.groups if g.source == source.label),
            **_benchmark(source, analysis.scores),
        }
        for source in analysis.sources
    ]
    comparison = {
        **opening(analysis, verdict, warnings),
        "ranking": [each for one in analysis.standings for each in _standing(one)["ranking"]],
        "sources": sources,
        "comparisons": list(map(_comparison, analysis.comparisons)),
        "gate": gate,
    }
    return _dumped(comparison)


def opening(analysis: Analysis, verdict: Verdict, warnings: Sequence[str]) -> dict[str, Any]:
    """Return the keys that are for people, which are all that the terminal prints."""
    table = overview(analysis)
    return {
        "format_version": FORMAT_VERSION,
        "verdict": verdict.sentences,
        "warnings": warnings,
        "overview": as_text(table) if table.rows else [],
        "overview_notes": footnote_lines(table),
    }


def _dumped(value: object) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def _experiments(groups: Iterable[Group]) -> dict[str, dict[str, Any]]:
    experiments = group_by(groups, lambda group: group.experiment).items()
    return {name: {group.variant: _group(group) for group in alike} for name, alike in experiments}


def _benchmark(source: Source, scores: Sequence[Score]) -> dict[str, Any]:
    if source.health is None:
        return {}
    own = {s.group.framework: s for s in scores if s.group.source == source.label}
    return {
        "benchmark": source.index.benchmark,
        "score": {
            name: _estimate(score.estimate)
            | {"parts": {part: _estimate(each) for part, each in score.parts.items()}}
            | {"share": _estimate(score.share)}
            for name, score in own.items()
        },
        "product_gflop_per_s": _rounded(source.health.product_gflop_per_s),
        "health": [each.model_dump() for each in source.health.checks],
    }


def _rounds(group: Group) -> dict[str, Any]:
    figures = {name: _estimate(each) for name, each in group.round_estimates.items()}
    kernels = {kind: _rounded(each) for kind, each in group.step_ms.items()}
    return figures | {"launches": len(group.by_launch()), "step_ms": kernels}


def _group(group: Group) -> dict[str, Any]:
    return {
        **asdict(group.conditions),
        "runs": len(group.runs),
        "diverged": group.diverged,
        "notes": list(map(str, group.notes)),
        **{
            name: _estimate(estimate) | {"seeds": list(group.by_seed(name))}
            for name, estimate in group.estimates.items()
        },
        **({"rounds": _rounds(group)} if group.rounds else {}),
        **({"original": _rounds(group.original)} if group.original else {}),
        **({"stock": _rounds(group.stock)} if group.stock and group.stock.is_twin else {}),
    }


def _comparison(comparison: Contrast) -> dict[str, Any]:
    speed, apart = comparison.speed, comparison.disagreement
    stock = comparison.stock and comparison.stock.speed
    name = "framework" if comparison.kind == "frameworks" else _NAMED_BY[comparison.kind]
    return {
        "between": comparison.kind,
        "first": getattr(comparison.first, name),
        "second": getattr(comparison.second, name),
        "experiments": list(dict.fromkeys(g.experiment for pair in comparison.pairs for g in pair)),
        "frameworks": list(dict.fromkeys(group.variant for group in comparison.pairs[0])),
        "speed_ratio": speed and _ratio(speed),
        "stock_speed_ratio": stock and _ratio(stock),
        "basis": speed and speed.basis,
        "outcome": speed and speed.outcome,
        f"{comparison.metric.name}_difference": comparison.score and _difference(comparison.score),
        "disagreement": apart and {"examples": _rounded(apart.examples), "among": apart.among},
        "notes": list(map(str, comparison.notes)),
    }


def _ratio(ratio: Ratio) -> dict[str, Any]:
    judgement = {"basis": ratio.basis, "outcome": ratio.outcome, "margin": ratio.margin}
    return _difference(ratio) | judgement | {"reason": ratio.reason and str(ratio.reason)}


def _standing(standing: SpeedRanking) -> dict[str, Any]:
    return {
        "between": standing.kind,
        "preset": standing.preset,
        "experiments": list(dict.fromkeys(group.experiment for group in standing.groups)),
        "frameworks": list(dict.fromkeys(group.variant for group in standing.groups)),
        "ranking": [
            {
                "rank": entry.rank,
                "name": getattr(entry.groups[0], _NAMED_BY[standing.kind]),
                "speed_ratio": entry.over_slowest and _ratio(entry.over_slowest),
            }
            for entry in standing.entries
        ],
    }


def _difference(difference: Difference) -> dict[str, Any]:
    p = None if difference.adjusted_p is None else _rounded(difference.adjusted_p)
    test = {"n": difference.estimate.n, "adjusted_p": p, "clear": difference.clear}
    return _estimate(difference.estimate) | test


def _ranking(ranking: ScoreRanking) -> dict[str, Any]:
    return {
        "sweep": ranking.sweep,
        "framework": ranking.best.framework,
        "ranked_by": ranking.measure if ranking.is_ranked else None,
        "ranking": [group.experiment for group in ranking.groups if ranking.is_ranked],
        "clear": all(ranking.behind.values()),
    }


def _scaling(scaling: Scaling) -> dict[str, Any]:
    points = [
        {
            "workers": group.conditions.workers,
            "speed_up": _estimate(ratio.estimate),
            "efficiency": _estimate(scaling.efficiency(group)),
            "basis": ratio.basis if group is not scaling.baseline else None,
            "notes": list(map(str, group.notes)),
        }
        for group, ratio in scaling.speed_ups.items()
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
