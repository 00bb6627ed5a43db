"""Set Paddle up in this process."""

from dataclasses import dataclass

import numpy as np
import paddle

from crosstrain.backends import api
from crosstrain.backends.api import NetworkSpec, ProcessGroup
from crosstrain.backends.paddle.fast.network import Network as CpuNetwork
from crosstrain.backends.paddle.network import Network
from crosstrain.backends.paddle.peers import Peers
from crosstrain.backends.paddle.storage import Storage
from crosstrain.errors import CrosstrainError


@dataclass(frozen=True)
class Session:
    peers: Peers
    on_gpu: bool

    @property
    def versions(self) -> dict[str, str]:
        cuda = {name: getattr(paddle.version, name)() for name in ("cuda", "cudnn") if self.on_gpu}
        return {"paddle": paddle.__version__, **cuda}

    def build(self, spec: NetworkSpec) -> api.Network:
        if spec.preset == "tuned" and not self.on_gpu:
            return CpuNetwork(spec, self.peers)
        if self.on_gpu:
            # It is on by default, which would make float32 on a recent GPU something else.
            paddle.base.core.set_cublas_switch(spec.precision == "tf32")
            paddle.base.core.set_cudnn_switch(spec.precision == "tf32")
        return Network(spec, self.peers)

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.peers.total(values)

    @property
    def storage(self) -> Storage:
        return Storage(self.on_gpu)

    def peak_device_memory(self) -> int | None:
        return paddle.device.cuda.max_memory_allocated() if self.on_gpu else None


def start(spec: NetworkSpec, process_group: ProcessGroup) -> Session:
    _choose_device(spec)
    # Paddle's handler turns SIGTERM into a crash report, and the loop needs it to save first.
    paddle.disable_signal_handler()
    return Session(Peers(process_group, spec.device), spec.device == "gpu")


def _choose_device(spec: NetworkSpec) -> None:
    if spec.device == "cpu":
        paddle.set_device("cpu")
        return
    if not (paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count()):
        raise CrosstrainError(
            "execution.device: this Paddle sees no GPU; run `crosstrain doctor`, or set "
            "`device: cpu`"
        )
    paddle.set_device("gpu:0")
    capability = paddle.device.cuda.get_device_capability()
    if spec.precision in ("tf32", "mixed_bfloat16") and capability < (8, 0):
        raise CrosstrainError(f"precision: {spec.precision} needs an Ampere GPU or a newer one")
