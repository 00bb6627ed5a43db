"""What JAX can do, and how its process is set up. This does not import it."""

import os

from crosstrain.backends.info import (
    KEEP_FREED_MEMORY,
    SHARED_STEERING,
    Device,
    Gpus,
    KernelOptions,
    Processor,
)
from crosstrain.study.experiments import Experiment

PACKAGE = "jax"
GPUS = Gpus(oldest=(5, 2), driver=525)
_STEERING = """
    JAX_DEFAULT_MATMUL_PRECISION JAX_DISABLE_JIT JAX_DISABLE_MOST_OPTIMIZATIONS
    JAX_CPU_ENABLE_ASYNC_DISPATCH XLA_FLAGS XLA_PYTHON_CLIENT_ALLOCATOR
    XLA_PYTHON_CLIENT_MEM_FRACTION
"""
STEERING = SHARED_STEERING.union(_STEERING.split())


def refusal(experiment: Experiment, device: Device | None) -> str | None:
    if experiment.distribute.strategy == "parameter_server":
        return "distribute.strategy: parameter servers are TensorFlow's alone"
    if experiment.execution.xla:
        return "execution.xla: that is for TensorFlow, and JAX is always compiled"
    if experiment.precision == "tf32" and device == "cpu":
        return "precision: tf32 needs an NVIDIA GPU, and on the CPU JAX would use float32"
    return None


def variables(options: KernelOptions, processor: Processor) -> dict[str, str]:
    if options.device == "cpu":
        chosen = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": str(options.threads)}
        return chosen | KEEP_FREED_MEMORY if options.preset == "tuned" else chosen
    # Workers compile each prediction alone, so they cannot share out the tuning of kernels.
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_gpu_shard_autotuning=false"]
    if options.deterministic:
        flags.append("--xla_gpu_deterministic_ops=true")
    # It would otherwise reserve three quarters of the memory.
    return {"XLA_FLAGS": " ".join(flags).strip(), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
