"""The findings, in about a screen of text."""

import textwrap
from collections.abc import Iterator, Sequence

from crosstrain.diff.findings import Findings
from crosstrain.diff.render.groups import Group, extent, grouped, headline
from crosstrain.tables import printable
from crosstrain.wording import counted, listed

_WIDTH = 100
_MOST_IN_FULL, _MOST_IN_BRIEF, _MOST_OTHERS = 3, 4, 3


def describe(findings: Findings) -> str:
    parts = [
        [f"A: {findings.side_a}", f"B: {findings.side_b}"],
        [headline(findings), extent(findings)],
        list(_differences(grouped(findings.differences))),
        [
            *(
                f"unmatched in {label}: {listed(names)}"
                for label, names in (("A", findings.unmatched_a), ("B", findings.unmatched_b))
                if names
            ),
            *_few("not compared", findings.not_compared),
            *_few("warning", [_in_brief(each) for each in grouped(findings.warnings)]),
            *_few("note", findings.notes[::-1]),
        ],
    ]
    return "\n\n".join("\n".join(map(_wrapped, lines)) for lines in parts if lines)


def _differences(groups: Sequence[Group]) -> Iterator[str]:
    for number, group in enumerate(groups[: _MOST_IN_FULL + _MOST_IN_BRIEF], 1):
        each = group.first
        if number > _MOST_IN_FULL:
            yield f"{number}. {_in_brief(group)}"
            continue
        yield f"{number}. {group.sentence}"
        lines = [
            f"{label}: {line}" for label, line in (("A", each.line_a), ("B", each.line_b)) if line
        ]
        yield "   " + "  ".join([*lines, f"({each.stage}, error {each.error:.2g})"])
        yield from [f"   {group.repeats}"] if group.others else []
    if (rest := len(groups) - _MOST_IN_FULL - _MOST_IN_BRIEF) > 0:
        yield f"and {counted(rest, 'more cause')}; --json or --html lists all"


def _in_brief(group: Group) -> str:
    return group.sentence + (f" (and {len(group.others):,} more)" if group.others else "")


def _few(label: str, lines: Sequence[str]) -> Iterator[str]:
    yield from (f"{label}: {line}" for line in lines[:_MOST_OTHERS])
    if len(lines) > _MOST_OTHERS:
        yield f"{label}: and {len(lines) - _MOST_OTHERS:,} more; --json or --html lists all"


def _wrapped(line: str) -> str:
    return textwrap.fill(
        printable(line),
        _WIDTH,
        subsequent_indent="   ",
        break_long_words=False,
        break_on_hyphens=False,
    )
