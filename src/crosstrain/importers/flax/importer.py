"""Import a Flax model. `ops.py` has JAX's primitives, and `layers.py` what stays whole."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization

from crosstrain.errors import CrosstrainError
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import calling, modules, original, user_code
from crosstrain.importers.flax import marks, recognising, running
from crosstrain.importers.flax.floats import as_written, in_float64, is_float, is_key, is_recording
from crosstrain.importers.flax.models import model_of
from crosstrain.importers.flax.program import Value
from crosstrain.importers.flax.recording import Recording, record
from crosstrain.importers.flax.translator import Translator
from crosstrain.importers.modules import Generators
from crosstrain.importers.original import INPUT, Pass, PassInputs, Tensor
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer
from crosstrain.models.layers.imported import Called, Imported
from crosstrain.models.weights import Tensors
from crosstrain.study.losses import Loss

_DTYPES = {"float": np.float64, "int": np.int64, "bool": np.bool_}
_ON_THE_DATA = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_IN_AN_ATTRIBUTE = "the model replaces this array as it runs; keep it in an nnx.Variable"


class Original(original.Original):
    # JAX has no global generator.
    generators = Generators(lambda _: None)
    as_tensor = staticmethod(jnp.asarray)
    is_tensor = staticmethod(lambda x: isinstance(x, jax.Array))

    def _make(self, layer: Imported, args: dict[str, Any], seed: int) -> Any:
        assert isinstance(layer, Called)
        recognising.install()
        with as_written():
            self.generators.seed(0)
            maker = modules.named(str(layer.call), afresh=False)
            maker = inspect.getattr_static(maker, "__init__") if isinstance(maker, type) else maker
            if "rngs" in inspect.signature(maker).parameters:
                args = args | {"rngs": nnx.Rngs(seed)}
            self.flax = model_of(modules.call(layer, args, seed, self.generators), seed)
        return self.flax.module

    def _function(self, figure: Loss) -> calling.Function:
        with as_written():
            function = calling.function_of(figure)
        if isinstance(function, nnx.Module) and jax.tree.leaves(nnx.state(function)):
            raise CrosstrainError(
                f"{figure.call} has variables of its own, which would be neither trained nor kept; "
                "give a function of one batch"
            )
        return function

    def call(self, *xs: np.ndarray) -> None:
        with as_written():
            self.results(self._tensors_of(xs), False)
        self.flax.find_variables()

    def _tensors_of(self, xs: Sequence[np.ndarray]) -> list[Any]:
        return list(map(jnp.asarray, xs))

    def results(self, xs: Sequence[Any], training: bool, *given: Any) -> dict[str, Any]:
        if is_recording.value:
            return super().results(xs, training, *given)
        narrow = list(map(_in_32_bits, xs))
        with as_written():
            return super().results(narrow, training, *given)

    def outputs(self, xs: Sequence[Any]) -> dict[str, Any]:
        narrow = list(map(_in_32_bits, xs))
        with as_written():
            return super().outputs(narrow)

    def _forward(self, xs: Sequence[Any], training: bool) -> Any:
        args, named = calling.model_arguments(self._input_spec, xs, self.model.__call__)
        return self.flax(args, named, training)

    def variables(self) -> dict[str, Any]:
        """A variable of integers that no pass changes, or a mask of infinities, is a constant."""
        return {
            name: each
            for name, each in self.flax.variables.items()
            if name in self.counters
            or (
                is_float(x := _array(each))
                and (isinstance(each, nnx.Param) or np.isfinite(x).all())
            )
        }

    def _held(self, names: Collection[str]) -> dict[str, Any]:
        """Unlike `variables`, keep one that a pass has made infinite."""
        return {name: each for name, each in self.flax.variables.items() if name in names}

    def find_counters(self, *xs: np.ndarray) -> Iterable[str]:
        whole = (name for name, x in self.flax.variables.items() if _array(x).dtype.kind in "iub")
        if not (names := set(whole)):
            return ()
        try:
            return sorted(names & self._record(xs, True).written.keys())
        except Exception:  # The trace meets the same error, and reports it with all others.
            return ()

    def as_array(self, value: object) -> np.ndarray | None:
        if isinstance(value, nnx.Variable):
            value = value.get_raw_value()
            value = np.asarray(value) if isinstance(value, float | int) else value
        if isinstance(value, jax.core.Tracer):
            return np.zeros(0)
        if not isinstance(value, jax.Array | np.ndarray):
            return None
        return np.asarray(jax.random.key_data(value) if is_key(value) else value)

    def assign(self, tensor: Any, value: np.ndarray) -> None:
        if isinstance(tensor, nnx.Variable) and not is_key(old := _array(tensor)):
            dtype = self._dtype if is_float(old) and old.dtype.itemsize > 2 else old.dtype
            with jax.enable_x64(True):
                tensor.set_raw_value(jax.device_put(np.asarray(value, dtype)))

    def tensors(self) -> dict[str, Tensor]:
        return {
            name: Tensor(
                np.array(_array(each), np.float32),
                name.rpartition(".")[0],
                is_weight := isinstance(each, nnx.Param),
                not is_weight,
            )
            for name, each in self.stored().items()
        }

    def constants(self) -> Tensors:
        found, stored = dict(self.flax.variables), self.stored()
        for path, module in (self.flax.modules() or {"": self.model}).items():
            own = ((k, x) for k, x in vars(module).items() if isinstance(x, jax.Array | np.ndarray))
            found |= {f"{path}.{key}".lstrip("."): x for key, x in own}
        return {n: np.array(self.as_array(x)) for n, x in found.items() if n not in stored}

    def _record(self, xs: Sequence[Any], training: bool) -> Recording:
        def results(given: Sequence[Any]) -> dict[str, Any]:
            functions = {k: partial(_figure, k, each) for k, each in self.functions.items()}
            return self.results(given, training, functions)

        tensors = {name: _widened(_array(each)) for name, each in self.stored().items()}
        with in_float64():
            return record(self.flax, results, tensors, list(map(_widened, xs)))

    def trace(self, tracer: Tracer, *xs: Symbol) -> dict[str, Any]:
        try:
            types = [Value(x.shape, np.dtype(_DTYPES[tracer.dtype(x)])) for x in xs]
            recording = self._record(types, tracer.training)
        except CrosstrainError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            place = user_code.place_of(user_code.frames_of(error), *recognising.LIBRARIES)
            tracer.refusals.append(
                (DATA_DEPENDENT if isinstance(error, _ON_THE_DATA) else cause, place)
            )
            return {}
        for attribute, _ in recording.attributes:
            if any(map(self.is_tensor, jax.tree.leaves(attribute.before))):
                tracer.refusals.append((_IN_AN_ATTRIBUTE, attribute.name))
        with in_float64():
            return Translator(tracer).read(recording, list(self.stored()), xs)

    def outline(self, xs: Sequence[np.ndarray], training: bool) -> list[object]:
        return [
            (op.name, *(float(x.constant) for x in op.inputs if _is_number(x)))
            for op in self._record(xs, training).program.ops
        ]

    def _run(self, tensors: Tensors, given: PassInputs) -> Pass:
        self._load(tensors)
        with user_code.user_traceback(), in_float64():
            stored, recording = self.stored(), self._record(given.xs, given.training)
            program, results = recording.program, recording.results
            arrays = [
                np.asarray(x, _widened(x).dtype) for x in (*map(_array, stored.values()), *given.xs)
            ]
            named = dict(zip([*stored, INPUT], program.inputs, strict=False))
            names = [name for name, each in stored.items() if isinstance(each, nnx.Param)]
            learning = {
                named[name]: name for name in ([*names, INPUT] if given.to_input else names)
            }
            ends = {results[k]: x for k, x in (given.cotangents or {}).items() if k in results}
            inside = {path: x for path, x in program.module_outputs().items() if is_float(x)}
            program = program._replace(outputs=[*program.outputs, *inside.values()])
            made, gradients = running.run(
                program, arrays, learning, ends, given.draw, self.gradients
            )
            recording.keep(self.flax, made)
        return Pass(
            {label: made[x] for label, x in results.items()},
            {path: made[x] for path, x in inside.items()},
            {learning[x]: gradient for x, gradient in gradients.items()},
        )

    def save(self, tensors: Tensors, stem: Path) -> None:
        self._load(tensors)
        Path(f"{stem}.msgpack").write_bytes(serialization.msgpack_serialize(self.flax.arrays()))


def _figure(label: str, function: Callable[..., Any], *given: Any) -> Any:
    with marks.Scope(label, marks.FIGURE).entered():
        return function(*given)


def _array(variable: Any) -> Any:
    value = variable.get_raw_value()
    return np.asarray(value, type(value)) if isinstance(value, float | int) else value


def _widened(x: Any) -> Value:
    """Give the type that an array has in a recording."""
    wide = {"float32": np.float64, "int32": np.int64}.get(x.dtype.name, x.dtype)
    return Value(x.shape, np.dtype(wide))


def _in_32_bits(x: Any) -> Any:
    return x.astype({"float64": "float32", "int64": "int32"}.get(x.dtype.name, x.dtype))


def _is_number(x: Value) -> bool:
    return x.constant is not None and not x.shape and is_float(x)
