"""Choose what a run's port returns, from all that its last layer does."""

from collections.abc import Mapping, Sequence
from typing import Any

from crosstrain.graph.graph import OUTPUTS
from crosstrain.graph.symbols import Symbol
from crosstrain.models.layers.imported import OutputKey
from crosstrain.port.program import MOVEMENTS, Op
from crosstrain.port.source.run_listener import RunListener

_MAIN_OUTPUTS = ("logits", "last_hidden_state")
_PROBABILITIES = ("softmax", "log_softmax", "sigmoid")


def picked(labels: Sequence[str], key: OutputKey | None) -> list[str]:
    """List the tensors under an index or a key of what a model returns."""
    members = list(dict.fromkeys("/".join(each.split("/")[:2]) for each in labels))
    if key is None:
        return list(labels)
    own = f"{OUTPUTS}/{key}"
    if own not in members and isinstance(key, int) and -len(members) <= key < len(members):
        own = members[key]
    return [each for each in labels if f"{each}/".startswith(f"{own}/")]


def predictions(returned: Mapping[str, Any], key: OutputKey | None, batch: int) -> list[str]:
    """List the tensors that the run's graph predicts, as `calling.labelled` chooses them."""
    labels = picked(list(returned), key)
    depth = 1 if key is None else 2
    named = ([e for e in labels if e.split("/")[depth : depth + 1] == [n]] for n in _MAIN_OUTPUTS)
    labels = next(filter(None, named), labels)
    return [e for e in labels if isinstance(x := returned[e], Symbol) and x.shape[:1] == (batch,)]


def logits_of(listener: RunListener, y: Symbol, ops: Sequence[Op]) -> Symbol:
    """Take an output from before a last softmax or sigmoid among `ops`, as a run does."""
    makers = {op.output: op for op in ops if op.outputs}
    moves, value = list[Op](), listener.values.get(y.name)
    while (op := makers.get(value) if value else None) and op.name in (*MOVEMENTS, "identity"):
        moves.insert(0, op)
        value = op["x"]
    if not op or op.name not in _PROBABILITIES:
        return y
    x = Symbol(listener, next(name for name, each in listener.values.items() if each is op["x"]))
    for each in moves:
        if each.name == "transpose":
            x = listener.transpose(x, each["order"])
        else:
            x = listener.reshape(x, each.output.shape)
    return logits_of(listener, x, listener.ops[listener.ops.index(ops[0]) :])


def keys_for(labels: Sequence[str]) -> list[int | str | None]:
    """A dictionary keeps its keys. Anything else becomes one tensor, or a flat tuple."""
    names = [each.partition("/")[2] for each in labels]
    if len(labels) == 1:
        return [None]
    return [*names] if all(each.isidentifier() for each in names) else [*range(len(labels))]
