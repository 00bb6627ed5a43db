"""Find the held-out shards whose labels are withheld, as in GLUE and on Kaggle."""

import re
from collections.abc import Iterator, Sequence

from crosstrain.data.sources.tables.table import MissingColumns, Table
from crosstrain.errors import CrosstrainError

_EMPTY = re.compile(r"(?i)(nan)?")
_MINUS_ONE = re.compile(r"-1(\.0*)?")


def withheld(tables: Sequence[Table], *, may_skip: bool) -> list[Table]:
    """List the shards of each split that has no label at all, or refuse them."""
    training, found = [table for table in tables if table.split == "train"], []
    for split in ("validation", "test") if training else ():
        shards = [table for table in tables if table.split == split]
        if not (shards and _lack_labels(shards, training)):
            continue
        if not may_skip:
            next(iter(shards[0]))  # A missing column or an empty cell has a more exact message.
            raise CrosstrainError(
                f"{shards[0].file}: every label stands for none, as in a test split whose answers "
                "are withheld; leave this file out"
            )
        found += shards
    return found


def _lack_labels(shards: Sequence[Table], training: Sequence[Table]) -> bool:
    placeholders, is_empty = set(), True
    for label in (label for table in shards for label in _labels(table)):
        if not (_EMPTY.fullmatch(label) or _MINUS_ONE.fullmatch(label)):
            return False
        is_empty = False
        placeholders.add("-1" if _MINUS_ONE.fullmatch(label) else label)
    # Training may have a class of that name.
    placeholders.discard("")
    trained = (label for table in training for label in _labels(table)) if placeholders else ()
    names = ("-1" if _MINUS_ONE.fullmatch(label) else label for label in trained)
    return not is_empty and placeholders.isdisjoint(names)


def _labels(table: Table) -> Iterator[str]:
    """Yield the labels as they are written, or one empty label if there is no such column."""
    with table.reading():
        try:
            for _, cells in table.records():
                yield from (str(cells.get(name, "")) for name in table.roles.labels)
        except MissingColumns:
            # This fails in turn if the inputs are missing too.
            next(iter(type(table)(table.file, table.dataset, table.split, is_labelled=False)))
            yield ""
