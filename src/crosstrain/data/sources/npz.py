"""The `npz` source. Arrays are unpacked to disk and mapped, and never unpickled."""

import shutil
import uuid
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from tokenize import TokenError

import numpy as np

from crosstrain.data.sources.archives import check_room
from crosstrain.data.sources.arrays import Named, source_of
from crosstrain.data.sources.naming import SPLITS, some_of, split_named, words_of
from crosstrain.data.sources.source import Range, Source
from crosstrain.errors import CrosstrainError

_KINDS = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data", "features", "inputs"), "x"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "y"),
}


def read_npz(
    path: Path, scratch: Path, is_regression: bool = False, pixel_range: Range | None = None
) -> Source:
    names = array_names(path)
    found: dict[tuple[str, str], str] = {}
    role_of = _plain_role if any(map(_plain_role, names)) else _usual_role
    for name in names:
        if (role := role_of(name)) and found.setdefault(role, name) != name:
            raise CrosstrainError(f"{path}: has both {found[role]} and {name}; keep one")
    splits = [split for split in SPLITS if (split, "x") in found or (split, "y") in found]
    wanted = [(split, kind) for split in splits or ["train"] for kind in "xy"]
    if missing := [f"{kind}_{split}" for split, kind in wanted if (split, kind) not in found]:
        raise CrosstrainError(
            f"{path}: lacks {' and '.join(missing)}; it holds {some_of(names, 10) or 'nothing'}. "
            "Expected x_train, y_train, x_test and y_test"
        )
    arrays = map_arrays(path, found.values(), scratch)
    pairs = {split: (arrays[found[split, "x"]], arrays[found[split, "y"]]) for split in splits}
    filled = {s: xy for s, xy in pairs.items() if any(a.values.shape[:1] != (0,) for a in xy)}
    return source_of(filled or pairs, is_regression, pixel_range)


def _plain_role(name: str) -> tuple[str, str] | None:
    kind, _, rest = name.lower().partition("_")
    split = split_named(rest) if rest else "train"
    return (split, kind) if split and kind in ("x", "y") else None


def _usual_role(name: str) -> tuple[str, str] | None:
    """Read names such as train_images, valLabels or just labels."""
    words = words_of(name)
    kinds = [_KINDS[word] for word in words if word in _KINDS]
    others = [word for word in words if word not in _KINDS] or ["train"]
    split = split_named(others[0])
    return (split, kinds[0]) if split and len(kinds) == len(others) == 1 else None


def array_names(path: Path) -> list[str]:
    with _open(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def map_arrays(path: Path, names: Collection[str], scratch: Path) -> dict[str, Named]:
    arrays = {}
    with _open(path) as archive:
        check_room(path, sum(archive.getinfo(f"{name}.npy").file_size for name in names), scratch)
        for name in names:
            copy = scratch / f"{uuid.uuid4().hex}.npy"
            try:
                with archive.open(f"{name}.npy") as packed, copy.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
                raise CrosstrainError(f"{path}: {name} is damaged ({error})") from None
            arrays[name] = map_npy(copy, f"{path}: {name}")
    return arrays


def map_npy(path: Path, name: str) -> Named:
    try:
        return Named(name, np.asarray(np.lib.format.open_memmap(path, mode="r")))
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        if "Python objects" not in str(error):
            raise CrosstrainError(f"{name}: not a whole NumPy array ({error})") from None
    raise CrosstrainError(
        f"{name}: holds pickled Python objects, which are never loaded; save it as numbers, or as "
        "text with .astype(str)"
    )


def _open(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError):
        raise CrosstrainError(
            f"{path}: not an .npz file, or only part of one; write it with numpy.savez"
        ) from None
    except OSError as error:
        raise CrosstrainError(f"{path}: {error.strerror}") from None
