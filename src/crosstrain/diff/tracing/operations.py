"""What a call of a framework means. Each framework's table is written with these functions."""

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

from crosstrain.diff.tracing.tape import Axes, Kind, MatrixAxes, Role, Settings, Shape, Window

_NAMES: dict[Kind, str] = {
    "view": """assign astype bfloat16 cast clone contiguous convert_to_tensor copy cpu cuda data
        detach double expand_dims flatten float half identity moveaxis movedim mT permute ravel
        reshape reshape_as squeeze stop_gradient swapaxes T t to transpose type type_as unflatten
        unsqueeze view view_as""",
    "slice": "chunk getitem narrow slice split split_with_num split_with_sizes unbind unstack",
    "add": "add bias_add iadd radd",
    "subtract": "isub rsub sub subtract",
    "multiply": "imul mul multiply rmul scale",
    "divide": "div divide idiv itruediv rdiv rtruediv true_divide truediv",
    "softmax": "safe_softmax softmax",
    "activation": """celu clamp clamp_min clip clip_by_value elu gelu hard_sigmoid hard_silu
        hardsigmoid hardswish hardtanh leaky_relu maximum mish relu relu6 selu sigmoid silu softplus
        softsign swish tanh threshold""",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
MOVES = ("moveaxis", "movedim", "mT", "permute", "reshape", "swapaxes", "T", "t", "transpose")
STOPS_GRADIENT = ("data", "detach", "stop_gradient")
READS_ONLY_A_SHAPE = re.compile(r"new_\w+|\w+_like|shape|size|rank|numel")
ROLES: dict[Kind, Role] = {
    "add": "shift", "subtract": "shift", "multiply": "scale", "divide": "scale",
}  # fmt: skip


@dataclass
class Operation:
    kind: Kind
    settings: Settings = field(default_factory=dict)
    data: Any = None
    weights: dict[Role, Any] = field(default_factory=dict)
    matrix_axes: MatrixAxes | None = None
    input_axes: Axes = ()
    output_axes: Axes = ()
    window: Window | None = None
    mirrored: "Operation | None" = None
    """The same product, should its first factor be the matrix."""
    pads: Sequence[tuple[int, int]] = ()
    quantile: Callable[[float], Any] | None = None
    """Gives a random draw's value from a uniform number."""


def einsum(equation: str, x: Any, y: Any, bias: Any = None) -> Operation:
    left, _, result = equation.replace(" ", "").partition("->")
    spare = "".join(each for each in string.ascii_letters if each not in equation)
    terms = left.split(",")
    extra = [
        len(t.shape) - len(term.replace("...", "")) for t, term in zip((x, y), terms, strict=True)
    ]
    dots = spare[: max(extra)]
    first, second = (
        t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, extra, strict=True)
    )
    if "->" not in equation:
        result = "..." + "".join(sorted(set(first) ^ set(second) - set(dots)))
    result = result.replace("...", dots)

    def product(data: Any, of_data: str, matrix: Any, of_matrix: str) -> Operation:
        kept = [each for each in result if each in of_matrix]
        summed = [each for each in of_data if each in of_matrix and each not in result]
        return Operation(
            "product",
            data=data,
            weights={"matrix": matrix, "bias": bias},
            matrix_axes=MatrixAxes(*(tuple(map(of_matrix.index, e)) for e in (kept, summed))),
            input_axes=tuple(map(of_data.index, summed)),
            output_axes=tuple(map(result.index, kept)),
        )

    found = product(x, first, y, second)
    found.mirrored = product(y, second, x, first)
    return found


def matmul(
    x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False, bias: Any = None
) -> Operation:
    first = "j" if len(x.shape) == 1 else "...ji" if transpose_x else "...ij"
    second = "j" if len(y.shape) == 1 else "...kj" if transpose_y else "...jk"
    result = "".join(each for each in "ik" if each in first + second)
    return einsum(f"{first},{second}->...{result}", x, y, bias)


def tensordot(x: Any, y: Any, axes: Any = 2) -> Operation:
    own, others = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.ravel, axes)
    first, second = list("abcdefgh"[: len(x.shape)]), list("ijklmnop"[: len(y.shape)])
    for axis, other in zip(own, others, strict=True):
        second[other] = first[axis]
    result = [each for each in first + second if (each in first) != (each in second)]
    return einsum("{},{}->{}".format(*map("".join, (first, second, result))), x, y)


def lookup(table: Any, ids: Any, padding: int | None = None) -> Operation:
    settings: Settings = {"padding_idx": "none" if padding is None else padding % table.shape[0]}
    return Operation("lookup", settings, ids, {"matrix": table}, MatrixAxes((1,), (0,)), (), (-1,))


def convolution(
    x: Any,
    kernel: Any,
    bias: Any,
    axes: MatrixAxes,
    channels_last: bool,
    sliding: tuple[Any, Any, Any],
    is_transposed: bool = False,
) -> Operation:
    """`sliding` is the stride, the padding and the dilation, in any framework's form."""
    size, channel = [kernel.shape[axis] for axis in axes.taps], (-1,) if channels_last else (1,)
    # A transposed convolution crops what the one that it undoes would pad.
    scale = _per_axis(sliding[0] if is_transposed else 1, len(size))
    lengths = [n * by for n, by in zip(_spatial(x, channels_last), scale, strict=True)]
    settings: Settings = {"the convolution": "transposed" if is_transposed else "plain"}
    weights: dict[Role, Any] = {"matrix": kernel, "bias": bias}
    window = _window(lengths, size, *sliding)
    return Operation("conv", settings, x, weights, axes, channel, channel, window)


def pool(
    function: str,
    x: Any,
    channels_last: bool,
    size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool = False,
    counts_padding: bool = False,
) -> Operation:
    fill = "zeros" if counts_padding else "nothing"
    window = _window(_spatial(x, channels_last), size, stride or size, padding, 1, fill)
    settings: Settings = {"the pooling": function, "ceil_mode": bool(ceil_mode)}
    return Operation("pool", settings, x, input_axes=(-1 if channels_last else 1,), window=window)


def norm(kind: str, x: Any, axes: Sequence[int], epsilon: float, **weights: Any) -> Operation:
    """`axes` are those along which the weights lie."""
    settings: Settings = {"the norm": kind, "epsilon": float(epsilon)}
    return Operation("norm", settings, x, dict(weights), input_axes=tuple(axes))  # type: ignore[arg-type]


def batch_norm(
    x: Any, axis: int, epsilon: float, rate: float | None, uses_batch: bool, **weights: Any
) -> Operation:
    """`rate` is the weight of a new batch in the stored statistics."""
    found = norm("batch norm", x, [axis], epsilon, **weights)
    found.settings["the source of the statistics"] = "the batch" if uses_batch else "those stored"
    if rate is not None:
        found.settings["momentum"] = float(rate)
    return found


def group_norm(x: Any, axis: int, groups: int, epsilon: float, **weights: Any) -> Operation:
    found = norm("group norm", x, [axis], epsilon, **weights)
    found.settings["the number of groups"] = int(groups)
    return found


def resize(x: Any, method: str, align_corners: object, antialias: object = False) -> Operation:
    method = re.sub("^(bi|tri)", "", str(method).lower())
    settings: Settings = {"the interpolation": method, "antialias": bool(antialias)}
    return Operation("resize", settings | {"align_corners": bool(align_corners)}, x)


def pad(x: Any, pairs: Any, mode: str, value: Any) -> Operation:
    pads = [(int(a), int(b)) for a, b in np.broadcast_to(pairs, (len(x.shape), 2))]
    fill = "nothing" if value and value < -1e4 else f"{float(value):g}" if value else "zeros"
    return Operation(
        "pad", {"fill": fill if mode.lower() == "constant" else mode.lower()}, x, pads=pads
    )


def dropout(
    x: Any, rate: float, is_active: bool, mask: Sequence[int | None] | None = None
) -> Operation:
    """`mask` is the mask's shape, where it is shared along some axes."""
    shape = [n or own for n, own in zip((mask or x.shape)[::-1], x.shape[::-1], strict=False)]
    settings: Settings = {"rate": float(rate), "active": bool(is_active and rate)}
    return Operation("dropout", settings | {"draws": int(np.prod(shape))}, x)


def uniform(low: Any = 0.0, high: Any = 1.0) -> Operation:
    return Operation("draw", quantile=lambda u: low + (high - low) * u)


def normal(mean: Any = 0.0, deviation: Any = 1.0) -> Operation:
    return Operation("draw", quantile=lambda u: mean + deviation * NormalDist().inv_cdf(u))


def bernoulli(chance: Any) -> Operation:
    return Operation("draw", quantile=lambda u: np.less(u, chance))


def _spatial(x: Any, channels_last: bool) -> Shape:
    return tuple(x.shape[1:-1] if channels_last else x.shape[2:])


def _per_axis(given: Any, rank: int) -> Shape:
    return tuple(map(int, np.broadcast_to(given, rank)))


def _window(
    lengths: Sequence[int], size: Any, stride: Any, padding: Any, dilation: Any, fill: str = "zeros"
) -> Window:
    size, stride, dilation = (_per_axis(each, len(lengths)) for each in (size, stride, dilation))
    if is_same := str(padding).lower() == "same":
        spans = zip(lengths, size, stride, dilation, strict=True)
        totals = [max(0, (-(-n // s) - 1) * s + d * (k - 1) + 1 - n) for n, k, s, d in spans]
        padding = [(total // 2, total - total // 2) for total in totals]
    amounts = np.ravel(0 if isinstance(padding, str) else padding)
    pairs = amounts.reshape(-1, 2 if len(amounts) == 2 * len(lengths) else 1)
    pads = tuple((int(a), int(b)) for a, b in np.broadcast_to(pairs, (len(lengths), 2)))
    return Window(size, stride, dilation, pads, is_same, fill)
