"""Where a model goes wrong: its confusions, or its predicted values against the true ones."""

import math
from collections import Counter

from crosstrain.objectives.classification import ClassEvaluation
from crosstrain.objectives.regression import ErrorEvaluation
from crosstrain.report.analysis.groups import Group
from crosstrain.report.render.charts import PALETTE, Chart, Series, Spec, by_series, layered, number

MAX_CLASSES = 20
MAX_CLASSES_WITH_TEXT = 12


def confusion_chart(name: str, group: Group) -> Chart:
    """Sum over the group's seeds. Of many classes, show those that are most often confused."""
    evaluations = [r.evaluation for r in group.runs if isinstance(r.evaluation, ClassEvaluation)]
    classes = evaluations[0].classes
    counts: Counter[tuple[int, int]] = Counter()
    totals: Counter[int] = Counter()
    for evaluation in evaluations:
        for true, predicted, count in evaluation.test.confusion:
            counts[true, predicted] += count
            totals[true] += count
    confused = [each for cell, _ in counts.most_common() if cell[0] != cell[1] for each in cell]
    shown = sorted(list(dict.fromkeys([*confused, *range(len(classes))]))[:MAX_CLASSES])
    data = [
        (row, column, counts[true, predicted] / (totals[true] or 1))
        for row, true in enumerate(shown)
        for column, predicted in enumerate(shown)
    ]

    def side(field: str, title: str, **axis: object) -> Spec:
        labels = {"labelExpr": "classes[datum.value]", "labelLimit": 80, "labelOverlap": False}
        bare = {"ticks": False, "domain": False}
        return {"field": field, "type": "ordinal", "title": title, "axis": labels | bare | axis}

    # On a square-root scale, since the mistakes are the small shares.
    shades = {"type": "sqrt", "domain": [0, 1], "range": ["#f7fafc", "#005b8f"]}
    cells = {"color": number("share", scale=shades, legend=None)}
    text = {
        "text": {"field": "text"},
        "color": {"condition": {"test": "datum.share > 0.4", "value": "white"}, "value": "#1c2430"},
    }
    layers = [{"mark": {"type": "rect", "stroke": "white"}, "encoding": cells}]
    if len(shown) <= MAX_CLASSES_WITH_TEXT:
        layers.append({"mark": {"type": "text", "fontSize": 11}, "encoding": text})
    short = max(len(classes[each]) for each in shown) <= 2
    spec = layered(
        ("row", "column", "share"),
        data,
        names={"classes": [classes[each] for each in shown]},
        transform=[
            {"calculate": "datum.share < 0.005 ? '' : round(100 * datum.share)", "as": "text"},
        ],
        height=min(60 * len(shown), 270),
        encoding={
            "x": side("column", "Predicted", labelAngle=0 if short else -45),
            "y": side("row", "True class"),
        },
        layer=layers,
    )
    what = "% of each class"
    if len(shown) < len(classes):
        what += f", {len(shown)} most confused of {len(classes):,} classes"
    return Chart(name, f"Confusion matrix ({what})", spec)


def predictions_chart(name: str, group: Group) -> Chart:
    """Set a regression's predictions against the truth, for the group's first seed."""
    run = group.finished[0]
    assert isinstance(run.evaluation, ErrorEvaluation)
    points = [each for each in run.evaluation.test.points if math.isfinite(each[2])]
    names = run.record.dataset.targets
    series = [Series(each, PALETTE[n % len(PALETTE)]) for n, each in enumerate(names)]
    colour = by_series(series) | ({} if 1 < len(names) <= len(PALETTE) else {"legend": None})
    x, y = (
        number(field, title, scale={"zero": False})
        for field, title in (("truth", "True value"), ("predicted", "Predicted"))
    )
    layers = [
        {"mark": {"type": "line", "color": "#9aa5b4"}, "encoding": {"y": y | {"field": "truth"}}},
        {"mark": {"type": "circle", "size": 22}, "encoding": {"y": y, "color": colour}},
    ]
    spec = layered(
        ("series", "truth", "predicted"),
        points,
        names={"labels": list(names)},
        height=270,
        encoding={"x": x},
        layer=layers,
    )
    return Chart(name, f"Predicted against true values, for seed {run.id.seed}", spec)
