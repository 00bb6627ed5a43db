"""The top of the report, in a terminal. It imports little: it runs when nothing else does."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from crosstrain.errors import CrosstrainError
from crosstrain.results.layout import Results, damaged
from crosstrain.tables import padded

MAX_WARNINGS = 8
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_summary(results: Results) -> None:
    path, console = results.summary, Console(highlight=False)
    try:
        print_opening(console, json.loads(path.read_bytes()))
    except OSError as error:
        raise CrosstrainError(f"{path}: {error.strerror}; run the study to make it") from None
    except (ValueError, LookupError, TypeError):
        raise damaged(path) from None
    console.print(plain(console, f"Report: {results.report}"), soft_wrap=True)


def print_opening(console: Console, summary: Mapping[str, Any]) -> None:
    """Print the headline and its conditions, the leading table, the findings and the warnings."""
    verdict, warnings = summary["verdict"], [f"Warning: {each}" for each in summary["warnings"]]
    if (more := len(warnings) - MAX_WARNINGS) > 0:
        warnings[MAX_WARNINGS:] = [f"... and {more} more in the report."]
    table = [[plain(console, cell).plain for cell in row] for row in summary["overview"]]
    notes = [plain(console, each, "dim") for each in summary["overview_notes"]]
    blocks = (
        [
            plain(console, verdict[0], "bold"),
            *(plain(console, each, "dim") for each in verdict[1:2]),
        ],
        [*_aligned(table, console.width), *notes],
        [plain(console, each) for each in verdict[2:]],
        [plain(console, each, "yellow") for each in warnings],
    )
    console.print()
    for block in filter(None, blocks):
        for line in block:
            console.print(line, soft_wrap=not console.is_terminal)
        console.print()


def plain(console: Console, text: str, style: str = "") -> Text:
    """No markup or escape code in a name takes effect, and any encoding can carry it."""
    text = _CONTROL.sub(" ", text)
    if not console.encoding.startswith("utf"):
        text = text.translate(str.maketrans("×–−·“”", 'x--|""'))
        text = text.encode(console.encoding, "replace").decode(console.encoding)
    return Text(text, style)


def _aligned(cells: Sequence[Sequence[str]], width: int) -> Iterator[Text]:
    """The last columns matter least, so they give way on a narrow screen."""
    if not cells:
        return
    columns = list(zip(*cells, strict=True))
    while len(columns) > 3 and sum(max(map(cell_len, each)) + 2 for each in columns) - 2 > width:
        columns.pop()
    is_figure = [all(re.match(r"[-−+]?\d|$", cell) for cell in each[1:]) for each in columns]
    rows = padded(list(zip(*columns, strict=True)), "".join("<>"[each] for each in is_figure))
    for position, row in enumerate(rows):
        yield Text("  ".join(row).rstrip(), "" if position else "bold")
