"""Inputs and attributes for each operation, and its meaning in plain NumPy."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RNG = np.random.default_rng(0)
erf = np.vectorize(math.erf)
IDS, ONE_BEFORE = np.arange(6).reshape(3, 2), {"widths": ((0, 0), (1, 0)), "value": 1.0}
PLACES = np.array([[3, 0, 3], [1, 2, 0]])
FIRST_OF_A_CUBE = np.eye(8)[0].reshape(1, 2, 2, 2, 1)


class Case(NamedTuple):
    op: str
    inputs: list
    expected: object
    attributes: dict = {}
    gradient: np.ndarray | None = None
    """The gradient of the results' plain sum, where a kink leaves differences no say."""


def normal(*shape):
    return RNG.normal(size=shape)


def positive(*shape):
    return RNG.uniform(0.5, 2, shape)


def windows(x, size, strides, pads, fill, dilations):
    """Give each window of a map whose channels are last, flat, as a further axis."""
    widths = [(0, 0), *zip(pads[::2], pads[1::2], strict=True), (0, 0)]
    span = [(n - 1) * d + 1 for n, d in zip(size, dilations, strict=True)]
    seen = sliding_window_view(np.pad(x, widths, constant_values=fill), span, range(1, x.ndim - 1))
    seen = seen[tuple(slice(None, None, n) for n in (1, *strides, 1, *dilations))]
    return seen.reshape(*seen.shape[: x.ndim], -1)


def conv(channels, filters, size, strides=None, pads=None, dilations=None, groups=1):
    rank, ones = len(size), (1,) * len(size)
    strides, pads, dilations = strides or ones, pads or (0, 0) * rank, dilations or ones

    def expected(x, kernel, bias):
        seen = np.split(windows(x, size, strides, pads, 0, dilations), groups, -2)
        pairs = zip(seen, np.split(kernel.reshape(*kernel.shape[:2], -1), groups), strict=True)
        return np.concatenate([np.einsum("...ck,ock->...o", *pair) for pair in pairs], -1) + bias

    area, letters = ((9, 8), "HW") if rank == 2 else ((4, 5, 3), "DHW")
    inputs = [
        normal(2, *area, channels),
        normal(filters, channels // groups, *size),
        normal(filters),
    ]
    window = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    layouts = {"layout": f"N{letters}C", "kernel_layout": f"OI{letters}"}
    return Case(f"conv{rank}d", inputs, expected, window | layouts)


def pool(op, size, strides, pads=None, x=None, gradient=None):
    pads, is_flat = pads or (0, 0) * len(size), len(size) == 2

    def expected(x):
        reduce = np.nanmax if "max" in op else np.nanmean
        return reduce(windows(x, size, strides, pads, np.nan, (1,) * len(size)), axis=-1)

    x = normal(2, *((7, 8) if is_flat else (4, 5, 3)), 3) if x is None else x
    window = {"size": size, "strides": strides, "pads": pads}
    return Case(op, [x], expected, window | {"layout": "NHWC" if is_flat else "NDHWC"}, gradient)


def scatter_add(x, rows, index):
    return x + np.einsum("bmn,bmf->bnf", np.eye(x.shape[1])[index], rows)


def arg_top_k(count):
    x = np.array([[0.0, 2, -0.0, 2, 1, 0], [3, 3, 3, -1, 4, 3]])
    return Case(
        "arg_top_k", [x], lambda x: np.argsort(-x, kind="stable")[:, :count], {"count": count}
    )


def normalised(x, weight, bias, mean, variance, epsilon=0.25):
    return (x - mean) / np.sqrt(variance + epsilon) * weight + bias


def layer_norm(epsilon):
    def expected(x, *own):
        return normalised(x, *own, x.mean(-1, keepdims=True), x.var(-1, keepdims=True), epsilon)

    inputs = [normal(2, 5, 4), normal(4), normal(4)]
    return Case("layer_norm", inputs, expected, {"epsilon": epsilon})


def batch_norm_training(*shape):
    def expected(x, weight, bias, *stored):
        axes = tuple(range(x.ndim - 1))
        seen = x.mean(axes), x.var(axes)
        moved = [0.75 * old + 0.25 * new for old, new in zip(stored, seen, strict=True)]
        return normalised(x, weight, bias, *seen), *moved

    inputs = [normal(*shape), normal(3), normal(3), normal(3), positive(3)]
    options = {"axis": len(shape) - 1, "epsilon": 0.25, "momentum": 0.75}
    return Case("batch_norm_training", inputs, expected, options)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def cross_entropy(smoothing, scale, rows=(4,)):
    def expected(logits, labels):
        logs = log_softmax(logits)
        picked = np.take_along_axis(logs, labels[..., None], -1)[..., 0]
        return -(1 - smoothing) * picked - smoothing * logs.mean(-1)

    inputs = [scale * normal(*rows, 5), np.reshape([0, 4, 2, 2], rows)]
    return Case("cross_entropy", inputs, expected, {"smoothing": smoothing})


def attention(query, key, value, bias=0):
    return np.exp(log_softmax(query @ key.swapaxes(-1, -2) * 0.3 + bias)) @ value


def causal_attention(query, key, value):
    return attention(query, key, value, np.triu(np.full((3, 5), -np.inf), 1))


def segment_sum(x, index):
    return np.stack([x[index == segment].sum(0) for segment in range(4)])


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FUNCTIONS = {
    "identity": lambda x: x,
    "negative": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "exp": np.exp,
    "expm1": np.expm1,
    "erf": erf,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "tanh": np.tanh,
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hard_swish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "log_softmax": log_softmax,
    "softmax": lambda x: np.exp(log_softmax(x)),
    "sum_of_squares": lambda x: (x**2).sum(),
}
OF_POSITIVES = {"log": np.log, "log1p": np.log1p, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5}
OF_FRACTIONS = {"asin": np.arcsin, "acos": np.arccos}
OF_TWO = {name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "maximum")}
COMPARISONS = {name: getattr(np, name) for name in ("equal", "less", "less_equal")}
KINKS = np.array([[-1.0, 0, 3, 6, 7]])
MASK = RNG.integers(0, 2, (3, 4), dtype=np.uint8)
HEADS = [normal(2, 2, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 4)]
FIRST_OF_EACH_WINDOW = np.kron(np.ones((2, 2)), [[1, 0], [0, 0]]).reshape(1, 4, 4, 1)

CASES = [
    *(Case(op, [4 * normal(6, 7)], function) for op, function in FUNCTIONS.items()),
    *(Case(op, [positive(3, 4)], function) for op, function in OF_POSITIVES.items()),
    *(Case(op, [np.linspace(-0.9, 0.9, 8)], function) for op, function in OF_FRACTIONS.items()),
    *(Case(op, [normal(2, 3, 4), positive(3, 1)], function) for op, function in OF_TWO.items()),
    *(Case(op, [np.arange(6), np.full(6, 2)], function) for op, function in COMPARISONS.items()),
    *(
        Case(op, [normal(2, 3, 4)], lambda x, f=f, k=keep: f(x, (0, 2), keepdims=k), options)
        for op, f in {"sum": np.sum, "mean": np.mean, "max": np.max}.items()
        for keep in (False, True)
        for options in [{"axes": (0, 2), "keep": keep}]
    ),
    Case("relu", [KINKS], FUNCTIONS["relu"], gradient=np.array([[0, 0, 1, 1, 1]])),
    Case("relu6", [KINKS], FUNCTIONS["relu6"], gradient=np.array([[0, 0, 1, 0, 0]])),
    Case(
        "leaky_relu",
        [KINKS],
        lambda x: np.where(x > 0, x, x / 4),
        {"slope": 0.25},
        np.array([[0.25, 0.25, 1, 1, 1]]),
    ),
    Case("gelu", [normal(9, 4)], lambda x: x / 2 * (1 + erf(x / 2**0.5)), {"approximate": False}),
    Case("gelu", [normal(9, 4)], tanh_gelu, {"approximate": True}),
    Case("arange", [], lambda: np.arange(5), {"length": 5}),
    Case("remainder", [RNG.integers(2**61, size=6), np.array(2**31 - 1)], np.remainder),
    Case("power", [positive(3, 4)], lambda x: x**1.5, {"exponent": 1.5}),
    Case("power", [KINKS], lambda x: x**0, {"exponent": 0.0}, 0 * KINKS),
    Case("pow", [positive(3, 4), normal(4)], np.power),
    Case("bitwise_and", [np.arange(-4, 8), np.array([6])], np.bitwise_and),
    Case("abs", [KINKS], np.abs, gradient=np.sign(KINKS)),
    Case("stop_gradient", [KINKS], lambda x: x, gradient=0 * KINKS),
    Case("straight_through", [normal(3, 4), MASK * 1.0], np.multiply, gradient=np.ones((3, 4))),
    Case("where", [MASK > 0, normal(3, 4), normal(3, 4)], np.where),
    Case("dropout", [normal(3, 4), MASK], lambda x, mask: x * mask / 0.7, {"rate": 0.3}),
    Case("cast", [MASK], lambda x: x * 1.0, {"dtype": "float"}),
    Case(
        "constant", [], lambda: np.array([0.1]), {"value": (0.1,), "shape": (1,), "dtype": "float"}
    ),
    Case("argmax", [np.array([[1.0, 3, 3], [2, 0, 1]])], lambda x: x.argmax(1), {"axis": 1}),
    Case("batch_sum", [normal(3, 2, 4)], lambda x: x.sum((0, 2)), {"axes": (0, 2)}),
    Case("batch_size", [IDS], lambda x: np.float64(len(x))),
    Case("batch_range", [IDS], lambda x: np.arange(len(x))),
    Case("unsqueeze", [normal(3, 2)], lambda x: x[:, None], {"axis": 1}),
    *(
        case
        for x in (IDS, IDS > 2)
        for case in (
            Case("pad", [x], lambda x: np.pad(x, ((0, 0), (1, 0)), constant_values=1), ONE_BEFORE),
            Case("transpose", [x], np.transpose, {"order": (1, 0)}),
            Case("take", [x, np.array([1, 0])], lambda x, index: x[:, index], {"axis": 1}),
            Case("concat", [x, x], lambda *xs: np.hstack(xs), {"axis": 1}),
        )
    ),
    Case("one_hot", [np.array([2, 0])], lambda x: np.eye(3)[x], {"depth": 3}),
    Case("reshape", [normal(2, 6)], lambda x: x.reshape(3, 4), {"shape": (3, 4)}),
    Case("transpose", [normal(2, 3, 4)], lambda x: x.transpose(2, 0, 1), {"order": (2, 0, 1)}),
    Case("concat", [normal(2, 3), normal(2, 1)], lambda *xs: np.hstack(xs), {"axis": 1}),
    Case("split", [normal(2, 5)], lambda x: np.split(x, [1], 1), {"axis": 1, "lengths": (1, 4)}),
    Case(
        "slice",
        [normal(2, 7)],
        lambda x: x[:, 1:6:2],
        {"axis": 1, "start": 1, "stop": 6, "step": 2},
    ),
    Case(
        "pad",
        [normal(2, 3)],
        lambda x: np.pad(x, ((0, 1), (2, 0)), constant_values=0.5),
        {"widths": ((0, 1), (2, 0)), "value": 0.5},
    ),
    Case("take", [normal(4, 3), np.array([[3, 0], [3, 1]])], lambda x, i: x[i], {"axis": 0}),
    Case("take", [normal(2, 4), np.array([3, 3, 0])], lambda x, i: x[:, i], {"axis": 1}),
    Case("segment_sum", [normal(5, 3), np.array([2, 0, 2, 3, 0])], segment_sum, {"count": 4}),
    Case("matmul", [normal(2, 3, 4), normal(4, 5)], np.matmul),
    Case("matmul", [normal(4, 3), normal(2, 4, 5)], lambda a, b: a.T @ b, {"transpose_a": True}),
    Case("matmul", [normal(3, 4), normal(5, 4)], lambda a, b: a @ b.T, {"transpose_b": True}),
    Case(
        "linear",
        [normal(3, 4), normal(5, 4), normal(5)],
        lambda x, weight, bias: x @ weight.T + bias,
        {"weight_layout": "OI"},
    ),
    Case("bias_add", [normal(2, 3, 4), normal(4)], np.add, {"axis": 2}),
    Case("bias_add", [normal(2, 3, 4), normal(3)], lambda x, b: x + b[:, None], {"axis": 1}),
    conv(3, 4, (3, 3)),
    conv(3, 4, (4, 2), (2, 1), (1, 2, 0, 1)),
    conv(3, 4, (1, 1), (2, 2)),
    conv(3, 6, (3, 3), (2, 2), (1, 1, 1, 1), groups=3),
    conv(4, 6, (2, 2), groups=2),
    conv(3, 3, (1, 3), (1, 2), (0, 0, 0, 1), groups=3),
    conv(3, 4, (3, 3), pads=(2, 2, 2, 2), dilations=(2, 2)),
    conv(3, 3, (3, 3), (2, 2), (2, 2, 1, 2), (2, 2), groups=3),
    conv(3, 4, (2, 2), (3, 3), dilations=(2, 2)),
    *(
        pool(op, *window)
        for op in ("max_pool", "avg_pool")
        for window in (
            ((2, 2), (2, 2)),
            ((3, 3), (2, 2), (1, 1, 0, 1)),
            ((3, 3), (1, 1), (2, 2, 2, 2)),
            ((3, 3), (2, 2), (1, 1, 1, 1)),
        )
    ),
    pool("max_pool", (2, 2), (2, 2), x=np.zeros((1, 4, 4, 1)), gradient=FIRST_OF_EACH_WINDOW),
    pool("max_pool", (3, 3), (2, 2), (0, 1, 0, 1), x=normal(2, 8, 6, 3)),
    conv(2, 3, (3, 3, 3), pads=(1,) * 6),
    conv(2, 4, (2, 3, 1), (2, 1, 2), (0, 1, 2, 1, 0, 0), groups=2),
    conv(2, 3, (2, 2, 2), (1, 2, 1), (1, 1, 0, 0, 1, 0), (2, 2, 1)),
    *(
        pool(op, *window)
        for op in ("max_pool3d", "avg_pool3d")
        for window in (((2, 2, 2), (2, 2, 2)), ((3, 3, 2), (2, 1, 1), (1, 1, 0, 2, 1, 0)))
    ),
    pool("max_pool3d", (2,) * 3, (2,) * 3, x=FIRST_OF_A_CUBE * 0, gradient=FIRST_OF_A_CUBE),
    Case("gather", [normal(2, 4, 3), PLACES], lambda x, i: x[[[0], [1]], i]),
    Case("scatter_add", [normal(2, 4, 3), normal(2, 3, 3), PLACES], scatter_add),
    Case("cumsum", [normal(2, 4, 3)], lambda x: x.cumsum(1), {"axis": 1}),
    arg_top_k(None),
    arg_top_k(4),
    Case("global_avg_pool", [normal(2, 3, 5, 4)], lambda x: x.mean((1, 2)), {"layout": "NHWC"}),
    Case(
        "flatten",
        [normal(2, 3, 5, 4)],
        lambda x: x.transpose(0, 3, 1, 2).reshape(2, -1),
        {"layout": "NHWC"},
    ),
    *(
        Case(
            "batch_norm",
            [normal(*shape), normal(3), normal(3), normal(3), positive(3)],
            normalised,
            {"axis": len(shape) - 1, "epsilon": 0.25},
        )
        for shape in ((4, 3), (2, 4, 5, 3))
    ),
    *(batch_norm_training(*shape) for shape in ((4, 3), (1, 3), (2, 4, 5, 3))),
    layer_norm(0.25),
    layer_norm(2**-12),
    Case("attention", HEADS, attention, {"scale": 0.3}),
    Case("attention", [*HEADS, normal(3, 5)], attention, {"scale": 0.3}),
    Case("attention", HEADS, causal_attention, {"scale": 0.3, "causal": True}),
    cross_entropy(0.0, scale=1),
    cross_entropy(0.0, scale=1, rows=(2, 2)),
    cross_entropy(0.1, scale=100, rows=(2, 2)),
    # So wrong that a log-softmax which clips would show.
    cross_entropy(0.1, scale=100),
]


def differentiable(case):
    """The places of the inputs that have a gradient. A batch norm's statistics have none."""
    count = 1 if case.gradient is not None else 3 if "batch_norm" in case.op else len(case.inputs)
    floats = [n for n, x in enumerate(case.inputs[:count]) if x.dtype == np.float64]
    return [] if case.op in ("argmax", "arg_top_k") else floats


def weighting(case, shape):
    """The gradient is that of the first result times these, summed."""
    if case.gradient is not None:
        return np.ones(shape)
    return np.asarray(np.random.default_rng(1).normal(size=shape))
