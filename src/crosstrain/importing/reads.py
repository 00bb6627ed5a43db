"""Record the files and variables that a model's code reads, and tell whether they have changed."""

import hashlib
import hmac
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from string import Template
from traceback import walk_stack
from typing import Any, NamedTuple
from unittest.mock import patch

from crosstrain.files import cache_root, sha256_of
from crosstrain.importing import modules, user_code
from crosstrain.importing.syscalls import Access, access_log
from crosstrain.results.layout import Results
from crosstrain.results.records import ImportRecord, Reads

# Snakemake and the shell set these for a job, so the planner would never see the same values.
_OF_A_JOB = re.compile(r"TE?MP(DIR)?|\w+_(NUM|MAXIMUM)_THREADS|SHLVL|_")
_NOT_FILES = ("/proc", "/sys")
# The plain digest of a smaller file could be matched to a guess at a password in it.
_LARGEST_SECRET = 4096


class _PathTemplate(Template):
    braceidpattern = r"[^}]+"


@dataclass
class ReadWatch:
    own_settings: Collection[str]
    """The variables that crosstrain itself has set for this process."""
    _environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    _variables: set[str] = field(default_factory=set)
    _accesses: list[Access] = field(default_factory=list)
    _is_complete: bool = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        log, kind = access_log(), type(os.environ)
        look_up, go_through = kind.__getitem__, kind.__iter__

        def noting_one(environment: Any, name: Any) -> Any:
            if _is_asked_by_the_model():
                self._variables.add(os.fsdecode(name))
            return look_up(environment, name)

        def noting_all(environment: Any) -> Any:
            self._is_complete &= not _is_asked_by_the_model()
            return go_through(environment)

        start = log.end if log else 0
        with (
            patch.multiple(kind, __getitem__=noting_one, __iter__=noting_all),
            patch.object(sys, "meta_path", [*sys.meta_path, self]),
        ):
            yield
        self._accesses += log.since(start) if log else []
        # Modules that cannot run again read what they did before anything was watched.
        self._is_complete &= bool(log) and not modules.kept

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> None:
        """As the last of `sys.meta_path`, note where a module that is missing could have been."""
        stem = name.rpartition(".")[2]
        for folder in filter(user_code.is_local, path or sys.path):
            for file in (f"{stem}.py", stem):
                self._accesses.append(Access("/", str(Path(folder, file)), False, False, False))

    def reads(self, sources: Collection[Path]) -> Reads:
        """`sources` are recorded elsewhere."""
        names = {n for n in self._variables if not _OF_A_JOB.fullmatch(n)} - {*self.own_settings}
        values = {name: self._environment.get(name) for name in sorted(names)}
        hidden = {"HOME": self._environment.get("HOME")} | values
        written = {_located(each) for each in self._accesses if each.is_write}
        files, listings = {}, {}
        for access in self._accesses:
            path = _located(access)
            is_temporary = access.existed and not os.path.lexists(path)
            if is_temporary or path in written or path in sources or not _is_the_users(path):
                continue
            if path.is_dir() and access.is_open:
                listings[_as_template(path, hidden)] = _listing_digest(path)
            elif not Path.cwd().is_relative_to(path.resolve()):
                files[_as_template(path, hidden)] = _file_digest(path, sha256_of)
        # An absolute path may have been made from `__file__`.
        is_bound = any(each.startswith(("/", "${HOME}")) for each in (*files, *listings))
        return Reads(
            variables={name: _variable_digest(value) for name, value in values.items()},
            files=dict(sorted(files.items())),
            listings=dict(sorted(listings.items())),
            folder=_variable_digest(str(Path.cwd())) if is_bound else None,
            is_complete=self._is_complete,
        )


class Changes(NamedTuple):
    any: bool
    """Whether anything differs, other than by being absent."""
    absent: dict[str, Path]
    """The files that are gone, as after `dvc pull`, by their names in the record."""


def changes_since(record: ImportRecord, of_file: Callable[[Path], str]) -> Changes:
    reads = record.reads
    changed = [_variable_digest(os.getenv(n)) != then for n, then in reads.variables.items()]
    changed.append(bool(reads.folder) and reads.folder != _variable_digest(str(Path.cwd())))
    recorded: list[tuple[Mapping[Any, str | None], Callable[[Path], str | None]]] = [
        (record.sources, lambda path: of_file(path) if path.is_file() else None),
        (reads.files, lambda path: _file_digest(path, of_file)),
        (reads.listings, _listing_digest),
    ]
    absent = {}
    for digests, digest in recorded:
        for name, then in digests.items():
            path = name if isinstance(name, Path) else path_of(name)
            if (now := digest(path)) is None and then is not None:
                absent[str(name)] = path
            else:
                changed.append(now != then)
    return Changes(any(changed) or not reads.is_complete, absent)


def _is_asked_by_the_model() -> bool:
    """Say whether the nearest caller outside Python's own library is no framework, and not us."""
    files = (frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe(2)))
    return user_code.is_model_code(next(filterfalse(user_code.is_standard, files), ""))


def _located(access: Access) -> Path:
    """Give it from the working directory where possible, so that the study can be moved."""
    path, here = Path(access.folder, access.path), Path.cwd()
    return path.relative_to(here) if path.is_relative_to(here) else path


def _is_the_users(path: Path) -> bool:
    whole = path.absolute()
    is_special = os.path.exists(path) and not (path.is_file() or path.is_dir())  # noqa: PTH110
    is_elsewhere = any(map(whole.is_relative_to, _NOT_FILES)) or "__pycache__" in path.parts
    return user_code.is_local(str(whole)) and not (is_special or is_elsewhere)


def _as_template(path: Path, variables: Mapping[str, str | None]) -> str:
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
    return of_file(path) if path.stat().st_size > _LARGEST_SECRET else _keyed(path.read_bytes())


def _listing_digest(folder: Path) -> str | None:
    """The study's own results and hidden folders are left out, since each run changes them."""
    if not (os.access(folder, os.R_OK) and folder.is_dir()):
        return None
    results = Results.of("").folder.resolve()
    own = (e for e in folder.iterdir() if not e.name.startswith(".") and e.resolve() != results)
    return hashlib.sha256(ascii(sorted(each.name for each in own)).encode()).hexdigest()


def _variable_digest(value: str | None) -> str | None:
    return None if value is None else _keyed(os.fsencode(value))


def _keyed(content: bytes) -> str:
    """Digest it with a key that stays in the user's cache, so that results give nothing away."""
    file = cache_root() / f"digest-key-{os.getuid()}"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent) as draft, suppress(FileExistsError):
            draft.write(secrets.token_bytes())
            draft.flush()
            os.link(draft.name, file)
    return hmac.new(file.read_bytes(), content, "sha256").hexdigest()
