"""JAX in this process. A step is one `jax.jit`, which takes the state and returns a new one."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from crosstrain.backends import base
from crosstrain.backends.api import NetworkSpec, ProcessGroup, Value
from crosstrain.backends.base import Preferences
from crosstrain.backends.info import COMPILED_VARIABLE, Device
from crosstrain.backends.jax.at_once import at_once
from crosstrain.backends.jax.kernels import Kernels
from crosstrain.backends.loopback import confining
from crosstrain.backends.program import Values
from crosstrain.graph.rewrites.convolutions import DESCRIPTIONS, DIRECT, Choices
from crosstrain.graph.rewrites.layouts import Layouts
from crosstrain.graph.rewrites.sequences import flat_linear, tokens_read
from crosstrain.graph.rewrites.volumes import by_slices

_LAYOUTS = Layouts("NHWC", "HWIO", "IO")
_WORKERS = "workers"


class Backend(base.Backend):
    own_versions = {"jax": jax.__version__, "jaxlib": version("jaxlib")}
    traces = True

    def __init__(self, spec: NetworkSpec, process_group: ProcessGroup) -> None:
        # Parity and the workers' scores need float64. Every array here is given its type.
        jax.config.update("jax_enable_x64", True)
        if process_group.world_size > 1:
            _connect(process_group)
        elif spec.device == "cpu":
            # On a GPU, compiling chooses kernels by timing, which is a part of each launch's luck.
            _share_compiled_steps()
        self._device = jax.local_devices()[0]
        if spec.device == "gpu":
            capability = getattr(self._device, "compute_capability", None)
            base.check_gpu("JAX", spec, capability and tuple(map(int, capability.split("."))))
        super().__init__(spec, process_group)

    def operations(self, spec: NetworkSpec) -> Kernels:
        return Kernels(spec)

    def preferences(self, spec: NetworkSpec) -> Preferences:
        # Workers must compile the same program, or XLA could order its collectives differently.
        wants = Preferences(_LAYOUTS, needs_even_shares=True)
        if not spec.is_tuned_on_cpu:
            return wants
        # XLA's own convolutions are slow on a CPU, and have no 16-bit kernels.
        products = Choices(tuple(method for method in DESCRIPTIONS if method != "patches"))
        direct = Choices(() if spec.is_small else DIRECT, most_patches=64)
        few = Preferences(_LAYOUTS, direct, (by_slices, tokens_read))
        passes = by_slices, tokens_read, flat_linear
        return replace(wants, convolutions=products, passes=passes, for_few=few)

    def put(self, values: np.ndarray | Value) -> Value:
        return jax.device_put(values) if isinstance(values, np.ndarray) else values

    def fetch_later(self, value: Value) -> Callable[[], np.ndarray]:
        value.copy_to_host_async()
        return super().fetch_later(value)

    def device_of(self, value: Value) -> Device:
        return "cpu" if value.device.platform == "cpu" else "gpu"

    def scalars(self, vector: np.ndarray | Value) -> list[Value]:
        return list(vector)

    def assign(self, state: Values, name: str, value: Value) -> None:
        state[name] = value

    def differentiate(
        self, function: Callable[[Values], tuple[Value, Any]], variables: Values
    ) -> tuple[Values, Any]:
        return jax.grad(function, has_aux=True)(variables)

    def at_once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return at_once(function, *arguments)

    def compile(
        self, function: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        return _rebinding(jax.jit(partial(_pure, function), donate_argnums=0), state)

    def compile_step(
        self, step: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        if self.process_group.world_size == 1:
            return self.compile(step, state, spec, signature)
        return _rebinding(self._across_workers(partial(_pure, step)), state)

    def compile_reading(
        self, function: Callable[..., Any], state: Values, spec: NetworkSpec, signature: list[Any]
    ) -> Callable[..., Any]:
        return partial(jax.jit(function), state)

    def when(self, condition: Value, change: Callable[[Values], None], state: Values) -> None:
        changed = dict(state)
        change(changed)
        state.update({name: jnp.where(condition, changed[name], state[name]) for name in state})

    def all_reduce(self, value: Value) -> Value:
        return jax.lax.psum(value, _WORKERS)

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.fetch(self._total(values)) if self.process_group.world_size > 1 else values

    @cached_property
    def _total(self) -> Callable[..., Any]:
        return self._across_workers(self.all_reduce)

    def _across_workers(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Each worker passes its own arrays, and gets its own back."""
        mesh, whole = Mesh(jax.devices(), _WORKERS), PartitionSpec()
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
        compiled, sharding = jax.jit(mapped), NamedSharding(mesh, whole)

        def joined(values: Value) -> Value:
            own = jax.device_put(values, self._device)
            return jax.make_array_from_single_device_arrays(own.shape, sharding, [own])

        def call(*arguments: Any) -> Any:
            results = compiled(*jax.tree.map(joined, arguments))
            return jax.tree.map(lambda each: each.addressable_data(0), results)

        return call

    def peak_device_memory(self) -> int | None:
        return self._device.memory_stats()["peak_bytes_in_use"] if self.on_gpu else None

    @contextmanager
    def trace(self, folder: Path, first_step: int) -> Iterator[Callable[[int], None]]:
        with jax.profiler.trace(folder):
            yield lambda _: None

    def kernels(self, folder: Path) -> Iterator[base.Span]:
        """A fusion's name may not say what it computes, but the compiled step's text does."""
        spans = list(self._spans(folder))
        executables = self._device.client.live_executables()
        programs = (_fusions(m.to_string()) for each in executables for m in each.hlo_modules())
        names = {span.name for span in spans}
        inside = max(programs, key=lambda each: len(names & each.keys()) - len(each.keys() - names))
        return (span._replace(name=f"{span.name} {inside.get(span.name, '')}") for span in spans)

    def _spans(self, folder: Path) -> Iterator[base.Span]:
        for file in folder.rglob("*.xplane.pb"):
            for plane in jax.profiler.ProfileData.from_file(str(file)).planes:
                for line in plane.lines if ("GPU" in plane.name) == self.on_gpu else ():
                    for each in line.events:
                        if name := dict(each.stats).get("hlo_op"):
                            times = each.start_ns / 1e9, each.duration_ns / 1e9
                            yield base.Span(name, line.name, *times)


def _fusions(hlo: str) -> dict[str, str]:
    """Name the convolutions, products and pools in each fusion of a compiled program."""
    bodies = dict(re.findall(r"(?ms)^%?([\w.-]+) [^\n]*\{$(.*?)^\}", hlo))
    heavy = re.compile(r" (convolution|dot|reduce-window)\(")
    calls = re.findall(r"%?([\w.-]+) = .* fusion\(.*calls=%?([\w.-]+)", hlo)
    return {name: " ".join(heavy.findall(bodies.get(body, ""))) for name, body in calls}


def _pure(function: Callable[..., Any], state: Values, *arguments: Any) -> tuple[Values, Any]:
    state = dict(state)
    return state, function(state, *arguments)


def _rebinding(pure: Callable[..., Any], state: Values) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        changed, result = pure(state, *arguments)
        state.update(changed)
        return result

    return call


def _share_compiled_steps() -> None:
    if (folder := os.environ.get(COMPILED_VARIABLE)) and not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _connect(process_group: ProcessGroup) -> None:
    # JAX has no setting for the address that Gloo listens on, which would be the machine's name.
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_cpu_client() -> Any:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=host))

    host = process_group.addresses[process_group.rank].rpartition(":")[0]
    xla_bridge.register_backend_factory("cpu", make_cpu_client, priority=0, fail_quietly=False)
    # The service would take SIGTERM, and the loop needs that to save first.
    jax.config.update("jax_enable_preemption_service", False)
    with confining(process_group):
        jax.distributed.initialize(
            process_group.addresses[0],
            process_group.world_size,
            process_group.rank,
            local_device_ids=[0],
            cluster_detection_method="deactivate",
        )
