import hashlib
import os
import shutil
import sys

import pytest
from data.originals import noise, original, save, write_folder
from harness.support import run

from crosstrain.data import digests
from crosstrain.data.digests import Digests, MissingSource
from crosstrain.data.sources.remote import download_folder
from crosstrain.study.datasets import Dataset


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "photos", original())


@pytest.fixture
def key(tmp_path):
    def of(**dataset):
        memo = Digests(tmp_path / "memo.json")
        digest = memo.of_source(Dataset(**dataset))
        memo.save()
        return digest

    return of


@pytest.fixture
def reads(monkeypatch):
    paths, content = [], digests._content
    monkeypatch.setattr(digests, "_content", lambda path: paths.append(path) or content(path))
    return paths


def test_a_file_is_keyed_by_its_sha256(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    assert Digests(tmp_path / "memo").of_file(tmp_path / "a") == hashlib.sha256(b"abc").hexdigest()


def test_a_copy_in_another_place_with_other_times_has_the_same_key(tmp_path, root, key):
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile)
    assert key(folder=copy) == key(folder=root)


@pytest.mark.parametrize(
    "change",
    [
        lambda root: save(noise(6, 8, 3, seed=9), root / "train/cat/000.png"),
        lambda root: (root / "train/cat/000.png").unlink(),
        lambda root: (root / "train/cat/002.png").rename(root / "train/dog/002.png"),
        lambda root: (root / "train/cat/000.png").rename(root / "train/cat/999.png"),
        lambda root: (root / "test").rename(root / "val"),
    ],
    ids=["pixels", "removed", "relabelled", "reordered", "split"],
)
def test_a_change_to_the_dataset_changes_the_key(root, key, monkeypatch, change):
    monkeypatch.setattr(digests, "SETTLED_NS", -1)
    before = key(folder=root)
    change(root)
    assert key(folder=root) != before


def test_a_csv_is_keyed_by_the_images_that_it_lists(root, key):
    (root / "list.csv").write_text("path,label\ntrain/cat/000.png,cat\ngone.png,dog\n")
    before = key(csv=root / "list.csv")
    save(noise(6, 8, 3, seed=9), root / "train/cat/001.png")
    assert key(csv=root / "list.csv") == before
    save(noise(6, 8, 3, seed=9), root / "train/cat/000.png")
    assert key(csv=root / "list.csv") != before


def test_settled_files_are_read_once(root, key, reads, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", -1)
    assert key(folder=root) == key(folder=root)
    assert len(reads) == 10


def test_files_written_within_a_tick_of_the_clock_are_read_again(root, key, reads, monkeypatch):
    written = max(path.stat().st_ctime_ns for path in root.rglob("*.png"))
    monkeypatch.setattr(digests.time, "time_ns", lambda: written + 1_900_000_000)
    assert key(folder=root) == key(folder=root)
    assert len(reads) == 20


def test_an_edit_that_keeps_the_size_and_restores_the_time_is_seen(tmp_path, key, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", -1)
    file = tmp_path / "a.npz"
    file.write_bytes(b"one")
    status, before = file.stat(), key(npz=file)
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.write_bytes(b"two")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert key(npz=file) == hashlib.sha256(b"two").hexdigest() != before


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 1, "digests": {"a": 3}}'])
def test_a_damaged_memo_only_costs_time(tmp_path, root, key, content):
    before = key(folder=root)
    (tmp_path / "memo.json").write_text(content)
    assert key(folder=root) == before


@pytest.mark.parametrize("source", ["npz", "idx", "folder", "csv"])
def test_a_missing_source_is_told_apart(tmp_path, key, source):
    with pytest.raises(MissingSource, match="gone: no such file or folder"):
        key(**{source: tmp_path / "gone"})


def test_remote_data_is_keyed_by_what_it_is_and_not_by_where_it_comes_from(key):
    assert key(tfds="mnist") == key(tfds="mnist", manual_dir="gone", size=8)
    url = {"npz": "a.npz", "url": "http://127.0.0.1/a", "sha256": "a" * 64}
    assert key(**url) == key(**url | {"url": "http://127.0.0.1/mirror"})
    distinct = [
        url,
        url | {"sha256": "b" * 64},
        {"tfds": "cifar100"},
        {"tfds": "cifar100:3.0.2"},
        {"tfds": "cifar100", "label_key": "coarse_label"},
        {"tfds": "cifar100", "tfds_splits": {"train": "train[:10%]"}},
    ]
    assert len({key(**each) for each in distinct}) == len(distinct)
    assert len({download_folder(Dataset(**each)) for each in distinct}) == len(distinct)


def test_the_planner_loads_no_heavy_library_for_keys(tmp_path):
    code = "import sys, crosstrain.data.digests; print(*sys.modules)"
    loaded = run([sys.executable, "-c", code], cwd=tmp_path).stdout.split()
    assert "crosstrain.data.sources.remote" in loaded
    assert not {"numpy", "PIL", "requests"} & set(loaded)
