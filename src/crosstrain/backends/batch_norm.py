"""A batch norm with its gradient written out, which takes half the passes over the data."""

from collections.abc import Sequence

from crosstrain.backends.api import Value
from crosstrain.backends.operations import Backward, Operations, Shares


def normalize_shares(
    ops: Operations,
    xs: list[Value],
    weight: Value,
    bias: Value,
    shares: Shares,
    axis: int,
    epsilon: float,
) -> tuple[list[Value], Value, Value]:
    def total(values: Sequence[Value]) -> Value:
        return ops.channel_sums(list(values), shares, axis)

    def forward(weight: Value, bias: Value, *xs: Value) -> tuple[list[Value], Backward]:
        mean = shares.all_reduce([total(xs)])[0] / shares.total
        centred = [ops.affine(x, None, -mean, axis) for x in xs]
        variance = shares.all_reduce([total([ops.square(x) for x in centred])])[0] / shares.total
        inverse = ops.rsqrt(variance + epsilon)
        scale = weight * inverse

        def backward(_mean: Value, _variance: Value, *dys: Value) -> list[Value]:
            d_bias = total(dys)
            d_weight = total([dy * x for dy, x in zip(dys, centred, strict=True)]) * inverse
            level, slope = shares.all_reduce([d_bias, d_weight])
            dxs = []
            for dy, x, present in zip(dys, centred, shares.presence, strict=True):
                # The row that stands in for an empty share must pass nothing back.
                pull = scale * (-present / shares.total)
                dxs.append(ops.two_scaled(dy, scale, x, pull * slope * inverse, pull * level, axis))
            return [d_weight, d_bias, *dxs]

        return [mean, variance, *(ops.affine(x, scale, bias, axis) for x in centred)], backward

    wide = [ops.cast_like(x, weight) for x in xs]
    mean, variance, *ys = ops.with_gradient(forward, weight, bias, *wide)
    return [ops.cast_like(y, xs[0]) for y in ys], mean, variance
