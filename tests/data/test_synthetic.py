import numpy as np
import pytest

from crosstrain.data.prepare import prepare
from crosstrain.data.prepared import open_split
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset
from crosstrain.study.problems import validate


def dataset(**changes):
    options = {"shape": [6, 5, 3], "classes": 12, "train": 30, "test": 12} | changes
    return validate(Dataset, {"synthetic": options}, "noise")


@pytest.mark.parametrize(
    ("shape", "stored"), [([6, 5, 3], (6, 5, 3)), ([3, 9], (3, 9, 1)), (7, (7,))]
)
def test_it_is_the_same_noise_each_time_with_every_class(tmp_path, shape, stored):
    manifest, _ = (prepare(dataset(shape=shape), tmp_path / name) for name in "ab")
    first, second = (open_split(tmp_path / name, "train") for name in "ab")
    assert (manifest.shape, manifest.count("train"), manifest.count("test")) == (stored, 30, 12)
    assert np.array_equal(first.inputs, second.inputs)
    assert len({each.tobytes() for each in first.inputs}) == 30
    assert set(first.labels) == set(range(12))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train": 5}, "at least classes"),
        ({"shape": [3, 32, 32]}, "height, width, channels"),
        ({"classes": 1}, "synthetic.classes"),
    ],
)
def test_a_set_that_cannot_be_meant_is_refused(changes, words):
    with pytest.raises(CrosstrainError, match=words):
        dataset(**changes)
