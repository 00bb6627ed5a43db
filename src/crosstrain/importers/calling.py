"""Call a model as the study says, and label what it, its loss and its metrics give."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from crosstrain.errors import CrosstrainError, suggest
from crosstrain.graph.graph import INPUTS, METRIC, OUTPUTS, TOKEN_TYPES
from crosstrain.importers import modules
from crosstrain.importers.input_spec import GIVEN, MASK, InputSpec
from crosstrain.models.layers.imported import OutputKey
from crosstrain.study.losses import Loss

Function = Callable[..., Any]
_MAIN_OUTPUTS = ("logits", "last_hidden_state")


def function_of(figure: Loss) -> Function:
    """Make the user's loss or metric. The model's modules stay loaded, for it to share."""
    found: Any = modules.named(str(figure.call), afresh=False)
    if isinstance(found, type):
        return found(**figure.args)
    return partial(found, **figure.args) if figure.args else found


def model_arguments(
    spec: InputSpec, xs: Sequence[Any], forward: Function
) -> tuple[list[Any], dict[str, Any]]:
    """Split the spec's `arguments` into the positional and the named ones of `forward`."""
    given, wanted = dict(zip(spec.names, xs, strict=False)), spec.model_inputs
    if isinstance(wanted, dict):
        args, named = [], {keyword: given[name] for keyword, name in wanted.items()}
    else:
        args, named = [given[name] for name in wanted or (INPUTS,)], {}
    # Among the arguments of Hugging Face's models, these have no fixed place.
    for keyword in list(inspect.signature(forward).parameters)[len(args) :]:
        if (name := {MASK: MASK, TOKEN_TYPES: GIVEN + TOKEN_TYPES}.get(keyword)) in given:
            named.setdefault(keyword, given[name])
    if MASK in given and MASK not in named and wanted is None:
        args.append(given[MASK])
    return args, named


def labelled(
    spec: InputSpec,
    xs: Sequence[Any],
    returned: Any,
    functions: Mapping[str, Function],
    is_tensor: Callable[[object], bool],
) -> dict[str, Any]:
    """Give the model's outputs, and then its figures, under their labels in a graph."""
    given = dict(zip(spec.names, xs, strict=False))
    found = _outputs(spec, returned, is_tensor)
    for label, (source, targets) in spec.figures.items():
        place = label.replace(METRIC, "metrics.")
        if source.output is not None:
            value = _picked(returned, source.output, f"{place}.output")
        else:
            value = functions[label](returned, *(given[name] for name in targets))
        if not is_tensor(value):
            raise CrosstrainError(
                f"{place}: it gives {type(value).__name__}, and must give a tensor with one number"
                + ("; does the model get its targets in `model_inputs`?" if value is None else "")
            )
        if any(length != 1 for length in value.shape):
            raise CrosstrainError(
                f"{place}: it gives the shape {tuple(value.shape)} for a batch, and must give one "
                "number; take the mean"
            )
        found[label] = value
    return found


def _outputs(spec: InputSpec, returned: Any, is_tensor: Callable[[object], bool]) -> dict[str, Any]:
    if spec.output is not None:
        returned = _picked(returned, spec.output, "output")
    if spec.keeps_all_outputs:
        return dict(_tensors(returned, OUTPUTS, is_tensor))
    members = dict(_members(returned))
    main = next((members[n] for n in _MAIN_OUTPUTS if members.get(n) is not None), returned)
    tensors = dict(_tensors(main, OUTPUTS, is_tensor))
    # A loss is no output, and a lone number is what `squeeze` leaves of a batch of one.
    rows = (
        {n: x for n, x in tensors.items() if len(x.shape)}
        if spec.figures or len(tensors) > 1
        else tensors
    )
    if len(rows) != 1 and spec.needs_one_output:
        keys = [str(key) for key, each in members.items() if is_tensor(each)]
        what = f"{len(rows)} tensors" if rows else type(returned).__name__
        advice = f"choose one, as in `output: {keys[0]}`" if keys else "return a tensor"
        raise CrosstrainError(f"it returns {what}; {advice}")
    return {label if place else OUTPUTS: x for place, (label, x) in enumerate(rows.items())}


def _members(value: Any) -> Iterator[tuple[OutputKey, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, tuple | list):
        yield from zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        yield from ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
    elif not hasattr(value, "shape"):
        yield from getattr(value, "__dict__", {}).items()


def _tensors(
    value: Any, path: str, is_tensor: Callable[[object], bool]
) -> Iterator[tuple[str, Any]]:
    if is_tensor(value):
        yield path, value
    elif path == OUTPUTS or isinstance(value, Mapping | tuple | list):
        for key, each in _members(value):
            yield from _tensors(each, f"{path}/{key}", is_tensor)


def _picked(returned: Any, key: OutputKey, place: str) -> Any:
    members = dict(_members(returned))
    if not members:
        members = {0: returned}
    if key in members:
        return members[key]
    if isinstance(key, int) and -len(members) <= key < len(members):
        return list(members.values())[key]
    hint = suggest(str(key), list(map(str, members)))
    raise CrosstrainError(f"{place}: the model returns no {key!r}; {hint}")
