"""TensorFlow in this process. A step is one `tf.function`, and variables change in place."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from crosstrain.backends import base, operations
from crosstrain.backends.api import NetworkSpec, ProcessGroup, Value
from crosstrain.backends.base import Coefficients, Preferences
from crosstrain.backends.info import Device
from crosstrain.backends.loopback import confining
from crosstrain.backends.program import Values
from crosstrain.backends.tensorflow.kernels import Kernels
from crosstrain.graph.operations import Type
from crosstrain.graph.rewrites.convolutions import Choices
from crosstrain.graph.rewrites.layouts import Layouts
from crosstrain.graph.rewrites.sequences import flat_linear, joined_slices, tokens_read
from crosstrain.study.optimizers import Adam, AdamW, Rmsprop, Sgd

_LAYOUTS = Layouts("NHWC", "HWIO", "IO")


class Backend(base.Backend):
    own_versions = {"tensorflow": tf.__version__, "keras": version("keras")}
    traces = True

    def __init__(self, spec: NetworkSpec, process_group: ProcessGroup) -> None:
        super().__init__(spec, process_group)
        _choose_device(spec)
        self.configure_threads(spec)
        # XLA refuses a max-pool's gradient under determinism, on any device.
        if spec.deterministic and not spec.compiled:
            tf.config.experimental.enable_op_determinism()
        if process_group.world_size > 1:
            # Each process has one device and variables of its own, which equal updates keep equal.
            cluster = tf.train.ClusterSpec({"worker": list(process_group.addresses)})
            resolver = cluster_resolver(spec, cluster, "worker", process_group.rank)
            with confining(process_group):
                self._strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)

    def configure_threads(self, spec: NetworkSpec) -> None:
        is_split = self.preferences(spec).shards > 1
        tf.config.threading.set_intra_op_parallelism_threads(1 if is_split else spec.threads)
        tf.config.threading.set_inter_op_parallelism_threads(spec.threads)

    def operations(self, spec: NetworkSpec) -> Kernels:
        # It is on by default, which would make float32 on a recent GPU something else.
        tf.config.experimental.enable_tensor_float_32_execution(spec.precision == "tf32")
        return Kernels(spec)

    def preferences(self, spec: NetworkSpec) -> Preferences:
        if not spec.is_tuned_on_cpu or spec.compiled:
            return Preferences(_LAYOUTS)
        return Preferences(
            _LAYOUTS,
            Choices(("fourier", "taps"), least_saving=1.4),
            (joined_slices, tokens_read, flat_linear),
            # Parts of a batch on a thread each beat kernels that spread over all threads.
            spec.shards,
            composes_batch_norm=True,
            slow_in_16_bits=("grouped",),
            for_few=Preferences(_LAYOUTS, passes=(tokens_read,)),
        )

    def put(self, values: np.ndarray | Value) -> Value:
        # A constant is made on the host. `identity` copies it to the GPU, if there is one.
        return tf.identity(values) if isinstance(values, np.ndarray) else values

    def device_of(self, value: Value) -> Device:
        place = value.device if isinstance(value, tf.Variable) else value.backing_device
        return "gpu" if tf.DeviceSpec.from_string(place).device_type == "GPU" else "cpu"

    def scalars(self, vector: np.ndarray | Value) -> list[Value]:
        return tf.unstack(vector)

    def variable(self, name: str, values: np.ndarray) -> Value:
        return tf.Variable(values)

    def assign(self, state: Values, name: str, value: Value) -> None:
        state[name].assign(value)

    def differentiate(
        self, function: Callable[[Values], tuple[Value, Any]], variables: Values
    ) -> tuple[Values, Any]:
        # Watching only these keeps the backward pass out of the frozen layers below them.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(variables.values()))
            loss, others = function(variables)
        return tape.gradient(loss, variables), others

    def compile(
        self, function: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        def traced(*arguments: Any) -> Any:
            return self._run(lambda *given: function(state, *given), *arguments)

        specs = tensor_specs(signature, Kernels(spec))
        return tf.function(traced, specs, autograph=False, jit_compile=spec.compiled or None)

    def when(self, condition: Value, change: Callable[[Values], None], state: Values) -> None:
        tf.cond(condition, lambda: change(state), lambda: None)

    def all_reduce(self, value: Value) -> Value:
        return tf.distribute.get_replica_context().all_reduce("SUM", value)

    def total(self, values: np.ndarray) -> np.ndarray:
        return self._run(super().total, values) if self.process_group.world_size > 1 else values

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that may use `all_reduce`."""
        if self.process_group.world_size == 1:
            return function(*arguments)
        return self._strategy.run(function, arguments)

    # Keras's optimizers are not used: its Adam adds epsilon before the bias correction, and its
    # momentum keeps the learning rate inside the velocity.

    def sgd(
        self, spec: NetworkSpec, state: Values, gradients: Values, sgd: Sgd | Rmsprop, rate: Value
    ) -> None:
        for name, gradient in gradients.items():
            weight = state[name].handle
            if sgd.momentum:
                tf.raw_ops.ResourceApplyMomentum(
                    var=weight,
                    accum=state[f"{name}:velocity"].handle,
                    lr=rate,
                    grad=gradient,
                    momentum=tf.constant(sgd.momentum, rate.dtype),
                    use_nesterov=sgd.nesterov,
                )
            else:
                tf.raw_ops.ResourceApplyGradientDescent(var=weight, alpha=rate, delta=gradient)

    def adam(
        self,
        spec: NetworkSpec,
        state: Values,
        gradients: Values,
        adam: Adam | AdamW,
        now: Coefficients,
    ) -> None:
        zero, beta1, beta2 = (tf.constant(x, spec.dtype) for x in (0, adam.beta1, adam.beta2))
        for name, gradient in gradients.items():
            if adam.decay:
                state[name].assign_sub(now.rate * adam.decay * state[name])
            tf.raw_ops.ResourceApplyAdam(
                var=state[name].handle,
                m=state[f"{name}:m"].handle,
                v=state[f"{name}:v"].handle,
                beta1_power=zero,
                beta2_power=zero,
                lr=now.corrected_rate,
                beta1=beta1,
                beta2=beta2,
                epsilon=now.corrected_epsilon,
                grad=gradient,
            )

    def keep_rows(self, values: np.ndarray) -> Callable[[Value], Value]:
        if values.dtype != np.uint8:
            return super().keep_rows(values)
        # A GPU has no kernel that gathers bytes, so they are gathered eight at a time.
        shape, length = values.shape[1:], values[0].size
        padded = np.pad(values.reshape(-1, length), ((0, 0), (0, -length % 8)))
        words = self.put(padded.view(np.int64))

        def gather(index: Value) -> Value:
            pixels = self.ops.cast(tf.bitcast(tf.gather(words, index), tf.uint8), "float")
            return tf.reshape(tf.reshape(pixels, (len(index), -1))[:, :length], (-1, *shape))

        return gather

    def peak_device_memory(self) -> int | None:
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] if self.on_gpu else None

    @contextmanager
    def trace(self, folder: Path, first_step: int) -> Iterator[Callable[[int], None]]:
        with tf.profiler.experimental.Profile(str(folder)), ExitStack() as marker:

            def begin(step: int) -> None:
                marker.close()
                # The viewer's step times and overview come from these marks.
                marker.enter_context(tf.profiler.experimental.Trace("train", step_num=step, _r=1))

            begin(first_step)
            yield begin

    def kernels(self, folder: Path) -> Iterator[base.Span]:
        from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

        spaces = (XSpace.FromString(file.read_bytes()) for file in folder.rglob("*.xplane.pb"))
        planes = (p for each in spaces for p in each.planes if ("GPU" in p.name) == self.on_gpu)
        for plane in planes:
            compiled = {key for key, each in plane.stat_metadata.items() if each.name == "hlo_op"}
            for line in plane.lines:
                for each in line.events:
                    about = plane.event_metadata[each.metadata_id]
                    # An operation on the host is named `node:Type`, and shown as its type.
                    kind = about.display_name
                    is_op = kind and about.name.endswith(f":{kind}") and "Xla" not in kind
                    if self.on_gpu or is_op or any(s.metadata_id in compiled for s in each.stats):
                        start = line.timestamp_ns / 1e9 + each.offset_ps / 1e12
                        yield base.Span(kind or about.name, line.id, start, each.duration_ps / 1e12)


def cluster_resolver(spec: NetworkSpec, cluster: Any, job: str, index: int) -> Any:
    # Unless it is told of a GPU, a strategy takes the CPU.
    gpus = {"GPU": int(spec.device == "gpu")}
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        cluster, task_type=job, task_id=index, num_accelerators=gpus, rpc_layer="grpc"
    )


def tensor_specs(types: Any, ops: operations.Operations) -> Any:
    """The batch's size is left open, so that the last, smaller batch is not traced again."""
    if isinstance(types, Type):
        return tf.TensorSpec([None if n < 0 else n for n in types.shape], ops.dtype(types.dtype))
    if isinstance(types, dict):
        return {name: tensor_specs(each, ops) for name, each in types.items()}
    return [tensor_specs(each, ops) for each in types]


def _choose_device(spec: NetworkSpec) -> None:
    if spec.device == "cpu":
        tf.config.set_visible_devices([], "GPU")
        return
    gpus = tf.config.list_physical_devices("GPU")
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else None
    base.check_gpu("TensorFlow", spec, details and details.get("compute_capability", (0,)))
    tf.config.set_visible_devices(gpus[:1], "GPU")
    tf.config.experimental.set_memory_growth(gpus[0], True)
