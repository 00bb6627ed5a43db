"""Prepare the chosen features of a TFDS set as named fields."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import numpy as np

from crosstrain.data.fields.spool import Example, Ragged, Spool
from crosstrain.data.fields.storing import Store, sample_sizes, scored_split, thinned
from crosstrain.data.sources.blobs import Blobs
from crosstrain.data.sources.decoding import Broken, decode
from crosstrain.data.sources.fitting import conform, conform_mask
from crosstrain.data.sources.naming import some_of
from crosstrain.data.sources.parallel import in_parallel
from crosstrain.data.sources.readers import Reader
from crosstrain.data.sources.remote import download_folder
from crosstrain.data.sources.source import Form
from crosstrain.data.sources.tfds_export import DESCRIPTION
from crosstrain.data.sources.tfds_features import FeatureExport, blobs_stem, unpacked
from crosstrain.data.tokenizing import Tokenizer, make_tokenizer
from crosstrain.errors import CrosstrainError, naming
from crosstrain.locks import hold
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import MAX_TOKENS, Dataset

_CHUNK = 16
_Stored = tuple[int, dict[str, bytes]]
_Decoded = tuple[int, dict[str, np.ndarray | str | Broken]]


def fill_with_fields(
    folder: Path, reader: Reader, tokenizer: Tokenizer | None, like: Manifest | None
) -> Manifest:
    dataset = reader.dataset
    hold(cached := download_folder(dataset))
    if not cached.is_dir():
        raise CrosstrainError(f"{dataset.tfds}: not downloaded yet; run the study")
    features = _Features(dataset, FeatureExport.read(cached / DESCRIPTION), cached, like)
    export = features.export
    kinds = {name: each.kind for name, each in export.features.items() if each.kind != "array"}
    if "tokens" in kinds.values():
        tokenizer = tokenizer or make_tokenizer(dataset, features.texts())
        tokenizer.save(folder)
    else:
        tokenizer = None
    spool = Spool(reader.scratch, dataset.pad, dataset.ignore)
    origins = {"test": scored_split(export.counts)} if like else {s: s for s in export.counts}
    passes = {}
    for split, origin in origins.items():
        indices = thinned(range(export.counts[origin]), sample_sizes(dataset, split, origins))
        try:
            passes[split] = [spool.write(split, features.examples(origin, indices, tokenizer))]
        except Ragged as ragged:
            if ragged.name not in kinds:
                raise
            cause = str(ragged).rpartition("; ")[0]
            raise CrosstrainError(f"{cause}; set the dataset's size, such as size: 64") from None
    warnings = list(export.warnings)
    if skipped := features.skipped:
        warnings.append(f"broken images skipped: {len(skipped):,} ({some_of(skipped, 3)})")
    if tokenizer and tokenizer.cut:
        warnings.append(f"{tokenizer.cut:,} texts were cut short; a larger max_tokens keeps more")
    names = {name: each.classes for name, each in export.features.items() if each.classes}
    manifest = Store(dataset, spool, passes, like, names, kinds, warnings=warnings).write(folder)
    update = {
        "vocabulary": tokenizer.vocabulary if tokenizer else None,
        "skipped": tuple(skipped),
        "versions": manifest.versions | {"pillow": version("pillow")},
    }
    return manifest.model_copy(update=update)


@dataclass
class _Features:
    dataset: Dataset
    export: FeatureExport
    folder: Path
    like: Manifest | None
    skipped: list[str] = field(default_factory=list)

    def texts(self) -> Iterator[str]:
        for name, feature in self.export.features.items():
            if feature.kind == "tokens":
                yield from (blob.decode(errors="replace") for blob in self._all_of(name))

    def examples(
        self, split: str, indices: Sequence[int], tokenizer: Tokenizer | None
    ) -> Iterator[tuple[int, Example]]:
        blobs = {name: self._blobs(split, name) for name in self.export.features}
        chunks = (
            [
                (n, {name: each[n] for name, each in blobs.items()})
                for n in indices[at : at + _CHUNK]
            ]
            for at in range(0, len(indices), _CHUNK)
        )
        forms = {name: self._form(name) for name in blobs}
        work = partial(_decoded, self.export, forms, self._binary_masks, self.dataset.ignore)
        for index, values in chain.from_iterable(in_parallel(work, chunks)):
            example = {}
            for name, value in values.items():
                place = f'{split}[{index}]: the field "{name}"'
                if isinstance(value, Broken):
                    self.skipped.append(f"{place}: {value.cause}")
                    if not self.dataset.skip_broken:
                        raise CrosstrainError(f"{self.skipped[-1]}; set skip_broken: true")
                    break
                if isinstance(value, str):
                    assert tokenizer
                    with naming(place):
                        value = tokenizer.row(value, self._length(name))
                example[name] = value
            else:
                yield index, example

    @cached_property
    def _binary_masks(self) -> set[str]:
        """In masks that hold only 0 and 255, 255 is class 1."""
        masks = (name for name, each in self.export.features.items() if each.kind == "mask")
        return {
            n for n in masks if all(np.isin(unpacked(e), (0, 255)).all() for e in self._all_of(n))
        }

    def _form(self, name: str) -> Form:
        dataset, feature = self.dataset, self.export.features[name]
        channels = dataset.channels or (1 if feature.channels == 1 else 3)
        form = Form(dataset.size, dataset.fit, channels, dataset.pixel_range, dataset.background)
        if (
            self.like
            and (trained := self.like.fields.get(name))
            and trained.kind in ("image", "mask")
        ):
            height, width, *rest = trained.shape
            return replace(form, size=(height, width), channels=rest[0] if rest else None)
        return form

    def _length(self, name: str) -> int:
        trained = self.like.fields.get(name) if self.like else None
        return trained.shape[0] if trained else self.dataset.max_tokens or MAX_TOKENS

    def _blobs(self, split: str, name: str) -> Blobs:
        return Blobs(blobs_stem(self.folder, split, list(self.export.features).index(name)))

    def _all_of(self, name: str) -> Iterator[bytes]:
        for split, count in self.export.counts.items():
            yield from map(self._blobs(split, name).__getitem__, range(count))


def _decoded(
    export: FeatureExport,
    forms: dict[str, Form],
    binary: set[str],
    ignore: int,
    chunk: list[_Stored],
) -> list[_Decoded]:
    def value(name: str, blob: bytes) -> np.ndarray | str | Broken:
        kind, form = export.features[name].kind, forms[name]
        if kind == "tokens":
            return blob.decode(errors="replace")
        if kind == "image":
            return (
                pixels
                if isinstance(pixels := decode(blob, form), Broken)
                else conform(pixels, form)
            )
        if kind == "array":
            return unpacked(blob)
        mask = unpacked(blob)[..., 0].astype(np.int32)
        return conform_mask(mask // 255 if name in binary else mask, form, ignore)

    return [(n, {name: value(name, blob) for name, blob in blobs.items()}) for n, blobs in chunk]
