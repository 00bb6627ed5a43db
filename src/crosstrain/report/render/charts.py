"""The report's figures, as Vega-Lite specifications.

A user's name only ever appears as a parameter's value. Scales and expressions see its position, so
no name can be read as a field or as code.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.report.analysis.sweeps import Scaling, ScoreRanking
from crosstrain.report.measures import capitalised, notation
from crosstrain.statistics import Estimate
from crosstrain.study.sweeps import value_label
from crosstrain.wording import listed

Spec = dict[str, Any]
Row = Sequence[float | None]
# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
DASHES = ((1, 0), (6, 3), (2, 2), (8, 2, 2, 2))
_PART_COLOURS = (
    "#332288",
    "#88ccee",
    "#117733",
    "#ddcc77",
    "#882255",
    "#cc6677",
    "#44aa99",
    "#cccccc",
)
_INK = "#1c2430"
_BAR: Spec = {"type": "bar", "height": 13}
_DOT: Spec = {"type": "circle", "opacity": 1}
_ROW_HEIGHT, _SHORT_LABEL = 19, 22


@dataclass(frozen=True)
class Series:
    label: str
    colour: str
    dash: tuple[int, ...] = DASHES[0]


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    """The page's caption, which stays out of the figure since a paper has its own."""
    spec: Spec


def numbered(charts: Iterable[Chart]) -> list[Chart]:
    """Keep the charts of two metrics with one name apart."""
    alike = group_by(charts, lambda chart: chart.name).values()
    return [
        replace(chart, name=f"{chart.name}-{number}") if number > 1 else chart
        for each in alike
        for number, chart in enumerate(each, 1)
    ]


def palette(groups: Iterable[Group]) -> dict[str, str]:
    names = group_by(groups, lambda group: group.contender)
    return {name: PALETTE[position % len(PALETTE)] for position, name in enumerate(names)}


def layered(columns: Sequence[str], rows: Iterable[Row], **parts: Any) -> Spec:
    """`names` maps each parameter to its list. The data is CSV: a third the size of JSON."""
    lines = [",".join(columns), *(",".join(map(_number, row)) for row in rows)]
    parse = dict.fromkeys(columns, "number")
    names = parts.pop("names", {})
    return {
        "data": {"values": "\n".join(lines), "format": {"type": "csv", "parse": parse}},
        "params": [{"name": name, "value": list(value)} for name, value in names.items()],
        **parts,
    }


def _number(value: float | None) -> str:
    return f"{value:.7g}" if value is not None and math.isfinite(value) else ""


def number(field: str, title: str | None = None, **more: Any) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, **more}


def by_series(series: Sequence[Series], field: str = "series", style: str = "colour") -> Spec:
    """The chart must have the parameter `labels`."""
    scale = {"domain": list(range(len(series))), "range": [getattr(s, style) for s in series]}
    legend: Spec = {"labelExpr": "labels[datum.value]", "title": None}
    if max(len(each.label) for each in series) <= _SHORT_LABEL:
        legend |= {"columns": 2}
    if len({each.dash for each in series}) > 1:
        legend |= {"symbolType": "stroke", "symbolSize": 500, "symbolStrokeWidth": 2}
    return {"field": field, "type": "nominal", "scale": scale, "legend": legend}


def ends(estimate: Estimate) -> tuple[float, float | None, float | None]:
    """An interval from two values would only flatten the rest of a chart."""
    low, high = estimate.interval if estimate.interval and estimate.n > 2 else (None, None)
    return estimate.value, low, high


def only(condition: str) -> list[Spec]:
    return [{"filter": condition}]


def _whiskers(along: str, data: Iterable[Row], **style: Any) -> list[Spec]:
    """Draw the intervals, if there are any. Each row ends in its `low` and its `high`."""
    encoding = {along: {"field": "low", "type": "quantitative"}, f"{along}2": {"field": "high"}}
    mark = {"type": "rule", "strokeWidth": 1.3, "clip": True, **style}
    layer = {"transform": only("isValid(datum.low)"), "mark": mark, "encoding": encoding}
    return [layer] if any(row[-1] is not None for row in data) else []


def _row_chart(
    columns: Sequence[str],
    data: Mapping[Group, Sequence[Row]],
    layers: Sequence[Spec],
    marked: Collection[Group] = (),
    **names: Sequence[str],
) -> Spec:
    """A heading for each experiment, then its groups. A name beside a bar would not fit a phone."""
    ticks, titles, rows = list[str](), list[str](), list[Row]()
    for experiment, alike in group_by(data, lambda group: group.experiment_title).items():
        ticks.append("")
        titles.append(experiment + (" (cached features)" if alike[0].cached_features else ""))
        for group in alike:
            rows += [(len(ticks), *row) for row in data[group]]
            ticks.append(group.contender + (" †" if group in marked else ""))
            titles.append("")
    axis = {"labelExpr": "ticks[datum.value]", "ticks": False, "domain": False, "title": None}
    y = {"field": "row", "type": "ordinal", "scale": {"domain": list(range(len(ticks)))}}
    style = {"align": "left", "x": 2, "dy": 2, "color": _INK, "fontWeight": 600}
    heading = {
        "data": {"values": [{"row": row} for row, tick in enumerate(ticks) if not tick]},
        "transform": [{"calculate": "titles[datum.row]", "as": "name"}],
        "mark": {"type": "text", "limit": {"expr": "width"}, **style},
        "encoding": {"text": {"field": "name"}},
    }
    return layered(
        ("row", *columns),
        rows,
        names={"ticks": ticks, "titles": titles, **names},
        height=len(ticks) * _ROW_HEIGHT,
        encoding={"y": y | {"axis": axis | {"labelLimit": 160}}},
        layer=[*layers, heading],
    )


def _by_contender(colours: Mapping[str, str]) -> Spec:
    return by_series([Series(*each) for each in colours.items()]) | {"legend": None}


def speed_chart(groups: Sequence[Group], colours: Mapping[str, str]) -> Chart | None:
    """Draw the rounds' speed where there are any, with each experiment's fastest first."""
    speeds = {group: group.speed for group in groups if group.speed}
    if not speeds:
        return None
    data = {
        group: [(list(colours).index(group.contender), *ends(speeds[group]))]
        for alike in group_by(speeds, lambda group: group.experiment_title).values()
        for group in sorted(alike, key=lambda group: -speeds[group].value)
    }
    marked = [group for group in speeds if group.timing_marks and not group.rounds]
    marks = listed(mark for group in marked for mark in group.timing_marks)
    title = "Samples a second" + (f" († {marks} runs)" if marks else "")
    x = number("value", title, axis={"tickCount": 5, "format": ",~r"})
    bars = {"mark": _BAR, "encoding": {"x": x, "color": _by_contender(colours)}}
    layers = [bars, *_whiskers("x", map(ends, speeds.values()), color=_INK)]
    spec = _row_chart(("series", "value", "low", "high"), data, layers, marked)
    return Chart("throughput", "Training speed", spec)


def score_chart(metric: Metric, groups: Sequence[Group], colours: Mapping[str, str]) -> Chart:
    """Draw each seed as a ring and their mean as a dot, since differences are small."""
    data: dict[Group, list[Row]] = {}
    for group in groups:
        series, seeds = list(colours).index(group.contender), group.by_seed(metric.name).values()
        data[group] = [(series, 0, *ends(group.estimates[metric.name]))]
        data[group] += [(series, 1, each, None, None) for each in seeds]
    rows, title = [row for each in data.values() for row in each], f"Test {metric.title}"
    scale: Spec = {"zero": False, "padding": 12}
    low, high = (end(x for row in rows for x in row[2:] if x is not None) for end in (min, max))
    if high - low < 0.002 * abs(high):
        # Left to fill the axis, rounding would look like a difference.
        scale["domain"] = [low - 0.001 * abs(low), high + 0.001 * abs(high)]
    x = number("value", title, axis={"tickCount": 5, "format": notation(metric).axis}, scale=scale)
    encoding = {"x": x, "color": _by_contender(colours)}
    ring = {"type": "point", "size": 30, "strokeWidth": 1.2, "opacity": 1}
    layers = [
        *_whiskers("x", rows, color=_INK),
        {"transform": only("datum.seed"), "mark": ring, "encoding": encoding},
        {"transform": only("!datum.seed"), "mark": _DOT | {"size": 90}, "encoding": encoding},
    ]
    spec = _row_chart(("series", "seed", "value", "low", "high"), data, layers)
    return Chart(metric.name, f"{title}: the mean, and each seed as a ring", spec)


def stacked_chart(
    name: str, title: str, unit: str, parts: Mapping[Group, dict[str, float]], order: Iterable[str]
) -> Chart | None:
    """Draw a bar for each group, made of its parts. A part keeps its colour in any report."""
    if not parts:
        return None
    used = {part for each in parts.values() for part in each}
    series = [Series(*each) for each in zip(order, _PART_COLOURS, strict=False) if each[0] in used]
    data = {g: list(enumerate(parts[g].get(each.label, 0) for each in series)) for g in parts}
    x = number("value", axis={"tickCount": 6, "title": unit})
    encoding = {"x": x, "color": by_series(series), "order": {"field": "series"}}
    bars, labels = {"mark": _BAR, "encoding": encoding}, [capitalised(e.label) for e in series]
    return Chart(name, title, _row_chart(("series", "value"), data, [bars], labels=labels))


def sweep_charts(
    sweep: int, rankings: Sequence[ScoreRanking], colours: Mapping[str, str]
) -> Iterator[Chart]:
    """Draw every setting's score against each swept key."""
    measure, metric = rankings[0].measure, rankings[0].best.metric
    groups = [
        group for ranking in rankings for group in ranking.groups if measure in group.estimates
    ]
    score = capitalised(f"{rankings[0].split} {metric.title}")
    y = number("value", score, scale={"zero": False, "padding": 8})
    y["axis"] = {"format": notation(metric).axis}
    for n, key in enumerate(sorted({key for g in groups for key in g.record.config.swept}), 1):
        scored = (group for group in groups if key in group.record.config.swept)
        swept = {group: group.record.config.swept[key] for group in scored}
        order = None if all(isinstance(each, int | float) for each in swept.values()) else str
        ticks = list(dict.fromkeys(map(value_label, sorted(swept.values(), key=order))))
        labels = [label for label in colours if any(group.contender == label for group in swept)]
        data = []
        for tick, alike in group_by(swept.items(), lambda each: value_label(each[1])).items():
            # Settings that share this key's value stand side by side, so each interval shows.
            for position, (g, _) in enumerate(alike):
                across = ticks.index(tick) + 0.7 * ((position + 0.5) / len(alike) - 0.5)
                data.append((labels.index(g.contender), across, *ends(g.estimates[measure])))
        axis = {"values": list(range(len(ticks))), "grid": False, "title": {"expr": "key[0]"}}
        axis |= {"labelExpr": "ticks[datum.value]", "labelLimit": 90}
        axis |= {"labelOverlap": True, "labelFlush": False}
        x = number("across", axis=axis, scale={"domain": [-0.5, len(ticks) - 0.5], "nice": False})
        colour = by_series([Series(label, colours[label]) for label in labels])
        spec = layered(
            ("series", "across", "value", "low", "high"),
            data,
            names={"ticks": ticks, "labels": labels, "key": [key]},
            height=200,
            encoding={"x": x, "color": colour | ({"legend": None} if len(labels) == 1 else {})},
            layer=[*_whiskers("y", data), {"mark": _DOT | {"size": 45}, "encoding": {"y": y}}],
        )
        yield Chart(f"sweep-{sweep}-{n}", f"{score} by {key}", spec)


def scaling_chart(scalings: Sequence[Scaling]) -> Chart | None:
    scalings = scalings[: len(PALETTE) - 1]
    if not scalings:
        return None
    series = [
        Series(f"{each.sweep} · {each.baseline.contender} ({each.kind})", colour)
        for each, colour in zip(scalings, PALETTE, strict=False)
    ]
    data: list[Row] = [
        (position, group.conditions.workers, *ends(ratio.estimate))
        for position, scaling in enumerate(scalings)
        for group, ratio in scaling.speed_ups.items()
    ]
    workers = sorted({group.conditions.workers for s in scalings for group in s.speed_ups})
    if len({scaling.baseline.conditions.workers for scaling in scalings}) == 1:
        data += [(len(series), count, count / workers[0], None, None) for count in workers]
        series.append(Series("ideal", PALETTE[-1], DASHES[1]))
    x = number("workers", "Workers", axis={"values": workers, "format": "d"})
    y, dashes = number("value", "Speed-up"), by_series(series, style="dash")
    layers: list[Spec] = [
        {"mark": "line", "encoding": {"y": y, "strokeDash": dashes}},
        {"mark": _DOT | {"size": 60}, "encoding": {"y": y}},
        *_whiskers("y", data),
    ]
    spec = layered(
        ("series", "workers", "value", "low", "high"),
        data,
        names={"labels": [each.label for each in series]},
        height=260,
        encoding={"x": x | {"scale": {"zero": False, "padding": 12}}, "color": by_series(series)},
        layer=layers,
    )
    return Chart("scaling", "Speed-up over the fewest workers", spec)
