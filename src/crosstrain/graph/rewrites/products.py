"""The ways to write a convolution without a convolution kernel.

Each takes a map that runs over width, height, examples and channels, and a kernel that runs over
width, height, inputs and filters. It gives the output's values in the map's order.
"""

import math
from functools import reduce

import numpy as np

from crosstrain.graph.builder import Builder
from crosstrain.graph.rewrites import fourier
from crosstrain.graph.rewrites.pools import picked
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
    inputs, places = window.in_shape[2], window.sources().T
    taps, targets = np.nonzero(places != NOWHERE)
    kernel = builder.shaped(kernel, None, window.out_shape[2])
    kernels = builder.split(kernel, axis=0, lengths=(inputs,) * len(places))
    seen = picked(builder, x, places[taps, targets], window.in_shape)
    used, counts = (each.tolist() for each in np.unique(taps, return_counts=True))
    pieces = builder.split(seen, axis=0, lengths=tuple(counts))
    products = [
        builder.shaped(builder.matmul(builder.shaped(x, None, inputs), kernels[tap]), n, None)
        for x, tap, n in zip(pieces, used, counts, strict=True)
    ]
    index = builder.constant(targets, "int")
    return builder.segment_sum(builder.concat(*products, axis=0), index, count=places.shape[1])


def by_patches(builder: Builder, window: Window, x: str, kernel: str) -> str:
    (height, width, inputs), places = window.in_shape, window.sources()
    slabs = builder.pad(builder.shaped(x, height * width, None), widths=((0, 1), (0, 0)))
    index = builder.constant(places.ravel().clip(max=height * width), "int")
    patches = builder.shaped(builder.take(slabs, index, axis=0), *places.shape, None, inputs)
    kernel = builder.shaped(kernel, None, window.out_shape[2])
    patches = builder.transpose(patches, order=(0, 2, 1, 3))
    return builder.matmul(builder.shaped(patches, None, builder.shape(kernel)[0]), kernel)


def by_planes(
    builder: Builder, window: Window, x: str, kernel: str, order: np.ndarray | None = None
) -> str:
    """With few channels a pixel is too short to gather, so the rows run over the examples.

    `order` lists the places of the output to compute.
    """
    index = window.plane_sources()[..., slice(None) if order is None else order]
    count = math.prod(window.in_shape)
    planes = builder.shaped(builder.transpose(x, order=(3, 0, 1, 2)), count, None)
    planes = builder.pad(planes, widths=((0, 1), (0, 0)))
    patches = builder.take(planes, builder.constant(index.ravel().clip(max=count), "int"), axis=0)
    kernel = builder.shaped(kernel, None, window.out_shape[2])
    patches = builder.shaped(patches, builder.shape(kernel)[0], None)
    return builder.matmul(patches, kernel, transpose_a=True)


def by_pixels(builder: Builder, window: Window, x: str, kernel: str) -> str:
    inputs = window.in_shape[2]
    if window.stride > 1:
        x = picked(builder, x, window.sources().ravel(), window.in_shape)
    return builder.matmul(builder.shaped(x, None, inputs), builder.shaped(kernel, inputs, None))


def by_shifts(builder: Builder, window: Window, x: str, kernel: str) -> str:
    """Sum shifted maps, which is quick only where a compiler fuses them into one loop."""
    size, stride, (height, width, _) = window.size, window.stride, window.out_shape
    phases = _dealt(builder, window, x)
    kernels = builder.split(builder.shaped(kernel, size**2, None), axis=0, lengths=(1,) * size**2)
    terms = []
    for (across, down), own in zip(np.ndindex(size, size), kernels, strict=True):
        seen = phases[across % stride, down % stride]
        for axis, (start, count) in enumerate(
            [(across // stride, width), (down // stride, height)]
        ):
            seen = builder.slice(seen, axis=axis, start=start, stop=start + count)
        terms.append(builder.multiply(seen, own))
    return reduce(builder.add, terms)


def _dealt(builder: Builder, window: Window, x: str) -> dict[tuple[int, ...], str]:
    """Pad the map and deal it out by the stride, since a strided slice has a slow gradient."""
    stride, (width, height, *slab) = window.stride, builder.shape(x)
    sides = [(width, *window.pads[2:]), (height, *window.pads[:2])]
    widths = [(before, after + -(before + n + after) % stride) for n, before, after in sides]
    x = builder.pad(x, widths=(*widths, (0, 0), (0, 0)))
    if stride == 1:
        return {(0, 0): x}
    width, height = (length // stride for length in builder.shape(x)[:2])
    x, ones = builder.shaped(x, width, stride, height, stride, None), (1,) * stride
    return {
        (across, down): builder.reshape(phase, shape=(width, height, *slab))
        for across, columns in enumerate(builder.split(x, axis=1, lengths=ones))
        for down, phase in enumerate(builder.split(columns, axis=3, lengths=ones))
    }
