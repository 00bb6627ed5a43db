"""What a lock file asks to have installed."""

import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from crosstrain.bundle import lock_file
from crosstrain.errors import CrosstrainError

_OTHER_INDEX = "--extra-index-url"


def lock_lines(lock: Path) -> list[str]:
    """Read a lock file, without its comments, blank lines and kind of line ending."""
    try:
        text = lock.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise CrosstrainError(f"{lock}: {error.strerror}") from None
    lines = (f" {line}".partition(" #")[0].strip() for line in text.splitlines())
    return [line for line in lines if line]


@dataclass(frozen=True)
class Requirements:
    hashed: tuple[str, ...]
    unhashed: tuple[str, ...] = ()
    """An index other than PyPI, and what is pinned on it by version alone."""

    @classmethod
    def read(cls, lock: Path) -> "Requirements":
        lines = lock_lines(lock)
        last = max((i for i, line in enumerate(lines) if line.startswith(_OTHER_INDEX)), default=0)
        is_tail = last > 0 and _has_hash(lines[:last]) and not _has_hash(lines[last:])
        hashed, unhashed = (lines[:last], lines[last:]) if is_tail else (lines, [])
        if lock.parent != lock_file("job").parent:
            hashed += job_lines(set(map(package_of, lines)))
        return cls(tuple(hashed), tuple(unhashed))

    def write(self, hashed: Path, unhashed: Path) -> None:
        for file, lines in ((hashed, self.hashed), (unhashed, self.unhashed)):
            file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def job_lines(present: Container[str | None]) -> list[str]:
    """Pin what crosstrain's job code imports, but for the packages that are `present`."""
    missing, is_missing = [], False
    for line in lock_lines(lock_file("job")):
        if package := package_of(line):
            is_missing = package not in present
        if is_missing:
            missing.append(line)
    return missing


def package_of(line: str) -> str | None:
    name = re.match(r"[A-Za-z0-9][\w.-]*", line)
    return re.sub(r"[-_.]+", "-", name[0]).lower() if name else None


def _has_hash(lines: list[str]) -> bool:
    return any("--hash" in line for line in lines)
