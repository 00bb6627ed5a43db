"""Unpack a zip or a tar so that nothing lands outside its folder or fills the disk."""

import shutil
from pathlib import Path

from crosstrain.errors import CrosstrainError

MAX_UNPACKED_BYTES = 500 * 10**9


def check_room(origin: Path, size: int, folder: Path) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise CrosstrainError(
            f"{origin}: unpacks to {size / 1e9:,.0f} GB; the limit is "
            f"{MAX_UNPACKED_BYTES / 1e9:,.0f} GB"
        )
    if size > (free := shutil.disk_usage(folder).free):
        raise CrosstrainError(
            f"{origin}: unpacks to {size / 1e9:,.1f} GB, but the disk has {free / 1e9:,.1f} GB free"
        )
