"""Match a dataset's classes to the labels of a trained classifier."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def labels_of(id2label: Mapping[Any, Any], label2id: Mapping[Any, Any] | None) -> tuple[str, ...]:
    """List a head's labels by row. Some configs name them in `label2id` alone."""
    by_row = {int(row): str(name) for row, name in id2label.items()}
    inverse = {str(row): str(name) for name, row in (label2id or {}).items()}
    labels = tuple(by_row[row] for row in sorted(by_row))
    if are_unnamed(labels) and inverse.keys() == set(map(str, range(len(labels)))):
        return tuple(inverse[str(row)] for row in range(len(labels)))
    return labels


def are_unnamed(labels: Sequence[str]) -> bool:
    return all(label == f"LABEL_{row}" for row, label in enumerate(labels))


def rows_of(classes: Sequence[str], labels: Sequence[str]) -> tuple[int, ...] | None:
    """Give the head's row for each class, or None unless every class has a row of its own."""
    for spelling in (str, _loosely):
        if rows := _by_name(classes, labels, spelling):
            return rows
    if len(classes) != len(labels):
        return None
    # Classes that are numbered from 0, or from 1, are the rows' numbers.
    for first in (0, 1):
        if rows := _by_name(classes, [str(first + row) for row in range(len(labels))], _as_number):
            return rows
    return None


def _by_name(
    classes: Sequence[str], labels: Sequence[str], spelling: Callable[[str], str]
) -> tuple[int, ...] | None:
    found: dict[str, list[int]] = {}
    for row, label in enumerate(labels):
        found.setdefault(spelling(label), []).append(row)
    candidates = [found.get(spelling(name), []) for name in classes]
    rows = tuple(each[0] for each in candidates if len(each) == 1)
    return rows if len(set(rows)) == len(classes) else None


def _loosely(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).casefold().strip()
    # A hyphen at the start is a minus sign.
    return _as_number(re.sub(r"(?<=.)[\s_-]+", " ", name))


def _as_number(name: str) -> str:
    number = re.fullmatch(r"(-?[0-9]+)(\.0*)?", name)
    return str(int(number[1])) if number else name
