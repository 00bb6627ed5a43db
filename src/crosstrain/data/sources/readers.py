"""Find a dataset's files, unpacking them where needed, and hand them to their reader."""

import hashlib
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from crosstrain.data.digests import local_path
from crosstrain.data.sources.ambiguities import UnclearLayout
from crosstrain.data.sources.archives import is_archive, unpack
from crosstrain.data.sources.folders import FolderListing
from crosstrain.data.sources.idx import read_idx
from crosstrain.data.sources.images import source_of_files
from crosstrain.data.sources.naming import canonical, some_of, split_named
from crosstrain.data.sources.npz import array_names, read_npz
from crosstrain.data.sources.remote import DOWNLOADED_FILE, download_folder
from crosstrain.data.sources.source import Source
from crosstrain.data.sources.synthetic import draw_synthetic
from crosstrain.data.sources.tables.listing import TableListing
from crosstrain.data.sources.tables.reading import read_tables
from crosstrain.data.sources.tables.shards import open_tables, shards_of, withheld
from crosstrain.data.sources.tables.table import Table
from crosstrain.data.sources.tfds_export import read_export
from crosstrain.data.sources.tree import Contents
from crosstrain.data.tokenizing import Tokenizer
from crosstrain.errors import CrosstrainError
from crosstrain.files import sha256_of
from crosstrain.locks import hold
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import TABLES, Dataset
from crosstrain.study.experiments import ObjectiveName


@dataclass
class Reader:
    dataset: Dataset
    scratch: Path
    objective: ObjectiveName = "classification"
    _origins: dict[Path, str] = field(default_factory=dict)
    """The user's name for each file or folder that only crosstrain sees."""
    warnings: list[str] = field(default_factory=list)
    _left_out: dict[Path, str] = field(default_factory=dict)
    """The split of each shard that has no labels."""

    def source(self, tokenizer: Tokenizer | None = None, like: Manifest | None = None) -> Source:
        """With `like`, the source is read to score a model that was trained on that."""
        source = self._source(tokenizer, like)
        unlabelled = (
            f"{file} has no labels, and is left out; the {split} split is drawn from the training "
            f"data, as `split.{split}` says"
            for file, split in self._left_out.items()
        )
        return replace(source, warnings=(*self.warnings, *unlabelled, *source.warnings))

    def tables(self, trains: bool = True) -> dict[Table, TableListing]:
        """A dataset that `trains` does without held-out shards that have no labels."""
        found = {}
        for split, part in self.dataset.parts.items():
            path, root = self.locate(part), part.root
            within = next((each for each in self._origins if path.is_relative_to(each)), None)
            if within and root:
                root = next(filter(Path.is_dir, (top / root for top in _unwrapped(within))), root)
            for table in open_tables(
                path, part, split, takes_lists=self.objective == "multi_label"
            ):
                found[table] = TableListing(table, root, within)
        for table in withheld(list(found), may_skip=trains and "" in self.dataset.parts):
            del found[table]
            self._left_out[table.file] = table.split
        return found

    def locate(self, part: Dataset) -> Path:
        """Return a part's path on disk, unpacking any archive that it leads into."""
        if part.url:
            return self._in_download(part)
        path = local_path(part)
        if part.path and path in part.path.parents:
            inner = self._unpacked(path) / part.path.relative_to(path)
            if not _is_there(inner, part):
                raise CrosstrainError(f"{path}: has no {part.path.relative_to(path)}")
            return inner
        return path

    def folder_of(self, part: Dataset) -> Path:
        """Return a part's folder on disk, unpacked if it is an archive."""
        return self._unpacked(path) if (path := self.locate(part)).is_file() else path

    def as_the_user_knows_it(self, text: str) -> str:
        """Name an unpacked file by its archive, since the scratch folder is gone by then."""
        for place, origin in reversed(self._origins.items()):
            text = text.replace(str(place), origin).replace(canonical(str(place)), origin)
        return text

    @contextmanager
    def naming_origins(self) -> Iterator[None]:
        """Rewrite an error, and any reading that it offers, with `as_the_user_knows_it`."""
        try:
            yield
        except CrosstrainError as error:
            error.args = (self.as_the_user_knows_it(str(error)),)
            if isinstance(error, UnclearLayout) and error.sure:
                options = json.loads(self.as_the_user_knows_it(json.dumps(error.sure.options)))
                error.sure = error.sure._replace(options=options)
            raise

    def _source(self, tokenizer: Tokenizer | None, like: Manifest | None) -> Source:
        dataset, scratch, trains = self.dataset, self.scratch, like is None
        if dataset.synthetic:
            return draw_synthetic(dataset.synthetic, scratch)
        if dataset.tfds is not None:
            return read_export(_downloaded(dataset))
        if dataset.source in TABLES:
            tables, known = self.tables(trains), like.classes if like else ()
            return read_tables(tables, scratch, tokenizer, self.objective, self._left_out, known)
        if dataset.source in ("npz", "sample"):
            is_regression = self.objective == "regression"
            return read_npz(self.locate(dataset), scratch, is_regression, dataset.pixel_range)
        paths = {split: self.folder_of(part) for split, part in dataset.parts.items()}
        if dataset.idx:
            is_unpacked = paths[""].is_relative_to(scratch)
            folder = _unwrapped(paths[""])[-1] if is_unpacked else paths[""]
            return read_idx(folder, scratch, dataset.pixel_range)
        listings = [
            FolderListing(path, dataset.class_depth, split, trains=trains)
            for split, path in paths.items()
        ]
        source = source_of_files(chain(*listings), scratch)
        return replace(source, warnings=tuple(w for each in listings for w in each.warnings))

    def _unpacked(self, archive: Path) -> Path:
        name = hashlib.sha256(bytes(archive)).hexdigest()[:16]
        if (folder := self.scratch / f"unpacked-{name}") not in self._origins:
            self._origins[folder] = str(archive)
            encoding = self.dataset.encoding if self.dataset.folder else None
            self.warnings += unpack(archive, folder, encoding)
        return folder

    def _in_download(self, part: Dataset) -> Path:
        """The source's path is one inside the downloaded archive, or names the download itself."""
        file, wanted = _downloaded(part) / DOWNLOADED_FILE, part.path
        assert wanted is not None and part.url
        if file not in self._origins and not (file.is_file() and sha256_of(file) == part.sha256):
            raise CrosstrainError(
                f"{file.parent}: damaged since it was downloaded; delete the folder and run again"
            )
        self._origins[file] = name = part.url.partition("?")[0].rpartition("/")[2]
        if part.npz and (not is_archive(file) or (zipfile.is_zipfile(file) and array_names(file))):
            return file
        if not is_archive(file):
            if part.has_tokens or part.columns.vector or part.parquet:
                return file
            raise CrosstrainError(
                f"{file}: the url of a {part.source} source must be a zip or a tar"
            )
        roots = _unwrapped(unpacked := self._unpacked(file))
        # Messages name what is inside an archive under the archive's own name.
        inner = wanted.relative_to(name) if wanted.is_relative_to(name) else wanted
        if not wanted.is_absolute() and ".." not in wanted.parts:
            for path in (root / each for each in (wanted, inner) for root in roots):
                if _is_there(path, part):
                    return path
        # After a mistyped path, an archive of several datasets must not become one class each.
        top = Contents.of(str(roots[-1]))
        is_one_dataset = all(split_named(n) or not top.inside(n).folders for n in top.folders)
        is_whole_folder = part.source in ("folder", "idx") and "" in self.dataset.parts
        if is_whole_folder and (is_one_dataset or wanted.suffix):
            return unpacked
        names = some_of(sorted(top.names), 10)
        raise CrosstrainError(f"{file}: has no {wanted}; it holds {names or 'nothing'}")


def _is_there(path: Path, part: Dataset) -> bool:
    return bool(shards_of(path, part.source)) if part.source in TABLES else path.exists()


def _downloaded(dataset: Dataset) -> Path:
    hold(folder := download_folder(dataset))
    if not folder.is_dir():
        raise CrosstrainError(f"{dataset.tfds or dataset.url}: not downloaded yet; run the study")
    return folder


def _unwrapped(folder: Path) -> list[Path]:
    """List the folder, and each below it that is all that the last one holds."""
    inside = [folder / name for name in Contents.of(str(folder)).names]
    is_wrapper = len(inside) == 1 and inside[0].is_dir() and not inside[0].is_symlink()
    return [folder, *(_unwrapped(inside[0]) if is_wrapper else [])]
