"""What TensorFlow can do, and how its process is set up. This does not import it."""

from crosstrain.backends.support import KEEP_FREED_MEMORY, Device, Processor
from crosstrain.study.experiments import Experiment, Preset

PACKAGE = "tensorflow"


def refusal(experiment: Experiment, device: Device | None) -> str | None:
    if experiment.precision == "tf32" and device == "cpu":
        return "precision: tf32 needs an NVIDIA GPU, and on the CPU TensorFlow would use float32"
    return None


def variables(preset: Preset, device: Device, threads: int, processor: Processor) -> dict[str, str]:
    chosen = {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"}
    if preset == "tuned" and device == "cpu":
        chosen |= KEEP_FREED_MEMORY
        if "avx2" in processor.flags:
            # TensorFlow turns oneDNN on by itself only for recent Intel processors.
            chosen["TF_ENABLE_ONEDNN_OPTS"] = "1"
    return chosen
