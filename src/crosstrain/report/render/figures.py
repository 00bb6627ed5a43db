"""Which figures a report has, and how they become SVG and PDF."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import vl_convert

from crosstrain.objectives.classification import ClassEvaluation
from crosstrain.objectives.regression import ErrorEvaluation
from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.groups import Group, group_by, stock_first
from crosstrain.report.analysis.sweeps import ScoreRanking
from crosstrain.report.measures import TIME_PARTS
from crosstrain.report.render import charts
from crosstrain.report.render.charts import Chart, stacked_chart
from crosstrain.report.render.curves import curve_charts
from crosstrain.report.render.mistakes import confusion_chart, predictions_chart
from crosstrain.timing.kernels import KINDS

SVG_WIDTH = 400
_NOT_XML = re.compile(r"[\x00-\x09\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
THEME = {
    "font": "Helvetica, Arial, sans-serif",
    "view": {"stroke": None},
    "axis": {
        "labelColor": "#475263",
        "titleColor": "#475263",
        "titleFontWeight": "normal",
        "labelFontSize": 12,
        "titleFontSize": 12,
        "gridColor": "#e9edf2",
        "domainColor": "#c5ccd6",
        "tickColor": "#c5ccd6",
    },
    "text": {"fontSize": 12},
    "legend": {
        "orient": "bottom",
        "direction": "vertical",
        "labelLimit": 290,
        "labelFontSize": 11,
        "symbolOpacity": 1,
    },
}


@dataclass(frozen=True)
class Figures:
    speed: Chart | None
    scores: list[Chart]
    curves: list[Chart]
    time: Chart | None
    operations: Chart | None
    scaling: Chart | None
    sweeps: list[tuple[list[ScoreRanking], list[Chart]]]
    mistakes: list[tuple[Group, Chart]]
    _drawn: dict[str, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Chart]:
        yield from filter(None, (self.speed, self.time, self.operations, self.scaling))
        yield from (*self.scores, *self.curves)
        yield from (chart for _, drawn in self.sweeps for chart in drawn)
        yield from (chart for _, chart in self.mistakes)

    def svg(self, chart: Chart) -> str:
        """The page and the figure's own files share one drawing."""
        if chart.name not in self._drawn:
            self._drawn[chart.name] = as_svg(chart)
        return self._drawn[chart.name]


def plan_figures(analysis: Analysis) -> Figures:
    groups, timed = stock_first(analysis.groups), analysis.timed_groups
    colours = charts.palette([*analysis.groups, *timed])
    swept = (each for each in analysis.rankings if each.sweep)
    sweeps = group_by(swept, lambda each: (each.sweep, each.best.metric)).values()
    # A benchmark trains on noise.
    learns = not analysis.scores
    scored = group_by(
        (g for g in groups if learns and g.metric.name in g.estimates), lambda g: g.metric
    )
    featured = stock_first(analysis.featured) if learns else []
    mistakes = []
    for kind, name, draw in (
        (ClassEvaluation, "confusion", confusion_chart),
        (ErrorEvaluation, "predictions", predictions_chart),
    ):
        own = (g for g in featured if any(isinstance(run.evaluation, kind) for run in g.runs))
        mistakes += [(group, draw(f"{name}-{n}", group)) for n, group in enumerate(own, 1)]
    walls = {
        group: {title: group.estimates[f"wall_{part}"].value for part, title in TIME_PARTS.items()}
        for group in groups
        if "wall_s" in group.estimates
    }
    steps = {group: group.step_ms for group in timed if group.step_ms}
    originals = [group for group in timed if group.is_original]
    twins = [group for group in timed if group.is_twin]
    return Figures(
        charts.speed_chart([*twins, *groups, *originals], colours),
        charts.numbered(charts.score_chart(m, own, colours) for m, own in scored.items()),
        curve_charts(featured, charts.palette(analysis.groups)),
        stacked_chart("time", "Where a run's time went", "Seconds", walls, TIME_PARTS.values()),
        stacked_chart("operations", "A step, by kind of operation", "Milliseconds", steps, KINDS),
        charts.scaling_chart(analysis.scalings),
        [(each, list(charts.sweep_charts(n, each, colours))) for n, each in enumerate(sweeps, 1)],
        mistakes,
    )


def as_svg(chart: Chart, width: int = SVG_WIDTH) -> str:
    size = {"width": width, "autosize": {"type": "fit-x", "contains": "padding"}}
    spec = chart.spec | size | {"config": THEME}
    text = json.dumps(_fit_for_xml(spec), ensure_ascii=False)
    # Vega can cut a long label inside an emoji, which vl-convert then fails to measure. So each
    # such character goes through it as a one-unit stand-in, from the private-use range.
    wide = sorted({ord(each) for each in re.findall(r"[\ue000-\uf8ff\U00010000-\U0010ffff]", text)})
    stand_ins = dict(zip(wide, range(0xE000, 0xF900), strict=False))
    svg = vl_convert.vegalite_to_svg(text.translate(stand_ins), allowed_base_urls=[])
    return _number_clips(svg.translate({new: old for old, new in stand_ins.items()}), chart.name)


def _fit_for_xml(value: Any) -> Any:
    """vl-convert aborts the whole process on a character that XML does not allow."""
    if isinstance(value, dict):
        return {key: _fit_for_xml(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_fit_for_xml, value))
    return _NOT_XML.sub(" ", value) if isinstance(value, str) else value


def _number_clips(svg: str, name: str) -> str:
    """Vega counts on from its last figure, which would change the bytes. A page holds several."""
    seen: dict[str, int] = {}
    return re.sub(
        r'(id="|url\(#)(clip\d+)',
        lambda match: f"{match[1]}{name}-clip{seen.setdefault(match[2], len(seen))}",
        svg,
    )
