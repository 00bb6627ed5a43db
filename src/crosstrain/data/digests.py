"""Keys for data: local files by content, remote data by name. Light, for the planner."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from crosstrain.data.sources.folders import FolderListing
from crosstrain.data.sources.naming import ListedImage, canonical, find_idx_files
from crosstrain.data.sources.pairing import files_in, sides_of
from crosstrain.data.sources.remote import remote_key
from crosstrain.data.sources.tables.listing import TableListing
from crosstrain.data.sources.tables.shards import open_tables, shards_of, withheld
from crosstrain.errors import CrosstrainError
from crosstrain.files import ChangedMeanwhile, sha256_of, write_atomically
from crosstrain.study.datasets import TABLES, Dataset

SAMPLES = Path(__file__).parent / "samples"
MEMO_FORMAT = 1
_GROUP = 1000
# The coarsest clock in use, FAT's, ticks every two seconds. A file that was written more recently
# could be written again without its time changing, so its digest is not remembered.
SETTLED_NS = 2_500_000_000

Entry = tuple[str, str]
"""What a file stands for in the dataset, and its path."""


class MissingSource(CrosstrainError):
    """The data is not on this machine."""


def local_path(dataset: Dataset) -> Path:
    """Return the source's path, or the archive that the path leads into."""
    path = dataset.path or SAMPLES / f"{dataset.sample}.npz"
    if path.exists() or (dataset.source in TABLES and shards_of(path, dataset.source)):
        return path
    if archive := next(filter(Path.is_file, path.parents), None):
        return archive
    raise _missing(path)


def sources_of(dataset: Dataset) -> dict[str, Dataset | Path]:
    """List what a dataset reads, if that is more than one source."""
    if dataset.masks and dataset.masks != dataset.folder and not dataset.own_split:
        sides = zip(("images", "masks"), sides_of(dataset), strict=True)
        return {f"{side}/{split}": part for side, parts in sides for split, part in parts.items()}
    if "" in dataset.parts and not dataset.tokenizer_file:
        return {}
    return {**dataset.parts, **({"tokenizer": file} if (file := dataset.tokenizer_file) else {})}


def joint_digest(names: Iterable[str], digests: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(list(zip(names, digests, strict=True))).encode()).hexdigest()


def how_read(dataset: Dataset) -> str:
    """Spell the options that change which examples a source gives. Defaults are left out."""
    options = {"columns", "encoding", "root", "class_depth"}
    changed = dataset.model_dump_json(include=options, exclude_defaults=True)
    return changed.strip("{}") + dataset.own_split + (":by name" if dataset.masks else "")


def _missing(path: Path) -> MissingSource:
    where = "" if path.is_absolute() else f" (looked in {Path.cwd()})"
    return MissingSource(f"{path}: no such file or folder{where}")


class Digests:
    """Digests, remembered by size and time so that unchanged data is not read again."""

    def __init__(self, memo_file: Path) -> None:
        self._file = memo_file
        self._saved = _read_memo(memo_file)
        self._memo = dict(self._saved)
        self._sources: dict[str, str] = {}

    def of_file(self, path: Path) -> str:
        """Return the file's SHA-256."""
        try:
            signature, is_settled = signature_of([("", str(path))])
            place = f"file:{path.absolute()}"
            digest = self._memo.get(place, {}).get(signature) or sha256_of(path)
        except (FileNotFoundError, NotADirectoryError):
            raise _missing(path) from None
        except OSError as error:
            raise CrosstrainError(f"{path}: {error.strerror}") from None
        self._memo[place] = {signature: digest} if is_settled else {}
        return digest

    def of_source(self, dataset: Dataset) -> str:
        """Digest what is read, and not how it is then split, limited or resized."""
        if sources := sources_of(dataset):
            parts = sources.values()
            own = (self.of_file(s) if isinstance(s, Path) else self.of_source(s) for s in parts)
            return joint_digest(sources, own)
        if dataset.synthetic:
            return hashlib.sha256(dataset.synthetic.model_dump_json().encode()).hexdigest()
        if dataset.is_remote:
            return _as_read(remote_key(dataset), how_read(dataset))
        path = local_path(dataset)
        if _is_one_file(dataset):
            inner = dataset.path.relative_to(path).parts if dataset.path else ()
            return _as_read(self.of_file(path), "/".join(inner) + how_read(dataset))
        place = f"{dataset.source}:{path.absolute()}{how_read(dataset)}"
        if place not in self._sources:
            self._sources[place] = self._of_entries(place, _entries(dataset))
        return self._sources[place]

    def watch(self, dataset: Dataset, planned: str) -> Callable[[], None]:
        """Fail unless the source is as planned. The result fails if it was touched since."""
        sides = sides_of(dataset) if dataset.masks else [dataset.parts]
        local = [x for parts in sides for x in parts.values() if x.sample or x.local_files]
        if not local and not dataset.tokenizer_file:
            return lambda: None
        before = list(map(_state_of, local))
        named = local_path(local[0]) if local else dataset.local_files[0]
        if self.of_source(dataset) != planned:
            raise ChangedMeanwhile(named)

        def confirm() -> None:
            if list(map(_state_of, local)) != before:
                raise ChangedMeanwhile(named)

        return confirm

    def save(self) -> None:
        if self._memo != self._saved:
            memo = {"format_version": MEMO_FORMAT, "digests": self._memo}
            write_atomically(self._file, json.dumps(memo))
            self._saved = dict(self._memo)

    def _of_entries(self, place: str, entries: Iterator[Entry]) -> str:
        # Files are remembered in groups, which keeps the memo small for a million images.
        known, kept, whole = self._memo.get(place, {}), {}, hashlib.sha256()
        while group := list(islice(entries, _GROUP)):
            signature, is_settled = signature_of(group)
            digest = known.get(signature) or _digest(group)
            if is_settled:
                kept[signature] = digest
            whole.update(digest.encode())
        self._memo[place] = kept
        return whole.hexdigest()


def _as_read(digest: str, how: str) -> str:
    """A file's digest says nothing of which part of it is read."""
    return joint_digest([how], [digest]) if how else digest


def _is_one_file(dataset: Dataset) -> bool:
    path = local_path(dataset)
    return bool(dataset.npz or dataset.text) or (
        path.is_file() and (dataset.source not in TABLES or path != dataset.path)
    )


def _entries(dataset: Dataset) -> Iterator[Entry]:
    path, split = local_path(dataset), dataset.own_split
    if dataset.idx:
        for key, file in sorted(find_idx_files(path).items()):
            yield "/".join(key), str(file)
    elif dataset.masks:
        yield from ((f"{split}/{canonical(each.name)}", each.path) for each in files_in(path))
    elif dataset.folder:
        yield from _listed(FolderListing(path, dataset.class_depth, split))
    else:
        tables = open_tables(path, dataset, split)
        # Only a table that may list images is read here.
        left_out = withheld(tables, may_skip=True) if dataset.may_have_images else []
        for table in (each for each in tables if each not in left_out):
            own = [(table.split, str(table.file))]
            yield from _listed(TableListing(table, dataset.root)) if table.lists_files else own


def _listed(images: Iterable[ListedImage]) -> Iterator[Entry]:
    return ((f"{image.split}/{image.label}", image.path) for image in images)


def _state_of(dataset: Dataset) -> list[str]:
    path = local_path(dataset)
    entries = iter(()) if _is_one_file(dataset) else _entries(dataset)
    states = [signature_of([("", str(path))])[0]] if path.is_file() else []
    while group := list(islice(entries, _GROUP)):
        states.append(signature_of(group)[0])
    return states


def signature_of(entries: Iterable[Entry]) -> tuple[str, bool]:
    """Digest sizes and times, and say whether that can vouch for the content later."""
    facts: list[object] = []
    now, is_settled = time.time_ns(), True
    for meaning, path in entries:
        facts.append(meaning)
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 (Path is several times slower)
            # The change time also moves when a copy restores the modification time.
            facts += (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            is_settled &= abs(now - status.st_ctime_ns) > SETTLED_NS
    return hashlib.sha256(ascii(facts).encode()).hexdigest(), is_settled


def _digest(entries: Iterable[Entry]) -> str:
    facts = [(meaning, _content(path)) for meaning, path in entries]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _content(path: str) -> str | None:
    """Return None for an unreadable file, which preparing reports with the other broken ones."""
    if os.path.isfile(path):  # noqa: PTH113
        digest = hashlib.sha256()
        with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
            while chunk := file.read(1 << 16):
                digest.update(chunk)
            return digest.hexdigest()
    return None


def _read_memo(path: Path) -> dict[str, dict[str, str]]:
    """A memo only saves time, so one that cannot be read counts as empty."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        memo = json.loads(path.read_bytes())
        if memo["format_version"] == MEMO_FORMAT:
            return {place: dict(known) for place, known in memo["digests"].items()}
    return {}
