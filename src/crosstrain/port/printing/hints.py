"""Suggest names for values and settings, from what a program does with them."""

from crosstrain.port.lengths import is_free
from crosstrain.port.program import MOVEMENTS, Op, Program, Value
from crosstrain.port.syntax import Setting

_ON_THE_WAY_OUT = ("softmax", "log_softmax", "sigmoid")


def with_hints(program: Program) -> None:
    makers, readers = program.makers(), program.readers()

    def origin(x: Value) -> Value:
        while x in makers and makers[x].name in MOVEMENTS:
            x = makers[x]["x"]
        return x

    def attending(*operands: Value) -> None:
        for x, hint in zip(operands, ("query", "key", "value"), strict=True):
            start = origin(x)
            if start in makers and makers[start].name in ("split", "unbind"):
                start.hint = hint
            x.hint = x.hint or hint

    for op in program.ops:
        if op.name == "attention":
            attending(op["query"], op["key"], op["value"])
            for x in [origin(op["mask"])] if op["mask"] else ():
                x.hint = x.hint or "mask"
        elif op.name == "softmax" and (product := _product_before(op["x"], makers)):
            y, op["x"].hint = op.output, "scores"
            while [each.name for each in readers[y]] == ["dropout"]:
                y = readers[y][0].output
            y.hint = "weights"
            values = [x for each in readers[y] for x in each.inputs if x is not y]
            if len(values) == 1 and len(product.inputs) == 2:
                attending(*product.inputs, *values)
            if (biased := makers[op["x"]]).name == "add" and isinstance(biased["b"], Value):
                origin(biased["b"]).hint = origin(biased["b"]).hint or "bias"
        elif op.name == "recurrent":
            for number, y in enumerate(op.outputs[1:]):
                y.hint = "cell" if op["kind"] == "lstm" and number % 2 else "hidden"
    for op in program.named("split"):
        if len(op.outputs) == 2 and not any(y.hint for y in op.outputs):
            op.outputs[0].hint, op.outputs[1].hint = "first", "second"
    if program.named("attention", "softmax"):
        for op in program.named("reshape"):
            _with_heads(op)
    for op in program.named("return"):
        x = op["xs"][0]
        while x in makers and makers[x].name in _ON_THE_WAY_OUT:
            x = makers[x]["x"]
        if x in makers and makers[x].name == "linear" and len(op["xs"]) == 1:
            makers[x].args["is_last"] = "layer" in makers[x].args and not makers[x]["layer"].is_tied


def _product_before(x: Value, makers: dict[Value, Op]) -> Op | None:
    while (op := makers.get(x)) and op.name in ("multiply", "divide", "add", "where"):
        x = op["a"] if isinstance(op["a"], Value) else op["b"]
    return op if op and op.name in ("matmul", "einsum") else None


def _with_heads(op: Op) -> None:
    """A last axis that is cut into heads gives them their roles."""
    old, new, shape = op["x"].shape, op.output.shape, op["shape"]
    if len(shape) < 4 or len(new) <= len(old) or is_free(*new[-2:], old[-1]):
        return
    if old[-1] in (new[-2] * new[-1], new[-3] * new[-2] * new[-1]):
        op.args["shape"] = (*shape[:-2], Setting(new[-2], "heads"), Setting(new[-1], "head_size"))
