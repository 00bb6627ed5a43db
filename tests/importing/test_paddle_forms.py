"""Paddle's layers and functions pass an import's checks against Paddle itself, or are refused."""

import json
import re
from pathlib import Path

import pytest
from harness.backends import Target, run_script

HERE = Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("paddle-forms")]
REFUSED = {
    "refused branch": "control flow that depends on the data",
    "refused clusters": "it reads a weight that the model lacks; give it `add_parameter`",
    "refused inverse": "inverse",
    "refused mask": "it sets the places of a mask to different values",
    "refused pool": "fractional_max_pool2d",
    "refused seed": "it has a seed of its own, so its draws repeat",
    "refused segments": "the number of its segments depends on the data",
    "refused selection": "masked_select: its result's shape depends on the data",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    arguments = HERE / "originals/forms_paddle.py", folder / "found.json"
    run_script(Target("paddle"), HERE / "paddle_worker.py", *arguments, cwd=folder, threads=1)
    return json.loads(arguments[-1].read_text())


def test_every_other_form_passes_purity_the_proof_and_the_rehearsal(found):
    assert len(found) > 100
    problems = {name: each["problem"] for name, each in found.items() if "problem" in each}
    assert {name: said for name, said in problems.items() if name not in REFUSED} == {}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_line_and_its_cause(found, name):
    assert re.search(rf"forms_paddle.py:\d+: .*{REFUSED[name]}", found[name]["problem"])


def test_only_a_form_that_works_across_the_batch_needs_it_undivided(found):
    mixing = {name for name, each in found.items() if each.get("mixes")}
    assert mixing == {name for name in found if name.startswith("mixes")}


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("lstm, dropout", "lstm"),
        ("gru", "gru"),
        ("rnn", "rnn"),
        ("stock cells", "lstm"),
        ("ctc", "ctc_loss"),
        ("transposed 3d", "conv_transpose"),
        ("grid sample", "grid_sample"),
    ],
)
def test_a_layer_stays_one_node(found, name, operation):
    assert operation in found[name]["operations"]


@pytest.mark.parametrize(
    ("name", "buffers"),
    [
        ("spectral hook", [f"layers.{n}.weight_{vector}" for n in "01" for vector in "uv"]),
        ("mixes codebook", ["codes", "counts"]),
        ("average by attribute", ["average"]),
        ("counter", ["steps"]),
        ("bounded weight", ["layers.0.weight"]),
        ("weight norm", []),
    ],
)
def test_what_a_pass_writes_is_carried(found, name, buffers):
    assert found[name]["updates"] == [f"net.{each}" for each in buffers]
