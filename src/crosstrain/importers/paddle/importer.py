"""Import a Paddle model, through its static program. `ops.py` has the operators."""

import importlib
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
from crosstrain.graph.operations import Shape
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import modules, original, user_code
from crosstrain.importers.modules import Generators
from crosstrain.importers.original import INPUT, Draws, Pass, PassInputs, Tensor
from crosstrain.importers.paddle.ops import OPERATORS
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer
from crosstrain.models.layers.imported import Called, Imported
from crosstrain.models.weights import Tensors


class Original(original.Original):
    # Pickled, since a state's text holds an address in memory.
    generators = Generators(paddle.seed, lambda: pickle.dumps(paddle.get_rng_state("cpu")))
    as_tensor = staticmethod(paddle.to_tensor)

    def _make(self, layer: Imported, args: dict[str, Any], seed: int) -> Any:
        assert isinstance(layer, Called)
        warnings.filterwarnings("ignore", "When training, we now always track global mean")
        with self._watching_hooks() if self._exact else nullcontext():
            self.model = modules.call(layer, args, seed, self.generators)
        if not isinstance(self.model, paddle.nn.Layer):
            raise CrosstrainError(f"call: it returned {type(self.model).__name__}, not a Layer")
        if self._exact:
            frozen = [each.stop_gradient for each in self.stored().values()]
            self.model.to(dtype="float64")
            for each, is_frozen in zip(self.stored().values(), frozen, strict=True):
                each.stop_gradient = is_frozen
        return self.model

    def call(self, *xs: np.ndarray) -> None:
        self.model.eval()
        with in_floats(self._dtype):
            chosen_output(self.model(*self._tensors_of(xs)))

    def variables(self) -> dict[str, Value]:
        buffers = {n: each for n, each in self.model.named_buffers() if each.is_floating_point()}
        return dict(self.model.named_parameters()) | buffers

    def as_array(self, value: object) -> np.ndarray | None:
        if not isinstance(value, paddle.Tensor):
            return None
        return value.numpy() if value._is_initialized() else np.zeros(0)

    def assign(self, tensor: Value, value: np.ndarray) -> None:
        tensor.set_value(value.astype(tensor.numpy().dtype))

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
            with _noting_float32_sections() as in_float32:
                program = self._program(xs, tracer.dtype(xs[0]) != "int", tracer.training)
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
        tracer.modules = {name: values[each] for name, each in outputs.items() if each in values}
        return values[paddle.utils.flatten(program.outputs)[0]]

    def outline(self, xs: Sequence[np.ndarray], training: bool) -> list[object]:
        # The operations live only as long as their program.
        program = self._program(xs, xs[0].dtype.kind == "f", training)
        ops = program.main_program.global_block().ops
        return [(e.name(), *(x for x in e.attrs().values() if isinstance(x, float))) for e in ops]

    def _run(self, tensors: Tensors, given: PassInputs) -> Pass:
        self.model.train() if given.draw else self.model.eval()
        self._load(tensors)
        source, *mask = self._tensors_of(given.xs)
        source.stop_gradient, outputs = not given.to_input, dict[str, Value]()
        with user_code.user_traceback(), ExitStack() as stack:
            for hook in _keep_outputs(self.model, outputs):
                stack.callback(hook.remove)
            stack.enter_context(in_floats("float64"))
            stack.enter_context(_with_graph_draws(given.draw))
            stack.enter_context(self._watching_hooks())
            stack.enter_context(patch.object(_C_ops, "cast", partial(self._cast, _C_ops.cast)))
            output = chosen_output(self.model(source.clone(), *mask))
            if given.cotangent is not None and not output.stop_gradient:
                output.backward(paddle.to_tensor(given.cotangent).reshape(output.shape))
        gradients = {}
        for name, each in (self.stored() | {INPUT: source}).items():
            if each.grad is not None:
                gradients[name] = dense(each.grad, each.shape)
                each.clear_gradient(False)
        return Pass(output.numpy(), {n: each.numpy() for n, each in outputs.items()}, gradients)

    def save(self, tensors: Tensors, stem: Path) -> None:
        self._load(tensors)
        paddle.save(self.model.state_dict(), f"{stem}.pdparams")

    def _cast(self, real: Any, x: Value, dtype: Any) -> Value:
        return real(x, paddle.float64 if self.widens(dtype == paddle.float32) else dtype)

    def _program(self, xs: Sequence[Any], is_float: bool, training: bool) -> Any:
        model, dtype = self.model, "float64" if is_float else "int64"
        model.train() if training else model.eval()

        def forward(arguments: list[Value]) -> Value:
            return chosen_output(model(*arguments))

        specs = [paddle.static.InputSpec(x.shape, dtype, f"argument{n}") for n, x in enumerate(xs)]
        with in_floats("float64"):
            static = paddle.jit.to_static(forward, [specs], full_graph=True)
            return static.get_concrete_program(specs, is_train=training)[0]

    def _watching_hooks(self) -> AbstractContextManager[object]:
        return self.gradients.watching(paddle.Tensor, "register_hook")


def dense(gradient: Value, shape: Shape) -> np.ndarray:
    """A sparse embedding's gradient is a row for each id that was looked up."""
    if not gradient.is_selected_rows():
        return gradient.numpy()
    dense = np.zeros(shape)
    np.add.at(dense, gradient.rows(), gradient.numpy())
    return dense


def _unsupported_settings(model: Any) -> Iterator[user_code.Refusal]:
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
    """Records which module made each operation of a program."""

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


@contextmanager
def _noting_float32_sections() -> Iterator[dict[int, bool]]:
    """Yield, by each operation's id, whether its innermost `auto_cast` was off."""
    is_off: dict[int, bool] = {}

    @contextmanager
    def guard(enable: bool = True, *_: Any, **__: Any) -> Iterator[None]:
        block = paddle.static.default_main_program().global_block()
        earlier = {op.id() for op in block.ops}
        yield
        for made in {op.id() for op in block.ops} - earlier:
            is_off.setdefault(made, not enable)

    with patch.object(importlib.import_module("paddle.amp.auto_cast"), "amp_guard", guard):
        yield is_off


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
    handler = OPERATORS.get(name)
    if handler is None:
        raise Unsupported
    is_tensor = op.num_results() and op.result(0).is_dense_tensor_type()
    dtype = op.result(0).dtype.name.lower() if is_tensor else ""
    return tracer.computed(lambda: handler(tracer, op, *inputs), dtype)


@contextmanager
def in_floats(dtype: str) -> Iterator[None]:
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype("float32")


def _with_graph_draws(draw: Draws | None) -> AbstractContextManager[object]:
    """Hand the model its graph's draws."""

    def dropout(x: Value, _: Any, rate: float, is_test: bool, mode: str, *__: Any) -> Value:
        scales_up, rate = mode == "upscale_in_train", float(np.float32(rate))
        if is_test or not draw or rate in (0, 1):
            return x * (1.0 if is_test and scales_up else 1 - rate)
        kept = draws.is_below(draw(tuple(x.shape)), 1 - rate)
        return x * paddle.to_tensor(kept / (1 - rate if scales_up else 1.0))

    def uniform(shape: Any, dtype: Any, low: float, high: float, *_: Any, **__: Any) -> Value:
        assert draw
        return paddle.to_tensor(draw.uniform(shape, low, high), dtype)

    return patch.multiple(_C_ops, dropout=dropout, uniform=uniform)
