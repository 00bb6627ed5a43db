import json

import numpy as np
import pytest
from harness.lab import FRAMEWORKS, PRESETS, Lab
from harness.support import REPOSITORY
from safetensors.numpy import load_file

from crosstrain.study.document import read_document

TRACES = sorted(path.parent for path in (REPOSITORY / "tests/reference").glob("*/study.yaml"))

pytestmark = pytest.mark.xdist_group("traces")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    lab, outcomes = Lab(tmp_path_factory.mktemp("traces")), {}
    for trace in TRACES:
        study = read_document(trace / "study.yaml")
        study["datasets"]["sample"]["npz"] = str(trace / "data.npz")
        for preset in PRESETS:
            weights = str(trace / "initial.safetensors")
            setup = lab.setup(study, weights=weights, execution={"preset": preset})
            for framework in FRAMEWORKS:
                outcomes[trace, framework, preset] = lab.train(setup, framework, evaluate=True)
    lab.run()
    return outcomes


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("trace", TRACES, ids=lambda path: path.name)
def test_training_matches_the_independent_implementation(outcomes, trace, framework, preset):
    outcome = outcomes[trace, framework, preset]
    expected = json.loads((trace / "expected.json").read_text())
    np.testing.assert_allclose(outcome.losses, expected["step_losses"], rtol=1e-5)
    assert outcome.evaluation.test.loss == pytest.approx(expected["test_loss"], rel=1e-5)
    assert outcome.evaluation.test.accuracy == pytest.approx(expected["accuracy"])
    final, weights = load_file(trace / "final.safetensors"), outcome.weights
    assert weights.keys() == final.keys()
    for name, value in weights.items():
        assert value.dtype == np.float32
        np.testing.assert_allclose(value, final[name], rtol=0, atol=5e-5, err_msg=name)
