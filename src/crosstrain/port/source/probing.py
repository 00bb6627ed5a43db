"""Find other sizes of input that a source takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from crosstrain.port.source.source import Shapes, Source

Lengths = tuple[int, ...]
Unit = list[tuple[int, Lengths]]
"""Axes whose lengths change together: for each input, its number and those axes."""
_PROBES = 3


def other_sizes(source: Source) -> list[Shapes]:
    """Every axis that may vary has another length in each, so that no two pass for one."""
    free: list[tuple[Unit, list[Lengths]]] = []
    tied = defaultdict[Lengths, Unit](list)
    for number, axes in _axes(source):
        if taken := _taken(source, [(number, axes)], len(free)):
            free.append(([(number, axes)], taken))
        else:
            tied[_lengths(source, number, axes)].append((number, axes))
    for unit in (each for each in tied.values() if len(each) > 1):
        if taken := _taken(source, unit, len(free)):
            free.append((unit, taken))
    found = []
    for probe in range(max((len(taken) for _, taken in free), default=0)):
        shapes = source.shapes
        for unit, taken in free:
            shapes = _changed(shapes, unit, taken[probe % len(taken)])
        found += [shapes] if len(free) == 1 or source.takes(shapes) else []
    return found


def _axes(source: Source) -> Iterator[tuple[int, Lengths]]:
    for number, (shape, dtype) in enumerate(zip(source.shapes, source.dtypes, strict=True)):
        if len(shape) > 2 and dtype == "float":
            yield (
                number,
                tuple(range(len(shape)))[slice(-1) if source.channels_last else slice(1, None)],
            )
        else:
            yield from ((number, (axis,)) for axis, length in enumerate(shape) if length > 1)


def _lengths(source: Source, number: int, axes: Lengths) -> Lengths:
    return tuple(source.shapes[number][axis] for axis in axes)


def _changed(shapes: Shapes, unit: Unit, lengths: Lengths) -> Shapes:
    own = list(map(list, shapes))
    for number, axes in unit:
        for axis, length in zip(axes, lengths, strict=True):
            own[number][axis] = length
    return tuple(map(tuple, own))


def _taken(source: Source, unit: Unit, turn: int) -> list[Lengths]:
    given = _lengths(source, *unit[0])
    options = dict.fromkeys(_sequences(given[0], turn) if len(given) == 1 else _areas(given))
    fitting = (e for e in options if e != given and source.takes(_changed(source.shapes, unit, e)))
    return list(islice(fitting, _PROBES))


def _sequences(length: int, turn: int) -> Iterator[Lengths]:
    """A table of positions may end at the given length, so most are shorter."""
    near = (length + 5 + turn, length - 1 - turn, length - 6 - turn, length // 2 + 1)
    return ((each,) for each in (*near, 2 * length, length // 2, 3 * length) if each > 2)


def _areas(given: Sequence[int]) -> Iterator[Lengths]:
    """One past a multiple of the step stays odd when halved upwards, and one short, downwards."""
    step = 32 if len(given) == 2 and min(given) >= 32 else 8
    whole = [-(-length // step) * step for length in given]
    offsets = [
        (1, step - 1, 3),
        (step + 3, 10, 5),
        (step + 1, 1, 1),
        (step, 2 * step, 0),
        (2 * step, step, step),
    ]
    offsets += [(step,) * 3, (2 * step,) * 3]
    for own in offsets:
        yield tuple(length + own[axis % 3] for axis, length in enumerate(whole))
    for factors in ((2, 3, 1), (3, 2, 2), (2, 2, 2), (3, 3, 3)):
        yield tuple(length * factors[axis % 3] for axis, length in enumerate(given))
