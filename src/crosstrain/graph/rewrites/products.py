"""The ways to write a convolution without a convolution kernel.

Each takes a map that runs over width, height, examples and channels, and a kernel that runs over
width, height, inputs and filters. It gives the output's values in the map's order.
"""

import math
from functools import reduce

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.rewrites import fourier
from crosstrain.graph.rewrites.windows import NOWHERE, Window


def by_fourier(builder: Builder, window: Window, x: str, kernel: str) -> str:
    def times(matrix: np.ndarray, x: str, *stack: int) -> str:
        # oneDNN and MKL are quicker when they are handed the transpose.
        x = builder.shaped(x, *stack, matrix.shape[1], None)
        return builder.matmul(builder.constant(matrix.T.copy()), x, transpose_a=True)

    matrices, inputs, filters = fourier.transforms(window), window.in_shape[2], window.out_shape[2]
    columns, planes = len(matrices.across) // 2, len(matrices.kernel)
    kernel = builder.shaped(times(matrices.kernel, kernel), planes, inputs, filters)
    seen = times(matrices.down, times(matrices.across, x), columns)
    y = builder.matmul(builder.shaped(seen, planes, None, inputs), kernel)
    y = times(matrices.back_across, times(matrices.back_down, y, columns))
    # A window of zeros must give exactly zero, or rounding would open a ReLU after it.
    sizes = builder.shaped(builder.abs(builder.stop_gradient(x)), None, inputs)
    sizes = builder.matmul(sizes, builder.constant(np.ones((inputs, 1))))
    sizes = times(matrices.reach_down, times(matrices.reach_across, sizes), window.out_shape[1])
    alive = builder.shaped(builder.sign(sizes), None, 1)
    return builder.straight_through(builder.shaped(y, None, filters), alive)


def by_taps(builder: Builder, window: Window, x: str, kernel: str) -> str:
    """One product a tap, over just the places where it is not on the padding."""
    (height, width, inputs), places = window.in_shape, window.sources().T
    taps, targets = np.nonzero(places != NOWHERE)
    kernel = builder.shaped(kernel, None, window.out_shape[2])
    kernels = builder.split(kernel, axis=0, lengths=(inputs,) * len(places))
    index = builder.constant(places[taps, targets], "int")
    picked = builder.take(builder.shaped(x, height * width, None), index, axis=0)
    used, counts = (each.tolist() for each in np.unique(taps, return_counts=True))
    pieces = builder.split(picked, axis=0, lengths=tuple(counts))
    products = [
        builder.shaped(builder.matmul(builder.shaped(x, None, inputs), kernels[tap]), n, None)
        for x, tap, n in zip(pieces, used, counts, strict=True)
    ]
    index = builder.constant(targets, "int")
    return builder.segment_sum(builder.concat(*products, axis=0), index, count=places.shape[1])


def by_patches(builder: Builder, window: Window, x: str, kernel: str) -> str:
    """With few channels a pixel is too short to gather, so the rows run over the examples."""
    index, count = window.plane_sources(), math.prod(window.in_shape)
    planes = builder.shaped(builder.transpose(x, order=(3, 0, 1, 2)), count, None)
    planes = builder.pad(planes, widths=((0, 1), (0, 0)))
    patches = builder.take(planes, builder.constant(index.ravel().clip(max=count), "int"), axis=0)
    kernel = builder.shaped(kernel, None, window.out_shape[2])
    patches = builder.shaped(patches, builder.shape(kernel)[0], None)
    return builder.matmul(patches, kernel, transpose_a=True)


def by_pixels(builder: Builder, window: Window, x: str, kernel: str) -> str:
    inputs, x = window.in_shape[2], _seen_by(builder, window, x, (0, 0))
    return builder.matmul(builder.shaped(x, None, inputs), builder.shaped(kernel, inputs, None))


def by_shifts(builder: Builder, window: Window, x: str, kernel: str) -> str:
    """Sum shifted maps, which is quick only where a compiler fuses them into one loop."""
    x = builder.pad(x, widths=(window.pads[2:], window.pads[:2], (0, 0), (0, 0)))
    kernels = builder.split(
        builder.shaped(kernel, window.size**2, None), axis=0, lengths=(1,) * window.size**2
    )
    taps = zip(np.ndindex(window.size, window.size), kernels, strict=True)
    terms = (builder.multiply(_seen_by(builder, window, x, tap), own) for tap, own in taps)
    return reduce(builder.add, terms)


def _seen_by(builder: Builder, window: Window, padded: str, tap: tuple[int, ...]) -> str:
    for axis, start in enumerate(tap):
        stop = start + (window.out_shape[1 - axis] - 1) * window.stride + 1
        padded = builder.slice(padded, axis=axis, start=start, stop=stop, step=window.stride)
    return padded
