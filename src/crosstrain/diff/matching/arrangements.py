"""The ways in which the rows of fused or parallel matrices may correspond."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_ALL_ORDERS_UP_TO = 4
_MOST_SWAPS = 28


class Arrangement(NamedTuple):
    """How blocks of rows correspond: queries, keys and values, or an LSTM's gates."""

    order: tuple[int, ...] = (0,)
    """The block of the finer side that lies at each place of the other."""
    heads: tuple[int, int] = (1, 1)
    """How often the blocks repeat on the finer side and on the other, if they are interleaved."""
    variant: int = 0
    """Which order within a tensor or a head is meant, where the shapes allow several."""

    def rows(self, widths: Sequence[int]) -> np.ndarray:
        """Give the other side's row for each row of the finer one, whose parts have `widths`."""
        total, count = sum(widths), len(self.order)
        widths = widths if len(widths) == count else [total // count] * count
        found = np.empty(total, int)
        fine = _blocks(widths, self.heads[0])
        for block, rows in zip(
            self.order, _blocks([widths[n] for n in self.order], self.heads[1]), strict=True
        ):
            found[fine[block]] = rows
        return found


def _blocks(widths: Sequence[int], heads: int) -> list[np.ndarray]:
    grid = np.arange(sum(widths)).reshape(heads, -1)
    return [each.ravel() for each in np.split(grid, np.cumsum(widths)[:-1] // heads, axis=1)]


def orders(count: int) -> Iterator[tuple[int, ...]]:
    if count <= _ALL_ORDERS_UP_TO:
        yield from itertools.permutations(range(count))
        return
    yield tuple(range(count))
    yield tuple(reversed(range(count)))
    pairs = sorted(itertools.combinations(range(count), 2), key=lambda pair: pair[1] - pair[0])
    for first, second in pairs[:_MOST_SWAPS]:
        yield tuple({first: second, second: first}.get(n, n) for n in range(count))


def of_parts(widths: Sequence[int], is_fused: bool, heads: Collection[int]) -> list[Arrangement]:
    """List the ways for several matrices to meet as many others, or one that fuses them."""
    count = len(widths)
    found = [Arrangement(order) for order in orders(count)]
    if is_fused and count <= _ALL_ORDERS_UP_TO:
        fitting = [n for n in sorted(heads) if n > 1 and all(w % n == 0 and w > n for w in widths)]
        found += [Arrangement(order, (1, n)) for n in fitting for order in orders(count)]
    if len(set(widths)) == 1:
        # A matrix for each head, or for each gate of each direction.
        for blocks in (n for n in range(2, _ALL_ORDERS_UP_TO + 1) if count > n and count % n == 0):
            for repeats in ((count // blocks, 1), (1, count // blocks), (count // blocks,) * 2):
                found += [Arrangement(order, (repeats[0], repeats[1])) for order in orders(blocks)]
    return found


def of_blocks(rows: int, blocks: Collection[int], heads: Collection[int]) -> list[Arrangement]:
    """List the ways for two fused matrices to meet."""
    found = [Arrangement()]
    for count in sorted(blocks):
        fitting = [
            n for n in sorted(heads) if n > 1 and (rows // count) % n == 0 and rows // count > n
        ]
        for repeats in [(1, 1), *(each for n in fitting for each in ((1, n), (n, 1), (n, n)))]:
            every = itertools.islice(orders(count), repeats[0] == repeats[1], None)
            found += [Arrangement(order, repeats) for order in every]
    return found
