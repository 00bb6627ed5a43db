"""What Keras and Flax share: NumPy's functions, channels last, and starts as layers' options."""

import ast
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from crosstrain.port.program import Op, Value
from crosstrain.port.starts import TORCH_DEFAULT, Start, Tensor
from crosstrain.port.syntax import code
from crosstrain.port.targets.target import (
    SHARED,
    Form,
    Named,
    Target,
    has_usual_scale,
    made,
    swap_of,
)

_SAME = "abs sign exp expm1 log log1p sqrt sin cos tanh floor round"


def numpy_forms(module: str) -> dict[str, Form]:
    def transpose(op: Op) -> Any:
        if op["x"].rank == 2:
            return f"{module}.transpose(x)"
        swap = swap_of(op)
        return (
            made(f"{module}.swapaxes(x, *order)", op, order=swap)
            if swap
            else f"{module}.transpose(x, order)"
        )

    def split(op: Op) -> Any:
        if not op["sizes"]:
            return f"{module}.split(x, {len(op.outputs)}, axis=axis)"
        if any(isinstance(each, Value) for each in op["sizes"][:-1]):
            return None
        return made(
            f"{module}.split(x, [*shape], axis=axis)",
            op,
            shape=tuple(np.cumsum(op["sizes"][:-1]).tolist()),
        )

    def pad(op: Op) -> Any:
        widths = op["widths"] if op.name == "pad" else ((0, 0), *op["pads"], (0, 0))
        options = "mode=name or 'constant', constant_values=value or 0.0"
        return made(
            f"{module}.pad(x, padding, {options})",
            op,
            padding=widths,
            name=op.args.get("mode", "constant"),
        )

    reductions = {name: name for name in ("sum", "mean", "max", "min", "prod", "any", "all")}
    forms = {
        **{name: f"{name}(x)" for name in _SAME.split()},
        **{f"a{name}": f"arc{name}(x)" for name in ("sin", "cos", "tan")},
        **{
            name: f"{own}(x, axis=axes or None, keepdims=keep or False)"
            for name, own in reductions.items()
        },
        **{name: f"{name}(a, b)" for name in ("maximum", "minimum")},
        "is_nan": "isnan(x)",
        "where": "where(condition, a, b)",
        "argmax": "argmax(x, axis=axis)",
        "cumsum": "cumsum(x, axis=axis)",
        "expand": "broadcast_to(x, shape)",
        "concat": "concatenate([*xs], axis=axis)",
        "stack": "stack([*xs], axis=axis)",
        "unbind": "unstack(x, axis=axis)",
        "flip": "flip(x, axis=axes)",
        "roll": "roll(x, shifts, axis=axes)",
        "repeat": "repeat(x, count, axis=axis)",
        "tile": "tile(x, counts)",
        "take": "take(x, index, axis=axis)",
        "take_along": "take_along_axis(x, index, axis=axis)",
        "einsum": "einsum(equation, *xs)",
        "arange": "arange(length)",
        "triangle": "tri(rows, columns, k=offset or 0, dtype='bool')",
    }
    own: dict[str, Form] = {name: f"{module}.{each}" for name, each in forms.items()}
    own["linear"] = lambda op: "x @ weight + bias" if op["bias"] else "x @ weight"
    return SHARED | own | {"transpose": transpose, "split": split, "pad": pad, "pad_map": pad}


class WithOptions(Target):
    channels_last = True
    sequence_part = ("layers",)

    @abstractmethod
    def initialiser(self, tensor: Tensor, start: Start) -> ast.expr: ...

    def starts(self, tensors: Named, keywords: Mapping[str, str]) -> list[ast.keyword]:
        """Give the keywords that start a layer's tensors, where the default does not."""
        own = {keywords[name]: x for name, x in tensors.items() if name in keywords}
        starts = [x.start for x in own.values()]
        if starts == [TORCH_DEFAULT] * 2 and len({x.fans for x in own.values()}) == 1:
            stem = next(iter(own)).partition("_")[0]
            return [ast.keyword(None, code("uniform_start(name=name or 'kernel')", name=stem))]
        return [
            ast.keyword(keyword, self.initialiser(x, x.own_start))
            for keyword, x in own.items()
            if x.start != x.default
        ]


def attention(module: str) -> Form:
    def form(op: Op) -> Any:
        name = "mask" if op["mask"] and op["mask"].dtype == "bool" else "bias"
        options = f"{name}=mask or None, scale=scale or None, is_causal=causal or False"
        template = f"{module}.dot_product_attention(query, key, value, {options})"
        return made(template, op, scale=None if has_usual_scale(op) else op["scale"])

    return form
