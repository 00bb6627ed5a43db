"""Apply rules that each rewrite an operation, by looking at those that make its inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from crosstrain.port.lengths import Shape, is_free
from crosstrain.port.program import MOVEMENTS, DType, Op, Program, Value, substitute

STORED_MOVEMENTS = MOVEMENTS | {"index", "split", "unbind", "concat", "stack", "flip"}
"""These rearrange a stored tensor, which can be done once, in the weights' file."""


class Context:
    """What a rule may ask of the program round an operation."""

    def __init__(self, program: Program) -> None:
        self.makers, self.readers = program.makers(), program.readers()
        self.added: list[Op] = []

    def made(self, x: Any, *names: str) -> Op | None:
        """Give the operation that makes a value, if it has one of these names."""
        op = self.makers.get(x) if isinstance(x, Value) else None
        return op if op and op.name in names else None

    def sole(self, x: Any, *names: str) -> Op | None:
        """As `made`, for a value that is read only once."""
        return self.made(x, *names) if isinstance(x, Value) and len(self.readers[x]) == 1 else None

    def either(self, op: Op | None, *names: str) -> tuple[Op, Any] | None:
        """Give the maker of one of two operands that may be swapped, and the other."""
        for own, other in ("ab", "ba") if op else ():
            if op and (maker := self.made(op[own], *names)):
                return maker, op[other]
        return None

    def is_stored(self, x: Any) -> bool:
        """Say whether a value is only a rearrangement of tensors and constants."""
        op = self.made(x, "tensor", "constant", "full", *STORED_MOVEMENTS)
        return bool(op and not is_free(*x.shape) and all(map(self.is_stored, op.inputs)))

    def add(
        self, like: Op, name: str, shape: Shape, dtype: DType = "float", /, **args: Any
    ) -> Value:
        op = like.beside(name, shape, dtype, **args)
        self.added.append(op)
        self.makers[op.output] = op
        return op.output


Rule = Callable[[Context, Op], Any]
"""Changes an operation in place and gives True, or gives the value that it is, or nothing."""


def rewrite(program: Program, rules: Mapping[str, Sequence[Rule]]) -> None:
    """Apply the rules for each operation's name until none changes anything."""
    has_changed = True
    while has_changed:
        program.prune()
        context, same, ops, has_changed = Context(program), dict[Value, Value](), [], False
        for op in program.ops:
            substitute(op, same)
            found = next(filter(None, (rule(context, op) for rule in rules.get(op.name, ()))), None)
            if isinstance(found, Value):
                same[op.output] = found
                context.readers[found] += context.readers[op.output]
            for value in op.inputs if found is True else ():
                # Too many readers only put a rule off until the next round.
                context.readers[value].append(op)
            ops += [*context.added, op]
            context.added, has_changed = [], has_changed or bool(found)
        program.ops = ops
