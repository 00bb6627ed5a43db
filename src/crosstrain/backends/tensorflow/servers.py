"""Asynchronous training on tf.distribute's parameter servers.

The coordinator traces the same step as any run, with the variables on the servers, and hands each
step to whichever worker is free.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from crosstrain.backends.api import (
    Batch,
    NetworkSpec,
    ProcessGroup,
    State,
    StepResult,
    Update,
    Value,
)
from crosstrain.backends.base import Preferences
from crosstrain.backends.loopback import confining
from crosstrain.backends.lowering import with_loss
from crosstrain.backends.network import GraphNetwork, step_result
from crosstrain.backends.roles import COORDINATOR, ServerRanks
from crosstrain.backends.tensorflow.backend import Backend, cluster_resolver, tensor_specs

# A graph calls Python by a token, which TensorFlow counts out in each process. A worker's first
# is its batch reader, so the coordinator's graph can name that without sending it any data.
_READER_TOKEN = "pyfunc_0"
# A call from another process holds a thread while it waits, and with none left the step hangs.
_WAITING_THREADS = 4


class _ClusterTask(Backend):
    """Any process of the cluster."""

    def __init__(self, spec: NetworkSpec, process_group: ProcessGroup, ranks: ServerRanks) -> None:
        self.computes = process_group.rank in ranks.workers
        super().__init__(spec if self.computes else replace(spec, device="cpu"), ProcessGroup())
        jobs = {"chief": [COORDINATOR], "worker": ranks.workers, "ps": ranks.servers}
        self.cluster = tf.train.ClusterSpec(
            {job: [process_group.addresses[rank] for rank in own] for job, own in jobs.items()}
        )
        graph = with_loss(spec.graph, spec)
        self.batch_specs = {
            name: tensor_specs(graph.types[name], self.ops) for name in graph.inputs
        }

    def configure_threads(self, spec: NetworkSpec) -> None:
        tf.config.threading.set_intra_op_parallelism_threads(spec.threads)
        tf.config.threading.set_inter_op_parallelism_threads(spec.threads + _WAITING_THREADS)

    def preferences(self, spec: NetworkSpec) -> Preferences:
        # Parts of a batch would each fetch the weights.
        return replace(super().preferences(spec), shards=1)


class Server(_ClusterTask):
    """A worker's or a server's process answers the coordinator for as long as this is kept."""

    def __init__(
        self,
        spec: NetworkSpec,
        process_group: ProcessGroup,
        ranks: ServerRanks,
        batch_at: Callable[[int], Batch],
    ) -> None:
        super().__init__(spec, process_group, ranks)
        types = [each.dtype for each in self.batch_specs.values()]

        def read(step: np.ndarray) -> list[np.ndarray]:
            arrays, specs = batch_at(int(step)).fields, self.batch_specs.items()
            return [arrays[name].astype(spec.dtype.name, copy=False) for name, spec in specs]

        with tf.Graph().as_default() as self._reader:
            call = tf.numpy_function(read, [tf.constant(0, tf.int64)], types)[0].op
        assert call.get_attr("token").decode() == _READER_TOKEN
        config = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=spec.threads,
            inter_op_parallelism_threads=spec.threads + _WAITING_THREADS,
            device_count={"GPU": int(self.on_gpu)},
            gpu_options={"allow_growth": True},
        )
        job, own = ("worker", ranks.workers) if self.computes else ("ps", ranks.servers)
        with confining(process_group):
            index = own.index(process_group.rank)
            self._server = tf.distribute.Server(self.cluster, job, index, "grpc", config)


class Coordinator(_ClusterTask):
    def __init__(self, spec: NetworkSpec, process_group: ProcessGroup, ranks: ServerRanks) -> None:
        super().__init__(spec, process_group, ranks)
        resolver = cluster_resolver(spec, self.cluster, "chief", 0)
        with confining(process_group):
            self._strategy = tf.distribute.ParameterServerStrategy(resolver)
        with self._strategy.scope():
            self._anchors = [tf.Variable(0.0) for _ in ranks.servers]
        self._loads, self._servers = [0] * ranks.server_count, dict[str, int]()
        self.network = GraphNetwork(self, spec)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self._strategy)
        self._take_step = tf.function(self._read_and_step, autograph=False)

    def variable(self, name: str, values: np.ndarray) -> Value:
        """Put a tensor on the server that holds least, and its slots beside it, as kernels need.

        The strategy would deal them out in turn, which gives one of two servers nothing but biases.
        """
        emptiest = self._loads.index(min(self._loads))
        server = self._servers.setdefault(State.tensor_of(name), emptiest)
        self._loads[server] += values.size
        with (
            self._strategy.scope(),
            self._strategy.extended.colocate_vars_with(self._anchors[server]),
        ):
            return tf.Variable(values)

    def order(self, step: int, size: int, update: Update) -> Callable[[], StepResult]:
        """Have a worker take a step. It reads the batch, of `size` examples, for itself."""
        arguments = (np.array(step, np.int64), self.network.controls(update, size, [True]))
        figures = self._coordinator.schedule(self._take_step, arguments)
        return lambda: step_result(figures.fetch())

    def _read_and_step(self, step: Value, controls: Value) -> Any:
        specs, network = self.batch_specs, self.network
        types = [spec.dtype for spec in specs.values()]
        read = tf.raw_ops.PyFunc(input=[step], token=_READER_TOKEN, Tout=types)
        shard = {n: tf.ensure_shape(x, specs[n].shape) for n, x in zip(specs, read, strict=True)}
        return self._strategy.run(
            lambda *given: network.step(network.state, *given), ([shard], controls)
        )
