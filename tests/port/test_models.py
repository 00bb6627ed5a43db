"""Unlike models of each framework port to each other one, as models that its users can use."""

import os
import sys
from pathlib import Path

import pytest
from harness.support import crosstrain, run
from harness.trained_run import python_of

HERE = Path(__file__).parent
ENVIRONMENTS = {"torch": "torch", "keras": "tensorflow", "paddle": "paddle", "flax": "jax-import"}
MODELS = {
    "torch": ["UNet 3x16x16", "Encoder 12:ids=50", "Tagger 9:ids=40"],
    "keras": ["convnet 16x16x1", "separable 32x32x3", "Classifier 12:ids=50"],
    "paddle": ["MobileNet 3x16x16", "Listener 5x20", "Recommender 4:ids=30 6"],
    "flax": ["ViT 16x16x3", "ResNet 16x16x3", "VAE 8x8x1"],
}
CASES = [
    pytest.param(source, model, target, id=f"{source}-{model.split()[0]}-{target}")
    for source, models in MODELS.items()
    for model in models
    for target in MODELS
    if target != source
]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "model", "target"), CASES)
def test_a_port_is_proven_and_trains_saves_and_starts_as_its_source(
    source, model, target, tmp_path
):
    name, *inputs = model.split()
    options = [f"--input={each}" for each in inputs]
    call = f"{HERE}/models/in_{source}.py:{name}"
    said = crosstrain("port", call, *options, "--to", target, cwd=tmp_path).stdout
    assert "Same: A and B compute the same" in said
    assert "size is fixed" not in said
    folder, ruff = tmp_path / "ported", [sys.executable, "-m", "ruff"]
    run([*ruff, "check", "--isolated", "--select", "E4,E7,E9,F,I,B,UP", "."], cwd=folder)
    run([*ruff, "format", "--isolated", "--check", "."], cwd=folder)
    quick = {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"} if target == "flax" else {}
    command = [python_of(ENVIRONMENTS[target]), HERE / "use_port.py", target]
    run(command, cwd=folder, env=os.environ | quick)
