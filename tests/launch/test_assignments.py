from pathlib import Path

import pytest
from harness.support import tiny_study

from crosstrain.backends.info import KernelOptions
from crosstrain.bundle import BACKENDS
from crosstrain.environments.virtual import Environment
from crosstrain.launch.job import Placement
from crosstrain.launch.specs import assign, kernel_settings, worker_variables
from crosstrain.stages.probe import ProbeJob
from crosstrain.study.loading import resolve_study

PRIVATE = ("TF_WORKSPACE", "TF_CLI_ARGS", "FLAGS_customer", "OMP_LICENSE", "XLA_HOME")


@pytest.mark.parametrize(
    ("framework", "own"), [("tensorflow", "TF_XLA_FLAGS"), ("paddle", "FLAGS_use_mkldnn")]
)
def test_only_variables_that_steer_a_framework_are_recorded(tmp_path, monkeypatch, framework, own):
    for name in (*PRIVATE, own, "MKL_CBWR"):
        monkeypatch.setenv(name, "mine")
    loaded = resolve_study(tiny_study([framework], execution={"device": "cpu"}), Path())
    places = {"data": tmp_path, "graph": tmp_path, "probe": tmp_path}
    job = ProbeJob(config=loaded.configs[0], framework=loaded.study.frameworks[0], seed=0, **places)
    worker_spec, _ = assign(job, Placement(), 1, 1, tmp_path)
    recorded = {name for name, value in worker_spec.placement.settings.items() if value == "mine"}
    assert recorded == {own, "MKL_CBWR"}
    assert worker_variables(worker_spec, None).keys() >= set(PRIVATE)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tf32_is_off_on_a_gpu_unless_it_is_the_precision(backend):
    plain, tf32 = (
        kernel_settings(backend, KernelOptions("gpu", 1, precision=p)) for p in ("float32", "tf32")
    )
    assert (plain["NVIDIA_TF32_OVERRIDE"], tf32.get("NVIDIA_TF32_OVERRIDE")) == ("0", None)
    if backend == "paddle":
        for flag in ("FLAGS_cublas_allow_tf32", "FLAGS_cudnn_allow_tf32"):
            assert (plain[flag], tf32[flag]) == ("0", "1")


@pytest.mark.parametrize("own", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", None])
def test_jax_may_take_the_whole_card_unless_the_user_says_less(monkeypatch, own):
    if own:
        monkeypatch.setenv(own, "0.5")
    settings = kernel_settings("jax", KernelOptions("gpu", 1))
    # JAX refuses to be given both.
    shares = [value for name, value in settings.items() if name.endswith("MEM_FRACTION")]
    assert shares == ["0.5" if own else "1.0"]


def test_the_locks_cuda_comes_before_the_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", "/host/cuda/lib64")
    environment = Environment.bundled("tensorflow-gpu")
    nvidia = environment.folder / "lib/python3.11/site-packages/nvidia"
    for folder in ("cudnn/lib", "cuda_nvcc/bin", "cuda_nvcc/nvvm"):
        (nvidia / folder).mkdir(parents=True)
    chosen = environment.cuda_variables()
    assert chosen["LD_LIBRARY_PATH"] == f"{nvidia}/cudnn/lib:/host/cuda/lib64"
    assert chosen["PATH"].startswith(f"{nvidia}/cuda_nvcc/bin:")
    assert chosen["CUDA_HOME"] == chosen["CUDA_DIR"] == f"{nvidia}/cuda_nvcc"
