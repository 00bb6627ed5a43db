"""Saved Keras models: Keras 2's compute what they did there, and no file's code is run."""

import json
import zipfile
from pathlib import Path

import pytest
from harness.backends import Target, run_script
from harness.lab import Lab
from harness.support import tiny_study, write_npz

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
USE_CALL = "Loading a file runs none of its code, so give `call`"
REFUSED = {
    "with_lambda.h5": f'its layer "double" is a Lambda, which holds Python code. {USE_CALL}',
    "module.h5": 'its layer "double" is a Lambda',
    "bytecode.keras": 'its layer "own" is a Lambda',
    "function.keras": f'its layer "own" names the function planted.f. {USE_CALL}',
    "utility.keras": "names the function keras.utils.set_random_seed",
    "class.keras": "needs the class Mine, which is not one of Keras's",
    "wrapper.keras": "is a TFSMLayer, which loads further code",
    "writing.h5": "calls tf.io.write_file, which is not among the plain operations",
    "custom.h5": "is a Mine, which Keras 3 lacks",
    "time_major.h5": 'Keras 3 cannot make its layer "steps": Unrecognized keyword',
    "setting.keras": "Keras cannot load it: Unrecognized keyword arguments passed to Lambda",
    "unfit.h5": 'the weights of its layer "dense" do not fit',
    "only.weights.h5": "it holds only weights, and no model",
    "short.h5": "truncated file",
    "text.keras": "it is neither a .keras archive nor an HDF5 file",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    with zipfile.ZipFile(HERE / "keras2/files.zip") as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    script = folder / "files_keras.py"
    script.write_text((HERE / "originals" / script.name).read_text())
    return json.loads(run_script(Target("tensorflow"), script, cwd=folder).splitlines()[-1])


@pytest.mark.parametrize("name", ["images.h5", "sequences.h5", "operations.h5", "plain.keras"])
def test_a_file_computes_what_it_did_in_the_keras_that_wrote_it(loaded, name):
    error, frozen = loaded[name]
    assert error < 1e-5
    assert frozen == (["frozen/kernel"] if name == "operations.h5" else [])


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_is_broken_or_holds_code_is_refused_and_nothing_runs(loaded, folder, name):
    assert loaded[name].startswith(f"{name}: ")
    assert REFUSED[name] in loaded[name]
    assert not (folder / "ran").exists()


def test_a_keras_2_file_is_proven_and_trains_in_another_framework(folder):
    lab = Lab(folder)
    write_npz(folder / "data.npz", shape=(8, 8, 3))
    config = lab.config(tiny_study(layers=[{"keras": {"file": "images.h5"}}]))
    files = lab.import_model(config)
    printed = lab.run()
    assert files.record.exists(), printed
    outcomes = [lab.train(config, each) for each in ("tensorflow", "jax")]
    lab.run()
    assert outcomes[0].losses == pytest.approx(outcomes[1].losses, rel=1e-4)
