"""Folders as datasets are published. What is not plain stops, and prints lines that then work."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
from data.originals import noise, prepared, refusal, save
from harness.support import tiny_study

from crosstrain.data.digests import Digests
from crosstrain.pipeline.keys import Inputs, experiment_keys
from crosstrain.study.datasets import Dataset
from crosstrain.study.document import parse_yaml
from crosstrain.study.loading import resolve_study

PETS = ("cat", "dog")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*patterns, count=5):
    """Each pattern is a path, with {} for an image's number and a|b for either."""
    for pattern in patterns:
        if choice := re.search(r"\(([^)]*)\)", pattern):
            write(*(pattern.replace(choice[0], e, 1) for e in choice[1].split("|")), count=count)
            continue
        for number in range(count):
            path = Path("d", pattern.format(number))
            save(noise(4, 4, 3, seed=list(bytes(path))), path)


def readings(message):
    """Parse the study lines that an error prints, by their conditions."""
    found = re.findall(r"  If (.*), give the dataset:\n((?: {6}.*\n?)+)", message)
    return {condition: parse_yaml(lines, "message") for condition, lines in found}


def counts(tmp_path, **options):
    manifest = prepared(tmp_path, **options).manifest
    return manifest.classes, {split: manifest.count(split) for split in manifest.class_counts}


LABELS = "image_id,label\n" + "".join(f"i{n}.jpg,{PETS[n % 2]}\n" for n in range(5))
UNCLEAR = {
    "trainset-testset": (["(trainset|testset)/(cat|dog)/{}.jpg"], {"train": 10, "test": 10}),
    "in another language": (
        ["训练/(cat|dog)/a{}.jpg", "(训练|测试)/(cat|dog)/{}.jpg"],
        {"train": 20, "test": 10},
    ),
    "folds": (["fold_(0|1|2|3)/(cat|dog)/{}.bmp"], {"train": 32, "test": 8}),
    "images-and-masks": (["(images|segmentations)/(cat|dog)/{}.png"], {"train": 8, "test": 2}),
    "dogs-cats-flat": (["train/(cat|dog).{}.jpg", "test1/{}.jpg"], {"train": 8, "test": 2}),
    "train-images-test-images": (
        ["(train|test|extra|more)_images/i{}.jpg"],
        {"train": 4, "test": 1},
    ),
    "tiny-imagenet": (
        ["train/(cat|dog)/images/{}.JPEG", "(val|test)/images/{}.JPEG"],
        {"train": 8, "test": 2},
    ),
    "unlabelled beside labelled": (
        ["apprentissage/(cat|dog)/{}.jpg", "essai/{}.jpg"],
        {"train": 8, "test": 2},
    ),
    "names alone": (["(cat|dog)_{}.jpg"], {"train": 8, "test": 2}),
    "three folders down": (
        ["north/2020/(cat|dog)/{}.jpg", "south/2021/(cat|dog)/{}.jpg"],
        {"train": 16, "test": 4},
    ),
    "three folders down in each split": (
        ["(train|test)/north/2020/cat/{}.jpg", "(train|test)/south/2021/dog/{}.jpg"],
        {"train": 10, "test": 10},
    ),
    "a level inside each split": (
        ["(train|test)/images/(cat|dog)/{}.jpg"],
        {"train": 10, "test": 10},
    ),
}


@pytest.mark.parametrize("is_packed", [False, True], ids=["folder", "zip"])
@pytest.mark.parametrize("case", UNCLEAR)
def test_it_stops_and_the_first_lines_that_it_prints_read_it_rightly(tmp_path, case, is_packed):
    patterns, expected = UNCLEAR[case]
    write(*patterns)
    if case == "train-images-test-images":
        Path("d/train.csv").write_text(LABELS)
    source = Path(shutil.make_archive("d", "zip", ".", "d")).name if is_packed else "d"
    message = refusal(tmp_path, folder=source)
    assert len(message.splitlines()) < 36 and "images, such as" in message
    assert counts(tmp_path, **next(iter(readings(message).values()))) == (PETS, expected)


PLAIN = {
    "class-then-split": (["(cat|dog)/(train|test)/{}.jpg"], {"train": 10, "test": 10}),
    "images beside metadata": (["images/(cat|dog)/{}.jpg"], {"train": 8, "test": 2}),
    "per-class-masks": (["(cat|dog)/(images|masks)/{}.png"], {"train": 8, "test": 2}),
    "breeds": (["cat/(manx|rex)/{}.jpg", "dog/(pug|chow)/{}.jpg"], {"train": 16, "test": 4}),
    "one breed": (["cat/manx/{}.jpg", "dog/{}.jpg"], {"train": 8, "test": 2}),
    "two cameras": (["cat/(IMG|DSC)_{}.jpg", "dog/{}.jpg"], {"train": 12, "test": 3}),
}


@pytest.mark.parametrize("case", PLAIN)
def test_a_plain_layout_is_read(tmp_path, case):
    write(*PLAIN[case][0])
    Path("d/parts").mkdir()
    Path("d/parts/parts.txt").write_text("1 1\n")
    assert counts(tmp_path, folder="d") == (PETS, PLAIN[case][1])
    warnings = prepared(tmp_path, folder="d").warnings
    assert ('same folders, "images", "masks"' in warnings) == (case == "per-class-masks")
    assert ("`class_depth: 2`" in warnings) == (case == "breeds")


@pytest.mark.parametrize(
    "pattern",
    [
        "(imgs|masks)/{}.png",
        "(train|test)/(Images|ground_truth)/{}.png",
        "(images|labels)/(train|test)/{}.png",
        "(JPEGImages|SegmentationClass|SegmentationObject)/{}.png",
        "(train|train_masks)/{}.png",
        "(train_images|train_masks)/{}.png",
    ],
)
def test_images_beside_masks_are_no_classes_unless_the_study_says_so(tmp_path, pattern):
    write(pattern)
    said = refusal(tmp_path, folder="d")
    assert "masks of the images" in said and "class_depth: 1" in said


def test_masks_under_any_name_are_known_by_their_pixels(tmp_path):
    for number in range(4):
        save(noise(16, 16, 3, seed=number), Path(f"d/Bilder/{number}.png"))
        save(noise(16, 16, 1, seed=number) // 128 * 255, Path(f"d/Flächen/{number}_mask.png"))
    assert '"Flächen" seems to hold the masks' in refusal(tmp_path, folder="d")
    assert counts(tmp_path, folder="d", class_depth=1)[0] == ("Bilder", "Flächen")


@pytest.mark.parametrize(
    "names", ["with_mask|without_mask", "face|face_mask", "hat|mask", "mask_images|plain_images"]
)
def test_a_class_may_be_called_mask(tmp_path, names):
    write(f"({names})/{{}}.png")
    assert counts(tmp_path, folder="d")[0] == tuple(names.split("|"))


def test_class_depth_says_it_outright_and_changes_no_key(tmp_path):
    write("(cat|dog)/(may|june)/{}.jpg")
    assert readings(refusal(tmp_path, folder="d"))["they are classes"]["class_depth"] == 1
    assert counts(tmp_path, folder="d", class_depth=1) == (PETS, {"train": 16, "test": 4})
    assert counts(tmp_path, folder="d", class_depth=2)[0] == ("june", "may")
    shutil.rmtree("d/dog/june")
    keys = set()
    for options in ({}, {"class_depth": 1}):
        study = tiny_study() | {"datasets": {"toy": {"folder": "d"} | options}}
        (config,) = resolve_study(study, Path("study.yaml")).configs
        if not options:
            write("dog/july/{}.jpg")
        digest = Digests(tmp_path / "memo").of_source(config.dataset)
        keys.add(experiment_keys(config, Inputs(source=digest)))
    assert len(keys) == 1


def test_one_class_stops_a_study_unless_it_is_meant_and_can_still_be_evaluated(tmp_path):
    write("(cat|dog)/{}.jpg")
    trained = prepared(tmp_path, folder="d").manifest
    shutil.rmtree("d/dog")
    assert "only one class" in refusal(tmp_path, folder="d")
    assert counts(tmp_path, folder="d", class_depth=1)[0] == ("cat",)
    assert prepared(tmp_path, trained, folder="d").manifest.class_counts == {"test": (5, 0)}


def test_splits_that_share_no_class_are_refused(tmp_path):
    write("a/(cat|dog)/{}.jpg", "b/(ant|bee)/{}.jpg")
    assert "score 0%" in refusal(tmp_path, folder={"train": "d/a", "test": "d/b"})


def test_the_part_of_an_archive_that_is_read_is_in_its_digest(tmp_path):
    write("(a|b)/(cat|dog)/{}.jpg")
    shutil.make_archive("d", "zip", "d")
    ways = [{"folder": f"d.zip{inner}"} for inner in ("", "/a", "/b")]
    ways += [{"folder": "d.zip", "class_depth": depth} for depth in (1, 2)]
    assert len({Digests(tmp_path / "memo").of_source(Dataset(**each)) for each in ways}) == 5
    assert "d.zip: has no c" in refusal(tmp_path, folder="d.zip/c")


def test_a_zip_s_names_are_read_in_the_encoding_that_is_named(tmp_path):
    write("(AA|BB)/{}.png")
    with zipfile.ZipFile("d.zip", "w") as archive:
        for file in Path("d").rglob("*.png"):
            archive.write(file)
    content = Path("d.zip").read_bytes()
    for old, new in (("AA", "猫"), ("BB", "狗")):
        content = content.replace(f"d/{old}/".encode(), f"d/{new}/".encode("gbk"))
    Path("d.zip").write_bytes(content)
    assert "name their `encoding`" in prepared(tmp_path, folder="d.zip").warnings
    named = prepared(tmp_path, folder="d.zip", encoding="gbk")
    assert (named.manifest.classes, named.warnings) == (("狗", "猫"), "")
    assert "`encoding`" in refusal(tmp_path, folder="d.zip", encoding="ascii")
