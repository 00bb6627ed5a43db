"""From a dataset as the study describes it to the arrays that `prepared` opens."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from crosstrain import events
from crosstrain.data import checks, selection
from crosstrain.data.masked import fill_with_masks
from crosstrain.data.prepared import MANIFEST, open_split
from crosstrain.data.running_text import read_pieces, write_windows
from crosstrain.data.sources.naming import SPLITS
from crosstrain.data.sources.readers import Reader
from crosstrain.data.sources.source import TRAIN, Source
from crosstrain.data.storing import form_of, versions_of, write_splits
from crosstrain.data.tfds_fields import fill_with_fields
from crosstrain.data.tokenizing import Tokenizer, make_tokenizer
from crosstrain.data.writing import drafting
from crosstrain.errors import CrosstrainError
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Dataset
from crosstrain.study.experiments import ObjectiveName
from crosstrain.wording import counted


def prepare(
    dataset: Dataset,
    folder: Path,
    *,
    objective: ObjectiveName = "classification",
    like: Manifest | None = None,
    tokenizer: Tokenizer | None = None,
    confirm: Callable[[], None] = lambda: None,
) -> Manifest:
    """With `like` and its `tokenizer`, write only a test split, of its classes and shape.

    `confirm` is called once all is read, and keeps the folder from appearing if it fails.
    """
    with drafting(folder) as (draft, scratch):
        reader = Reader(as_trained(dataset, like) if like else dataset, scratch, objective)
        tidy = reader.as_the_user_knows_it
        with reader.naming_origins():
            if dataset.has_tokens and not dataset.fields:
                tokenizer = tokenizer or make_tokenizer(dataset, _texts(reader))
                tokenizer.save(draft)
            if dataset.fields:
                manifest = fill_with_fields(draft, reader, tokenizer, like)
            elif dataset.masks:
                manifest = fill_with_masks(draft, reader, like)
            elif tokenizer and dataset.text:
                manifest = _fill_with_text(draft, reader, tokenizer, like)
            else:
                manifest = _fill(draft, reader, reader.source(tokenizer, like), tokenizer, like)
        confirm()
        # Progress is read line by line, and a file's name may hold a line break.
        warnings = tuple(" ".join(tidy(each).splitlines()) for each in manifest.warnings)
        skipped = tuple(map(tidy, manifest.skipped))
        manifest = manifest.model_copy(update={"warnings": warnings, "skipped": skipped})
        manifest.write(draft / MANIFEST)
    for warning in manifest.warnings:
        events.warn(warning)
    return manifest


def as_trained(dataset: Dataset, like: Manifest) -> Dataset:
    """Check that a dataset has the columns that a model takes, and give it the model's options."""
    columns, encoding = dataset.columns, like.encoding
    if (
        like.vocabulary
        and dataset.has_tokens
        and like.vocabulary.is_paired != (len(columns.texts) > 1)
    ):
        wanted = "pairs of texts" if like.vocabulary.is_paired else "single texts"
        raise CrosstrainError(f"columns.text: the model was trained on {wanted}")
    found = len(columns.features or ()), len(columns.categories or ())
    if encoding and found != (encoding.numbers, len(encoding.categories)):
        raise CrosstrainError(
            f"the model was trained on a table with {counted(encoding.numbers, 'column')} of "
            f"`features` and {len(encoding.categories):,} of `categories`; give one like it"
        )
    if columns.categories and not encoding:
        raise CrosstrainError("columns.categories: the model was trained with none")
    if not encoding:
        return dataset.model_copy(update={"missing": None})
    # Columns with the model's names may come in any order. Renamed ones go by their places.
    if {name.strip().lower() for name in columns.vector} == set(encoding.columns):
        names, count = encoding.columns, encoding.numbers
        columns = columns.model_copy(
            update={"features": names[:count], "categories": names[count:]}
        )
    missing = "median" if encoding.medians else None
    return dataset.model_copy(update={"missing": missing, "columns": columns})


def _texts(reader: Reader) -> Iterator[str]:
    if (dataset := reader.dataset).text:
        yield from read_pieces(reader.locate(dataset), dataset.encoding)
    else:
        yield from (text for table in reader.tables() for row in table for text in row.inputs)


def _fill_with_text(
    folder: Path, reader: Reader, tokenizer: Tokenizer, like: Manifest | None
) -> Manifest:
    dataset, scratch, file = reader.dataset, reader.scratch, reader.locate(reader.dataset)
    counts = write_windows(file, dataset, tokenizer, folder, scratch, only_test=like is not None)
    print("prepared " + ", ".join(f"{n:,} {name}" for name, n in counts.items()), "windows")
    return Manifest(
        classes=(),
        shape=(dataset.context or 0,),
        class_counts={name: (count,) for name, count in counts.items()},
        vocabulary=tokenizer.vocabulary.model_copy(update={"padding": None}),
        versions=versions_of(tokenizer),
    )


def _fill(
    folder: Path, reader: Reader, source: Source, tokenizer: Tokenizer | None, like: Manifest | None
) -> Manifest:
    dataset, form = reader.dataset, form_of(reader.dataset, like)
    # Before the split is drawn, so that the result is that of a copy without the broken files.
    broken = source.rows.find_broken(len(source.labels), form) if dataset.skip_broken else {}
    skipped = tuple(f"{source.rows.name(index)}: {cause}" for index, cause in broken.items())
    if len(broken) == len(source.labels):
        raise CrosstrainError(f"every image is broken; the first is {skipped[0]}")
    if broken:
        source = selection.without(source, list(broken))
    if like is None:
        selection.fill_missing_splits(source, dataset.split)
    else:
        source = selection.as_test_split(source, source.classes if source.targets else like.classes)
    selection.apply_limit(source, dataset.limit)

    counts = {name: source.class_counts(split) for split, name in enumerate(SPLITS)}
    totals = {name: int(each.sum()) for name, each in counts.items() if each.any()}
    if like is None and not source.targets:
        checks.refuse_meaningless(source.classes, counts, dataset.class_depth is not None)
    print("preparing " + ", ".join(f"{n:,} {name}" for name, n in totals.items()), flush=True)
    if like is None:
        form = replace(form, encoding=source.rows.fit(lambda: source.indices(TRAIN)))
    shape = write_splits(source, totals, form, folder)
    if like is not None and shape != like.shape:
        raise CrosstrainError(
            f"the examples have shape {shape}, but the model was trained on {like.shape}"
        )
    floats = like.floats if like else source.floats
    names = source.targets.names if source.targets else source.classes
    is_regression = reader.objective == "regression" and bool(source.targets)
    manifest = Manifest(
        classes=() if is_regression else names,
        targets=names if is_regression else (),
        labelled_for="multi_label" if source.targets and not is_regression else None,
        encoding=form.encoding,
        vocabulary=tokenizer.describe(dataset) if tokenizer else None,
        shape=shape,
        class_counts={name: tuple(counts[name].tolist()) for name in totals},
        skipped=skipped,
        versions=versions_of(tokenizer),
        floats=floats if open_split(folder, "test").inputs.dtype != np.uint8 else None,
    )
    warnings = [*source.warnings, *source.rows.warnings(trains=like is None)]
    if like is not None and len(manifest.targets) != len(like.targets):
        raise CrosstrainError(
            f"it has {counted(len(manifest.targets), 'target')}, and the model {len(like.targets)}"
        )
    if tokenizer and tokenizer.cut:
        warnings.append(
            f"{tokenizer.cut:,} of the {sum(totals.values()):,} texts were cut short at "
            f"{shape[0]:,} tokens; a larger max_tokens keeps more"
        )
    if like is None:
        if manifest.labelled_for:
            warnings += checks.label_warnings(folder, manifest)
        elif manifest.classes:
            warnings += checks.class_warnings(manifest)
        # Rows of categories alone repeat by their nature.
        if dataset.columns.features or not dataset.columns.categories:
            warnings += checks.overlap_warnings(folder, manifest, source, reader.scratch)
    return manifest.model_copy(update={"warnings": tuple(warnings)})
