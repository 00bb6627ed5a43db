"""Put a port's files into their folder, without overwriting any that the user has changed."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.files import remove, replacing, sha256_of
from crosstrain.results.records import Stored
from crosstrain.wording import listed

RECORD = ".crosstrain-port.json"


class Written(Stored):
    files: dict[str, str] = {}
    """The digest of each file, as `port` wrote it."""


def _written(folder: Path) -> dict[str, str]:
    return Written.read(folder / RECORD).files if (folder / RECORD).exists() else {}


def _is_ours(folder: Path, name: str) -> bool:
    file = folder / name
    return (
        file.is_file() and not file.is_symlink() and sha256_of(file) == _written(folder).get(name)
    )


def check_folder(folder: Path, names: Iterable[str]) -> None:
    if nearest := next(
        (e for e in (folder, *folder.parents) if e.exists() and not e.is_dir()), None
    ):
        raise CrosstrainError(f"-o {folder}: {nearest} is a file; name a folder")
    present = [name for name in names if (folder / name).exists() or (folder / name).is_symlink()]
    if theirs := [str(folder / name) for name in present if not _is_ours(folder, name)]:
        raise CrosstrainError(
            f"{listed(theirs)}: changed since `port` wrote it, or not written by `port`, so "
            "nothing was overwritten; give another folder as -o, or move it away"
        )


def deliver(made: Path, folder: Path) -> list[Path]:
    files = sorted(each for each in made.iterdir() if each.is_file())
    digests = {each.name: sha256_of(each) for each in files}
    check_folder(folder, digests)
    # What an earlier port left, such as its train.py, would not fit this one.
    stale = [name for name in _written(folder) if name not in digests and Path(name).name == name]
    for name in filter(lambda name: _is_ours(folder, name), stale):
        remove(folder / name)
    for file in files:
        with replacing(folder / file.name) as scratch:
            shutil.copyfile(file, scratch)
        # After each, so that an interruption leaves no file that seems to be the user's.
        Written(files=_written(folder) | {file.name: digests[file.name]}).write(folder / RECORD)
    Written(files=digests).write(folder / RECORD)
    return [folder / each.name for each in files]
