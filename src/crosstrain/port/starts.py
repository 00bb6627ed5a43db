"""Find how a source starts each tensor, from the values that a few new models have."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from crosstrain.port.weights import Stored, Tensors

Kind = Literal["constant", "uniform", "normal", "truncated_normal", "orthogonal", "values"]
AFTER_CUT = 0.87962566
"""The deviation of a standard normal that is cut at two."""
_REACH = {"uniform": math.sqrt(3), "truncated_normal": 2 / AFTER_CUT, "normal": math.inf}
"""How many deviations from its mean a distribution reaches."""
_SCALES = (1, 2, 1 / 3, 4, 1 / 2, 3, 2 / 3, 1 / 4)
_MODES = ("fan_in", "fan_out", "fan_avg")
_STANDARD_ERRORS, _SHOWS_ITS_SHAPE = 4, 600


class Start(NamedTuple):
    kind: Kind
    mean: float = 0.0
    spread: float = 0.0
    """The deviation or, with a `mode`, the variance times that fan."""
    mode: str | None = None

    @property
    def parameter(self) -> float:
        """The uniform's bound, or the normal's deviation before any cut."""
        return float(f"{self.spread * _natural(self.kind):.8g}")


ZEROS, ONES = Start("constant"), Start("constant", 1.0)
TORCH_DEFAULT = Start("uniform", 0.0, 1 / 3, "fan_in")
GLOROT = Start("uniform", 0.0, 1, "fan_avg")
LECUN = Start("truncated_normal", 0.0, 1, "fan_in")


@dataclass(eq=False)
class Tensor:
    """One of a port's tensors."""

    stored: Stored
    default: Start | None = None
    """How the target starts it unless told otherwise."""
    fans: tuple[int, int] | None = None
    is_statistic: bool = False
    trainable: bool = False
    l1: float = 0.0
    l2: float = 0.0
    layer_type: str = ""
    likely: tuple[Start, ...] = ()
    """How the frameworks start such a tensor, which is preferred wherever it fits."""
    start: Start = ZEROS
    values: np.ndarray = field(default_factory=lambda: np.zeros(()))
    """Its start, if that is of the kind `values`."""
    shape: tuple[Any, ...] = ()
    """A lone tensor's lengths, as they are printed."""

    @property
    def is_frozen(self) -> bool:
        return not (self.trainable or self.is_statistic)

    @property
    def own_start(self) -> Start:
        """Its start in terms of itself, since a bias does not know its layer's fans."""
        start = self.start
        if not (start.mode and self.fans and len(self.stored.shape) < 2):
            return start
        return Start(start.kind, 0.0, math.sqrt(start.spread / _fans(self.fans)[start.mode]))


def _fans(fans: tuple[int, int]) -> dict[str, float]:
    return dict(zip(_MODES, (*fans, sum(fans) / 2), strict=True))


def _natural(kind: str) -> float:
    return {"uniform": math.sqrt(3), "truncated_normal": 1 / AFTER_CUT}.get(kind, 1.0)


class _Sample:
    def __init__(self, tensor: Tensor, models: Sequence[Tensors]) -> None:
        own = [np.asarray(tensor.stored.compute(each, False)) for each in models]
        self.first, self.fans = own[0], tensor.fans
        self.repeats = all(np.array_equal(own[0], each, own[0].dtype.kind == "f") for each in own)
        own = own[:1] if self.repeats else own
        values = np.concatenate([each.ravel() for each in own]).astype(np.float32)
        self.count, self.low, self.high = values.size, float(values.min()), float(values.max())
        with np.errstate(invalid="ignore"):
            self.mean, self.deviation = float(values.mean(dtype=float)), float(values.std())
        self.tolerance = _STANDARD_ERRORS / math.sqrt(2 * self.count) + 0.002

    def fits(self, start: Start) -> bool:
        if start.kind not in _REACH or (start.mode and not self.fans):
            return False
        deviation = start.spread
        if start.mode and self.fans:
            deviation = math.sqrt(start.spread / _fans(self.fans)[start.mode])
        reach = max(self.high - start.mean, start.mean - self.low) / deviation
        kind = next(name for name, most in _REACH.items() if reach <= most * 1.02)
        seen = math.hypot(self.deviation, self.mean - start.mean)
        return (
            abs(seen / deviation - 1) <= self.tolerance
            and abs(self.mean - start.mean) <= 1.5 * self.tolerance * deviation
            and (
                kind == start.kind or (self.count < _SHOWS_ITS_SHAPE and reach < _REACH[start.kind])
            )
        )

    def own_starts(self) -> Iterator[Start]:
        """Yield what fits it with ever more digits."""
        for digits in (1, 2, 3):
            is_centred = abs(self.mean) <= 1.5 * self.tolerance * self.deviation
            mean = 0.0 if is_centred else float(f"{self.mean:.{digits}g}")
            for kind in ("uniform", "normal", "truncated_normal"):
                spread = float(f"{self.deviation * _natural(kind):.{digits}g}") / _natural(kind)
                yield from filter(self.fits, [Start(kind, mean, spread)])

    @property
    def is_orthogonal(self) -> bool:
        x = self.first
        if x.ndim != 2 or min(x.shape) < 2:
            return False
        rows = (x if x.shape[0] <= x.shape[1] else x.T)[:8]
        return np.allclose(rows @ rows.T, np.eye(len(rows)), atol=1e-4)


def fit_starts(tensors: Sequence[Tensor], models: Sequence[Tensors]) -> bool:
    """Give each tensor a start, with as few distinct ones as fit. False means that none is known.

    That is so for a source that loads trained weights, whose layers then keep the target's starts.
    """
    samples = {each: _Sample(each, models) for each in tensors}
    matrices = [x for each, x in samples.items() if each.fans and x.first.ndim > 1 and x.deviation]
    is_trained = sum(x.repeats and x.first.size > 64 for x in matrices) > len(matrices) / 2
    # A source with a seed of its own repeats too, but its matrices look newly drawn.
    drawn = [each for each, x in samples.items() if x in matrices and any(map(x.fits, each.likely))]
    if is_trained and len(drawn) > len(matrices) / 2:
        is_trained = False
        for each in (each for each in tensors if each.trainable):
            samples[each].repeats = False
    groups = defaultdict[object, list[Tensor]](list)

    for tensor, sample in samples.items():
        if is_trained and sample.repeats and (tensor.trainable or tensor.fans or tensor.default):
            tensor.start = tensor.default or Start("normal", 0.0, 0.02)
        elif sample.low == sample.high:
            tensor.start = Start("constant", float(str(np.float32(sample.low))))
        elif sample.repeats:
            tensor.start, tensor.values = Start("values"), sample.first
        elif sample.is_orthogonal:
            tensor.start = Start("orthogonal")
        else:
            groups[tensor.layer_type, sample.first.ndim > 1, tensor.likely].append(tensor)
    left = list[Tensor]()
    for group in groups.values():
        fitting = ([each for each in group if samples[each].fits(e)] for e in group[0].likely)
        start, most = max(
            zip(group[0].likely, fitting, strict=True), key=lambda e: len(e[1]), default=(ZEROS, [])
        )
        # A few may fit it by chance, where they follow the same rule as the others.
        most = most if 2 * len(most) >= len(group) else []
        left += (each for each in group if each not in most)
        for each in most:
            each.start = start
    _cover(left, samples)
    return not is_trained


def _cover(tensors: list[Tensor], samples: dict[Tensor, _Sample]) -> None:
    """Take the start that fits the most tensors, and then the best for the rest, and so on."""
    by_fan = [Start(k, 0.0, s, mode) for s in _SCALES for mode in _MODES for k in _REACH]  # type: ignore[arg-type]
    largest = sorted(tensors, key=lambda each: -samples[each].count)
    absolute = [start for each in largest for start in list(samples[each].own_starts())[:3]]
    usual = 3 * len(_MODES) * len(_REACH)
    defaults = [each.default for each in tensors if each.default]
    short = [each for each in absolute if float(f"{each.parameter:.1g}") == each.parameter]
    pool = dict.fromkeys([*defaults, TORCH_DEFAULT, *by_fan[:usual], *short, *absolute, *by_fan])
    covers = {start: {each for each in tensors if samples[each].fits(start)} for start in pool}
    left = set(tensors)
    while left and covers:
        # A large tensor fits few starts, so its fit counts for more.
        best = max(
            covers, key=lambda e: sum(samples[x].count.bit_length() for x in covers[e] & left)
        )
        if not (fitting := covers.pop(best) & left):
            break
        left -= fitting
        for each in fitting:
            each.start = best
    for each in left:
        mean, deviation = (float(f"{x:.3g}") for x in (samples[each].mean, samples[each].deviation))
        each.start = Start("normal", mean, deviation)
