import os
import shutil
import unicodedata

import numpy as np
import pytest
from data.originals import noise, original, prepared, refusal, save, write_folder

from crosstrain.data.digests import Digests
from crosstrain.study.datasets import Dataset

ORIGINAL = original()


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "my photos", ORIGINAL)


def test_a_clean_folder_gives_its_images_in_order_of_name(tmp_path, root):
    result = prepared(tmp_path, folder=root)
    result.assert_holds(ORIGINAL)
    assert not result.warnings


def upper_case_extensions(root):
    for path in list(root.rglob("*.png")):
        path.rename(path.with_suffix(".JPG"))


def junk(root):
    for folder in (root, root / "train", root / "train/cat"):
        for name in (".DS_Store", "Thumbs.db", "desktop.ini", "._000.png"):
            (folder / name).write_bytes(b"\0\5\26\7")
        for name in ("__MACOSX", ".ipynb_checkpoints", "@eaDir"):
            save(noise(6, 8, 3), folder / name / "000.png")


def stray_files(root):
    for folder in (root, root / "train", root / "test/dog"):
        (folder / "notes.txt").write_text("hello")


def nested_folders(root):
    (root / "train/cat/001 trip/day 2").mkdir(parents=True)
    (root / "train/cat/001.png").rename(root / "train/cat/001 trip/day 2/猫 Ж.png")


def links(root):
    for index, name in enumerate(("train/cat/000.png", "train/dog", "test")):
        (root / name).rename(root.parent / f"elsewhere{index}")
        (root / name).symlink_to(root.parent / f"elsewhere{index}")


def a_link_in_a_circle(root):
    (root / "train/cat/again").symlink_to(root / "train")
    (root / "train/cat/self").symlink_to("self")


def split_names_in_other_cases(root):
    (root / "train").rename(root / "Training")
    (root / "test").rename(root / "TEST")


def wrapping_folders(root):
    root.rename(root.parent / "inner")
    (root / "download").mkdir(parents=True)
    (root.parent / "inner").rename(root / "download/photos")


def a_doubled_split_folder(root):
    (root / "train").rename(root / "moved")
    (root / "train").mkdir()
    (root / "moved").rename(root / "train/train")


def a_name_that_is_not_utf8(root):
    (root / "test/dog/003.png").rename(root / os.fsdecode(b"test/dog/caf\xe9.png"))


@pytest.mark.parametrize(
    "mess",
    [
        upper_case_extensions,
        junk,
        stray_files,
        nested_folders,
        links,
        a_link_in_a_circle,
        split_names_in_other_cases,
        wrapping_folders,
        a_doubled_split_folder,
        a_name_that_is_not_utf8,
    ],
)
def test_a_lived_in_folder_gives_the_dataset_and_the_key_of_a_clean_one(tmp_path, root, mess):
    clean = Digests(tmp_path / "memo").of_source(Dataset(folder=root))
    mess(root)
    prepared(tmp_path, folder=root).assert_holds(ORIGINAL)
    assert Digests(tmp_path / "memo").of_source(Dataset(folder=root)) == clean


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION"])
def test_a_validation_folder_is_the_validation_split(tmp_path, name):
    three = original(train=3, validation=1, test=2)
    root = write_folder(tmp_path / "photos", three)
    (root / "validation").rename(root / name)
    prepared(tmp_path, folder=root, split={"validation": 0.5}).assert_holds(three)


def test_composed_and_decomposed_names_are_the_same_names(tmp_path):
    classes = ("zebra", "école")
    root = write_folder(tmp_path / "photos", ORIGINAL, classes)
    (root / "train/école").rename(root / unicodedata.normalize("NFD", "train/école"))
    # Decomposed, this name would sort before the others.
    (root / "test/zebra/000.png").rename(root / "test/zebra/f.png")
    (root / "test/zebra/001.png").rename(root / unicodedata.normalize("NFD", "test/zebra/é.png"))
    prepared(tmp_path, folder=root).assert_holds(ORIGINAL, classes)


def test_classes_named_by_integers_are_numbered_by_value(tmp_path):
    root = write_folder(tmp_path / "photos", ORIGINAL, ("9", "10"))
    prepared(tmp_path, folder=root).assert_holds(ORIGINAL, ("9", "10"))


def test_a_class_may_be_called_train(tmp_path):
    root = write_folder(tmp_path / "photos", original(all=5), ("bus", "train")) / "all"
    manifest = prepared(tmp_path, folder=root).manifest
    assert manifest.classes == ("bus", "train")
    assert manifest.class_counts == {"train": (4, 4), "test": (1, 1)}


@pytest.mark.parametrize("names", [("seg_train", "seg_test"), ("train", "holdout")])
def test_splits_under_other_names_never_become_classes(tmp_path, root, names):
    for old, new in zip(("train", "test"), names, strict=True):
        (root / old).rename(root / new)
    assert "splits or classes" in refusal(tmp_path, folder=root)


def test_two_folders_for_one_split_are_refused(tmp_path, root):
    shutil.copytree(root / "test", root / "Testing")
    assert '"Testing", "test" name one split' in refusal(tmp_path, folder=root)


def test_a_class_on_a_share_that_is_gone_is_an_error(tmp_path, root):
    (root / "train/bird").symlink_to(tmp_path / "unmounted")
    assert "train/bird: a link to nothing" in refusal(tmp_path, folder=root)


def test_images_without_class_folders_are_refused(tmp_path, root):
    assert "no images in class folders" in refusal(tmp_path, folder=root / "train/cat")


def test_all_that_is_left_out_is_reported(tmp_path, root, capsys):
    (root / "train/bird").mkdir()
    (root / "train/cat/raw.xyz").touch()
    save(noise(6, 8, 3), root / "test/loose.png")
    save(noise(6, 8, 3), root / "unsorted/a.png")
    result = prepared(tmp_path, folder=root)
    result.assert_holds(ORIGINAL)
    printed = [
        line for line in capsys.readouterr().out.splitlines() if line.startswith("warning: ")
    ]
    assert printed == [f"warning: {warning}" for warning in result.manifest.warnings]
    for name in (
        'empty classes, with no image, were left out: "bird"',
        "raw.xyz",
        "loose",
        "unsorted",
    ):
        assert name in result.warnings


def test_a_grey_folder_has_one_channel_even_with_grey_stored_as_colour(tmp_path):
    grey = original((6, 8, 1))
    root = write_folder(tmp_path / "photos", grey)
    save(grey["train"][0][0], root / "train/cat/000.png", format="WEBP", lossless=True)
    prepared(tmp_path, folder=root).assert_holds(grey)


def test_a_grey_image_among_coloured_ones_gets_three_channels(tmp_path):
    mixed = original()
    mixed["train"][0][0] = grey = noise(6, 8, 1)
    root = write_folder(tmp_path / "photos", mixed)
    save(grey, root / "train/cat/000.png")
    prepared(tmp_path, folder=root).assert_holds(mixed)


def test_mixed_sizes_need_a_size(tmp_path, root):
    save(np.full((30, 20, 3), 77, np.uint8), root / "test/dog/003.png")
    message = refusal(tmp_path, folder=root)
    for part in ("train/cat/000.png is 6×8", "test/dog/003.png is 30×20", "size:"):
        assert part in message
    expected = original()
    expected["test"][0][3] = 77
    prepared(tmp_path, folder=root, size=[6, 8]).assert_holds(expected)


def break_some(root):
    whole = (root / "train/cat/000.png").read_bytes()
    (root / "train/cat/0.png").write_bytes(b"")
    (root / "train/dog/half.png").write_bytes(whole[: len(whole) // 2])
    (root / "test/cat/page.jpg").write_text("<html>")
    (root / "test/dog/gone.jpg").symlink_to("nowhere")
    return [
        "train/cat/0.png: the file is empty",
        "train/dog/half.png: truncated",
        "test/cat/page.jpg: not an image",
        "test/dog/gone.jpg: a link to nothing",
    ]


def test_broken_images_are_all_listed_at_once(tmp_path, root):
    expected = break_some(root)
    *lines, summary = refusal(tmp_path, folder=root).splitlines()
    assert all(part in line for part, line in zip(expected, lines, strict=True))
    assert "4 broken images" in summary
    assert "skip_broken" in summary


def test_skipped_images_are_counted_and_leave_the_clean_dataset(tmp_path, root):
    expected = break_some(root)
    result = prepared(tmp_path, folder=root, skip_broken=True)
    result.assert_holds(ORIGINAL)
    assert all(part in each for part, each in zip(expected, result.manifest.skipped, strict=True))
    assert "broken images skipped: 4" in result.warnings


def test_skipped_images_move_neither_the_split_nor_the_class_numbers(tmp_path):
    root = write_folder(tmp_path / "photos", original(all=10)) / "all"
    clean = prepared(tmp_path, folder=root)
    (root / "ant").mkdir()
    for name in ("cat/0.png", "ant/0.png"):
        (root / name).touch()
    result = prepared(tmp_path, folder=root, skip_broken=True)
    result.assert_holds(
        {split: (clean.inputs[split], clean.labels[split]) for split in clean.inputs}
    )
    assert 'only broken images, were left out: "ant"' in result.warnings


@pytest.mark.parametrize("cores", ["1", "2"])
def test_parallel_decoding_keeps_the_order(tmp_path, monkeypatch, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", cores)
    many = original((2, 2, 3), train=200, test=40)
    root = write_folder(tmp_path / "photos", many)
    (root / "train/dog/300a.png").touch()
    prepared(tmp_path, folder=root, skip_broken=True).assert_holds(many)
