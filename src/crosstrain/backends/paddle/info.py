"""What Paddle can do, and how its process is set up, known without importing it."""

from crosstrain.backends import info
from crosstrain.study.experiments import Experiment

PACKAGE = "paddlepaddle"
GPUS = info.Gpus(oldest=(6, 0), driver=525, newest=(9, 0))
_STEERING = """
    FLAGS_use_mkldnn FLAGS_use_onednn FLAGS_paddle_num_threads FLAGS_inner_op_parallelism
    FLAGS_cpu_deterministic FLAGS_cudnn_deterministic FLAGS_cudnn_exhaustive_search
    FLAGS_cudnn_batchnorm_spatial_persistent FLAGS_conv_workspace_size_limit
    FLAGS_conv2d_disable_cudnn FLAGS_cublas_allow_tf32 FLAGS_cudnn_allow_tf32
    FLAGS_gemm_use_half_precision_compute_type FLAGS_use_autotune FLAGS_use_cinn FLAGS_use_fast_math
    FLAGS_use_stride_kernel FLAGS_check_nan_inf FLAGS_allocator_strategy FLAGS_use_system_allocator
    FLAGS_fraction_of_gpu_memory_to_use FLAGS_embedding_deterministic
"""
STEERING = info.SHARED_STEERING.union(_STEERING.split())

_AVX512 = {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


def refusal(experiment: Experiment, device: info.Device | None) -> str | None:
    if experiment.distribute.strategy == "parameter_server":
        return "distribute.strategy: Paddle's wheel has no parameter server"
    if experiment.execution.xla:
        return "execution.xla: XLA is TensorFlow's compiler, and Paddle cannot use it"
    if experiment.execution.compile:
        return "execution.compile: Paddle's step has no compiled form"
    if experiment.precision != "float32" and device == "cpu":
        return f"precision: Paddle runs {experiment.precision} only on a GPU, and this is the CPU"
    return None


def variables(options: info.KernelOptions, processor: info.Processor) -> dict[str, str]:
    is_tuned = options.preset == "tuned"
    if options.device == "gpu":
        tf32 = str(int(options.precision == "tf32"))
        return {
            "FLAGS_cudnn_deterministic": str(int(options.deterministic)),
            "FLAGS_embedding_deterministic": str(int(options.deterministic)),
            "FLAGS_cudnn_exhaustive_search": str(int(is_tuned and not options.deterministic)),
            "FLAGS_cublas_allow_tf32": tf32,
            "FLAGS_cudnn_allow_tf32": tf32,
        }
    if not is_tuned:
        # Paddle's own default. Setting it keeps a user's shell from changing the bits.
        return {"OMP_NUM_THREADS": "1"}
    chosen = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    chosen |= info.KEEP_FREED_MEMORY | info.NO_CACHED_SCRAPS
    if processor.vendor == "AuthenticAMD" and {"avx2", "fma"} <= processor.flags:
        # The MKL inside Paddle takes a slow path on AMD unless it is told the instruction set.
        chosen["MKL_DEBUG_CPU_TYPE"] = "7" if processor.flags >= _AVX512 else "5"
    return chosen
