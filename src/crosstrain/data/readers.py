"""Choose the reader for a dataset."""

from pathlib import Path

from crosstrain.data.digests import local_path
from crosstrain.data.idx import read_idx
from crosstrain.data.npz import read_npz
from crosstrain.data.source import Source
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset

_READERS = {"sample": read_npz, "npz": read_npz, "idx": read_idx}


def read_source(dataset: Dataset, scratch: Path) -> Source:
    if dataset.is_remote or dataset.source not in _READERS:
        raise CrosstrainError(f"this {dataset.source} source cannot be read yet")
    return _READERS[dataset.source](local_path(dataset), scratch)
