"""The verdict and the table in a terminal. Imports little: it runs when nothing else does."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crosstrain.errors import CrosstrainError
from crosstrain.report.measures import MEASURES, span
from crosstrain.study.layout import Results

MAX_ROWS = 40
MAX_SENTENCES = 6
_COLUMNS = {
    "accuracy": "accuracy %",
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
        table, notes = _table(summary["experiments"])
    except OSError as error:
        raise CrosstrainError(f"{path}: {error.strerror}; run the study to make it") from None
    except (ValueError, KeyError, TypeError):
        raise CrosstrainError(
            f"{path}: damaged; delete it and run the study to make it again"
        ) from None
    print_verdict(console, verdict, warnings)
    console.print(table)
    for note in notes:
        console.print(plain(console, note, "dim"))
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


def _table(experiments: Mapping[str, Mapping[str, Any]]) -> tuple[Table, list[str]]:
    console = Console()
    rows = [(name, *each) for name, groups in experiments.items() for each in groups.items()]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column("experiment", overflow="fold")
    table.add_column("framework", overflow="fold")
    table.add_column("runs", justify="right", no_wrap=True)
    for title in _COLUMNS.values():
        table.add_column(title, justify="right", no_wrap=True)
    notes: dict[str, int] = {}
    for experiment, framework, group in rows[:MAX_ROWS]:
        numbers = [notes.setdefault(note, len(notes) + 1) for note in group["notes"]]
        marks = "".join(f" [{number}]" for number in numbers)
        figures = [_figure(name, group.get(name)) for name in _COLUMNS]
        cells = [experiment, framework + marks, str(group["runs"]), *figures]
        table.add_row(*(plain(console, cell) for cell in cells))
    lines = [f"[{number}] {note}" for note, number in notes.items()]
    if any(group["runs"] > 1 for _, _, group in rows):
        lines.insert(0, "Means over seeds, with 95% intervals.")
    if len(rows) > MAX_ROWS:
        lines.append(f"... and {len(rows) - MAX_ROWS} more rows in the report.")
    return table, lines


def _figure(name: str, estimate: Mapping[str, Any] | None) -> str:
    if estimate is None:
        return "-"
    show = MEASURES[name].show
    if estimate["interval"] is None or name == "peak_memory_mb":
        return show(estimate["mean"])
    return f"{show(estimate['mean'])} ({span(estimate['interval'], show)})"
