"""Record what a dataset's code reads, and tell whether that has changed, or is only absent.

A dataset may read a million files, so they are listed one to a line, and hashed again only when
their sizes or times have changed.
"""

import hashlib
import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from traceback import walk_stack
from typing import Any, NamedTuple

from crosstrain import workspace
from crosstrain.bundle import ROOT
from crosstrain.data.digests import signature_of
from crosstrain.files import cache_root, key_of, sha256_of, write_atomically
from crosstrain.importers import reads, user_code
from crosstrain.importers.syscalls import access_log
from crosstrain.results.layout import DataFiles
from crosstrain.results.records import Reads, Stored

_GROUP = 1000
_SETTINGS = 256
"""Files of no more bytes than this, in all, are settings and not data."""
_MISSING, _FOLDER, _UNSTEADY = "missing", "folder", "changed while it was read"
_NOT_LISTED = re.compile(r"(results|\.(git|dvc|snakemake))(/|$)")
"""Each run changes these, and code that walks the working directory does not mean them."""
_BY_IMPORT = "/\x01import"
_NO_SOURCE = re.compile(
    r"^/(etc|dev(?!/shm/)|proc|sys|run(?!/media)|lib(32|64)?|s?bin|\.singularity\.d)(/|$)"
    r"|^/usr/(local/)?(lib\w*|s?bin|cuda[^/]*|share/(zoneinfo|locale|fonts|ca-certificates))(/|$)"
    r"|__pycache__|\.so(\.\d+)*$|[.-]lock$|lock\.mdb$"
)


class DataRecord(Stored):
    digest: str
    """The digest of the prepared examples, which keys the runs that train on them."""
    software: str
    """The digest of the environment that the code ran in."""
    reads: Reads
    """The variables that it read. Its files are in a list beside this record."""
    nearby: str = ""
    """The way from the working directory to the largest file that it read by an absolute path."""
    required: str = ""
    """The digest of the absent files' names, once the code has been seen to fail without them."""


class Entry(NamedTuple):
    name: str
    """A path, with `${NAME}` in place of a variable's value."""
    size: int
    found: str | list[str]
    """A file's digest, the names in a folder that was listed, or a word for anything else."""

    @property
    def path(self) -> str:
        return str(reads.path_of(self.name)) if "$" in self.name else self.name


@dataclass
class _Use:
    __slots__ = ("existed", "is_written", "opens")
    existed: bool
    is_written: bool
    opens: int


class DataWatch(reads.ReadWatch):
    """Watches this process and its children, once. The user's modules are among the files."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._started_ns, log = time.time_ns(), access_log()
        self._start = log.end if log else 0
        sys.addaudithook(_mark_listings_by_import)
        sys.meta_path.append(self)
        with self.noting_variables(user_code.is_local):
            yield

    def write(self, files: DataFiles, digest: str, software: str) -> None:
        log, uses, found, hidden = access_log(), self._uses(), self.reads(()), self._hidden
        foreign = _foreign_folders(files.folder.parent)

        def lines() -> Iterator[bytes]:
            for name in uses:
                if not (f"{name}/".startswith(foreign) or _NO_SOURCE.search(name)):
                    with suppress(PermissionError):
                        if entry := self._entry(name, uses):
                            named = (reads.as_template(name, hidden), *entry[1:])
                            yield f"{json.dumps(named)}\n".encode()

        write_atomically(files.reads, lines())
        outside = (each for each in _entries(files) if each.name.startswith(("/", "${HOME}")))
        largest = max(outside, key=lambda each: each.size, default=None)
        found = found.model_copy(
            update={
                "files": {},
                "folder": reads.folder_digest() if largest else None,
                "is_complete": found.is_complete and bool(log and log.is_complete),
            }
        )
        nearby = os.path.relpath(largest.path) if largest and largest.size else ""
        nearby = reads.as_template(nearby, hidden)
        DataRecord(digest=digest, software=software, reads=found, nearby=nearby).write(files.record)

    def _uses(self) -> dict[str, _Use]:
        log, here, uses = access_log(), f"{Path.cwd()}/", dict[str, _Use]()
        for each in chain(self._accesses, log.each_since(self._start) if log else ()):
            # `..` stays, since it may follow a link, or lead to data that moves with the study.
            whole = str(Path(each.folder, each.path))
            path = f"{whole.removesuffix(_BY_IMPORT)}/".removeprefix(here)[:-1] or "."
            use = uses.setdefault(path, _Use(each.existed, False, 0))
            use.is_written |= each.is_write
            use.opens += (each.is_open and not each.is_write) - whole.endswith(_BY_IMPORT)
        return uses

    def _entry(self, name: str, uses: dict[str, _Use]) -> Entry | None:
        use, path, is_inside = uses[name], Path(name), not name.startswith("/")
        # Libraries keep their settings, and each user's tokens, in the home's hidden folders.
        is_cached = not is_inside and name.startswith(f"{Path.home()}/.")
        try:
            status = path.stat()
        except OSError:
            whole = path.absolute()
            is_of_python = self._search_path & {whole, whole.parent}
            is_wanted = not (use.existed or use.is_written or is_cached or is_of_python)
            return Entry(name, 0, _MISSING) if is_wanted else None
        if S_ISDIR(status.st_mode) and not _NOT_LISTED.match(name):
            if use.opens > 0 and not is_cached and (is_inside or use.existed):
                return Entry(name, 0, reads.names_in(path))
            return Entry(name, 0, _FOLDER) if is_inside else None
        # A study file is only passed by, but a table may be looked at and then read from a cache.
        if not use.opens and name.endswith((".yaml", ".yml")):
            return None
        is_made = use.is_written or not use.existed
        if is_new := status.st_ctime_ns >= self._started_ns:
            # It may have come with a folder that was moved into place.
            is_made |= any(not uses[e].existed for e in map(str, path.parents) if e in uses)
        if not S_ISREG(status.st_mode) or (is_made and not (is_inside and use.opens)):
            return None
        if is_cached and not (use.opens and status.st_size > reads.LARGEST_SECRET):
            return None
        return Entry(name, status.st_size, _UNSTEADY if is_new and not is_made else _digest(path))


def _foreign_folders(prepared: Path) -> tuple[str, ...]:
    """List where Python and crosstrain keep their own files, as an entry's name would start."""
    here = Path.cwd()
    ours = (
        prepared,
        workspace.WORKSPACE,
        cache_root() / "envs",
        ROOT / "envs",
        Path(sys.prefix, "pyvenv.cfg"),
    )
    folders = (each.absolute() for each in (*ours, *map(Path, user_code.INSTALLED)))
    outside = (each for each in folders if not here.is_relative_to(each))
    return tuple(f"{each}/".removeprefix(f"{here}/") for each in outside)


def _mark_listings_by_import(event: str, arguments: tuple[Any, ...]) -> None:
    """Python lists the study's folder to find modules, and a new file there changes no example.

    The mark is a system call, so that it reaches the log from a loader's workers too.
    """
    if event == "os.listdir" and isinstance(arguments[0], str):
        callers = islice(walk_stack(sys._getframe(1)), 2)
        if any("importlib" in frame.f_code.co_filename for frame, _ in callers):
            os.access(f"{arguments[0] or '.'}{_BY_IMPORT}", os.F_OK)


@dataclass
class Changes:
    differs: bool = False
    """Whether anything is known to differ, other than by being absent."""
    is_unsure: bool = False
    """Whether anything cannot be compared, as under another user's key."""
    has_lost_names: bool = False
    absent: list[Entry] = field(default_factory=list)
    left: Counter[str] = field(default_factory=Counter)
    """The bytes that are still here, for each suffix."""
    new: set[str] = field(default_factory=set)
    """The suffixes of what is new in the working directory, if the code listed that."""

    @property
    def absent_digest(self) -> str:
        return key_of([each.name for each in self.absent])

    @property
    def is_unchanged(self) -> bool:
        return not (
            self.differs or self.is_unsure or self.absent or self.new or self.has_lost_names
        )

    @property
    def signs_of_a_pull(self) -> int:
        """Count, up to two, the signs that the source was never fetched, and not just edited."""
        gone = {_suffix(each.name) for each in self.absent if each.size}
        if self.differs or not gone or gone & {".py", *self.new}:
            return 0
        left = sum(size for suffix, size in self.left.items() if suffix != ".py")
        is_most = sum(each.size for each in self.absent) > max(left, _SETTINGS)
        return is_most + gone.isdisjoint(self.left)


def changes_in(files: DataFiles, record: DataRecord) -> Changes:
    then, now = record.reads, reads.read_again(record.reads, sha256_of)
    is_comparable = then.digest_key == now.digest_key
    changes = Changes(is_unsure=then.folder != now.folder or not then.is_complete)

    def note_difference(is_keyed: bool) -> None:
        changes.differs |= is_comparable or not is_keyed
        changes.is_unsure = True

    for name, value in then.variables.items():
        if now.variables[name] != value:
            # A collaborator who lacks the data may well lack the variable that names it.
            note_difference(is_keyed=value is not None)
    memo, agreed, entries = workspace.DATA_READS / files.folder.name, list[str](), _entries(files)
    known = set(memo.read_text().split()) if memo.exists() else set()
    while group := list(islice(entries, _GROUP)):
        paths = [(f"{each.found}{now.digest_key}", each.path) for each in group]
        signature, agrees = signature_of(paths)
        for each, (_, path) in zip(group, paths, strict=True):
            if not _is_digest(each.found):
                _compare_place(each, Path(path), changes)
            elif signature not in known and not os.access(path, os.R_OK):
                changes.absent.append(each)
                agrees = False
            else:
                changes.left[_suffix(path)] += each.size
                if signature not in known and not (changes.differs or _has(Path(path), each)):
                    is_alike = Path(path).stat().st_size == each.size
                    note_difference(is_alike and str(each.found).startswith(reads.KEYED))
                    agrees = False
        if changes.differs:
            return changes
        agreed += [signature] if agrees else []
    if record.nearby and (nearby := reads.path_of(record.nearby)).exists():
        # The study may have moved together with data that its code finds from `__file__`.
        moved = (each for each in changes.absent if each.path.endswith(f"/{nearby.name}"))
        changes.differs |= then.folder != now.folder and any(moved)
    if not known.issuperset(agreed):
        with suppress(OSError):
            write_atomically(memo, "\n".join(agreed), durable=False)
    return changes


def _is_digest(found: str | list[str]) -> bool:
    return isinstance(found, str) and found not in (_MISSING, _FOLDER)


def _compare_place(entry: Entry, path: Path, changes: Changes) -> None:
    if not os.access(path, os.R_OK):
        changes.absent += [] if entry.found == _MISSING else [entry]
    elif entry.found == _MISSING or not path.is_dir():
        changes.differs = True
    elif isinstance(entry.found, list):
        names = set(reads.names_in(path))
        changes.has_lost_names |= not names.issuperset(entry.found)
        new = names.difference(entry.found)
        if entry.name == ".":
            changes.new |= set(map(_suffix, new))
        else:
            # `dvc add` leaves such a file in place of the data.
            changes.differs |= any(not name.endswith(".dvc") for name in new)


def _has(path: Path, entry: Entry) -> bool:
    return path.is_file() and path.stat().st_size == entry.size and _digest(path) == entry.found


def _digest(path: Path) -> str:
    """A short text could be a password, so it is digested under this user's key."""
    with path.open("rb") as file:
        start = file.read(reads.LARGEST_SECRET + 1)
        if len(start) <= reads.LARGEST_SECRET and b"\0" not in start and path.suffix != ".py":
            return reads.keyed(start)[:37]
        return hashlib.file_digest(file, lambda: hashlib.sha256(start)).hexdigest()[:32]


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1]  # noqa: PTH122 (Path is several times slower)


def _entries(files: DataFiles) -> Iterator[Entry]:
    with files.reads.open("rb") as lines:
        yield from (Entry(*json.loads(line)) for line in lines)
