"""The report's figures, as Vega-Lite specifications.

A user's name only ever appears as a parameter's value. Scales and expressions see its position, so
no name can be read as a field or as code.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.sweeps import Scaling, ScoreRanking
from crosstrain.report.measures import capitalised, notation
from crosstrain.statistics import Estimate
from crosstrain.study.sweeps import value_label
from crosstrain.wording import listed

Spec = dict[str, Any]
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
    """The page shows it as a caption. No figure holds it, since a paper has its own."""
    spec: Spec


def palette(groups: Iterable[Group]) -> dict[str, str]:
    names = gather(groups, lambda group: group.contender)
    return {name: PALETTE[position % len(PALETTE)] for position, name in enumerate(names)}


def layered(columns: Sequence[str], rows: Iterable[Sequence[float | None]], **parts: Any) -> Spec:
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


@dataclass(frozen=True)
class _Rows:
    """A heading for each experiment, then its groups. A name beside a bar would not fit a phone."""

    of_group: Mapping[Group, int]
    headings: Mapping[int, str]

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "_Rows":
        of_group: dict[Group, int] = {}
        headings: dict[int, str] = {}
        for experiment, alike in gather(groups, lambda group: group.experiment_title).items():
            cached = " (cached features)" if alike[0].cached_features else ""
            headings[len(of_group) + len(headings)] = experiment + cached
            for group in alike:
                of_group[group] = len(of_group) + len(headings)
        return cls(of_group, headings)

    def frame(
        self, marked: Collection[Group], layers: Sequence[Spec], **names: Sequence[str]
    ) -> Spec:
        count = len(self.of_group) + len(self.headings)
        ticks, titles = [""] * count, [self.headings.get(row, "") for row in range(count)]
        for group, row in self.of_group.items():
            ticks[row] = group.contender + (" †" if group in marked else "")
        axis = {"labelExpr": "ticks[datum.value]", "ticks": False, "domain": False, "title": None}
        y = {"field": "row", "type": "ordinal", "scale": {"domain": list(range(count))}}
        style = {"align": "left", "x": 2, "dy": 2, "color": _INK, "fontWeight": 600}
        heading = {
            "data": {"values": [{"row": row} for row in self.headings]},
            "transform": [{"calculate": "titles[datum.row]", "as": "name"}],
            "mark": {"type": "text", "limit": {"expr": "width"}, **style},
            "encoding": {"text": {"field": "name"}},
        }
        return {
            "names": {"ticks": ticks, "titles": titles, **names},
            "height": count * _ROW_HEIGHT,
            "encoding": {"y": y | {"axis": axis | {"labelLimit": 160}}},
            "layer": [*layers, heading],
        }


def _whiskers(along: str, **more: Any) -> Spec:
    """The chart must have the fields `low` and `high`."""
    encoding = {along: {"field": "low", "type": "quantitative"}, f"{along}2": {"field": "high"}}
    mark = {"type": "rule", "strokeWidth": 1.3, "clip": True, **more}
    return {"transform": only("isValid(datum.low)"), "mark": mark, "encoding": encoding}


def speed_chart(groups: Sequence[Group], colours: Mapping[str, str]) -> Chart | None:
    """It shows the rounds' speed where there are any, with each experiment's fastest first."""
    speeds = {group: group.speed for group in groups if group.speed}
    if not speeds:
        return None
    alike = gather(speeds, lambda group: group.experiment_title).values()
    rows = _Rows.of([g for each in alike for g in sorted(each, key=lambda g: -speeds[g].value)])
    marked = [group for group in speeds if group.timing_marks and not group.measured]
    marks = listed(mark for group in marked for mark in group.timing_marks)
    title = "Samples a second" + (f" († {marks} runs)" if marks else "")
    series, labels = [Series(*each) for each in colours.items()], list(colours)
    data = [(row, labels.index(g.contender), *ends(speeds[g])) for g, row in rows.of_group.items()]
    x = number("value", title, axis={"tickCount": 5, "format": ",~r"})
    encoding = {"x": x, "color": by_series(series) | {"legend": None}}
    layers: list[Spec] = [{"mark": {"type": "bar", "height": 13}, "encoding": encoding}]
    if any(row[3] is not None for row in data):
        layers.append(_whiskers("x", color=_INK))
    spec = layered(("row", "series", "value", "low", "high"), data, **rows.frame(marked, layers))
    return Chart("throughput", "Training speed", spec)


def score_chart(
    metric: Metric, groups: Sequence[Group], colours: Mapping[str, str]
) -> Chart | None:
    """Draw each seed as a ring and their mean as a dot, since differences are small."""
    groups = [group for group in groups if metric.name in group.estimates]
    if not groups:
        return None
    rows, title = _Rows.of(groups), f"Test {metric.title}"
    series, labels = [Series(*each) for each in colours.items()], list(colours)
    data: list[tuple[float | None, ...]] = []
    for group, row in rows.of_group.items():
        place, estimate = (row, labels.index(group.contender)), group.estimates[metric.name]
        data.append((*place, 0, *ends(estimate)))
        data += [(*place, 1, each, None, None) for each in group.by_seed(metric.name).values()]
    axis = {"tickCount": 5, "format": notation(metric).axis}
    scale: Spec = {"zero": False, "padding": 12}
    low, high = (end(x for row in data for x in row[3:] if x is not None) for end in (min, max))
    if high - low < 0.002 * high:
        # Left to fill the axis, rounding would look like a difference.
        scale["domain"] = [0.999 * low, 1.001 * high]
    x = number("value", title, axis=axis, scale=scale)
    encoding = {"x": x, "color": by_series(series) | {"legend": None}}
    layers = [_whiskers("x", color=_INK)] if any(row[4] is not None for row in data) else []
    layers += [
        {"transform": only(condition), "mark": mark, "encoding": encoding}
        for condition, mark in (
            ("datum.seed", {"type": "point", "size": 30, "strokeWidth": 1.2, "opacity": 1}),
            ("!datum.seed", {"type": "circle", "size": 90, "opacity": 1}),
        )
    ]
    spec = layered(
        ("row", "series", "seed", "value", "low", "high"), data, **rows.frame((), layers)
    )
    return Chart(metric.name, f"{title}: the mean, and each seed as a ring", spec)


def stacked_chart(
    name: str,
    title: str,
    unit: str,
    parts: Mapping[Group, Mapping[str, float]],
    order: Sequence[str],
) -> Chart | None:
    """Draw a bar for each group, made of its parts. A part keeps its colour in any report."""
    if not parts:
        return None
    rows, used = _Rows.of(list(parts)), {part for each in parts.values() for part in each}
    series = [Series(*each) for each in zip(order, _PART_COLOURS, strict=False) if each[0] in used]
    data = [
        (row, position, parts[group].get(each.label, 0))
        for group, row in rows.of_group.items()
        for position, each in enumerate(series)
    ]
    x = number("value", axis={"tickCount": 6, "title": unit})
    encoding = {"x": x, "color": by_series(series), "order": {"field": "series"}}
    bars = {"mark": {"type": "bar", "height": 13}, "encoding": encoding}
    frame = rows.frame((), [bars], labels=[capitalised(each.label) for each in series])
    return Chart(name, title, layered(("row", "series", "value"), data, **frame))


def sweep_chart(
    name: str, key: str, rankings: Sequence[ScoreRanking], colours: Mapping[str, str]
) -> Chart:
    """Every setting's score against one swept key."""
    measure, metric = rankings[0].measure, rankings[0].best.metric
    groups = [
        place.group
        for ranking in rankings
        for place in ranking.places
        if key in place.group.record.config.swept and measure in place.group.estimates
    ]
    swept = [group.record.config.swept[key] for group in groups]
    numeric = all(isinstance(value, int | float) for value in swept)
    ticks = list(dict.fromkeys(map(value_label, sorted(swept, key=None if numeric else str))))
    labels = [label for label in colours if any(group.contender == label for group in groups)]
    series = tuple(Series(label, colours[label]) for label in labels)
    by_tick = gather(zip(groups, swept, strict=True), lambda each: value_label(each[1]))
    data = []
    for tick, alike in by_tick.items():
        # Settings that share this key's value stand side by side, so each interval shows.
        for position, (group, _) in enumerate(alike):
            across = ticks.index(tick) + 0.7 * ((position + 0.5) / len(alike) - 0.5)
            data.append((labels.index(group.contender), across, *ends(group.estimates[measure])))
    score, written = capitalised(f"{rankings[0].split} {metric.title}"), notation(metric)
    axis = {"values": list(range(len(ticks))), "labelExpr": "ticks[datum.value]", "grid": False}
    axis |= {
        "labelOverlap": True,
        "labelLimit": 90,
        "labelFlush": False,
        "title": {"expr": "key[0]"},
    }
    x = number("across", axis=axis, scale={"domain": [-0.5, len(ticks) - 0.5], "nice": False})
    y = number("value", score, scale={"zero": False, "padding": 8}, axis={"format": written.axis})
    layers = [_whiskers("y")] if any(row[3] is not None for row in data) else []
    layers.append({"mark": {"type": "circle", "size": 45, "opacity": 1}, "encoding": {"y": y}})
    colour = by_series(series) | ({"legend": None} if len(series) == 1 else {})
    spec = layered(
        ("series", "across", "value", "low", "high"),
        data,
        names={"ticks": ticks, "labels": labels, "key": [key]},
        height=200,
        encoding={"x": x, "color": colour},
        layer=layers,
    )
    return Chart(name, f"{score} by {key}", spec)


def scaling_chart(scalings: Sequence[Scaling]) -> Chart | None:
    scalings = scalings[: len(PALETTE) - 1]
    if not scalings:
        return None
    series = [
        Series(f"{each.sweep} · {each.baseline.contender} ({each.kind})", colour)
        for each, colour in zip(scalings, PALETTE, strict=False)
    ]
    data: list[tuple[float | None, ...]] = [
        (position, point.group.conditions.workers, *ends(point.speed_up))
        for position, scaling in enumerate(scalings)
        for point in scaling.points
    ]
    workers = sorted({point.group.conditions.workers for s in scalings for point in s.points})
    if len({scaling.baseline.conditions.workers for scaling in scalings}) == 1:
        data += [(len(series), count, count / workers[0], None, None) for count in workers]
        series.append(Series("ideal", PALETTE[-1], DASHES[1]))
    x = number("workers", "Workers", axis={"values": workers, "format": "d"})
    y, dashes = number("value", "Speed-up"), by_series(series, style="dash")
    layers: list[Spec] = [
        {"mark": "line", "encoding": {"y": y, "strokeDash": dashes}},
        {"mark": {"type": "circle", "size": 60, "opacity": 1}, "encoding": {"y": y}},
    ]
    if any(row[3] is not None for row in data):
        layers.append(_whiskers("y"))
    spec = layered(
        ("series", "workers", "value", "low", "high"),
        data,
        names={"labels": [each.label for each in series]},
        height=260,
        encoding={"x": x | {"scale": {"zero": False, "padding": 12}}, "color": by_series(series)},
        layer=layers,
    )
    return Chart("scaling", "Speed-up over the fewest workers", spec)
