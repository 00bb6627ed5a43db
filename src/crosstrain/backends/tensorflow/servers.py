"""Asynchronous training on tf.distribute's parameter servers.

The coordinator traces the same step as any run, with the variables on the servers, and hands each
step to whichever worker is free.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from crosstrain.backends.api import Batch, NetworkSpec, ProcessGroup, State, StepResult, Update
from crosstrain.backends.forward import Value
from crosstrain.backends.loopback import confining
from crosstrain.backends.roles import COORDINATOR, Order, ServerRanks
from crosstrain.backends.tensorflow import backend
from crosstrain.backends.tensorflow.network import Network
from crosstrain.backends.tensorflow.peers import Peers

# A graph calls Python by a token, which TensorFlow counts out in each process. A worker's first
# is its batch reader, so the coordinator's graph can name that without sending it any data.
_READER_TOKEN = "pyfunc_0"
# A call from another process holds a thread while it waits, and with none left the step hangs.
_WAITING_THREADS = 4


def _cluster(process_group: ProcessGroup, roles: ServerRanks) -> Any:
    jobs = {"chief": [COORDINATOR], "worker": roles.workers, "ps": roles.servers}
    return tf.train.ClusterSpec(
        {job: [process_group.addresses[rank] for rank in ranks] for job, ranks in jobs.items()}
    )


def _configure(spec: NetworkSpec, *, computes: bool) -> None:
    # With this preset kernels use all the threads. Parts of a batch would each fetch the weights.
    device = spec.device if computes else "cpu"
    backend.configure(replace(spec, preset="stock", device=device))
    tf.config.threading.set_inter_op_parallelism_threads(spec.threads + _WAITING_THREADS)
    tf.config.experimental.enable_tensor_float_32_execution(spec.precision == "tf32")


def _batch_specs(spec: NetworkSpec) -> list[Any]:
    graph = spec.graph
    rows = [(graph.in_shape, "float32"), ((), "int64"), (graph.out_shape, "float32")]
    rows += [(node.out_shape, "uint8") for node in graph.dropouts]
    return [tf.TensorSpec((None, *shape), dtype) for shape, dtype in rows]


@dataclass(frozen=True)
class Serving:
    """A worker's or a server's process answers the coordinator for as long as this is kept."""

    session: backend.Session
    _kept: tuple[Any, ...]


def serve(
    spec: NetworkSpec,
    process_group: ProcessGroup,
    roles: ServerRanks,
    batch_at: Callable[[int], Batch],
) -> Serving:
    computes = process_group.rank in roles.workers
    _configure(spec, computes=computes)

    def read(step: np.ndarray) -> list[np.ndarray]:
        batch = batch_at(int(step))
        masks = [batch.masks[node.name] for node in spec.graph.dropouts]
        return [batch.inputs, batch.labels.astype(np.int64), batch.targets, *masks]

    with tf.Graph().as_default() as reader:
        types = [spec.dtype for spec in _batch_specs(spec)]
        call = tf.numpy_function(read, [tf.constant(0, tf.int64)], types)[0].op
    assert call.get_attr("token").decode() == _READER_TOKEN

    on_gpu = computes and spec.device == "gpu"
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=spec.threads,
        inter_op_parallelism_threads=spec.threads + _WAITING_THREADS,
        device_count={"GPU": int(on_gpu)},
        gpu_options={"allow_growth": True},
    )
    job, ranks = ("worker", roles.workers) if computes else ("ps", roles.servers)
    with confining(process_group):
        server = tf.distribute.Server(
            _cluster(process_group, roles), job, ranks.index(process_group.rank), "grpc", config
        )
    return Serving(backend.Session(Peers(ProcessGroup()), on_gpu), (reader, server))


class ServedNetwork(Network):
    def __init__(self, spec: NetworkSpec, strategy: Any, servers: int) -> None:
        with strategy.scope():
            with tf.variable_creator_scope(_Balancer(servers)):
                super().__init__(replace(spec, threads=1), Peers(ProcessGroup()))
            # An optimizer's kernel needs a tensor and its slots on one device.
            for name, slot in self.optimizers.slots.items():
                weight = self.layers.variables[State.tensor_of(name)]
                with strategy.extended.colocate_vars_with(weight):
                    self.optimizers.slots[name] = tf.Variable(tf.zeros(slot.shape), trainable=False)
        self._strategy = strategy
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        signature = [tf.TensorSpec((), tf.int64), tf.TensorSpec((None, 3)), tf.TensorSpec((2,))]
        self._take_step = tf.function(self._read_and_step, signature, autograph=False)

    def train(self, batch: Batch, update: Update) -> Callable[[], StepResult]:
        assert isinstance(batch, Order)
        coefficients = self.optimizers.coefficients(update).astype(np.float32)
        controls = np.array([update.loss_scale, update.stop], np.float32)
        arguments = (np.int64(batch.step), coefficients, controls)
        figures = self._coordinator.schedule(self._take_step, arguments)

        def result() -> StepResult:
            loss, correct, stop, l2_loss, overflowed = figures.fetch().tolist()
            return StepResult(loss + l2_loss, l2_loss, round(correct), stop > 0, overflowed > 0)

        return result

    def _read_and_step(self, step: Value, coefficients: Value, controls: Value) -> Value:
        specs = _batch_specs(self.spec)
        read = tf.raw_ops.PyFunc(input=[step], token=_READER_TOKEN, Tout=[s.dtype for s in specs])
        inputs, labels, targets, *masks = map(tf.ensure_shape, read, (s.shape for s in specs))
        names = (node.name for node in self.spec.graph.dropouts)
        counts = tf.stack([tf.cast(tf.shape(labels)[0], tf.float32), 1.0])
        feed = (inputs, labels, targets, dict(zip(names, masks, strict=True)), counts)
        return self._strategy.run(self.step, ([feed], coefficients, controls))


class _Balancer:
    """Puts each variable on the server that holds least.

    The strategy would deal them out in turn, which gives one of two servers nothing but biases.
    """

    def __init__(self, servers: int) -> None:
        self._anchors = [tf.Variable(0.0, trainable=False) for _ in range(servers)]
        self._loads = [0] * servers

    def __call__(self, create: Callable[..., Any], **options: Any) -> Any:
        server = self._loads.index(min(self._loads))
        variable = create(**options | {"colocate_with": self._anchors[server]})
        self._loads[server] += variable.shape.num_elements()
        return variable


@dataclass(frozen=True)
class Coordination(backend.Session):
    strategy: Any
    servers: int

    def build(self, spec: NetworkSpec) -> Network:
        return ServedNetwork(spec, self.strategy, self.servers)


def coordinate(spec: NetworkSpec, process_group: ProcessGroup, roles: ServerRanks) -> Coordination:
    _configure(spec, computes=False)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        _cluster(process_group, roles), task_type="chief", task_id=0, rpc_layer="grpc"
    )
    with confining(process_group):
        strategy = tf.distribute.ParameterServerStrategy(resolver)
    return Coordination(Peers(ProcessGroup()), False, strategy, roles.server_count)
