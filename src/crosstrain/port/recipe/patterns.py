"""Describe a set of tensors by a few shell patterns, so that train.py need not list them."""

import glob
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase


def patterns_for(wanted: Sequence[str], others: Sequence[str]) -> list[str]:
    """Find patterns that between them match every one of `wanted`, and none of `others`."""
    patterns, left = [], list(wanted)
    while left:
        safe = (p for p in _candidates(left[0]) if not any(fnmatchcase(n, p) for n in others))
        patterns.append(best := max(safe, key=lambda p: sum(fnmatchcase(n, p) for n in left)))
        left = [name for name in left if not fnmatchcase(name, best)]
    return patterns


def _candidates(name: str) -> Iterator[str]:
    """Yield patterns that match the name, the most literal first, since that one wins a tie."""
    parts = glob.escape(name).split(".")
    yield ".".join(parts)
    for cut in range(1, len(parts)):
        yield ".".join([*parts[:-cut], "*"])
        yield ".".join(["*", *parts[cut:]])
    for part in parts[1:-1]:
        yield f"*.{part}.*"
