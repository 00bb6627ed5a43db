"""The report's figures, as Vega-Lite specifications.

A user's name only ever appears as a parameter's value. Scales and expressions see its position, so
no name can be read as a field or as code.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.sweeps import Ranking, Scaling
from crosstrain.report.measures import TIME_PARTS, capitalised, notation
from crosstrain.statistics import Estimate
from crosstrain.study.sweeps import value_label

Spec = dict[str, Any]
# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
DASHES = ((1, 0), (6, 3), (2, 2), (8, 2, 2, 2))
_TIME_COLOURS = ("#bbbbbb", "#cc79a7", "#009e73", "#d55e00", "#56b4e9", "#000000")
_INK = "#1c2430"
_ROW_HEIGHT = 19


@dataclass(frozen=True)
class Series:
    label: str
    colour: str
    dash: tuple[int, ...] = DASHES[0]


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    spec: Spec
    legend: tuple[Series, ...] = ()
    """The page draws it, so that long names wrap on a phone."""
    subtitle: str = ""
    """For the SVG, which lacks the page's menus, headings and notes."""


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
    if len({each.dash for each in series}) > 1:
        legend |= {"symbolType": "stroke", "symbolSize": 500, "symbolStrokeWidth": 2}
    return {"field": field, "type": "nominal", "scale": scale, "legend": legend}


def tooltip(title: str, form: str, *before: Spec) -> list[Spec]:
    """The chart must have the fields `name`, `value`, `low` and `high`."""
    return [
        {"field": "name", "title": "title"},
        *before,
        number("value", title, format=form),
        {"field": "interval", "title": "95% interval"},
    ]


def described(name: str, form: str) -> list[Spec]:
    ends = f"format(datum.low, '{form}') + ' to ' + format(datum.high, '{form}')"
    return [
        {"calculate": name, "as": "name"},
        {"calculate": f"isValid(datum.low) ? {ends} : 'none'", "as": "interval"},
    ]


def ends(estimate: Estimate) -> tuple[float, float | None, float | None]:
    low, high = estimate.interval or (None, None)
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
        for experiment, alike in gather(groups, lambda group: group.experiment).items():
            cached = " (cached features)" if alike[0].cached_features else ""
            headings[len(of_group) + len(headings)] = experiment + cached
            for group in alike:
                of_group[group] = len(of_group) + len(headings)
        return cls(of_group, headings)

    def frame(self, timed: bool, layers: Sequence[Spec], **names: Sequence[str]) -> Spec:
        count = len(self.of_group) + len(self.headings)
        ticks, titles = [""] * count, [self.headings.get(row, "") for row in range(count)]
        for group, row in self.of_group.items():
            ticks[row], titles[row] = group.contender, group.label
            if timed and group.speed_marks:
                ticks[row] += " †"
                titles[row] += f" † {'; '.join(group.notes)}"
        axis = {"labelExpr": "ticks[datum.value]", "ticks": False, "domain": False, "title": None}
        y = {"field": "row", "type": "ordinal", "scale": {"domain": list(range(count))}}
        heading = {
            "data": {"values": [{"row": row} for row in self.headings]},
            "transform": [{"calculate": "titles[datum.row]", "as": "name"}],
            "mark": {
                "type": "text",
                "align": "left",
                "x": 2,
                "dy": 2,
                "color": _INK,
                "fontWeight": 600,
                "limit": {"expr": "width"},
            },
            "encoding": {"text": {"field": "name"}, "tooltip": {"field": "name"}},
        }
        return {
            "names": {"ticks": ticks, "titles": titles, **names},
            "height": count * _ROW_HEIGHT,
            "encoding": {"y": y | {"axis": axis | {"labelLimit": 170}}},
            "layer": [*layers, heading],
        }


def measure_chart(
    metric: Metric | None, groups: Sequence[Group], colours: Mapping[str, str]
) -> Chart | None:
    """Draw a metric as dots, since its differences are small, or else the speed as bars."""
    name, measure, title = "throughput", "samples_per_s", "Samples a second"
    form, ticks = ",.5~r", ",~r"
    if metric:
        name, measure, title = metric.name, metric.name, f"Test {metric.title}"
        form, ticks = notation(metric).tooltip, notation(metric).axis
    groups = [group for group in groups if measure in group.estimates]
    if not groups:
        return None
    rows, timed = _Rows.of(groups), metric is None
    series = [Series(*each) for each in colours.items()]
    position = {label: index for index, label in enumerate(colours)}
    axis = {"orient": "top", "tickCount": 5, "format": ticks}
    x = number("value", axis=axis, scale={"zero": timed, **({} if timed else {"padding": 12})})
    mark = {"type": "bar", "height": 13} if timed else {"type": "circle", "size": 90}
    colour, hover = by_series(series) | {"legend": None}, tooltip(title, form)
    layers: list[Spec] = [
        {
            "mark": mark,
            "encoding": {
                "x": x,
                "color": colour,
                "opacity": number("opacity", scale=None),
                "tooltip": hover,
            },
        },
    ]
    if any(group.estimates[measure].interval for group in groups):
        whiskers = {
            "transform": only("isValid(datum.low)"),
            "mark": {"type": "rule", "color": _INK, "strokeWidth": 1.3},
            "encoding": {"x": number("low"), "x2": {"field": "high"}, "tooltip": hover},
        }
        layers.append(whiskers)
    data = [
        (
            *(row, position[group.contender], 0.4 if timed and group.speed_marks else 1),
            *ends(group.estimates[measure]),
        )
        for group, row in rows.of_group.items()
    ]
    columns = ("row", "series", "opacity", "value", "low", "high")
    transform = described("titles[datum.row]", form)
    spec = layered(columns, data, transform=transform, **rows.frame(timed, layers))
    return Chart(name, title, spec, subtitle=_footnote(groups) if timed else "")


def _footnote(groups: Sequence[Group]) -> str:
    marks = dict.fromkeys(mark for group in groups for mark in group.speed_marks)
    return f"† {' or '.join(marks)}" if marks else ""


def time_chart(groups: Sequence[Group]) -> Chart | None:
    groups = [group for group in groups if "wall_s" in group.estimates]
    if not groups:
        return None
    rows = _Rows.of(groups)
    series = tuple(map(Series, TIME_PARTS.values(), _TIME_COLOURS))
    data = [
        (row, part, *ends(group.estimates[f"wall_{name}"]))
        for group, row in rows.of_group.items()
        for part, name in enumerate(TIME_PARTS)
    ]
    bars = {
        "mark": {"type": "bar", "height": 13},
        "encoding": {
            "x": number("value", axis={"orient": "top", "tickCount": 6}),
            "color": by_series(series),
            "order": {"field": "series"},
            "tooltip": tooltip("Seconds", ",.2f", {"field": "part", "title": "Part"}),
        },
    }
    spec = layered(
        ("row", "series", "value", "low", "high"),
        data,
        transform=[
            *described("titles[datum.row]", ",.2f"),
            {"calculate": "labels[datum.series]", "as": "part"},
        ],
        **rows.frame(True, [bars], labels=list(TIME_PARTS.values())),
    )
    return Chart("time", "Seconds in one run", spec, series, _footnote(groups))


def sweep_chart(
    name: str, key: str, rankings: Sequence[Ranking], colours: Mapping[str, str]
) -> Chart:
    """Every setting's score against one swept key."""
    measure, metric = rankings[0].measure, rankings[0].best.metric
    groups = [
        place.group
        for ranking in rankings
        for place in ranking.places
        if key in place.group.record.setup.swept and measure in place.group.estimates
    ]
    swept = [group.record.setup.swept[key] for group in groups]
    numeric = all(isinstance(value, int | float) for value in swept)
    ticks = list(dict.fromkeys(map(value_label, sorted(swept, key=None if numeric else str))))
    labels = [label for label in colours if any(group.contender == label for group in groups)]
    series = tuple(Series(label, colours[label]) for label in labels)
    data = [
        (row, labels.index(g.contender), ticks.index(value_label(v)), *ends(g.estimates[measure]))
        for row, (g, v) in enumerate(zip(groups, swept, strict=True))
    ]
    score, written = capitalised(f"{rankings[0].split} {metric.title}"), notation(metric)
    axis = {"labelExpr": "ticks[datum.value]", "labelAngle": 0, "labelOverlap": True}
    y = number("value", scale={"zero": False, "padding": 8}, axis={"format": written.axis})
    spec = layered(
        ("row", "series", "tick", "value", "low", "high"),
        data,
        names={"ticks": ticks, "labels": labels, "titles": [group.label for group in groups]},
        transform=described("titles[datum.row]", written.tooltip),
        height=220,
        mark={"type": "circle", "size": 55, "opacity": 0.8},
        encoding={
            "x": {"field": "tick", "type": "ordinal", "title": None, "axis": axis},
            "xOffset": {"field": "series", "type": "nominal"},
            "y": y,
            "color": by_series(series),
            "tooltip": tooltip(score, written.tooltip),
        },
    )
    spec["encoding"]["x"]["scale"] = {"paddingInner": 0.6, "paddingOuter": 0.3}
    return Chart(name, f"{score} by {key}", spec, series, rankings[0].sweep)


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
    hover = tooltip("Speed-up", ".2f", number("workers", "Workers"))
    dashes = by_series(series, style="dash")
    layers: list[Spec] = [
        {"mark": "line", "encoding": {"y": number("value"), "strokeDash": dashes}},
        {
            "mark": {"type": "circle", "size": 60, "opacity": 1},
            "encoding": {"y": number("value"), "tooltip": hover},
        },
    ]
    if any(point.speed_up.interval for scaling in scalings for point in scaling.points):
        encoding = {"y": number("low"), "y2": {"field": "high"}}
        layers.append(
            {"transform": only("isValid(datum.low)"), "mark": "rule", "encoding": encoding}
        )
    spec = layered(
        ("series", "workers", "value", "low", "high"),
        data,
        names={"labels": [each.label for each in series]},
        transform=described("labels[datum.series]", ".2f"),
        height=260,
        encoding={"x": x | {"scale": {"zero": False, "padding": 12}}, "color": by_series(series)},
        layer=layers,
    )
    return Chart("scaling", "Speed-up over the fewest workers", spec, tuple(series))
