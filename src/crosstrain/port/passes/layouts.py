"""Put each operation in the target's layout, with as few reshapes and transpositions as may be."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from crosstrain.port.lengths import Shape, product
from crosstrain.port.passes.calls import chain_of
from crosstrain.port.passes.views import Atom, Order, View
from crosstrain.port.program import (
    BROADCASTING,
    MOVEMENTS,
    REDUCTIONS,
    UNARY,
    WINDOWS,
    DType,
    Op,
    Program,
    Value,
    channel_order,
    inverse,
    mapped,
)
from crosstrain.port.targets.target import Target
from crosstrain.port.weights import Layer

_BY_AXIS = {"softmax", "log_softmax", "argmax", "cumsum", "concat", "split", "unbind", "take_along"}
_BY_AXIS |= {"flip", "roll", "pad", "index", "expand", "tile", "repeat", "dropout", *REDUCTIONS}
_PER_AXIS = ("widths", "keys", "shape", "counts")
_MOST_CHANNELS = 4


def image_orders(program: Program, source_is_last: bool, target: Target) -> list[Order | None]:
    """Give the transposition to the target's layout of each input that is an image."""
    readers, found = program.readers(), []
    for x in program.inputs:
        reached, channel = [x], None
        for op in (op for value in reached for op in readers[value]):
            if op.name in WINDOWS:
                channel = op["channel"] if channel is None else channel
            elif op.name in UNARY | BROADCASTING | {"pad", "concat", "dropout", "batch_norm"}:
                reached += [y for y in op.outputs if y.rank == x.rank and y not in reached]
        usual = x.rank - 1 if source_is_last else 1
        is_picture = x.rank > 3 and x.shape[usual] in range(1, _MOST_CHANNELS + 1)
        is_image = x.dtype == "float" and (channel == usual or (channel is None and is_picture))
        found.append(channel_order(x.rank, usual, target.channels_last) if is_image else None)
    return found


def _terms_of_scores(program: Program) -> set[Value]:
    """Find attention's biases, which have four axes and are no images."""
    found = set[Value]()
    for op in reversed(program.ops):
        if op.name == "attention" or (op.name == "softmax" and op["axis"] == 3):
            found.add(op["mask" if op.name == "attention" else "x"])
        elif op.name in BROADCASTING and op.output in found:
            found.update(op.inputs)
    return found


class Layouts:
    """Rewrites a program. Afterwards `output_orders` has the transposition of each output."""

    def __init__(self, program: Program, source_is_last: bool, target: Target) -> None:
        self._old, self._source_is_last, self._target = program, source_is_last, target
        self._readers, self._views = program.readers(), dict[Value, View]()
        self._emitted: dict[Any, Value] = {}
        self._scores = _terms_of_scores(program)
        self._sites = defaultdict[Layer, set[object]](set)
        """The places in the source's code that call each layer."""
        for op in (op for op in program.ops if "layer" in op.args):
            self._sites[op["layer"]].add((op.name, chain_of(op.calls), op.line))
        self._reordered = set[Layer]()
        self.program, self.output_orders = Program([]), dict[bool | None, list[Order]]()

    def rewrite(self, orders: list[Order | None]) -> Program:
        for x, order in zip(self._old.inputs, orders, strict=True):
            self.program.inputs.append(own := _transposed(x, order or _plain(x.rank)))
            self._views[x] = View.of(own, order, bool(order))
        for op in self._old.ops:
            self._op = op
            self._handler(op)(op)
            for value in op.outputs:
                self._leave(value)
        self.program.prune()
        return self.program

    def _handler(self, op: Op) -> Callable[[Op], None]:
        if op.name in MOVEMENTS:
            return self._move
        if "channel" in op.args:
            return self._by_channel
        if op.name in UNARY or (op.name == "dropout" and not op["shared"]):
            return self._by_value
        if op.name in BROADCASTING | _BY_AXIS or (op.name == "take" and op["index"].rank == 1):
            return self._by_axis
        if op.name in ("linear", "layer_norm", "rms_norm") and op.args.get("count", 1) == 1:
            return self._by_row
        special = {"attention": self._attention, "einsum": self._einsum, "return": self._return}
        return special.get(op.name, self._as_it_is)

    def _emit(self, name: str, shape: Shape, dtype: DType, /, **args: Any) -> Value:
        key = name, tuple(shape), *args.items(), self._op.calls, self._op.training
        if key not in self._emitted:
            self.program.ops.append(op := self._op.beside(name, shape, dtype, **args))
            op.label, self._emitted[key] = (), op.output
        return self._emitted[key]

    def _in(self, order: Order | None, x: Any, broadcasts: bool = False) -> Any:
        """Give an operand in this order, or else in the source's."""
        if not isinstance(x, Value):
            return x
        order = _plain(x.rank) if order is None else order
        return self._views[x].in_rank(len(order)).settled(order, self._emit, broadcasts)

    def _add(
        self, args: dict[str, Any], order: Order | None = None, is_image: bool = False
    ) -> None:
        """Add the operation with these arguments. Its results come in this order."""
        op, given = self._op, {k: x for k, x in self._op.args.items() if k not in args}
        args = {**op.args, **mapped(partial(self._in, None), given), **args}
        outputs = tuple(_transposed(y, order or _plain(y.rank)) for y in op.outputs)
        self.program.ops.append(replace(op, args=args, outputs=outputs))
        for old, new in zip(op.outputs, outputs, strict=True):
            self._views[old] = View.of(new, order, is_image)

    def _leave(self, value: Value) -> None:
        """A value that goes to another module has the source's layout, or that of an image."""
        view, op = self._views[value], self._op
        if op.name == "weight" or all(each.calls == op.calls for each in self._readers[value]):
            return
        order, rank = view.natural_order, value.rank
        moves = (
            [channel_order(rank, *way) for way in ((1, True), (rank - 1, False))]
            if rank > 3
            else []
        )
        is_image = bool(view.image_order) or (order in moves and value not in self._scores)
        order = order if is_image else _plain(rank)
        windows = (e for e in self._readers[value] if e.name in WINDOWS and e["x"] is value)
        if window := next(windows, None):
            order = channel_order(rank, window["channel"], self._target.channels_last)
            is_image = True
        self._views[value] = View.of(self._in(order, value), order, is_image)

    def _move(self, op: Op) -> None:
        view, shape = self._views[op["x"]], op.output.shape
        if op.name == "transpose":
            self._views[op.output] = view.transposed(op["order"])
            return
        found = view.reshaped(shape)
        if not found or self._absorbs_order(found, op.output):
            x = (
                view.base
                if found or view.lies_in(_plain(op["x"].rank))
                else self._in(None, op["x"])
            )
            found = View.of(self._emit("reshape", shape, x.dtype, x=x))
        self._views[op.output] = found

    def _absorbs_order(self, view: View, flat: Value) -> bool:
        """Flatten a map as it lies, and reorder the columns of the linear layer that follows."""
        if flat.rank != 2 or view.lies_in((0, 1)) or [a.place for a in view.axes[0]] != [(0,)]:
            return False
        while len(readers := self._readers[flat]) == 1 and readers[0].name in {*UNARY, "dropout"}:
            flat = readers[0].output
        layer = readers[0].args.get("layer") if len(readers) == 1 else None
        if not layer or layer.kind != "linear" or len(self._sites[layer]) > 1:
            return False
        if layer in self._reordered:
            return True
        self._reordered.add(layer)
        atoms, weight = view.axes[1], layer.weights["weight"]
        order = sorted(range(len(atoms)), key=lambda n: atoms[n].place)
        split = weight.reshaped(weight.shape[0], *(atom.length for atom in atoms))
        layer.weights["weight"] = split.transposed(0, *(n + 1 for n in order)).reshaped(
            *weight.shape
        )
        return True

    def _by_value(self, op: Op) -> None:
        view = self._views[op["x"]]
        if view.lies_in(order := view.natural_order):
            self._add({"x": self._in(order, op["x"])}, order, bool(view.image_order))
            return
        y = replace(op.output, shape=view.base.shape)
        self.program.ops.append(replace(op, args=op.args | {"x": view.base}, outputs=(y,)))
        self._views[op.output] = view.with_base(y)

    def _by_channel(self, op: Op) -> None:
        rank, target = op["x"].rank, self._target
        order = channel_order(rank, op["channel"], target.channels_last)
        args = {"x": self._in(order, op["x"]), "channel": order.index(op["channel"])}
        if op.name == "conv" and "weight" in op.args:
            args["weight"] = self._in(target.kernel_order(rank), op["weight"])
        self._add(args, order, rank > 2)

    def _by_row(self, op: Op) -> None:
        """Only the last axis matters, so the others stay as they lie."""
        view = self._views[op["x"]]
        if view.cuts_rows:
            view = View.of(self._in(None, op["x"]))
        *leading, last = view.axes
        x, atoms = view.base, sorted((a for axis in leading for a in axis), key=lambda a: a.place)
        is_last = [a.place[0] for a in last] == [x.rank - 1] * len(last) and list(last) == sorted(
            last, key=lambda a: a.place
        )
        if not (is_last and x.rank > 1 and product(a.length for a in last) == x.shape[-1]):
            spread = View(x, (*((atom,) for atom in atoms), last))
            if all(len(axis) < 2 for axis in leading) and atoms == [a for e in leading for a in e]:
                spread = view
            x = spread.settled(_plain(len(spread.axes)), self._emit)
            places = {
                axis[0]: Atom((n,), axis[0].length)
                for n, axis in enumerate(spread.axes[:-1])
                if axis
            }
            leading = [tuple(places[atom] for atom in axis) for axis in leading]
        args = mapped(
            partial(self._in, None), {k: e for k, e in op.args.items() if k not in ("x", "weight")}
        )
        if "weight" in op.args:
            order = self._target.matrix_order(op.name) if op.name == "linear" else None
            args["weight"] = self._in(order, op["weight"])
        y = replace(op.output, shape=(*x.shape[:-1], width := op.output.shape[-1]))
        self.program.ops.append(replace(op, args={"x": x, **args}, outputs=(y,)))
        row = (Atom((y.rank - 1,), width),) if width != 1 else ()
        is_kept = view.image_order and x is view.base
        self._views[op.output] = View(y, (*leading, row), view.image_order if is_kept else None)

    def _by_axis(self, op: Op) -> None:
        is_broadcast = op.name in BROADCASTING or op.name == "expand"
        xs = [op["x"]] if op.name == "take" else op.inputs
        rank = op.output.rank if is_broadcast else xs[0].rank
        views = [self._views[x].in_rank(rank) for x in xs]
        # A map decides. The others keep their order only if the largest all agree on it.
        main = max(views, key=lambda e: (bool(e.image_order), sum(map(bool, e.axes))))
        order, size = main.natural_order, sum(map(bool, main.axes))
        rivals = [e for e in views if sum(map(bool, e.axes)) == size or op.name == "concat"]
        if not main.image_order and not all(e.natural_order == order for e in rivals):
            order = _plain(rank)
        if op.name == "rotary" and order[-1] != rank - 1:
            order = _plain(rank)
        if op.name == "pad" and op["mode"] != "constant" and not self._target.channels_last:
            # PyTorch and Paddle pad only the last axes from inside.
            order = tuple(sorted(order, key=lambda axis: any(op["widths"][axis])))
        back = inverse(order)
        # If all operands dropped their leading axes of length 1, so would the result.
        starts_with_one = is_broadcast and rank and op.output.shape[order[0]] == 1
        whole = xs[views.index(main)] if starts_with_one else None

        def operand(x: Any) -> Any:
            if op.name == "by_mode":
                # Each is there only in its own mode.
                self._op = replace(op, training=x is op["a"])
            own = self._in(order, x, op.name in BROADCASTING and x is not whole)
            self._op = op
            return own

        args = {
            name: mapped(operand, x)
            for name, x in op.args.items()
            if not (op.name == "take" and name == "index")
        }
        args |= {name: tuple(op[name][n] for n in order) for name in _PER_AXIS if name in args}
        args |= {name: back[op[name]] for name in ("axis",) if name in args}
        for name in {"axes", "shared"} & args.keys():
            moved = [back[axis] for axis in op[name]]
            args[name] = tuple(moved if op.name == "roll" else sorted(moved))
        if op.name == "index":
            gone = [axis for axis, key in enumerate(op["keys"]) if not isinstance(key, tuple)]
        else:
            gone = [] if op.output.rank == rank else op.args.get("axes", [op.args.get("axis")])
        left = [axis for axis in order if axis not in gone]
        self._add(args, tuple(map(sorted(left).index, left)), bool(main.image_order and not gone))

    def _attention(self, op: Op) -> None:
        order = (0, 2, 1, 3) if self._target.heads_last else (0, 1, 2, 3)
        args = {name: self._in(order, op[name]) for name in ("query", "key", "value")}
        self._add(args | {"mask": self._in((0, 1, 2, 3), op["mask"])}, order)

    def _einsum(self, op: Op) -> None:
        given, wanted = op["equation"].split("->")
        orders = [self._views[x].natural_order for x in op["xs"]]
        pairs = zip(given.split(","), orders, strict=True)
        terms = ",".join("".join(term[axis] for axis in order) for term, order in pairs)
        self._add({"equation": f"{terms}->{wanted}", "xs": tuple(map(self._in, orders, op["xs"]))})

    def _return(self, op: Op) -> None:
        orders = []
        for x in op["xs"]:
            view, order = self._views[x], _plain(x.rank)
            if x.rank > 3 or view.image_order:
                channel = x.rank - 1 if self._source_is_last else 1
                moved = channel_order(x.rank, channel, self._target.channels_last)
                order = moved if view.natural_order == moved else order
            orders.append(order)
        self.output_orders[op.training] = orders
        self._add({"xs": tuple(map(self._in, orders, op["xs"]))})

    def _as_it_is(self, op: Op) -> None:
        self._add({})


def _plain(rank: int) -> Order:
    return tuple(range(rank))


def _transposed(x: Value, order: Order) -> Value:
    return replace(x, shape=tuple(x.shape[axis] for axis in order))
