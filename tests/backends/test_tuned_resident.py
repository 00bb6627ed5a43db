"""The path that keeps examples on a GPU, forced to run on the CPU."""

import numpy as np
import pytest
from harness.lab import FRAMEWORKS, Lab
from harness.support import tiny_study, write_npz

pytestmark = pytest.mark.xdist_group("resident")

INPUTS = {
    "augmented": {
        "augment": {"flip": True, "crop": 2},
        "input": {"mean": [0.4, 0.5, 0.6], "std": 0.3, "size": [9, 12]},
    },
    "nearest": {"input": {"size": 10, "resize": "nearest"}},
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    lab, outcomes = Lab(tmp_path_factory.mktemp("resident")), {}
    write_npz(lab.folder / "data.npz", train=33, shape=(7, 8, 3))
    for name, options in INPUTS.items():
        for framework in FRAMEWORKS:
            # On a GPU, tuned Paddle runs the network that stock runs here.
            preset = "stock" if framework == "paddle" else "tuned"
            setup = lab.setup(tiny_study(epochs=1, execution={"preset": preset}, **options))
            outcomes[name, framework] = [
                lab.train(setup, framework, patch=patch) for patch in (None, ["examples_reside"])
            ]
    lab.run()
    return outcomes


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", INPUTS)
def test_examples_kept_on_the_device_train_to_the_same_bits(outcomes, name, framework):
    sent, kept = outcomes[name, framework]
    assert set(kept.record.tuning) - set(sent.record.tuning) == {
        "training examples kept on the device"
    }
    assert kept.losses == sent.losses
    np.testing.assert_equal(kept.weights, sent.weights)
