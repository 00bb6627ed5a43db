"""A value as a rearrangement of another, which is put off until something needs it done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from crosstrain.port.lengths import Shape, product
from crosstrain.port.program import Value, inverse

Order = tuple[int, ...]
Emit = Callable[..., Value]
"""Adds an operation, given its name, its result's shape and type, and its arguments."""


class Atom(NamedTuple):
    """A factor of one of a stored value's axes."""

    place: tuple[int, ...]
    """That axis, and then which part of it. Atoms lie in memory in the order of their places."""
    length: Any


def _sorted(atoms: Sequence[Atom]) -> list[Atom]:
    return sorted(atoms, key=lambda atom: atom.place)


def _shape(axes: Sequence[Sequence[Atom]]) -> Shape:
    return tuple(product(atom.length for atom in axis) for axis in axes)


def _with_ones_moved(old: Shape, new: Shape) -> Order:
    """Give the transposition that moves only axes of length 1, as a grey image's channel is."""
    if [n for n in old if n != 1] != [n for n in new if n != 1]:
        return ()
    ones, others = (iter([a for a, n in enumerate(old) if (n == 1) == e]) for e in (True, False))
    return tuple(next(ones if n == 1 else others) for n in new)


@dataclass(frozen=True)
class View:
    base: Value
    axes: tuple[tuple[Atom, ...], ...]
    """The atoms of each axis that the source's value has. One of length 1 has none."""
    image_order: Order | None = None
    """For a feature map, the order of its axes in the target's layout."""

    @classmethod
    def of(cls, base: Value, order: Order | None = None, is_image: bool = False) -> "View":
        """`order` is the transposition that made `base` of the source's value."""
        axes = [(Atom((axis,), n),) if n != 1 else () for axis, n in enumerate(base.shape)]
        order = order or tuple(range(base.rank))
        return cls(base, tuple(axes[n] for n in inverse(order)), order if is_image else None)

    @property
    def shape(self) -> Shape:
        return _shape(self.axes)

    @property
    def natural_order(self) -> Order:
        """The order in which the axes lie in memory."""
        if self.image_order:
            return self.image_order
        long = iter(
            sorted(
                (n for n, e in enumerate(self.axes) if e),
                key=lambda n: _sorted(self.axes[n])[0].place,
            )
        )
        return tuple(next(long) if atoms else axis for axis, atoms in enumerate(self.axes))

    @property
    def cuts_rows(self) -> bool:
        """Whether it cuts a leading axis and shuffles the parts, as Swin's windows do."""
        rows = [atom for axis in self.axes[:-1] for atom in axis]
        return rows != _sorted(rows) and len({atom.place[0] for atom in rows}) < len(rows)

    def lies_in(self, order: Order) -> bool:
        atoms = [atom for axis in order for atom in self.axes[axis]]
        return atoms == _sorted(atoms)

    def transposed(self, order: Order) -> "View":
        return View(self.base, tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Shape) -> "View | None":
        """Give None where the new axes cut across the old ones."""
        waiting, axes = [atom for axis in self.axes for atom in axis][::-1], []
        for length in shape:
            own = []
            while length != 1:
                atom = waiting.pop()
                if length % atom.length != 0:
                    if atom.length % length != 0:
                        return None
                    waiting.append(Atom((*atom.place, 1), atom.length // length))
                    atom = Atom((*atom.place, 0), length)
                own.append(atom)
                length //= atom.length
            axes.append(tuple(own))
        return View(self.base, tuple(axes))

    def in_rank(self, rank: int) -> "View":
        return (
            self
            if rank == len(self.axes)
            else View(self.base, ((),) * (rank - len(self.axes)) + self.axes)
        )

    def with_base(self, base: Value) -> "View":
        return replace(self, base=base)

    def settled(self, order: Order, emit: Emit, broadcasts: bool = False) -> Value:
        """Make the value with its axes in this order. If it `broadcasts`, leading 1s may go."""
        axes, x = [self.axes[axis] for axis in order], self.base
        shape, atoms = _shape(axes), [atom for axis in axes for atom in axis]
        # A value that has a leading 1 keeps it, unless it fits as it is.
        broadcasts &= x.shape[:1] != (1,) or x.shape == shape[-x.rank :]
        while (
            broadcasts
            and shape[:1] == (1,)
            and shape != x.shape
            and (len(shape) != x.rank or self.lies_in(order))
        ):
            shape, axes = shape[1:], axes[1:]
        if atoms != _sorted(atoms):
            pieces = self._pieces(axes)
            stored = sorted((e for e in pieces if e), key=lambda piece: piece[0].place)
            lengths, ones = _shape(stored), iter(n for n, e in enumerate(x.shape) if e == 1)
            if tuple(n for n in x.shape if n != 1) == lengths and x.rank == len(pieces):
                long = [axis for axis, length in enumerate(x.shape) if length != 1]
                moves = tuple(long[stored.index(e)] if e else next(ones) for e in pieces)
            else:
                x = x if x.shape == lengths else emit("reshape", lengths, x.dtype, x=x)
                moves = tuple(stored.index(each) for each in pieces if each)
            x = emit("transpose", [x.shape[n] for n in moves], x.dtype, x=x, order=moves)
        elif (
            len(shape) == x.rank > 2
            and shape != x.shape
            and (moves := _with_ones_moved(x.shape, shape))
        ):
            x = emit("transpose", shape, x.dtype, x=x, order=moves)
        return x if x.shape == shape else emit("reshape", shape, x.dtype, x=x)

    def _pieces(self, axes: Sequence[tuple[Atom, ...]]) -> list[tuple[Atom, ...]]:
        """Cut the axes into the runs of atoms that are neighbours in memory too."""
        stored, pieces = _sorted([atom for axis in axes for atom in axis]), []
        for axis in axes:
            runs: list[tuple[Atom, ...]] = [axis[:1]]
            for atom in axis[1:]:
                follows = stored.index(atom) == stored.index(last := runs[-1][-1]) + 1
                if follows and last.place[0] == atom.place[0]:
                    runs[-1] += (atom,)
                else:
                    runs.append((atom,))
            pieces += runs
        return pieces
