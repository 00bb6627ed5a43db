"""A model as the calls that a person would write, which the passes rewrite and the printer prints.

The graph breaks such calls down, and has one size of input. A program keeps them whole, and its
lengths may be free. `source/idioms.py` makes its operations, and each target has their forms.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from crosstrain.errors import CrosstrainError
from crosstrain.port.lengths import Shape

DType = Literal["float", "int", "bool", "size", "layer"]
Path = tuple[str, ...]
"""The attributes and indices that lead from the model to a module or a tensor."""

UNARY = frozenset(
    """
    negative abs sign exp expm1 log log1p sqrt rsqrt erf sin cos tanh asin acos atan floor round
    is_nan logical_not stop_gradient cast relu relu6 leaky_relu sigmoid silu gelu hard_swish
    hard_sigmoid elu selu softplus mish
    """.split()  # noqa: SIM905
)
BROADCASTING = frozenset(
    """
    add subtract multiply divide remainder floor_divide pow maximum minimum equal not_equal less
    less_equal greater greater_equal logical_and logical_or bitwise_and where clip by_mode rotary
    """.split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    (
        "sum",
        "mean",
        "max",
        "first_max",
        "min",
        "prod",
        "variance",
        "deviation",
        "logsumexp",
        "norm",
        "any",
        "all",
    )
)
WINDOWS = frozenset(
    (
        "conv",
        "conv_transpose",
        "max_pool",
        "avg_pool",
        "adaptive_pool",
        "resize",
        "pad_map",
        "pad_same",
    )
)
MOVEMENTS = frozenset(("reshape", "transpose"))
FLOAT32_MAX = (2 - 2**-23) * 2.0**127
RANDOM = ("uniform", "normal", "bernoulli", "randint")


class Span(NamedTuple):
    """A slice. Its bounds may be lengths or values."""

    start: Any = None
    stop: Any = None
    step: Any = None


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: DType = "float"
    hint: str = ""
    """A name for it in the code."""

    @property
    def rank(self) -> int:
        return len(self.shape)


class Module(NamedTuple):
    path: Path
    kind: str


class Call(NamedTuple):
    module: Module
    number: int = 0
    """Tells the calls of one module apart."""


@dataclass(eq=False)
class Op:
    name: str
    args: dict[str, Any]
    """Values and options, which may be nested in tuples."""
    outputs: tuple[Value, ...]
    calls: tuple[Call, ...] = ()
    """The modules that it runs in, the outermost first."""
    line: str | None = None
    training: bool | None = None
    """The only mode in which it runs, if there is one."""
    label: Path = ()
    """The path of the source's layer that it was, where that is not among `calls`."""

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def inputs(self) -> list[Value]:
        return [each for each in leaves(tuple(self.args.values())) if isinstance(each, Value)]

    def become(self, name: str, /, **args: Any) -> None:
        self.name, self.args = name, args

    def beside(self, name: str, shape: Shape, dtype: DType = "float", /, **args: Any) -> "Op":
        """Make another operation in the same place."""
        return replace(self, name=name, args=args, outputs=(Value(tuple(shape), dtype),))


class Unwritable(CrosstrainError):
    def __init__(self, op: Op, cause: str) -> None:
        path = ".".join(op.label or (op.calls[-1].module.path if op.calls else ()))
        place = ", in ".join(filter(None, [op.line, path and f"`{path}`"])) or "the model"
        super().__init__(f"it cannot be written:\n  {place}: {cause}")


@dataclass
class Program:
    """The last operation is `return`, or there is one for each mode."""

    inputs: list[Value]
    ops: list[Op] = field(default_factory=list)

    def makers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    def readers(self) -> dict[Value, list[Op]]:
        found = defaultdict[Value, list[Op]](list)
        for op in self.ops:
            for value in op.inputs:
                found[value].append(op)
        return found

    def named(self, *names: str) -> list[Op]:
        return [op for op in self.ops if op.name in names]

    def prune(self) -> None:
        """Drop what nothing reads. An operation without outputs is there for its effect."""
        needed, kept = set[Value](), []
        for op in reversed(self.ops):
            if op.name in ("return", "assign") or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        self.ops = kept[::-1]

    def insert(self, before: Mapping[Op, list[Op]]) -> None:
        self.ops = [each for op in self.ops for each in (*before.get(op, ()), op)]


def shared_start(*chains: tuple[Any, ...]) -> tuple[Any, ...]:
    """Give the calls, or the modules, that all these lie in."""
    columns = takewhile(lambda own: len(set(own)) == 1, zip(*chains, strict=False))
    return tuple(own[0] for own in columns)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for each in tree:
            yield from leaves(each)
    else:
        yield tree


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(function, each) for key, each in tree.items()}
    if not isinstance(tree, tuple):
        return function(tree)
    parts = [mapped(function, each) for each in tree]
    return Span(*parts) if isinstance(tree, Span) else tuple(parts)


def substitute(op: Op, values: Mapping[Value, Any]) -> None:
    op.args = mapped(lambda x: values.get(x, x) if isinstance(x, Value) else x, op.args)


def channel_order(rank: int, channel: int, is_last: bool) -> tuple[int, ...]:
    """Give the transposition that puts an axis where a framework keeps the channels."""
    batch, *others = (axis for axis in range(rank) if axis != channel)
    return (batch, *others, channel) if is_last else (batch, channel, *others)


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))
