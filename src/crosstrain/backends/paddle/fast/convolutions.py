"""Six ways to convolve. A layer's shape decides among them. Kernels are W×H×in×out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, reduce

import numpy as np
from paddle import _C_ops as ops

from crosstrain.backends.api import Value
from crosstrain.backends.paddle.fast.kernels import (
    Picker,
    affine,
    column_sums,
    filled,
    product,
    rows,
    shaped,
    tensor,
)
from crosstrain.graph.rewrites import fourier
from crosstrain.graph.rewrites.convolutions import DESCRIPTIONS, Choices
from crosstrain.graph.rewrites.windows import NOWHERE, Window

Gradients = Callable[[Value], tuple[Value, Value]]
"""From the output's gradient to the input's and the kernel's, each None if it is not wanted."""

_CHOICES = Choices(("fourier", "taps", "thin", "shifts"))
_PATCH_VALUES = 2**19


class Convolution(ABC):
    description: str

    def __init__(self, window: Window, weight: Value, passes_back: bool, learns: bool) -> None:
        self.window, self.weight, self.passes_back = window, weight, passes_back
        self.learns = learns
        self.inputs, self.filters = window.in_shape[-1], window.out_shape[-1]
        self.places = window.in_shape[0] * window.in_shape[1]
        self.matrix = shaped(weight, -1, self.filters)

    @abstractmethod
    def __call__(self, x: Value, examples: int) -> tuple[Value, Gradients]: ...


def choose(window: Window, examples: int, passes_back: bool) -> type[Convolution]:
    kinds = {"fourier": Fourier, "taps": Taps, "thin": Thin, "shifts": Shifts}
    method = _CHOICES.method_for(window, examples, passes_back)
    return kinds[method] if method else Native if window.groups > 1 else Patches


class Patches(Convolution):
    description = "convolutions as products of gathered patches"

    def __init__(self, window: Window, weight: Value, passes_back: bool, learns: bool) -> None:
        super().__init__(window, weight, passes_back, learns)
        self._pointwise = window.size == 1 and window.stride == 1 and not any(window.pads)
        self._sources = window.sources()
        self._bands = lru_cache(maxsize=8)(self._plan)

    def _plan(self, examples: int) -> list[tuple[int, int, Picker]]:
        """Bands whose patches stay in the cache: the input rows that each reads, and how."""
        count = -(-len(self._sources) * examples * self.matrix.shape[0] // _PATCH_VALUES)
        # A band also reads the whole kernel, so it should be no smaller than that.
        count = min(count, len(self._sources) * examples // max(256, 2 * self.filters))
        bands = []
        for band in np.array_split(self._sources, np.clip(count, 1, len(self._sources))):
            inside = band[band != NOWHERE]
            first, last = (int(inside.min()), int(inside.max())) if inside.size else (0, 0)
            index = (band[:, None] - first) * examples + np.arange(examples)[:, None]
            index = np.where(band[:, None] == NOWHERE, NOWHERE, index)
            length = (last + 1 - first) * examples
            bands.append((first * examples, length, Picker(index, length)))
        return bands

    def __call__(self, x: Value, examples: int) -> tuple[Value, Gradients]:
        if self._pointwise:
            return multiply(x, self.matrix, self.passes_back, self.learns)
        bands, width = self._bands(examples), self.matrix.shape[0]

        def patches(start: int, length: int, picker: Picker) -> Value:
            return shaped(picker.pick(rows(x, start, length)), -1, width)

        results = [product(patches(*band), self.matrix) for band in bands]
        heights = [result.shape[0] for result in results]

        def gradients(dy: Value) -> tuple[Value, Value]:
            dx = ops.full_like(x, 0, x.dtype, x.place) if self.passes_back else None
            dw, done = None, 0
            for (start, length, picker), height in zip(bands, heights, strict=True):
                piece, done = rows(dy, done, height), done + height
                if self.learns:
                    more = product(patches(start, length, picker), piece, turn_a=True)
                    dw = more if dw is None else ops.add_(dw, more)
                if self.passes_back:
                    spread = picker.add_back(product(piece, self.matrix, turn_b=True))
                    ops.add_(rows(dx, start, length), spread)
            return dx, dw

        return ops.concat(results, 0) if len(results) > 1 else results[0], gradients


def multiply(x: Value, matrix: Value, passes_back: bool, learns: bool) -> tuple[Value, Gradients]:
    def gradients(dy: Value) -> tuple[Value, Value]:
        dx = product(dy, matrix, turn_b=True) if passes_back else None
        return dx, product(x, dy, turn_a=True) if learns else None

    return product(x, matrix), gradients


class Thin(Convolution):
    """With few channels a pixel is too short to gather, so the rows run over the examples."""

    description = DESCRIPTIONS["thin"]

    def __init__(
        self,
        window: Window,
        weight: Value,
        passes_back: bool,
        learns: bool,
        order: np.ndarray | None = None,
    ) -> None:
        """`order` lists the places of the output to compute."""
        super().__init__(window, weight, passes_back, learns)
        index = window.plane_sources()[..., slice(None) if order is None else order]
        self._picker = Picker(index, self.inputs * self.places)

    def __call__(self, x: Value, examples: int) -> tuple[Value, Gradients]:
        planes = ops.transpose(x, [1, 0]).contiguous() if self.inputs > 1 else x
        patches = shaped(self._picker.pick(planes), self.matrix.shape[0], -1)
        return product(patches, self.matrix, turn_a=True), lambda dy: (None, product(patches, dy))


class Taps(Convolution):
    """One product a tap, over just the places where it is not on the padding."""

    description = DESCRIPTIONS["taps"]

    def __init__(self, window: Window, weight: Value, passes_back: bool, learns: bool) -> None:
        super().__init__(window, weight, passes_back, learns)
        places = window.sources().T
        taps, targets = np.nonzero(places != NOWHERE)
        self._from = Picker(places[taps, targets], self.places)
        self._to = Picker(targets, places.shape[1])
        counts = np.bincount(taps, minlength=len(places)).tolist()
        self._taps = [
            (sum(counts[:tap]), count, rows(self.matrix, tap * self.inputs, self.inputs))
            for tap, count in enumerate(counts)
        ]

    def _split(self, picked: Value, examples: int, channels: int) -> list[Value]:
        picked = shaped(picked, -1, channels)
        return [
            rows(picked, start * examples, count * examples) if count else None
            for start, count, _ in self._taps
        ]

    def _products(self, pieces: list[Value], turn: bool) -> Value:
        pairs = zip(pieces, self._taps, strict=True)
        return ops.concat([product(p, w, turn_b=turn) for p, (_, count, w) in pairs if count], 0)

    def __call__(self, x: Value, examples: int) -> tuple[Value, Gradients]:
        def inputs() -> list[Value]:
            return self._split(self._from.pick(x), examples, self.inputs)

        def gradients(dy: Value) -> tuple[Value, Value]:
            pieces, dx, dw = self._split(self._to.pick(dy), examples, self.filters), None, None
            if self.passes_back:
                dx = shaped(self._from.add_back(self._products(pieces, True)), -1, self.inputs)
            if self.learns:
                by_tap = [
                    product(seen, piece, turn_a=True)
                    if count
                    else ops.full_like(w, 0, w.dtype, w.place)
                    for seen, piece, (_, count, w) in zip(inputs(), pieces, self._taps, strict=True)
                ]
                dw = ops.concat(by_tap, 0)
            return dx, dw

        y = self._to.add_back(self._products(inputs(), False))
        return shaped(y, -1, self.filters), gradients


class Shifts(Convolution):
    """Each tap scales the places that it sees, channel by channel."""

    description = DESCRIPTIONS["shifts"]

    def __init__(self, window: Window, weight: Value, passes_back: bool, learns: bool) -> None:
        super().__init__(window, weight, passes_back, learns)
        self._taps = []
        for tap, sources in enumerate(window.sources().T):
            readers = np.full(self.places, NOWHERE)
            readers[sources[sources != NOWHERE]] = np.flatnonzero(sources != NOWHERE)
            scales = shaped(rows(self.matrix, tap, 1), -1)
            self._taps.append((Picker(sources, self.places), Picker(readers, len(sources)), scales))

    def __call__(self, x: Value, examples: int) -> tuple[Value, Gradients]:
        def shifted(picker: Picker, values: Value) -> Value:
            return shaped(picker.pick(values), -1, self.filters)

        def gradients(dy: Value) -> tuple[Value, Value]:
            dx = dw = None
            if self.passes_back:
                terms = (affine(shifted(back, dy), k, reuse=True) for _, back, k in self._taps)
                dx = reduce(ops.add_, terms)
            if self.learns:
                terms = (ops.multiply_(shifted(ahead, x), dy) for ahead, _, _ in self._taps)
                dw = ops.concat([column_sums(each, examples) for each in terms], 0)
            return dx, dw

        terms = (affine(shifted(ahead, x), k, reuse=True) for ahead, _, k in self._taps)
        return reduce(ops.add_, terms), gradients


class _Constant:
    """A matrix to multiply by from the left. MKL is quicker when it is handed the transpose."""

    def __init__(self, matrix: np.ndarray, dtype: str) -> None:
        self._plain, self._turned = tensor(matrix, dtype), tensor(matrix.T, dtype)
        self._outputs, self._inputs = matrix.shape

    def times(self, x: Value, *stack: int) -> Value:
        return product(self._turned, shaped(x, *stack, self._inputs, -1), turn_a=True)

    def back(self, dy: Value, *stack: int) -> Value:
        return product(self._plain, shaped(dy, *stack, self._outputs, -1), turn_a=True)


class Fourier(Convolution):
    description = DESCRIPTIONS["fourier"]

    def __init__(self, window: Window, weight: Value, passes_back: bool, learns: bool) -> None:
        super().__init__(window, weight, passes_back, learns)
        matrices = fourier.transforms(window)
        dtype = weight.dtype.name.lower().replace("fp", "float")
        self._columns = len(matrices.across) // 2
        self._across = _Constant(matrices.across, dtype)
        self._down = _Constant(matrices.down, dtype)
        self._back_across = _Constant(matrices.back_across, dtype)
        self._back_down = _Constant(matrices.back_down, dtype)
        self._reach_across = _Constant(matrices.reach_across, dtype)
        self._reach_down = _Constant(matrices.reach_down, dtype)
        self._kernel = _Constant(matrices.kernel, dtype)
        self._planes: Value = None

    def refresh(self) -> None:
        """Transform the kernel. All parts use the result, until the weights change."""
        self._planes = None
        self._planes = shaped(self._kernel.times(self.weight), -1, self.inputs, self.filters)

    def __call__(self, x: Value, examples: int) -> tuple[Value, Gradients]:
        columns = self._columns
        seen = shaped(self._down.times(self._across.times(x), columns), -1, examples, self.inputs)
        y = self._back_across.times(self._back_down.times(product(seen, self._planes), columns))

        def gradients(dy: Value) -> tuple[Value, Value]:
            dy = self._back_down.back(self._back_across.back(dy), columns)
            dy, dx, dw = shaped(dy, -1, examples, self.filters), None, None
            if self.learns:
                dw = self._kernel.back(product(seen, dy, turn_a=True))
            if self.passes_back:
                dx = self._down.back(product(dy, self._planes, turn_b=True), columns)
                dx = shaped(self._across.back(dx), -1, self.inputs)
            return dx, dw

        return self._keep_zeros(x, shaped(y, -1, self.filters)), gradients

    def _keep_zeros(self, x: Value, y: Value) -> Value:
        """A window of zeros must give exactly zero, or rounding would open a ReLU after it."""
        sizes = product(ops.abs(x), filled(self.inputs, 1, x.dtype))
        windows = self._reach_down.times(self._reach_across.times(sizes), self.window.out_shape[1])
        if windows.numpy().all():
            return y
        return ops.multiply_(y, shaped(ops.sign(windows), -1, 1))


class Native(Convolution):
    description = "grouped convolutions on Paddle's own kernel"

    def __call__(self, x: Value, examples: int) -> tuple[Value, Gradients]:
        window = self.window
        options = (
            [window.stride] * 2,
            list(window.pads),
            "EXPLICIT",
            [1, 1],
            window.groups,
            "NCHW",
        )

        def to_paddle(matrix: Value, shape: tuple[int, ...]) -> Value:
            turned = ops.transpose(shaped(matrix, shape[1], shape[0], -1, shape[2]), [2, 3, 1, 0])
            return turned.contiguous()

        def from_paddle(maps: Value) -> Value:
            return shaped(ops.transpose(maps, [3, 2, 0, 1]).contiguous(), -1, maps.shape[1])

        maps = to_paddle(x, window.in_shape)
        kernel = ops.transpose(self.weight, [3, 2, 1, 0]).contiguous()

        def gradients(dy: Value) -> tuple[Value, Value]:
            dx, dw = ops.conv2d_grad(maps, kernel, to_paddle(dy, window.out_shape), *options)
            return from_paddle(dx), ops.transpose(dw, [3, 2, 1, 0]).contiguous()

        return from_paddle(ops.conv2d(maps, kernel, *options)), gradients
