"""The statements by which a PyTorch or Paddle model starts, and freezes, its layers' tensors."""

import ast
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from crosstrain.port.starts import TORCH_DEFAULT, Start, Tensor
from crosstrain.port.syntax import attribute, code, statements, text_of
from crosstrain.port.targets.target import Named, selector

if TYPE_CHECKING:
    from crosstrain.port.targets.eager import Eager

_MOST_BY_ATTRIBUTE = 2


def starting_statements(tensors: Named, target: "Eager") -> list[ast.stmt]:
    """Each type of layer gets its most common start, and then the exceptions get theirs."""
    layers = defaultdict[str, dict[str, dict[str, Tensor]]](lambda: defaultdict(dict))
    for name, x in tensors.items():
        if x.layer_type:
            layers[x.layer_type][name.rpartition(".")[0]][name.rpartition(".")[2]] = x
    bodies, started = defaultdict[str, list[str]](list), set[Tensor]()
    made: dict[str, list[ast.stmt]] = {}
    for kind, own in layers.items():
        if body := _for_all(list(own.values()), started, target):
            made[key := _text(body)] = body
            bodies[key].append(kind)
    branches: list[ast.stmt] = []
    for key, kinds in reversed(bodies.items()):
        branches = [ast.If(code(f"isinstance(layer, {' | '.join(kinds)})"), made[key], branches)]
    by_type = [ast.For(code("layer"), code(target.each_layer), branches, [])] if branches else []
    return [*by_type, *_by_name(tensors, started, target)]


def _text(body: list[ast.stmt]) -> str:
    return "\n".join(map(text_of, body))


def _for_all(
    layers: list[dict[str, Tensor]], started: set[Tensor], target: "Eager"
) -> list[ast.stmt]:
    """Give the statements for each layer of a type, and add what they get right to `started`."""
    everything = [x for layer in layers for x in layer.values()]
    if all(x.start == TORCH_DEFAULT != x.default for x in everything):
        started.update(everything)
        return statements("uniform_start(layer)")
    body: list[ast.stmt] = []
    for role in dict.fromkeys(role for layer in layers for role in layer):
        own = [layer[role] for layer in layers if role in layer]
        start, count = Counter(map(_start, own)).most_common(1)[0]
        if start is None or start.kind == "values" or count < min(2, len(own)):
            started.update(x for x in own if _start(x) is None)
            continue
        started.update(x for x in own if x.own_start == start)
        place = attribute(code("layer"), [role])
        lines = target.starting(next(x for x in own if x.own_start == start), place)
        is_absent = len(own) < len(layers)
        body += [ast.If(code("x is not None", x=place), lines, [])] if is_absent else lines
    return body


def _start(tensor: Tensor) -> Start | None:
    return None if tensor.start == tensor.default else tensor.own_start


def _by_name(tensors: Named, started: set[Tensor], target: "Eager") -> list[ast.stmt]:
    groups = defaultdict[object, list[str]](list)
    for name, x in tensors.items():
        if x.layer_type and x not in started:
            groups[_text(target.starting(x, code("tensor"))), x.values.tobytes()].append(name)
    found, tests = list[ast.stmt](), list[ast.stmt]()
    parameters = [name for name, x in tensors.items() if not x.is_statistic]
    for names in groups.values():
        if len(names) > _MOST_BY_ATTRIBUTE and set(names) <= set(parameters):
            body = target.starting(tensors[names[0]], code("tensor"))
            tests.append(ast.If(selector(names, parameters), body, []))
            continue
        for name in names:
            found += target.starting(tensors[name], attribute(code("self"), name.split(".")))
    if frozen := [name for name, x in tensors.items() if x.is_frozen and x.layer_type]:
        tests.append(ast.If(selector(frozen, parameters), statements(target.freezing), []))
    if tests := tests + target.regularising(tensors):
        found.append(ast.For(code("name, tensor"), code("self.named_parameters()"), tests, []))
    return found
