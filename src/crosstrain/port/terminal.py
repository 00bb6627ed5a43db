"""What `port` says when it has finished."""

import textwrap
from pathlib import Path
from typing import Any

from crosstrain.diff.findings import Findings
from crosstrain.diff.render import terminal
from crosstrain.port.command import Outcome
from crosstrain.port.summary import LOSS_TEST, MODEL, TEST
from crosstrain.tables import printable

_WRAPPER = textwrap.TextWrapper(
    100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
)


def describe(outcome: Outcome) -> str:
    folder, names = outcome.files[0].parent, [each.name for each in outcome.files]
    lines = [f"{folder}: {', '.join(names)}", outcome.summary.description]
    lines += (f"note: {each}" for each in outcome.summary.notes)
    lines += (f"{name} fails: {said}" for name, said in outcome.failures.items())
    lines += (f"{e} passes." for e in (TEST, LOSS_TEST) if e in names and not outcome.failures)
    parts = ["\n".join(_WRAPPER.fill(printable(each)) for each in lines)]
    if findings := outcome.findings:
        parts.append(terminal.describe(_moved(findings, folder / MODEL)))
    if not outcome.is_proven:
        parts.append(f"The port is NOT proven, so it was put in {folder}.")
    return "\n\n".join(parts)


def _moved(findings: Findings, file: Path) -> Findings:
    """The port was compared in a scratch folder, which has gone."""
    changes: dict[str, Any] = {
        "side_b": findings.side_b.model_copy(update={"source": f"{file}:load"})
    }
    for name in ("differences", "warnings"):
        changes[name] = tuple(
            each.model_copy(update={"line_b": f"{file}:{each.line_b.rpartition(':')[2]}"})
            if each.line_b and f"{MODEL}:" in each.line_b
            else each
            for each in getattr(findings, name)
        )
    return findings.model_copy(update=changes)
