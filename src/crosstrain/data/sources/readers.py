"""Find a dataset's files, unpacking them where needed, and hand them to their reader."""

import zipfile
from dataclasses import replace
from pathlib import Path

from crosstrain.data.digests import local_path
from crosstrain.data.sources.archives import is_archive, unpack
from crosstrain.data.sources.csv_table import CsvTable
from crosstrain.data.sources.folders import FolderListing
from crosstrain.data.sources.idx import read_idx
from crosstrain.data.sources.images import source_of_files
from crosstrain.data.sources.naming import canonical, is_junk, some_of, split_named
from crosstrain.data.sources.npz import array_names, read_npz
from crosstrain.data.sources.remote import DOWNLOADED_FILE, download_folder
from crosstrain.data.sources.source import Source
from crosstrain.data.sources.synthetic import draw_synthetic
from crosstrain.data.sources.tables import read_tables
from crosstrain.data.sources.tfds_export import read_export
from crosstrain.data.tokenizing import Tokenizer
from crosstrain.errors import CrosstrainError
from crosstrain.files import sha256_of
from crosstrain.locks import hold
from crosstrain.study.datasets import Dataset

_UNPACKED = "unpacked"


def read_source(
    dataset: Dataset, scratch: Path, tokenizer: Tokenizer | None = None, is_regression: bool = False
) -> Source:
    if dataset.synthetic:
        return draw_synthetic(dataset.synthetic, scratch)
    if dataset.tfds is not None:
        return read_export(_downloaded(dataset))
    unpacked = scratch / _UNPACKED
    if dataset.csv:
        within = unpacked if any(part.url for part in dataset.parts.values()) else None
        tables = tables_of(dataset, scratch)
        return read_tables(tables, dataset, scratch, within, tokenizer, is_regression)
    path = locate(dataset, scratch)
    if dataset.source in ("npz", "sample"):
        return read_npz(path, scratch, is_regression)
    if path.is_file():
        path = unpack(path, unpacked / ".inner" if dataset.url else unpacked)
    if dataset.source == "idx":
        return read_idx(_unwrapped(path)[-1] if path.is_relative_to(unpacked) else path, scratch)
    listing = FolderListing(path)
    return replace(source_of_files(listing, scratch), warnings=tuple(listing.warnings))


def tables_of(dataset: Dataset, scratch: Path) -> list[CsvTable]:
    """Each split's download is unpacked apart from the others'."""
    parts = dataset.parts.items()
    return [CsvTable(locate(part, scratch, split), part, split) for split, part in parts]


def locate(dataset: Dataset, scratch: Path, split: str = "") -> Path:
    return (
        _in_download(dataset, scratch / _UNPACKED / split) if dataset.url else local_path(dataset)
    )


def as_the_user_knows_it(text: str, dataset: Dataset, scratch: Path) -> str:
    """Name an unpacked file by its archive, since the scratch folder is gone when this is read."""
    for split, part in dataset.parts.items():
        origin = part.url.partition("?")[0].rpartition("/")[2] if part.url else str(part.path)
        for place in (scratch / _UNPACKED / split, download_folder(part) / DOWNLOADED_FILE):
            text = text.replace(str(place), origin).replace(canonical(str(place)), origin)
    return text


def _downloaded(dataset: Dataset) -> Path:
    hold(folder := download_folder(dataset))
    if not folder.is_dir():
        raise CrosstrainError(f"{dataset.tfds or dataset.url}: not downloaded yet; run the study")
    return folder


def _in_download(dataset: Dataset, unpacked: Path) -> Path:
    """The source's path is one inside the downloaded archive, or names the download itself."""
    file, wanted = _downloaded(dataset) / DOWNLOADED_FILE, dataset.path
    assert wanted is not None
    if not file.is_file() or sha256_of(file) != dataset.sha256:
        raise CrosstrainError(
            f"{file.parent}: damaged since it was downloaded; delete the folder and run again"
        )
    if dataset.source == "npz" and (
        not is_archive(file) or (zipfile.is_zipfile(file) and array_names(file))
    ):
        return file
    if not is_archive(file):
        if dataset.has_tokens or dataset.columns.features:
            return file
        raise CrosstrainError(
            f"{file}: the url of a {dataset.source} source must be a zip or a tar"
        )
    roots = _unwrapped(unpacked if unpacked.exists() else unpack(file, unpacked))
    if not wanted.is_absolute() and ".." not in wanted.parts:
        for root in roots:
            if (root / wanted).exists():
                return root / wanted
    names = [path.name for path in _visible(roots[-1])]
    # After a mistyped path, an archive of several datasets must not become one class each.
    is_one_dataset = all(
        split_named(path.name) or not path.is_dir() or not any(map(Path.is_dir, _visible(path)))
        for path in _visible(roots[-1])
    )
    if dataset.source in ("folder", "idx") and (is_one_dataset or wanted.suffix):
        return unpacked
    raise CrosstrainError(f"{file}: has no {wanted}; it holds {some_of(names, 10) or 'nothing'}")


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_junk(path.name))


def _unwrapped(folder: Path) -> list[Path]:
    """List the folder, and each below it that is all that the last one holds."""
    inside = _visible(folder)
    is_wrapper = len(inside) == 1 and inside[0].is_dir() and not inside[0].is_symlink()
    return [folder, *(_unwrapped(inside[0]) if is_wrapper else [])]
