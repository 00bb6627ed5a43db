"""Send the operations of a recorded Flax pass to the tap, and say what each one means."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crosstrain.diff.frameworks.flax_tape import Tensor, computed, raw
from crosstrain.diff.frameworks.patching import OWN_GRADIENT
from crosstrain.diff.tracing import operations as meaning
from crosstrain.diff.tracing.call import Call
from crosstrain.diff.tracing.operations import Operation
from crosstrain.diff.tracing.tap import Tap
from crosstrain.diff.tracing.tape import MatrixAxes, Module
from crosstrain.importers.flax.floats import is_float
from crosstrain.importers.flax.marks import Scope
from crosstrain.importers.flax.ops import equation_of
from crosstrain.importers.flax.program import DRAW, Op
from crosstrain.importers.user_code import UNKNOWN_PLACE

_NAMES = {
    "convert_element_type": "astype",
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    "soft_sign": "softsign",
    "hard_tanh": "hardtanh",
    "integer_pow": "pow",
    "concatenate": "concat",
    "dot_general": "matmul",
    "conv_general_dilated": "conv",
    "random_bits": "randint",
}
"""The names that the other frameworks have for these."""
_SPELLED_OUT = ("attention", "recurrent", "ctc", "to_float32", "pad")


@dataclass(frozen=True)
class Steps:
    tap: Tap
    described: Callable[[Scope], Module]

    def __call__(self, op: Op, xs: list[Any]) -> Sequence[Any]:
        xs = [x if hasattr(x, "get_raw_value") else Tensor(jnp.asarray(x)) for x in xs]
        has_products = op.name != "resize" and op.holds("dot_general", "conv_general_dilated")
        if op.body and not op.by_hand and (op.name in _SPELLED_OUT or has_products):
            return op.body.run(*xs, step=self)
        with ExitStack() as stack:
            for scope in op.place.scopes:
                stack.enter_context(self.tap.inside(self.described(scope)))
            if op.by_hand:
                stack.enter_context(self.tap.marking(OWN_GRADIENT))
            return self._results(op, xs)

    def _results(self, op: Op, xs: list[Any]) -> Sequence[Any]:
        function, name = partial(_run, op), _NAMES.get(op.name, op.name)
        if name == "dropout":
            # The tap asks what becomes of a value that is kept.
            masks = [jnp.ones(each.shape, bool) for each in op.inputs[1:]]
            return [self._call(op, name, lambda x: function(x, *masks), xs[:1])]
        if name == "batch_norm":
            y = self._call(op, name, lambda *own: function(*own)[:1], xs)
            return [y, *map(Tensor, function(*map(raw, xs))[1:])]
        if name == "conv" and _is_transposed(op):
            # The other frameworks keep this kernel flipped.
            flip = partial(jnp.flip, axis=op.params["dimension_numbers"].rhs_spec[2:])
            kernel = self._call(op, "flip", lambda x: [flip(x)], xs[1:])
            return [self._call(op, name, lambda x, k: function(x, flip(k)), [xs[0], kernel])]
        if name == "broadcast_in_dim" and np.prod(xs[0].shape) == np.prod(op.outputs[0].shape):
            name = "reshape"
        made = self._call(op, name, _activation(op) or function, xs)
        return made if isinstance(made, list) else [made]

    def _call(self, op: Op, name: str, function: Any, xs: Sequence[Any]) -> Any:
        def run(*given: Any) -> Any:
            made = computed(function, *given)
            return made if len(made) > 1 else made[0]

        def describe(call: Call) -> Operation | None:
            own = _TABLE.get(call.name)
            if own and "operands" in op.params:
                operands = dict(zip(op.params["operands"], call.args, strict=False))
                return own(op, **operands, **op.params["options"])
            return own(op, *call.args) if own else None

        line = "" if op.place.line == UNKNOWN_PLACE else op.place.line
        return self.tap.call(Call(name, run, tuple(xs), {}, describe, line=line))


def _run(op: Op, *xs: Any) -> Sequence[Any]:
    """The tap also tries a step in float64, for which it was not recorded."""
    is_wider = (x.dtype == np.float64 != own.dtype for x, own in zip(xs, op.inputs, strict=False))
    return _in_float64(op, list(xs)) if any(is_wider) else op.function(*xs)


def _in_float64(op: Op, xs: list[Any]) -> Sequence[Any]:
    xs = [jnp.asarray(x, float) if is_float(x) else x for x in xs]
    if op.body:
        return op.body.run(*xs, step=_in_float64)
    types = (key for key in ("new_dtype", "preferred_element_type") if op.params.get(key))
    return op.function(*xs, **{key: np.dtype(float) for key in types if is_float(op.outputs[0])})


def _activation(op: Op) -> Callable[..., list[Any]] | None:
    """Give one of JAX's activations as a function of any shape, for the tap to try on a grid."""
    is_one = meaning.KINDS.get(_NAMES.get(op.name, op.name)) == "activation"
    if not (op.body and is_one and (real := getattr(jax.nn, op.name, None))):
        return None
    return lambda *xs: [real(*xs, **op.params.get("options", {}))]


def _is_transposed(op: Op) -> bool:
    is_layer = any(each.kind == "ConvTranspose" for each in op.place.scopes[-1:])
    return is_layer or set(op.params["lhs_dilation"]) != {1}


def _product(op: Op, a: Any, b: Any) -> Operation:
    return meaning.einsum(equation_of(op), a, b)


def _conv(op: Op, x: Any, kernel: Any) -> Operation | None:
    how, (of_x, of_kernel, of_y) = op.params, op.params["dimension_numbers"]
    if of_x != of_y or of_x[0]:
        return None
    axes, pads = MatrixAxes(of_kernel[:1], of_kernel[1:2], of_kernel[2:]), how["padding"]
    sliding = how["window_strides"], pads, how["rhs_dilation"]
    if is_transposed := _is_transposed(op):
        reach = (np.take(kernel.shape, axes.taps) - 1) * how["rhs_dilation"]
        sliding = how["lhs_dilation"], reach[:, None] - pads, how["rhs_dilation"]
    return meaning.convolution(x, kernel, None, axes, of_x[1] != 1, sliding, is_transposed)


def _max_pool(op: Op, x: Any) -> Operation:
    window = (op.params[key][1:-1] for key in ("window_dimensions", "window_strides", "padding"))
    return meaning.pool("the maximum", x, True, *window)


def _batch_norm(
    _: Op, x: Any, axis: int, epsilon: float, momentum: float | None, **own: Any
) -> Operation:
    rate = None if momentum is None else 1 - momentum
    statistics = {"mean": own["mean"], "variance": own["var"]}
    return meaning.batch_norm(
        x, axis, epsilon, rate, rate is not None, **_affine(own), **statistics
    )


def _norm(kind: str, _: Op, x: Any, axes: Any, epsilon: float, **own: Any) -> Operation:
    return meaning.norm(kind, x, axes, epsilon, **_affine(own))


def _affine(operands: dict[str, Any]) -> dict[str, Any]:
    return {"scale": operands.get("scale"), "shift": operands.get("bias")}


def _lookup(op: Op, table: Any, ids: Any) -> Operation | None:
    rows = op.outputs[0].shape[:-1]
    is_one = table.shape[1:] == op.outputs[0].shape[-1:] and ids.shape in (rows, (*rows, 1))
    return meaning.lookup(table, ids) if is_one else None


def _pad(op: Op, x: Any, value: Any) -> Operation | None:
    widths = np.array(op.params["padding_config"])
    fill = float(raw(value))
    return None if widths[:, 2].any() else meaning.pad(x, widths[:, :2], "constant", fill)


def _draw(op: Op) -> Operation:
    if op.params["kind"] == "bernoulli":
        return meaning.bernoulli(op.params["chance"])
    return meaning.normal() if op.params["kind"] == "normal" else meaning.uniform()


_TABLE: dict[str, Callable[..., Operation | None]] = {
    "matmul": _product,
    "conv": _conv,
    "embed": _lookup,
    "take": _lookup,
    "gather": _lookup,
    "reduce_window_max": _max_pool,
    "avg_pool": lambda _, x, size, strides, pads, counts_padding: meaning.pool(
        "the average", x, True, size, strides, pads, False, counts_padding
    ),
    "batch_norm": _batch_norm,
    "layer_norm": partial(_norm, "layer norm"),
    "rms_norm": partial(_norm, "RMS norm"),
    "group_norm": lambda _, x, groups, epsilon, **own: meaning.group_norm(
        x, -1, groups, epsilon, **_affine(own)
    ),
    "dropout": lambda op, x, rate: meaning.dropout(
        x, rate, len(op.inputs) > 1, op.inputs[-1].shape
    ),
    "resize": lambda _, x, method, antialias, **__: meaning.resize(x, method, False, antialias),
    "pad": _pad,
    DRAW: _draw,
}
