"""Take a tensor apart in one call, where the source picked each piece by itself."""

from collections import defaultdict

from crosstrain.port.program import Op, Program, Span, Value, shared_start


def with_splits(program: Program) -> None:
    makers, picks = program.makers(), defaultdict[tuple[Value, int, object], list[Op]](list)
    for op in program.named("index"):
        axes = [axis for axis, key in enumerate(op["keys"]) if key != Span()]
        if len(axes) == 1 and isinstance(op["keys"][axes[0]], int):
            picks[op["x"], axes[0], (op.calls, op.training)].append(op)
    for (x, axis, _), ops in picks.items():
        places = {op["keys"][axis]: op.output for op in ops}
        if len(ops) > 1 and len(ops) == x.shape[axis] and sorted(places) == list(range(len(ops))):
            for op in ops[1:]:
                op.outputs = ()
            ops[0].become("unbind", x=x, axis=axis)
            ops[0].outputs = tuple(places[n] for n in range(len(ops)))
    for op in program.named("unbind"):
        shaped, piece = makers.get(op["x"]), op.output.shape
        is_last = op["axis"] == len(piece) - 1
        if is_last and shaped and shaped.name == "reshape" and shaped["x"].shape[:-1] == piece[:-1]:
            op.become("split", x=shaped["x"], axis=op["axis"])
    program.prune()


def with_growing_concats(program: Program) -> None:
    """Where each layer joins all the earlier results, as in a DenseNet, join one more each time."""
    joined: dict[tuple[object, ...], Op] = {}
    for op in program.named("concat"):
        parts, axis = op["xs"], op["axis"]
        joined[parts, axis, op.training] = op
        if earlier := joined.get((parts[:-1], axis, op.training)):
            op.args["xs"] = earlier.output, parts[-1]
            op.calls = earlier.calls = shared_start(op.calls, earlier.calls)
