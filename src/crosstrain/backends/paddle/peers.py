"""Sums over a run's workers, through Paddle's collectives."""

import os
from typing import Any

import numpy as np
import paddle

from crosstrain.backends.api import ProcessGroup
from crosstrain.backends.forward import Value
from crosstrain.backends.info import Device
from crosstrain.backends.loopback import confining


class Peers:
    def __init__(self, process_group: ProcessGroup, device: Device) -> None:
        self.size = process_group.size
        if self.size > 1:
            os.environ.update(
                PADDLE_DISTRI_BACKEND="gloo" if device == "cpu" else "nccl",
                PADDLE_MASTER=process_group.addresses[0],
                PADDLE_TRAINER_ID=str(process_group.rank),
                PADDLE_TRAINERS_NUM=str(process_group.size),
                PADDLE_CURRENT_ENDPOINT=process_group.addresses[process_group.rank],
                PADDLE_TRAINER_ENDPOINTS=",".join(process_group.addresses),
                FLAGS_selected_gpus="0",
            )
            # Paddle prefers these to its own, and a cluster may have set them for PyTorch.
            for name in ("MASTER_ADDR", "MASTER_PORT"):
                os.environ.pop(name, None)
            with confining(process_group):
                paddle.distributed.init_parallel_env()

    def sum(self, values: list[Value]) -> list[Value]:
        if self.size == 1:
            return values
        # One message for all of them, since each has a cost of its own.
        joined = paddle.concat([value.detach().reshape([-1]) for value in values])
        paddle.distributed.all_reduce(joined)
        pieces = paddle.split(joined, [int(np.prod(value.shape)) for value in values])
        return [piece.reshape(value.shape) for piece, value in zip(pieces, values, strict=True)]

    def total(self, values: np.ndarray) -> np.ndarray:
        return values if self.size == 1 else self.sum([paddle.to_tensor(values)])[0].numpy()


class DifferentiableSum(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, value: Value, peers: Peers) -> Value:
        context.peers = peers
        return peers.sum([value])[0]

    @staticmethod
    def backward(context: Any, gradient: Value) -> Value:
        return context.peers.sum([gradient])[0]
