"""Import a Paddle model, through its static program. `ops.py` has the operators."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.errors import CrosstrainError
from crosstrain.graph import draws
from crosstrain.graph.operations import DType, Shape
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import modules, original, user_code
from crosstrain.importers.input_spec import InputSpec
from crosstrain.importers.modules import Generators
from crosstrain.importers.original import INPUT, Draws, Pass, Tensor
from crosstrain.importers.paddle.float32_sections import noting_float32_sections
from crosstrain.importers.paddle.ops import CONSTANTS, OPERATORS
from crosstrain.importers.proof.gradients import GradientWatch
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer
from crosstrain.models.layers.imported import Called, Imported
from crosstrain.models.weights import Tensors


class Original(original.Original):
    # Pickled, since a state's text holds an address in memory.
    generators = Generators(paddle.seed, lambda: pickle.dumps(paddle.get_rng_state("cpu")))

    def __init__(
        self, layer: Imported, args: dict[str, Any], input_spec: InputSpec, seed: int, exact: bool
    ) -> None:
        assert isinstance(layer, Called)
        warnings.filterwarnings("ignore", "When training, we now always track global mean")
        self._dtype = "float64" if exact else "float32"
        self.gradients = GradientWatch(self.as_array)
        with self._watching_hooks() if exact else nullcontext():
            self.model = modules.call(layer, args, seed, self.generators)
        if not isinstance(self.model, paddle.nn.Layer):
            raise CrosstrainError(f"call: it returned {type(self.model).__name__}, not a Layer")
        if exact:
            frozen = [each.stop_gradient for each in self.stored().values()]
            self.model.to(dtype="float64")
            for each, is_frozen in zip(self.stored().values(), frozen, strict=True):
                each.stop_gradient = is_frozen

    def call(self, *xs: np.ndarray) -> None:
        self.model.eval()
        with _in_floats(self._dtype):
            chosen_output(self.model(*self._tensors_of(xs)))

    def variables(self) -> dict[str, Value]:
        buffers = {n: each for n, each in self.model.named_buffers() if each.is_floating_point()}
        return dict(self.model.named_parameters()) | buffers

    def as_array(self, value: object) -> np.ndarray | None:
        if not isinstance(value, paddle.Tensor):
            return None
        return value.numpy() if value._is_initialized() else np.zeros(0)

    def fill(self, tensor: Value, value: float) -> None:
        tensor.set_value(np.full(tensor.shape, value).astype(tensor.numpy().dtype))

    def tensors(self) -> dict[str, Tensor]:
        return {
            name: Tensor(
                each.numpy().astype(np.float32),
                name.rpartition(".")[0],
                not each.stop_gradient,
                name.endswith(("._mean", "._variance")) or not hasattr(each, "trainable"),
                # Paddle adds its coefficient times the weight to the gradient.
                getattr(getattr(each, "regularizer", None), "_coeff", 0.0) / 2,
            )
            for name, each in self.stored().items()
        }

    def trace(self, tracer: Tracer, *xs: Symbol) -> Any:
        model, outputs = self.model, dict[str, Value]()
        tracer.refusals += _unsupported_settings(model)
        names, owners = {each.name: name for name, each in self.stored().items()}, _Modules(model)
        _keep_outputs(model, outputs)
        given = {f"argument{number}": x for number, x in enumerate(xs)}
        try:
            with noting_float32_sections() as in_float32:
                program = self._program([x.shape for x in xs], tracer.dtype(xs[0]), tracer.training)
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2].strip()
            tracer.refusals.append((cause, _place(str(error))))
            return None
        values = paddle.autograd.backward_utils.ValueDict()
        for op in program.main_program.global_block().ops:
            # A branch has no place of its own, but its condition has.
            is_branch = op.name() in ("pd_op.if", "pd_op.while")
            made = op.operand_source(0).get_defining_op() if is_branch else op
            place = _place("\n".join(made.callstack if made.has_attr("op_callstack") else ()))
            tracer.enter(op.name().partition(".")[2], owners.of(op), place)
            inputs = [values[each] if each.initialized() else None for each in op.operands_source()]
            try:
                with tracer.tagging("float32", in_float32.get(op.id(), False)):
                    results = _results(tracer, op, inputs, given, names)
            except Unsupported as error:
                shapes = (
                    tuple(y.shape) if y.is_dense_tensor_type() else ()
                    for y in op.results()
                    if y.initialized()
                )
                results = tracer.refuse(op.name().partition(".")[2], error, place, shapes)
            several = results if isinstance(results, list) else [results]
            for each, result in zip(op.results(), several, strict=False):
                values[each] = result
        found = {name: values[each] for name, each in outputs.items() if each in values}
        tracer.modules = {name: each for name, each in found.items() if isinstance(each, Symbol)}
        return values[paddle.utils.flatten(program.outputs)[0]]

    def outline(self, xs: Sequence[np.ndarray], training: bool) -> list[object]:
        kind: DType = "float" if xs[0].dtype.kind == "f" else "int"
        # The operations live only as long as their program.
        program = self._program([x.shape for x in xs], kind, training)
        ops = program.main_program.global_block().ops
        return [(e.name(), *(x for x in e.attrs().values() if isinstance(x, float))) for e in ops]

    def _run(
        self,
        tensors: Tensors,
        xs: Sequence[np.ndarray],
        cotangent: np.ndarray | None,
        draw: Draws | None,
        to_input: bool,
    ) -> Pass:
        self.model.train() if draw else self.model.eval()
        self._load(tensors)
        source, *mask = self._tensors_of(xs)
        source.stop_gradient, outputs = not to_input, dict[str, Value]()
        with user_code.showing_their_traceback(), ExitStack() as stack:
            for hook in _keep_outputs(self.model, outputs):
                stack.callback(hook.remove)
            for context in (_in_floats("float64"), _exactly(draw), self._watching_hooks()):
                stack.enter_context(context)
            stack.enter_context(patch.object(_C_ops, "cast", partial(self._cast, _C_ops.cast)))
            output = chosen_output(self.model(source.clone(), *mask))
            if cotangent is not None and not output.stop_gradient:
                output.backward(paddle.to_tensor(cotangent).reshape(output.shape))
        stored, gradients = self.stored(), {}
        for name, each in (stored | {INPUT: source}).items():
            if each.grad is not None:
                gradients[name] = _dense(each.grad, each.shape)
                each.clear_gradient(False)
        return Pass(
            output.numpy(),
            {name: each.numpy() for name, each in outputs.items()},
            gradients,
            original.changed(tensors, ((name, each.numpy()) for name, each in stored.items())),
        )

    def save(self, tensors: Tensors, stem: Path) -> None:
        self._load(tensors)
        paddle.save(self.model.state_dict(), f"{stem}.pdparams")

    def _cast(self, real: Any, x: Value, dtype: Any) -> Value:
        return real(x, paddle.float64 if self.widens(dtype == paddle.float32) else dtype)

    def _load(self, tensors: Tensors) -> None:
        for name, each in self.stored().items():
            if name in tensors:
                each.set_value(tensors[name].astype(each.numpy().dtype))

    def _tensors_of(self, xs: Sequence[np.ndarray]) -> list[Value]:
        return [paddle.to_tensor(x.astype(self._dtype) if x.dtype.kind == "f" else x) for x in xs]

    def _program(self, shapes: list[Shape], kind: DType, training: bool) -> Any:
        model, dtype = self.model, "int64" if kind == "int" else "float64"
        model.train() if training else model.eval()

        def forward(arguments: list[Value]) -> Value:
            return chosen_output(model(*arguments))

        specs = [paddle.static.InputSpec(e, dtype, f"argument{n}") for n, e in enumerate(shapes)]
        with _in_floats("float64"):
            static = paddle.jit.to_static(forward, [specs], full_graph=True)
            return static.get_concrete_program(specs, is_train=training)[0]

    def _watching_hooks(self) -> AbstractContextManager[object]:
        return self.gradients.watching(paddle.Tensor, "register_hook")


def _dense(gradient: Value, shape: Shape) -> np.ndarray:
    """A sparse embedding's gradient is a row for each id that was looked up."""
    if not gradient.is_selected_rows():
        return gradient.numpy()
    dense = np.zeros(shape)
    np.add.at(dense, gradient.rows(), gradient.numpy())
    return dense


def _unsupported_settings(model: Any) -> Iterator[tuple[str, str]]:
    for name, each in model.named_parameters():
        if isinstance(each.regularizer, paddle.regularizer.L1Decay):
            yield "a regulariser other than L2", name
        if not each.stop_gradient and each.optimize_attr.get("learning_rate", 1) != 1:
            yield "a learning rate of its own; use the optimizer's `groups`", name


def chosen_output(output: Any) -> Value:
    return original.only_output(output, paddle.utils.flatten)


def _place(text: str) -> str:
    return user_code.place_of(user_code.frames_in(text), "paddle")


def _keep_outputs(model: Any, outputs: dict[str, Value]) -> list[Any]:
    def keep(name: str) -> Callable[..., None]:
        @paddle.jit.not_to_static
        def hook(_layer: Any, _inputs: Any, output: Any) -> None:
            if isinstance(output, paddle.Tensor | paddle.pir.Value):
                outputs.setdefault(name, output)

        return hook

    return [each.register_forward_post_hook(keep(name)) for name, each in model.named_sublayers()]


class _Modules:
    """It tells which module made each operation of a program."""

    def __init__(self, model: Any) -> None:
        self._owners: dict[int, list[tuple[str, str]]] = {}
        self._open: list[tuple[str, str]] = []
        for name, layer in model.named_sublayers():
            layer.register_forward_pre_hook(self._hook((name, type(layer).__name__)))
            layer.register_forward_post_hook(self._hook(None))

    def of(self, op: Any) -> list[tuple[str, str]]:
        return self._owners.get(op.id(), [])

    def _hook(self, entered: tuple[str, str] | None) -> Callable[..., None]:
        @paddle.jit.not_to_static
        def hook(*_: Any) -> None:
            for op in reversed(paddle.static.default_main_program().global_block().ops):
                if op.id() in self._owners:
                    break
                self._owners[op.id()] = self._open
            self._open = [*self._open, entered] if entered else self._open[:-1]

        return hook


def _results(
    tracer: Tracer, op: Any, inputs: list[Any], given: dict[str, Symbol], names: dict[str, str]
) -> Any:
    name, options = op.name().partition(".")[2].rstrip("_"), op.attrs()
    if name in ("parameter", "data"):
        own = options.get("parameter_name") or options["name"]
        if own not in names and name == "parameter":
            raise Unsupported("it reads a tensor that is no parameter, and no buffer of floats")
        return tracer.parameter(names[own]) if own in names else given[own]
    if name in ("if", "while"):
        raise Unsupported(DATA_DEPENDENT)
    if op.name() in ("builtin.combine", "builtin.split"):
        return [tuple(inputs)] if name == "combine" else list(inputs[0])
    if name == "shadow_output":
        return []
    handler = CONSTANTS.get(name) or OPERATORS.get(name)
    if handler is None:
        raise Unsupported
    is_tensor = op.num_results() and op.result(0).is_dense_tensor_type()
    dtype = op.result(0).dtype.name.lower() if is_tensor else ""
    return tracer.computed(lambda: handler(tracer, op, *inputs), dtype)


@contextmanager
def _in_floats(dtype: str) -> Iterator[None]:
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype("float32")


@contextmanager
def _exactly(draw: Draws | None) -> Iterator[None]:
    """Hand the model its graph's draws."""

    def dropout(x: Value, _: Any, rate: float, is_test: bool, mode: str, *__: Any) -> Value:
        scales_up, rate = mode == "upscale_in_train", float(np.float32(rate))
        if is_test or not draw or rate in (0, 1):
            return x * (1.0 if is_test and scales_up else 1 - rate)
        kept = draws.is_below(draw(tuple(x.shape)), 1 - rate)
        return x * paddle.to_tensor(kept / (1 - rate if scales_up else 1.0))

    def uniform(shape: Any, dtype: Any, low: float, high: float, *_: Any, **__: Any) -> Value:
        assert draw
        drawn = draws.as_uniform(draw(tuple(map(int, shape))))
        return paddle.to_tensor(drawn * (high - low) + low, dtype)

    real = _C_ops.dropout, _C_ops.uniform
    _C_ops.dropout, _C_ops.uniform = dropout, uniform
    try:
        yield
    finally:
        _C_ops.dropout, _C_ops.uniform = real
