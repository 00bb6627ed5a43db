"""The findings as one HTML file, with the error layer by layer."""

import math
from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup, escape

from crosstrain.diff.findings import Findings, LayerError
from crosstrain.diff.render.groups import extent, grouped, headline
from crosstrain.report.render.charts import PALETTE, Chart
from crosstrain.report.render.figures import as_svg
from crosstrain.report.render.page import templates

_TITLES = {
    "evaluation": "Outputs in evaluation",
    "training": "Outputs in training",
    "gradient": "Gradients",
}
_LEAST, _WIDTH, _FAULT = 1e-16, 900, "#b03f00"
_MOST_LABELS = 24


def render_page(findings: Findings) -> str:
    environment = templates(Path(__file__).parent)
    environment.filters["coded"] = _coded
    series = {name: [each for each in findings.layers if each.quantity == name] for name in _TITLES}
    return environment.get_template("diff.html").render(
        findings=findings,
        headline=headline(findings),
        extent=extent(findings),
        differences=grouped(findings.differences),
        warnings=grouped(findings.warnings),
        charts=[
            (_TITLES[name], own, Markup(as_svg(_chart(name, own), _WIDTH)))
            for name, own in series.items()
            if own
        ],
    )


def _coded(text: str) -> Markup:
    """Set what stands between backticks as code."""
    parts = map(escape, text.split("`"))
    return Markup().join(
        Markup("<code>{}</code>").format(e) if n % 2 else e for n, e in enumerate(parts)
    )


def _chart(name: str, layers: Sequence[LayerError]) -> Chart:
    """A name is only ever a value of the data, so that it cannot be read as an expression."""
    every = math.ceil(len(layers) / _MOST_LABELS)
    rows = [
        {
            "at": n,
            "error": max(e.error, _LEAST),
            "tolerance": e.tolerance,
            "fails": e.error > e.tolerance,
        }
        for n, e in enumerate(layers)
    ]
    labels = [each.a if len(each.a) <= 26 else f"…{each.a[-25:]}" for each in layers]
    axis = {
        "values": list(range(0, len(layers), every)),
        "labelExpr": "labels[datum.value]",
        "labelAngle": -40,
        "labelOverlap": False,
        "grid": False,
    }
    x = {
        "field": "at",
        "type": "quantitative",
        "title": None,
        "axis": axis,
        "scale": {"domain": [-0.5, len(layers) - 0.5], "nice": False},
    }
    ticks = {"values": [10.0**-n for n in range(0, 17, 4)], "format": ".0e"}
    y = {
        "type": "quantitative",
        "title": "relative error",
        "axis": ticks,
        "scale": {"type": "log", "domain": [_LEAST, 10], "nice": False},
    }
    colour = {"condition": {"test": "datum.fails", "value": _FAULT}, "value": PALETTE[0]}
    marks = [
        {
            "mark": {
                "type": "line",
                "interpolate": "step",
                "strokeDash": [4, 3],
                "color": "#8892a0",
                "strokeWidth": 1,
            },
            "encoding": {"y": y | {"field": "tolerance"}},
        },
        {
            "mark": {"type": "circle", "opacity": 1, "size": 45},
            "encoding": {"y": y | {"field": "error"}, "color": colour},
        },
    ]
    spec = {
        "height": 170,
        "params": [{"name": "labels", "value": labels}],
        "data": {"values": rows},
        "encoding": {"x": x},
        "layer": marks,
    }
    return Chart(name, _TITLES[name], spec)
