"""Make one program of a model's two modes."""

from difflib import SequenceMatcher
from typing import Any

from crosstrain.port.program import Op, Program, Value, mapped, shared_start, substitute

_BY_MODE = {"batch_norm": "momentum", "attention": "rate"}
"""The options by which a layer itself knows the difference."""


def _key(op: Op) -> tuple[Any, ...]:
    def plain(x: Any) -> Any:
        return x.shape if isinstance(x, Value) else x.tobytes() if hasattr(x, "ndim") else repr(x)

    args = {name: x for name, x in op.args.items() if name != _BY_MODE.get(op.name)}
    return op.name, op.calls, *mapped(plain, args).items(), op.outputs and op.output.shape


def merged(training: Program, evaluation: Program) -> Program:
    """What only one mode does is marked as its own, and `by_mode` chooses between the results."""
    same = dict(zip(evaluation.inputs, training.inputs, strict=True))
    program, makers = Program(training.inputs), dict[Value, Op]()
    joins: dict[tuple[Value, Value], Value] = {}

    def add(op: Op) -> None:
        program.ops.append(op)
        makers.update(dict.fromkeys(op.outputs, op))

    def joined(own: Value, other: Value, reader: Op) -> Value:
        x = own
        while (
            x is not other and (op := makers.get(x)) and (op.name, op.training) == ("dropout", None)
        ):
            x = op["x"]
        if x is other:
            return own
        if (own, other) not in joins:
            ops = [op for x in (own, other) if (op := makers.get(x)) and op.training is not None]
            op = (ops or [reader])[0].beside("by_mode", own.shape, own.dtype, a=own, b=other)
            op.calls, op.training = shared_start(*(e.calls for e in ops or [reader])), None
            add(op)
            joins[own, other] = op.output
        return joins[own, other]

    keys = [list(map(_key, each.ops)) for each in (training, evaluation)]
    for tag, *bounds in SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes():
        ours, theirs = training.ops[slice(*bounds[:2])], evaluation.ops[slice(*bounds[2:])]
        if tag == "equal":
            for op, other in zip(ours, theirs, strict=True):
                pairs = zip(op.inputs, other.inputs, strict=True)
                substitute(op, {x: joined(x, same[y], op) for x, y in pairs})
                same.update(zip(other.outputs, op.outputs, strict=False))
                if op.name == "dropout":
                    op.args["always"] = True
                add(op)
            continue
        for op in ours:
            is_free = all(x not in makers or makers[x].training is None for x in op.inputs)
            op.training = None if op.name == "dropout" and is_free else True
            add(op)
        for op in theirs:
            substitute(op, same)
            same.update((x, x) for x in op.outputs)
            op.training = False
            add(op)
    return program


def differs_by_mode(program: Program) -> bool:
    return any(op.training is not None or op.name == "by_mode" for op in program.ops)
