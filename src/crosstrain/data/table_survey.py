"""Guess what a table's columns are for, from their names and cells. Only `init` does this."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from crosstrain.data.sources.ambiguities import as_yaml
from crosstrain.data.sources.naming import is_image_name, split_named, words_of
from crosstrain.data.sources.tables.columns import INDICES, Cell
from crosstrain.data.sources.tables.label_sets import bracketed, separator_of
from crosstrain.data.sources.tables.numbers import is_empty, is_number
from crosstrain.data.sources.tables.table import Table, class_named, flag_in
from crosstrain.study.experiments import ObjectiveName

_VALUES_KEPT, _MOST_CATEGORIES, _MOST_NUMBERED_CLASSES = 2000, 100, 20
_CLASSES = ("label", "class", "class_name")
_LISTS = ("labels", "tags", "genres", "topics", "categories", "classes", "targets")
_LABELS = (*_CLASSES, "target", "y", *_LISTS)
_OUTCOMES = ("survived", "outcome", "churn", "diagnosis", "sentiment", "species")
_TEXTS = {"text", "sentence", "review", "content", "question", "answer", "query", "passage"}
_TEXTS |= {"premise", "hypothesis", "context"}
_WORD = re.compile(r"[\u2e80-\u9fff]{1,2}|[^\s\u2e80-\u9fff]+")


@dataclass(eq=False)
class Column:
    name: str
    values: set[str] = field(default_factory=set)
    """The first few thousand different cells."""
    filled: int = 0
    counts: Counter[str] = field(default_factory=Counter)

    def note(self, cell: Cell) -> None:
        if isinstance(cell, bytes) or is_image_name(cell):
            self.counts["images"] += 1
        elif is_empty(cell):
            return
        elif is_number(cell):
            self.counts["numbers"] += 1
        self.filled += 1
        if isinstance(cell, str) and len(self.values) < _VALUES_KEPT:
            self.values.add(cell if cell in self.values else class_named(cell))

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def is_varied(self) -> bool:
        return len(self.values) > min(self.filled, _VALUES_KEPT) / 2

    @property
    def has_numbers(self) -> bool:
        """A stray word does not make categories of numbers. The reader will point it out."""
        return self.counts["numbers"] > 0.9 * self.filled

    @property
    def has_flags(self) -> bool:
        return bool(self.values) and all(flag_in(each) is not None for each in self.values)

    @property
    def has_lists(self) -> bool:
        if sum(bracketed(each) is not None for each in self.values) > len(self.values) / 2:
            return True
        separator, is_plural = separator_of(self.values), self.key in _LISTS
        parts = {part.strip() for each in self.values for part in each.split(separator)}
        if parts == self.values or (self.has_numbers and not is_plural):
            return False
        # Lists combine a few labels in many ways, where names with a comma in them do not.
        if separator == " ":
            return len(parts) < len(self.values) and (is_plural or all(map(str.isdecimal, parts)))
        return is_plural or len(parts) < len(self.values)

    @property
    def words(self) -> float:
        return sum(len(_WORD.findall(each)) for each in self.values) / max(1, len(self.values))

    @property
    def is_named_text(self) -> bool:
        return not _TEXTS.isdisjoint(words_of(self.name)[-1:] + words_of(self.name)[:1])

    def kind(self) -> str:
        """Say what the column could give a model: a key of `columns`, or nothing."""
        if self.counts["images"] > self.filled / 2:
            return "image"
        is_id = self.key in INDICES or (words_of(self.name)[-1:] == ["id"] and self.is_varied)
        if is_id or len(self.values) < 2:
            return ""
        if self.has_numbers:
            return "features"
        if bracketed(min(self.values)) is not None and self.has_lists:
            return ""
        is_long = self.words >= 3 and len(self.values) > _MOST_NUMBERED_CLASSES
        is_prose = is_long or (self.words >= 2 and self.is_varied)
        if is_prose or (self.is_named_text and self.is_varied) or self.key in _TEXTS:
            return "text"
        is_few = len(self.values) <= _MOST_CATEGORIES and not self.is_varied
        return "categories" if is_few else ""

    def objective(self) -> ObjectiveName:
        if self.has_lists:
            return "multi_label"
        is_whole = all(re.fullmatch(r"-?\d+(\.0+)?(?i:e\+\d+)?", each) for each in self.values)
        is_few = len(self.values) <= max(2, min(_MOST_NUMBERED_CLASSES, self.filled / 4))
        is_named = self.key in _CLASSES and not self.is_varied
        are_classes = not self.has_numbers or (is_whole and (is_few or is_named))
        return "classification" if are_classes else "regression"


class TableReading(NamedTuple):
    options: dict[str, Any]
    """Those of the dataset, but for its source. A table of images has only its labels here."""
    objective: ObjectiveName
    remarks: tuple[str, ...]
    """What was guessed or left out, and the other readings."""


def guess_reading(tables: Sequence[Table], tests: Sequence[Table] = ()) -> TableReading | None:
    """`tests` may lack the labels, which shows which they are."""
    (columns, rows), (tested, test_rows) = _profile(tables), _profile(tests)
    splits = [c for c in columns if c.values and all(map(split_named, c.values))][:1]
    columns = [each for each in columns if each not in splits]
    given = {each.key for each in tested if each.filled}
    withheld = [each for each in columns if tested and each.filled and each.key not in given]
    choices, is_sure = _label_choices(columns, withheld)
    if not choices:
        return None
    labels, *others = choices
    inputs = [each for each in columns if each not in labels]
    chosen, unused = _inputs(inputs)
    named = {kind: _names(each) for kind, each in chosen.items()} | {"label": _names(labels)}
    options: dict[str, Any] = {"columns": named | ({"split": splits[0].name} if splits else {})}
    if numbers := {each.key for each in chosen.get("features", ())}:
        counts = [(c, rows) for c in columns] + [(c, test_rows) for c in tested]
        has_gaps = any(each.key in numbers and each.filled < total for each, total in counts)
        options |= ({"missing": "median"} if has_gaps else {}) | {"standardise": True}
    remarks = [] if is_sure else [f"The label is a guess: {_described(labels)}."]
    remarks += [f"It may instead be {_described(each)}." for each in others if not is_sure]
    if not (is_sure or others):
        remarks.append("For another, exchange the names under `columns`, and check `objective`.")
    if unused and chosen:
        remarks.append(f"These columns are not read: {as_yaml([each.name for each in unused])}.")
    return TableReading(options, _objective(labels), tuple(remarks))


def _profile(tables: Sequence[Table]) -> tuple[list[Column], int]:
    columns: dict[str, Column] = {}
    rows = 0
    for table in tables:
        with table.reading():
            for cells in table.all_cells():
                rows += 1
                for name, cell in cells.items():
                    if (key := name.lower()) not in columns:
                        columns[key] = Column(name)
                    columns[key].note(cell)
    return list(columns.values()), rows


def _label_choices(
    columns: list[Column], withheld: list[Column]
) -> tuple[list[list[Column]], bool]:
    """List the sets of columns that may be the labels, likeliest first, and say if that is sure."""
    named = [each for each in columns if each.key in _LABELS]
    # A `y` among the other columns may well be a coordinate.
    if len(named) == 1 and not withheld and (named[0].key != "y" or named[0] is columns[-1]):
        return [named], True
    if len(withheld) == 1 or (withheld and all(each.has_flags for each in withheld)):
        return [withheld], True
    kinds = {each.key: each.kind() for each in columns}
    usable = [c for c in columns if kinds[c.key] in ("features", "categories") or c.has_lists]
    if not usable or len(columns) < 2:
        return [], False
    flags, last = [each for each in usable if each.has_flags], usable[-1]
    if len(usable) == 1 or (flags == usable and {"text", "image"} & {*kinds.values()}):
        return [usable], True
    prefixed = [each for each in flags if {"label", "target", "tag"} & {*words_of(each.name)[:1]}]
    run = list(takewhile(lambda each: each.values == last.values, reversed(usable)))[::-1]
    run = run if last.has_flags and len(run) > 1 and len(run) < len(columns) else []
    is_long = len(run) > 2 or len({re.sub(r"\d+|_.*", "", each.key) for each in run}) == 1
    prices = [each for each in usable if words_of(each.name)[-1:] == ["price"]]
    choices = [
        prefixed,
        *([each] for each in named if each.key != "y"),
        *([each] for each in usable if each.key in _OUTCOMES),
        *(
            [each]
            for each in usable
            if each.has_lists and (kinds[each.key] != "text" or each.words < 5)
        ),
        run if is_long else [],
        prices[-1:] if last.objective() == "regression" else [],
        [last],
        run or (flags if len(flags) > 1 else []),
        prices[-1:],
        *([each] for each in named),
    ]
    unique = {tuple(c.key for c in each): each for each in choices if each}
    return list(unique.values()), False


def _inputs(columns: list[Column]) -> tuple[dict[str, list[Column]], list[Column]]:
    """Choose the inputs by their keys of `columns`, and list the columns that are left over."""
    found: dict[str, list[Column]] = {
        k: [] for k in ("image", "text", "features", "categories", "")
    }
    for each in columns:
        found[each.kind()].append(each)
    if found["image"]:
        return {}, []
    texts = ([each for each in found["text"] if each.is_named_text] or found["text"])[:2]
    if texts and (not found["features"] or any(c.is_named_text or c.words >= 8 for c in texts)):
        chosen = {"text": texts}
    else:
        chosen = {kind: found[kind] for kind in ("features", "categories") if found[kind]}
    used = {each.key for kind in chosen.values() for each in kind}
    return chosen, [each for each in columns if each.key not in used]


def _names(columns: list[Column]) -> str | list[str]:
    return columns[0].name if len(columns) == 1 else [each.name for each in columns]


def _objective(labels: list[Column]) -> ObjectiveName:
    return "multi_label" if len(labels) > 1 else labels[0].objective()


def _described(labels: list[Column]) -> str:
    return f"`label: {as_yaml(_names(labels))}` with `objective: {_objective(labels)}`"
