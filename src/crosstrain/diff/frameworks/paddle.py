"""Paddle, watched by replacing its functions."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle import _C_ops, _legacy_C_ops
from paddle.nn import functional
from paddle.nn.layer import rnn
from safetensors.numpy import load_file, save_file

from crosstrain.diff import model
from crosstrain.diff.frameworks import paddle_operations, patching
from crosstrain.diff.frameworks.paddle_operations import describe
from crosstrain.diff.tracing.operations import KINDS
from crosstrain.diff.tracing.tap import Tap
from crosstrain.diff.tracing.tape import Module, Settings
from crosstrain.errors import CrosstrainError
from crosstrain.importers.paddle.importer import Original, dense, in_floats

_RECURRENT = (paddle.nn.LSTM, paddle.nn.GRU, paddle.nn.SimpleRNN)
_NOT_STEPS = ("set_value", "backward", "register_hook", "clear_gradient", "element_size", "dim")


class Model(model.Model):
    conventions = model.Conventions("Paddle")
    original_class, module_class, version = Original, paddle.nn.Layer, paddle.__version__

    def remake(self, dtype: str, seed: int) -> None:
        _patch_once()
        device = self.side.device.replace("cuda", "gpu")
        if (
            device != "cpu"
            and int(device.partition(":")[2] or 0) >= paddle.device.cuda.device_count()
        ):
            raise CrosstrainError(f"--device {self.side.device}: Paddle sees no such GPU")
        if device == "cpu" and "16" in dtype:
            raise CrosstrainError(f"--dtype {dtype}: Paddle runs in 16 bits only on a GPU")
        paddle.set_device(device)
        super().remake(dtype, seed)

    def prepare(self) -> None:
        self.warm_up("float32")
        frozen = [(each, each.stop_gradient) for each in self.original.variables().values()]
        # The public `to` would cast buffers of integers too.
        self.module._to_impl(dtype=self.stored_dtype, floating_only=True)
        for each, is_frozen in frozen:
            each.stop_gradient = is_frozen

    def root(self) -> Module:
        return _described("", self.module)

    def forward(self, module: Any, tensors: Sequence[Any], training: bool) -> Any:
        self.module.train() if training else self.module.eval()
        narrow = self.dtype.removeprefix("mixed_")
        casting = paddle.amp.auto_cast(dtype=narrow) if narrow != self.dtype else nullcontext()
        with in_floats(self.stored_dtype), casting:
            return module(*tensors)

    @contextmanager
    def watched(self) -> Iterator[None]:
        layers = dict(self.module.named_sublayers())
        paths = {id(each): name for name, each in layers.items()}
        # The cells of a built-in network are nothing that the user wrote.
        for each in (self.module, *layers.values()):
            for inner in each.sublayers() if isinstance(each, _RECURRENT) else ():
                paths.pop(id(inner), None)

        with ExitStack() as stack:
            stack.enter_context(patching.tapping_modules(paddle.nn.Layer, paths, _described))
            stack.enter_context(patching.marking_apply(paddle.autograd.PyLayer))
            stack.enter_context(
                patch.object(rnn, "split_states", partial(_split_states, rnn.split_states))
            )
            stack.callback(paddle.jit.enable_to_static, True)
            paddle.jit.enable_to_static(False)
            for each in (self.module, *layers.values()):
                if isinstance(each, _RECURRENT):
                    stack.enter_context(patch.dict(vars(each), could_use_cudnn=False))
            yield

    @contextmanager
    def differentiating(self, is_on: bool) -> Iterator[model.Backward]:
        def backward(
            outputs: Sequence[Any], cotangents: Sequence[Any], sources: Sequence[Any]
        ) -> Any:
            pairs = [
                (y, g) for y, g in zip(outputs, cotangents, strict=True) if not y.stop_gradient
            ]
            if pairs:
                sum((y * g).sum().astype("float64") for y, g in pairs).backward()  # type: ignore[union-attr]
            found = [None if x.grad is None else dense(x.grad, x.shape) for x in sources]
            for each in sources:
                each.clear_gradient(False)
            return found

        with paddle.set_grad_enabled(is_on):
            yield backward

    def children(self, module: Any) -> list[tuple[Module, Any]]:
        paths = {id(each): name for name, each in self.module.named_sublayers()}
        return [(_described(paths[id(each)], each), each) for each in module.children()]

    def compiled(self, module: Any) -> Callable[..., Any]:
        return paddle.jit.to_static(module.forward, full_graph=True)

    def settings(self, name: str) -> Settings:
        variable, found = self.variables[name], dict[str, Any]()
        penalty = getattr(variable, "regularizer", None)
        if isinstance(penalty, paddle.regularizer.L1Decay):
            found["the L1 penalty"] = penalty._coeff
        elif penalty:
            # Paddle adds its coefficient times the weight to the gradient.
            found["the L2 penalty"] = penalty._coeff / 2
        rate = getattr(variable, "optimize_attr", {}).get("learning_rate", 1)
        found["the factor on the learning rate"] = (
            rate if rate != 1 and not variable.stop_gradient else 0
        )
        return {key: value for key, value in found.items() if value}

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, paddle.Tensor) and x._is_initialized()

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype).removeprefix("paddle.")

    def array(self, tensor: Any) -> np.ndarray:
        values = (
            tensor.astype("float32") if self.dtype_of(tensor).endswith("float16") else tensor
        ).numpy()
        return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values

    def tensor(self, values: np.ndarray, dtype: str) -> Any:
        wide = np.array(values, "float32" if dtype == "bfloat16" else dtype, order="C")
        return paddle.to_tensor(wide, dtype)

    def leaf(self, values: np.ndarray, dtype: str) -> Any:
        tensor = self.tensor(values, dtype)
        tensor.stop_gradient = not paddle.is_grad_enabled()
        return tensor

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def widened(self, argument: Any) -> Any:
        if isinstance(argument, paddle.Tensor):
            return argument.astype("float64") if argument.dtype == paddle.float32 else argument
        if isinstance(argument, str):
            return "float64" if argument == "float32" else argument
        is_type = isinstance(argument, type(paddle.float32)) and argument == paddle.float32
        return paddle.float64 if is_type else argument

    def has_gradient(self, tensor: Any) -> bool:
        return not tensor.stop_gradient

    def assign(self, variable: Any, values: np.ndarray) -> None:
        variable.set_value(self.tensor(values, self.dtype_of(variable)))

    def read_weights(self, file: Path) -> None:
        state = (
            load_file(file)
            if file.suffix == ".safetensors"
            else paddle.load(str(file), return_numpy=True)
        )
        held = self.module.state_dict()
        stored = {id(held[name]): value for name, value in state.items() if name in held}
        if faulty := [
            n for n, x in held.items() if list(np.shape(stored.get(id(x), ()))) != list(x.shape)
        ]:
            raise ValueError(f"{faulty[0]} is absent, or has another shape")
        for each in held.values():
            self.assign(each, stored[id(each)])

    def write_weights(self, file: Path) -> None:
        if file.suffix == ".safetensors":
            save_file({name: self.array(x) for name, x in self.module.state_dict().items()}, file)
        else:
            paddle.save(self.module.state_dict(), str(file))


def _split_states(real: Any, states: Any, is_bidirectional: bool, components: int) -> Any:
    """Without its fused kernel, a GRU fails on the default state, which it puts in a tuple."""
    is_wrapped = components == 1 and isinstance(states, list | tuple)
    return real(states[0] if is_wrapped else states, is_bidirectional, components)


def _described(path: str, layer: Any) -> Module:
    kind = type(layer)
    settings: Settings = (
        {"reset_after": True} if isinstance(layer, paddle.nn.GRU | paddle.nn.GRUCell) else {}
    )
    is_builtin = kind.__module__.startswith("paddle.nn.") and not isinstance(
        layer, paddle.nn.Sequential
    )
    return Module(
        path, path, kind.__name__, vars(layer).get(patching.LINE, ""), None, is_builtin, settings
    )


@cache
def _patch_once() -> None:
    warnings.filterwarnings("ignore", "When training, we now always track global mean")
    patching.note_lines(paddle.nn.Layer)
    named = paddle_operations.TABLE.keys() | KINDS.keys()
    spaces = (paddle, functional, functional.conv)
    functions = [
        (n, f) for s in spaces for n, f in vars(s).items() if n.strip("_") in named and callable(f)
    ]
    # Whatever else a model calls ends in one of the kernels.
    kernels = [
        each for space in (_C_ops, _legacy_C_ops) for each in patching.public_functions(space)
    ]
    patching.tap_functions([*kernels, *functions], ("paddle",), describe)
    methods = [
        n for n in vars(paddle.Tensor) if not n.startswith(("_", "is_")) and n not in _NOT_STEPS
    ]
    patching.tap_methods(paddle.Tensor, [*patching.OPERATORS, *methods], describe)
    hook = paddle.Tensor.register_hook

    def hooking(tensor: Any, function: Any) -> Any:
        if Tap.current:
            Tap.current.mark_hook(tensor)
        return hook(tensor, function)

    paddle.Tensor.register_hook = hooking
