"""Import a PyTorch model, through `torch.export`. `ops.py` has the operators."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from crosstrain.backends.api import Value
from crosstrain.errors import CrosstrainError
from crosstrain.graph.indexing import LOOPS_OVER_EXAMPLES, picks_an_example
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import calling, modules, original, user_code
from crosstrain.importers.modules import Generators
from crosstrain.importers.original import INPUT, Draws, Pass, PassInputs, Tensor
from crosstrain.importers.torch import by_name, recurrent
from crosstrain.importers.torch.float64 import as_float64, in_float64
from crosstrain.importers.torch.gradients import noting_functions, watching_hooks
from crosstrain.importers.torch.losses import ctc_loss, gaussian_nll_loss
from crosstrain.importers.torch.memory import Cell
from crosstrain.importers.torch.translator import Translator, as_numpy, values_of
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer, dtype_named
from crosstrain.models.layers.imported import Called, Imported
from crosstrain.models.weights import Tensors
from crosstrain.study.losses import Loss

_DTYPES = {"float": torch.float32, "int": torch.int64, "bool": torch.bool}
_LIGHTNING = ("training_step", "backward", "optimizer_step", "on_after_backward")


class Original(original.Original):
    is_traced_in_float64 = False
    generators = Generators(torch.manual_seed, lambda: torch.get_rng_state().numpy().tobytes())
    as_tensor, is_tensor = staticmethod(torch.tensor), staticmethod(torch.is_tensor)

    def _make(self, layer: Imported, args: dict[str, Any], seed: int) -> Any:
        self.generators.seed(seed)
        with watching_hooks(self.gradients) if self._exact else nullcontext():
            if isinstance(layer, Called):
                model = modules.call(layer, args, seed, self.generators)
            else:
                model, self.loading = by_name.load(layer, args, self._input_spec)
        if not isinstance(model, torch.nn.Module):
            raise CrosstrainError(f"call: it returned {type(model).__name__}, not a Module")
        model.float()
        if self._exact:
            model.double()
        return model

    def call(self, *xs: np.ndarray) -> None:
        self.model.eval()
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(_without_fast_path())
            if self._exact:
                stack.enter_context(in_float64())
                stack.enter_context(watching_hooks(self.gradients))
            self.results(self._tensors_of(xs), False)

    def _forward(self, xs: Sequence[Value], training: bool) -> Any:
        args, named = calling.model_arguments(self._input_spec, xs, self.model.forward)
        return self.model(*args, **named)

    def _function(self, figure: Loss) -> calling.Function:
        with watching_hooks(self.gradients) if self._exact else nullcontext():
            return _Figure(super()._function(figure))

    def variables(self) -> dict[str, Value]:
        """A mask of infinities, or a buffer of integers that is no counter, is a constant."""
        is_lazy, model = torch.nn.parameter.is_lazy, self.model
        made = {name: x for name, x in model.named_buffers() if not is_lazy(x)}
        buffers = {n: x for n, x in made.items() if x.is_floating_point() and x.isfinite().all()}
        buffers |= {name: made[name] for name in self.counters}
        return {name: x for name, x in model.named_parameters() if not is_lazy(x)} | buffers

    def find_counters(self, *xs: np.ndarray) -> Iterable[str]:
        """One that the results do not read is only a log, and stays out of the graph."""
        unread = set(map(id, self.unread_counters()["num_batches_tracked"]))
        whole = {n: x for n, x in self.model.named_buffers() if not x.is_floating_point()}
        if not (before := {n: x.clone() for n, x in whole.items() if id(x) not in unread}):
            return ()
        found = set[str]()
        # The proof shows any error, with its batch.
        with torch.no_grad(), suppress(Exception):
            self.model.train()
            self.results(self._tensors_of(xs), True)
            moved = [n for n, x in before.items() if not x.equal(self.model.get_buffer(n))]
            for training in (True, False) if moved else ():
                program = _exported(_Results(self).train(training), self._tensors_of(xs))
                found.update(name for name in moved if _is_read(program, f"model.{name}"))
        return sorted(found)

    def unread_counters(self) -> dict[str, list[Value]]:
        base = torch.nn.modules.batchnorm._NormBase
        norms = (e for e in self.model.modules() if isinstance(e, base) and e.momentum is not None)
        return {"num_batches_tracked": [each.num_batches_tracked for each in norms]}

    def as_array(self, value: object) -> np.ndarray | None:
        if not isinstance(value, torch.Tensor):
            return None
        if torch.nn.parameter.is_lazy(value) or value.is_meta:
            return np.zeros(0)
        dense = value.detach().to_dense()
        return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy(force=True)

    def assign(self, tensor: Value, value: np.ndarray) -> None:
        tensor.data = torch.tensor(value, dtype=tensor.dtype)

    def generator_state(self, value: object) -> object:
        is_own = isinstance(value, torch.Generator) and value is not torch.default_generator
        return cast(Any, value).get_state().numpy().tobytes() if is_own else None

    def overridden_methods(self) -> Iterable[Callable[..., Any]]:
        bases = (each for each in type(self.model).__mro__ if each.__name__ == "LightningModule")
        return [e for base in bases for e in original.overrides(self.model, base, _LIGHTNING)]

    def tensors(self) -> dict[str, Tensor]:
        return {
            name: Tensor(
                each.numpy(force=True).copy(),
                name.rpartition(".")[0],
                each.requires_grad,
                not isinstance(each, torch.nn.Parameter),
            )
            for name, each in self.stored().items()
        }

    def constants(self) -> Tensors:
        found = dict(self.model.named_buffers())
        for path, module in self.model.named_modules():
            own = {name: x for name, x in vars(module).items() if isinstance(x, torch.Tensor)}
            found |= {f"{path}.{name}".lstrip("."): x for name, x in own.items() if x.is_leaf}
        stored = self.stored()
        return {n: x.numpy(force=True).copy() for n, x in found.items() if n not in stored}

    def trace(self, tracer: Tracer, *xs: Symbol) -> dict[str, Any]:
        model, given = _Results(self, tracer.batch).train(tracer.training), iter(xs)
        names = {id(each): name for name, each in self.stored().items()}
        with FakeTensorMode(allow_non_fake_inputs=True):
            stand_ins = [torch.empty(x.shape, dtype=_DTYPES[tracer.dtype(x)]) for x in xs]
        try:
            program = _exported(model, stand_ins)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            if isinstance(error, CrosstrainError):
                raise
            if re.search("data.dependent", f"{type(error).__name__} {cause}", re.IGNORECASE):
                cause = DATA_DEPENDENT
            tracer.refusals.append((cause, user_code.place_of(user_code.frames_of(error), "torch")))
            return {}
        held = dict(model.named_parameters(remove_duplicate=False)) | program.constants
        held |= dict(model.named_buffers(remove_duplicate=False))
        inputs, cells = [], dict[str, Cell]()
        for spec in program.graph_signature.input_specs:
            tensor: Any = held[spec.target] if spec.target else None
            if (name := names.get(id(tensor))) and tensor.numel():
                own = tracer.cast(tracer.parameter(name), dtype_named(str(tensor.dtype)))
                inputs.append(cells.setdefault(name, Cell(own)))
            else:
                inputs.append(
                    Cell(next(given) if tensor is None else as_float64(tensor.detach().clone()))
                )
        figures = {f"figures.{n}": each for n, each in enumerate(self.functions.items())}
        results = values_of(Translator(tracer, figures).read(program.graph_module, inputs))
        for name, cell in cells.items() if not tracer.refusals else ():
            if cell.version:
                tracer.carry(tracer.parameter(name), as_numpy(cell.value))
        return dict(zip(program.call_spec.out_spec.context, as_numpy(results), strict=True))

    def outline(self, xs: Sequence[np.ndarray], training: bool) -> list[object]:
        self.model.train(training)
        dtypes = [{"f": torch.float64, "b": torch.bool}.get(x.dtype.kind, torch.int64) for x in xs]
        with FakeTensorMode(allow_non_fake_inputs=True), in_float64(), _OperatorLog() as outline:
            pairs = zip(xs, dtypes, strict=True)
            self.results([torch.empty(x.shape, dtype=dtype) for x, dtype in pairs], training)
        return outline.operations

    def _run(self, tensors: Tensors, given: PassInputs) -> Pass:
        self.model.train(given.training)
        self._load(tensors)
        (source, *others), outputs = self._tensors_of(given.xs), dict[str, np.ndarray]()
        leaves = self.stored() | {INPUT: source.requires_grad_(given.to_input)}

        def keep(name: str, _module: Any, _inputs: Any, output: Any) -> None:
            if isinstance(output, torch.Tensor) and name not in outputs:
                outputs[name] = output.numpy(force=True).copy()

        with user_code.user_traceback(), ExitStack() as stack:
            for name, module in self.model.named_modules():
                stack.enter_context(module.register_forward_hook(partial(keep, name)))
            stack.enter_context(watching_hooks(self.gradients))
            stack.enter_context(noting_functions(self.gradients, in_float64))
            draw = recurrent.PackedDraws(
                *(getattr(given.draw, e.name) for e in fields(Draws) if e.init)
            )
            stack.enter_context(draw.following(self.model))
            stack.enter_context(in_float64(draw))
            results = self.results([source.clone(), *others], given.training)
            for label, cotangent in (given.cotangents or {}).items():
                if label in results and (y := results[label]).requires_grad:
                    y.backward(torch.from_numpy(cotangent).reshape(y.shape))
        gradients = {}
        for name, each in leaves.items():
            if each.grad is not None:
                gradients[name], each.grad = each.grad.to_dense().numpy(force=True), None
        return Pass({k: y.numpy(force=True) for k, y in results.items()}, outputs, gradients)

    def save(self, tensors: Tensors, stem: Path) -> None:
        from safetensors.torch import save_file

        self._load(tensors)
        state = self.model.state_dict()
        # That format holds no shared memory, so each name of a tied tensor gets a copy.
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in state.items()}
        save_file(copies, f"{stem}.safetensors", {"format": "pt"})

    def _held(self, names: Collection[str]) -> dict[str, Value]:
        """Unlike `variables`, keep a buffer that a pass has made infinite."""
        held = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        return {name: each for name, each in held.items() if name in names}


class _Figure(torch.nn.Module):
    """A loss or a metric as a module, so that a trace says which operations are its own."""

    def __init__(self, function: calling.Function) -> None:
        super().__init__()
        self.function = function
        code = getattr(function, "forward", getattr(function, "func", function))
        self.place = user_code.place_of_code(code)

    def forward(self, *given: Any) -> Any:
        value = self.function(*given)
        # A metric often ends in `item()`.
        is_number = isinstance(value, float | int | torch.SymFloat | torch.SymInt)
        return torch.scalar_tensor(value) if is_number else value


class _Results(torch.nn.Module):
    """Returns only what `results` picks, so that no other output is exported."""

    def __init__(self, own: Original, batch: int | None = None) -> None:
        super().__init__()
        self._watch = partial(_WithoutLoops, batch) if batch else nullcontext
        self.model, self.figures = own.model, torch.nn.ModuleList(own.functions.values())
        self._results = own.results

    def forward(self, *xs: Value) -> dict[str, Value]:
        owners = (each._buffers for each in self.model.modules())
        held = [(own, n, x) for own in owners for n, x in own.items() if x is not None]
        # A trace does not see `x.data = y`.
        data = property(torch.Tensor.detach, lambda x, new: x.detach().copy_(new))
        with patch.object(torch.Tensor, "data", data), self._watch():
            results = self._results(xs, self.training)
        # Nor does it see `self.buffer = y`.
        for buffers, name, old in held:
            if (new := buffers.get(name)) is not old and new is not None and new.shape == old.shape:
                buffers[name] = old
                old.detach().copy_(new)
        return results


class _WithoutLoops(TorchFunctionMode):
    """Stops a loop over the examples, which would take many minutes at a trace's batch size."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self._batch = batch

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "__getitem__" and args[0].ndim:
            length, index = args[0].shape[0], args[1]
            index = index[0] if isinstance(index, tuple) and index else index
            if type(length) is type(index) is int and picks_an_example(index, length, self._batch):
                raise Unsupported(LOOPS_OVER_EXAMPLES)
        return function(*args, **kwargs or {})


def _exported(model: _Results, xs: Sequence[Value]) -> Any:
    with _without_branches(), warnings.catch_warnings():
        # Purity judges such attributes.
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        return torch.export.export(model, tuple(xs), strict=False)


def _is_read(program: Any, buffer: str) -> bool:
    """Say whether a buffer reaches the results, or a write to floats."""
    reached = {e.arg.name for e in program.graph_signature.input_specs if e.target == buffer}
    for node in program.graph.nodes:
        if not reached.isdisjoint(each.name for each in node.all_input_nodes):
            reached.add(node.name)
            is_write = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
            if node.op == "output" or (is_write and node.meta["val"].is_floating_point()):
                return True
    return False


def _without_fast_path() -> AbstractContextManager[object]:
    """A transformer's path for inference inspects its padding, and fails on a batch of zeros."""
    return patch.object(torch.backends.mha, "_is_fastpath_enabled", False)


@contextmanager
def _without_branches() -> Iterator[None]:
    """Spare a trace the places where PyTorch's own code looks at values, to the same result."""
    with (
        _without_fast_path(),
        recurrent.padding_packed_sequences(),
        patch.object(torch.distributions.Distribution, "_validate_args", False),
        patch.object(torch.nn.functional, "gaussian_nll_loss", gaussian_nll_loss),
        patch.object(torch, "ctc_loss", ctc_loss),
        patch.object(transformer, "_detect_is_causal_mask", lambda _, said, __=None: said is True),
    ):
        yield


class _OperatorLog(TorchDispatchMode):
    """Notes each operator, with the floats that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[object] = []

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        is_arithmetic = torch.Tag.pointwise in op.tags
        numbers = [x for x in args if isinstance(x, int | float if is_arithmetic else float)]
        self.operations.append((op.__name__, *numbers))
        return op(*args, **kwargs or {})
