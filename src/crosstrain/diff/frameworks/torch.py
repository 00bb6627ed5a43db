"""PyTorch, watched through a function mode."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from crosstrain.diff import model
from crosstrain.diff.frameworks import patching, torch_operations
from crosstrain.diff.tracing.call import Call
from crosstrain.diff.tracing.tap import Tap
from crosstrain.diff.tracing.tape import Module, Settings
from crosstrain.errors import CrosstrainError
from crosstrain.importers.torch.importer import Original
from crosstrain.importers.user_code import is_local

_RECURRENT = (torch.nn.GRU, torch.nn.GRUCell)
_CONTAINERS = (torch.nn.Module, torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
_METADATA = ("shape", "dtype", "device", "ndim", "size", "dim", "requires_grad", "is_nested")


class Model(model.Model):
    conventions = model.Conventions("PyTorch", holds_penalties=False)
    original_class, module_class, version = Original, torch.nn.Module, torch.__version__

    def remake(self, dtype: str, seed: int) -> None:
        _patch_once()
        self._device = torch.device(self.side.device.replace("gpu", "cuda"))
        if self._device.type == "cuda" and (self._device.index or 0) >= torch.cuda.device_count():
            raise CrosstrainError(f"--device {self.side.device}: PyTorch sees no such GPU")
        super().remake(dtype, seed)

    def prepare(self) -> None:
        self.original.model = getattr(self.module, "_orig_mod", self.module)
        self.module.to(self._device)
        self.warm_up("float32")
        self.module.to(self._device, getattr(torch, self.stored_dtype))

    def root(self) -> Module:
        return _described("", self.module)

    def forward(self, module: Any, tensors: Sequence[Any], training: bool) -> Any:
        self.module.train(training)
        with ExitStack() as stack:
            if self.dtype == "float64":
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float64)
            if self.dtype.startswith("mixed_"):
                narrow = getattr(torch, self.dtype.removeprefix("mixed_"))
                stack.enter_context(torch.autocast(self._device.type, narrow, cache_enabled=False))
            return module(*tensors)

    @contextmanager
    def watched(self) -> Iterator[None]:
        paths = {id(each): name for name, each in self.module.named_modules()}
        eager = getattr(torch.compiler, "set_stance", nullcontext)
        with (
            patching.tapping_modules(torch.nn.Module, paths, _described),
            eager("force_eager"),
            patching.marking_apply(torch.autograd.Function),
            _Mode(),
        ):
            yield

    @contextmanager
    def differentiating(self, is_on: bool) -> Iterator[model.Backward]:
        def backward(
            outputs: Sequence[Any], cotangents: Sequence[Any], sources: Sequence[Any]
        ) -> Any:
            if pairs := [
                (y, g) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad
            ]:
                torch.autograd.backward(*zip(*pairs, strict=True))
            found = [None if x.grad is None else self.array(x.grad) for x in sources]
            for each in sources:
                each.grad = None
            return found

        with torch.set_grad_enabled(is_on):
            yield backward

    def children(self, module: Any) -> list[tuple[Module, Any]]:
        paths = {id(each): name for name, each in self.module.named_modules()}
        return [(_described(paths[id(each)], each), each) for each in module.children()]

    def compiled(self, module: Any) -> Callable[..., Any]:
        torch.compiler.reset()
        return torch.compile(module)

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, torch.Tensor)

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def array(self, tensor: Any) -> np.ndarray:
        with torch._C.DisableTorchFunction():
            dense = tensor.detach().to_dense()
            dense = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
            is_narrow = dense.dtype in (torch.bfloat16, torch.float16)
            return (dense.float() if is_narrow else dense).numpy(force=True)

    def tensor(self, values: np.ndarray, dtype: str) -> Any:
        return torch.from_numpy(np.array(values, order="C")).to(self._device, getattr(torch, dtype))

    def leaf(self, values: np.ndarray, dtype: str) -> Any:
        return self.tensor(values, dtype).requires_grad_(torch.is_grad_enabled())

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def widened(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor) and argument.dtype == torch.float32:
            return argument.double()
        return torch.float64 if argument is torch.float32 else argument

    def has_gradient(self, tensor: Any) -> bool:
        return tensor.requires_grad

    def assign(self, variable: Any, values: np.ndarray) -> None:
        variable.data.copy_(torch.from_numpy(np.array(values, order="C")))

    def read_weights(self, file: Path) -> None:
        state = (
            load_file(file)
            if file.suffix == ".safetensors"
            else torch.load(file, "cpu", weights_only=True)
        )
        state = next(
            (state[k] for k in ("state_dict", "model") if isinstance(state.get(k), dict)), state
        )
        held = self.module.state_dict(keep_vars=True)
        # A file has a tied tensor under one of its names.
        stored = {id(held[name]): value for name, value in state.items() if name in held}
        self.module.load_state_dict(
            {n: stored[id(x)] for n, x in held.items() if id(x) in stored} | state
        )

    def write_weights(self, file: Path) -> None:
        state = {n: x.cpu().clone().contiguous() for n, x in self.module.state_dict().items()}
        (save_file if file.suffix == ".safetensors" else torch.save)(state, file)


class _Mode(TorchFunctionMode):
    def __torch_function__(self, real: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(real, "__name__", ""), kwargs or {}
        name = getattr(real.__self__, "__name__", "") if name == "__get__" else name
        if not (tap := Tap.current) or name in _METADATA or name == "__set__":
            return real(*args, **kwargs)
        if name == "float" and tap.model.dtype == "float64":
            real = torch.Tensor.double
        if name == "register_hook":
            tap.mark_hook(args[0])
        if composite := torch_operations.composite(name, real):
            with self:
                return composite(*args, **kwargs)
        return tap.call(Call(name, real, tuple(args), kwargs, torch_operations.describe))


def _described(path: str, module: Any) -> Module:
    kind = type(module)
    settings: Settings = {"reset_after": True} if isinstance(module, _RECURRENT) else {}
    # A library's thin subclass of a layer is set up where it is made, as the layer itself is.
    is_thin = not is_local(getattr(sys.modules.get(kind.__module__), "__file__", None) or "/")
    bases = (each for each in kind.__mro__[: None if is_thin else 1] if each not in _CONTAINERS)
    is_builtin = any(each.__module__.startswith("torch.nn.") for each in bases)
    return Module(
        path, path, kind.__name__, vars(module).get(patching.LINE, ""), None, is_builtin, settings
    )


@cache
def _patch_once() -> None:
    patching.note_lines(torch.nn.Module)
    checkpoint = torch.utils.checkpoint.checkpoint

    def recomputing(function: Any, *args: Any, **kwargs: Any) -> Any:
        """The backward pass would compute the part again, with nothing watching."""
        if not Tap.current:
            return checkpoint(function, *args, **kwargs)
        own = ("use_reentrant", "context_fn", "determinism_check", "debug", "preserve_rng_state")
        return function(*args, **{name: x for name, x in kwargs.items() if name not in own})

    torch.utils.checkpoint.checkpoint = recomputing
