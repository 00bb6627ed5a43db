"""Make a source of tables, whose rows are images, texts or feature vectors."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from crosstrain.data.sources.images import source_of_files
from crosstrain.data.sources.source import TEST, Source, Targets
from crosstrain.data.sources.tables.features import FeatureRows
from crosstrain.data.sources.tables.label_sets import LabelSets
from crosstrain.data.sources.tables.listing import TableListing
from crosstrain.data.sources.tables.numbers import Numbers
from crosstrain.data.sources.tables.rows import EmbeddedImages, TextRows
from crosstrain.data.sources.tables.shards import unread_twin
from crosstrain.data.sources.tables.table import Table
from crosstrain.data.tokenizing import Tokenizer
from crosstrain.study.experiments import ObjectiveName


def read_tables(
    listings: Mapping[Table, TableListing],
    scratch: Path,
    tokenizer: Tokenizer | None,
    objective: ObjectiveName,
    left_out: Collection[Path] = (),
    known: tuple[str, ...] = (),
) -> Source:
    """`left_out` are the files that have no labels, and `known` a trained model's classes."""
    first, *_ = tables = list(listings)
    is_regression = objective == "regression"
    has_classes = not is_regression and objective != "multi_label"
    numbers = Numbers(tables, has_targets=is_regression)
    if first.lists_files:
        images = (image for listing in listings.values() for image in listing)
        images = (each if has_classes else each._replace(label="") for each in images)
        source = source_of_files(images, scratch)
    elif tokenizer:
        source = TextRows(tables, tokenizer).store(scratch / "rows", has_classes)
    else:
        rows = FeatureRows(numbers) if first.dataset.columns.vector else EmbeddedImages(tables)
        source = rows.store(scratch / "rows", has_classes)
    warnings = tuple(dict.fromkeys(each for table in tables for each in table.warnings))
    twin = None if TEST in source.splits else unread_twin(first.file)
    if twin and twin not in left_out:
        warnings += (
            f"{twin} is not read, and the test split is drawn from the training data; if it has "
            f"labels, set `{first.dataset.source}: {{train: {first.file}, test: {twin}}}`",
        )
    if is_regression:
        targets = (x for table in tables for row in table for x in numbers.targets(table, row))
        values = np.fromiter(targets, np.float32).reshape(len(source.labels), -1)
        source = replace(source, targets=Targets(first.roles.labels, values))
    elif not has_classes:
        labels = LabelSets(tables, known)
        source = replace(source, targets=labels.store(scratch / "labels", len(source.labels)))
        warnings += tuple(labels.warnings())
    corrections = {each for table in tables for each in table.corrections}
    if left_out and is_regression:
        corrections.add("withheld labels were taken for targets")
    return replace(source, warnings=warnings, corrections=tuple(sorted(corrections)))
