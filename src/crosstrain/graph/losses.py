"""The parts that the frameworks' losses share. Each gives a value for every example or place."""

from typing import Any

from crosstrain.graph import functions, indexing
from crosstrain.graph.symbols import Symbol, Writer, idiom


def picked(t: Writer, x: Symbol, labels: Any) -> Symbol:
    """Take each label's value from the last axis."""
    return t.reshape(indexing.take_along(t, x, t.unsqueeze(labels, -1), -1), labels.shape)


@idiom
def cross_entropy(t: Writer, logits: Symbol, labels: Any) -> Symbol:
    """The classes are the last axis."""
    if t.follows_batch(logits, -1):
        return -picked(t, functions.softmax(t, logits, -1, "log_softmax"), labels)
    # With a further axis, a backend picks each label's value and makes no one-hot rows.
    rows = t.reshape(logits, (-1, 1, logits.shape[-1])), t.reshape(t.cast(labels, "int"), (-1, 1))
    return t.reshape(t.apply("cross_entropy", *rows, smoothing=0.0), labels.shape)


def soft_cross_entropy(t: Writer, logits: Symbol, chances: Any) -> Symbol:
    """The gradient takes the chances to add up to 1, as TensorFlow's and Paddle's kernels do."""
    logs = functions.softmax(t, logits, -1, "log_softmax")
    total = functions.logsumexp(t, logits, [-1], False)
    missing = t.apply("stop_gradient", 1 - t.reduce("sum", t.lift(chances), [-1], False))
    unseen = (total - t.apply("stop_gradient", total)) * missing
    return unseen - t.reduce("sum", logs * chances, [-1], False)


def softplus(t: Writer, x: Symbol) -> Symbol:
    """Compute log(1 + exp(x)) to the last bit of a float64."""
    return functions.softplus(t, x, threshold=37.0)


def binary_cross_entropy(t: Writer, logits: Symbol, labels: Any, positive: Any = None) -> Symbol:
    """`positive` weighs the term of the labels that are 1."""
    weights = labels if positive is None else labels * positive
    return softplus(t, -logits) * weights + softplus(t, logits) * (1 - labels)


def binary_cross_entropy_of_chances(t: Writer, x: Symbol, labels: Any) -> Symbol:
    """PyTorch and Paddle bound each logarithm at -100, and the gradient's divisor at 1e-12."""

    def at_least(value: Symbol, low: float) -> Symbol:
        return t.where(value < low, low, value)

    fixed = t.apply("stop_gradient", x)
    yes, no = at_least(t.apply("log", fixed), -100.0), at_least(functions.log1p(t, -fixed), -100.0)
    slope = t.apply("stop_gradient", (x - labels) / at_least(x * (1 - x), 1e-12))
    return (x - fixed) * slope - yes * labels - no * (1 - labels)


def huber(t: Writer, errors: Symbol, delta: float) -> Symbol:
    sizes = t.apply("abs", errors)
    return t.where(sizes < delta, errors * errors * 0.5, (sizes - 0.5 * delta) * delta)


def xlogy(t: Writer, x: Any, y: Any) -> Symbol:
    """Compute x·log(y), which is 0 where x is."""
    return t.apply("log", t.where(t.elementwise("equal", x, 0), 1.0, t.cast(y, "float"))) * x


def reduced(t: Writer, losses: Symbol, how: str) -> Symbol:
    return losses if how == "none" else t.reduce(how, losses, range(losses.ndim), False)
