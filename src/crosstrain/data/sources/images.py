"""Examples that are image files: decoded in parallel, with every broken one reported."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crosstrain import events
from crosstrain.data.sources.blobs import Blobs, store_examples
from crosstrain.data.sources.decoding import DAMAGED, EMPTY, MISSING, UNKNOWN, Broken, decode
from crosstrain.data.sources.fitting import conform
from crosstrain.data.sources.naming import ListedImage, canonical
from crosstrain.data.sources.parallel import in_parallel
from crosstrain.data.sources.pixel_checks import PixelLoss, PixelStats
from crosstrain.data.sources.source import Form, Rows, Source
from crosstrain.errors import CrosstrainError
from crosstrain.wording import counted

_NAMED_APART = 5
_CHUNK_IMAGES = 64
_CHUNK_PIXELS = 1 << 19

_Chunk = list[tuple[int, str | bytes]]


class _Decoded(NamedTuple):
    size: int
    images: np.ndarray | None
    """None unless all are readable and of the size that is wanted."""
    broken: dict[int, str]
    other_sizes: dict[int, tuple[int, ...]]
    stats: PixelStats


class ImageRows(Rows):
    def __init__(self, image: Callable[[int], str | bytes], name: Callable[[int], str]) -> None:
        """`image` gives an example's path, or the bytes of its file."""
        self._image, self._name, self._stats = image, name, PixelStats()

    def name(self, index: int) -> str:
        return self._name(index)

    def find_broken(self, count: int, form: Form) -> dict[int, str]:
        progress = events.Progress("checked", count, "images")
        broken: dict[int, str] = {}
        chunks = self._chunks([range(count)], _CHUNK_IMAGES)
        for done, causes in in_parallel(partial(_check, form), chunks):
            broken |= causes
            progress.advance(done)
        return broken

    def read(self, blocks: Iterable[np.ndarray], form: Form) -> Iterator[np.ndarray]:
        blocks = iter(blocks)
        first = next(blocks)
        exemplar, size = (0, form.size) if form.size else self._first_size(first, form)
        per_chunk = max(1, min(_CHUNK_IMAGES, _CHUNK_PIXELS // (size[0] * size[1])))
        work = partial(_decode_all, replace(form, channels=form.channels or 3), size)
        progress = events.Progress("decoded", None, "images")
        broken: dict[int, str] = {}
        odd: tuple[int, tuple[int, ...]] | None = None
        for done in in_parallel(work, self._chunks(chain([first], blocks), per_chunk)):
            progress.advance(done.size)
            broken |= done.broken
            odd = odd or next(iter(done.other_sizes.items()), None)
            self._stats.add(done.stats)
            if done.images is not None and not broken and not odd:
                yield done.images
        # WebP and palettes store grey as colour, so a few such files do not make a set coloured.
        self.is_grey = self._stats.any_stored_grey and not self._stats.any_colour
        problems = list(describe_broken({self.name(index): e for index, e in broken.items()}))
        if broken and len(broken) < progress.done:
            problems.append(
                f"{counted(len(broken), 'broken image')}; replace or remove them, or set "
                "skip_broken: true"
            )
        if odd:
            problems.append(
                f"the images differ in size: {self.name(exemplar)} is {size[0]}×{size[1]} (height "
                f"× width) and {self.name(odd[0])} is {odd[1][0]}×{odd[1][1]}; set the "
                "dataset's size, such as size: 64"
            )
        if problems:
            raise CrosstrainError("\n".join(problems))

    def warnings(self, trains: bool) -> Iterator[str]:
        return self._stats.warnings(trains)

    def _first_size(self, indices: np.ndarray, form: Form) -> tuple[int, tuple[int, int]]:
        for index in map(int, indices):
            if not isinstance(pixels := decode(self._image(index), form), Broken):
                return index, (pixels.shape[0], pixels.shape[1])
        return int(indices[0]), (1, 1)

    def _chunks(self, blocks: Iterable[np.ndarray | range], size: int) -> Iterator[_Chunk]:
        for block in blocks:
            for start in range(0, len(block), size):
                indices = map(int, block[start : start + size])
                yield [(index, self._image(index)) for index in indices]


def describe_broken(causes: dict[str, str]) -> Iterator[str]:
    """Many images with one fix make one line. Damaged ones must be replaced one by one."""
    alike = defaultdict(list)
    for name, cause in causes.items():
        alike[cause.partition(" (")[0]].append(name)
    for cause, names in alike.items():
        if len(names) <= _NAMED_APART or cause in (EMPTY, DAMAGED, UNKNOWN):
            yield from (f"{name}: {causes[name]}" for name in names)
        else:
            line = f"{len(names):,} images, such as {names[0]}: {cause}"
            fix = "if a table lists them, set `root` to the folder that its paths start from"
            yield f"{line}; {fix}" if cause == MISSING else line


def _check(form: Form, chunk: _Chunk) -> tuple[int, dict[int, str]]:
    results = ((index, decode(image, form, quickly=True)) for index, image in chunk)
    return len(chunk), {index: each.cause for index, each in results if isinstance(each, Broken)}


def _decode_all(form: Form, size: tuple[int, int], chunk: _Chunk) -> _Decoded:
    images, broken, other_sizes, stats = [], {}, {}, PixelStats()
    for index, image in chunk:
        pixels = decode(image, form, stats)
        if isinstance(pixels, Broken):
            broken[index] = pixels.cause
        elif form.size is None and pixels.shape[:2] != size:
            other_sizes[index] = pixels.shape[:2]
        else:
            stats.any_stored_grey |= pixels.shape[2] == 1
            images.append(conform(pixels, form))
            stretch = pixels.shape[0] * size[1] / (pixels.shape[1] * size[0])
            stats.counts[PixelLoss.CROP] += form.fit == "crop" and not 0.5 <= stretch <= 2
    batch = np.stack(images) if len(images) == len(chunk) else None
    stats.any_colour = batch is not None and bool((batch != batch[..., :1]).any())
    return _Decoded(len(chunk), batch, broken, other_sizes, stats)


def image_files(path: Callable[[int], str]) -> ImageRows:
    return ImageRows(path, lambda index: canonical(path(index)))


def source_of_files(listed: Iterable[ListedImage], scratch: Path) -> Source:
    def rows(paths: Blobs) -> ImageRows:
        return image_files(lambda index: os.fsdecode(paths[index]))

    examples = ((image.split, image.label, os.fsencode(image.path)) for image in listed)
    return store_examples(examples, scratch / "paths", rows)
