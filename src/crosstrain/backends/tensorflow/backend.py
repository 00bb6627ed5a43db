"""Set TensorFlow up in this process."""

from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from crosstrain.backends.api import NetworkSpec, ProcessGroup
from crosstrain.backends.tensorflow.network import Network, parallel_parts
from crosstrain.backends.tensorflow.peers import Peers
from crosstrain.backends.tensorflow.storage import Storage
from crosstrain.errors import CrosstrainError


@dataclass(frozen=True)
class Session:
    peers: Peers
    on_gpu: bool

    @property
    def versions(self) -> dict[str, str]:
        build = tf.sysconfig.get_build_info()
        cuda = {
            name: str(build.get(f"{name}_version")) for name in ("cuda", "cudnn") if self.on_gpu
        }
        return {"tensorflow": tf.__version__, "keras": keras.__version__, **cuda}

    def build(self, spec: NetworkSpec) -> Network:
        # It is on by default, which would make float32 on a recent GPU something else.
        tf.config.experimental.enable_tensor_float_32_execution(spec.precision == "tf32")
        return Network(spec, self.peers)

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.peers.total(values)

    @property
    def storage(self) -> Storage:
        return Storage()

    def peak_device_memory(self) -> int | None:
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] if self.on_gpu else None


def start(spec: NetworkSpec, process_group: ProcessGroup) -> Session:
    configure(spec)
    return Session(Peers(process_group), spec.device == "gpu")


def configure(spec: NetworkSpec) -> None:
    _choose_device(spec)
    one_thread_a_part = parallel_parts(spec) > 1
    tf.config.threading.set_intra_op_parallelism_threads(1 if one_thread_a_part else spec.threads)
    tf.config.threading.set_inter_op_parallelism_threads(spec.threads)
    # XLA refuses a max-pool's gradient under determinism, on any device.
    if not spec.xla:
        tf.config.experimental.enable_op_determinism()
    # Determinism refuses unseeded random ops, even those whose values are then overwritten.
    tf.random.set_seed(0)


def _choose_device(spec: NetworkSpec) -> None:
    if spec.device == "cpu":
        tf.config.set_visible_devices([], "GPU")
        return
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        raise CrosstrainError(
            "execution.device: this TensorFlow sees no GPU; run `crosstrain doctor`, or set "
            "`device: cpu`"
        )
    tf.config.set_visible_devices(gpus[:1], "GPU")
    tf.config.experimental.set_memory_growth(gpus[0], True)
    capability = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0,))
    if spec.precision in ("tf32", "mixed_bfloat16") and capability < (8, 0):
        raise CrosstrainError(f"precision: {spec.precision} needs an Ampere GPU or a newer one")
