"""PyTorch in this process. A step is eager or a CUDA graph, and variables change in place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from crosstrain.backends import base
from crosstrain.backends.api import AVERAGE, NetworkSpec, ProcessGroup, Value
from crosstrain.backends.base import Coefficients, Preferences
from crosstrain.backends.info import Device
from crosstrain.backends.loopback import confining
from crosstrain.backends.program import Program, Values
from crosstrain.backends.torch.cuda_graphs import CudaGraphs
from crosstrain.backends.torch.kernels import Kernels
from crosstrain.graph.rewrites.convolutions import Choices
from crosstrain.graph.rewrites.layouts import Layouts
from crosstrain.graph.rewrites.sequences import joined_slices, tokens_read
from crosstrain.study.optimizers import Adam, AdamW, Rmsprop, Sgd

_LAYOUTS = Layouts("NCHW", "OIHW", "OI")


class Backend(base.Backend):
    own_versions = {"torch": str(torch.__version__)}

    def __init__(self, spec: NetworkSpec, process_group: ProcessGroup) -> None:
        if spec.device == "gpu":
            found = torch.cuda.is_available()
            base.check_gpu("PyTorch", spec, torch.cuda.get_device_capability() if found else None)
        super().__init__(spec, process_group)
        self._device = torch.device("cuda:0" if self.on_gpu else "cpu")
        # A module's `.grad` outlives its step too. If nothing did, glibc would hand the whole heap
        # back after each step, and the next would spend a tenth of its time faulting it in.
        self._keeps_gradients = spec.preset == "stock" and not self.on_gpu
        self._last_gradients: tuple[Value, ...] = ()
        # Each network's compiled steps hold its graphs, which go when it does.
        self._graphs: WeakValueDictionary[int, CudaGraphs] = WeakValueDictionary()
        torch.set_num_threads(spec.threads)
        if self.on_gpu:
            torch.use_deterministic_algorithms(spec.deterministic)
            # That mode would also fill every new tensor, which only finds faults in kernels.
            torch.utils.deterministic.fill_uninitialized_memory = False
            torch.backends.cudnn.benchmark = spec.preset == "tuned" and not spec.deterministic
        if process_group.world_size > 1:
            with confining(process_group):
                torch.distributed.init_process_group(
                    "nccl" if self.on_gpu else "gloo",
                    f"tcp://{process_group.addresses[0]}",
                    world_size=process_group.world_size,
                    rank=process_group.rank,
                )

    def operations(self, spec: NetworkSpec) -> Kernels:
        # cuDNN's is on by default, which would make float32 on a recent GPU something else.
        allowed = spec.precision == "tf32"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed
        return Kernels(spec)

    def preferences(self, spec: NetworkSpec) -> Preferences:
        if spec.preset == "stock":
            return Preferences(_LAYOUTS)
        notes = ["channels last", "fused Adam"]
        if self._replays(spec):
            notes.append("each step replayed as a CUDA graph")
        wants = Preferences(Layouts("NHWC", "OHWI", "OI"), notes=tuple(notes))
        if self.on_gpu or spec.compiled:
            return wants
        # oneDNN's kernels are hard to beat, and twice as quick again in 16 bits.
        products = Choices(("fourier", "taps", "pools"), 1.4, least_saving_over_taps=1.4)
        products = Choices(("fourier", "pools"), 2.8) if spec.is_mixed else products
        few = Preferences(_LAYOUTS, passes=(tokens_read,), pools_first=False)
        passes = joined_slices, tokens_read
        wants = replace(wants, convolutions=products, passes=passes, for_few=few)
        return replace(wants, slow_in_16_bits=("attention", "grouped"))

    def put(self, values: np.ndarray | Value) -> Value:
        if not isinstance(values, np.ndarray):
            return values
        tensor = torch.from_numpy(np.require(values, requirements=("C", "W")))
        # From pinned memory a copy waits for no kernel that is ahead of it.
        is_small = self.on_gpu and values.nbytes < 2**26
        return (tensor.pin_memory() if is_small else tensor).to(self._device, non_blocking=is_small)

    def fetch(self, value: Value) -> np.ndarray:
        return value.numpy(force=True)

    def fetch_later(self, value: Value) -> Callable[[], np.ndarray]:
        if not self.on_gpu:
            return super().fetch_later(value)
        # A later copy would also wait for the steps that were launched meanwhile.
        copy, copied = value.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        return lambda: (copied.synchronize(), copy.numpy())[1]

    def device_of(self, value: Value) -> Device:
        return "gpu" if value.is_cuda else "cpu"

    def scalars(self, vector: np.ndarray | Value) -> list[Value]:
        return vector.tolist() if isinstance(vector, np.ndarray) else list(vector.unbind())

    def assign(self, state: Values, name: str, value: Value) -> None:
        state[name].copy_(value)

    def differentiate(
        self, function: Callable[[Values], tuple[Value, Any]], variables: Values
    ) -> tuple[Values, Any]:
        leaves = {name: variable.detach().requires_grad_() for name, variable in variables.items()}
        loss, others = function(leaves)
        self._last_gradients = ()
        gradients = torch.autograd.grad(loss, list(leaves.values()))
        if self._keeps_gradients:
            self._last_gradients = gradients
        return dict(zip(leaves, gradients, strict=True)), others

    def compile_forward(self, program: Program, spec: NetworkSpec) -> Callable[..., Any]:
        if not spec.compiled:
            return program
        # Past this many shapes and networks, it would go on without compiling and not say so.
        torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit
        return torch.compile(program.__call__, dynamic=False)

    def compile_step(
        self, step: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        if not self._replays(spec):
            return self.compile(step, state, spec, signature)
        graphs = self._graphs_of(spec)

        def replay(shards: list[Values], controls: np.ndarray) -> Value:
            def launch(*values: Value) -> Value:
                return step(state, [dict(zip(shards[0], values, strict=False))], values[-1])

            given = [self.put(value) for value in (*shards[0].values(), controls)]
            return graphs.run((step, len(given[0])), launch, given, state)

        return replay

    def compile_reading(
        self, function: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        bound = self.compile(function, state, spec, signature)
        return partial(self._graphs_of(spec).making_room, bound) if self._replays(spec) else bound

    def _graphs_of(self, spec: NetworkSpec) -> CudaGraphs:
        return self._graphs.setdefault(id(spec), CudaGraphs())

    def _replays(self, spec: NetworkSpec) -> bool:
        """A graph cannot decide to skip a float16 update, and is not used across workers."""
        is_plain = spec.precision not in ("mixed_float16", "float64")
        is_alone = self.process_group.world_size == 1
        return self.on_gpu and spec.preset == "tuned" and is_plain and is_alone

    def all_reduce(self, value: Value) -> Value:
        return _AllReduce.apply(value)

    def sgd(
        self, spec: NetworkSpec, state: Values, gradients: Values, sgd: Sgd | Rmsprop, rate: Value
    ) -> None:
        steps = list(gradients.values())
        if sgd.momentum:
            velocities = [state[f"{name}:velocity"] for name in gradients]
            torch._foreach_mul_(velocities, sgd.momentum)
            torch._foreach_add_(velocities, steps)
            if sgd.nesterov:
                steps = torch._foreach_add(steps, velocities, alpha=sgd.momentum)
            else:
                steps = velocities
        torch._foreach_sub_([state[name] for name in gradients], torch._foreach_mul(steps, rate))

    def rms_scaled(self, state: Values, gradients: Values, rmsprop: Rmsprop) -> Values:
        steps, vs = list(gradients.values()), [state[f"{name}:v"] for name in gradients]
        torch._foreach_mul_(vs, rmsprop.rho)
        torch._foreach_addcmul_(vs, steps, steps, 1 - rmsprop.rho)
        roots = torch._foreach_sqrt(vs)
        torch._foreach_add_(roots, rmsprop.epsilon)
        return dict(zip(gradients, torch._foreach_div(steps, roots), strict=True))

    def average(self, spec: NetworkSpec, state: Values) -> None:
        if names := spec.averaged:
            means, tensors = ([state[name + slot] for name in names] for slot in (AVERAGE, ""))
            torch._foreach_lerp_(means, tensors, 1 - (spec.ema or 0))

    def adam(
        self,
        spec: NetworkSpec,
        state: Values,
        gradients: Values,
        adam: Adam | AdamW,
        now: Coefficients,
    ) -> None:
        weights, ms, vs = ([state[name + slot] for name in gradients] for slot in ("", ":m", ":v"))
        steps = [gradient.contiguous() for gradient in gradients.values()]
        if spec.preset == "tuned":
            number = torch.as_tensor(now.number, dtype=torch.float32, device=self._device)
            options = {"beta1": adam.beta1, "beta2": adam.beta2, "eps": adam.epsilon}
            options |= {"weight_decay": adam.decay, "amsgrad": False, "maximize": False}
            numbers = [number] * len(weights)
            torch._fused_adamw_(weights, steps, ms, vs, [], numbers, lr=now.rate, **options)
            return
        # These are the calls that `torch.optim.AdamW` makes by default on a GPU.
        if adam.decay:
            torch._foreach_mul_(weights, 1 - now.rate * adam.decay)
        torch._foreach_lerp_(ms, steps, 1 - adam.beta1)
        torch._foreach_mul_(vs, adam.beta2)
        torch._foreach_addcmul_(vs, steps, steps, 1 - adam.beta2)
        roots = torch._foreach_sqrt(vs)
        torch._foreach_add_(roots, now.corrected_epsilon)
        torch._foreach_addcdiv_(weights, ms, roots, -now.corrected_rate)

    def peak_device_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.on_gpu else None

    @contextmanager
    def trace(self, folder: Path, first_step: int) -> Iterator[Callable[[int], None]]:
        with torch.profiler.profile() as profiler:
            yield lambda _: profiler.step()
        profiler.export_chrome_trace(str(folder / "steps.pt.trace.json"))

    def kernels(self, folder: Path) -> Iterator[base.Span]:
        if self.on_gpu:
            return base.chrome_spans(folder, "kernel")
        return (s for s in base.chrome_spans(folder, "cpu_op") if s.name.startswith("aten::"))


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Value) -> Value:
        total = value.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    backward = forward
