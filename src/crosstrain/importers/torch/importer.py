"""Import a PyTorch model, through `torch.export`. `ops.py` has the operators."""

import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules import transformer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from crosstrain.backends.api import Value
from crosstrain.errors import CrosstrainError
from crosstrain.graph import draws
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import calling, modules, original, user_code
from crosstrain.importers.modules import Generators
from crosstrain.importers.original import INPUT, Draws, Pass, PassInputs, Tensor
from crosstrain.importers.torch import by_name
from crosstrain.importers.torch.gradients import noting_functions, watching_hooks
from crosstrain.importers.torch.losses import LOSSES, gaussian_nll_loss
from crosstrain.importers.torch.ops import NUMBERS, OPERATORS, SHAPED_LIKE
from crosstrain.importers.torch.selections import Selections
from crosstrain.importers.tracer import DATA_DEPENDENT, Tracer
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
                stack.enter_context(_in_float64())
                stack.enter_context(watching_hooks(self.gradients))
            self.results(self._tensors_of(xs), False)

    def _forward(self, xs: Sequence[Value], training: bool) -> Any:
        args, named = calling.model_arguments(self._input_spec, xs, self.model.forward)
        return self.model(*args, **named)

    def _function(self, figure: Loss) -> calling.Function:
        with watching_hooks(self.gradients) if self._exact else nullcontext():
            return _Figure(super()._function(figure))

    def variables(self) -> dict[str, Value]:
        """A buffer of integers, or a mask of infinities, is taken as a constant."""
        is_lazy, model = torch.nn.parameter.is_lazy, self.model
        made = {name: x for name, x in model.named_buffers() if not is_lazy(x)}
        buffers = {n: x for n, x in made.items() if x.is_floating_point() and x.isfinite().all()}
        return {name: x for name, x in model.named_parameters() if not is_lazy(x)} | buffers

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
        model, given = _Results(self).train(tracer.training), iter(xs)
        stand_ins = tuple(torch.empty(x.shape, dtype=_DTYPES[tracer.dtype(x)]) for x in xs)
        try:
            with _without_branches():
                program = torch.export.export(model, stand_ins, strict=False)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            if isinstance(error, CrosstrainError):
                raise
            if re.search("data.dependent", f"{type(error).__name__} {cause}", re.IGNORECASE):
                cause = DATA_DEPENDENT
            tracer.refusals.append((cause, user_code.place_of(user_code.frames_of(error), "torch")))
            return {}
        names = {id(each): name for name, each in self.stored().items()}
        held = dict(model.named_parameters(remove_duplicate=False)) | program.constants
        held |= dict(model.named_buffers(remove_duplicate=False))
        inputs = []
        for spec in program.graph_signature.input_specs:
            tensor = held[spec.target] if spec.target else None
            if id(tensor) in names:
                inputs.append(tracer.parameter(names[id(tensor)]))
            elif tensor is None:
                inputs.append(next(given))
            else:
                inputs.append(_as_float64(tensor.detach().clone()))
        figures = {f"figures.{n}": each for n, each in enumerate(self.functions.items())}
        results = _Translator(tracer, figures).read(program.graph_module, inputs)
        return dict(zip(program.call_spec.out_spec.context, results, strict=True))

    def outline(self, xs: Sequence[np.ndarray], training: bool) -> list[object]:
        self.model.train(training)
        dtypes = [{"f": torch.float64, "b": torch.bool}.get(x.dtype.kind, torch.int64) for x in xs]
        with FakeTensorMode(allow_non_fake_inputs=True), _in_float64(), _OperatorLog() as outline:
            pairs = zip(xs, dtypes, strict=True)
            self.results([torch.empty(x.shape, dtype=dtype) for x, dtype in pairs], training)
        return outline.operations

    def _run(self, tensors: Tensors, given: PassInputs) -> Pass:
        self.model.train(given.draw is not None)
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
            stack.enter_context(noting_functions(self.gradients, _in_float64))
            stack.enter_context(_in_float64(given.draw))
            results = self.results([source.clone(), *others], given.draw is not None)
            for label, cotangent in (given.cotangents or {}).items():
                if label in results and (y := results[label]).requires_grad:
                    y.backward(torch.from_numpy(cotangent).reshape(y.shape))
        gradients = {}
        for name, each in leaves.items():
            if each.grad is not None:
                gradients[name], each.grad = each.grad.to_dense().numpy(), None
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

    def __init__(self, own: Original) -> None:
        super().__init__()
        self.model, self.figures = own.model, torch.nn.ModuleList(own.functions.values())
        self._results = own.results

    def forward(self, *xs: Value) -> dict[str, Value]:
        return self._results(xs, self.training)


def _without_fast_path() -> AbstractContextManager[object]:
    """A transformer's path for inference inspects its padding, and fails on a batch of zeros."""
    return patch.object(torch.backends.mha, "_is_fastpath_enabled", False)


@contextmanager
def _without_branches() -> Iterator[None]:
    """Spare a trace the places where PyTorch's own code looks at values, to the same result."""
    with (
        _without_fast_path(),
        patch.object(torch.distributions.Distribution, "_validate_args", False),
        patch.object(torch.nn.functional, "gaussian_nll_loss", gaussian_nll_loss),
        patch.object(transformer, "_detect_is_causal_mask", lambda _, said, __=None: said is True),
    ):
        yield


def _as_float64(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if value is torch.float32 else value


class _Float64Mode(TorchDispatchMode):
    """Keeps a model that casts to float32 in float64, and hands it its graph's draws."""

    def __init__(self, draw: Draws | None) -> None:
        super().__init__()
        self._draw = draw

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        result = op(*tree_map(_as_float64, args), **tree_map(_as_float64, kwargs or {}))
        name = op.overloadpacket.__name__.rstrip("_")
        is_write = op._schema.is_mutable and op.overloadpacket.__name__.endswith("_")
        if is_write and isinstance(args[0], torch.Tensor) and result is not args[0]:
            # It wrote to a float64 copy.
            result = args[0].copy_(result)
        if self._draw and name in ("bernoulli", "rand", "rand_like", "uniform"):
            shape, given = tuple(result.shape), _arguments(op, args, kwargs or {})
            if name == "bernoulli":
                chances = given[0] if op.__name__ == "bernoulli.default" else given[1]
                chance = float(torch.as_tensor(chances, dtype=torch.float64).flatten()[0])
                values = draws.is_below(self._draw(shape), chance)
            else:
                values = self._draw.uniform(shape, *(given[1:3] if name == "uniform" else (0, 1)))
            result.copy_(torch.as_tensor(values))
        return result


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


@contextmanager
def _in_float64(draw: Draws | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stack.enter_context(_Float64Mode(draw))
        yield


def _arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """List all of an operator's arguments in its schema's order, with their defaults."""
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]


class _Translator:
    """Translates an exported graph, and computes the values that no input or weight reaches."""

    def __init__(self, tracer: Tracer, figures: Mapping[str, tuple[str, Any]]) -> None:
        """`figures` has the label and the module of each loss and metric, by its path."""
        self._tracer, self._figures, self._selections = tracer, figures, Selections(tracer)
        self._calls: dict[str, str] = {}

    def read(self, module: Any, inputs: list[Any]) -> Any:
        values, given = dict[Any, Any](), iter(inputs)
        for node in module.graph.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            else:
                values[node] = self._call(node, args, kwargs)
        return None

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
        tracer, name = self._tracer, getattr(node.target, "__name__", str(node.target))
        stack = {
            call: (path.removeprefix("model."), str(kind).rpartition(".")[2])
            for call, (path, kind) in node.meta.get("nn_module_stack", {}).items()
            if path.startswith("model.")
        }
        place = user_code.place_of(user_code.frames_in(node.meta.get("stack_trace") or ""), "torch")
        paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
        label, figure = next(filter(None, map(self._figures.get, paths)), (None, None))
        if figure and place == user_code.UNKNOWN_PLACE:
            place = figure.place
        tracer.enter(label or name.partition(".")[0], list(stack.values()), place)
        try:
            with tracer.tagging("float32") if figure else nullcontext():
                result = self._result(node, name, args, kwargs)
        except Exception as error:
            made = node.meta.get("val")
            shapes = [
                [n if isinstance(n, int) else 1 for n in getattr(x, "shape", ())]
                for x in tree_leaves(made)
            ]
            stand_ins = tracer.refuse(name.partition(".")[0], error, place, map(tuple, shapes))
            return stand_ins if isinstance(made, list | tuple) else stand_ins[0]
        if isinstance(result, Symbol):
            # A module's output is the last thing that its first call computes.
            for call, (path, _) in stack.items():
                if self._calls.setdefault(path, call) == call:
                    tracer.modules[path] = result
        return result

    def _result(self, node: Any, name: str, args: Any, kwargs: Any) -> Any:
        tracer, operation = self._tracer, name.partition(".")[0]
        if node.target is operator.getitem:
            return args[0][args[1]]
        if name == "wrap_with_set_grad_enabled":
            ys = self.read(args[1], args[2:])
            held = [tracer.apply("stop_gradient", y) if isinstance(y, Symbol) else y for y in ys]
            return ys if args[0] else held
        if name == "wrap_with_autocast":
            with tracer.tagging("float32", not args[2] or args[1] == torch.float32):
                return self.read(args[4], args[5:])
        if operation.startswith(("_assert", "sym_constrain")):
            return None
        if name in NUMBERS and not hasattr(node.target, "_schema"):
            return NUMBERS[name](tracer, *args)
        if not hasattr(node.target, "_schema"):
            raise Unsupported("it depends on the data" if name in ("cond", "while_loop") else "")
        if operation in SHAPED_LIKE and isinstance(args[0], Symbol):
            args = (torch.empty(args[0].shape, dtype=node.args[0].meta["val"].dtype), *args[1:])
        is_constant = not any(isinstance(each, Symbol) for each in tree_leaves((args, kwargs)))
        if is_constant and torch.Tag.nondeterministic_seeded not in node.target.tags:
            with _in_float64():
                return node.target(*args, **kwargs)
        if node.target._schema.is_mutable and operation.endswith("_"):
            _refuse_shared_write(node)
        plain = operation.strip("_")
        handler = OPERATORS.get(f"{plain}.{name.partition('.')[2]}") or OPERATORS.get(plain)
        given = tree_map(_as_numpy, _arguments(node.target, args, kwargs))
        made = node.meta.get("val")

        def translate(made: Any, *given: Any) -> Any:
            if plain in LOSSES:
                # Autocast keeps losses in float32.
                with tracer.tagging("float32"):
                    return LOSSES[plain](tracer, *given)
            if handler is None:
                raise Unsupported
            dtype = str(getattr(made, "dtype", ""))
            return tracer.computed(lambda: handler(tracer, made, *given), dtype)

        if tracer.may_cross and self._selections.applies(plain, node, given):
            return self._selections.result(plain, node, given, translate)
        return translate(made, *given)


def _as_numpy(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


def _refuse_shared_write(write: Any) -> None:
    """Later readers of the tensor itself are given the new value. Its other views would not be."""

    def base(node: Any) -> Any:
        returns = getattr(getattr(node.target, "_schema", None), "returns", ())
        is_view = node.target is operator.getitem or any(each.alias_info for each in returns)
        return base(node.args[0]) if is_view and hasattr(node.args[0], "target") else node

    nodes, root = list(write.graph.nodes), base(write)
    if root.op == "placeholder" and not root.name.startswith("xs_"):
        raise Unsupported("it changes a weight or a buffer of the model")
    place = nodes.index(write)
    views = {node for node in nodes[:place] if base(node) is root}
    if any(not views.isdisjoint(node.all_input_nodes) for node in nodes[place + 1 :]):
        raise Unsupported("it writes in place to a tensor that is read again through another view")
