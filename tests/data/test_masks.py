"""Images with masks, as people save and lay them out."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from data.originals import noise, prepared, refusal, save
from PIL import ExifTags, Image

from crosstrain.data.digests import Digests
from crosstrain.data.prepared import open_split
from crosstrain.data.sample_sheet import sample_rows
from crosstrain.data.sources.masks import find_masks
from crosstrain.pipeline.inspection import _describe_dataset
from crosstrain.study.datasets import Dataset

AREA, COUNT = (24, 32), 6
IMAGES = noise(COUNT, *AREA, 3)
COLOURS = np.uint8([[0, 0, 0], [0, 128, 0], [128, 0, 0]])
BOTH = {"folder": "images", "masks": "masks"}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def regions(classes=3):
    """Rectangles that move from mask to mask. The first mask is empty, and the second lacks 1."""
    masks = np.zeros((COUNT, *AREA), np.uint8)
    for n in range(1, COUNT):
        masks[n, n : n + 9, 2:13] = n > 1
        masks[n, 12:22, 14 + n : 24 + n] = classes - 1
    return masks


def write(masks, as_image=Image.fromarray, image="images/{s}/{n}.png", mask="masks/{s}/{n}.png"):
    for n, values in enumerate(masks):
        names = {"n": n, "s": "train" if n < 4 else "test"}
        save(IMAGES[n], Path(image.format(**names)))
        (path := Path(mask.format(**names))).parent.mkdir(parents=True, exist_ok=True)
        as_image(values).save(path)


def joined(arrays):
    return np.concatenate([arrays["train"], arrays["test"]])


def with_palette(mask, colours=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes())
    return image


def rgba(colour, alpha):
    return Image.fromarray(np.uint8(np.dstack(np.broadcast_arrays(colour, colour, colour, alpha))))


@pytest.mark.parametrize(
    ("classes", "suffix", "as_image"),
    [
        (3, "png", Image.fromarray),
        (3, "png", with_palette),
        (3, "bmp", with_palette),
        (3, "gif", Image.fromarray),
        (3, "gif", with_palette),
        (3, "png", lambda m: Image.fromarray(m.astype(np.uint16))),
        (3, "tif", lambda m: Image.fromarray(m.astype(np.int32))),
        (3, "tif", lambda m: Image.fromarray(m.astype(np.float32))),
        (3, "png", lambda m: Image.fromarray(m).convert("RGB")),
        (3, "png", lambda m: Image.fromarray(m).convert("RGBA")),
        (3, "png", lambda m: Image.fromarray(m).convert("LA")),
        (3, "png", lambda m: Image.fromarray(COLOURS[m])),
        (3, "png", lambda m: Image.fromarray(m * 100)),
        (2, "png", Image.fromarray),
        (2, "png", lambda m: Image.fromarray(m * 255)),
        (2, "gif", lambda m: Image.fromarray(m * 255)),
        (2, "png", lambda m: Image.fromarray(m > 0)),
        (2, "png", lambda m: with_palette(m * 255, noise(256, 3))),
        (2, "png", lambda m: Image.fromarray(m > 0 if m[2].any() else m * 255)),
        (2, "png", lambda m: Image.fromarray(m * np.uint16(65535))),
        (2, "png", lambda m: Image.fromarray(m * 255).convert("RGB")),
        (2, "png", lambda m: rgba(0, m * 255)),
        (2, "png", lambda m: rgba(255, m * 255)),
        (2, "jpg", lambda m: Image.fromarray(m * 255)),
        (2, "jpg", lambda m: Image.fromarray(m * 255).convert("RGB")),
    ],
)
def test_masks_give_the_same_classes_however_they_are_saved(tmp_path, classes, suffix, as_image):
    write(regions(classes), as_image, mask="masks/{s}/{n}." + suffix)
    found = prepared(tmp_path, **BOTH)
    np.testing.assert_array_equal(joined(found.labels), regions(classes), strict=True)
    np.testing.assert_array_equal(joined(found.inputs), IMAGES)
    manifest = found.manifest
    assert (len(manifest.classes), manifest.ignore) == (classes, None)
    assert manifest.class_counts == {"train": (4,), "test": (2,)}
    assert manifest.objective == "segmentation"
    assert ("from JPEG" in found.warnings) == (suffix == "jpg")


@pytest.mark.parametrize(
    ("value", "options"), [(255, {}), (9, {"ignore": 9}), (300, {"ignore": 300})]
)
def test_beside_other_values_the_ignored_one_is_kept_and_is_no_class(tmp_path, value, options):
    masks = regions().astype(np.uint16)
    masks[:, 0] = value
    write(masks)
    found = prepared(tmp_path, **BOTH, **options)
    np.testing.assert_array_equal(joined(found.labels), masks)
    assert (found.manifest.classes, found.manifest.ignore) == (("0", "1", "2"), value)
    assert not found.warnings


def test_renumbered_values_and_a_doubtful_255_are_named(tmp_path):
    write(np.uint8([0, 128, 255])[regions()])
    found = prepared(tmp_path, **BOTH)
    assert found.manifest.classes == ("0", "128") and "if 255 is a class" in found.warnings
    shutil.rmtree("prepared")
    found = prepared(tmp_path, **BOTH, ignore=1)
    assert '"0", "128", "255"' in found.warnings
    np.testing.assert_array_equal(joined(found.labels), regions())


def blurred(image):
    return image.resize((61, 47), Image.Resampling.BILINEAR).resize(image.size)


def test_antialiased_black_and_white_is_cut_at_the_middle(tmp_path):
    write(regions(2), lambda m: blurred(Image.fromarray(m * 255)))
    found = prepared(tmp_path, **BOTH)
    np.testing.assert_array_equal(joined(found.labels), regions(2))
    assert "antialiasing" in found.warnings


@pytest.mark.parametrize(
    ("suffix", "as_image"),
    [
        ("jpg", Image.fromarray),
        ("jpg", lambda m: Image.fromarray(m * 127)),
        ("jpg", lambda m: Image.fromarray(COLOURS[m])),
        ("png", lambda m: blurred(Image.fromarray(COLOURS[m]))),
        ("png", lambda m: blurred(Image.fromarray(m * 127))),
        ("png", lambda _: Image.fromarray(noise(*AREA, 3))),
        ("png", lambda _: Image.fromarray(noise(*AREA))),
    ],
)
def test_blurred_masks_of_several_classes_and_photographs_are_refused(tmp_path, suffix, as_image):
    write(regions(), as_image, mask="masks/{s}/{n}." + suffix)
    said = refusal(tmp_path, **BOTH)
    assert said.startswith("masks/") and "saved as JPEG or resized smoothly" in said


def test_masks_with_one_class_are_refused(tmp_path):
    write(regions() * 0)
    assert "only one class" in refusal(tmp_path, **BOTH)


def by_split(pattern):
    return {split: pattern.format(split) for split in ("train", "test")}


@pytest.mark.parametrize(
    ("image", "mask", "options"),
    [
        ("images/{s}/{n}.png", "masks/{s}/{n}_mask.tif", BOTH),
        ("images/{s}/img_{n}.JPG", "masks/{s}/mask_00{n}.png", BOTH),
        ("images/{s}/{n}.jpg", "masks/{s}/{n}.jpg.png", BOTH),
        ("images/{s}/a{n}_left8bit.png", "masks/{s}/a{n}_fine_ids1.png", BOTH),
        ("images/{s}/{n}.png", "masks/{n}.png", BOTH),
        ("images/{n}.png", "masks/{s}/{n}.png", BOTH),
        ("images/{s}/{n}/x.png", "masks/{s}/{n}/x.png", BOTH),
        ("d/{s}/{n}.png", "d/{s}/{n}_mask.png", {"folder": "d", "masks": "d"}),
        ("d/{s}/{n}.jpg", "d/{s}/{n}.png", {"folder": "d", "masks": "d"}),
        ("d/{s}/{n}.png", "d/gt/{n}.png", {"folder": "d", "masks": "d/gt"}),
        ("d/{s}/images/{n}.png", "d/{s}/masks/{n}.png", {"folder": "d", "masks": "d"}),
        ("{s}_x/{n}.png", "{s}_y/{n}.png", {"folder": by_split("{}_x"), "masks": by_split("{}_y")}),
        ("{s}_x/{n}.png", "masks/{n}.png", {"folder": by_split("{}_x"), "masks": "masks"}),
    ],
)
def test_files_pair_by_name(tmp_path, image, mask, options):
    write(regions(), image=image, mask=mask)
    found = prepared(tmp_path, **options)
    np.testing.assert_array_equal(joined(found.labels), regions())
    np.testing.assert_array_equal(joined(found.inputs), IMAGES)
    assert len(found.labels["train"]) == 4 and not found.warnings


def test_an_archive_holds_both_folders(tmp_path):
    write(regions(), image="d/images/{s}/{n}.png", mask="d/masks/{s}/{n}.png")
    shutil.make_archive("all", "zip", "d")
    found = prepared(tmp_path, folder="all.zip/images", masks="all.zip/masks")
    np.testing.assert_array_equal(joined(found.labels), regions())


def test_each_fault_is_named_or_else_skipped(tmp_path):
    write(regions())
    Path("masks/train/0.png").rename("masks/train/9.png")
    save(regions()[1, :20], Path("masks/train/1.png"))
    Path("masks/test/4.png").write_bytes(b"")
    said = refusal(tmp_path, **BOTH).splitlines()
    assert sorted(said[:-1]) == [
        "images/train/0.png: no mask has its name",
        "masks/test/4.png: the file is empty",
        "masks/train/1.png: its size is not its image's (20×32 and 24×32, as height × width)",
        "masks/train/9.png: no image has its name",
    ]
    Path("images/train/2.png").write_bytes(b"text")
    found = prepared(tmp_path, **BOTH, skip_broken=True)
    np.testing.assert_array_equal(joined(found.labels), regions()[[3, 5]])
    np.testing.assert_array_equal(joined(found.inputs), IMAGES[[3, 5]])
    assert len(found.manifest.skipped) == 5


def test_two_masks_for_one_image_are_refused(tmp_path):
    write(regions())
    save(regions()[0], Path("masks/train/0.bmp"))
    assert '"train/0.bmp", "train/0.png"' in refusal(tmp_path, **BOTH)


def test_drawn_splits_and_limits_keep_each_image_with_its_mask(tmp_path):
    write(regions(), image="images/{n}.png", mask="masks/{n}.png")
    found = prepared(tmp_path, **BOTH, split={"validation": 0.2}, limit={"train": 3})
    assert found.manifest.class_counts == {"train": (3,), "validation": (1,), "test": (1,)}
    for split, images in found.inputs.items():
        numbers = [IMAGES.tolist().index(image) for image in images.tolist()]
        np.testing.assert_array_equal(found.labels[split], regions()[numbers])


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_a_mask_is_resized_with_its_image_and_gains_no_value(tmp_path, fit):
    masks = np.uint8([0, 255, 2])[regions()]
    masks[:, :4, -8:] = 1
    write(masks)
    for path in Path("images").rglob("*.png"):
        save(np.uint8(np.where(masks[int(path.stem)] == 2, 255, 0)), path)
    found = prepared(tmp_path, **BOTH, size=48, fit=fit)
    labels, lit = joined(found.labels), joined(found.inputs)[..., 0]
    assert set(np.unique(labels)) == {0, 1, 2, 255}
    assert (lit[labels == 2] > 60).all() and (lit[labels != 2] < 195).all()
    assert (labels[:, :6] == 255).all() == (fit == "pad")


@pytest.mark.parametrize("mask_is", ["upright", "as stored", "tagged too"])
def test_a_mask_fits_a_photo_that_exif_turns(tmp_path, mask_is):
    write(regions())
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(np.rot90(IMAGES[2]), Path("images/train/2.png"), exif=exif)
    if mask_is != "upright":
        tags = {"exif": exif} if mask_is == "tagged too" else {}
        save(np.rot90(regions()[2]), Path("masks/train/2.png"), **tags)
    found = prepared(tmp_path, **BOTH)
    np.testing.assert_array_equal(joined(found.labels), regions())
    np.testing.assert_array_equal(joined(found.inputs), IMAGES)
    assert ("EXIF" in found.warnings) == (mask_is == "as stored")


def test_new_masks_are_numbered_as_a_trained_models_classes(tmp_path):
    write(regions(), lambda m: Image.fromarray(COLOURS[m]))
    like = prepared(tmp_path / "first", **BOTH).manifest
    write(regions(2) * 2, lambda m: Image.fromarray(COLOURS[m]))
    found = prepared(tmp_path, like, **BOTH)
    np.testing.assert_array_equal(found.labels["test"], regions(2)[4:] * 2)
    write(regions(), lambda m: Image.fromarray(COLOURS[m] // 2))
    assert "not trained on the value #004000" in refusal(tmp_path, like, **BOTH)


def test_the_digest_follows_each_masks_content_and_name_but_not_the_folders(tmp_path):
    def digest(**options):
        return Digests(tmp_path / "memo").of_source(Dataset(**BOTH | options))

    write(regions())
    seen = [digest()]
    shutil.copytree("masks", "moved")
    assert digest(masks="moved") == seen[0]
    save(regions()[3], Path("masks/train/2.png"))
    seen.append(digest())
    Path("masks/train/3.png").rename("masks/train/33.png")
    assert len({*seen, digest()}) == 3


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("d/images/{n}.png", "d/masks/{n}.png"),
        ("d/set/photos/{s}/{n}.png", "d/set/Flächen/{s}/{n}.png"),
        ("d/{s}/images/{n}.png", "d/{s}/masks/{n}.png"),
        ("d/{s}/{n}.png", "d/{s}_masks/{n}.png"),
        ("d/{s}/{n}.png", "d/{s}/{n}_mask.png"),
    ],
)
def test_a_folder_of_images_and_masks_is_recognised(tmp_path, image, mask):
    write(regions(), image=image, mask=mask)
    found = prepared(tmp_path, **find_masks(Path("d")))
    assert sum(map(len, found.labels.values())) == COUNT
    assert found.manifest.classes == ("0", "1", "2")


def test_inspect_gives_each_classs_share_of_the_pixels_and_draws_the_masks(tmp_path):
    masks = np.zeros((COUNT, *AREA), np.uint8)
    masks[:, :6], masks[:4, 6:9], masks[:, -3:] = 1, 2, 255
    write(masks)
    manifest, folder = prepared(tmp_path, **BOTH).manifest, tmp_path / "prepared"
    lines = [" ".join(line.split()) for line in _describe_dataset("d", folder, manifest, [])]
    assert "masks of 3 classes (pixels of 255 are left out)" in lines[0]
    assert lines[3:6] == ["1 1 25.00% 25.00%", "2 2 12.50% 0.00%", "examples 4 2"]
    rows = sample_rows(open_split(folder, "train", manifest), manifest)
    np.testing.assert_array_equal(rows["image"], IMAGES[:4])
    assert len(np.unique(rows["mask"][0].reshape(-1, 3), axis=0)) == 4


def test_classes_whose_files_are_numbered_alike_are_no_masks():
    write(IMAGES, image="d/{s}/cat/{n}.png", mask="d/{s}/dog/{n}.png")
    assert find_masks(Path("d")) is None
