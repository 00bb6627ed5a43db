"""Resized crops and mixup, and the masks and further images that move with the inputs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness.support import tiny_study
from PIL import Image

from crosstrain.backends.api import NetworkSpec, ProcessGroup
from crosstrain.data.prepared import Examples
from crosstrain.errors import CrosstrainError
from crosstrain.objectives import objective_of
from crosstrain.objectives.classification import PARTNERS
from crosstrain.objectives.segmentation import Segmentation
from crosstrain.results.records import Manifest
from crosstrain.study.augmentation import Augment
from crosstrain.study.loading import resolve_study
from crosstrain.training.augmenting import Augmentation
from crosstrain.training.batches import Batches
from crosstrain.training.specs import graph_of
from crosstrain.training.transforms import Preprocessing

IMAGES = np.random.default_rng(0).integers(1, 256, (21, 12, 18, 3), dtype=np.uint8)
FIELDS = {"inputs": IMAGES, "labels": np.arange(21), "twin": IMAGES, "small": IMAGES[:, :4]}
EXAMPLES = Examples(
    FIELDS | {"mask": IMAGES[..., 0]}, 1, ("twin", "small"), masks=("mask",), unlabelled=255
)
EVERYTHING = {"flip": True, "crop": 2, "resized_crop": [0.2, 1], "mixup": 1}


def config_of(**experiment):
    study = tiny_study(layers=["flatten", {"dense": {"units": "classes"}}], **experiment)
    return resolve_study(study, Path("study.yaml")).configs[0]


def batches(**experiment):
    """Each image is a class of its own, so that a label says which one it is."""
    config = config_of(**experiment)
    manifest = Manifest(classes=tuple(map(str, range(21))), shape=(12, 18, 3), class_counts={})
    spec = NetworkSpec(graph_of(config, manifest), objective_of(config.experiment, manifest))
    return Batches(EXAMPLES, Preprocessing.of(config), config.experiment, spec, seed=0)


def test_a_resized_crop_is_pillows_bilinear_for_images_and_its_nearest_for_masks():
    made = batches(augment={"resized_crop": [0.1, 1]})
    batch, boxes = made.at(0), Augmentation(made.experiment.augment, 0, 0, 16).boxes((12, 18))
    for n, (top, left, height, width) in enumerate(boxes):
        plane = IMAGES[batch.fields["labels"][n], top : top + height, left : left + width, 0]
        part = Image.fromarray(plane.astype(np.float32))
        smooth = np.asarray(part.resize((18, 12), Image.Resampling.BILINEAR))
        np.testing.assert_allclose(batch.inputs[n, ..., 0], smooth / 255, atol=1e-6)
        # Pillow's rounding decides a centre that falls between two pixels.
        nudged = (1e-3, 1e-3, width, height)
        blocky = np.asarray(part.resize((18, 12), Image.Resampling.NEAREST, nudged))
        np.testing.assert_array_equal(batch.fields["mask"][n], blocky)


def test_boxes_are_drawn_as_torchvisions_are():
    options = Augment(resized_crop=(0.08, 1))
    tops, lefts, heights, widths = Augmentation(options, 0, 0, 20_000).boxes((200, 200)).T
    areas, ratios = heights * widths / 200**2, widths / heights
    assert min(tops.min(), lefts.min()) == 0
    assert (tops + heights).max() == (lefts + widths).max() == 200
    assert (ratios.min(), ratios.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.02)
    # From 50,000 calls of RandomResizedCrop.get_params.
    expected = [0.079, 0.278, 0.476, 0.676, 1.0]
    assert np.quantile(areas, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx(expected, abs=0.01)
    assert (tops + heights / 2).mean() == pytest.approx(100, abs=0.5)


def test_a_crop_of_the_whole_area_changes_nothing():
    squares = IMAGES[:, :, :12]
    whole = Augmentation(Augment(resized_crop=(1, 1)), 0, 0, 21).images(squares, slice(0, 21))
    np.testing.assert_array_equal(whole, squares / np.float32(255))


def test_masks_follow_flips_and_crops_and_are_unlabelled_in_the_padding():
    batch = batches(augment={"flip": True, "crop": 3}).at(0)
    pixels = np.rint(batch.inputs[..., 0] * 255)
    assert (pixels == 0).any()
    np.testing.assert_array_equal(batch.fields["mask"], np.where(pixels == 0, 255, pixels))


def test_further_images_move_only_if_they_have_the_inputs_size():
    batch = batches(augment=EVERYTHING | {"mixup": 0}).at(0)
    np.testing.assert_allclose(batch.fields["twin"], batch.inputs, atol=1e-6)
    np.testing.assert_allclose(
        batch.fields["small"] * 255, IMAGES[batch.fields["labels"], :4], 1e-6
    )


def test_mixup_weighs_each_label_as_it_weighs_its_image():
    made = batches(augment={"mixup": 2})
    for step in range(4):
        batch = made.at(step)
        shares = np.zeros((len(batch), len(IMAGES)))
        for labels, weights in ("labels", "weights"), (PARTNERS, "mixup/weights"):
            shares[range(len(batch)), batch.fields[labels]] += batch.fields[weights] * len(batch)
        assert ((shares > 0).sum(1) == 2).all()
        np.testing.assert_array_equal(shares.argmax(1), batch.fields["labels"])
        np.testing.assert_allclose(batch.inputs, np.tensordot(shares, IMAGES / 255, 1), atol=1e-6)


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_mixing_weights_have_the_variance_of_their_beta_distribution(alpha):
    shares = [Augmentation(Augment(mixup=alpha), 0, step, 8).own_share for step in range(4000)]
    variance = np.mean(np.square(np.subtract(shares, 0.5)))
    assert variance == pytest.approx(1 / (8 * alpha + 4), rel=0.07)


@pytest.mark.parametrize("step", [0, 1])
def test_workers_and_micro_batches_divide_the_same_augmented_batch(step):
    whole, cut = batches(augment=EVERYTHING).at(step), batches(augment=EVERYTHING, micro_batches=2)
    lasts = [replace(cut, process_group=ProcessGroup(n, ("",) * 3)).at(step) for n in range(3)]
    shares = [x for x in (*(each.earlier[0] for each in lasts), *lasts) if x.present]
    for name, values in whole.fields.items():
        np.testing.assert_array_equal(np.concatenate([x.fields[name] for x in shares]), values)


@pytest.mark.parametrize("areas", [0.5, True, [0, 1], [8, 100], [0.5], [1, 0.5]])
def test_a_bad_range_of_areas_is_refused_with_an_example(areas):
    with pytest.raises(CrosstrainError, match=r"augment\.resized_crop: .*as in \[0\.08, 1\]"):
        config_of(augment={"resized_crop": areas})


def test_mixup_mixes_sets_of_whole_number_labels():
    made = batches(augment={"mixup": 2})
    manifest = Manifest(
        classes=tuple(map(str, range(21))), shape=(), class_counts={}, labelled_for="multi_label"
    )
    objective = objective_of(made.experiment, manifest)
    examples = Examples({"inputs": IMAGES, "labels": np.eye(21, dtype=np.uint8)})
    batch = replace(made, examples=examples, spec=replace(made.spec, objective=objective)).at(0)
    mixed = np.tensordot(batch.fields["label_shares"], IMAGES / 255, 1)
    np.testing.assert_allclose(batch.inputs, mixed, atol=1e-6)


def test_a_masks_loss_is_a_mean_over_the_pixels_that_the_crops_leave_labelled():
    made = batches(augment={"crop": 4, "resized_crop": [0.5, 1]}, micro_batches=3)
    examples = Examples({"inputs": IMAGES, "labels": IMAGES[..., 0] % 2}, 1, (), ("labels",), 255)
    spec = replace(made.spec, objective=Segmentation(2, (12, 18), ignore=255))
    last = replace(made, examples=examples, spec=spec).at(0)
    weights = np.concatenate([part.fields["weights"] for part in (*last.earlier, last)])
    assert (weights == 0).any()
    assert weights.sum() == pytest.approx(1)
