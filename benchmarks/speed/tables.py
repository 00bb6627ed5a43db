"""The measurements as Markdown tables. A ratio is always of two figures from one repeat."""

from collections.abc import Iterator
from statistics import geometric_mean, median

Figures = dict[str, dict[str, list[dict[str, float]]]]
"""By contender and workload, each repeat's."""

RATIOS = (
    ("tensorflow tuned", "tensorflow fit", "≥ 1.3, each ≥ 1"),
    ("tensorflow tuned", "torch eager", "≥ 1.2"),
    ("tensorflow tuned", "torch compiled", ""),
    ("paddle tuned", "paddle fit", "≥ 4, each ≥ 2"),
    ("paddle tuned", "torch eager", "≥ 0.8"),
    ("paddle tuned", "torch compiled", ""),
    ("tensorflow stock", "tensorflow fit", "≥ 0.9"),
    ("paddle stock", "paddle fit", "≥ 0.9"),
    *(
        (f"{framework} {preset}", f"{framework} {preset} release", "≥ 0.95")
        for framework in ("tensorflow", "paddle")
        for preset in ("tuned", "stock")
    ),
)


def spread(values: list[float], digits: int = 2) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def table(title: str, columns: list[str], rows: dict[str, list[str]]) -> str:
    lines = [["", *columns], ["---"] * (len(columns) + 1), *([k, *v] for k, v in rows.items())]
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def tables(figures: Figures, flops: dict[str, int], limits: list[float]) -> Iterator[str]:
    names = list(flops)

    def each(contender: str, figure: str = "samples_per_s") -> dict[str, list[float]]:
        return {name: [cell[figure] for cell in figures[contender][name]] for name in names}

    ratios = {}
    for ours, theirs, target in RATIOS:
        if ours in figures and theirs in figures:
            pairs = zip(each(ours).values(), each(theirs).values(), strict=True)
            cells = [[a / b for a, b in zip(*pair, strict=True)] for pair in pairs]
            means = [geometric_mean(repeat) for repeat in zip(*cells, strict=True)]
            ratios[f"{ours} / {theirs}"] = [*map(spread, cells), spread(means), target]
    columns = [*names, "geometric mean", "target"]
    yield table("Speed ratios: median (lowest–highest)", columns, ratios)

    limit = median(limits)
    speeds = {
        contender: [
            f"{median(rates):,.0f} ({median(rates) * flops[name] / 1e9 / limit:.0%})"
            for name, rates in each(contender).items()
        ]
        for contender in figures
    }
    title = f"Samples a second, and their share of the limit of {spread(limits, 0)} GFLOP/s"
    yield table(title, names, speeds)

    memory = {c: [max(peaks) for peaks in each(c, "peak_memory_mb").values()] for c in figures}
    rows = {contender: [f"{peak:,.0f}" for peak in peaks] for contender, peaks in memory.items()}
    tuned = [contender for contender in figures if contender.endswith("tuned")]
    for contender in tuned:
        if plain := memory.get(contender.replace("tuned", "fit")):
            pairs = zip(memory[contender], plain, strict=True)
            rows[contender] = [f"{ours:,.0f} ({ours / theirs:.2f})" for ours, theirs in pairs]
    yield table("Peak memory in MB, and as a multiple of fit's (target ≤ 1.5)", names, rows)

    shares = {c: [f"{median(v):.1%}" for v in each(c, "loop_share").values()] for c in tuned}
    yield table("Loop, input and logging, as a share of a step (target < 3%)", names, shares)
