"""The map file: each of B's tensors as a rearrangement of A's. docs/diff.md gives its form."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from crosstrain.diff.findings import dimensions
from crosstrain.diff.matching.weight_map import Terms, WeightMap
from crosstrain.diff.tracing.tape import Shape
from crosstrain.diff.weights import Numbering
from crosstrain.errors import CrosstrainError, naming, suggest
from crosstrain.sections import Count, Natural, Section

_RANGE = re.compile(r"(\d+)(?::(\d+)(?::(\d+))?)?")


class Rule(Section):
    """A bare name pairs two tensors, and leaves the layout to be found."""

    tensor: str | None = None
    join: "tuple[Rule, ...]" = ()
    axis: Natural = 0
    sum: "tuple[Rule, ...] | None" = None
    reshape: tuple[Count, ...] | None = None
    take: dict[Natural, str] = {}
    transpose: tuple[Natural, ...] | None = None
    is_bare: bool = Field(False, exclude=True)

    @classmethod
    def expand_shorthand(cls, raw: Any) -> Any:
        return raw if isinstance(raw, dict | Rule) else {"tensor": raw, "is_bare": True}

    def terms(self, a: Numbering) -> Terms:
        if (self.tensor is not None) + bool(self.join) + (self.sum is not None) != 1:
            raise CrosstrainError("give one of tensor, join and sum")
        if self.tensor is not None and self.tensor not in a.weights:
            raise CrosstrainError(
                f'A has no tensor "{self.tensor}"; {suggest(self.tensor, a.weights)}'
            )
        terms = (
            [a.index(self.tensor)]
            if self.tensor
            else [x for e in self.sum or () for x in e.terms(a)]
        )
        if self.join:
            terms = [
                np.concatenate(e, self.axis)
                for e in zip(*(e.terms(a) for e in self.join), strict=True)
            ]
        return list(map(self._rearranged, terms))

    def _rearranged(self, index: np.ndarray) -> np.ndarray:
        index = index.reshape(self.reshape or index.shape)
        for axis, ranges in self.take.items():
            index = index.take(_numbers(ranges, index.shape[axis]), axis)
        return index.transpose(self.transpose) if self.transpose else index


class Ignored(Section):
    a: tuple[str, ...] = ()
    b: tuple[str, ...] = ()


class MapFile(Section):
    format_version: Literal[1] = 1
    tensors: dict[str, Rule | None] | None = None
    ignore: Ignored = Ignored()

    def resolved(self, a: Numbering, b: Numbering) -> tuple[dict[str, list[str]], dict[str, Terms]]:
        """Return the tensors of A that each named one of B may take, and the rules in full."""
        for label, names, own in (
            ("A", self.ignore.a, a),
            ("B", (*self.ignore.b, *(self.tensors or ())), b),
        ):
            for name in (name for name in names if name not in own.weights):
                raise CrosstrainError(
                    f'{label} has no tensor "{name}"; {suggest(name, own.weights)}'
                )
        pins, given = {}, {}
        for name, rule in (each for each in (self.tensors or {}).items() if each[1]):
            assert rule
            with naming(f"tensors.{name}"):
                try:
                    terms = rule.terms(a)
                    pins[name] = [own for term in terms for own in a.names(term)]
                    if not (rule.is_bare and terms[0].size >= b.weights[name].size):
                        given[name] = [term.reshape(b.weights[name].shape) for term in terms]
                except (ValueError, IndexError) as error:
                    raise CrosstrainError(
                        f"it does not give the shape {dimensions(b.weights[name].shape)}: {error}"
                    ) from None
        return pins, given


def map_text(weights: WeightMap, unmatched_a: Sequence[str], ignore: Ignored) -> str:
    """Write YAML, with JSON for each name and rule, so that any name stays text."""
    lines = ["# Each tensor of B, and where it comes from in A.", "format_version: 1", "tensors:"]
    for name, weight in weights.b.weights.items():
        if weights.is_matched(name):
            rules = [rule_for(weights.a, term) for term in weights.terms(name)]
            rule = json.dumps(rules[0] if len(rules) == 1 else {"sum": rules})
            lines += [f"  {json.dumps(name)}: {rule}"] if all(rules) else []
        elif name not in ignore.b:
            lines.append(f"  {json.dumps(name)}:  # unmatched, {dimensions(weight.shape)}")
    lines.append(f"ignore: {ignore.model_dump_json()}")
    lines += ["# Unmatched in A:"] if unmatched_a else []
    lines += [
        f"#   {json.dumps(name)}, {dimensions(weights.a.weights[name].shape)}"
        for name in unmatched_a
    ]
    return "".join(f"{line}\n" for line in lines)


def rule_for(a: Numbering, index: np.ndarray) -> dict[str, Any] | None:
    """Find the shortest rule that gives these elements. None if some have no source."""
    if (index < 0).any():
        return None
    if len(names := a.names(index)) == 1:
        return {
            "tensor": names[0],
            **_steps(index.ravel() - a.starts[names[0]], a.weights[names[0]].shape),
        }
    owners = np.searchsorted(list(a.starts.values()), index, "right")
    varying = [axis for axis in range(index.ndim) if np.diff(owners, axis=axis).any()]
    if len(varying) > 1:
        return rule_for(a, index.ravel())
    (axis,) = varying
    along = np.moveaxis(owners, axis, 0).reshape(index.shape[axis], -1)[:, 0]
    parts = np.split(index, np.flatnonzero(np.diff(along)) + 1, axis)
    rules = [
        {"join": [rule_for(a, part)], "reshape": part.shape}
        if not _fits(a, part)
        else rule_for(a, part)
        for part in parts
    ]
    return {"join": rules, "axis": axis}


def _fits(a: Numbering, part: np.ndarray) -> bool:
    """Say whether a part's rule already ends in the shape that joining needs."""
    return Rule.model_validate(rule_for(a, part)).terms(a)[0].shape == part.shape


def _steps(flat: np.ndarray, shape: Shape) -> dict[str, Any]:
    if np.array_equal(flat, np.arange(np.prod(shape))):
        return {}
    found = _by_axes(flat, shape)
    if found is None:
        return {"reshape": [int(np.prod(shape))], "take": {0: _ranges(flat)}}
    # An axis in the order of a flatten reads better as two axes.
    for axis, ranges in found.get("take", {}).items():
        taken = _numbers(ranges, shape[axis])
        if (
            len(taken) == shape[axis] > 3
            and (inner := taken[1] - taken[0]) > 1
            and shape[axis] % inner == 0
        ):
            split = (*shape[:axis], shape[axis] // inner, inner, *shape[axis + 1 :])
            if (finer := _by_axes(flat, split)) and len(finer.get("take", ())) < len(found["take"]):
                return {"reshape": split, **finer}
    return found


def _by_axes(flat: np.ndarray, shape: Shape) -> dict[str, Any] | None:
    """Find a choice of positions along each axis, and an order of the axes."""
    coordinates = np.unravel_index(flat, shape)
    periods = [int(np.argmax(each != each[0])) or flat.size for each in coordinates]
    axes = sorted(range(len(shape)), key=lambda axis: -periods[axis])
    spans = dict(zip(axes, [flat.size, *(periods[axis] for axis in axes)], strict=False))
    taken = [coordinates[axis][: spans[axis] : periods[axis]] for axis in range(len(shape))]
    made = np.arange(np.prod(shape)).reshape(shape)[np.ix_(*taken)].transpose(axes)
    if not np.array_equal(made.ravel(), flat):
        return None
    take = {
        axis: _ranges(each)
        for axis, each in enumerate(taken)
        if not np.array_equal(each, range(shape[axis]))
    }
    return ({"take": take} if take else {}) | ({"transpose": axes} if axes != sorted(axes) else {})


def _ranges(numbers: np.ndarray) -> str:
    def runs() -> Iterator[str]:
        start, values = 0, numbers.tolist()
        while start < len(values):
            end, step = (
                start + 1,
                max(1, values[start + 1] - values[start]) if start + 1 < len(values) else 1,
            )
            while end < len(values) and values[end] - values[end - 1] == step:
                end += 1
            last = f":{values[end - 1] + 1}" if end > start + 1 else ""
            yield f"{values[start]}{last}{f':{step}' if last and step > 1 else ''}"
            start = end

    return ", ".join(runs())


def _numbers(ranges: str, limit: int) -> list[int]:
    found = [_RANGE.fullmatch(each.strip()) for each in ranges.split(",")]
    if not all(found):
        raise CrosstrainError(f'take: expected ranges such as "0:8, 16:24", not "{ranges}"')
    return [
        n
        for e in found
        if e
        for n in range(int(e[1]), min(int(e[2] or int(e[1]) + 1), limit + 1), int(e[3] or 1))
    ]
