"""Where a remote dataset lives in the cache, and what identifies it. Never uses the network."""

import hashlib
import json
import re
from pathlib import Path

from crosstrain.bundle import lock_file
from crosstrain.files import cache_root
from crosstrain.study.datasets import Dataset, TfdsSplits

CACHE_FORMAT = 1
DOWNLOADED_FILE = "download"


def download_folder(dataset: Dataset) -> Path:
    """Name the dataset's folder in the cache, which exists only once it is complete."""
    if dataset.tfds is None:
        return cache_root() / "downloads" / f"url-v{CACHE_FORMAT}-{dataset.sha256}"
    name = re.sub(r"[^\w.]+", "-", dataset.tfds, flags=re.ASCII)[:80]
    return cache_root() / "downloads" / f"tfds-v{CACHE_FORMAT}-{name}-{remote_key(dataset)[:16]}"


def remote_key(dataset: Dataset) -> str:
    if dataset.tfds is None:
        identity = [dataset.source, str(dataset.path), dataset.sha256]
    else:
        splits = (dataset.tfds_splits or TfdsSplits()).model_dump_json(exclude_defaults=True)
        # Without an exact version, the locked release of TFDS decides which one is meant.
        is_pinned = re.search(r":\d+\.\d+\.\d+$", dataset.tfds)
        identity = [dataset.tfds, None if is_pinned else _tfds_release(), dataset.label_key, splits]
        identity += dataset.fields or ()
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def _tfds_release() -> str:
    return str(re.findall(r"(?m)^tensorflow-datasets==(\S+)", lock_file("tfds").read_text())[0])
