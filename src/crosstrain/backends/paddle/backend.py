"""Paddle in this process. A step runs eagerly, and variables change in place."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from crosstrain.backends import base
from crosstrain.backends.api import FEWEST_EXAMPLES, NetworkSpec, ProcessGroup, Value
from crosstrain.backends.base import Coefficients, Preferences
from crosstrain.backends.info import Device
from crosstrain.backends.loopback import confining
from crosstrain.backends.paddle.kernels import Kernels
from crosstrain.backends.paddle.tuned_ops import TunedOperations
from crosstrain.backends.program import Values
from crosstrain.graph.rewrites.convolutions import DESCRIPTIONS, DIRECT, Choices
from crosstrain.graph.rewrites.layouts import Layouts
from crosstrain.graph.rewrites.sequences import tokens_read
from crosstrain.graph.rewrites.volumes import by_slices
from crosstrain.study.optimizers import Adam, AdamW, Rmsprop, Sgd

_LAYOUTS = Layouts("NCHW", "OIHW", "IO")


class Backend(base.Backend):
    own_versions = {"paddle": paddle.__version__}

    def __init__(self, spec: NetworkSpec, process_group: ProcessGroup) -> None:
        super().__init__(spec, process_group)
        # Named, since the input threads do not inherit the main thread's device.
        self._place = _choose_device(spec)
        # Paddle's handler turns SIGTERM into a crash report, and the loop needs it to save first.
        paddle.disable_signal_handler()
        if process_group.world_size > 1:
            os.environ.update(
                PADDLE_DISTRI_BACKEND="nccl" if self.on_gpu else "gloo",
                PADDLE_MASTER=process_group.addresses[0],
                PADDLE_TRAINER_ID=str(process_group.rank),
                PADDLE_TRAINERS_NUM=str(process_group.world_size),
                PADDLE_CURRENT_ENDPOINT=process_group.addresses[process_group.rank],
                PADDLE_TRAINER_ENDPOINTS=",".join(process_group.addresses),
                FLAGS_selected_gpus="0",
            )
            # Paddle prefers these to its own, and a cluster may have set them for PyTorch.
            for name in ("MASTER_ADDR", "MASTER_PORT"):
                os.environ.pop(name, None)
            with confining(process_group):
                paddle.distributed.init_parallel_env()

    def operations(self, spec: NetworkSpec) -> Kernels:
        if spec.device == "gpu" and paddle.is_compiled_with_cuda():
            # It is on by default, which would make float32 on a recent GPU something else.
            paddle.base.core.set_cublas_switch(spec.precision == "tf32")
            paddle.base.core.set_cudnn_switch(spec.precision == "tf32")
        return TunedOperations(spec) if spec.is_tuned_on_cpu else Kernels(spec)

    def preferences(self, spec: NetworkSpec) -> Preferences:
        if not spec.is_tuned_on_cpu:
            return Preferences(_LAYOUTS)
        # Only its products use several threads, so even a small batch is split as far as it goes.
        most = -(-spec.shard_size(1) // FEWEST_EXAMPLES) if spec.division.is_by_example else 1
        # Its own convolution is slower than each of the methods.
        products = Choices(tuple(DESCRIPTIONS), has_slab_kernels=True)
        passes, direct = (by_slices, tokens_read), () if spec.is_small else DIRECT
        few = Preferences(_LAYOUTS, replace(products, methods=direct), passes)
        shards = min(spec.threads, most)
        return Preferences(_LAYOUTS, products, passes, shards, is_eager=True, for_few=few)

    def put(self, values: np.ndarray | Value) -> Value:
        if isinstance(values, np.ndarray):
            return paddle.Tensor(value=np.asarray(values, order="C"), place=self._place)
        return values

    def fetch(self, value: Value) -> np.ndarray:
        return value.numpy()

    def device_of(self, value: Value) -> Device:
        return "gpu" if value.place.is_gpu_place() else "cpu"

    def view(self, value: Value, values: slice) -> Value:
        return _C_ops.view_slice(_C_ops.reshape(value, [-1]), values.start, values.stop)

    def assign(self, state: Values, name: str, value: Value) -> None:
        _C_ops.assign_out_(value, state[name])

    def differentiate(
        self, function: Callable[[Values], tuple[Value, Any]], variables: Values
    ) -> tuple[Values, Any]:
        leaves = {name: variable.detach() for name, variable in variables.items()}
        for leaf in leaves.values():
            leaf.stop_gradient = False
        loss, others = function(leaves)
        # `paddle.grad` keeps its work in a global, so two threads could not call it at once.
        loss.backward()
        # Paddle would give each a node at its first use, and two threads would race to do that.
        return {name: leaf.grad.detach() for name, leaf in leaves.items()}, others

    def compile(
        self, function: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        # The first argument lists the shards, among which the threads are shared out.
        threads = spec.threads // (len(signature[0]) if signature else 1)
        flags = paddle.base.core.globals()

        def tuned(*arguments: Any) -> Any:
            # Paddle copies a transposed view 27 times slower than it transposes. A user's own
            # model, which may share this process, needs views, and one thread in each kernel.
            flags["FLAGS_use_stride_kernel"] = False
            paddle.base.core.set_num_threads(threads)
            try:
                return function(state, *arguments)
            finally:
                flags["FLAGS_use_stride_kernel"] = True
                paddle.base.core.set_num_threads(1)

        return tuned if spec.is_tuned_on_cpu else super().compile(function, state, spec, signature)

    def all_reduce(self, value: Value) -> Value:
        return _summed(value) if value.stop_gradient else _AllReduce.apply(value)

    # `paddle.optimizer` is not used: it rounds its coefficients to float32, which float64 parity
    # would see, and it keeps its state under names from a global counter.

    def sgd(
        self, spec: NetworkSpec, state: Values, gradients: Values, sgd: Sgd | Rmsprop, rate: Value
    ) -> None:
        lr = self._scalar(rate, spec)
        for name, step in gradients.items():
            if sgd.momentum:
                velocity = state[f"{name}:velocity"].scale_(sgd.momentum).add_(step)
                step = step + velocity * sgd.momentum if sgd.nesterov else velocity
            _C_ops.sgd_(state[name], lr, step, None, False)

    def adam(
        self,
        spec: NetworkSpec,
        state: Values,
        gradients: Values,
        adam: Adam | AdamW,
        now: Coefficients,
    ) -> None:
        lr, *powers = (self._scalar(x, spec) for x in (now.corrected_rate, 0, 0))
        decay = self._scalar(now.rate * adam.decay, spec)
        # Not lazy, the row threshold for that, one precision, fixed powers, and no AMSGrad.
        options = (adam.beta1, adam.beta2, now.corrected_epsilon, False, 1000, False, True, False)
        for name, gradient in gradients.items():
            weight, m, v = (state[name + slot] for slot in ("", ":m", ":v"))
            if adam.decay:
                _C_ops.sgd_(weight, decay, weight, None, False)
            _C_ops.adam_(weight, gradient, lr, m, v, None, *powers, None, None, *options)

    def _scalar(self, value: float, spec: NetworkSpec) -> Value:
        return _C_ops.full([1], value, getattr(paddle, spec.dtype), self._place)

    def peak_device_memory(self) -> int | None:
        return paddle.device.cuda.max_memory_allocated() if self.on_gpu else None

    @contextmanager
    def trace(self, folder: Path, first_step: int) -> Iterator[Callable[[int], None]]:
        export = paddle.profiler.export_chrome_tracing(str(folder), "steps")
        with paddle.profiler.Profiler(on_trace_ready=export) as profiler:
            yield lambda _: profiler.step()

    def kernels(self, folder: Path) -> Iterator[base.Span]:
        return base.chrome_spans(folder, "Kernel" if self.on_gpu else "DygraphKernelLaunch")


def _summed(value: Value) -> Value:
    total = value.detach().clone()
    paddle.distributed.all_reduce(total)
    return total


class _AllReduce(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, value: Value) -> Value:
        return _summed(value)

    backward = forward


def _choose_device(spec: NetworkSpec) -> Any:
    if spec.device == "cpu":
        return paddle.set_device("cpu")
    found = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count()
    base.check_gpu("Paddle", spec, paddle.device.cuda.get_device_capability(0) if found else None)
    return paddle.set_device("gpu:0")
