"""Arrays whose values bytes cannot hold."""

import numpy as np
import pytest
from data.originals import noise, prepared
from harness.support import snakemake, tiny_study, write_study
from harness.trained_run import RUN, command
from safetensors.numpy import load_file

from crosstrain.data.unlabelled import read_unlabelled
from crosstrain.study.datasets import Dataset

LABELS = np.arange(12) % 2


def around(mean, spread, shape=(20, 3)):
    return np.float32(np.random.default_rng(0).normal(mean, spread, (12, *shape)))


def saved(folder, x):
    np.savez(folder / "a.npz", x_train=x[:8], y_train=LABELS[:8], x_test=x[8:], y_test=LABELS[8:])
    return folder / "a.npz"


def values_of(found):
    return np.concatenate([found.inputs["train"], found.inputs["test"]])


KEPT = {
    "a faint signal": around(0.501, 1e-4),
    "near zero": abs(around(0, 1e-7)),
    "temperatures": around(21, 0.01),
    "standardised": around(0, 1),
    "many standardised sensors": around(0, 1, (40, 20)),
    "sixteen-bit counts": np.uint16(around(3000, 20)),
    "signed counts": np.int16(around(0, 900)),
    "images": around(0.5, 0.01, (16, 16, 3)),
    "only the test split": np.r_[noise(8, 20, 3) / 255, around(0.5, 0.01)[8:]],
    "a test split beyond 1": np.r_[around(0.5, 0.01, (16, 16))[:8], around(1, 0.1, (16, 16))[8:]],
}


@pytest.mark.parametrize("case", KEPT)
def test_the_prepared_arrays_hold_the_file_s_values(tmp_path, case):
    found = prepared(tmp_path, npz=saved(tmp_path, x := KEPT[case]))
    np.testing.assert_array_equal(values_of(found).reshape(x.shape), np.float32(x), strict=True)
    assert found.manifest.dtype == "float32" and not found.warnings


@pytest.mark.parametrize(("white", "dtype"), [(255, np.float32), (65535, np.uint16)])
def test_images_keep_their_fractions_on_the_scale_that_bytes_have(tmp_path, white, dtype):
    x = (around(0.5, 0.01, (16, 16, 1)) * white).astype(dtype)
    np.testing.assert_allclose(
        values_of(prepared(tmp_path, npz=saved(tmp_path, x))), x / white, 1e-6
    )


def test_floats_are_resized_and_made_grey_without_rounding(tmp_path):
    shades = around(0.501, 1e-4, (1, 1, 1))
    file = saved(tmp_path, np.tile(shades, (1, 8, 8, 3)))
    found = values_of(prepared(tmp_path, npz=file, size=4, channels=1))
    np.testing.assert_allclose(found, np.tile(shades, (1, 4, 4, 1)), 1e-6)


def test_a_pixel_range_asks_for_bytes(tmp_path):
    found = prepared(tmp_path, npz=saved(tmp_path, around(0.502, 1e-4)), pixel_range=[0, 1])
    np.testing.assert_array_equal(values_of(found), np.full((12, 20, 3, 1), 128, "u1"), strict=True)


def test_new_examples_are_stored_as_the_training_data_was(tmp_path):
    file = saved(tmp_path, around(21, 0.01))
    trained = prepared(tmp_path, npz=file).manifest
    whole = np.full((12, 20, 3), 21.0)
    assert (prepared(tmp_path, trained, npz=saved(tmp_path, whole)).inputs["test"] == 21).all()
    for given, count in ((whole, 12), (whole[0], 1)):
        np.save(tmp_path / "new.npy", given)
        read = [x for _, x in read_unlabelled([tmp_path / "new.npy"], Dataset(npz=file), trained)]
        np.testing.assert_array_equal(read, np.full((count, 20, 3, 1), 21))


@pytest.mark.slow
def test_a_series_is_trained_on_predicted_and_exported_with_its_own_values(tmp_path):
    saved(tmp_path, x := around(0, 1))
    study = tiny_study(layers=["flatten", {"dense": {"units": "classes"}}])
    write_study(tmp_path, study | {"datasets": {"toy": {"npz": "a.npz"}}})
    snakemake(tmp_path)
    weights = load_file(tmp_path / RUN / "model.safetensors")
    odds = np.exp(x[8:].reshape(4, -1) @ weights["dense1.weight"].T + weights["dense1.bias"])
    rows = command("predict", RUN, "a.npz", "--csv", cwd=tmp_path).stdout.splitlines()[1:]
    found = [float(row.rpartition(",")[2]) for row in rows]
    np.testing.assert_allclose(found, odds.max(1) / odds.sum(1), 1e-4)
    command("export", RUN, "-o", "out", cwd=tmp_path)
    assert '"dtype": "float32"' in next((tmp_path / "out").glob("export*.json")).read_text()
