"""Counts and lists, as messages and the report write them."""

from collections.abc import Iterable

MAX_NAMED = 3


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def amount(size: int) -> str:
    """Give a number of bytes roughly."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(1, round(size / 1e6))} MB"


def listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    if len(unique) > MAX_NAMED:
        unique[MAX_NAMED - 1 :] = [f"{len(unique) - MAX_NAMED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))
