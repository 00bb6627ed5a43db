"""Record the files and variables that a model's code reads, and tell whether they have changed."""

import hashlib
import hmac
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import filterfalse
from pathlib import Path
from string import Template
from traceback import walk_stack
from typing import Any, NamedTuple
from unittest.mock import patch

from crosstrain.files import cache_root, sha256_of
from crosstrain.importers import modules, user_code
from crosstrain.importers.syscalls import Access, access_log
from crosstrain.results.layout import Results
from crosstrain.results.records import ImportRecord, Reads

# Snakemake and the shell set these for a job, so the planner would never see the same values.
_OF_A_JOB = re.compile(r"TE?MP(DIR)?|\w+_(NUM|MAXIMUM)_THREADS|SHLVL|_")
_NOT_FILES = ("/proc", "/sys")
# The plain digest of a smaller file could be matched to a guess at a password in it.
LARGEST_SECRET, KEYED = 4096, "hmac:"


class _PathTemplate(Template):
    braceidpattern = r"[^}]+"


@dataclass
class ReadWatch:
    own_settings: Collection[str]
    """The variables that crosstrain itself has set for this process."""
    _environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    _search_path: set[Path] = field(default_factory=lambda: set(map(Path, sys.path)))
    """The interpreter's own, in which a user would not put a missing module."""
    _variables: set[str] = field(default_factory=set)
    _accesses: list[Access] = field(default_factory=list)
    _is_complete: bool = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        log = access_log()
        start = log.end if log else 0
        with (
            self.noting_variables(user_code.is_model_code),
            patch.object(sys, "meta_path", [*sys.meta_path, self]),
        ):
            yield
        self._accesses += log.since(start) if log else []
        # Modules that cannot run again read what they did before anything was watched.
        self._is_complete &= bool(log) and not modules.kept

    def noting_variables(self, counts: Callable[[str], bool]) -> AbstractContextManager[object]:
        """`counts` is given the file of the nearest caller outside Python's own library."""
        kind = type(os.environ)
        look_up, go_through = kind.__getitem__, kind.__iter__

        def noting_one(environment: Any, name: Any) -> Any:
            if counts(_asker()):
                self._variables.add(os.fsdecode(name))
            return look_up(environment, name)

        def noting_all(environment: Any) -> Any:
            self._is_complete &= not counts(_asker())
            return go_through(environment)

        return patch.multiple(kind, __getitem__=noting_one, __iter__=noting_all)

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> None:
        """As the last of `sys.meta_path`, note where a module that is missing could have been."""
        stem = name.rpartition(".")[2]
        for folder in filter(user_code.is_local, path or sys.path):
            for file in (f"{stem}.py", stem):
                self._accesses.append(Access("/", str(Path(folder, file)), False, False, False))

    @property
    def _values(self) -> dict[str, str | None]:
        names = {n for n in self._variables if not _OF_A_JOB.fullmatch(n)} - {*self.own_settings}
        return {name: self._environment.get(name) for name in sorted(names)}

    @property
    def _hidden(self) -> dict[str, str | None]:
        return {"HOME": self._environment.get("HOME")} | self._values

    def reads(self, sources: Collection[Path]) -> Reads:
        """`sources` are recorded elsewhere."""
        values, hidden = self._values, self._hidden
        written = {_located(each) for each in self._accesses if each.is_write}
        files, listings = {}, {}
        for access in self._accesses:
            path = _located(access)
            is_temporary = access.existed and not os.path.lexists(path)
            if is_temporary or path in written or path in sources or not _is_the_users(path):
                continue
            if not path.is_file() and self._search_path & {path, path.parent}:
                continue
            if path.is_dir() and access.is_open:
                listings[as_template(path, hidden)] = _listing_digest(path)
            elif not Path.cwd().is_relative_to(path.resolve()):
                files[as_template(path, hidden)] = _file_digest(path, sha256_of)
        # An absolute path may have been made from `__file__`.
        is_bound = any(each.startswith(("/", "${HOME}")) for each in (*files, *listings))
        return Reads(
            variables={name: _variable_digest(value) for name, value in values.items()},
            files=dict(sorted(files.items())),
            listings=dict(sorted(listings.items())),
            folder=folder_digest() if is_bound else None,
            is_complete=self._is_complete,
            digest_key=keyed(b""),
        )


class Changes(NamedTuple):
    certain: bool
    """Whether anything is known to differ, other than by being absent."""
    possible: bool
    """Whether anything differs or cannot be compared, as under another user's key."""
    absent: dict[str, Path]
    """The files that are gone, as after `dvc pull`, by their names in the record."""


def changes_since(record: ImportRecord, of_file: Callable[[Path], str]) -> Changes:
    then, now = record.reads, read_again(record.reads, of_file)
    sources = {file: of_file(file) if file.is_file() else None for file in record.sources}
    pairs: list[tuple[Mapping[Any, str | None], Mapping[Any, str | None]]] = [
        (record.sources, sources),
        (then.files, now.files),
        (then.listings, now.listings),
    ]
    absent = {}
    changed = [
        now.variables[n] or old for n, old in then.variables.items() if now.variables[n] != old
    ]
    for before, after in pairs:
        for name in (name for name, old in before.items() if after[name] != old):
            if after[name] is None:
                absent[str(name)] = name if isinstance(name, Path) else path_of(name)
            else:
                changed.append(before[name])
    is_comparable = then.digest_key == now.digest_key
    certain = any(is_comparable or not (each or "").startswith(KEYED) for each in changed)
    is_unsure = then.folder != now.folder or not then.is_complete
    return Changes(certain, bool(changed) or is_unsure, absent)


def read_again(reads: Reads, of_file: Callable[[Path], str]) -> Reads:
    """Digest the same variables and files as they are here and now."""
    now = {
        "variables": {name: _variable_digest(os.getenv(name)) for name in reads.variables},
        "files": {name: _file_digest(path_of(name), of_file) for name in reads.files},
        "listings": {name: _listing_digest(path_of(name)) for name in reads.listings},
        "folder": reads.folder and folder_digest(),
        "digest_key": keyed(b""),
    }
    return reads.model_copy(update=now)


def adopted(reads: Reads, absent: Collection[str]) -> Reads:
    """Take over a record whose import cannot run here, so that later changes are noticed."""
    now = read_again(reads, sha256_of)
    kept = {
        part: getattr(now, part) | {n: e for n, e in getattr(reads, part).items() if n in absent}
        for part in ("files", "listings")
    }
    return now.model_copy(update=kept | {"required": tuple(absent)})


def _asker() -> str:
    files = (frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe(2)))
    return next(filterfalse(user_code.is_standard, files), "")


def _located(access: Access) -> Path:
    """Make the path relative to the working directory if possible, so the study can be moved."""
    path, here = Path(access.folder, access.path), Path.cwd()
    return path.relative_to(here) if path.is_relative_to(here) else path


def _is_the_users(path: Path) -> bool:
    whole = path.absolute()
    is_special = os.path.exists(path) and not (path.is_file() or path.is_dir())  # noqa: PTH110
    is_elsewhere = any(map(whole.is_relative_to, _NOT_FILES)) or "__pycache__" in path.parts
    return user_code.is_local(str(whole)) and not (is_special or is_elsewhere)


def as_template(path: Path | str, variables: Mapping[str, str | None]) -> str:
    """Put each variable's name in place of its value, which may be a secret."""
    names = {value: f"${{{name}}}" for name, value in variables.items() if value} | {"$": "$$"}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda found: names[found[0]], str(path))


def path_of(template: str) -> Path:
    return Path(_PathTemplate(template).safe_substitute(os.environ))


def _file_digest(path: Path, of_file: Callable[[Path], str]) -> str | None:
    if not os.access(path, os.R_OK):
        return None
    if not path.is_file():
        return "folder"
    return of_file(path) if path.stat().st_size > LARGEST_SECRET else keyed(path.read_bytes())


def _listing_digest(folder: Path) -> str | None:
    if not (os.access(folder, os.R_OK) and folder.is_dir()):
        return None
    return hashlib.sha256(ascii(names_in(folder)).encode()).hexdigest()


def names_in(folder: Path) -> list[str]:
    """The study's own results and hidden folders are left out, since each run changes them."""
    results, names = Results.of("").folder.resolve(), (e.name for e in os.scandir(folder))
    shown = (name for name in names if not name.startswith(".") and name != "__pycache__")
    ours = {name for name in ("results", results.name) if (folder / name).resolve() == results}
    return sorted(name for name in shown if name not in ours)


def folder_digest() -> str | None:
    return _variable_digest(str(Path.cwd()))


def _variable_digest(value: str | None) -> str | None:
    return None if value is None else keyed(os.fsencode(value))


def keyed(content: bytes) -> str:
    """Digest with a key that stays in the user's cache, so that results give nothing away."""
    return KEYED + hmac.new(_key_in(cache_root()), content, "sha256").hexdigest()


@cache
def _key_in(folder: Path) -> bytes:
    """Where none can be kept, the key is this process's alone, and the import runs again."""
    file, new = folder / f"digest-key-{os.getuid()}", secrets.token_bytes()
    with suppress(OSError):
        if not file.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder) as draft, suppress(FileExistsError):
                draft.write(new)
                draft.flush()
                os.link(draft.name, file)
        return file.read_bytes()
    return new
