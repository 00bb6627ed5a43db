"""Convolutions of a map in slabs, whose gradients gather again what would be large to keep.

A window here is the turned one, since its places go by columns.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial, reduce

from paddle import _C_ops

from crosstrain.backends.api import Value
from crosstrain.backends.operations import Backward
from crosstrain.backends.paddle import bands
from crosstrain.backends.paddle.quick import Picker, affine, channel_sums, pieces, product, shaped
from crosstrain.graph.rewrites.windows import Window


def convolve(window: Window, x: Value, kernel: Value) -> tuple[list[Value], Backward]:
    (_, _, examples, channels), (width, height, filters) = x.shape, window.out_shape
    if window.groups > 1:
        form = _by_shifts
    elif channels < 8 <= examples and x.stop_gradient:
        form = _by_planes
    elif window.stride == 1 and filters <= channels:
        form = _by_spreading
    else:
        form = _by_patches
    y, gradients = form(window, x, kernel)

    def backward(dy: Value) -> list[Value]:
        pairs = zip(gradients(shaped(dy, -1, filters)), (x, kernel), strict=True)
        return [each if each is None else shaped(each, *like.shape) for each, like in pairs]

    return [shaped(y, height, width, examples, filters)], backward


def _by_patches(window: Window, x: Value, kernel: Value) -> tuple[Value, Backward]:
    passes_back, learns = not x.stop_gradient, not kernel.stop_gradient
    seen, matrix = bands.of_inputs(window, x.shape[2]), shaped(kernel, -1, window.out_shape[2])
    x = shaped(x, -1, x.shape[3])

    def backward(dy: Value) -> list[Value]:
        parts, dx, dw = seen.cut(dy), None, None
        if passes_back:
            dx = seen.spread(product(part, matrix, turn_b=True) for part in parts)
        if learns:
            dw = reduce(_C_ops.add_, map(partial(product, turn_a=True), seen.patches(x), parts))
        return [dx, dw]

    return _joined(product(patches, matrix) for patches in seen.patches(x)), backward


def _by_spreading(window: Window, x: Value, kernel: Value) -> tuple[Value, Backward]:
    """Each place adds to all that see it. One gathering then serves both gradients."""
    passes_back, learns = not x.stop_gradient, not kernel.stop_gradient
    (_, _, examples, channels), filters = x.shape, window.out_shape[2]
    reached = bands.of_outputs(window, examples)
    parts = reached.cut(shaped(x, -1, channels))
    matrix = _C_ops.transpose(shaped(kernel, -1, channels, filters), [1, 0, 2])
    matrix = shaped(matrix, channels, -1)

    def backward(dy: Value) -> list[Value]:
        dxs, dw = [], None
        for part, patches in zip(parts, reached.patches(dy), strict=True):
            if passes_back:
                dxs.append(product(patches, matrix, turn_b=True))
            if learns:
                more = product(part, patches, turn_a=True)
                dw = more if dw is None else _C_ops.add_(dw, more)
        dw = _C_ops.transpose(shaped(dw, channels, -1, filters), [1, 0, 2]) if learns else None
        return [_joined(dxs) if passes_back else None, dw]

    return reached.spread(product(part, matrix) for part in parts), backward


def _by_planes(window: Window, x: Value, kernel: Value) -> tuple[Value, Backward]:
    """With few channels a pixel is too short to gather, so the rows run over the examples."""
    pickers, matrix = bands.of_planes(window, x.shape[2]), shaped(kernel, -1, window.out_shape[2])
    planes = _C_ops.transpose(shaped(x, -1, x.shape[3]), [1, 0])

    def patches() -> Iterator[Value]:
        return (shaped(picker.pick(planes), matrix.shape[0], -1) for picker in pickers)

    results = [product(each, matrix, turn_a=True) for each in patches()]
    heights = [result.shape[0] for result in results]

    def backward(dy: Value) -> list[Value]:
        return [None, reduce(_C_ops.add_, map(product, patches(), pieces(dy, 0, heights)))]

    return _joined(results), backward


def _by_shifts(window: Window, x: Value, kernel: Value) -> tuple[Value, Backward]:
    """Each tap scales the places that it sees, channel by channel."""
    passes_back, learns = not x.stop_gradient, not kernel.stop_gradient
    (_, _, examples, channels), (aheads, backs, whole) = x.shape, _shifts(window)
    scales = _C_ops.unbind(shaped(kernel, -1, channels), 0)
    x = shaped(x, -1, examples * channels)

    def shifted(picker: Picker, values: Value) -> Value:
        return shaped(picker.pick(values), -1, examples, channels)

    def scaled_sum(pickers: list[Picker], values: Value) -> Value:
        pairs = zip(pickers, scales, strict=True)
        terms = (affine(shifted(each, values), k, None, 2, reuse=True) for each, k in pairs)
        return reduce(_C_ops.add_, terms)

    def backward(dy: Value) -> list[Value]:
        dy, dx, dw = shaped(dy, -1, examples, channels), None, None
        if passes_back and window.stride == 1:
            dx = scaled_sum(backs, shaped(dy, -1, examples * channels))
        elif passes_back:  # Most of what each tap would gather is zeros.
            dx = whole.add_back(_joined(affine(dy, k, None, 2) for k in scales))
        if learns:
            dw = _joined(channel_sums(_C_ops.multiply_(shifted(e, x), dy), 2) for e in aheads)
        return [dx, dw]

    return scaled_sum(aheads, x), backward


@lru_cache(maxsize=512)
def _shifts(window: Window) -> tuple[list[Picker], list[Picker], Picker]:
    """Pick what each tap sees, the outputs that see an input through it, and what all taps see."""
    sources, readers = window.sources(), window.readers()
    return (
        [Picker(each, len(readers)) for each in sources.T],
        [Picker(each, len(sources)) for each in readers.T],
        Picker(sources.T, len(readers)),
    )


def _joined(parts: Iterable[Value]) -> Value:
    first, *others = parts
    return _C_ops.concat([first, *others], 0) if others else first
