"""The wording that the terminal and the page share."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from crosstrain.diff.findings import Difference, Findings
from crosstrain.wording import counted, listed


class Group(NamedTuple):
    """Differences with one cause, such as the same epsilon in every norm."""

    first: Difference
    others: list[Difference]

    @property
    def sentence(self) -> str:
        each = self.first
        names = [
            f"`{name}`" if name else "the model itself"
            for name in (each.path_a or each.a, each.path_b or each.b)
        ]
        if each.a == each.b or not (each.path_a or each.path_b):
            return f"{names[0] if each.path_a else 'the model itself'} differs: {each.cause}"
        return f"{names[0]} and {names[1]} differ: {each.cause}"

    @property
    def repeats(self) -> str:
        if not self.others:
            return ""
        names = listed(f"`{each.path_a or each.a}`" for each in self.others)
        return f"and likewise in {counted(len(self.others), 'more place')}: {names}"


def grouped(differences: Iterable[Difference]) -> list[Group]:
    groups: dict[tuple[str, str], Group] = {}
    for each in differences:
        kind = re.sub(r"`[^`]*`( \(\S+\))?", "", each.cause)
        # Initialisers differ from tensor to tensor, and the rates of dropouts from block to block.
        varies = each.stage == "dropout" or "initialiser" in kind
        key = each.stage, re.sub(r"-?[0-9][0-9.e-]*", "", kind) if varies else kind
        if key in groups:
            groups[key].others.append(each)
        else:
            groups[key] = Group(each, [])
    return list(groups.values())


def headline(findings: Findings) -> str:
    if findings.differences:
        kinds, count = len(grouped(findings.differences)), len(findings.differences)
        causes = f", with {counted(kinds, 'cause')}" if kinds < count else ""
        return f"Different: A and B part in {counted(count, 'place')}{causes}."
    if findings.not_compared:
        return "Undecided: all that ran agrees, but not all could be compared."
    warnings = (
        f", with {counted(len(grouped(findings.warnings)), 'warning')}" if findings.warnings else ""
    )
    return f"Same: A and B compute the same, up to rounding{warnings}."


def extent(findings: Findings) -> str:
    matched = findings.side_b.tensors - len(findings.unmatched_b)
    ours = counted(findings.side_b.tensors, "tensor")
    text = f"Matched {matched:,} of B's {ours} to A's {findings.side_a.tensors:,}."
    if findings.differences:
        return text
    worst = max((each.error for each in findings.layers), default=0.0)
    return f"{text} The largest error of a layer is {worst:.1g}."
