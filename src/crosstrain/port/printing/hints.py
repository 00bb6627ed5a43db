"""Suggest names for values and settings, from what a program does with them."""

import math
from collections import defaultdict

from crosstrain.port.lengths import Shape, is_free
from crosstrain.port.program import MOVEMENTS, Op, Program, Value
from crosstrain.port.syntax import Setting

Makers = dict[Value, Op]
_ON_THE_WAY_OUT = ("softmax", "log_softmax", "sigmoid")


def with_hints(program: Program) -> None:
    makers = program.makers()
    _with_attention(program, makers)
    for op in program.ops:
        if op.name == "rotary":
            _with_angles(op, makers)
        elif op.name == "conv" and "weight" in op.args:
            _with_kernel(op, makers)
        elif op.name in ("multiply", "divide"):
            _with_scale(op, makers)
        elif op.name == "recurrent":
            for number, y in enumerate(op.outputs[1:]):
                y.hint = "cell" if op["kind"] == "lstm" and number % 2 else "hidden"
        elif op.name == "split" and len(op.outputs) == 2 and not any(y.hint for y in op.outputs):
            op.outputs[0].hint, op.outputs[1].hint = "first", "second"
    if program.named("attention", "softmax"):
        for op in program.named("reshape"):
            _with_heads(op)
        _with_shared_heads(program)
    for op in program.named("return"):
        x = op["xs"][0]
        while x in makers and makers[x].name in _ON_THE_WAY_OUT:
            x = makers[x]["x"]
        if x in makers and makers[x].name == "linear" and len(op["xs"]) == 1:
            makers[x].args["is_last"] = "layer" in makers[x].args and not makers[x]["layer"].is_tied


def _origin(x: Value, makers: Makers) -> Value:
    while x in makers and makers[x].name in MOVEMENTS:
        x = makers[x]["x"]
    return x


def _with_attention(program: Program, makers: Makers) -> None:
    readers = program.readers()

    def attending(*operands: Value) -> None:
        for x, hint in zip(operands, ("query", "key", "value"), strict=True):
            x.hint = x.hint or hint
            while (op := makers.get(x)) and op.name in (*MOVEMENTS, "rotary", "repeat"):
                x = op["x"]
                if x in makers and makers[x].calls == op.calls and len(readers[x]) == 1:
                    x.hint = hint

    for op in program.ops:
        if op.name == "attention":
            attending(op["query"], op["key"], op["value"])
            for x in [_origin(op["mask"], makers)] if op["mask"] else ():
                x.hint = x.hint or "mask"
        elif op.name == "softmax" and (product := _product_before(op["x"], makers)):
            y, op["x"].hint = op.output, "scores"
            while [each.name for each in readers[y]] in (["dropout"], ["where"]):
                y = readers[y][0].output
            y.hint = "weights"
            values = [x for each in readers[y] for x in each.inputs if x is not y]
            if len(values) == 1 and len(product.inputs) == 2:
                attending(*product.inputs, *values)
            if (biased := makers[op["x"]]).name == "add" and isinstance(bias := biased["b"], Value):
                is_handed = bias in makers and makers[bias].calls != biased.calls
                for x in (_origin(bias, makers), *[bias] * is_handed):
                    x.hint = x.hint or "bias"


def _with_angles(rotary: Op, makers: Makers) -> None:
    """The cosines and sines have names only where they come from another module."""
    for name in ("cos", "sin"):
        x = rotary[name]
        while op := makers.get(x):
            x.hint = name if op.calls != rotary.calls else x.hint
            if op.name == name:
                op["x"].hint = "angles"
            if op.name == name or len(op.inputs) != 1:
                break
            x = op.inputs[0]


def _with_scale(op: Op, makers: Makers) -> None:
    """Mark the factors that may follow from a transformer's width."""
    maker = makers.get(_origin(op["a"], makers)) if isinstance(op["a"], Value) else None
    if not (maker and isinstance(op["b"], int | float)):
        return
    role = "scale" if op.name == "multiply" else "divisor"
    if maker.name == "embedding":
        op.args["b"] = Setting(op["b"], role, family="embedding_scale")
    elif op.output.hint == "query" or "key" in (x.hint for x in maker.inputs):
        op.args["b"] = Setting(op["b"], role, family="attention_scale")


def _product_before(x: Value, makers: Makers) -> Op | None:
    while (op := makers.get(x)) and op.name in ("multiply", "divide", "add", "where"):
        x = op["a"] if isinstance(op["a"], Value) else op["b"]
    return op if op and op.name in ("matmul", "einsum") else None


def _with_kernel(conv: Op, makers: Makers) -> None:
    """Name the lengths of the tensors that a convolution's kernel is computed from."""
    inputs, outputs = (x.shape[conv["channel"]] for x in (conv["x"], conv.output))
    window = conv["size"]
    roles = {inputs * math.prod(window): "fan_in", window[0]: "kernel_size"}
    roles |= {outputs: "out_channels", inputs: "in_channels"}

    def named(shape: Shape) -> Shape:
        own = [roles.get(n, "length") if n != 1 else "" for n in shape]
        own[0] = "out_channels" if shape[0] == outputs else own[0]
        if shape[2:] == window and max(window) > 1:
            own[2:] = ["kernel_size"] * len(window)
        return tuple(Setting(n, role) if role else n for n, role in zip(shape, own, strict=True))

    conv["weight"].hint, waiting = "kernel", [x for x in (conv["weight"], conv["bias"]) if x]
    for op in filter(None, map(makers.get, waiting)):
        if op.calls[: len(conv.calls)] != conv.calls:
            continue
        waiting += [x for x in op.inputs if x not in waiting]
        if op.name == "weight" and op.output.rank:
            op["layer"].shape = named(op.output.shape)
        elif op.name == "reshape" and op["shape"] and not is_free(*op.output.shape):
            op.args["shape"] = named(op.output.shape)


def _with_heads(op: Op) -> None:
    """A last axis that is cut into heads gives them their roles."""
    old, new, shape = op["x"].shape, op.output.shape, op["shape"]
    if len(shape) < 4 or len(new) <= len(old) or is_free(*new[-2:], old[-1]):
        return
    if old[-1] in (new[-2] * new[-1], new[-3] * new[-2] * new[-1]):
        op.args["shape"] = (*shape[:-2], Setting(new[-2], "heads"), Setting(new[-1], "head_size"))


def _with_shared_heads(program: Program) -> None:
    """Where a module has two counts of heads of one size, the smaller is of its keys and values."""
    found = defaultdict[object, list[Setting]](list)
    for op in program.named("reshape"):
        if op["shape"] and getattr(size := op["shape"][-1], "role", "") == "head_size":
            found[op.calls, size.value].append(op["shape"][-2])
    for counts in found.values():
        for each in counts:
            each.role = "heads" if each.value == max(e.value for e in counts) else "kv_heads"
