"""What `port` says when it has finished."""

import textwrap

from crosstrain.diff.render import terminal
from crosstrain.port.command import Outcome
from crosstrain.port.summary import MODEL, TEST
from crosstrain.tables import printable

_WIDTH = 100


def describe(outcome: Outcome) -> str:
    folder, names = outcome.files[0].parent, ", ".join(each.name for each in outcome.files)
    lines = [f"{folder}: {names}", outcome.summary.description]
    lines += (f"note: {each}" for each in outcome.summary.notes)
    lines += (f"{TEST}: {name} fails: {said}" for name, said in outcome.failures.items())
    if not outcome.failures:
        lines.append(f"{TEST} passes.")
    parts = [
        "\n".join(
            textwrap.fill(
                printable(each),
                _WIDTH,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
            for each in lines
        )
    ]
    if findings := outcome.findings:
        side = findings.side_b.model_copy(update={"source": f"{folder / MODEL}:load"})
        text = terminal.describe(findings.model_copy(update={"side_b": side}))
        parts.append(
            text.replace(findings.side_b.source.removesuffix(f"{MODEL}:load"), f"{folder}/")
        )
    if not outcome.is_proven:
        parts.append(f"The port is NOT proven, so it was put in {folder}.")
    return "\n\n".join(parts)
