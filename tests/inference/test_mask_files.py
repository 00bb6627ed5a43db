from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crosstrain.data.sources.fitting import conform_mask
from crosstrain.data.sources.source import Form
from crosstrain.errors import CrosstrainError
from crosstrain.inference.masks import at_own_size, mask_files, write_mask
from crosstrain.results.records import Manifest


def manifest_of(*classes, ignore=None):
    return Manifest(classes=classes, shape=(2, 2, 1), class_counts={}, ignore=ignore)


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("is_tall", [False, True])
def test_a_mask_goes_back_to_where_its_pixels_were(fit, is_tall):
    true = np.zeros((40, 80), np.uint8)
    true[10:30, 25:40], true[:, 50:] = 1, 2
    true = true.T.copy() if is_tall else true
    small = conform_mask(true, Form((16, 16), fit), 0)
    found = at_own_size(np.eye(3)[small], (16, 16), 3, true.shape, fit)
    seen = found >= 0
    assert seen.mean() == (0.5 if fit == "crop" else 1) and seen[true == 1].all()
    assert (found == true)[seen].mean() > 0.99


def test_one_logit_with_its_channel_first_is_a_mask_of_two_classes():
    logits = np.array([[[-3.0, 2.0], [-3.0, 2.0]]])
    assert at_own_size(logits, (2, 2), 2, (3, 4), "stretch").tolist() == [[0, 0, 1, 1]] * 3


@pytest.mark.parametrize(
    ("classes", "values", "shown"),
    [
        (("0", "1"), [0, 1], [[0, 0, 0], [255, 255, 255]]),
        (("40", "200"), [40, 200], [[40, 40, 40], [200, 200, 200]]),
        (("#000000", "#ff8000"), [[0, 0, 0], [255, 128, 0]], [[0, 0, 0], [255, 128, 0]]),
        (("0", "7000"), [0, 7000], None),
    ],
)
def test_a_mask_has_the_values_of_the_training_masks(tmp_path, classes, values, shown):
    write_mask(np.array([[0, 1]]), manifest_of(*classes), tmp_path / "mask.png")
    with Image.open(tmp_path / "mask.png") as image:
        assert np.asarray(image)[0].tolist() == values
        assert shown is None or np.asarray(image.convert("RGB"))[0].tolist() == shown


def test_numbered_classes_differ_in_colour_and_unseen_pixels_are_ignored(tmp_path):
    manifest = manifest_of("0", "1", "2", ignore=255)
    write_mask(np.array([[0, 1, 2, -1]]), manifest, tmp_path / "mask.png")
    with Image.open(tmp_path / "mask.png") as image:
        assert np.asarray(image).tolist() == [[0, 1, 2, 255]]
        assert len(image.convert("RGB").getcolors()) == 4


def test_no_two_inputs_share_a_file_and_only_predictions_are_replaced(tmp_path):
    names = ["in/a.jpg", "in/a.png", "in/deep/a.jpg", "in/b.jpg", "in/b.jpg"]
    files = mask_files(names, names, tmp_path)
    wanted = ["a.jpg.png", "a.png.png", "deep/a.png", "b.png", "b-2.png"]
    assert [file.relative_to(tmp_path) for file in files] == list(map(Path, wanted))
    write_mask(np.array([[0, 1]]), manifest_of("0", "1"), files[0])
    assert mask_files(names, names, tmp_path) == files
    Image.new("L", (2, 2)).save(files[3])
    with pytest.raises(CrosstrainError, match=r"b\.png: is no earlier prediction"):
        mask_files(names, names, tmp_path)
