"""Clean originals for the data tests, and a prepared dataset in a form that is easy to compare."""

from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import open_split, read_manifest
from crosstrain.errors import CrosstrainError
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Dataset

CLASSES = ("cat", "dog")


@dataclass(frozen=True)
class Prepared:
    manifest: Manifest
    inputs: dict
    labels: dict

    @property
    def warnings(self):
        return "\n".join(self.manifest.warnings)

    def assert_holds(self, original, classes=CLASSES):
        """`original` maps each split to its images and their labels."""
        assert self.manifest.classes == tuple(classes)
        assert self.inputs.keys() == original.keys()
        for split, (images, labels) in original.items():
            np.testing.assert_array_equal(self.inputs[split], images, strict=True)
            np.testing.assert_array_equal(self.labels[split], np.int64(labels), strict=True)
            counts = np.bincount(labels, minlength=len(classes))
            assert self.manifest.class_counts[split] == tuple(counts)
            assert self.manifest.shape == images.shape[1:]


def prepared(tmp_path, like=None, **dataset):
    folder = tmp_path / "prepared"
    manifest = prepare(Dataset(**dataset), folder, like=like)
    assert read_manifest(folder) == manifest
    splits = {split: open_split(folder, split) for split in manifest.class_counts}
    return Prepared(
        manifest,
        {split: np.array(examples.inputs) for split, examples in splits.items()},
        {split: np.array(examples.labels) for split, examples in splits.items()},
    )


def refusal(tmp_path, like=None, **dataset):
    """The message with which preparing fails, having left nothing behind."""
    parent = tmp_path / "refused"
    with pytest.raises(CrosstrainError) as raised:
        prepare(Dataset(**dataset), parent / "prepared", like=like)
    assert not list(parent.iterdir())
    return str(raised.value)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def original(shape=(6, 8, 3), **per_class):
    """Distinct images, class after class, as a folder lists them."""
    return {
        split: (noise(2 * count, *shape, seed=seed), np.repeat([0, 1], count))
        for seed, (split, count) in enumerate((per_class or {"train": 3, "test": 2}).items())
    }


def picture(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def save(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(pixels).save(path, **{"format": "PNG"} | options)


def write_folder(root, original, classes=CLASSES):
    for split, (images, labels) in original.items():
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            save(image, root / split / classes[label] / f"{index:03}.png")
    return root


def write_arrays(path, original, images=lambda x: x, labels=lambda y: y, write=np.savez):
    arrays = {}
    for split, (x, y) in original.items():
        arrays |= {f"x_{split}": images(x), f"y_{split}": labels(y)}
    write(path, **arrays)
    return path
