"""The verdict and the table in a terminal. Imports little: it runs when nothing else does."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from crosstrain.errors import CrosstrainError
from crosstrain.report.measures import MEASURES, span
from crosstrain.results.layout import Results
from crosstrain.tables import padded

MAX_ROWS = 24
MAX_SENTENCES = 8
_COLUMNS = {
    "accuracy": "accuracy %",
    "val_accuracy": "val %",
    "samples_per_s": "samples/s",
    "peak_memory_mb": "peak MB",
}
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
    columns = [name for name in _COLUMNS if any(name in group for _, _, group in shown)]
    notes: dict[str, int] = {}
    cells = [["experiment", "framework", "runs", *map(_COLUMNS.__getitem__, columns)]]
    for experiment, framework, group in shown:
        marks = "".join(f"[{notes.setdefault(note, len(notes) + 1)}]" for note in group["notes"])
        figures = [_figure(name, group.get(name)) for name in columns]
        cells.append([experiment, f"{framework} {marks}".rstrip(), str(group["runs"]), *figures])
    footer = ["Means over seeds, with 95% intervals."] * any(g["runs"] > 1 for *_, g in shown)
    footer += [f"[{number}] {note}" for note, number in notes.items()]
    if len(shown) < len(rows):
        footer.append(f"... and {len(rows) - len(shown):,} more rows in the report.")
    lines = _align(console, [[plain(console, cell).plain for cell in row] for row in cells])
    return [*lines, *(plain(console, line, "dim") for line in footer)] if rows else []


def _ranks(summary: Mapping[str, Any]) -> dict[str, int]:
    """So that a table that is cut short keeps each sweep's best settings."""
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


def _figure(name: str, estimate: Mapping[str, Any] | None) -> str:
    if estimate is None:
        return "-"
    show = MEASURES[name].show
    if estimate["interval"] is None or name in ("val_accuracy", "peak_memory_mb"):
        return show(estimate["mean"])
    return f"{show(estimate['mean'])} ({span(estimate['interval'], show)})"
