"""One call of a framework's function, which can be made again with other arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from crosstrain.diff.tracing.operations import Operation


@dataclass(frozen=True)
class Call:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    describe: "Callable[[Call], Operation | None] | None" = None
    held: list[Any] = field(default_factory=list)
    """The weights that a whole layer reads, where the call is of that layer."""
    line: str = ""
    """Where the model's code made it, if that code is no longer running."""

    @property
    def op(self) -> str:
        return self.name.strip("_")

    @property
    def is_in_place(self) -> bool:
        if self.name.startswith("__"):
            return self.op in ("iadd", "idiv", "imul", "isub", "itruediv", "setitem")
        return self.name.endswith("_") or self.kwargs.get("inplace") is True

    @property
    def arguments(self) -> list[Any]:
        return list(leaves((self.args, self.kwargs)))

    def with_each(self, change: Callable[[Any], Any]) -> "Call":
        return replace(self, args=mapped(self.args, change), kwargs=mapped(self.kwargs, change))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(each)
    else:
        yield tree


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Change each leaf. A part in which none changes stays the object that it was."""
    if not isinstance(tree, list | tuple | dict):
        return change(tree)
    old = list(tree.values() if isinstance(tree, dict) else tree)
    new = [mapped(each, change) for each in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return tree
    if isinstance(tree, dict):
        return dict(zip(tree, new, strict=True))
    return getattr(type(tree), "_make", type(tree))(new)
