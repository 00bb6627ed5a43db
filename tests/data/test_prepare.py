import sys

import numpy as np
import pytest
from data.originals import noise, original, prepared, refusal, save, write_arrays, write_folder
from harness.support import run

from crosstrain.data.unlabelled import read_unlabelled
from crosstrain.errors import CrosstrainError
from crosstrain.results.records import Manifest
from crosstrain.study.datasets import Dataset


def numbered(tmp_path, *counts):
    """Training data whose only feature is the example's position."""
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    file = write_arrays(tmp_path / "a.npz", {"train": (np.arange(len(labels))[:, None], labels)})
    return file, labels


def positions(result, split):
    return result.inputs[split][:, 0].astype(int).tolist()


def test_splits_are_stratified_disjoint_and_in_the_original_order(tmp_path):
    # More than one block of the bookkeeping.
    file, labels = numbered(tmp_path, 40_000, 1000, 10)
    result = prepared(tmp_path, npz=file, split={"validation": 0.1})
    assert result.manifest.class_counts == {
        "train": (28_000, 700, 7),
        "validation": (4000, 100, 1),
        "test": (8000, 200, 2),
    }
    found = {split: positions(result, split) for split in result.inputs}
    assert sorted(np.concatenate(list(found.values()))) == list(range(len(labels)))
    for split, each in found.items():
        assert each == sorted(each)
        np.testing.assert_array_equal(result.labels[split], labels[each])
        assert np.mean(each) == pytest.approx(len(labels) / 2, rel=0.05)


def test_the_test_split_depends_on_the_seed_and_not_on_the_validation_share(tmp_path):
    file, _ = numbered(tmp_path, 50, 50)
    plain, validated, reseeded = (
        positions(prepared(tmp_path, npz=file, split=split), "test")
        for split in ({}, {"validation": 0.3}, {"seed": 1})
    )
    assert plain == validated != reseeded


def test_every_class_keeps_an_example_to_train_on(tmp_path):
    file, _ = numbered(tmp_path, 1, 2, 17)
    counts = prepared(tmp_path, npz=file, split={"test": 0.9}).manifest.class_counts
    assert counts == {"train": (1, 1, 1), "test": (0, 1, 16)}


@pytest.mark.parametrize(
    ("counts", "split", "words"),
    [
        ((5, 5), {"test": 0}, "nothing is scored on training data"),
        ((5, 5), {"test": 0.5, "validation": 0.5}, "nothing to train on"),
        ((1, 1), {}, "too few examples for a test split"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(tmp_path, counts, split, words):
    assert words in refusal(tmp_path, npz=numbered(tmp_path, *counts)[0], split=split)


def test_a_limit_is_a_fixed_subset_that_keeps_rare_classes(tmp_path):
    file, labels = numbered(tmp_path, 500, 500, 5)
    whole = prepared(tmp_path, npz=file)
    once, again = (prepared(tmp_path, npz=file, limit={"train": 21, "test": 999}) for _ in "12")
    assert once.manifest.class_counts["train"] == (10, 10, 1)
    assert positions(once, "train") == positions(again, "train")
    assert set(positions(once, "train")) < set(positions(whole, "train"))
    assert positions(once, "test") == positions(whole, "test")
    np.testing.assert_array_equal(once.labels["train"], labels[positions(once, "train")])


def test_a_test_class_that_training_lacks_is_reported(tmp_path):
    root = write_folder(tmp_path / "photos", original())
    (root / "test/dog").rename(root / "test/Dog")
    warnings = prepared(tmp_path, folder=root).warnings
    assert 'test split that training lacks, so they can never be learned: "Dog"' in warnings
    assert 'never scored: "dog"' in warnings
    assert 'look alike: "Dog", "dog"' in warnings


def test_an_image_in_both_splits_is_reported_even_in_another_format(tmp_path):
    clean = original()
    root = write_folder(tmp_path / "photos", clean)
    save(clean["train"][0][4], root / "test/dog/copy.bmp", format="BMP")
    [warning] = prepared(tmp_path, folder=root).manifest.warnings
    assert warning.startswith("1 of the 5 test examples is identical to one in the train split")
    assert warning.endswith(f"{root}/test/dog/copy.bmp duplicates {root}/train/dog/004.png")


def test_a_failure_keeps_the_dataset_that_was_there(tmp_path):
    root = write_folder(tmp_path / "photos", original())
    prepared(tmp_path, folder=root)
    before = {path: path.read_bytes() for path in (tmp_path / "prepared").iterdir()}
    (root / "test/dog/empty.png").touch()
    with pytest.raises(CrosstrainError):
        prepared(tmp_path, folder=root)
    assert {path: path.read_bytes() for path in (tmp_path / "prepared").iterdir()} == before
    assert len(before) == 5


def test_what_a_killed_job_left_is_cleared_and_another_job_s_draft_is_kept(tmp_path):
    code = (
        "import os, pathlib, sys; from crosstrain.data.writing import drafting\n"
        "with drafting(pathlib.Path('other')), drafting(pathlib.Path('prepared')): os._exit(0)"
    )
    run([sys.executable, "-c", code], cwd=tmp_path)
    assert len(list(tmp_path.glob(".*"))) == 2
    prepared(tmp_path, npz=write_arrays(tmp_path / "a.npz", original()))
    assert [path.name for path in tmp_path.glob(".*/*")] == ["scratch-other"]


@pytest.mark.parametrize("source", ["folder", "npz"])
def test_channels_converts_between_grey_and_colour(tmp_path, source):
    write = {"folder": write_folder, "npz": write_arrays}[source]
    grey, colour = original((6, 8, 1)), original()
    result = prepared(tmp_path, channels=3, **{source: write(tmp_path / "grey.npz", grey)})
    np.testing.assert_array_equal(result.inputs["test"], grey["test"][0].repeat(3, 3), strict=True)
    result = prepared(tmp_path, channels=1, **{source: write(tmp_path / "colour.npz", colour)})
    luma = colour["test"][0] @ [[0.299], [0.587], [0.114]]
    np.testing.assert_allclose(result.inputs["test"], luma, atol=0.51)


def trained(shape=(6, 8, 3), classes=("ant", "cat", "dog")):
    return Manifest(classes=classes, shape=shape, class_counts={})


def test_like_a_model_a_source_without_splits_is_all_test_with_its_numbers(tmp_path):
    grey = original((6, 8, 1), all=3)
    root = write_folder(tmp_path / "photos", grey) / "all"
    images, labels = grey["all"]
    expected = {"test": (images.repeat(3, axis=3), labels + 1)}
    prepared(tmp_path, trained(), folder=root).assert_holds(expected, trained().classes)


def test_like_a_model_only_the_test_split_is_kept_in_its_shape(tmp_path):
    flat = {s: (np.broadcast_to(x[:, :1, :1, :1], x.shape), y) for s, (x, y) in original().items()}
    like = trained((3, 3, 1), ("0", "1"))
    result = prepared(tmp_path, like, npz=write_arrays(tmp_path / "a.npz", flat))
    images, labels = flat["test"]
    result.assert_holds({"test": (images[:, :3, :3, :1], labels)}, like.classes)


def test_like_a_model_an_unknown_class_or_another_kind_of_example_is_refused(tmp_path):
    root = write_folder(tmp_path / "photos", original(test=2))
    assert 'not trained on "dog"' in refusal(tmp_path, trained(classes=("cat",)), folder=root)
    assert "trained on (5,)" in refusal(tmp_path, trained(shape=(5,)), folder=root)
    assert "no training examples" in refusal(tmp_path, folder=root)


@pytest.mark.parametrize("channels", [1, 3])
def test_unlabelled_images_and_arrays_come_out_as_the_prepared_ones(tmp_path, channels):
    clean = original((9, 12, channels))
    root = write_folder(tmp_path / "photos", clean)
    options = {"folder": root, "size": 5, "fit": "crop"}
    result, images = prepared(tmp_path, **options), clean["test"][0]
    np.save(tmp_path / "one.npy", images[0].squeeze() / 255)
    np.save(tmp_path / "many.npy", images.transpose(0, 3, 1, 2))
    paths = [root / "test", tmp_path / "one.npy", root / "test/dog/003.png", tmp_path / "many.npy"]
    paths.append(write_arrays(tmp_path / "a.npz", clean))

    found = list(read_unlabelled(paths, Dataset(**options), result.manifest))

    expected = result.inputs["test"][[0, 1, 2, 3, 0, 3, 0, 1, 2, 3, 0, 1, 2, 3]]
    np.testing.assert_array_equal([example for _, example in found], expected, strict=True)
    assert (found[0][0], found[7][0]) == (f"{root}/test/cat/000.png", f"{tmp_path}/many.npy[1]")


def test_unlabelled_input_that_does_not_fit_is_refused(tmp_path):
    np.save(tmp_path / "vectors.npy", noise(3, 4))
    (tmp_path / "empty.png").touch()
    for name, words in {
        "vectors.npy": r"vectors.npy\[0\]: has shape \(4,\)",
        "empty.png": "empty.png: the file is empty",
        "gone.png": "gone.png: no such file",
    }.items():
        with pytest.raises(CrosstrainError, match=words):
            list(read_unlabelled([tmp_path / name], Dataset(npz="a.npz"), trained((5,))))
