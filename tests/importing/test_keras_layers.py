"""Keras's layers and operations match Keras itself in float64, or are refused by name."""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness.backends import Target, run_script
from harness.lab import Lab, assert_same_training
from harness.support import tiny_study, write_npz

from crosstrain.bundle import BACKENDS

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
AUGMENT = "layer .*: this augmentation is not carried .*use the experiment's `augment`"
REFUSED = {
    **{
        kind: f"the {kind} {AUGMENT}"
        for kind in (
            "RandomPerspective",
            "RandomElasticTransform",
            "RandAugment",
            "AugMix",
            "Equalization",
            "MixUp",
            "CutMix",
        )
    },
    "late rotation": "the RandomRotation layer .*no true gradient for it, and a layer before it",
    "stateful": "its layer lstm is stateful",
    "fixed seed": r"layers_keras.py:\d+: normal: a number as its seed .* give a SeedGenerator",
    "gamma": "gamma: only uniform, normal and integer draws",
    "branch": r"layers_keras.py:\d+: control flow that depends on the data",
    "boolean mask": "the shape of its result depends on the data",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    arguments = HERE / "originals/layers_keras.py", folder / "found.json"
    run_script(Target("tensorflow"), HERE / "layers_worker.py", *arguments, cwd=folder)
    return json.loads(arguments[-1].read_text())


def group(found, prefix):
    own = {name.removeprefix(prefix): e for name, e in found.items() if name.startswith(prefix)}
    assert own
    return own


def test_each_model_is_pure_and_matches_keras_in_both_modes(found):
    failed = {name: each for name, each in found.items() if "ops" not in each}
    assert {name: e for name, e in failed.items() if not name.startswith("refused")} == {}


def test_a_usual_recurrent_layer_is_one_node_and_any_other_is_unrolled(found):
    for name, each in group(found, "whole ").items():
        assert name.split()[0] in each["ops"]
        assert "sigmoid" not in each["ops"]
    for each in group(found, "unrolled ").values():
        assert {"lstm", "gru", "rnn"}.isdisjoint(each["ops"])
    assert "ctc_loss" in found["ctc"]["ops"]


def test_the_variables_that_a_pass_assigns_are_carried(found):
    carried = {name: each["carried"] for name, each in group(found, "state ").items()}
    assert carried["spectral"] == ["kernel", "vector_u"]
    assert carried["codebook"] == ["codes", "uses"]
    assert carried["counter"] == ["step"]
    assert carried["masked norm"] == ["moving_mean", "moving_variance"]


def test_only_a_draw_for_the_whole_batch_or_in_evaluation_keeps_a_batch_undivided(found):
    mixing = {name for name, each in group(found, "augment ").items() if any(each["mixes"])}
    assert mixing == {"RandomCrop", "RandomGaussianBlur"}
    assert found["draws sampling"]["mixes"] == [False, True]
    # Keras draws a recurrent layer's masks in evaluation too, and does not use them.
    assert found["whole lstm"]["mixes"] == [False, False]


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_carried_is_refused_by_name(found, name):
    assert re.search(REFUSED[name], found[f"refused {name}"]["refused"])


def test_state_trains_as_in_keras_and_draws_are_alike_in_every_framework(tmp_path):
    for name in ("layers_keras.py", "state_keras.py"):
        shutil.copy(HERE / "originals" / name, tmp_path)
    write_npz(tmp_path / "data.npz")
    lab, recipe = Lab(tmp_path), {"optimizer": {"name": "sgd", "lr": 0.5}, "batch_size": 64}
    configs = [
        lab.config(
            tiny_study(layers=[{"keras": {"call": f"state_keras.py:{e}"}}], epochs=6, **recipe)
        )
        for e in ("assigning", "drawing")
    ]
    imports = list(map(lab.import_model, configs))
    printed = lab.run()
    assert all(each.record.exists() for each in imports), printed
    assigning, (first, *drawing) = ([lab.train(c, each) for each in BACKENDS] for c in configs)
    lab.run()
    plain = run_script(Target("tensorflow"), tmp_path / "state_keras.py", cwd=tmp_path)
    for each in assigning:
        assert_same_training(each, *json.loads(plain.splitlines()[-1]))
    for each in drawing:
        assert_same_training(each, first.losses, first.weights)
