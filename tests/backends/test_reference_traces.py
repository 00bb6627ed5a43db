import json

import numpy as np
import pytest
from harness.backends import targets
from harness.lab import PRESETS, TRACES, Lab, trace_config
from safetensors.numpy import load_file


@pytest.fixture(scope="module", params=targets("traces"))
def outcomes(request, tmp_path_factory):
    backend, device = request.param
    lab, outcomes = Lab(tmp_path_factory.mktemp("traces"), device=device), {}
    for trace in TRACES:
        for preset in PRESETS:
            config = trace_config(lab, trace, execution={"preset": preset})
            outcomes[trace, preset] = lab.train(config, backend, evaluate=True)
    outcomes["printed"] = lab.run()
    return outcomes


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("trace", TRACES, ids=lambda path: path.name)
def test_training_matches_the_independent_implementation(outcomes, trace, preset):
    outcome = outcomes[trace, preset]
    assert outcome.files.record.exists(), outcomes["printed"]
    expected = json.loads((trace / "expected.json").read_text())
    np.testing.assert_allclose(outcome.losses, expected["step_losses"], rtol=1e-5)
    assert outcome.evaluation.test.loss == pytest.approx(expected["test_loss"], rel=1e-5)
    assert outcome.evaluation.test.accuracy == pytest.approx(expected["accuracy"])
    assert outcome.record.kept_epoch == expected.get("kept_epoch")
    final, weights = load_file(trace / "final.safetensors"), outcome.weights
    assert weights.keys() == final.keys()
    for name, value in weights.items():
        assert value.dtype == np.float32
        np.testing.assert_allclose(value, final[name], rtol=0, atol=5e-5, err_msg=name)
