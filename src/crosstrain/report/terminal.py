"""The verdict and the table in a terminal. Imports little: it runs when nothing else does."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from crosstrain.errors import CrosstrainError
from crosstrain.objectives.metrics import SHARES, Metric
from crosstrain.report.measures import MEASURES, Measure, measures_of, notation, span
from crosstrain.results.layout import Results
from crosstrain.tables import padded

MAX_ROWS = 24
MAX_SENTENCES = 8
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_summary(results: Results) -> None:
    path = results.summary
    console = Console(highlight=False)
    try:
        summary = json.loads(path.read_bytes())
        verdict, warnings = summary["verdict"], summary["warnings"]
        table = _table(console, summary)
    except OSError as error:
        raise CrosstrainError(f"{path}: {error.strerror}; run the study to make it") from None
    except (ValueError, KeyError, TypeError):
        raise CrosstrainError(
            f"{path}: damaged; delete it and run the study to make it again"
        ) from None
    print_verdict(console, verdict, warnings)
    for line in table:
        console.print(line, soft_wrap=True)
    console.print()
    console.print(plain(console, f"Report: {results.report}"), soft_wrap=True)


def print_verdict(console: Console, verdict: Sequence[str], warnings: Sequence[str]) -> None:
    console.print()
    for sentences, prefix, style in ((verdict, "", ""), (warnings, "Warning: ", "yellow")):
        shown = list(sentences[:MAX_SENTENCES])
        for position, sentence in enumerate(shown):
            text = plain(console, prefix + sentence, style or ("" if position else "bold"))
            console.print(text, soft_wrap=not console.is_terminal)
        if len(shown) < len(sentences):
            console.print(f"... and {len(sentences) - len(shown)} more in the report.", style=style)
        if shown:
            console.print()


def plain(console: Console, text: str, style: str = "") -> Text:
    """No markup or escape code in a name takes effect, and any encoding can carry it."""
    text = _CONTROL.sub(" ", text)
    if not console.encoding.startswith("utf"):
        text = text.translate(str.maketrans("×–−·", "x--|"))
        text = text.encode(console.encoding, "replace").decode(console.encoding)
    return Text(text, style)


def _table(console: Console, summary: Mapping[str, Any]) -> list[Text]:
    experiments = summary["experiments"]
    rows = [(name, *each) for name, groups in experiments.items() for each in groups.items()]
    shown = rows
    if len(rows) > MAX_ROWS:
        kept = sorted(experiments, key=_ranks(summary).__getitem__)
        shown = [(name, *each) for name in kept for each in experiments[name].items()][:MAX_ROWS]
    columns = _columns([group for *_, group in shown])
    notes: dict[str, int] = {}
    cells = [["experiment", "framework", "runs", *columns.values()]]
    for experiment, framework, group in shown:
        marks = "".join(f"[{notes.setdefault(note, len(notes) + 1)}]" for note in group["notes"])
        figures = [_figure(each, group.get(each.name)) for each in columns]
        cells.append([experiment, f"{framework} {marks}".rstrip(), str(group["runs"]), *figures])
    footer = []
    if any(group["runs"] > 1 for *_, group in shown):
        footer.append("Means over seeds, with 95% intervals.")
    footer += [f"[{number}] {note}" for note, number in notes.items()]
    if len(shown) < len(rows):
        footer.append(f"... and {len(rows) - len(shown):,} more rows in the report.")
    lines = _align(console, [[plain(console, cell).plain for cell in row] for row in cells])
    return [*lines, *(plain(console, line, "dim") for line in footer)] if rows else []


def _columns(groups: Sequence[Mapping[str, Any]]) -> dict[Measure, str]:
    """summary.json gives a group's leading metric before its other estimates."""
    columns = {}
    for group in groups:
        name = next((key for key in group if isinstance(group[key], dict)), None)
        if name and name not in MEASURES:
            lead = next((each for each in SHARES if each.name == name), Metric(name, name, True))
            measures, unit = measures_of((lead,)), notation(lead).unit
            columns[measures[name]] = f"{name} {unit}".rstrip()
            columns[measures[f"val_{name}"]] = f"val {unit or name}"
    columns |= {MEASURES["samples_per_s"]: "samples/s", MEASURES["peak_memory_mb"]: "peak MB"}
    return {each: title for each, title in columns.items() if any(each.name in g for g in groups)}


def _ranks(summary: Mapping[str, Any]) -> dict[str, int]:
    """A table that is cut short keeps each sweep's best settings by these ranks."""
    ranks = dict.fromkeys(summary["experiments"], 0)
    for sweep in reversed(summary["sweeps"]):
        ranks |= {name: rank for rank, name in enumerate(sweep["ranking"])}
    return ranks


def _align(console: Console, cells: Sequence[Sequence[str]]) -> list[Text]:
    """Names too long to stand beside their figures go above them, whole, so `grep` finds them."""
    rows = list(padded(cells, "<<".ljust(len(cells[0]), ">")))
    widths = [cell_len(cell) for cell in rows[0]]
    headings = sum(widths) + 2 * (len(widths) - 1) > console.width
    if headings and sum(widths[1:]) + 2 * (len(widths) - 1) > console.width and len(widths) > 5:
        return _align(console, [row[:-1] for row in cells])
    lines: list[Text] = []
    last = None
    for (name, *_), (first, *rest) in zip(cells, rows, strict=True):
        if headings and lines and name != last:
            lines.append(Text(name))
        last = name
        lines.append(Text("  ".join(["" if headings else first, *rest])))
    lines[0].stylize("bold")
    return lines


def _figure(measure: Measure, estimate: Mapping[str, Any] | None) -> str:
    if estimate is None:
        return "-"
    show = measure.show
    if estimate["interval"] is None or measure.name.startswith(("val_", "peak_")):
        return show(estimate["mean"])
    return f"{show(estimate['mean'])} ({span(estimate['interval'], show)})"
