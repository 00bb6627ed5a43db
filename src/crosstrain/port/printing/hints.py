"""Suggest names for values and settings, from what a program does with them."""

from crosstrain.port.lengths import is_free
from crosstrain.port.program import MOVEMENTS, Op, Program, Value
from crosstrain.port.syntax import Setting

_ON_THE_WAY_OUT = {*MOVEMENTS, "softmax", "log_softmax", "sigmoid"}


def with_hints(program: Program) -> None:
    makers, readers = program.makers(), program.readers()

    def name(x: Value | None, hint: str, through: frozenset[str] = MOVEMENTS) -> None:
        while isinstance(x, Value) and x in makers and not x.hint:
            is_start = makers[x].name in ("split", "unbind") or x.dtype == "bool"
            if makers[x].name not in through or is_start:
                x.hint = hint if is_start or not through else ""
                return
            x = makers[x]["x"]

    def attending(query: Value, key: Value, value: Value) -> None:
        for x, hint in ((query, "query"), (key, "key"), (value, "value")):
            name(x, hint)
            name(x, hint, frozenset())

    for op in program.ops:
        if op.name == "attention":
            attending(op["query"], op["key"], op["value"])
            name(op["mask"], "mask", frozenset())
        elif op.name == "softmax" and (product := _product_before(op["x"], makers)):
            name(op["x"], "scores", frozenset())
            y = op.output
            while [each.name for each in readers[y]] == ["dropout"]:
                y = readers[y][0].output
            name(y, "weights", frozenset())
            values = [x for each in readers[y] for x in each.inputs if x is not y]
            if len(values) == 1 and len(product.inputs) == 2:
                attending(*product.inputs, values[0])  # type: ignore[call-arg]
        elif op.name == "recurrent":
            is_lstm = op["kind"] == "lstm"
            for number, y in enumerate(op.outputs[1:]):
                y.hint = "cell" if is_lstm and number % 2 else "hidden"
    if program.named("attention", "softmax"):
        for op in program.named("reshape"):
            _with_heads(op)
    for op in program.named("return"):
        x = op["xs"][0]
        while x in makers and makers[x].name in _ON_THE_WAY_OUT and makers[x].name not in MOVEMENTS:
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
