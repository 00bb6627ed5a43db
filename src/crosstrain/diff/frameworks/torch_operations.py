"""What PyTorch's functions mean. Each entry's parameters are named as the function's are."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

from crosstrain.diff.tracing import operations as op
from crosstrain.diff.tracing.call import Call
from crosstrain.diff.tracing.operations import Operation
from crosstrain.diff.tracing.tap import Tap
from crosstrain.diff.tracing.tape import MatrixAxes

_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


def describe(call: Call) -> Operation | None:
    # `torch.batch_norm` and its like take their arguments in another order than these.
    if call.op not in _TABLE or (call.op.endswith(_REORDERED) and inspect.isbuiltin(call.function)):
        return None
    return _TABLE[call.op](*call.args, **call.kwargs)


def _conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Operation:
    axes = MatrixAxes((0,), (1,), tuple(range(2, weight.ndim)))
    return op.convolution(input, weight, bias, axes, False, (stride, padding, dilation))


def _conv_transpose(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Operation:
    axes = MatrixAxes((1,), (0,), tuple(range(2, weight.ndim)))
    return op.convolution(input, weight, bias, axes, False, (stride, padding, dilation), True)


def _convolution(
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Operation:
    form = _conv_transpose if transposed else _conv
    return form(input, weight, bias, stride, padding, dilation=dilation)


def _max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **_: Any,
) -> Operation:
    return op.pool("the maximum", input, False, kernel_size, stride, padding, ceil_mode)


def _avg_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *_: Any,
    **__: Any,
) -> Operation:
    return op.pool(
        "the average", input, False, kernel_size, stride, padding, ceil_mode, count_include_pad
    )


def _batch_norm(
    input: Any,
    mean: Any,
    variance: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Operation:
    rate = momentum if training and mean is not None else None
    return op.batch_norm(
        input, 1, eps, rate, training, mean=mean, variance=variance, scale=weight, shift=bias
    )


def _layer_norm(
    kind: str,
    input: Any,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *_: Any,
) -> Operation:
    axes = range(-len(shape) if not isinstance(shape, int) else -1, 0)
    return op.norm(
        kind, input, axes, _FLOAT32_EPSILON if eps is None else eps, scale=weight, shift=bias
    )


def _instance_norm(input: Any, weight: Any, bias: Any, eps: float, **_: Any) -> Operation:
    return op.group_norm(input, 1, input.shape[1], eps, scale=weight, shift=bias)


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Operation:
    pairs = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * input.ndim][: input.ndim]
    return op.pad(input, pairs[::-1], mode, value)


def _dropout(
    shared: int,
    input: Any,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Operation:
    mask = [*input.shape[: input.ndim - shared], *[1] * shared]
    return op.dropout(input, p, training and train, mask)


def _bernoulli(input: Any, p: Any = None, **_: Any) -> Operation:
    return op.bernoulli(
        torch.as_tensor(input if p is None else p, dtype=torch.float64).numpy(force=True)
    )


_REORDERED = ("batch_norm", "instance_norm", "embedding")
_TABLE: dict[str, Callable[..., Operation]] = {
    "linear": lambda input, weight, bias=None: op.matmul(input, weight, False, True, bias),
    "addmm": lambda input, mat1, mat2: op.matmul(mat1, mat2, bias=input),
    "rmatmul": lambda x, y: op.matmul(y, x),
    "einsum": lambda equation, *xs: op.einsum(equation, *(xs if len(xs) > 1 else xs[0])),
    "tensordot": lambda a, b, dims=2, **_: op.tensordot(a, b, dims),
    "embedding": lambda input, weight, padding_idx=None, **_: op.lookup(weight, input, padding_idx),
    "batch_norm": _batch_norm,
    "layer_norm": partial(_layer_norm, "layer norm"),
    "rms_norm": lambda input, shape, weight=None, eps=None: _layer_norm(
        "RMS norm", input, shape, weight, None, eps
    ),
    "group_norm": lambda input, groups, weight=None, bias=None, eps=1e-5, *_: op.group_norm(
        input, 1, groups, eps, scale=weight, shift=bias
    ),
    "instance_norm": _instance_norm,
    "interpolate": lambda input, mode, align_corners, antialias, **_: op.resize(
        input, mode, align_corners, antialias
    ),
    "convolution": _convolution,
    "pad": _pad,
    "dropout": partial(_dropout, 0),
    "bernoulli": _bernoulli,
    "uniform": lambda input, a=0.0, b=1.0, **_: op.uniform(a, b),
    "normal": lambda input, mean=0.0, std=1.0, **_: op.normal(float(mean), float(std)),
    **dict.fromkeys(("matmul", "mm", "bmm"), lambda input, other: op.matmul(input, other)),
    **dict.fromkeys(("rand", "rand_like"), lambda *_, **__: op.uniform()),
    **dict.fromkeys(("randn", "randn_like"), lambda *_, **__: op.normal()),
}
for _rank in (1, 2, 3):
    _TABLE |= {
        f"conv{_rank}d": _conv,
        f"conv_transpose{_rank}d": _conv_transpose,
        f"max_pool{_rank}d": _max_pool,
        f"avg_pool{_rank}d": _avg_pool,
        f"dropout{_rank}d": partial(_dropout, _rank),
    }


def composite(name: str, real: Any) -> Callable[..., Any] | None:
    """Spell out a fused kernel, so that its weights, its dropout and its faults can be seen."""
    if name == "multi_head_attention_forward":
        # It would hand itself back to the mode.
        return patch.object(functional, "has_torch_function", lambda _: False)(real)
    if name == "scaled_dot_product_attention":
        return _attention
    if name == "alpha_dropout":
        return _alpha_dropout
    if name.endswith("_cell") and name.removesuffix("_cell") in _CELLS:
        return partial(_cell, name.removesuffix("_cell"))
    return partial(_recurrent, name) if name in _CELLS else None


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    weights = getattr(torch, "_safe_softmax", torch.softmax)(scores, -1).to(value.dtype)
    return (functional.dropout(weights, dropout_p) if dropout_p else weights) @ value


def _alpha_dropout(input: Any, p: float, training: bool, inplace: bool) -> Any:
    if not (training and p):
        return input
    floor = -1.7580993408473766
    dropped = torch.where(torch.rand_like(input) >= p, input, floor)
    return (dropped - floor * p) * ((1 - p) * (1 + p * floor**2)) ** -0.5


def _lstm(given: Any, carried: Any, state: Any) -> Any:
    i, f, g, o = (given + carried).chunk(4, -1)
    memory = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * memory.tanh(), memory


def _gru(given: Any, carried: Any, state: Any) -> Any:
    (r, z, n), (carried_r, carried_z, carried_n) = given.chunk(3, -1), carried.chunk(3, -1)
    update, new = (z + carried_z).sigmoid(), (n + (r + carried_r).sigmoid() * carried_n).tanh()
    return new + update * (state - new)


_CELLS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, carried, _: (given + carried).tanh(),
    "rnn_relu": lambda given, carried, _: (given + carried).relu(),
}


def _cell(
    kind: str, x: Any, state: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> Any:
    hidden = state[0] if kind == "lstm" else state
    return _CELLS[kind](
        functional.linear(x, w_ih, b_ih), functional.linear(hidden, w_hh, b_hh), state
    )


def _recurrent(kind: str, x: Any, *rest: Any) -> Any:
    if isinstance(rest[2], bool):
        time = int(rest[-1])
        return _layers(
            kind, x, lambda y: y.unbind(time), partial(torch.stack, dim=time), *rest[:-1]
        )
    sizes, tap = rest[0].tolist(), Tap.current
    assert tap
    # Packed examples are sorted by length, so their rows are not the other side's.
    with tap.unanchored():
        return _layers(kind, x, lambda y: y.split(sizes), torch.cat, *rest[1:])


def _layers(
    kind: str, x: Any, split: Any, join: Any, start: Any, weights: Any, *options: Any
) -> Any:
    has_biases, layers, rate, training, is_bidirectional = options
    directions, starts, finals = (
        1 + is_bidirectional,
        start if kind == "lstm" else [start],
        list[Any](),
    )
    count, used = len(weights) // (layers * directions), 4 if has_biases else 2
    for layer in range(layers):
        steps, outputs = split(functional.dropout(x, rate, training) if layer and rate else x), []
        for direction in (1, -1)[:directions]:
            own, hidden = weights[len(finals) * count :][:count], []
            state = [each[len(finals)] for each in starts]
            for step in steps[::direction]:
                is_whole = len(step) == len(state[0])
                given = state if is_whole else [each[: len(step)] for each in state]
                new = _cell(kind, step, given if kind == "lstm" else given[0], *own[:used])
                new = list(new) if kind == "lstm" else [new]
                if count > used:
                    new[0] = functional.linear(new[0], own[-1])
                hidden.append(new[0])
                state = (
                    new
                    if is_whole
                    else [torch.cat([a, b[len(step) :]]) for a, b in zip(new, state, strict=True)]
                )
            outputs.append(join(hidden[::direction]))
            finals.append(state)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*finals, strict=True))
