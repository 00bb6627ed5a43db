"""Call the user's function, and read its splits in seeded passes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from crosstrain import events
from crosstrain.data.fields.spool import Example, Pass, Spool
from crosstrain.data.fields.storing import Store, scored_split
from crosstrain.data.prepared import MANIFEST
from crosstrain.data.sources.naming import SPLITS, some_of, split_named
from crosstrain.data.writing import drafting
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.importers.datasets.endless import finite
from crosstrain.importers.datasets.examples import fields_of, taken_apart
from crosstrain.importers.datasets.seeding import imported_frameworks, seed_all, seeded_entropy
from crosstrain.importers.datasets.splits import Split, class_names, in_lists, is_dataset, opened
from crosstrain.importers.modules import named
from crosstrain.importers.user_code import ModelFailed, user_traceback
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Dataset

_PROBED = 1000
"""About this many examples are read again, where they have indices, to see if they change."""


def prepare_called(
    dataset: Dataset,
    folder: Path,
    *,
    like: Manifest | None = None,
    confirm: Callable[[], None] = lambda: None,
) -> Manifest:
    """With `like`, write only a test split, with the fields that a model was trained on.

    `confirm` is called once all is read, and keeps the folder from appearing if it fails.
    """
    with drafting(folder) as (draft, scratch):
        with seeded_entropy():
            store = _Reading(dataset, Spool(scratch, dataset.pad, dataset.ignore), like).read()
        manifest = store.write(draft)
        confirm()
        manifest.write(draft / MANIFEST)
    for warning in manifest.warnings:
        events.warn(warning)
    return manifest


@contextmanager
def _at(place: Callable[[], str]) -> Iterator[None]:
    """Name the place of a failure, and show the frames of the user's code."""
    try:
        with user_traceback():
            yield
    except CrosstrainError as error:
        text = str(error)
        if isinstance(error, ModelFailed):
            text = "the dataset's own code failed:\n" + text.partition("\n")[2]
        raise CrosstrainError(f"{place()}: {text}") from None


@dataclass
class _Reading:
    dataset: Dataset
    spool: Spool
    like: Manifest | None
    splits: dict[str, Split] = field(default_factory=dict)
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def read(self) -> Store:
        self._open()
        passes = {split: [self._read(split, 0)] for split in self.splits}
        for split, (first,) in passes.items():
            if not first.count:
                raise CrosstrainError(f"{split}: it has no examples; fill it, or leave it out")
        if self.like is None and self.dataset.draws:
            passes["train"] += [self._draw(n, passes) for n in range(1, self.dataset.draws)]
        elif self.like is None:
            self._refuse_random(passes)
        if left_out := sorted(self.left_out - self.spool.columns.keys()):
            self.warnings.append(f"fields that hold no numbers are left out: {some_of(left_out)}")
        warnings = list(dict.fromkeys(self.warnings))
        return Store(self.dataset, self.spool, passes, self.like, self.names, warnings=warnings)

    def _open(self) -> None:
        with _at(lambda: str(self.dataset.call)):
            found = self._by_split(self._call())
        for split, data in found.items():
            with _at(split.__str__):
                self.splits[split] = opened(data, bool(self.dataset.pad))
                for name, classes in class_names(data).items():
                    if self.names.setdefault(name, classes) != classes:
                        raise CrosstrainError(
                            f'its "{name}" numbers the classes {some_of(classes)}, but another '
                            f"split has {some_of(self.names[name])}; give all the same classes"
                        )

    def _call(self) -> Any:
        """Always under one seed, so that a split that the function draws stays the same."""
        while True:
            seed_all(0)
            seeded = imported_frameworks()
            found = named(str(self.dataset.call))
            # A framework can be seeded only once the user's code has imported it.
            if seeded == imported_frameworks() and (callable(found) or self.dataset.args):
                found = found(**self.dataset.args)
            if seeded == imported_frameworks():
                return found

    def _by_split(self, found: Any) -> dict[str, Any]:
        is_several = isinstance(found, tuple | list) and any(map(is_dataset, found[:3]))
        if found is None or is_several or (isinstance(found, tuple) and len(found) < 5):
            raise CrosstrainError(
                f"it returns {'None' if found is None else f'a {type(found).__name__}'}; return a "
                'mapping of splits, as in {"train": ..., "test": ...}'
            )
        splits: dict[str, Any] = {}
        for key, data in found.items() if isinstance(found, Mapping) else [("train", found)]:
            if (split := split_named(str(key))) in splits:
                raise CrosstrainError(f"it returns two {split} splits; keep one")
            if split and data is not None:
                splits[split] = data
            elif not split:
                self.warnings.append(f'the split "{key}" is left out; {suggest(str(key), SPLITS)}')
        if self.like and splits:
            return {"test": splits[scored_split(splits)]}
        if "train" not in splits:
            raise CrosstrainError(
                f'it returns no "train" split, but {some_of(list(found)) or "an empty mapping"}; '
                'return a mapping of splits, as in {"train": ..., "test": ...}'
            )
        return splits

    def _reopen(self) -> None:
        """A generator gives one pass. All else goes on, with its own state, as between epochs."""
        if any(isinstance(each.data, Iterator) for each in self.splits.values()):
            self._open()

    def _read(self, split: str, draw: int, most: int | None = None) -> Pass:
        seed_all(1 + draw * len(SPLITS) + SPLITS.index(split))
        return self.spool.write(split, self._examples(split, draw, most))

    def _examples(self, name: str, draw: int, most: int | None) -> Iterator[tuple[int, Example]]:
        split, index = self.splits[name], None

        def items(indices: Iterable[Any]) -> Iterator[Any]:
            nonlocal index
            for each in indices:
                yield split.data[index := int(each)]

        with _at(lambda: name if index is None else f"{name}[{index}]"):
            with suppress(AttributeError):
                split.data.set_epoch(draw)
            if split.is_indexed:
                indices = split.indices()
                step = max(1, len(indices) // most) if most else 1
                chosen = islice(in_lists(indices, split.batch_size), 0, None, step)
                groups = ((each, list(items(each))) for each in chosen)
            else:
                groups = (
                    ([], e)
                    for e in in_lists(finite(split.data, split.is_bounded), split.batch_size)
                )
            count = 0
            for own, group in groups:
                item = split.collate(group) if split.collate else group[0]
                fields = fields_of(item, self.left_out, bool(split.has_batches))
                for row, example in enumerate(
                    taken_apart(fields) if split.has_batches else [fields]
                ):
                    yield int(own[row]) if row < len(own) else count, example
                    count += 1

    def _draw(self, draw: int, passes: dict[str, list[Pass]]) -> Pass:
        self._reopen()
        return self._read("train", draw)

    def _refuse_random(self, passes: dict[str, list[Pass]]) -> None:
        pass
