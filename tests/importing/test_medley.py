"""One model with recurrent, 3-D, indexed and stateful parts, run in each way that a study has."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness.group_lab import GroupLab
from harness.lab import Lab, assert_same_training
from harness.support import tiny_study

from crosstrain.bundle import BACKENDS
from crosstrain.data.prepared import MANIFEST, open_split, read_manifest
from crosstrain.stages.export import ExportJob
from crosstrain.stages.predict import inputs_file

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("medley")]
STOCK = {"preset": "stock"}


def config_of(lab, **changes):
    study = tiny_study(layers=[{"torch": {"call": "layers_torch.py:Medley"}}])
    study["datasets"] = {each: {"call": "padded_rows.py:examples"} for each in study["datasets"]}
    usual = {"model_inputs": ["x", "ids"], "objective": "classification", "batch_size": 8}
    usual |= {"optimizer": {"name": "sgd", "lr": 0.02}, "execution": STOCK, "epochs": 2}
    return lab.config(study, **usual | changes)


@pytest.fixture(scope="module")
def medley(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("medley"), threads=1)
    for name in ("layers_torch.py", "padded_rows.py"):
        shutil.copy(Path(__file__).with_name("originals") / name, lab.folder)
    files = lab.import_model(config_of(lab))
    printed = lab.run()
    assert files.record.exists(), printed
    plain = lab.train(config_of(lab), "torch")
    lab.run()
    return SimpleNamespace(lab=lab, plain=plain)


@pytest.mark.parametrize("framework", BACKENDS)
def test_three_workers_train_as_one(medley, framework):
    team = GroupLab.beside(medley.lab)
    team._count += 100 * BACKENDS.index(framework)
    outcome = team.train(config_of(team, distribute={"workers": 3}), framework)
    team.run()
    assert_same_training(outcome, medley.plain.losses, medley.plain.weights)


@pytest.mark.parametrize("framework", ["tensorflow", "torch"])
def test_compiling_changes_nothing(medley, framework):
    outcome = medley.lab.train(
        config_of(medley.lab, execution=STOCK | {"compile": True}), framework
    )
    medley.lab.run()
    assert_same_training(outcome, medley.plain.losses, medley.plain.weights)


@pytest.mark.parametrize("framework", ["tensorflow", "torch", "jax"])
def test_mixed_precision_stays_near_float32(medley, framework):
    outcome = medley.lab.train(config_of(medley.lab, precision="mixed_bfloat16"), framework)
    medley.lab.run()
    np.testing.assert_allclose(outcome.losses, medley.plain.losses, 0.03)
    assert outcome.losses != pytest.approx(medley.plain.losses, 1e-6)


@pytest.mark.parametrize("framework", BACKENDS)
def test_an_export_gives_the_trained_outputs(medley, framework, tmp_path):
    """The job loads what it wrote, and fails if its outputs differ."""
    shared = medley.lab.shared(config := config_of(medley.lab), framework, 0)
    manifest = read_manifest(shared["data"], config)
    manifest.write(tmp_path / MANIFEST)
    inputs = {role: name for role, name in manifest.roles.items() if name != "label"}
    for number, role in enumerate(inputs):
        rows = open_split(shared["data"], "test", manifest).fields[role][:3]
        np.save(inputs_file(tmp_path, number), rows)
    own = {"weights": medley.plain.files.model, "output": tmp_path / "out", "data": tmp_path}
    medley.lab.add(ExportJob(**shared | own, roles=tuple(inputs), inputs=inputs))
    printed = medley.lab.run()
    assert "nothing was written" not in printed
    assert any((tmp_path / "out").iterdir()), printed
