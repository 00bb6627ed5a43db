"""Translate the graph that `torch.export` gives, an operator at a time."""

import operator
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from crosstrain.graph.symbols import Symbol, Unsupported
from crosstrain.importers import user_code
from crosstrain.importers.torch.float64 import all_arguments, in_float64
from crosstrain.importers.torch.losses import LOSSES
from crosstrain.importers.torch.ops import NUMBERS, OPERATORS, SHAPED_LIKE
from crosstrain.importers.torch.selections import Selections
from crosstrain.importers.tracer import Tracer


class Translator:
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
            with in_float64():
                return node.target(*args, **kwargs)
        if node.target._schema.is_mutable and operation.endswith("_"):
            _refuse_shared_write(node)
        plain = operation.strip("_")
        handler = OPERATORS.get(f"{plain}.{name.partition('.')[2]}") or OPERATORS.get(plain)
        given = tree_map(_as_numpy, all_arguments(node.target, args, kwargs))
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
