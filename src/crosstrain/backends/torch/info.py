"""What PyTorch can do, and how its process is set up, known without importing it."""

from crosstrain.backends import info
from crosstrain.study.experiments import Experiment

PACKAGE = "torch"
GPUS = info.Gpus(oldest=(7, 5), driver=580)
_STEERING = """
    ATEN_CPU_CAPABILITY CUBLAS_WORKSPACE_CONFIG PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_BLAS_PREFER_CUBLASLT TORCH_COMPILE_DISABLE
    TORCH_CUDNN_V8_API_DISABLED TORCHDYNAMO_DISABLE TORCHINDUCTOR_MAX_AUTOTUNE
"""
STEERING = info.SHARED_STEERING.union(_STEERING.split())


def refusal(experiment: Experiment, device: info.Device | None) -> str | None:
    if experiment.distribute.strategy == "parameter_server":
        return "distribute.strategy: parameter servers are TensorFlow's alone"
    if experiment.execution.xla:
        return "execution.xla: that is TensorFlow's compiler; for PyTorch's, set execution.compile"
    if experiment.precision == "tf32" and device == "cpu":
        return "precision: tf32 needs an NVIDIA GPU, and on the CPU PyTorch would use float32"
    return None


def variables(options: info.KernelOptions, processor: info.Processor) -> dict[str, str]:
    if options.device == "gpu":
        # cuBLAS repeats its bits only with a fixed workspace.
        return {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if options.deterministic else {}
    return info.KEEP_FREED_MEMORY | info.NO_CACHED_SCRAPS if options.preset == "tuned" else {}
