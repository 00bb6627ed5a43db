"""Work each free length out from the shape of a tensor that its module has at hand."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement, permutations
from typing import Any

from crosstrain.port.lengths import Free, Shape, is_free, product
from crosstrain.port.program import RANDOM, Call, Op, Program, Unwritable, Value, mapped
from crosstrain.port.targets.target import Target

MAKERS = ("full", "arange", "triangle", *RANDOM)
"""These have no operand to take a device from."""
_LARGEST_FACTOR = 64
Formula = tuple[str, dict[str, Any]]


def with_shapes(program: Program, target: Target) -> None:
    resolver = _Resolver(program, target)
    for op in program.ops:
        resolver.resolve(op)
    program.insert(resolver.before)


def _formulas(wanted: Free, known: list[Free], is_exact: bool) -> Iterator[Formula]:
    """Yield ways to compute a length, the plainest first."""
    if is_exact:
        yield from (("a", {"a": a}) for a in known if a == wanted)
        for count in (1, 2, 3):
            for own in combinations_with_replacement(known, count):
                if wanted % (whole := product(own)) == 0 and not is_free(k := wanted // whole):
                    text = " * ".join([*"abc"[:count], *(["size"] if k != 1 else [])])
                    if k > 0:
                        yield text, dict(zip("abc", own, strict=False)) | {"size": k}
        return
    for a in known:
        if isinstance(k := wanted - a, int):
            yield "a + size" if k > 0 else "a - size", {"a": a, "size": abs(k)}
    for a, b in combinations_with_replacement(known, 2):
        options = {"a * b + 1": a * b + 1, "a + b": a + b, "a - b": a - b, "b - a": b - a}
        options |= {"a // b": a // b, "b // a": b // a}
        yield from ((text, {"a": a, "b": b}) for text, own in options.items() if own == wanted)
    for a, b in permutations(known, 2):
        options = {"(a - b) // 2": (a - b) // 2, "(a - b + 1) // 2": (a - b + 1) // 2}
        yield from ((text, {"a": a, "b": b}) for text, own in options.items() if own == wanted)
    for k in range(2, _LARGEST_FACTOR + 1):
        for a in known:
            options = {"a // size": a // k, "(a + size - 1) // size": (a + k - 1) // k}
            options |= {"-a % size": -a % k, "(a - 1) // size": (a - 1) // k}
            yield from (
                (text, {"a": a, "size": k}) for text, own in options.items() if own == wanted
            )


def _arguments(program: Program) -> dict[tuple[Call, ...], list[Value]]:
    """List what each call reads of the tensors that are there when it starts."""
    found, starts = defaultdict[tuple[Call, ...], list[Value]](list), dict[object, int]()
    places = {y: n for n, op in enumerate(program.ops) if op.name != "weight" for y in op.outputs}
    places |= dict.fromkeys(program.inputs, -1)
    for place, op in enumerate(program.ops):
        for calls in (op.calls[:depth] for depth in range(1, len(op.calls) + 1)):
            start = starts.setdefault(calls, place)
            found[calls] += (x for x in op.inputs if places.get(x, start) < start)
    return found


class _Resolver:
    def __init__(self, program: Program, target: Target) -> None:
        self._target, self._batch = target, program.inputs[0].shape[0]
        self._makers = program.makers()
        self._seen: dict[tuple[Call, ...], dict[Value, None]] = {(): dict.fromkeys(program.inputs)}
        """The tensors that each call has met so far."""
        self._shapes: dict[tuple[tuple[Call, ...], Value], Op] = {}
        self._given = _arguments(program)
        self.before: dict[Op, list[Op]] = {}

    def resolve(self, op: Op) -> None:
        for calls in (op.calls[:depth] for depth in range(1, len(op.calls) + 1)):
            self._seen.setdefault(calls, dict.fromkeys(self._given[calls]))
        for x in op.inputs:
            made_in = self._makers[x].calls if x in self._makers else ()
            shared = sum(op.calls[: n + 1] == made_in[: n + 1] for n in range(len(op.calls)))
            for depth in range(shared, len(op.calls) + 1):
                self._seen.setdefault(op.calls[:depth], {})[x] = None
        if op.name == "reshape":
            op.args["shape"] = self._with_own_lengths(op, self._with_open_length(op))
        elif op.name == "split":
            lengths = tuple(each.shape[op["axis"]] for each in op.outputs)
            op.args["sizes"] = lengths if len(set(lengths)) > 1 else None
        elif op.name == "expand":
            op.args["own"] = tuple(
                n == own for n, own in zip(op["shape"], op["x"].shape, strict=True)
            )
        if op.name in MAKERS and self._target.names_devices:
            op.args["like"] = self._like(op)
            self._seen[op.calls][op["like"]] = None
        shape = op.args.get("shape")
        if shape and (sum(map(is_free, shape)) > 1 or op.name in RANDOM) and op.name != "reshape":
            twin = next((x for x in self._seen.get(op.calls, ()) if x.shape == shape), None)
            op.args["shape"] = self._add(op, op.calls, "shape_of", x=twin) if twin else shape
        op.args = mapped(partial(self._value, op), op.args)
        for name in {"a", "b", "value"} & op.args.keys():
            is_length = isinstance(x := op[name], Value) and x.dtype == "size"
            if is_length and "float" in (each.dtype for each in (*op.inputs, *op.outputs)):
                op.args[name] = self._add(op, op.calls, "size_as_float", x=x)
        if op.training is None:
            self._seen.setdefault(op.calls, {}).update(dict.fromkeys(op.outputs))

    def _like(self, op: Op) -> Value:
        tensors = (
            x for n in range(len(op.calls), -1, -1) for x in self._seen.get(op.calls[:n], ())
        )
        return next(tensors)

    def _with_open_length(self, op: Op) -> Shape:
        """One length is left to the framework: the one that would be the hardest to write."""
        shape, known = op.output.shape, set(op["x"].shape)
        is_squeezed = [n for n in shape if n != 1] == [n for n in op["x"].shape if n != 1]
        if is_squeezed and (is_free(*shape) or min(shape.count(1), op["x"].shape.count(1)) < 2):
            return ()
        if not (free := [axis for axis, length in enumerate(shape) if is_free(length)]):
            return shape
        known |= {n for x in self._seen.get(op.calls, ()) for n in x.shape}
        hard = [axis for axis in free if shape[axis] not in known]
        opened = hard[-1] if hard else free[0] if len(free) == 1 else None
        return tuple(-1 if axis == opened else length for axis, length in enumerate(shape))

    def _with_own_lengths(self, op: Op, shape: Shape) -> Shape:
        """Read the leading axes that a reshape keeps off a tensor, even if they are fixed."""
        pairs = zip(op["x"].shape, op.output.shape, strict=False)
        count = next((n for n, (old, new) in enumerate(pairs) if old != new), 0)
        if count < 2 or not shape or 1 in shape[:count]:
            return shape
        kept, seen = op["x"].shape[:count], self._seen[op.calls]
        x = next(e for e in seen if e.shape[:count] == kept)
        # A free length that has a variable already keeps it.
        known = {
            length: size
            for y in reversed(seen)
            if (read := self._shapes.get((op.calls, y))) and read.training is None
            for length, size in zip(y.shape, read.outputs, strict=True)
            if is_free(length)
        }
        own = (known.get(n) or self._shape(op, op.calls, x)[axis] for axis, n in enumerate(kept))
        return *own, *shape[count:]

    def _shape(self, op: Op, calls: tuple[Call, ...], x: Value) -> tuple[Value, ...]:
        if (calls, x) not in self._shapes:
            sizes = tuple(Value((), "size", each) for each in self._names(x))
            training = self._makers[x].training if x in self._makers else None
            self._shapes[calls, x] = Op("shape", {"x": x}, sizes, calls, training=training)
            self.before.setdefault(op, []).append(self._shapes[calls, x])
        return self._shapes[calls, x].outputs

    def _value(self, op: Op, length: Any) -> Any:
        if not isinstance(length, Free):
            return length
        if all(each < 0 for each in length.samples):
            return self._add(op, op.calls, "length", formula="-a", a=self._value(op, -length))
        for is_exact in (True, False):
            for calls in (op.calls[:depth] for depth in range(len(op.calls), -1, -1)):
                tensors = [x for x in self._seen.get(calls, ()) if is_free(*x.shape)]
                known = list(dict.fromkeys(n for x in tensors for n in x.shape if is_free(n)))
                for formula, parts in _formulas(length, known, is_exact):
                    own = {
                        k: self._axis(op, calls, tensors, n) if is_free(n) else n
                        for k, n in parts.items()
                    }
                    if formula == "a":
                        return own["a"]
                    return self._add(op, op.calls, "length", formula=formula, **own)
        raise Unwritable(op, "a length in it follows from no tensor's shape")

    def _axis(self, op: Op, calls: tuple[Call, ...], tensors: list[Value], length: Free) -> Value:
        x = next(each for each in tensors if length in each.shape)
        return self._shape(op, calls, x)[x.shape.index(length)]

    def _names(self, x: Value) -> list[str]:
        if x.rank < 4 or len({each for each in x.shape[1:] if is_free(each)}) == 1:
            names = ["length"] * x.rank
        else:
            sides = (
                ["depth", "height", "width"][2 - x.rank :]
                if x.rank < 6
                else ["length"] * (x.rank - 2)
            )
            is_last = not is_free(x.shape[-1]) and (
                is_free(x.shape[1]) or self._target.channels_last
            )
            names = ["length", *sides, "channels"] if is_last else ["length", "channels", *sides]
        return [
            "batch" if n == self._batch else name for n, name in zip(x.shape, names, strict=True)
        ]

    def _add(self, op: Op, calls: tuple[Call, ...], name: str, /, **args: Any) -> Value:
        own = replace(op.beside(name, (), "size", **args), calls=calls, label=())
        self.before.setdefault(op, []).append(own)
        return own.output
