"""What the printer asks of a framework, and the part of the answer that all four share."""

import ast
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from crosstrain.port.lengths import is_free
from crosstrain.port.program import REDUCTIONS, Op, Span, Unwritable, Value
from crosstrain.port.starts import Tensor
from crosstrain.port.syntax import Setting, code, literal, node_of, operands, statements, text_of

Form = str | Callable[[Op], Any]
"""A template over an operation's arguments, or a function that gives a template or a tree."""
Named = Mapping[str, Tensor]
_LITERAL_VALUES = 12
_ROLES = {"multiply": "scale", "divide": "divisor", "add": "offset", "subtract": "offset"}
_OPERATORS = "add + subtract - multiply * divide / remainder % floor_divide // pow ** equal =="
_OPERATORS += " not_equal != less < less_equal <= greater > greater_equal >= logical_and &"
_OPERATORS += " logical_or | bitwise_and &"
_WORDS = _OPERATORS.split()
OPERATORS = {name: f"a {sign} b" for name, sign in zip(_WORDS[::2], _WORDS[1::2], strict=True)}
SHARED: dict[str, Form] = {
    **OPERATORS,
    "negative": "-x",
    "logical_not": "~x",
    "matmul": "a @ b",
    "index": lambda op: indexed(op["x"], op["keys"]),
    "length": lambda op: op["formula"],
    "first_max": "first_max(x, axis=axes, keepdims=keep or False)",
    "rotary": "apply_rotary(x, cos, sin)",
    "mean_cross_entropy": (
        "mean_cross_entropy(x, labels, ignored=ignored or -100, smoothing=smoothing or 0.0)"
    ),
    "shape": "x.shape",
    "shape_of": "x.shape",
}


class Target(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    channels_last: ClassVar[bool]
    heads_last: ClassVar[bool] = True
    """Whether its attention takes batch × tokens × heads × size."""
    zeroes_blind_queries: ClassVar[bool] = False
    """Whether its attention gives zeros for a query whose keys are all masked."""
    paddings: ClassVar[dict[str, tuple[str, ...]]]
    """What each window's layer takes: `even` or `any` numbers, `same`, or that `undilated`."""
    rounds_up: ClassVar[bool] = False
    counts_padding: ClassVar[bool] = True
    fills_strides: ClassVar[bool] = False
    stacks_states: ClassVar[bool] = False
    holds_padding_row: ClassVar[bool] = False
    names_devices: ClassVar[bool] = False
    """Whether a new tensor must be told its device."""
    resizes: ClassVar[frozenset[str]]

    functions: ClassVar[dict[str, Form]]
    stateless: ClassVar[dict[str, Form]]
    """The layers for operations that have no tensors."""
    keeps_stateless: ClassVar[frozenset[str]] = frozenset()
    """Those of them that are layers wherever the source had one."""
    notes: ClassVar[dict[str, str]] = {}
    """Comments on a function, or on a keyword, as in `layers.Dense(use_bias)`."""
    imports: ClassVar[dict[str, str]]
    reserved: ClassVar[frozenset[str]]
    """The attributes that a module has already."""
    words: ClassVar[dict[str, str]] = {}
    state: ClassVar[dict[str, str]] = {}
    """The attributes that an expression may need, with their values."""
    base: ClassVar[str]
    forward: ClassVar[str]
    tensor_type: ClassVar[str]
    identity: ClassVar[str]
    is_training: ClassVar[str]
    list_form: ClassVar[str]
    sequence_form: ClassVar[str]
    sequence_part: ClassVar[tuple[str, ...]] = ()
    """The attribute by which a sequence holds its layers, if it is not indexed itself."""
    takes_rngs: ClassVar[bool] = False
    loading: ClassVar[str]

    def __init__(self) -> None:
        self.constants: dict[str, np.ndarray] = {}
        """The starting values that are too many to print."""

    def matrix_order(self, kind: str) -> tuple[int, ...]:
        return (1, 0) if kind == "linear" else (0, 1)

    def kernel_order(self, rank: int) -> tuple[int, ...]:
        return (*range(2, rank), 1, 0) if self.channels_last else tuple(range(rank))

    def attends(self, op: Op) -> bool:
        """Say whether its own attention can do what this one does."""
        return not op["rate"]

    @abstractmethod
    def transposes(self, op: Op, pads: Any, spans: Sequence[int]) -> bool:
        """Say whether its transposed convolution can crop its own output so."""

    @abstractmethod
    def tensors(self, op: Op) -> dict[str, Tensor]:
        """Give a layer's tensors, by their attributes. A lone tensor's is the empty one."""

    @abstractmethod
    def layer(self, op: Op, tensors: Named) -> ast.expr: ...

    @abstractmethod
    def lone(self, tensor: Tensor) -> ast.expr: ...

    def call(self, op: Op) -> tuple[Any, Any]:
        """Give the template or the tree that calls `layer`, and how its result unpacks."""
        return "layer(x)", op.output

    def read(self, tensor: ast.expr) -> ast.expr:
        return tensor

    def assignment(self, name: str, made: ast.expr) -> ast.stmt:
        return ast.Assign([ast.Attribute(ast.Name("self"), name)], made)

    def closing(self, tensors: Named) -> list[ast.stmt]:
        """Give the statements that end the model's constructor."""
        return []

    def penalty(self, tensors: Named) -> ast.stmt | None:
        return None

    def has_function(self, op: Op) -> bool:
        return op.name in self.functions and filled_in(self.functions[op.name], op) is not None

    def expression(self, op: Op) -> ast.expr:
        if (
            op.name not in self.functions
            or (made := filled_in(self.functions[op.name], op)) is None
        ):
            raise Unwritable(op, f"`port` has no form in {self.title} for this {op.name}")
        return made

    def stateless_layer(self, op: Op) -> ast.expr | None:
        own = filled_in(self.stateless[op.name], op) if op.name in self.stateless else None
        # A constructor cannot take a length that only a pass knows.
        return None if own is None or operands(own) else own

    def values(self, x: np.ndarray) -> ast.expr:
        """Write an array as a list, a pattern, or a name in the file of constants."""
        x = x.astype(np.float32) if x.dtype.kind == "f" else x
        if x.size <= _LITERAL_VALUES:
            short = x.astype(str).astype(float) if x.dtype.kind == "f" else x
            is_plain = x.ndim and np.isfinite(x).all()
            return code(repr(short.tolist())) if is_plain else literal(short.tolist())
        if (square := x.squeeze()).ndim == 2 and np.array_equal(square, np.tri(*square.shape)):
            made = code("np.tri(*shape, dtype=dtype)", shape=square.shape, dtype=x.dtype.name)
            return made if x.ndim == 2 else code("x.reshape(shape)", x=made, shape=x.shape)
        if x.ndim == 1 and x.size % 4 == 0 and not np.ptp(blocks := x.reshape(4, -1) * 1, 1).any():
            return code("np.repeat(x, size)", x=literal(blocks[:, 0].tolist()), size=x.size // 4)
        digest = hashlib.sha256(x.tobytes()).digest()
        known = {
            hashlib.sha256(e.tobytes()).digest(): k
            for k, e in self.constants.items()
            if e.shape == x.shape
        }
        key = known.get(digest, f"table{len(self.constants) + 1}")
        self.constants[key] = np.ascontiguousarray(x)
        return code("constant(table)", table=key)


def filled_in(form: Form, op: Op) -> Any:
    own = form if isinstance(form, str) else form(op)
    return code(own, **parts_of(op)) if isinstance(own, str) else own


def parts_of(op: Op) -> dict[str, Any]:
    """Give an operation's arguments as they are printed, and the sizes that layers are told."""
    parts, x = dict(op.args), next(iter(op.inputs), None)
    rank = x.rank + (op.name == "stack") if x else 0
    if "axis" in parts:
        parts["axis"] = -1 if op["axis"] == rank - 1 else op["axis"]
    if len(axes := parts.get("axes", ())) == 1 and op.name not in ("flip", "roll"):
        parts["axes"] = -1 if axes[0] == rank - 1 else axes[0]
    if op.name in REDUCTIONS - {"logsumexp", "first_max"} and not op.output.rank:
        parts["axes"] = None
    for name in {"a", "b"} & parts.keys():
        if op.name == "pow" and name == "b" and not isinstance(op["b"], Value):
            parts["b"] = literal(int(op["b"]) if op["b"] % 1 == 0 else op["b"])
        elif not isinstance(parts[name], Value | Setting):
            parts[name] = Setting(parts[name], _ROLES.get(op.name, "value"))
    renamed = {"strides": "stride", "dilations": "dilation", "factors": "factor"}
    parts |= {new: one_or_each(op[old]) for old, new in renamed.items() if old in parts}
    if "channel" in parts and x:
        parts["in_channels"] = parts["channels"] = x.shape[op["channel"]]
        parts["out_channels"] = op.output.shape[op["channel"]]
    elif "layer" in parts and x:
        parts["in_features"] = parts["features"] = x.shape[-1]
        parts["out_features"] = op.output.shape[-1]
    weights = op["layer"].weights if "layer" in parts else {}
    if "size" in parts and op.name != "length":
        parts["kernel_size"] = one_or_each(op["size"])
    elif op.name in ("conv", "conv_transpose") and weights:
        parts["kernel_size"] = one_or_each(weights["weight"].shape[2:])
    if op.name == "embedding" and weights:
        parts["vocabulary"], parts["features"] = weights["weight"].shape
    if op.name == "recurrent":
        parts["hidden_size"] = weights["recurrent_weight0"].shape[1]
        parts["state"] = op["state"] and one_or_each(op["state"])
    if op.args.get("is_last"):
        parts["out_features"] = Setting(parts["out_features"], "num_outputs")
    return parts | {"has_bias": "bias" in weights, "has_scale": "weight" in weights}


def over_steps(op: Op, state: str) -> str:
    """Call a recurrent layer, through a function of the snippets if only some steps count."""
    given = f", {state}" if state else ""
    if op["mask"]:
        return f"over_mask(layer, x, mask{given}, repeats=repeats or False)"
    return f"over_lengths(layer, x, lengths{given})" if op["lengths"] else f"layer(x{given})"


def map_rank(op: Op) -> int:
    """Count the input's axes beside the batch and the channels, as the 2 of `Conv2d` does."""
    return op["x"].rank - 2


def one_or_each(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else tuple(values)


def made(template: str, op: Op, /, **parts: Any) -> Any:
    return code(template, **parts_of(op) | parts)


def indexed(x: Any, keys: Sequence[Any]) -> ast.expr:
    """Leave out the whole slices at the end, or write those at the start as an ellipsis."""
    own = list(keys)
    whole = next((n for n, key in enumerate(own) if key != Span()), 0)
    if whole > 1 and own[-1] != Span():
        own[:whole] = [...]
    while len(own) > 1 and own[-1] == Span():
        own.pop()
    tree = code("x[keys]", x=x, keys=tuple(own))
    tree.slice = tree.slice.elts[0] if len(own) == 1 else tree.slice
    return tree


def reshaped(op: Op, template: str, squeezing: str) -> Any:
    """A reshape that only adds or drops axes of length 1 needs no lengths."""
    old, new = list(op["x"].shape), op.output.shape
    if op["shape"] or not new:
        return template
    keys: list[Any] = []
    for length in new:
        while old[:1] == [1] and length != 1:
            keys.append(old.pop(0) - 1)
        is_kept = old[:1] == [length]
        keys.append(Span() if is_kept else None)
        old = old[is_kept:]
    keys += [0] * len(old)
    if None in keys:
        return indexed(op["x"], keys)
    axes = tuple(axis for axis, key in enumerate(keys) if key != Span())
    return made(squeezing, op, axes=-1 if axes == (len(keys) - 1,) else one_or_each(axes))


def flattens(op: Op) -> int | None:
    """Give the axis from which a reshape merges all the others, if it does no more."""
    old, new = op["x"].shape, op.output.shape
    return len(new) - 1 if 1 < len(new) < len(old) and old[: len(new) - 1] == new[:-1] else None


def unflattens(op: Op) -> tuple[Any, ...] | None:
    """Give the parts into which a reshape cuts the last axis, if it does no more."""
    old, new, shape = op["x"].shape, op.output.shape, op["shape"]
    if (
        not shape
        or len(new) <= len(old)
        or old[:-1] != new[: len(old) - 1]
        or -1 in shape[len(old) - 1 :]
    ):
        return None
    return *(node_of(each, "length") for each in shape[len(old) - 1 : -1]), literal(-1)


def filling(op: Op, template: str) -> str:
    """Turn a template with `full(shape, value` into that of `zeros` or `ones`, if it can be."""
    name = None if isinstance(op["value"], Value) else {0: "zeros", 1: "ones"}.get(op["value"])
    return template.replace("full(shape, value", f"{name}(shape") if name else template


def swap_of(op: Op) -> tuple[int, ...] | None:
    moved = [axis for axis, own in enumerate(op["order"]) if axis != own]
    rank = len(op["order"])
    return (
        ((-2, -1) if moved == [rank - 2, rank - 1] else tuple(moved)) if len(moved) == 2 else None
    )


def has_usual_scale(op: Op) -> bool:
    size = op["query"].shape[-1]
    return not is_free(size) and math.isclose(op["scale"], size**-0.5, rel_tol=2e-7)


def fans_of(shape: Sequence[int], inputs: int, outputs: int) -> tuple[int, int]:
    """Give a kernel's fans, from the axes of its inputs and its outputs."""
    size = math.prod(shape)
    return size // shape[outputs], size // shape[inputs]


def selector(names: Sequence[str], everything: Sequence[str]) -> ast.expr:
    """Write the shortest test of `name` that picks just these, by their ends or by their starts."""
    others, tests = [each for each in everything if each not in set(names)], []
    for method in ("endswith", "startswith"):
        patterns: dict[str, None] = {}
        for name in names:
            parts = name.split(".")
            cuts = range(1, len(parts) + 1)
            if method == "endswith":
                options = ["." * (n < len(parts)) + ".".join(parts[-n:]) for n in cuts]
            else:
                options = [".".join(parts[:n]) + "." * (n < len(parts)) for n in cuts]
            fitting = (e for e in options if not any(getattr(x, method)(e) for x in others))
            patterns[next(fitting, "")] = None
        if "" not in patterns:
            tests.append((len(patterns), len("".join(patterns)), method, one_or_each([*patterns])))
    if not tests or min(tests)[0] == len(names):
        own = literal(one_or_each(names))
        return code("name == x" if len(names) == 1 else "name in x", x=own)
    return code(f"name.{min(tests)[2]}(x)", x=literal(min(tests)[3]))


def penalty_method(total: ast.expr | None, kind: str, note: str = "") -> ast.stmt | None:
    note = note or "The weights' penalty, to add to the loss."
    text = f"def penalty(self) -> {kind}:\n {note!r}\n return x"
    return statements(text, x=total)[0] if total else None


def penalty_of(tensors: Named, listing: str, terms: Mapping[str, str]) -> ast.expr | None:
    """Write the sum of the weights' penalties. `terms` has each kind's template over `tensor`."""
    total = None
    for kind, term in terms.items():
        for factor in dict.fromkeys(getattr(x, kind) for x in tensors.values() if getattr(x, kind)):
            names = [name for name, x in tensors.items() if getattr(x, kind) == factor]
            everything = [name for name, x in tensors.items() if not x.is_statistic]
            test = text_of(selector(names, everything))
            # As a tree, it would be printed in a second pair of brackets.
            each = ast.Name(f"{term} for name, tensor in {listing} if {test}")
            own = code("factor * sum(x)", factor=literal(factor), x=each)
            total = own if total is None else code("a + b", a=total, b=own)
    return total
