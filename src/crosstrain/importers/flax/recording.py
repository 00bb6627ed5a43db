"""Record one pass of a model as a program of its variables and its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from crosstrain.importers.flax.floats import is_key, is_recording
from crosstrain.importers.flax.models import Attribute, Model
from crosstrain.importers.flax.program import Program, Value, flattened


@dataclass(frozen=True)
class Recording:
    program: Program
    """It takes the tensors and then the inputs, and gives all that the next fields hold."""
    results: dict[str, Value]
    written: dict[str, Value]
    """The new value of each variable that the pass changes."""
    attributes: list[tuple[Attribute, Any]]
    """The attributes that the pass sets to arrays, each with its tree of values."""

    def keep(self, model: Model, outputs: Mapping[Value, Any]) -> None:
        """Leave the model as the pass would have, given the arrays of the program's outputs."""
        for name, value in self.written.items():
            model.variables[name].set_raw_value(jax.device_put(outputs[value]))
        for attribute, tree in self.attributes:
            attribute.owner[attribute.key] = jax.device_put(jax.tree.map(outputs.__getitem__, tree))


def record(
    model: Model,
    function: Callable[[Sequence[Any]], Mapping[str, Any]],
    tensors: Mapping[str, Any],
    xs: Sequence[Any],
) -> Recording:
    """`tensors` and `xs` give only shapes and types. Any other variable is a constant."""
    keys = [each for each in model.generators if is_key(each.get_raw_value())]
    given = [*tensors.values(), *xs, *(each.get_raw_value() for each in keys)]
    labels, names, attributes = list[str](), list[str](), list[Attribute]()

    def traced(*values: Any) -> Any:
        own = [model.variables[name] for name in tensors]
        pairs = *zip(own, values, strict=False), *zip(keys[::-1], values[::-1], strict=False)
        for variable, value in pairs:
            variable.set_raw_value(value)
        before = {name: each.get_raw_value() for name, each in model.variables.items()}
        results = function(values[len(tensors) : len(tensors) + len(xs)])
        after = {name: each.get_raw_value() for name, each in model.variables.items()}
        labels.extend(results)
        names.extend(name for name in after if after[name] is not before[name])
        left = model.traced_attributes()
        attributes.extend(e for e in left if not isinstance(e.owner[e.key], nnx.Intermediate))
        kept = [each.owner[each.key] for each in attributes]
        return list(results.values()), [after[name] for name in names], kept

    with model.lent(), model.scoped(), is_recording(True):
        types = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in given)
        closed, shapes = jax.make_jaxpr(traced, return_shape=True)(*types)
    inputs, count = list(map(Value.like, given)), len(tensors) + len(xs)
    for value, key in zip(inputs[count:], given[count:], strict=True):
        value.constant, value.is_random = key, True
    outputs = flattened(closed, inputs)
    results, new, trees = jax.tree.structure(shapes).unflatten(outputs)
    old = dict(zip(tensors, inputs, strict=False))
    # A transformation such as `nnx.jit` writes every variable back, changed or not.
    written = {
        name: value
        for name, value in zip(names, new, strict=True)
        if value is not old.get(name) and not _is_same(value, model.variables[name])
    }
    needed = [*results, *written.values(), *jax.tree.leaves(trees)]
    return Recording(
        Program.between(inputs[:count], needed),
        dict(zip(labels, results, strict=True)),
        written,
        list(zip(attributes, trees, strict=True)),
    )


def _is_same(value: Value, variable: Any) -> bool:
    return value.constant is not None and bool((value.constant == variable.get_raw_value()).all())
