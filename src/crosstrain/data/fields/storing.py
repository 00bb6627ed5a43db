"""Deal spooled examples into splits, pad them, and write a file for each field."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import chain, combinations, compress, islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from crosstrain.data import checks, selection
from crosstrain.data.fields.spool import KINDS, Column, Example, Pass, Spool, found_in, trimmed
from crosstrain.data.prepared import READERS, numbered_file
from crosstrain.data.roles import LABEL
from crosstrain.data.sources.naming import SPLITS, some_of
from crosstrain.data.sources.source import Rows, Source, in_blocks, split_numbers
from crosstrain.data.writing import appending, check_room
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.graph.graph import LABELS
from crosstrain.results.records import FieldSpec, Manifest
from crosstrain.study.datasets import Dataset

LABEL_NAMES = (LABEL, f"{LABEL}s")
_MOST_LABEL_CLASSES, _MOST_CLASSES, _MOST_MASK_CLASSES = 1 << 20, 1 << 13, 1 << 10
"""Larger whole numbers are taken for measurements or ids, which have no classes."""
_FOR_A_LIMIT = 10_000
_BLOCK_BYTES, _BLOCK_ROWS = 1 << 20, 1 << 10


@dataclass
class Store:
    dataset: Dataset
    spool: Spool
    passes: dict[str, list[Pass]]
    """Each split of the source has one, but the training split has one for each draw."""
    like: Manifest | None = None
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The classes of the fields whose source names them."""
    kinds: Mapping[str, Any] = field(default_factory=dict)
    """The kinds of the fields that are not plain arrays."""
    padded: Sequence[str] = ()
    """The splits that came in batches, whose padding is no part of an example's length."""
    warnings: list[str] = field(default_factory=list)
    _length_axes: dict[str, tuple[str, int]] = field(default_factory=dict)

    def write(self, folder: Path) -> Manifest:
        fields = self._fields()
        label = next((n for n in LABEL_NAMES if n in fields and _is_class(fields[n])), None)
        source = self._dealt(label, fields[label].classes if label else ())
        totals = {s: n for k, s in enumerate(SPLITS) if (n := int(source.class_counts(k).sum()))}
        print("preparing " + ", ".join(f"{n:,} {split}" for split, n in totals.items()), flush=True)
        counts = {s: self._write_split(folder, s, n, source, fields) for s, n in totals.items()}
        for name in filter(lambda name: _is_class(fields[name]), list(fields)):
            own = {split: tuple(each[name].tolist()) for split, each in counts.items()}
            fields[name] = fields[name].model_copy(update={"class_counts": own})
        has_masks = any(len(each.shape) == 2 and each.classes for each in fields.values())
        manifest = Manifest(
            classes=(),
            shape=(),
            class_counts={split: (count,) for split, count in totals.items()},
            versions={"numpy": version("numpy"), "readers": str(READERS)},
            ignore=self.dataset.ignore if has_masks else None,
            fields=fields,
            draws=len(self.passes.get("train", ())) or 1,
        )
        if self.like is None:
            self.warnings += self._overlaps(source, totals)
        if self.like is None and label and label in self.names:
            labelled = fields[label].model_dump(include={"classes", "class_counts"})
            self.warnings += checks.class_warnings(manifest.model_copy(update=labelled))
        return manifest.model_copy(update={"warnings": tuple(self.warnings)})

    def _fields(self) -> dict[str, FieldSpec]:
        columns, fields = self.spool.columns, {}
        for name in self.dataset.pad:
            if name not in columns and self.like is None:
                raise CrosstrainError(f'pad: there is no field "{name}"; {suggest(name, columns)}')
        for name, column in columns.items():
            try:
                fields[name] = self._describe(name, column)
            except CrosstrainError as error:
                raise CrosstrainError(f'the field "{name}" {error}') from None
        for name in filter(self.dataset.pad.__contains__, columns):
            if (length := f"{name}_length") in columns:
                self.warnings.append(f'pad: the dataset has its own "{length}", which is kept')
                continue
            sides = zip(columns[name].shortest, fields[name].shape, strict=True)
            self._length_axes[length] = name, int(np.argmax([low < high for low, high in sides]))
            fields[length] = FieldSpec(shape=(), dtype="int64")
        if self.like is None:
            return fields
        for name in self.like.roles.values() or self.like.fields:
            if name not in fields:
                raise CrosstrainError(
                    f'the model was trained with a field "{name}"; these examples have '
                    f"{some_of(list(fields), 20)}"
                )
        return {name: fields[name] for name in self.like.fields if name in fields}

    def _describe(self, name: str, column: Column) -> FieldSpec:
        trained = self.like.fields.get(name) if self.like else None
        kind, padding = column.kind, self.dataset.pad.get(name)
        if trained and np.dtype(trained.dtype).kind == "f":
            kind = "f"
        bounds: list[float] = [column.low, column.high] if column.kinds else [0]
        if padding is not None:
            if not column.longest:
                raise CrosstrainError("is one number for each example; take it out of `pad`")
            if (kind == "i" and padding % 1) or (kind == "b" and padding not in (0, 1)):
                raise CrosstrainError(f"holds {KINDS[kind]}, so it cannot be padded with {padding}")
            bounds.append(padding)
        spec = FieldSpec(
            shape=column.longest,
            dtype=self._dtype(name, kind, column, bounds),
            kind=self.kinds.get(name, "array"),
            classes=self._classes(name, kind, column, padding),
        )
        if trained and self.like and name in (self.like.roles.values() or self.like.fields):
            return self._held_to(trained, name, spec, column)
        return spec

    def _dtype(self, name: str, kind: str, column: Column, bounds: list[float]) -> str:
        if kind != "i":
            return "float32" if kind == "f" else "bool"
        if not _fits("int32", bounds):
            self.warnings.append(
                f'the field "{name}" has whole numbers beyond 32 bits, which not every framework '
                "computes with; make it a float if a model or a loss takes it"
            )
        if self.kinds.get(name) == "tokens":
            return "int32"
        if np.prod(column.longest) == 1 and name not in self.kinds:
            return "int64"
        # Bytes are taken for pixels, and scaled, unless they come from the user's own code.
        has_bytes = self.dataset.call or name in self.kinds
        choices = ("uint8", "int16", "int32") if has_bytes else ("int16", "int32")
        return next((each for each in choices if _fits(each, bounds)), "int64")

    def _classes(
        self, name: str, kind: str, column: Column, padding: float | None
    ) -> tuple[str, ...]:
        shape, names = column.longest, tuple(self.names.get(name, ()))
        if self.kinds.get(name) in ("image", "tokens") or not column.kinds:
            return ()
        if shape in ((), (1,)) and kind != "f":
            most, high = _MOST_LABEL_CLASSES if name in LABEL_NAMES else _MOST_CLASSES, column.high
            if column.low < 0 and name in LABEL_NAMES:
                self.warnings.append(
                    f'{column.lowest_at}: the field "{name}" is {column.low}, so it cannot be a '
                    "class; number classes from 0, and leave out a split whose labels are withheld"
                )
        elif len(shape) == 2 and kind != "f" and padding in (None, 0, column.ignore):
            most, high = _MOST_MASK_CLASSES, column.highest_class
            if not high and column.high == column.ignore > 0 and self.dataset.call:
                self.warnings.append(
                    f'the field "{name}" holds only 0 and {column.ignore}, which is `ignore`; if '
                    "it is a mask of two classes, make them 0 and 1"
                )
        else:
            return ("0", "1") if len(shape) == 1 and column.is_binary and not padding else ()
        if column.low < 0 or high >= max(most, len(names)):
            return ()
        return names if high < len(names) else tuple(map(str, range(int(high) + 1)))

    def _held_to(self, trained: FieldSpec, name: str, spec: FieldSpec, column: Column) -> FieldSpec:
        """Give a field the shape and classes that a model was trained with."""
        pairs = zip(spec.shape, trained.shape, strict=False)
        can_pad = name in self.dataset.pad and all(own <= most for own, most in pairs)
        own, theirs = (np.dtype(each.dtype).kind.replace("u", "i") for each in (spec, trained))
        if spec.shape != trained.shape and not (can_pad and len(spec.shape) == len(trained.shape)):
            raise CrosstrainError(
                f"has the shape {spec.shape}, but the model was trained on {trained.shape}"
            )
        if own != theirs:
            raise CrosstrainError(
                f"holds {KINDS[own]}, but the model was trained on {KINDS[theirs]}"
            )
        high = column.highest_class if len(spec.shape) == 2 else column.high
        is_known = column.low >= 0 and high < len(trained.classes)
        is_named = name in self.names and not all(map(str.isdigit, trained.classes))
        is_label = self.like and self.like.classes and self.like.roles.get(LABELS) == name
        is_renamed = is_named and spec.classes != trained.classes[: len(spec.classes)]
        if is_renamed or (is_label and not is_known):
            raise CrosstrainError(
                f"has other classes than the model's, which are {some_of(trained.classes, 20)}"
            )
        classes = trained.classes if is_known else spec.classes
        dtype = np.promote_types(spec.dtype, trained.dtype).name
        return spec.model_copy(update={"shape": trained.shape, "dtype": dtype, "classes": classes})

    def _dealt(self, label: str | None, classes: tuple[str, ...]) -> Source:
        """Choose each example's split, as for any other source."""
        firsts = {split: passes[0] for split, passes in self.passes.items()}
        splits = split_numbers({split: each.count for split, each in firsts.items()})
        labels = np.memmap(self.spool.scratch / "labels", np.int32, "w+", shape=len(splits))
        if label:
            for index, example in enumerate(chain.from_iterable(firsts.values())):
                labels[index] = example[label].item()
        # Dealing reads no rows.
        source = Source(classes or ("",), labels, splits, cast("Rows", None))
        # Whole numbers that are mostly unlike each other are a regression's targets.
        if 2 * np.count_nonzero(sum(map(source.class_counts, range(len(SPLITS))))) > len(splits):
            source = source.with_classes(("",))
        if self.like is None:
            selection.fill_missing_splits(source, self.dataset.split)
        selection.apply_limit(source, self.dataset.limit)
        return source

    def _chosen(self, split: str, source: Source) -> tuple[list[Pass], np.ndarray]:
        """Give the passes that a split takes its examples from, and which of them it takes."""
        origin = split if split in self.passes else "train"
        earlier = list(self.passes)[: list(self.passes).index(origin)]
        start = sum(self.passes[each][0].count for each in earlier)
        passes = self.passes[origin] if split == origin else self.passes[origin][:1]
        return passes, source.splits[start : start + passes[0].count] == SPLITS.index(split)

    def _write_split(
        self, folder: Path, split: str, count: int, source: Source, fields: dict[str, FieldSpec]
    ) -> dict[str, np.ndarray]:
        """Return the counts of each field's classes, in the first draw."""
        passes, is_chosen = self._chosen(split, source)
        size = sum(int(np.prod(e.shape)) * np.dtype(e.dtype).itemsize for e in fields.values())
        check_room(folder, count * len(passes), size, "with these fields")
        counts = {n: np.zeros(len(e.classes), np.int64) for n, e in fields.items() if _is_class(e)}
        rows = min(_BLOCK_ROWS, max(1, _BLOCK_BYTES // max(1, size)))
        is_padded = (split if split in self.passes else "train") in self.padded
        with ExitStack() as stack:
            files = (numbered_file(folder, split, n) for n in range(len(fields)))
            appends = [stack.enter_context(appending(file)) for file in files]
            for each in passes:
                examples = compress(each, is_chosen)
                while block := list(islice(examples, rows)):
                    for append, (name, spec) in zip(appends, fields.items(), strict=True):
                        append(values := self._stacked(block, name, spec, is_padded))
                        if name in counts and each is passes[0]:
                            np.add.at(counts[name], values.astype(np.int64), 1)
        return counts

    def _stacked(
        self, examples: list[Example], name: str, spec: FieldSpec, is_padded: bool
    ) -> np.ndarray:
        if name in self._length_axes:
            padded, axis = self._length_axes[name]
            values = [each[padded] for each in examples]
            if is_padded:
                values = [trimmed(each, self.dataset.pad[padded]) for each in values]
            return np.array([each.shape[axis] for each in values], spec.dtype)
        if name not in self.dataset.pad:
            return np.array([each[name] for each in examples], spec.dtype)
        stacked = np.full((len(examples), *spec.shape), self.dataset.pad[name], spec.dtype)
        for row, example in zip(stacked, examples, strict=True):
            row[tuple(map(slice, example[name].shape))] = example[name]
        return stacked

    def _overlaps(self, source: Source, splits: Iterable[str]) -> Iterator[str]:
        hashes = {}
        for split in splits:
            passes, is_chosen = self._chosen(split, source)
            with (file := self.spool.scratch / f"{split}.hashes").open("wb") as stream:
                for start, block in chain.from_iterable(in_blocks(e.hashes) for e in passes):
                    stream.write(block[is_chosen[start : start + len(block)]].data)
            hashes[split] = np.memmap(file, np.uint64, "r")
        for earlier, later in combinations(hashes, 2):
            found = found_in(hashes[later], hashes[earlier], self.spool.scratch)
            if count := sum(map(np.count_nonzero, found)):
                yield (
                    f"{count:,} of the {len(hashes[later]):,} {later} examples "
                    f"{'is' if count == 1 else 'are'} identical to one in the {earlier} split, "
                    "which flatters the scores"
                )


def carved_splits(dataset: Dataset, found: Iterable[str]) -> list[str]:
    """List the splits that `split` takes from the training examples."""
    return [each for each in SPLITS[1:] if each not in found and getattr(dataset.split, each)]


def sample_sizes(dataset: Dataset, split: str, found: Iterable[str]) -> tuple[int, ...]:
    """Say how many examples a `limit` chooses among, so that a large source is not read whole."""
    limit = getattr(dataset.limit, split)
    is_divided = split == "train" and carved_splits(dataset, found)
    return (max(_FOR_A_LIMIT, 10 * limit),) if limit and not is_divided else ()


def thinned(indices: Sequence[int], sizes: Iterable[int]) -> Sequence[int]:
    """Take a fixed sample of each size in turn."""
    for size in sizes:
        if size < len(indices):
            chosen = np.random.default_rng(0).choice(len(indices), size, replace=False)
            indices = [indices[each] for each in sorted(chosen)]
    return indices


def scored_split(found: Iterable[str]) -> str:
    """Choose the split that a trained model is scored on: the test split, or the only one."""
    if "test" not in (splits := list(found)) and len(splits) != 1:
        raise CrosstrainError("the source has no test split")
    return "test" if "test" in splits else splits[0]


def _is_class(spec: FieldSpec) -> bool:
    return bool(spec.classes) and spec.shape in ((), (1,)) and spec.dtype != "float32"


def _fits(dtype: str, bounds: list[float]) -> bool:
    return bool(np.iinfo(dtype).min <= min(bounds) and max(bounds) <= np.iinfo(dtype).max)
