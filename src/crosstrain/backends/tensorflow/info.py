"""What TensorFlow can do, and how its process is set up, known without importing it."""

from crosstrain.backends import info
from crosstrain.study.experiments import Experiment

PACKAGE = "tensorflow"
GPUS = info.Gpus(oldest=(6, 0), driver=525)
_STEERING = """
    TF_ENABLE_ONEDNN_OPTS TF_ENABLE_ZENDNN_OPTS TF_SET_ONEDNN_FPMATH_MODE
    TF_ONEDNN_ASSUME_FROZEN_WEIGHTS TF_ONEDNN_THREADPOOL_USE_CALLER_THREAD
    TF_ONEDNN_USE_SYSTEM_ALLOCATOR TF_NUM_INTEROP_THREADS TF_NUM_INTRAOP_THREADS
    TF_OVERRIDE_GLOBAL_THREADPOOL TF_DETERMINISTIC_OPS TF_CUDNN_DETERMINISTIC TF_CUDNN_USE_AUTOTUNE
    TF_CUDNN_WORKSPACE_LIMIT_IN_MB TF_USE_CUBLASLT TF_FP16_MATMUL_USE_FP32_COMPUTE
    TF_FORCE_GPU_ALLOW_GROWTH TF_GPU_ALLOCATOR TF_GPU_THREAD_MODE TF_GPU_THREAD_COUNT TF_XLA_FLAGS
    XLA_FLAGS
"""
STEERING = info.SHARED_STEERING.union(_STEERING.split())


def refusal(experiment: Experiment, device: info.Device | None) -> str | None:
    if experiment.precision == "tf32" and device == "cpu":
        return "precision: tf32 needs an NVIDIA GPU, and on the CPU TensorFlow would use float32"
    return None


def variables(options: info.KernelOptions, processor: info.Processor) -> dict[str, str]:
    chosen = {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"}
    if options.preset == "tuned" and options.device == "cpu":
        chosen |= info.KEEP_FREED_MEMORY
        if "avx2" in processor.flags:
            # TensorFlow turns oneDNN on by itself only for recent Intel processors.
            chosen["TF_ENABLE_ONEDNN_OPTS"] = "1"
    return chosen
