"""Fetch a TensorFlow Datasets set and export it. Runs in the tfds environment."""

import hashlib
import importlib
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from crosstrain import events
from crosstrain.data.prepared import field_file
from crosstrain.data.sources.blobs import write_blobs
from crosstrain.data.sources.downloads import DownloadFailed, download
from crosstrain.data.sources.naming import SPLITS, split_named
from crosstrain.data.sources.remote import download_folder
from crosstrain.data.sources.tfds_export import DESCRIPTION, ENCODED, Export
from crosstrain.data.sources.tfds_features import chosen_features, export_features
from crosstrain.data.writing import drafting, write_arrays
from crosstrain.errors import CrosstrainError, suggest
from crosstrain.files import cache_root
from crosstrain.graph.graph import LABELS
from crosstrain.locks import hold, locked
from crosstrain.study.datasets import Dataset, TfdsSplits

_BATCH_BYTES = 1 << 22


def fetch(dataset: Dataset) -> None:
    folder = download_folder(dataset)
    hold(folder)
    if folder.is_dir():
        return
    assert dataset.tfds is not None
    # All variants of one set share TFDS's own files, so they share the lock.
    with locked(cache_root() / "tfds" / re.split(r"[/:]", dataset.tfds)[0].lower()):
        if folder.is_dir():
            return
        tfds = _import_offline()
        builder = _builder(tfds, dataset.tfds)
        info, splits = builder.info, dataset.tfds_splits or TfdsSplits()
        features = chosen_features(tfds, info, dataset.fields or ())
        keys = None if features else _feature_keys(tfds, info, dataset)
        _download(tfds, builder, dataset.manual_dir)
        with drafting(folder) as (draft, _):
            if keys:
                _export(info, keys, splits, draft)
            else:
                export_features(
                    tfds, builder, features, _choose_splits(info, splits), splits, draft
                )


def _import_offline() -> Any:
    """Left alone, TFDS asks Google Cloud Storage and the cloud metadata host about every set."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.update(NO_GCE_CHECK="true", CUDA_VISIBLE_DEVICES="")
    tfds = importlib.import_module("tensorflow_datasets")
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    # The index of community sets is on GCS too, and is read to explain an unknown name.
    visibility = importlib.import_module("tensorflow_datasets.core.visibility")
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    tfds.disable_progress_bar()
    return tfds


def _builder(tfds: Any, name: str) -> Any:
    try:
        return tfds.builder(name, data_dir=cache_root() / "tfds", try_gcs=False)
    except tfds.core.registered.DatasetNotFoundError:
        hint = suggest(name, tfds.list_builders(with_community_datasets=False))
        raise CrosstrainError(f'tfds: TFDS has no set "{name}"; {hint}') from None
    except (AssertionError, ValueError, TypeError, ImportError) as error:
        cause = re.sub(r'^Failed to construct .*?}": ', "", _first_line(error))
        raise CrosstrainError(f"tfds: {name}: {cause}") from None


def _feature_keys(tfds: Any, info: Any, dataset: Dataset) -> tuple[str, str]:
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    # TFDS packs float images, such as depth maps, into PNGs that are not pictures.
    images = [
        key
        for key, each in features.items()
        if isinstance(each, tfds.features.Image) and each.np_dtype != np.float32
    ]
    labels = [key for key, each in features.items() if isinstance(each, tfds.features.ClassLabel)]
    if not images or not labels:
        raise CrosstrainError(
            f"tfds: {dataset.tfds} is not an image classification set; choose among its features "
            f"with `fields`: {', '.join(features)}"
        )
    usual = [key for key in info.supervised_keys or () if isinstance(key, str)]
    image = next(key for key in (*usual, "image", *images) if key in images)
    label = dataset.label_key or next((key for key in (*usual, "label") if key in labels), None)
    if label is None and len(labels) > 1:
        raise CrosstrainError(f"tfds: {dataset.tfds} needs a label_key: {', '.join(labels)}")
    if label is not None and label not in labels:
        raise CrosstrainError(
            f'label_key: {dataset.tfds} has no label "{label}"; {suggest(label, labels)}'
        )
    return image, label or labels[0]


def _download(tfds: Any, builder: Any, manual_dir: Path | None) -> None:
    if builder.is_prepared():
        return
    if manual_dir is not None and not manual_dir.is_dir():
        raise CrosstrainError(f"manual_dir: {manual_dir}: no such folder")
    place = manual_dir or cache_root() / "downloads" / "manual" / builder.name
    # TFDS would go to the network for any file that manual_dir lacks, and it takes no download
    # manager as an argument.
    manager = _download_manager(tfds, builder, place, is_offline=manual_dir is not None)
    builder._make_download_manager = lambda **_: manager
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    events.note(f"TFDS is preparing {builder.info.full_name}, once for this cache")
    try:
        builder.download_and_prepare(download_config=config)
    except Exception as error:  # Each set runs code of its own, which may raise anything.
        cause = _first_line(error)
        if wrong := re.match(r"Artifact .*, downloaded to (.*), has wrong checksum", cause):
            cause = f"{wrong[1]} has another checksum than TFDS records; fetch it again"
        lines = [f"tfds: {builder.info.full_name} could not be prepared: {cause}"]
        if not isinstance(error, ImportError):
            lines += _what_to_put_where(builder, place)
        raise CrosstrainError("\n".join(lines)) from None


def _download_manager(tfds: Any, builder: Any, place: Path, is_offline: bool) -> Any:
    """Make a manager that first downloads the files that a set asks for into its manual_dir.

    TFDS's own downloader never resumes, has no timeout, and retries for minutes when offline. Its
    checksums list the files of all variants, so only the set's code knows which are needed.
    """
    # Extractions are named after their archives, so each set needs a folder of its own.
    own, recorded = cache_root() / "tfds" / "downloads" / builder.name, builder.url_infos or {}
    folder = place if place.is_dir() or builder.MANUAL_DOWNLOAD_INSTRUCTIONS else own

    def provide(url: str) -> None:
        known: Any = recorded.get(url)
        name = known.filename if known else ""
        if name and (folder / name).exists():
            return
        if is_offline:
            raise FileNotFoundError(f"{place} lacks {name or url}")
        # Left to TFDS are files that share a name, and Google Drive, which asks for a confirmation.
        namesakes = {each.checksum for each in recorded.values() if each.filename == name}
        if name and len(namesakes) == 1 and re.match(r"https?://(?!drive\.google\.com/)", url):
            part = own / f"{hashlib.sha256(url.encode()).hexdigest()}.part"
            try:
                download(url, known.checksum, part)
            except DownloadFailed as failure:
                raise DownloadFailed(f"{url}: {failure}") from None
            folder.mkdir(parents=True, exist_ok=True)
            shutil.move(part, folder / name)

    def provided(asked: Any) -> Any:
        resources = importlib.import_module("tree").flatten(asked)
        with ThreadPoolExecutor(builder.MAX_SIMULTANEOUS_DOWNLOADS or 8) as pool:
            list(pool.map(provide, {getattr(each, "url", each) for each in resources}))
        return asked

    class Manager(tfds.download.DownloadManager):  # type: ignore[misc]
        def download(self, url_or_urls: Any) -> Any:
            return super().download(provided(url_or_urls))

        def download_and_extract(self, url_or_urls: Any) -> Any:
            return super().download_and_extract(provided(url_or_urls))

    return Manager(
        download_dir=own,
        manual_dir=folder.absolute(),
        manual_dir_instructions=builder.MANUAL_DOWNLOAD_INSTRUCTIONS,
        url_infos=recorded,
        dataset_name=builder.name,
        max_simultaneous_downloads=builder.MAX_SIMULTANEOUS_DOWNLOADS,
    )


def _what_to_put_where(builder: Any, place: Path) -> Iterator[str]:
    if instructions := builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
        yield f"its files go in {place}: {' '.join(instructions.split())}"
    known = builder.url_infos or {}
    missing = [(url, each) for url, each in known.items() if not (place / each.filename).exists()]
    if missing:
        yield f"to go on without the network, put these files in {place}, or in a manual_dir:"
        yield from (f"  {each.filename} from {url}" for url, each in missing[:20])
        if len(missing) > 20:
            yield f"  and {len(missing) - 20:,} more"


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:600]


def _choose_splits(info: Any, chosen: TfdsSplits) -> dict[str, str]:
    given: dict[str, str] = chosen.model_dump(exclude_none=True)
    used = set(re.findall(r"[A-Za-z_][\w-]*", " ".join(given.values())))
    usual = {split_named(name): name for name in info.splits if name not in used}
    specs = {role: spec for role in SPLITS if (spec := given.get(role) or usual.get(role))}
    pieces = {}
    for role, spec in specs.items():
        try:
            pieces[role] = info.splits[spec].file_instructions
        except (KeyError, ValueError, AssertionError):
            pieces[role] = []
        if not pieces[role]:
            raise CrosstrainError(
                f'tfds_splits.{role}: "{spec}" selects nothing from {info.full_name}, whose splits '
                f"are {', '.join(info.splits)}"
            )
    for one, other in combinations(specs, 2):
        if any(_overlap(a, b) for a in pieces[one] for b in pieces[other]):
            raise CrosstrainError(
                f'tfds_splits: {one} ("{specs[one]}") and {other} ("{specs[other]}") share '
                "examples; use slices that do not, such as train[:90%] and train[90%:]"
            )
    return specs


def _overlap(one: Any, other: Any) -> bool:
    if one.filename != other.filename:
        return False
    return bool(max(one.skip, other.skip) < min(one.skip + one.take, other.skip + other.take))


def _column(info: Any, spec: str, key: str, dtype: str, batch_size: int) -> Any:
    """One feature of a split, in batches. `as_dataset` parses a record at a time, which is slow."""
    tf = importlib.import_module("tensorflow")
    pieces = [
        tf.data.TFRecordDataset(os.fspath(piece.filename)).skip(piece.skip).take(piece.take)
        for piece in info.splits[spec].file_instructions
    ]
    records = tf.data.Dataset.from_tensor_slices(pieces).flat_map(lambda piece: piece)
    wanted = {key: tf.io.FixedLenFeature([], dtype)}
    return records.batch(batch_size).map(lambda batch: tf.io.parse_example(batch, wanted)[key])


def _decoded(column: Any, channels: int) -> Any:
    tf = importlib.import_module("tensorflow")

    def decode(file: Any) -> Any:
        return tf.raw_ops.DecodeImage(contents=file, channels=channels, expand_animations=False)

    return column.map(lambda files: tf.map_fn(decode, files, fn_output_signature=tf.uint8))


def _export(info: Any, keys: tuple[str, str], chosen: TfdsSplits, folder: Path) -> None:
    image_key, label_key = keys
    image = info.features[image_key]
    is_encoded = None in image.shape or image.np_dtype != np.uint8

    specs, counts, warnings = _choose_splits(info, chosen), {}, []
    for role, spec in specs.items():
        column = _column(info, spec, label_key, "int64", 4096)
        labels = np.concatenate(list(column.as_numpy_iterator())).astype(np.int32)
        if (labels >= 0).all():
            np.save(field_file(folder, role, LABELS), labels)
            counts[role] = len(labels)
        elif getattr(chosen, role) is None:
            warnings.append(f"the split {spec} of {info.full_name} has no labels, and is not used")
        else:
            raise CrosstrainError(f'tfds_splits.{role}: "{spec}" has examples without a label')

    progress = events.Progress("read", sum(counts.values()), "images")

    def images(role: str) -> Iterator[np.ndarray]:
        size = 64 if is_encoded else max(1, _BATCH_BYTES // int(np.prod(image.shape)))
        column = _column(info, specs[role], image_key, "string", size)
        if not is_encoded:
            column = _decoded(column, image.shape[2])
        for batch in column.as_numpy_iterator():
            progress.advance(len(batch))
            yield batch

    if is_encoded:
        write_blobs(
            folder / ENCODED, (each for r in counts for batch in images(r) for each in batch)
        )
    else:
        for role, count in counts.items():
            write_arrays(images(role), {field_file(folder, role): count})
    Export(
        name=info.full_name,
        classes=tuple(info.features[label_key].names),
        counts=counts,
        is_encoded=is_encoded,
        warnings=tuple(warnings),
    ).write(folder / DESCRIPTION)
