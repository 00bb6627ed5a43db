"""Translate the graph that `torch.export` gives, an operator at a time."""

import math
import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from crosstrain.errors import CrosstrainError
from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import user_code
from crosstrain.importers.operators import Handler
from crosstrain.importers.torch import indexing, layers, memory, randomness, recurrent
from crosstrain.importers.torch.decompositions import decomposed
from crosstrain.importers.torch.float64 import all_arguments, as_float64, in_float64
from crosstrain.importers.torch.losses import LOSSES
from crosstrain.importers.torch.memory import Cell, View
from crosstrain.importers.torch.ops import FILLS, NUMBERS, OPERATORS, SHAPED_LIKE
from crosstrain.importers.torch.selections import Selections
from crosstrain.importers.tracer import Tracer

HANDLERS = OPERATORS | indexing.OPERATORS | layers.OPERATORS | recurrent.OPERATORS
HANDLERS |= randomness.OPERATORS


class Translator:
    """Translates an exported graph, and computes the values that no input or weight reaches."""

    def __init__(self, tracer: Tracer, figures: Mapping[str, tuple[str, Any]]) -> None:
        """`figures` has the label and the module of each loss and metric, by its path."""
        self._tracer, self._figures, self._selections = tracer, figures, Selections(tracer)
        self._calls: dict[str, str] = {}
        self._decomposing: list[Any] = []
        self._without_gradients = False

    def read(self, module: Any, inputs: Sequence[Cell]) -> Any:
        """Give the cells of the module's results."""
        cells, given = dict[Any, Cell](), iter(inputs)
        for node in module.graph.nodes:
            if node.op == "output":
                return map_arg(node.args[0], cells.__getitem__)
            if node.op == "placeholder":
                cells[node] = next(given)
            elif node.op == "get_attr":
                cells[node] = Cell(getattr(module, node.target))
            else:
                call = self._cell if self._decomposing else self._call
                cells[node] = call(node, *map_arg((node.args, node.kwargs), cells.__getitem__))
        return None

    def _call(self, node: Any, args: Any, kwargs: Any) -> Cell:
        tracer, operation = self._tracer, _name(node).partition(".")[0]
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
        tracer.enter(label or operation, list(stack.values()), place)
        try:
            with tracer.tagging("float32") if figure else nullcontext():
                cell = self._cell(node, args, kwargs)
        except Exception as error:
            made = node.meta.get("val")
            shapes = [
                [n if isinstance(n, int) else 1 for n in getattr(x, "shape", ())]
                for x in tree_leaves(made)
            ]
            if not (tracer.refusals or isinstance(error, Unsupported | CrosstrainError)):
                error = Unsupported(f"with these arguments ({type(error).__name__}: {error})")
            stand_ins = tracer.refuse(operation, error, place, map(tuple, shapes))
            return Cell(stand_ins if isinstance(made, list | tuple) else stand_ins[0])
        if isinstance(cell.value, Symbol):
            # A module's output is the last thing that its first call computes.
            for call, (path, _) in stack.items():
                if self._calls.setdefault(path, call) == call:
                    tracer.modules[path] = cell.value
        return cell

    def _cell(self, node: Any, args: Any, kwargs: Any) -> Cell:
        name = _name(node)
        if node.target is operator.getitem:
            return _item(*args)
        if name == "wrap_with_set_grad_enabled":
            return Cell(self._with_gradients(args[0], args[1].value, args[2:]))
        if name == "wrap_with_autocast":
            with self._tracer.tagging("float32", not args[2] or args[1] == torch.float32):
                return Cell(self.read(args[4].value, args[5:]))
        target = kwargs.get("out") or (args[0] if _writes(node) else None)
        kwargs = {key: each for key, each in kwargs.items() if key != "out"}
        given, named = values_of((args, kwargs))
        result = self._result(node, given, named)
        if target is not None and not _reshapes_in_place(node):
            return self._written(node, target, result, given)
        base = args[0] if args else None
        if not isinstance(base, Cell) or not memory.shares_memory(_made(node), _made(node.args[0])):
            return Cell(result)

        def put(old: Any, new: Any) -> Any:
            options = all_arguments(node.target, given, named)[1:]
            return memory.put_back(self._tracer, _plain(node), *as_numpy((old, new)), *options)

        return View(result, base, lambda x: self._result(node, (x, *given[1:]), named), put)

    def _written(self, node: Any, target: Cell, result: Any, given: Any) -> Cell:
        tracer = self._tracer
        if given and result is given[0] and isinstance(result, torch.Tensor):
            return target  # PyTorch has written to a constant, and so to all its views.
        result, shape = as_numpy(result), _made(node).shape
        if not isinstance(result, Symbol) or tuple(result.shape) != tuple(shape):
            result = tracer.expand(tracer.lift(result), shape)
        if self._without_gradients:
            result = memory.unseen(tracer, target.read(), result)
        target.write(result)
        return target

    def _with_gradients(self, is_enabled: bool, module: Any, inputs: Sequence[Cell]) -> list[Cell]:
        outer, self._without_gradients = self._without_gradients, not is_enabled
        try:
            cells, given = self.read(module, inputs), set(map(id, inputs))
        finally:
            self._without_gradients = outer

        def held(y: Any) -> Any:
            return self._tracer.apply("stop_gradient", y) if isinstance(y, Symbol) else y

        put = partial(memory.unseen, self._tracer)
        return [
            e if is_enabled or id(e) in given else View(held(e.read()), e, held, put) for e in cells
        ]

    def _result(self, node: Any, args: Any, kwargs: Any) -> Any:
        name, plain = _name(node), _plain(node)
        if plain.startswith(("assert", "sym_constrain", "record_function")):
            return None
        if not hasattr(node.target, "_schema"):
            if name in NUMBERS:
                return NUMBERS[name](self._tracer, *args)
            raise Unsupported("it depends on the data" if name in ("cond", "while_loop") else "")
        if (constant := self._constant(node, args, kwargs)) is not NotImplemented:
            return constant
        given = as_numpy(all_arguments(node.target, args, kwargs))
        if plain not in ("batch_norm", "instance_norm"):
            # Those two move their statistics without saying so.
            given = tree_map_only(Symbol, self._tracer.latest, given)
        translate = partial(self._translated, node, args, kwargs)
        if self._tracer.may_cross and self._selections.applies(plain, node, given):
            return self._selections.result(plain, node, given, translate)
        return translate(_made(node), *given)

    def _constant(self, node: Any, args: Any, kwargs: Any) -> Any:
        """Compute a result that no input, weight or draw decides. Otherwise give NotImplemented."""
        plain, made = _plain(node), _made(node)
        # A graph has no empty tensors. A narrow layer may have one, as with `width // 16`.
        if isinstance(made, torch.Tensor) and 0 in map(_length, made.shape):
            return as_float64(torch.zeros(made.shape, dtype=made.dtype))
        if (fill := FILLS.get(plain.removeprefix("new_").removesuffix("_like"))) and _is_huge(made):
            given = as_numpy(all_arguments(node.target, args, kwargs))
            value = fill(*given[plain.startswith("new") :])
            return HANDLERS["fill"](self._tracer, made, None, value)
        if plain in SHAPED_LIKE and isinstance(args[0], Symbol):
            args = (torch.empty(args[0].shape, dtype=_made(node.args[0]).dtype), *args[1:])
        varies = any(isinstance(each, Symbol) for each in tree_leaves((args, kwargs)))
        if varies or _is_random(node) or "out" in node.kwargs:
            return NotImplemented
        with in_float64():
            result = node.target(*tree_map(_as_tensor, args), **kwargs)
        # Whatever the memory held would become a part of the graph.
        return result.zero_() if "empty" in plain else result

    def _translated(self, node: Any, args: Any, kwargs: Any, made: Any, *given: Any) -> Any:
        """Use the operator's own handler, or else PyTorch's decomposition of it."""
        tracer, plain = self._tracer, _plain(node)
        if plain in LOSSES:
            # Autocast keeps losses in float32.
            with tracer.tagging("float32"):
                return LOSSES[plain](tracer, *given)
        if any(x.is_complex() for x in tree_leaves(made) if isinstance(x, torch.Tensor)):
            raise Unsupported("it gives complex numbers")
        if handler := _handler(node):
            call = partial(_on_one_value, handler) if _is_along_one_value(node, given) else handler
            dtype = str(getattr(made, "dtype", ""))
            result = tracer.computed(partial(call, tracer, made, *given), dtype)
            if result is not NotImplemented:
                return result
        return self._decomposed(node, made, args, kwargs)

    def _decomposed(self, node: Any, made: Any, args: Any, kwargs: Any) -> Any:
        # The original would be handed no draws for any other form of a random operator.
        is_unmatched = _is_random(node) and not node.target._can_decompose()
        if is_unmatched or node.target in self._decomposing:
            raise Unsupported
        leaves = tree_leaves((args, kwargs))
        types = map_arg((node.args, {key: node.kwargs[key] for key in kwargs}), _made)
        pairs = iter(leaves)

        def with_own_shape(like: Any) -> Any:
            """A selection has more rows here than PyTorch knows of."""
            x = next(pairs)
            is_tensor = isinstance(like, torch.Tensor)
            return torch.empty(x.shape, dtype=like.dtype, device="meta") if is_tensor else like

        module, places = decomposed(node.target, *tree_map(with_own_shape, types))
        outer, self._without_gradients = self._without_gradients, False
        self._decomposing.append(node.target)
        try:
            return values_of(self.read(module, [Cell(leaves[n]) for n in places]))
        finally:
            self._decomposing.pop()
            self._without_gradients = outer


def values_of(cells: Any) -> Any:
    return tree_map(lambda each: each.read() if isinstance(each, Cell) else each, cells)


def as_numpy(values: Any) -> Any:
    return tree_map(lambda x: x.numpy(force=True) if isinstance(x, torch.Tensor) else x, values)


def _as_tensor(value: Any) -> Any:
    """A handler may have left a constant as NumPy's."""
    return torch.tensor(value) if hasattr(value, "__array_interface__") else value


def _is_along_one_value(node: Any, given: Sequence[Any]) -> bool:
    """PyTorch lets a tensor with no axes be indexed, sorted or reduced along its axis 0."""
    has_axis = any(each.name in ("dim", "dim0") for each in node.target._schema.arguments)
    is_bare = any(getattr(each, "shape", None) == () for each in given[:1])
    return has_axis and is_bare and "squeeze" not in _name(node)


def _on_one_value(handler: Any, t: Tracer, made: Any, *given: Any) -> Any:
    widened = (t.reshape(x, (1,)) if getattr(x, "shape", None) == () else x for x in given)
    result = handler(t, made, *widened)
    if isinstance(result, list):
        return [t.reshape(y, like.shape) for y, like in zip(result, made, strict=True)]
    return result if result is NotImplemented else t.reshape(result, made.shape)


def _item(whole: Cell, place: int) -> Cell:
    if isinstance(item := whole.read()[place], Cell):
        return item

    def put(items: Any, new: Any) -> list[Any]:
        return [new if n == place else each for n, each in enumerate(items)]

    return (
        View(item, whole, lambda items: items[place], put)
        if whole.root is not whole
        else Cell(item)
    )


def _name(node: Any) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _plain(node: Any) -> str:
    """Name the operator without its overload. One that works in place has its twin's name."""
    name = _name(node).partition(".")[0]
    return name.strip("_").removeprefix("i") if name.startswith("__i") else name.strip("_")


def _handler(node: Any) -> Handler | None:
    plain, overload = _plain(node), _name(node).partition(".")[2]
    if node.target.namespace == "prims":
        return HANDLERS.get(f"prims.{plain}")
    return HANDLERS.get(f"{plain}.{overload}") or HANDLERS.get(plain)


def _is_random(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in node.target.tags


def _made(node: Any) -> Any:
    return node.meta.get("val")


def _is_huge(made: Any) -> bool:
    """A trace's batch is large, so such a constant would fill the memory."""
    return math.prod(_length(each) or 1 for each in made.shape) > 2**25


def _length(length: Any) -> int | None:
    """Comparing a length that depends on the data would raise an error."""
    return length if isinstance(length, int) else None


def _writes(node: Any) -> bool:
    schema = getattr(node.target, "_schema", None)
    first = schema and schema.arguments and schema.arguments[0].alias_info
    return bool(first and first.is_write)


def _reshapes_in_place(node: Any) -> bool:
    return torch.Tag.inplace_view in node.target.tags
