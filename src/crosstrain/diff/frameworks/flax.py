"""Flax, watched by recording a pass and running its operations one at a time."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization, traverse_util
from safetensors.numpy import load_file, save_file

from crosstrain.diff import model
from crosstrain.diff.frameworks.flax_operations import Steps
from crosstrain.diff.frameworks.flax_tape import Tape, Tensor, computed, raw
from crosstrain.diff.tracing.tap import Tap
from crosstrain.diff.tracing.tape import Module
from crosstrain.errors import CrosstrainError
from crosstrain.importers import user_code
from crosstrain.importers.flax import marks, models
from crosstrain.importers.flax.floats import as_written, in_floats, is_float, is_key, is_recording
from crosstrain.importers.flax.importer import Original
from crosstrain.importers.flax.recognising import LIBRARIES
from crosstrain.importers.flax.recording import Recording, record
from crosstrain.wording import listed

_lines: dict[int, str] = {}
"""Where each `nnx` module was made, by its id."""


class Model(model.Model):
    conventions = model.Conventions(
        "Flax", channels_last=True, holds_penalties=False, statistics=("mean", "var")
    )
    original_class, module_class, version = Original, models.Model, flax.__version__
    original: Original

    def remake(self, dtype: str, seed: int) -> None:
        _patch_once()
        if dtype.startswith("mixed"):
            raise CrosstrainError(
                f"--dtype {dtype}: JAX has no autocast; give the layers a `dtype` through --args, "
                "and compare in float32"
            )
        kind, _, number = self.side.device.replace("cuda", "gpu").partition(":")
        try:
            jax.config.update("jax_default_device", jax.devices(kind)[int(number or 0)])
        except (RuntimeError, IndexError):
            raise CrosstrainError(f"--device {self.side.device}: JAX sees no such GPU") from None
        self._recordings: dict[object, Recording] = {}
        super().remake(dtype, seed)

    def prepare(self) -> None:
        own = self.original.flax
        with as_written():
            own(list(map(jnp.asarray, self._xs)), {}, False)
        own.find_variables()
        self._floats = self.original.variables()
        for each in self._floats.values():
            self.original.assign(each, np.asarray(raw(each)))
        self._lines = {path: _lines.get(id(each), "") for path, each in own.modules().items()}

    def root(self) -> Module:
        return Module("", "", type(self.module).__name__)

    def forward(self, module: Any, tensors: Sequence[Any], training: bool) -> Any:
        """`module` is the model's own, or `jax.jit` to compile it."""
        own, variables = self.original.flax, self._floats

        def outputs(xs: Sequence[Any]) -> dict[str, Any]:
            found = model.flattened(own(xs, {}, training))
            return {str(n): y for n, y in enumerate(found) if isinstance(y, jax.Array)}

        if tap := Tap.current:
            # The search for a pairing runs one pass many times.
            if (key := (training, *(x.shape for x in tensors))) not in self._recordings:
                values = {name: raw(each) for name, each in variables.items()}
                with in_floats(self.dtype):
                    self._recordings[key] = record(own, outputs, values, list(map(raw, tensors)))
            return self._replayed(tap, self._recordings[key], [*variables.values(), *tensors])

        def traced(*values: Any) -> list[Any]:
            with own.lent():
                for each, value in zip(variables.values(), values, strict=False):
                    each.set_raw_value(value)
                ys = outputs(values[len(variables) :])
                return [*map(raw, variables.values()), *ys.values()]

        def pure(*values: Any) -> list[Any]:
            # Kernels must be compiled outside a recording, which widens their integers.
            with in_floats(self.dtype), is_recording(True):
                closed = jax.make_jaxpr(traced)(*values)
            return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *values)

        made = computed(
            pure if module is self.module else module(pure), *variables.values(), *tensors
        )
        for each, value in zip(variables.values(), made, strict=False):
            each.set_raw_value(value.value)
        return made[len(variables) :]

    def _replayed(self, tap: Tap, recording: Recording, given: list[Any]) -> list[Any]:
        def described(scope: marks.Scope) -> Module:
            line, is_builtin = self._lines.get(scope.path, ""), scope.package.startswith("flax.")
            return Module(scope.path, scope.path, scope.kind, line, None, is_builtin)

        program = recording.program
        ys = program.run(*given, step=Steps(tap, described))
        made = dict(zip(program.outputs, ys, strict=True))
        for name, value in recording.written.items():
            if is_float(value):
                self.original.flax.variables[name].set_raw_value(raw(made[value]))
        results = (made[each] for each in recording.results.values())
        return [y if self.is_tensor(y) else Tensor(y) for y in results]

    def watched(self) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def differentiating(self, is_on: bool) -> Iterator[model.Backward]:
        def backward(*given: Sequence[Any]) -> Any:
            with in_floats("float64") if self.dtype == "float64" else nullcontext():
                return [None if x is None else self.array(x) for x in tape.gradients(*given)]

        weights = (x for x in self._floats.values() if isinstance(x, nnx.Param))
        tape, earlier = Tape(weights), Tape.current
        Tape.current = tape if is_on else None
        try:
            yield backward
        finally:
            Tape.current = earlier

    def children(self, module: Any) -> list[tuple[Module, Any]]:
        """A part of a Flax model cannot be called alone."""
        return []

    def compiled(self, module: Any) -> Callable[..., Any]:
        return jax.jit

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, Tensor | nnx.Variable)

    def dtype_of(self, tensor: Any) -> str:
        return raw(tensor).dtype.name

    def array(self, tensor: Any) -> np.ndarray:
        value = raw(tensor)
        values = np.asarray(jax.random.key_data(value) if is_key(value) else value)
        if values.dtype.kind == "c":
            return np.stack([values.real, values.imag], -1)
        return values.astype(np.float32) if values.dtype.name.endswith("float16") else values

    def tensor(self, values: np.ndarray, dtype: str) -> Any:
        is_narrowed = dtype == "int64" and self.dtype != "float64"
        return Tensor(jax.device_put(np.array(values, "int32" if is_narrowed else dtype)))

    def leaf(self, values: np.ndarray, dtype: str) -> Any:
        tensor = self.tensor(values, dtype)
        if Tape.current:
            Tape.current.watched[id(tensor)] = tensor
        return tensor

    def copy(self, tensor: Any) -> Any:
        return computed(lambda x: [x], tensor)[0]

    def widened(self, argument: Any) -> Any:
        """A pass is recorded with every float32 already widened."""
        return argument

    def has_gradient(self, tensor: Any) -> bool:
        """JAX stops gradients only through a function."""
        return False

    def assign(self, variable: Any, values: np.ndarray) -> None:
        variable.set_raw_value(self.tensor(values, self.dtype_of(variable)).value)

    def read_weights(self, file: Path) -> None:
        variables = self._floats
        if file.suffix == ".safetensors":
            stored = load_file(file)
        else:
            tree = traverse_util.flatten_dict(serialization.msgpack_restore(file.read_bytes()))
            flat = {".".join(map(str, path)): x for path, x in tree.items()}
            own = traverse_util.flatten_dict(self.original.flax.state(), sep=".")
            paths = {id(x): path for path, x in own.items()}
            # A linen model's file may hold all its collections, or just `params`.
            stored = flat | {
                n: flat[paths[id(x)]] for n, x in variables.items() if paths[id(x)] in flat
            }
        if absent := [n for n, x in variables.items() if np.shape(stored.get(n, [])) != x.shape]:
            raise ValueError(f"it lacks {listed(absent)}, in the shapes that the model has")
        for name, each in variables.items():
            self.assign(each, stored[name])

    def write_weights(self, file: Path) -> None:
        if file.suffix == ".safetensors":
            save_file({n: self.array(x) for n, x in self._floats.items()}, file)
        else:
            file.write_bytes(serialization.msgpack_serialize(self.original.flax.arrays()))


@cache
def _patch_once() -> None:
    # The tap makes float64 tensors, whatever type the model runs in.
    jax.config.update("jax_enable_x64", True)
    maker = type(nnx.Module)
    real = maker.__call__

    def make(kind: type, *args: Any, **kwargs: Any) -> Any:
        module, stack = real(kind, *args, **kwargs), traceback.walk_stack(sys._getframe())
        frames = [(frame.f_code.co_filename, line) for frame, line in stack]
        _lines[id(module)] = user_code.place_of(frames[::-1], *LIBRARIES)
        return module

    maker.__call__ = make
