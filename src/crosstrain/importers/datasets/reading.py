"""Call the user's function, and read its splits in seeded passes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain import events
from crosstrain.data.fields.spool import Example, Pass, Ragged, Spool, found_in
from crosstrain.data.fields.storing import Store, carved_splits, sample_sizes, scored_split
from crosstrain.data.prepared import MANIFEST, digest_of_examples
from crosstrain.data.roles import LABEL
from crosstrain.data.sources.naming import SPLITS, some_of, split_named
from crosstrain.data.writing import drafting
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.importers.datasets import tf_data
from crosstrain.importers.datasets.passes import Walk, failing_at
from crosstrain.importers.datasets.seeding import Seeds, imported_frameworks
from crosstrain.importers.datasets.splits import (
    Split,
    class_names,
    is_dataset,
    live_batch_sizes,
    opened,
)
from crosstrain.importers.modules import named
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Dataset

_PROBED = 1000
"""About this many examples are read again, where they have indices, to see if they change."""
_Item = tuple[int, Example]
_AS_BATCHES = "its items are taken for batches"
_AS_A_MAPPING = 'return a mapping of splits, as in {"train": ..., "test": ...}'


def prepare_called(dataset: Dataset, folder: Path, *, like: Manifest | None = None) -> Manifest:
    """With `like`, write only a test split, with the fields that a model was trained on."""
    with drafting(folder) as (draft, scratch):
        reading = _Reading(dataset, Spool(scratch, dataset.pad, dataset.ignore), like)
        with reading.seeds.in_place_of_the_system():
            store = reading.read()
        manifest = store.write(draft)
        manifest = manifest.model_copy(update={"digest": digest_of_examples(draft, manifest)})
        manifest.write(draft / MANIFEST)
    for warning in manifest.warnings:
        events.warn(warning)
    return manifest


@dataclass
class _Reading:
    dataset: Dataset
    spool: Spool
    like: Manifest | None
    seeds: Seeds = field(default_factory=Seeds)
    splits: dict[str, Split] = field(default_factory=dict)
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    has_batches: bool | None = None
    """Set once the shapes of a plain iterable's items have shown them to be batches."""
    is_in_place: bool = False
    """Whether each training example has one position in all passes."""

    def read(self) -> Store:
        passes = {split: [first] for split, first in self._first_passes().items()}
        if self.like is None and self.dataset.draws:
            self._draw(passes["train"], self.dataset.draws)
        elif self.like is None:
            self._refuse_random({split: first for split, (first,) in passes.items()})
        if left_out := sorted(self.left_out - self.spool.columns.keys()):
            self.warnings.append(f"fields that hold no numbers are left out: {some_of(left_out)}")
        return Store(
            self.dataset,
            self.spool,
            passes,
            self.like,
            self.names,
            padded=[n for n, each in self.splits.items() if each.has_batches and not each.collate],
            warnings=list(dict.fromkeys(self.warnings)),
        )

    def _first_passes(self) -> dict[str, Pass]:
        self._open(0)
        try:
            passes = {split: self._read(split, 0) for split in self.splits}
        except _AreBatches as found:
            self.warnings = [str(found)]
            self.has_batches = True
            self.spool.columns.clear()
            return self._first_passes()
        for split, first in passes.items():
            if not first.count:
                raise CrosstrainError(f"{split}: it has no examples; fill it, or leave it out")
        return passes

    def _open(self, draw: int) -> None:
        with failing_at(lambda: self.dataset.call), tf_data.traced_seeds(draw):
            found = self._by_split(self._call())
        for name, data in found.items():
            with failing_at(name.__str__):
                split, old = opened(data, bool(self.dataset.pad)), self.splits.get(name)
                if split.has_batches is None:
                    split = replace(split, has_batches=self.has_batches)
                if draw and old and split.is_tf_data:
                    tf_data.carry_state(old.data, split.data)
                if not (draw and old and not old.is_built_anew):
                    self.splits[name] = split
                self._name_classes(data)

    def _name_classes(self, data: Any) -> None:
        for name, classes in class_names(data).items():
            if self.names.setdefault(name, classes) != classes:
                raise CrosstrainError(
                    f'its "{name}" numbers the classes {some_of(classes)}, but another split has '
                    f"{some_of(self.names[name])}; give all splits the same classes"
                )

    def _call(self) -> Any:
        while True:
            self.seeds.for_call()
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
            kind = "None" if found is None else f"a {type(found).__name__}"
            raise CrosstrainError(f"it returns {kind}; {_AS_A_MAPPING}")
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
            keys = some_of(list(found)) or "an empty mapping"
            raise CrosstrainError(f'it returns no "train" split, but {keys}; {_AS_A_MAPPING}')
        return splits

    def _start_draw(self, draw: int) -> None:
        """What need not be built anew goes on with its own state, as it does between epochs."""
        if any(each.is_built_anew for each in self.splits.values()):
            self._open(draw)

    def _read(self, name: str, draw: int, *samples: int) -> Pass:
        split = self.splits[name]
        samples = (*sample_sizes(self.dataset, name, self.splits), *samples)
        self.seeds.for_pass(1 + draw * len(SPLITS) + SPLITS.index(name))
        with failing_at(name.__str__):
            split.set_epoch(draw)
        examples = iter(walk := Walk(name, split, self.left_out, samples))
        is_unsure = split.has_batches is None and not self.dataset.pad and not draw
        try:
            found = self.spool.write(
                name, self._unless_batches(name, examples) if is_unsure else examples
            )
        except Ragged as ragged:
            if is_unsure and self._is_short_batch(ragged.example) and not next(examples, None):
                raise _AreBatches(
                    f"{name}: {_AS_BATCHES}, since only the last is shorter"
                ) from None
            raise
        if split.dropped and not draw:
            self.warnings.append(
                f"{name}: up to {split.dropped:,} examples are never used, since the last batch is "
                "dropped; turn `drop_remainder` or `drop_last` off"
            )
        if name == "train":
            self.is_in_place = walk.is_in_place
        return found

    def _unless_batches(self, name: str, items: Iterator[_Item]) -> Iterator[_Item]:
        for index, first in islice(items, 1):
            rows = _shared_rows([each.shape for each in first.values()])
            is_first_stream = not (self.splits[name].is_indexed or self.spool.columns)
            if rows and is_first_stream and rows in live_batch_sizes():
                raise _AreBatches(f"{name}: {_AS_BATCHES}, since a loader's have {rows:,} rows too")
            if rows and LABEL in first and first[LABEL].ndim == 1 and name == "train":
                self.warnings.append(
                    f"train: each item has {rows:,} labels, and is taken for one example; if the "
                    "items are batches, return their loader, or yield `from zip(inputs, labels)`"
                )
            yield index, first
        yield from items

    def _is_short_batch(self, item: Example) -> bool:
        usual = [each.longest for each in self.spool.columns.values()]
        own = [each.shape for each in item.values()]
        is_alike = [each[1:] for each in own] == [each[1:] for each in usual]
        return is_alike and 0 < _shared_rows(own) < _shared_rows(usual)

    def _draw(self, passes: list[Pass], draws: int) -> None:
        first = passes[0]
        for draw in range(1, draws):
            self._start_draw(draw)
            passes.append(latest := self._read("train", draw))
            if latest.count != first.count:
                raise CrosstrainError(
                    f"draws: the first pass over train gives {first.count:,} examples, and pass "
                    f"{draw + 1} gives {latest.count:,}; make every pass as long"
                )
            # A field that is not augmented, such as the label, shows the order to be the same.
            is_in_place = self.is_in_place or first.orders.items() & latest.orders.items()
            if not is_in_place and (carved := carved_splits(self.dataset, self.splits)):
                raise CrosstrainError(
                    f"split: the training examples change places between draws, so those held out "
                    f"for {' and '.join(carved)} would also be trained on; return "
                    f"{'that split' if len(carved) == 1 else 'those splits'} from `call`, or the "
                    "dataset without shuffling"
                )
        if draws > 1 and not any(self._count_new(first, each) for each in passes[1:]):
            self.warnings.append(
                "draws: every pass gives the same examples; if the dataset augments, see that it "
                "does not set a seed of its own"
            )

    def _refuse_random(self, passes: dict[str, Pass]) -> None:
        self._start_draw(1)
        for name, first in passes.items():
            again = self._read(name, 1, _PROBED)
            if self._count_new(first, again) > self.splits[name].dropped:
                raise CrosstrainError(
                    f"{name}: {self._what_changes(first, again)} from one pass to the next, as "
                    "with random augmentation, and storing one pass would freeze it; set `draws: "
                    "N` to store N passes, of which epoch e takes pass e mod N"
                )
            again.file.unlink()

    def _count_new(self, first: Pass, again: Pass) -> int:
        found = found_in(again.hashes, first.hashes, self.spool.scratch)
        return again.count - sum(map(np.count_nonzero, found))

    def _what_changes(self, first: Pass, again: Pass) -> str:
        unseen = {
            e for example in islice(again, _PROBED) for e in self.spool.digests(example).items()
        }
        for example in first:
            unseen.difference_update(self.spool.digests(example).items())
        names = [name for name in self.spool.columns if name in dict(unseen)]
        if len(names) == 1:
            return f'the field "{names[0]}" changes'
        return f"the fields {some_of(names)} change" if names else "the examples change"


def _shared_rows(shapes: list[tuple[int, ...]]) -> int:
    """Give the first axis of several fields that could be a batch, or else 0."""
    is_shared = len(shapes) > 1 and len({each[:1] for each in shapes}) == 1
    return shapes[0][0] if is_shared and max(map(len, shapes)) > 1 else 0


class _AreBatches(Exception):
    """A split's items have turned out to be batches."""
