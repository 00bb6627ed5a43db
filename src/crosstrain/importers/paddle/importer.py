"""Import a Paddle model, through its static program. `ops.py` has the operators."""

import importlib
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.errors import CrosstrainError
from crosstrain.graph.operations import DType, Shape
from crosstrain.graph.symbols import Symbol
from crosstrain.importers import calling, modules, original, user_code
from crosstrain.importers.modules import Generators
from crosstrain.importers.original import INPUT, Pass, PassInputs, Tensor
from crosstrain.importers.paddle.float64 import in_any_precision
from crosstrain.importers.paddle.losses import without_empty_sequences
from crosstrain.importers.paddle.random_ops import with_graph_draws
from crosstrain.importers.paddle.recurrent import layer_by_layer
from crosstrain.importers.paddle.stand_ins import standing_in
from crosstrain.importers.paddle.translator import Translator
from crosstrain.importers.tracer import Tracer, dtype_named
from crosstrain.models.layers.imported import Called, Imported
from crosstrain.models.weights import Tensors
from crosstrain.study.losses import Loss

_DTYPES = {"float": "float64", "int": "int64", "bool": "bool"}


class Original(original.Original):
    # Pickled, since a state's text holds an address in memory.
    generators = Generators(paddle.seed, lambda: pickle.dumps(paddle.get_rng_state("cpu")))
    as_tensor = staticmethod(paddle.to_tensor)
    is_tensor = staticmethod(lambda x: isinstance(x, paddle.Tensor | paddle.pir.Value))

    def _make(self, layer: Imported, args: dict[str, Any], seed: int) -> Any:
        assert isinstance(layer, Called)
        warnings.filterwarnings("ignore", "When training, we now always track global mean")
        with self._watching_hooks() if self._exact else nullcontext():
            self.model = modules.call(layer, args, seed, self.generators)
        if not isinstance(self.model, paddle.nn.Layer):
            raise CrosstrainError(f"call: it returned {type(self.model).__name__}, not a Layer")
        if self._exact:
            frozen = [each.stop_gradient for each in self.stored().values()]
            self.model._to_impl(dtype="float64", floating_only=True)
            for each, is_frozen in zip(self.stored().values(), frozen, strict=True):
                each.stop_gradient = is_frozen
        return self.model

    def call(self, *xs: np.ndarray) -> None:
        self._try(xs, False)

    def _try(self, xs: Sequence[np.ndarray], training: bool) -> None:
        self.model.train() if training else self.model.eval()
        with in_floats(self._dtype), in_any_precision(), without_empty_sequences():
            self.results(self._tensors_of(xs), training)

    def _forward(self, xs: Sequence[Value], training: bool) -> Any:
        args, named = calling.model_arguments(self._input_spec, xs, self.model.forward)
        return _converted(self.model)(*args, **named)

    def _function(self, figure: Loss) -> calling.Function:
        with in_floats(self._dtype):
            return super()._function(figure)

    def variables(self) -> dict[str, Value]:
        buffers = self.model.named_buffers()
        kept = {n: each for n, each in buffers if each.is_floating_point() or n in self.counters}
        return dict(self.model.named_parameters()) | kept

    def constants(self) -> Tensors:
        held, buffers = self.variables(), self.model.named_buffers()
        return {n: x.numpy() for n, x in buffers if n not in held and x._is_initialized()}

    def find_counters(self, *xs: np.ndarray) -> Iterable[str]:
        before = {name: x for name, x in self.constants().items() if x.dtype.kind in "iu"}
        if before:
            # A pass that fails here fails in the checks too, which say why.
            with suppress(Exception):
                self._try(xs, True)
        return original.changed(before, self.constants().items())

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

    def trace(self, tracer: Tracer, *xs: Symbol) -> dict[str, Any]:
        model, outputs = self.model, dict[str, Value]()
        tracer.refusals += _unsupported_settings(model)
        stored = {each.name: (name, each) for name, each in self.stored().items()}
        owners = _Modules(model)
        _keep_outputs(model, outputs)
        given: dict[str, Any] = {f"argument{number}": x for number, x in enumerate(xs)}
        try:
            with _noting_float32_sections() as in_float32:
                types = [(x.shape, tracer.dtype(x)) for x in xs]
                program, ends, figures = self._program(types, tracer.training)
        except CrosstrainError:
            raise
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2].strip()
            tracer.refusals.append((cause, _place(str(error))))
            return {}
        # Such as a buffer of indices, or the weights that a loss gives to the classes.
        fixed = (x for x in program.parameters[0] if x.stop_gradient or not x._is_initialized())
        given |= {x.name: self.as_array(x) for x in fixed if x.name not in stored}
        values = Translator(tracer, given, stored)
        for op in program.main_program.global_block().ops:
            # A branch has no place of its own, but its condition has.
            is_branch = op.name() in ("pd_op.if", "pd_op.while")
            made = op.operand_source(0).get_defining_op() if is_branch else op
            place = _place("\n".join(made.callstack if made.has_attr("op_callstack") else ()))
            tracer.enter(figures.get(op.id(), op.name().partition(".")[2]), owners.of(op), place)
            with tracer.tagging("float32", in_float32.get(op.id(), op.id() in figures)):
                values.read(op, place, op.id() in figures)
        tracer.modules = {name: values[each] for name, each in outputs.items() if each in values}
        return {label: values[each] for label, each in ends.items()}

    def outline(self, xs: Sequence[np.ndarray], training: bool) -> list[object]:
        # The operations live only as long as their program.
        program = self._program([(x.shape, dtype_named(x.dtype.name)) for x in xs], training)[0]
        ops = program.main_program.global_block().ops
        return [(e.name(), *(x for x in e.attrs().values() if isinstance(x, float))) for e in ops]

    def _run(self, tensors: Tensors, given: PassInputs) -> Pass:
        self.model.train() if given.training else self.model.eval()
        self._load(tensors)
        source, *others = self._tensors_of(given.xs)
        source.stop_gradient, outputs = not given.to_input, dict[str, Value]()
        with user_code.user_traceback(), ExitStack() as stack:
            for hook in _keep_outputs(self.model, outputs):
                stack.callback(hook.remove)
            stack.enter_context(in_floats("float64"))
            stack.enter_context(in_any_precision())
            stack.enter_context(with_graph_draws(given.draw))
            stack.enter_context(layer_by_layer())
            stack.enter_context(self._watching_hooks())
            stack.enter_context(patch.object(_C_ops, "cast", partial(self._cast, _C_ops.cast)))
            results = self.results([source.clone(), *others], given.training)
            for label, cotangent in (given.cotangents or {}).items():
                if label in results and not (y := results[label]).stop_gradient:
                    y.backward(paddle.to_tensor(cotangent, y.dtype).reshape(y.shape))
        gradients = {}
        for name, each in (self.stored() | {INPUT: source}).items():
            if each.grad is not None:
                gradients[name] = dense(each.grad, each.shape)
                each.clear_gradient(False)
        ends, inside = ({n: x.numpy() for n, x in each.items()} for each in (results, outputs))
        return Pass(ends, inside, gradients)

    def save(self, tensors: Tensors, stem: Path) -> None:
        self._load(tensors)
        paddle.save(self.model.state_dict(), f"{stem}.pdparams")

    def _cast(self, real: Any, x: Value, dtype: Any) -> Value:
        return real(x, paddle.float64 if self.widens(dtype == paddle.float32) else dtype)

    def _program(
        self, types: Sequence[tuple[Shape, DType]], training: bool
    ) -> tuple[Any, dict[str, Value], dict[int, str]]:
        """Return the program, its results, and the label of each figure's operations, by id."""
        self.model.train() if training else self.model.eval()
        ends, figures = dict[str, Value](), dict[int, str]()
        for name in self.scratch:
            # As a buffer, a new value would be copied into the old one, whatever its shape.
            path, _, own = name.rpartition(".")
            layer = dict(self.model.named_sublayers(include_self=True))[path]
            vars(layer)[own] = layer._buffers.pop(own, None)

        def figure(label: str, *given: Any) -> Value:
            block = paddle.static.default_main_program().global_block()
            earlier = {op.id() for op in block.ops}
            value = _converted(self.functions[label])(*given)
            figures.update(dict.fromkeys({op.id() for op in block.ops} - earlier, label))
            return value

        @paddle.jit.not_to_static
        def forward(arguments: list[Value]) -> list[Value]:
            functions = {label: partial(figure, label) for label in self.functions}
            ends.update(self.results(arguments, training, functions))
            return list(ends.values())

        def converted(arguments: list[Value]) -> list[Value]:
            return forward(arguments)

        specs = [
            paddle.static.InputSpec(shape, _DTYPES[dtype], f"argument{n}")
            for n, (shape, dtype) in enumerate(types)
        ]
        with in_floats("float64"), in_any_precision(), standing_in():
            static = paddle.jit.to_static(converted, [specs], full_graph=True)
            return static.get_concrete_program(specs, is_train=training)[0], ends, figures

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


def _converted(function: calling.Function) -> calling.Function:
    """In a trace, Paddle rewrites the user's Python, and none of crosstrain's."""
    return function if paddle.in_dynamic_mode() else paddle.jit.dy2static.Call(function)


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


@contextmanager
def in_floats(dtype: str) -> Iterator[None]:
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype("float32")
