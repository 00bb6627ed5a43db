"""Hold a compiled model to the same model run eagerly. Nothing can watch inside a compiled one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np

from crosstrain import events
from crosstrain.diff import tolerance
from crosstrain.diff.arrays import norm, relative_error
from crosstrain.diff.examples import Batch
from crosstrain.diff.findings import Difference, Place, Stage
from crosstrain.diff.model import Model
from crosstrain.diff.tracing.call import leaves
from crosstrain.diff.tracing.tape import Module, Tape
from crosstrain.importers.user_code import user_traceback

Results = dict[tuple[Stage, str], np.ndarray]
_SUBJECTS: dict[Stage, str] = {
    "forward": "outputs",
    "gradient": "gradients",
    "statistics": "stored statistics",
}


def compiled_differences(
    model: Model, batch: Batch, label: str, tapes: Sequence[Tape]
) -> list[Difference]:
    """A mode that draws random numbers is left out, since a compiler has its own generator."""
    modes = (
        [tape.training for tape in tapes[:2] if not tape.is_random] if model.side.compile else []
    )
    for training in modes:
        events.status(f"compiling {label}")
        if found := _first_difference(model, batch, training):
            stage, name, error, limit = found
            if stage == "forward":
                module = _innermost(model, model.root(), model.module, batch, training, limit)
            else:
                owner = model.numbering.weights[name].module if name in model.own else None
                module = next((e for e in tapes[1].modules if e.path == owner), model.root())
            mode = "training" if training else "evaluation"
            cause = (
                f"compiled, {label} gives other {_SUBJECTS[stage]} in {mode} than it does eagerly"
            )
            return [Difference.at(Place(module), Place(module), stage, cause, error)]
    return []


def _first_difference(
    model: Model, batch: Batch, training: bool
) -> tuple[Stage, str, float, float] | None:
    precision, forward = tolerance.precision_of(model.dtype), model.compiled(model.module)
    eager = _results(model, None, batch, training)
    least = precision.least_gradient * max(map(norm, eager.values()))

    def errors(results: Results) -> dict[tuple[Stage, str], float]:
        return {
            key: relative_error(
                results.get(key, np.zeros(x.shape)), x, least * (key[0] == "gradient")
            )
            for key, x in eager.items()
        }

    # A compiler may keep what it saw in its first call.
    _results(model, forward, [x[::-1] for x in batch], training)
    compiled = _results(model, forward, batch, training)
    # Paddle compiles no backward pass for evaluation.
    found = {key: each for key, each in errors(compiled).items() if training or key in compiled}
    moved = []
    for sign in (1, -1):
        with model.jittered(sign * precision.jitter):
            moved.append(errors(_results(model, None, batch, training)))
    for key, error in found.items():
        limit = precision.tolerance(4 * max(each[key] for each in moved), key[0] == "gradient")
        if not error <= limit:
            return *key, error, limit
    return None


def _results(model: Model, forward: Any, batch: Batch, training: bool) -> Results:
    weights = dict(reversed(model.trainable().items()))
    with model.differentiating(True) as backward:
        inputs = model.inputs(batch, as_leaves=True)
        ys = model.outputs(list(map(model.copy, inputs)), training, forward)
        found: Results = {("forward", str(n)): model.array(y).copy() for n, y in enumerate(ys)}
        ys, generator = list(filter(model.is_float, ys)), np.random.default_rng(0)
        given = [
            model.tensor(generator.standard_normal(tuple(y.shape)), model.dtype_of(y)) for y in ys
        ]
        sources = weights | {f"input {n}": x for n, x in enumerate(inputs) if model.is_float(x)}
        with user_traceback():
            gradients = backward(ys, given, list(sources.values()))
    found |= {("gradient", n): g for n, g in zip(sources, gradients, strict=True) if g is not None}
    return found | {("statistics", name): x for name, x in model.moved_statistics().items()}


def _innermost(
    model: Model, place: Module, module: Any, batch: Batch, training: bool, limit: float
) -> Module:
    """Go down into the first child that differs when it is compiled alone."""
    for described, child, args, kwargs in _calls_of_children(model, module, batch, training):

        def outputs(
            function: Callable[..., Any], args: Any = args, kwargs: Any = kwargs
        ) -> list[np.ndarray]:
            with model.differentiating(False), user_traceback():
                returned = function(*args, **kwargs)
            model.moved_statistics()
            return [model.array(y).copy() for y in leaves(returned) if model.is_tensor(y)]

        pairs = zip(outputs(model.compiled(child)), outputs(child), strict=True)
        if not all(relative_error(*pair) <= limit for pair in pairs):
            return _innermost(model, described, child, batch, training, limit)
    return place


def _calls_of_children(
    model: Model, module: Any, batch: Batch, training: bool
) -> Iterator[tuple[Module, Any, Any, Any]]:
    children, calls = model.children(module), dict[int, Any]()
    real = model.module_class.__call__

    def note(own: Any, *args: Any, **kwargs: Any) -> Any:
        calls.setdefault(
            id(own), ([model.copy(x) if model.is_tensor(x) else x for x in args], kwargs)
        )
        return real(own, *args, **kwargs)

    with patch.object(model.module_class, "__call__", note):
        model.run(batch, training)
    model.moved_statistics()
    while children:
        described, child = children.pop(0)
        if id(child) in calls:
            args, kwargs = calls[id(child)]
            yield described, child, args, kwargs
        else:
            children[:0] = model.children(child)
