"""A loop over the first axis, for the default forms of recurrent layers and of CTC."""

from collections.abc import Callable, Sequence

from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import Input
from crosstrain.graph.operations import Type
from crosstrain.graph.symbols import Symbol, Writer

Symbols = Sequence[Symbol]
Step = Callable[[Writer, Symbols, Symbols, Symbols], tuple[Symbols, Symbols]]
"""From the state, a row of each sequence and the constants, to the next state and the outputs."""


def scan(
    t: Writer, step: Step, state: Symbols, rows: Symbols, constants: Symbols, reverse: bool = False
) -> list[Symbol]:
    """Give the last state, and then each output with its steps stacked on a first axis."""
    known, builder = t.builder.types, Builder()
    types = [known[x.name] for x in state]
    types += [Type(known[x.name].shape[1:], known[x.name].dtype) for x in rows]
    types += [known[x.name] for x in constants]
    inner = Writer(builder, (length for each in types for length in each.shape))
    given = [
        Symbol(inner, builder.declare(Input(str(n), *each, "features")))
        for n, each in enumerate(types)
    ]
    first, last = len(state), len(state) + len(rows)
    moved, outputs = step(inner, given[:first], given[first:last], given[last:])
    body = builder.finish({str(n): x.name for n, x in enumerate((*moved, *outputs))})
    counts = len(state), len(rows)
    return t.apply("scan", *state, *rows, *constants, body=body, counts=counts, reverse=reverse)
