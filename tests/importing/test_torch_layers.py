"""PyTorch's recurrent layers, 3-D layers, indexed writes, draws and state, in every framework."""

import ast
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness.backends import Target, run_script
from harness.lab import Lab
from harness.support import tiny_study

from crosstrain.bundle import BACKENDS
from crosstrain.graph.graph import Graph
from crosstrain.results.records import ImportRecord

SOURCE = Path(__file__).with_name("originals") / "layers_torch.py"
[TABLE] = (e for e in ast.parse(SOURCE.read_text()).body if getattr(e, "name", "") == "MODELS")
NAMES = [e.id for e in ast.walk(TABLE) if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)]
STATEFUL = ["spectral", "counter", "rebound", "codebook", "masked_weight"]
# test_kernels.py has each operation in each framework. These put them together.
COMPARED = [
    "packed_lstm",
    "volume",
    "written",
    "messages",
    "transcribed",
    "noisy",
    "across",
    "codebook",
]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torch-layers")]


def config_of(lab, name, **changes):
    layer = {"torch": {"call": f"{SOURCE.name}:Classifier", "args": {"name": name}}}
    study = tiny_study(layers=[layer])
    study["datasets"] = {each: {"call": "padded_rows.py:examples"} for each in study["datasets"]}
    usual = {"model_inputs": ["x", "ids"], "objective": "classification", "batch_size": 16}
    usual |= {"optimizer": {"name": "sgd", "lr": 0.1}, "execution": {"preset": "stock"}}
    return lab.config(study, **usual | changes)


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("torch_layers"), threads=2, reference="torch")
    for file in (SOURCE, SOURCE.with_name("padded_rows.py")):
        shutil.copy(file, lab.folder)
    files = {name: lab.import_model(config_of(lab, name)) for name in NAMES}
    return SimpleNamespace(lab=lab, files=files, printed=lab.run())


@pytest.mark.parametrize("name", NAMES)
def test_a_model_is_proven(imported, name):
    assert imported.files[name].record.exists(), imported.printed
    assert ImportRecord.read(imported.files[name].record).proof(name).failure is None


def test_a_recurrent_layer_is_one_node_for_each_direction_and_a_log_is_no_tensor(imported):
    lstm, log = (Graph.read(imported.files[name].graph) for name in ("packed_lstm", "log"))
    nodes = lstm.in_mode(training=True).of_op("lstm")
    assert [node.attributes["reverse"] for node in nodes] == [False, True, False, True]
    assert not log.updates


def test_a_prediction_that_depends_on_its_batch_is_pointed_out(imported):
    # For `across`, and for the draws that `noisy` makes in evaluation.
    assert imported.printed.count("a prediction depends on its batch") == 2


@pytest.fixture(scope="module")
def compared(imported):
    lab, found = imported.lab, {}
    for name in COMPARED:
        probe = lab.probe(config := config_of(lab, name))
        others = (each for each in BACKENDS if each != lab.reference)
        found[name] = [lab.against(probe, config, framework=each) for each in others]
    return found, lab.run()


@pytest.mark.parametrize("name", COMPARED)
def test_every_framework_computes_the_same(compared, name):
    for read in compared[0][name]:
        assert read().failure is None


@pytest.mark.parametrize("framework", BACKENDS)
def test_state_trains_as_in_a_plain_loop_and_resumes_to_the_same_bytes(imported, framework):
    lab, runs = imported.lab, {}
    if not (lab.folder / "plain.npz").exists():
        run_script(Target("torch"), SOURCE.name, *STATEFUL, cwd=lab.folder)
    for name in STATEFUL:
        short, long = (
            config_of(lab, name, epochs=n, execution={"preset": "tuned"}) for n in (2, 6)
        )
        first = lab.train(short, framework)
        runs[name] = (
            lab.train(long, framework),
            lab.train(long, framework, checkpoints=first.checkpoints),
        )
    printed = lab.run()
    assert printed.lower().count("resum") >= len(STATEFUL), printed
    with np.load(lab.folder / "plain.npz") as plain:
        for name, (whole, resumed) in runs.items():
            assert whole.files.model.read_bytes() == resumed.files.model.read_bytes()
            assert {f"{name} {own}" for own in whole.weights} == {
                e for e in plain if e.startswith(f"{name} ")
            }
            for own, value in whole.weights.items():
                np.testing.assert_allclose(value, plain[f"{name} {own}"], 0, 5e-5, err_msg=own)
