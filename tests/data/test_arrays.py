import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from data.originals import original, prepared, refusal, write_arrays
from harness.support import shared

NUMBERS = ("0", "1")
COLOUR, GREY = original(), original((6, 8, 1))

IMAGES = {
    "colour": (COLOUR, lambda x: x),
    "grey with a channel": (GREY, lambda x: x),
    "grey without one": (GREY, lambda x: x[..., 0]),
    "colour, channels first": (COLOUR, lambda x: x.transpose(0, 3, 1, 2)),
    "grey, channels first": (GREY, lambda x: x.transpose(0, 3, 1, 2)),
    "three rows, channels last": (original((3, 8, 3)), lambda x: x),
    "four channels first": (original((6, 8, 4)), lambda x: x.transpose(0, 3, 1, 2)),
    "floats to 1": (COLOUR, lambda x: x / 255),
    "halves to 1": (COLOUR, lambda x: (x / 255).astype(np.float16)),
    "floats to 255": (COLOUR, lambda x: x.astype(np.float32)),
    "wide integers": (COLOUR, lambda x: x.astype(">i8")),
    "sixteen bits": (COLOUR, lambda x: x.astype(np.uint16) * 257),
    "column order": (COLOUR, np.asfortranarray),
}
LABELS = {
    "bytes": (NUMBERS, np.uint8),
    "whole floats": (NUMBERS, np.float32),
    "booleans": (NUMBERS, np.bool),
    "a column": (NUMBERS, lambda y: y[:, None]),
    "one-hot": (NUMBERS, lambda y: np.eye(2)[y]),
    "with gaps": (("-1", "10"), lambda y: y * 11 - 1),
    "by value": (("9", "10"), lambda y: y + 9),
    "strings": (("cat", "dog"), lambda y: np.array(["cat", "dog"])[y]),
    "byte strings": (("cat", "é"), lambda y: np.array([b"cat", "é".encode()])[y]),
}


@pytest.mark.parametrize("form", IMAGES)
def test_every_form_of_images_gives_the_original_pixels(tmp_path, form):
    clean, change = IMAGES[form]
    result = prepared(tmp_path, npz=write_arrays(tmp_path / "a.npz", clean, images=change))
    result.assert_holds(clean, NUMBERS)
    assert not result.warnings


@pytest.mark.parametrize("form", LABELS)
def test_every_form_of_labels_gives_the_original_labels_in_the_same_order(tmp_path, form):
    classes, change = LABELS[form]
    clean = {split: (x[::-1], y[::-1]) for split, (x, y) in COLOUR.items()}
    file = write_arrays(tmp_path / "a.npz", clean, labels=change, write=np.savez_compressed)
    prepared(tmp_path, npz=file).assert_holds(clean, classes)


def test_feature_vectors_keep_their_values(tmp_path):
    rng = np.random.default_rng(0)
    clean = {s: (np.float32(rng.normal(0, 1e3, (len(y), 5))), y) for s, (_, y) in COLOUR.items()}
    file = write_arrays(tmp_path / "a.npz", clean, images=np.float64)
    prepared(tmp_path, npz=file).assert_holds(clean, NUMBERS)
    assert "feature vectors, which have no size" in refusal(tmp_path, npz=file, size=4)


def test_validation_arrays_are_the_validation_split(tmp_path):
    three = original(train=3, validation=1, test=2)
    file = write_arrays(tmp_path / "a.npz", {s.replace("idation", ""): v for s, v in three.items()})
    prepared(tmp_path, npz=file).assert_holds(three, NUMBERS)


def test_splits_in_different_ranges_are_each_scaled_and_reported(tmp_path):
    mixed = COLOUR | {"test": (COLOUR["test"][0] / 255, COLOUR["test"][1])}
    result = prepared(tmp_path, npz=write_arrays(tmp_path / "a.npz", mixed))
    result.assert_holds(COLOUR, NUMBERS)
    assert "x_test as 0–1" in result.warnings


def with_nan(values):
    values = values.astype(float)
    values[2] = np.nan
    return values


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"images": with_nan}, "x_train[2] holds NaN"),
        ({"images": lambda x: with_nan(x[:, 0, 0])}, "x_train[2] holds NaN"),
        ({"images": lambda x: x[:, 0, 0] * 1e300}, "too large for float32"),
        ({"images": lambda x: x / 127.5 - 1}, "run from -1 to 1"),
        ({"images": lambda x: x / 100}, "run from 0 to 2.55"),
        ({"images": lambda x: x * 4.0}, "expected 0–1 or 0–255"),
        ({"images": lambda x: x[:, 0, 0, 0]}, "its shape is (6,)"),
        ({"images": lambda x: x[:, : len(x)]}, "x_test: examples of shape (4, 8, 3)"),
        ({"images": lambda x: x.astype(str)}, "expected numbers"),
        ({"labels": lambda y: y[1:]}, "x_train has 6 examples, but"),
        ({"labels": with_nan}, "the label NaN"),
        ({"labels": lambda y: y + 0.5}, "the label 0.5"),
        ({"labels": lambda y: np.ones((len(y), 2))}, "y_train[0] is not a one-hot row"),
    ],
)
def test_faulty_arrays_are_refused_by_name(tmp_path, change, words):
    assert words in refusal(tmp_path, npz=write_arrays(tmp_path / "a.npz", COLOUR, **change))


def test_nothing_is_unpickled(tmp_path):
    class Telltale:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    file = write_arrays(tmp_path / "a.npz", COLOUR, labels=lambda y: [Telltale() for _ in y])
    assert "y_train: holds pickled Python objects" in refusal(tmp_path, npz=file)
    assert not (tmp_path / "unpickled").exists()


def test_a_missing_array_or_a_damaged_file_is_named(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=COLOUR["train"][0], labels=COLOUR["train"][1])
    assert 'lacks y_train; it holds "x_train", "labels"' in refusal(
        tmp_path, npz=tmp_path / "a.npz"
    )
    file = write_arrays(tmp_path / "a.npz", COLOUR)
    content = file.read_bytes()
    file.write_bytes(content[:400] + b"flip" + content[404:])
    assert "x_train is damaged" in refusal(tmp_path, npz=file)
    file.write_bytes(content[:400])
    assert "only part of one" in refusal(tmp_path, npz=file)


def write_idx(folder, pack=lambda content: content, name=lambda name: name):
    folder.mkdir()
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = GREY[split]
        for kind, values in (("images-idx3", images[..., 0]), ("labels-idx1", np.uint8(labels))):
            header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            (folder / name(f"{prefix}-{kind}-ubyte")).write_bytes(pack(header + values.tobytes()))
    return folder


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"pack": gzip.compress, "name": lambda name: f"{name}.gz"},
        {"name": lambda name: f"{name}.gz"},
        {"name": lambda name: name.replace("-idx", ".idx")},
        {"name": lambda name: "emnist-digits-" + name.replace("t10k", "test")},
    ],
)
def test_idx_files_are_read_gzipped_or_not(tmp_path, form):
    prepared(tmp_path, idx=write_idx(tmp_path / "idx", **form)).assert_holds(GREY, NUMBERS)


@pytest.mark.parametrize(
    ("pack", "words"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: gzip.compress(content)[:-9], "truncated"),
        (lambda content: b"<html>", "not an IDX file"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, pack, words):
    assert f"ubyte: {words}" in refusal(tmp_path, idx=write_idx(tmp_path / "idx", pack))


def test_a_missing_idx_file_is_named(tmp_path):
    (write_idx(tmp_path / "idx") / "t10k-labels-idx1-ubyte").unlink()
    assert "lacks t10k-labels-idx1-ubyte" in refusal(tmp_path, idx=tmp_path / "idx")


def test_the_real_mnist_has_its_published_counts_and_mean(tmp_path):
    result = prepared(tmp_path, idx=shared("data/mnist"))
    counts = (980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009)
    assert result.manifest.class_counts["test"] == counts
    assert result.labels["train"][:5].tolist() == [5, 0, 4, 1, 9]
    assert result.inputs["train"].mean() / 255 == pytest.approx(0.1307, abs=5e-5)


def test_the_sample_is_balanced_and_named(tmp_path):
    result = prepared(tmp_path, sample="fashion-mnist")
    assert result.manifest.class_counts == {"train": (340,) * 10, "test": (100,) * 10}
    assert result.manifest.shape == (28, 28, 1)
    first = [result.manifest.classes[label] for label in result.labels["train"][:4]]
    assert first == ["Ankle boot", "T-shirt/top", "T-shirt/top", "Dress"]
    assert not result.warnings
