"""The names of an exported model's inputs."""

import inspect
import keyword
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from crosstrain.results.records import Manifest

Names = dict[str, str]
"""The exported name of each input, by its name in the graph, in the order of the arguments."""
_Function = TypeVar("_Function", bound=Callable[..., object])


def input_names(manifest: Manifest, roles: Iterable[str], outputs: Iterable[str]) -> Names:
    """A field keeps its name, as far as every format allows it."""
    names, taken = Names(), {"self", *outputs}
    for role in roles:
        name = re.sub(r"\W", "_", manifest.roles.get(role, role), flags=re.ASCII)
        name = name if name[:1].isalpha() else f"field{name}"
        while name.lower() in taken or keyword.iskeyword(name):
            name += "_"
        names[role] = name
        taken.add(name.lower())
    return names


def with_parameters(function: _Function, names: Iterable[str]) -> _Function:
    """Name a function's `*arguments`, since the frameworks call a model's inputs after them."""
    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function
