"""Asynchronous training on tf.distribute's parameter servers.

The coordinator traces the same step as any run, with the variables on the servers, and hands each
step to whichever worker is free.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from crosstrain.backends.forward import Value
from crosstrain.backends.loopback import confining
from crosstrain.backends.protocol import Batch, Blueprint, State, StepResult, Team, Update
from crosstrain.backends.roles import COORDINATOR, Order, Roles
from crosstrain.backends.tensorflow import backend
from crosstrain.backends.tensorflow.network import Network
from crosstrain.backends.tensorflow.peers import Peers

# A graph calls Python by a token, which TensorFlow counts out in each process. A worker's first
# is its batch reader, so the coordinator's graph can name that without sending it any data.
_READER_TOKEN = "pyfunc_0"
# A call from another process holds a thread while it waits, and with none left the step hangs.
_WAITING_THREADS = 4


def _cluster(team: Team, roles: Roles) -> Any:
    jobs = {"chief": [COORDINATOR], "worker": roles.workers, "ps": roles.servers}
    return tf.train.ClusterSpec(
        {job: [team.addresses[rank] for rank in ranks] for job, ranks in jobs.items()}
    )


def _configure(blueprint: Blueprint, *, computes: bool) -> None:
    # With this preset kernels use all the threads. Parts of a batch would each fetch the weights.
    device = blueprint.device if computes else "cpu"
    backend.configure(replace(blueprint, preset="stock", device=device))
    tf.config.threading.set_inter_op_parallelism_threads(blueprint.threads + _WAITING_THREADS)
    tf.config.experimental.enable_tensor_float_32_execution(blueprint.precision == "tf32")


def _batch_specs(blueprint: Blueprint) -> list[Any]:
    graph = blueprint.graph
    rows = [(graph.takes, "float32"), ((), "int64"), (graph.gives, "float32")]
    rows += [(node.gives, "uint8") for node in graph.dropouts]
    return [tf.TensorSpec((None, *shape), dtype) for shape, dtype in rows]


@dataclass(frozen=True)
class Serving:
    """A worker's or a server's process answers the coordinator for as long as this is kept."""

    session: backend.Session
    _kept: tuple[Any, ...]


def serve(
    blueprint: Blueprint, team: Team, roles: Roles, batch_at: Callable[[int], Batch]
) -> Serving:
    computes = team.rank in roles.workers
    _configure(blueprint, computes=computes)

    def read(step: np.ndarray) -> list[np.ndarray]:
        batch = batch_at(int(step))
        masks = [batch.masks[node.name] for node in blueprint.graph.dropouts]
        return [batch.inputs, batch.labels.astype(np.int64), batch.targets, *masks]

    with tf.Graph().as_default() as reader:
        types = [spec.dtype for spec in _batch_specs(blueprint)]
        call = tf.numpy_function(read, [tf.constant(0, tf.int64)], types)[0].op
    assert call.get_attr("token").decode() == _READER_TOKEN

    on_gpu = computes and blueprint.device == "gpu"
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=blueprint.threads,
        inter_op_parallelism_threads=blueprint.threads + _WAITING_THREADS,
        device_count={"GPU": int(on_gpu)},
        gpu_options={"allow_growth": True},
    )
    job, ranks = ("worker", roles.workers) if computes else ("ps", roles.servers)
    with confining(team):
        server = tf.distribute.Server(
            _cluster(team, roles), job, ranks.index(team.rank), "grpc", config
        )
    return Serving(backend.Session(Peers(Team()), on_gpu), (reader, server))


class ServedNetwork(Network):
    def __init__(self, blueprint: Blueprint, strategy: Any, servers: int) -> None:
        with strategy.scope():
            with tf.variable_creator_scope(_Balancer(servers)):
                super().__init__(replace(blueprint, threads=1), Peers(Team()))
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
        specs = _batch_specs(self.blueprint)
        read = tf.raw_ops.PyFunc(input=[step], token=_READER_TOKEN, Tout=[s.dtype for s in specs])
        inputs, labels, targets, *masks = map(tf.ensure_shape, read, (s.shape for s in specs))
        names = (node.name for node in self.blueprint.graph.dropouts)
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

    def build(self, blueprint: Blueprint) -> Network:
        return ServedNetwork(blueprint, self.strategy, self.servers)


def coordinate(blueprint: Blueprint, team: Team, roles: Roles) -> Coordination:
    _configure(blueprint, computes=False)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        _cluster(team, roles), task_type="chief", task_id=0, rpc_layer="grpc"
    )
    with confining(team):
        strategy = tf.distribute.ParameterServerStrategy(resolver)
    return Coordination(Peers(Team()), False, strategy, roles.server_count)
