"""Sort the kernels that a framework's profiler names into kinds that all frameworks share."""

import re
from collections import defaultdict
from collections.abc import Iterable

from crosstrain.backends.base import Span

OUTSIDE = "outside kernels"
OTHER = "elementwise and other"
# The first match wins, and a fused kernel counts as its heaviest part.
_PATTERNS = {
    "convolution": r"conv(?!ert)|[fdw]grad_|fprop|winograd",
    "matrix product": r"matmul|gemm|gemv|linear(?<!bilinear)|einsum|attention|\b(b?mm|addmm|dot)\b",
    "normalisation": r"norm(?!al)|\bbn_",
    "pooling": r"pool|reduce.window|select.and.scatter",
    "optimizer": r"adam|sgd|momentum|gradientdescent|foreach|multi_tensor",
    "data movement": (
        r"transpose|copy|concat|\bcat\b|slice|\bpad|gather|scatter|embedding|index|contiguous|"
        r"clone|reshape|split|stack|pack|tile|memcpy|segmentsum"
    ),
}
KINDS = (*_PATTERNS, OTHER, OUTSIDE)


def kind_of(kernel: str) -> str:
    name = kernel.lower()
    words = f"{name} {name.replace('_', ' ')}"
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, words)), OTHER)


def kernel_shares(spans: Iterable[Span], wall_s: float) -> dict[str, float]:
    """Share out the wall time. Kernels that ran side by side divide the time that they cover."""
    seconds: dict[str, float] = defaultdict(float)
    busy_until: dict[object, float] = {}
    covered = covered_until = 0.0
    for span in sorted(spans, key=lambda span: (span.start, -span.seconds)):
        # One that a kernel calls is a part of that kernel.
        if span.start + span.seconds / 2 >= busy_until.get(span.thread, 0.0):
            busy_until[span.thread] = end = span.start + span.seconds
            seconds[kind_of(span.name)] += span.seconds
            covered += max(0.0, end - max(span.start, covered_until))
            covered_until = max(covered_until, end)
    if not covered:
        return {}
    inside, total = min(1.0, covered / wall_s), sum(seconds.values())
    shares = {kind: inside * seconds[kind] / total for kind in KINDS if kind in seconds}
    return shares | {OUTSIDE: 1 - inside}
