"""Draw the learning curves: the leading metric and the loss, against steps and against seconds."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from crosstrain import statistics
from crosstrain.objectives.metrics import Metric
from crosstrain.report.analysis.groups import Group, group_by
from crosstrain.report.measures import capitalised, stem_of
from crosstrain.report.metrics import TEST_LOSS
from crosstrain.report.render import charts
from crosstrain.report.render.charts import DASHES, PALETTE, Chart, Series, Spec, number, only
from crosstrain.report.runs import Curve

MAX_EPOCHS, MAX_EPOCH_DOTS = 60, 12
Point = tuple[float, float, float | None, float | None]


def curve_charts(groups: Sequence[Group], colours: Mapping[str, str]) -> list[Chart]:
    groups = [group for group in groups if len(group.runs[0].training.step)]
    kinds = group_by(groups, lambda g: g.metric) | group_by(groups, lambda g: g.runs[0].loss)
    drawn = (
        _chart(alike, colours, metric, axis)
        for metric, alike in kinds.items()
        for axis in ("step", "seconds")
    )
    return charts.numbered(filter(None, drawn))


def _series(groups: Sequence[Group], colours: Mapping[str, str]) -> tuple[Series, ...]:
    """A colour for each framework and a dash for each experiment, or else colours for those."""
    experiments = list(group_by(groups, lambda group: group.experiment))
    series = []
    for group in groups:
        position = experiments.index(group.experiment)
        label = group.label if group.finished else f"{group.label} (diverged)"
        if len(colours) == 1:
            series.append(Series(label, PALETTE[position % len(PALETTE)]))
        else:
            series.append(Series(label, colours[group.contender], DASHES[position % len(DASHES)]))
    return tuple(series)


def _points(curves: Sequence[Curve], metric: Metric, axis: str) -> Iterator[Point]:
    """Average the seeds that are still running at each step. The band ends with the first."""
    if not (curves := [curve for curve in curves if len(curve.step)]):
        return
    steps = max((curve.step for curve in curves), key=lambda each: each[-1])
    running = np.array([steps <= curve.step[-1] for curve in curves])
    xs, ys = (
        np.array([np.interp(steps, c.step, getattr(c, name)) for c in curves])
        for name in (axis, "loss" if metric.name == TEST_LOSS.name else "score")
    )
    with np.errstate(all="ignore"):
        x, y = xs.mean(axis=0, where=running), ys.mean(axis=0, where=running)
        half = np.full(len(steps), np.nan)
        if len(curves) > 2:
            half = np.where(running.all(axis=0), statistics.half_widths(ys), half)
        low, high = np.maximum(y - half, metric.bounds[0]), np.minimum(y + half, metric.bounds[1])
    keep = np.isfinite(x + y)
    yield from zip(*(each[keep].tolist() for each in (x, y, low, high)), strict=True)


def _chart(
    groups: Sequence[Group], colours: Mapping[str, str], metric: Metric, axis: str
) -> Chart | None:
    rows = []
    for position, group in enumerate(groups):
        # Where every seed diverged, one of them shows how.
        runs = (group.timed if axis == "seconds" else group.finished) or group.runs[:1]
        training = _points([run.training for run in runs], metric, axis)
        epochs = list(_points([run.held_out for run in runs], metric, axis))
        every = -(-len(epochs) // MAX_EPOCHS) or 1
        rows += [(position, 0, *point) for point in training]
        rows += [(position, 1, *point) for point in epochs[::-every][::-1]]
    if not rows:
        return None
    series = _series(groups, colours)
    across = "Steps" if axis == "step" else "Seconds of training, warm-up included"
    finished = [row for row in rows if groups[row[0]].finished] or rows
    y = number("value", scale=_scale([row[3] for row in finished], metric))
    y["axis"] = {"format": ".1~%" if metric.is_share else ",~r", "tickCount": 6}
    y["axis"]["title"] = capitalised(metric.title)
    # Only the lines make the legend, which would otherwise take a band's pale fill.
    colour = charts.by_series(series)
    unlisted = colour | {"legend": None}
    line = {"y": y, "stroke": colour, "strokeDash": charts.by_series(series, style="dash")}
    # Runs of one job lie on each other, so each is drawn narrower than the one beneath it.
    alike = group_by(groups, lambda group: group.experiment)
    depths = [len(alike[g.experiment]) - 1 - alike[g.experiment].index(g) for g in groups]
    depths = depths if axis == "step" else [0] * len(groups)
    widths = number("width", scale=None)
    layers: list[Spec] = [
        {
            "transform": only("datum.epoch && isValid(datum.low)"),
            "mark": {"type": "area", "opacity": 0.08, "clip": True},
            "encoding": {"y": y | {"field": "low"}, "y2": {"field": "high"}, "fill": unlisted},
        },
        {
            "transform": only("!datum.epoch"),
            "mark": {"type": "line", "strokeWidth": 0.8, "strokeOpacity": 0.45, "clip": True},
            "encoding": line,
        },
        {
            "transform": only("datum.epoch"),
            "mark": {"type": "line", "clip": True},
            "encoding": line | {"strokeWidth": widths},
        },
        {
            "transform": only("datum.epoch && datum.dotted"),
            "mark": {"type": "circle", "opacity": 1},
            "encoding": {"y": y, "fill": unlisted, "size": number("size", scale=None)},
        },
    ]
    is_sparse = sum(row[1] for row in rows) <= MAX_EPOCH_DOTS * len(groups)
    right = max(row[2] for row in rows) * 1.04
    spec = charts.layered(
        ("series", "epoch", "x", "value", "low", "high"),
        rows,
        names={"labels": [each.label for each in series], "depths": depths},
        transform=[
            {"calculate": "1.8 + 1.8 * depths[datum.series]", "as": "width"},
            {"calculate": "pow(6 + 3.5 * depths[datum.series], 2)", "as": "size"},
            {
                "calculate": f"{int(is_sparse)} && inrange(datum.value, {y['scale']['domain']})",
                "as": "dotted",
            },
        ],
        height=210,
        encoding={"x": number("x", across, axis={"tickCount": 6}, scale={"domain": [0, right]})},
        layer=layers,
        resolve={"legend": {"fill": "independent"}},
    )
    unit = "steps" if axis == "step" else "seconds"
    return Chart(f"{stem_of(metric)}-by-{unit}", f"{capitalised(metric.title)} by {unit}", spec)


def _scale(values: Sequence[float], metric: Metric) -> Spec:
    """The means set the scale, so that the wide band of a few seeds cannot flatten them."""
    low, high = min(values), max(values)
    margin = 0.06 * (high - low) or 0.05 * abs(high) or 0.05
    if metric.bounds == TEST_LOSS.bounds:
        return {"domain": [0, high + margin], "nice": False}
    lowest, highest = metric.bounds
    top = highest + 0.01 * (highest - lowest)
    return {"domain": [max(low - margin, lowest), min(high + margin, top)], "nice": False}
