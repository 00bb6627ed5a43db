"""What JAX can do, and how its process is set up, known without importing it."""

import os

from crosstrain.backends import info
from crosstrain.study.experiments import Experiment

PACKAGE = "jax"
GPUS = info.Gpus(oldest=(5, 2), driver=525)
_STEERING = """
    JAX_DEFAULT_MATMUL_PRECISION JAX_DISABLE_JIT JAX_DISABLE_MOST_OPTIMIZATIONS
    JAX_CPU_ENABLE_ASYNC_DISPATCH XLA_FLAGS XLA_PYTHON_CLIENT_ALLOCATOR
"""
_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
STEERING = info.SHARED_STEERING.union(_STEERING.split(), _FRACTIONS)


def refusal(experiment: Experiment, device: info.Device | None) -> str | None:
    if experiment.distribute.strategy == "parameter_server":
        return "distribute.strategy: parameter servers are TensorFlow's alone"
    if experiment.execution.xla:
        return "execution.xla: that is for TensorFlow, and JAX is always compiled"
    if experiment.precision == "tf32" and device == "cpu":
        return "precision: tf32 needs an NVIDIA GPU, and on the CPU JAX would use float32"
    return None


def variables(options: info.KernelOptions, processor: info.Processor) -> dict[str, str]:
    if options.device == "cpu":
        chosen = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": str(options.threads)}
        return chosen | info.KEEP_FREED_MEMORY if options.preset == "tuned" else chosen
    # Workers compile each prediction alone, so they cannot share out the tuning of kernels.
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_gpu_shard_autotuning=false"]
    if options.deterministic:
        flags.append("--xla_gpu_deterministic_ops=true")
    # It would otherwise reserve three quarters of the memory, and never take more than that.
    chosen = {"XLA_FLAGS": " ".join(flags).strip(), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return chosen if os.environ.keys() & _FRACTIONS else chosen | {_FRACTIONS[0]: "1.0"}
