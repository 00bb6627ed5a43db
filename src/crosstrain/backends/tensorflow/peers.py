"""Sums over a run's workers, through tf.distribute."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from crosstrain.backends.api import ProcessGroup
from crosstrain.backends.forward import Value
from crosstrain.backends.loopback import confining


class Peers:
    """Each process has one device and variables of its own, which equal updates keep equal."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self.size = process_group.size
        if self.size > 1:
            resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
                tf.train.ClusterSpec({"worker": list(process_group.addresses)}),
                task_type="worker",
                task_id=process_group.rank,
                rpc_layer="grpc",
            )
            with confining(process_group):
                self._strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that may use `sum`."""
        return function(*arguments) if self.size == 1 else self._strategy.run(function, arguments)

    def sum(self, values: list[Value]) -> list[Value]:
        """Differentiable."""
        if self.size == 1:
            return values
        # One message for all of them, since each has a cost of its own.
        joined = tf.concat([tf.reshape(value, [-1]) for value in values], 0)
        joined = tf.distribute.get_replica_context().all_reduce("SUM", joined)
        pieces = tf.split(joined, [value.shape.num_elements() for value in values])
        return [tf.reshape(piece, value.shape) for piece, value in zip(pieces, values, strict=True)]

    def total(self, values: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return values
        return self.run(lambda x: self.sum([x])[0], tf.constant(values)).numpy()
