"""What an import knows of a node beyond its operation.

`rewrites/exact.py` and `rewrites/autocast.py` act on these.
"""

from typing import Literal

Tag = Literal[
    "float32",  # The original casts an input to float32, or has turned autocast off.
    "integer",  # The original's value is an integer, though the node's may be a float.
    "zeros",  # A product with 0, which only lends a constant the batch's size.
    "bool",  # The original's type, to which a result wraps round; as are the next four.
    "uint8",
    "int8",
    "int16",
    "int32",
    "power",  # A part of exp(e * log(x)), which stands for x ** e.
    "positive_base",  # Only such a base gives the exponent a gradient.
    "log1p",  # The log of a sum with 1.
    "expm1",  # An exp less 1.
    "deviation",  # A square root whose gradient at 0 is 0.
    "midpoint",  # Half the sum of two equal values, which shares the gradient between them.
    "inclusive",  # A `less` that also holds for equal values.
    "exclusive",  # A `less_equal` that does not.
    "halving",  # A `where` that shares the gradient between two equal values.
    "masked",  # Attention, or its softmax, which gives zeros for a row of -inf.
    "mixes",  # It works across a batch's examples, and is no sum over them.
    "stand_in",  # The batch's loss for each example, since the model gives no output for each.
    "from_end",  # A negative index counts from the end.
    "inside",  # Its indices are known to be inside their table.
    "first_tie",  # A max that gives a tie's whole gradient to the first.
    "first_row",  # The same down a window, ahead of a `first_tie` across it.
]
PRECISION: frozenset[Tag] = frozenset({"float32", "integer", "zeros"})
"""The tags that tell two models apart only in mixed precision."""
WRAPPING: dict[Tag, tuple[int, int]] = {
    "uint8": (0, 2**8),
    "int8": (-(2**7), 2**8),
    "int16": (-(2**15), 2**16),
    "int32": (-(2**31), 2**32),
}
"""Each narrow integer type's least value, and how many values it has."""
