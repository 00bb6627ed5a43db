"""Temporary folders that do not pile up: one whose owner was killed goes when the next is made."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crosstrain.locks import take_lock


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private folder in `parent`, which is by default the system's temporary folder."""
    remove_abandoned(parent, "crosstrain-*")
    with owning(Path(tempfile.mkdtemp(prefix="crosstrain-", dir=parent))) as folder:
        yield folder


@contextmanager
def owning(folder: Path) -> Iterator[Path]:
    """Mark a new folder as this process's, and remove it at the block's end."""
    lock = claim(folder)
    try:
        yield folder
    finally:
        # First, since NFS keeps an open file in its folder.
        os.close(lock)
        shutil.rmtree(folder, ignore_errors=True)


def claim(folder: Path) -> int:
    """Mark a folder as this process's, for as long as the returned descriptor is open."""
    # Locked under another name, or it could be taken for abandoned in between.
    lock = take_lock(draft := folder / ".owner")
    assert lock is not None
    draft.replace(_owner_file(folder))
    return lock


def is_abandoned(folder: Path, *, wait: bool = False) -> bool:
    """Say whether a folder's owner has died. Without locks, or from another machine, none has."""
    with suppress(OSError), _owner_file(folder).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
        return True
    return False


def remove_abandoned(parent: Path | None = None, pattern: str = "*") -> None:
    """Remove the folders there that a dead process had claimed, and no others."""
    for folder in (parent or Path(tempfile.gettempdir())).glob(pattern):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and is_abandoned(folder):
                shutil.rmtree(folder)


def _owner_file(folder: Path) -> Path:
    # Some shared file systems keep their locks to each machine.
    return folder / f".crosstrain-owner-on-{socket.gethostname()}"
