"""Which figures a report has, and the Vega runtime that draws them on the page and as SVG."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import vl_convert

from crosstrain.errors import CrosstrainError
from crosstrain.files import cache_root, write_atomically
from crosstrain.objectives.classification import ClassEvaluation
from crosstrain.report.analysis import Analysis
from crosstrain.report.analysis.groups import Group, gather
from crosstrain.report.analysis.sweeps import Ranking
from crosstrain.report.render import charts
from crosstrain.report.render.charts import Chart
from crosstrain.report.render.curves import curve_charts
from crosstrain.report.render.mistakes import confusion_chart

SVG_WIDTH = 420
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
    "title": {"anchor": "start", "fontSize": 13},
    "legend": {
        "orient": "bottom",
        "direction": "vertical",
        "labelLimit": SVG_WIDTH,
        "symbolOpacity": 1,
    },
}


@dataclass(frozen=True)
class Sweep:
    name: str
    rankings: list[Ranking]
    charts: list[Chart]


@dataclass(frozen=True)
class Figures:
    colours: dict[str, str]
    means: list[Chart]
    """The speed comes first, then each leading metric."""
    curves: list[Chart]
    time: Chart | None
    scaling: Chart | None
    sweeps: list[Sweep]
    confusions: list[tuple[Group, Chart]]

    def __iter__(self) -> Iterator[Chart]:
        yield from filter(None, (*self.means, self.time, self.scaling))
        yield from self.curves
        yield from (chart for sweep in self.sweeps for chart in sweep.charts)
        yield from (chart for _, chart in self.confusions)


def plan_figures(analysis: Analysis) -> Figures:
    groups, colours = analysis.groups, charts.palette(analysis.groups)
    sweeps = gather(analysis.rankings, lambda ranking: ranking.sweep).values()
    means = (charts.measure_chart(metric, groups, colours) for metric in (None, *analysis.leads))
    classifiers = [
        g
        for g in analysis.featured
        if any(isinstance(run.evaluation, ClassEvaluation) for run in g.runs)
    ]
    return Figures(
        colours,
        list(filter(None, means)),
        curve_charts(analysis.featured, colours),
        charts.time_chart(groups),
        charts.scaling_chart(analysis.scalings),
        [_sweep(f"sweep-{n}", rankings, colours) for n, rankings in enumerate(sweeps, 1)],
        [(g, confusion_chart(f"confusion-{n}", g)) for n, g in enumerate(classifiers, 1)],
    )


def _sweep(name: str, rankings: list[Ranking], colours: dict[str, str]) -> Sweep:
    groups = [place.group for each in rankings for place in each.places if place.group.finished]
    keys = sorted({key for group in groups for key in group.record.setup.swept})
    drawn = [
        charts.sweep_chart(f"{name}-{position}", key, rankings, colours)
        for position, key in enumerate(keys, 1)
    ]
    return Sweep(rankings[0].sweep, rankings, drawn)


def as_svg(chart: Chart) -> str:
    title = {"text": chart.title, "subtitle": chart.subtitle}
    spec = chart.spec | {"title": title, "width": SVG_WIDTH, "config": THEME}
    text = json.dumps(_fit_for_xml(spec), ensure_ascii=False)
    # Vega can cut a long label inside an emoji, which vl-convert then fails to measure. So each
    # such character goes through it as a one-unit stand-in, from the private-use range.
    wide = sorted({ord(each) for each in re.findall(r"[\ue000-\uf8ff\U00010000-\U0010ffff]", text)})
    stand_ins = dict(zip(wide, range(0xE000, 0xF900), strict=False))
    svg = vl_convert.vegalite_to_svg(text.translate(stand_ins), allowed_base_urls=[])
    return _number_clips(svg.translate({new: old for old, new in stand_ins.items()}))


def _fit_for_xml(value: Any) -> Any:
    """vl-convert aborts the whole process on a character that XML does not allow."""
    if isinstance(value, dict):
        return {key: _fit_for_xml(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_fit_for_xml, value))
    return _NOT_XML.sub(" ", value) if isinstance(value, str) else value


def _number_clips(svg: str) -> str:
    """Vega counts on from the last figure that it drew, which would change the bytes."""
    seen: dict[str, int] = {}
    return re.sub(
        r'(id="|url\(#)(clip\d+)',
        lambda match: f"{match[1]}clip{seen.setdefault(match[2], len(seen))}",
        svg,
    )


def vega_script() -> str:
    """Bundling takes seconds, longer than the rest of a report, so it is kept in the cache."""
    cached = cache_root() / "report" / f"vega-{version('vl-convert-python')}.js"
    with contextlib.suppress(OSError, ValueError):
        return cached.read_bytes().decode()
    script = vl_convert.javascript_bundle()  # type: ignore[call-arg]  # its stub lacks the default
    with contextlib.suppress(OSError, CrosstrainError):
        write_atomically(cached, script)
    return script
