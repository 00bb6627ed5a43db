"""Files that appear whole or not at all, their digests, and the cache folder."""

import errno
import hashlib
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.wording import amount

PARTIAL_SUFFIX = ".partial"


class ChangedMeanwhile(CrosstrainError):
    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path}: changed after the study was planned, so nothing was made from it; run the "
            "study again"
        )


def cache_root() -> Path:
    if chosen := os.environ.get("CROSSTRAIN_CACHE"):
        return Path(chosen).expanduser().absolute()
    default = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or default) / "crosstrain"


@contextmanager
def explaining_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise CrosstrainError(
            f"{path}: the disk is full ({error.strerror}). Nothing saved earlier was lost: "
            "free some space and run the same command again."
        ) from None


def describe_download(size: int, folder: Path) -> str:
    """Say how much is about to go into `folder`, or fail if its disk lacks the room."""
    free = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free
    text = f"about {amount(size)}, into a cache with {amount(free)} free"
    if size > free:
        raise CrosstrainError(
            f"{folder}: the download takes {text}. Free some space, or set CROSSTRAIN_CACHE to a "
            "folder on another disk."
        )
    return text


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that becomes `path` if the block succeeds."""
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
    try:
        with explaining_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            if scratch.is_dir():
                remove(path)
            scratch.replace(path)
    finally:
        remove(scratch)


def write_atomically(
    path: Path, content: bytes | str | Iterator[bytes | memoryview], *, durable: bool = True
) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        if isinstance(content, Iterator):
            file.writelines(content)
        else:
            file.write(content.encode() if isinstance(content, str) else content)
        if durable:
            # Without this a power cut could keep the rename and lose the bytes.
            file.flush()
            os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Clear what a killed writer left. Only for a folder that the caller alone writes to."""
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        remove(partial)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def as_keyed(digests: Mapping[Path, str]) -> Iterator[None]:
    """Fail unless each file has its digest from before the block until after it."""

    def state(path: Path) -> tuple[int, int, int]:
        status = path.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns

    before = {path: state(path) for path in digests}
    for path, digest in digests.items():
        if sha256_of(path) != digest:
            raise ChangedMeanwhile(path)
    yield
    for path in digests:
        if state(path) != before[path]:
            raise ChangedMeanwhile(path)


def size_of(path: Path) -> int:
    if not path.is_dir():
        return path.lstat().st_size
    return sum(Path(folder, n).lstat().st_size for folder, _, names in os.walk(path) for n in names)


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
