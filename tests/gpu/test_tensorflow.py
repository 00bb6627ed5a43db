"""What can be known of TensorFlow on a GPU without one."""

import json
from pathlib import Path

import pytest
from harness.backends import Target, run_script
from harness.lab import TRACES, Lab, trace_config
from harness.support import tiny_study

WORKER = Path(__file__).with_name("tensorflow_worker.py")
LAYERS = [
    {"conv": {"filters": 4, "kernel": 3, "dilation": 2, "padding": "same"}},
    "batch_norm",
    *("gelu", "silu", "sigmoid", "tanh", "leaky_relu", "hard_swish", "relu6", "layer_norm"),
    {"avg_pool": {"size": 2}},
    {"max_pool": {"size": 2}},
    "flatten",
    {"dropout": {"rate": 0.1}},
    {"dense": {"units": "classes", "l2": 0.1}},
]


def ask(folder, device, *question):
    run_script(Target("tensorflow", device), WORKER, *question, cwd=folder)
    return json.loads((folder / "answer.json").read_text())


def test_a_strategy_of_several_workers_picks_the_runs_device(tmp_path):
    assert ask(tmp_path, "cpu", "devices") == {
        "gpu": ["/job:worker/task:1/device:GPU:0"],
        "cpu": ["/job:worker/task:1/device:CPU:0"],
    }


@pytest.mark.kernels
def test_every_operation_of_the_step_has_a_gpu_kernel_for_its_types(tmp_path):
    lab = Lab(tmp_path)
    configs = [trace_config(lab, trace) for trace in TRACES] + [
        lab.config(tiny_study(layers=LAYERS))
    ]
    described = [config.model_dump(mode="json", exclude_none=True) for config in configs]
    (tmp_path / "setups.json").write_text(json.dumps(described))
    found = ask(tmp_path, "gpu", "kernels")
    assert {"Conv2D", "FusedBatchNormGradV3", "GatherV2", "Bitcast"} <= set(found["seen"])
    assert found["lacking"] == []
    # The check can fail: this is why images are not gathered as bytes.
    assert found["lacking when planted"] == ["GatherV2 uint8"]
