"""Locks that the kernel releases when their holder dies, so that there is nothing to unlock.

The filelock package has no shared locks, and no descriptor for workers to inherit.
"""

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from crosstrain.files import cache_root


def take_lock(path: Path, *, wait: bool = False) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another process has it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError as error:
        # Some shared file systems have no locks. There, atomic renames keep the results whole.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    return descriptor


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Let one process at a time make a file or a folder. The others wait."""
    descriptor = take_lock(Path(f"{entry}.lock"), wait=True)
    assert descriptor is not None
    try:
        yield
    finally:
        os.close(descriptor)


def hold_file(entry: Path) -> Path:
    """Name the hold file, which an entry shares with its lock, its partial download and so on."""
    suffixes = r"(\.(download|held|lock|part|safetensors|scratch|sha256|sif))+$"
    return entry.with_name(re.sub(suffixes, "", entry.name) + ".held")


@cache
def hold(entry: Path) -> None:
    """Keep `clean --cache` from an entry of the cache, made or not, until this process ends."""
    file = hold_file(entry)
    # A cache that is read-only, or has no locks, is used all the same.
    with suppress(OSError):
        while entry.parent.parent == cache_root():
            file.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(file, os.O_RDONLY | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            # `clean` may have deleted the file while this waited for it.
            if file.exists() and os.path.samestat(file.stat(), os.fstat(descriptor)):
                return
            os.close(descriptor)
