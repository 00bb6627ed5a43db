"""High-level operations, each beside the same thing in PyTorch's own functions.

`theirs` is given the module `torch`, so that any framework's environment can read this file.
"""

import math
from typing import NamedTuple

import numpy as np

from crosstrain.graph import ctc, functions, indexing, ordering, recurrent, sampling, windows
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import Init, Input, Parameter
from crosstrain.graph.operations import BATCH
from crosstrain.graph.symbols import Symbol, Writer

RNG = np.random.default_rng(0)
LENGTHS = np.array([5, 2, 3])


class Case(NamedTuple):
    inputs: list
    """These have three examples."""
    weights: list
    ours: object
    theirs: object
    kernels: str = ""
    """The backends that have a kernel for it, in float32."""


def normal(*shape):
    return RNG.normal(size=shape)


def graph_of(case):
    """Every float is multiplied by a weight of ones, whose gradient shows the float's own."""
    builder = Builder()
    t, weights = Writer(builder, ()), {}
    t.keeps_operations = True

    def weight(value):
        weights[name := f"weight{len(weights)}"] = value
        own = Parameter(name, value.shape, "weight", Init("imported", 0), "", True)
        return Symbol(t, builder.declare(own))

    xs = []
    for number, x in enumerate(case.inputs):
        dtype = "float" if x.dtype == float else "int"
        xs.append(
            Symbol(t, builder.declare(Input(str(number), (BATCH, *x.shape[1:]), dtype, "features")))
        )
    t.input = xs[0]
    pairs = zip(xs, case.inputs, strict=True)
    xs = [s * weight(np.ones(x.shape[1:])) if x.dtype == float else s for s, x in pairs]
    results = case.ours(t, *xs, *map(weight, case.weights))
    results = results if isinstance(results, list) else [results]
    return builder.finish({f"result{n}": x.name for n, x in enumerate(results)}), weights


def cotangent(shape):
    return np.random.default_rng(1).normal(size=shape)


def recurrence(kind, *, lengths=False, state=False, kept=3, scale=1.0, **options):
    gates, states = {"lstm": (4, 2), "gru": (3, 1), "rnn": (1, 1)}[kind]
    shapes = [(gates * 4, 2), (gates * 4, 4), (gates * 4,), (gates * 4,)]
    weights = [scale * normal(*shape) for _ in range(2) for shape in shapes]

    def ours(t, x, own_lengths, first, *weights):
        both = [[recurrent.Weights(*weights[:4]), recurrent.Weights(*weights[4:])]]
        start = [t.move(first, 0, 1)] * states if state else []
        steps = recurrent.Steps(own_lengths if lengths else None)
        y, *last = recurrent.stacked(t, kind, x, both, start, steps, None, **options)
        return [y, *(t.move(each, 0, 1) for each in last)][:kept]

    def theirs(torch, x, own_lengths, first, *weights):
        own = {"nonlinearity": options["activation"]} if options else {}
        module = getattr(torch.nn, kind.upper())(2, 4, batch_first=True, bidirectional=True, **own)
        named = dict(zip(dict(module.named_parameters()), weights, strict=True))
        start, rnn = first.transpose(0, 1) * state, torch.nn.utils.rnn
        x = rnn.pack_padded_sequence(x, own_lengths, True, False) if lengths else x
        given = x, (start, start) if kind == "lstm" else start
        y, last = torch.func.functional_call(module.double(), named, given)
        y = rnn.pad_packed_sequence(y, True)[0] if lengths else y
        return [y, *(each.transpose(0, 1) for each in (last if states > 1 else [last]))][:kept]

    has_kernel = not (kind == "lstm" and lengths and kept == 3)
    inputs = [normal(3, 5, 2), LENGTHS, normal(3, 2, 4)]
    kernels = "torch paddle jax" if kind == "lstm" else "torch paddle"
    return Case(inputs, weights, ours, theirs, kernels if has_kernel else "")


def transposed(rank, size, stride, padding, extra=0, dilation=1, groups=1):
    x = normal(3, 4, *(3, 4, 2)[:rank])
    span = (size - 1) * dilation + 1
    area = [(n - 1) * stride + span - 2 * padding + extra for n in x.shape[2:]]

    def ours(t, x, kernel):
        window = stride, [padding] * rank, area, dilation, groups
        return windows.conv_transposed(t, x, kernel, "NCHW", *window)

    def theirs(torch, x, kernel):
        function = getattr(torch.nn.functional, f"conv_transpose{rank}d")
        return function(x, kernel, None, stride, padding, extra, groups, dilation)

    kernels = "torch paddle jax" + (" tensorflow" if dilation == groups == 1 else "")
    return Case([x], [normal(4, 3, *[size] * rank)], ours, theirs, kernels)


def sampled(rank, mode, padding, aligned):
    inputs = [normal(3, 2, *(4, 5, 3)[:rank]), normal(3, *(2, 3, 2)[:rank], rank)]
    return Case(
        inputs,
        [],
        lambda t, *xs: sampling.grid_sample(t, *xs, mode, padding, aligned),
        lambda torch, *xs: torch.nn.functional.grid_sample(*xs, mode, padding, aligned),
        "torch paddle" if mode == "bilinear" else "torch",
    )


def resized(mode, rows, **options):
    """`rows` make a new axis from one of two places."""
    matrix = np.array(rows, float)
    return Case(
        [normal(3, 4, 2, 2)],
        [],
        lambda t, x: windows.resize(t, x, mode, {2: matrix, 3: matrix}),
        lambda torch, x: torch.nn.functional.interpolate(x, len(rows), None, mode, **options),
        "torch paddle tensorflow",
    )


def transcribed(blank, labels, counts):
    def theirs(torch, logits, *given):
        logs = logits.log_softmax(2).transpose(0, 1)
        return torch.nn.functional.ctc_loss(logs, *given, blank, "none", zero_infinity=True)

    inputs = [3 * normal(3, 5, 4), np.array(labels), LENGTHS, np.array(counts)]
    ours = lambda t, *xs: ctc.losses(t, *xs, blank, 0.0)  # noqa: E731
    return Case(inputs, [], ours, theirs, "torch paddle tensorflow")


def scattered(join, reduce):
    def theirs(torch, x, index, values):
        return x.scatter_reduce(1, index, values, reduce) if reduce else x.scatter(1, index, values)

    def ours(t, x, index, values):
        return indexing.write(t, x, indexing.along(index, 1), values, join)

    inputs = [normal(3, 4, 2).round(), RNG.integers(3, size=(3, 5, 2)), normal(3, 5, 2).round()]
    return Case(inputs, [], ours, theirs)


def along_rows(ours, theirs):
    return Case([normal(3, 6, 2).round()], [], ours, theirs)


CASES = {
    **{kind: recurrence(kind) for kind in ("lstm", "gru", "rnn")},
    **{
        f"{kind} with lengths": recurrence(kind, lengths=True, state=True)
        for kind in ("lstm", "gru")
    },
    "lstm with lengths and no cell": recurrence("lstm", lengths=True, state=True, kept=2),
    "saturated lstm": recurrence("lstm", state=True, scale=8),
    "relu rnn": recurrence("rnn", lengths=True, activation="relu"),
    "transposed 1-D": transposed(1, 4, 2, 1),
    "transposed 2-D": transposed(2, 3, 2, 1, extra=1),
    "transposed with gaps": transposed(2, 1, 2, 0, extra=1),
    "transposed in groups": transposed(2, 2, 2, 1, dilation=2, groups=2),
    "transposed 3-D": transposed(3, 2, 2, 0),
    "transposed 3-D in groups": transposed(3, 3, 2, 1, extra=1, groups=2),
    "unfold": Case(
        [normal(3, 2, 5, 6)],
        [],
        lambda t, x: windows.unfold(t, x, (2, 3), (2, 1), (1, 1, 2, 2), (1, 2)),
        lambda torch, x: torch.nn.functional.unfold(x, (2, 3), (1, 2), (1, 2), (2, 1)),
        "torch paddle tensorflow jax",
    ),
    "group norm": Case(
        [normal(3, 3, 2, 4)],
        [normal(4), normal(4)],
        lambda t, x, *own: functions.group_norm(t, t.move(x, 3, 1), 2, *own, 2**-12),
        lambda torch, x, *own: torch.group_norm(x.movedim(3, 1).contiguous(), 2, *own, 2**-12),
        "torch paddle tensorflow jax",
    ),
    "grid with zeros": sampled(2, "bilinear", "zeros", False),
    "grid with a border": sampled(2, "bilinear", "border", True),
    "grid in a mirror": sampled(3, "bilinear", "reflection", False),
    "nearest grid": sampled(2, "nearest", "reflection", True),
    "cubic grid": sampled(2, "bicubic", "border", False),
    "nearest": resized("nearest", [[1, 0], [1, 0], [0, 1], [0, 1]]),
    "bilinear": resized("bilinear", [[1, 0], [0.75, 0.25], [0.25, 0.75], [0, 1]]),
    "aligned": resized("bilinear", [[1, 0], [0.5, 0.5], [0, 1]], align_corners=True),
    "ctc": transcribed(0, [[1, 1, 2], [3, 0, 0], [2, 1, 3]], [3, 1, 3]),
    "ctc that does not fit": transcribed(3, [[0, 2, 0], [1, 1, 0], [2, 2, 2]], [2, 2, 0]),
    "scatter": scattered("set", None),
    "scatter sum": scattered("add", "sum"),
    "scatter product": scattered("multiply", "prod"),
    "scatter max": scattered("max", "amax"),
    "scatter min": scattered("min", "amin"),
    "sort": along_rows(
        lambda t, x: ordering.top_k(t, x, None, 1, False),
        lambda torch, x: list(x.sort(dim=1, stable=True)),
    ),
    "cumprod": along_rows(lambda t, x: ordering.cumprod(t, x, 1), lambda torch, x: x.cumprod(1)),
    "cummax": along_rows(lambda t, x: ordering.cummax(t, x, 1), lambda torch, x: list(x.cummax(1))),
    "roll and flip": along_rows(
        lambda t, x: windows.flip(t, windows.roll(t, x, (2, -1), (1, -1)), [1]),
        lambda torch, x: x.roll((2, -1), (1, -1)).flip(1),
    ),
    "weights alone": Case(
        [normal(3, 4)],
        [normal(4), normal(4)],
        lambda t, x, a, b: x * (a * b - a),
        lambda torch, x, a, b: x * (a * b - a),
    ),
    "write over an infinity": along_rows(
        lambda t, x: indexing.write(
            t, x - np.array([[math.inf]] + [[0]] * 5), {1: np.array([0])}, 2.0
        ),
        lambda torch, x: x.index_fill(1, torch.tensor([0]), 2.0),
    ),
}
