"""Sort a program's operations into modules."""

import ast
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import Any

from crosstrain.port.passes.calls import Calls, Chain, chain_of, dissolve
from crosstrain.port.printing.loops import with_comprehensions, with_loops
from crosstrain.port.printing.modules import Member, Module, Own, Step
from crosstrain.port.printing.naming import argument_names, name_members
from crosstrain.port.program import Call, Op, Program, Value, shared_start, substitute
from crosstrain.port.program import Module as Source
from crosstrain.port.syntax import Operand, attribute, code, literal, outline, replaced, settings
from crosstrain.port.targets.target import Target, parts_of
from crosstrain.port.tensors import Tensors
from crosstrain.port.weights import Layer

CONTAINERS = ("Sequential", "Functional", "Model", "residual")
"""The classes of a framework's own that only hold other layers."""
_ALWAYS_LAYERS = ("dropout",)


class _Dissolve(Exception):
    """A module is better written in its callers."""


def tree_of(program: Program, tensors: Tensors, target: Target, kind: str) -> Module:
    paths = [op.calls[0].module.path if op.calls else op.label for op in program.ops]
    if any(paths) and all(len(path) == 1 and path[0].isdigit() for path in paths if path):
        # The model itself is a sequence.
        for op in (op for op in program.ops if op.name != "return"):
            op.calls = (Call(Source(("",), "Sequential")), *op.calls)
    while True:
        try:
            return _Tree(program, tensors, target).module((), kind)
        except _Dissolve as which:
            dissolve(program, which.args[0])


class _Tree:
    def __init__(self, program: Program, tensors: Tensors, target: Target) -> None:
        self._tensors, self._target, self._inputs = tensors, target, program.inputs
        self._owners: dict[Layer, Chain] = {}
        self._first: dict[Layer, Op] = {}
        for op in (op for op in program.ops if "layer" in op.args):
            layer, chain = op["layer"], chain_of(op.calls)
            if layer.kind == "tensor" or op.name != "weight":
                self._owners[layer] = shared_start(chain, self._owners.get(layer, chain))
                self._first.setdefault(layer, op)
        self._program = Program(program.inputs, self._with_references(program.ops))
        self._makers, self._readers = self._program.makers(), self._program.readers()
        self._inside = defaultdict[Calls, list[Op]](list)
        for op in self._program.ops:
            for depth in range(len(op.calls) + 1):
                self._inside[op.calls[:depth]].append(op)
        self._members: dict[Any, Member] = {}
        self._modules: dict[Chain, Module] = {}
        self._outlines: dict[Chain, object] = {}

    def _with_references(self, ops: list[Op]) -> list[Op]:
        """A module that reads another's tensor, or calls its layer, is handed it from above."""
        found, known, same = [], dict[Any, Value](), dict[Value, Value]()
        written = {op["tensor"] for op in ops if op.name == "assign"}
        for op in map(replace, ops):
            substitute(op, same)
            if layer := op.args.get("layer"):
                calls = op.calls[: len(shared_start(chain_of(op.calls), self._owners[layer]))]
                key = layer, calls, op.name == "weight", not written.isdisjoint(op.outputs)
                if op.name == "weight":
                    same[op.output] = known.setdefault(key, op.output)
                    op.calls, op.training = calls, None
                    if same[op.output] is not op.output:
                        continue
                elif calls != op.calls:
                    if key not in known:
                        known[key] = Value((), "layer", op.name)
                        found.append(Op("reference", {"layer": layer}, (known[key],), calls))
                    op.args["callee"] = known[key]
            found.append(op)
        return found

    def module(self, calls: Calls, kind: str, training: bool | None = None) -> Module:
        chain = chain_of(calls)
        is_first = chain not in self._modules
        module = self._modules.setdefault(chain, Module(kind, is_anonymous=kind in CONTAINERS))
        inputs, outputs = self._ends(calls)
        items = self._items(calls)
        is_numbered = bool(calls) and self._is_numbered(items, len(calls))
        is_sequence = is_numbered and self._is_chain(items, inputs, outputs)
        # Keras cannot call a layer without an argument, such as one that makes a weight.
        if not inputs or (is_numbered and module.is_anonymous and not is_sequence):
            raise _Dissolve(chain)
        counts = defaultdict[Any, int](int)
        steps = [self._step(each, module, chain, is_sequence, counts) for each in items]
        if calls:
            steps.append(
                Step(code("x", x=outputs[0] if len(outputs) == 1 else (*outputs,)), None, "return")
            )
        for step in steps:
            step.training = None if step.training == training else step.training
        if is_first:
            module.is_sequence, module.inputs = is_sequence, inputs
            module.arguments = argument_names(inputs, not calls, self._target)
            name_members(module, self._target)
        steps = with_loops(with_comprehensions(steps))
        for step in (each for own in steps for each in (own, *own.body)):
            step.code = replaced(step.code, self._reference)
        trees = [*map(Operand, inputs), *(tree for each in steps for tree in each.trees)]
        own = outline(trees), [each.value for tree in trees for each in settings(tree)]
        if self._outlines.setdefault(chain, own) != own:
            raise _Dissolve(chain)
        module.steps = steps if is_first else module.steps
        return module

    def _reference(self, node: Any) -> Any:
        return attribute(ast.Name("self"), node.member.path) if isinstance(node, Own) else node

    def _ends(self, calls: Calls) -> tuple[list[Value], list[Value]]:
        if not calls:
            return self._inputs, []
        ops = self._inside[calls]
        made = [y for op in ops for y in op.outputs]
        read = dict.fromkeys(x for op in ops for x in op.inputs)
        inputs = sorted(
            (
                x
                for x in read
                if x not in self._makers or self._makers[x].calls[: len(calls)] != calls
            ),
            key=lambda x: (
                x.dtype in ("size", "layer"),
                x in self._makers and self._makers[x].name == "weight",
                x.dtype == "bool" or "mask" in x.hint or x.hint == "bias",
            ),
        )
        outputs = [
            y for y in made if any(op.calls[: len(calls)] != calls for op in self._readers[y])
        ]
        guards = {self._makers[y].training for y in outputs}
        if (
            guards - {None}
            and len({op.training for op in ops if op.name not in ("weight", "reference")}) > 1
        ):
            raise _Dissolve(chain_of(calls))
        return inputs, outputs

    def _items(self, calls: Calls) -> list[Op | Calls]:
        """List a call's own operations and inner calls, each after all that it reads."""
        depth, done = len(calls), dict[Any, None]()

        def item_of(op: Op) -> Any:
            return op.calls[: depth + 1] if len(op.calls) > depth else op

        def visit(item: Any, waiting: tuple[Any, ...]) -> None:
            if item in waiting:
                raise _Dissolve(chain_of(next(e for e in (item, *waiting) if isinstance(e, tuple))))
            if item in done:
                return
            for x in (x for op in self._inside.get(item, [item]) for x in op.inputs):
                maker = self._makers.get(x)
                if maker and maker.calls[:depth] == calls and item_of(maker) != item:
                    visit(item_of(maker), (*waiting, item))
            done[item] = None

        # A shape is read as soon as it can be, so that its tensor's variable is free again.
        shapes = [op for op in self._inside[calls] if op.name == "shape" and op.calls == calls]
        for op in (None, *self._inside[calls]):
            if op:
                visit(item_of(op), ())
            for each in shapes:
                maker = self._makers.get(each["x"])
                if not maker or maker.calls[:depth] != calls or item_of(maker) in done:
                    visit(each, ())
        return list(done)

    def _is_numbered(self, items: list[Op | Calls], depth: int) -> bool:
        paths = [each.label if isinstance(each, Op) else each[depth].module.path for each in items]
        return any(paths) and all(len(path) == 1 and path[0].isdigit() for path in paths if path)

    def _is_chain(self, items: list[Op | Calls], inputs: list[Value], outputs: list[Value]) -> bool:
        keys = [e.args.get("layer", e) if isinstance(e, Op) else chain_of(e) for e in items]
        for item in items:
            ends = (item.inputs, [*item.outputs]) if isinstance(item, Op) else self._ends(item)
            takes_one_tensor = len(inputs) == 1 and inputs[0].dtype != "size"
            if ends[0] != inputs or not takes_one_tensor or len(ends[1]) != 1:
                return False
            if (item if isinstance(item, Op) else self._inside[item][-1]).training is not None:
                return False
            if isinstance(item, Op) and not self._is_plain_layer(item):
                return False
            inputs = ends[1]
        return inputs == outputs and len(set(keys)) == len(keys)

    def _is_plain_layer(self, op: Op) -> bool:
        has_form = "layer" in op.args or self._target.stateless_layer(op) is not None
        return has_form and op.name != "weight" and self._target.call(op)[0] == "layer(x)"

    def _step(
        self, item: Op | Calls, module: Module, chain: Chain, is_sequence: bool, counts: Any
    ) -> Step:
        if not isinstance(item, Op):
            return self._call(item, module)
        op, target = item, self._target
        if op.name in ("weight", "reference"):
            return Step(self._path_to(op, chain), op.output, "reference")
        if op.name == "by_mode":
            choice = code("a if mode else b", **op.args, mode=code(target.is_training))
            return Step(choice, op.output, op.name)
        if op.name == "return":
            return Step(_returned(op), None, "return", op.training)
        member = None
        is_kept = op.label and op.name in target.keeps_stateless and not op.args.get("value")
        needs_layer = op.name in _ALWAYS_LAYERS or "layer" in op.args or not target.has_function(op)
        if "layer" in op.args:
            member = self._member(op["layer"])
        elif (is_sequence or is_kept or needs_layer) and (made := target.stateless_layer(op)):
            # The source may call one layer, such as a pool, in several places.
            key = chain, op.label, outline(made), *(each.value for each in settings(made))
            counts[key] += is_sequence or not op.label
            member = self._held(module, (key, counts[key]), Member(op.label, op.name, made))
        if not member:
            result = (
                op.outputs
                if len(op.outputs) > 1 or op.name in ("shape", "unbind")
                else op.outputs and op.output
            )
            return Step(target.expression(op), result or None, op.name, op.training)
        form, result = target.call(op)
        callee = Operand(op["callee"]) if "callee" in op.args else Own(member)
        tree = code(form, **parts_of(op) | {"layer": callee}) if isinstance(form, str) else form
        tree = replaced(
            tree, lambda e: callee if getattr(e, "value", None) is op.args.get("layer", 0) else e
        )
        return Step(tree, result, op.name, op.training, None if "callee" in op.args else member)

    def _held(self, module: Module, key: Any, member: Member) -> Member:
        if key not in self._members:
            self._members[key] = member
            module.members.append(member)
        return self._members[key]

    def _member(self, layer: Layer) -> Member:
        if layer in self._members:
            return self._members[layer]
        op, tensors, owner = self._first[layer], self._tensors[layer], self._owners[layer]
        made = self._target.lone(tensors[""]) if "" in tensors else self._target.layer(op, tensors)
        for each in tensors.values() if "" not in tensors else ():
            each.layer_type = (
                ast.unparse(made.func)
                if isinstance(made, ast.Call) and self._target.stacks_states
                else layer.kind
            )
        inner = tuple(part for call in op.calls[len(owner) :][-1:] for part in call.module.path)
        member = Member(op.label or inner, layer.kind, made, tensors)
        return self._held(self._modules[owner], layer, member)

    def _path_to(self, op: Op, chain: Chain) -> ast.expr:
        layer, target = op["layer"], self._target
        owner, member = self._owners[layer], self._member(layer)
        members = [*(self._members[owner[: n + 1]] for n in range(len(chain), len(owner))), member]
        tree: ast.expr = Own(members[0])
        for outer, inner in pairwise(members):
            assert isinstance(outer.made, Module)
            tree = attribute(tree, outer.made.place_of(inner, target.sequence_part))
        if op.name == "reference":
            return tree
        op.output.hint = "weight"
        tree = attribute(tree, filter(None, list(member.tensors)[:1]))
        return (
            tree
            if any(e.name == "assign" for e in self._readers[op.output])
            and len(self._readers[op.output]) == 1
            else target.read(tree)
        )

    def _call(self, calls: Calls, module: Module) -> Step:
        source, (inputs, outputs) = calls[-1].module, self._ends(calls)
        guards = {
            op.training for op in self._inside[calls] if op.name not in ("weight", "reference")
        }
        training = guards.pop() if len(guards) == 1 else None
        child = self.module(calls, source.kind, training)
        member = self._held(module, chain_of(calls), Member(source.path, source.kind, child))
        pairs = list(zip(child.arguments, inputs, strict=True))
        # Keras takes only tensors by position.
        named = [
            (k, x)
            for k, x in pairs
            if x.dtype in ("size", "layer") and self._target.name == "keras"
        ]
        given = [Operand(x) for k, x in pairs if (k, x) not in named]
        tree = ast.Call(Own(member), given, [ast.keyword(k, Operand(x)) for k, x in named])  # type: ignore[arg-type]
        return Step(
            tree,
            outputs[0] if len(outputs) == 1 else tuple(outputs) or None,
            "module",
            training,
            member,
        )


def _returned(op: Op) -> ast.expr:
    """`keys` has the path of each tensor in the tuples and dictionaries that the model returns."""

    def nested(entries: list[tuple[tuple[str, ...], Value]]) -> ast.expr:
        if not entries[0][0]:
            return Operand(entries[0][1])
        parts = defaultdict[str, list[Any]](list)
        for (key, *rest), x in entries:
            parts[key].append((tuple(rest), x))
        values = list(map(nested, parts.values()))
        is_tuple = all(map(str.isdigit, parts))
        return ast.Tuple(values) if is_tuple else ast.Dict(list(map(literal, parts)), values)

    return nested(
        [(tuple(key.split("/")[1:]), x) for key, x in zip(op["labels"], op["xs"], strict=True)]
    )
