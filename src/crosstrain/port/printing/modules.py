"""A model as a tree of modules, each with its members and the steps of its forward pass."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from crosstrain.port.program import Path, Value, leaves
from crosstrain.port.starts import Tensor
from crosstrain.port.syntax import Operand, node_of, operands, outline


@dataclass(eq=False)
class Member:
    """A layer, a tensor or another module, which a module holds as an attribute."""

    label: Path
    """The source's path to it, if it has one."""
    kind: str
    made: "ast.expr | Module"
    tensors: dict[str, Tensor] = field(default_factory=dict)
    name: str = ""
    index: int | None = None
    """Its place in the list that `name` holds, if that is one."""

    @property
    def path(self) -> Path:
        return (self.name,) if self.index is None else (self.name, str(self.index))


class Own(ast.expr):
    """A module's member, as its forward pass refers to it."""

    def __init__(self, member: Member) -> None:
        self.member = member


@dataclass(eq=False)
class Step:
    code: ast.expr
    result: Any
    """A value, or nested tuples of them as the code's result unpacks. None if it has none."""
    kind: str
    """The operation's name, or `module`, `loop` or `reference`."""
    training: bool | None = None
    member: Member | None = None
    body: list["Step"] = field(default_factory=list)
    """A loop's steps. They take `variables` from its `code`, and `carried` from the last round."""
    variables: tuple[Value, ...] = ()
    carried: tuple[Value, ...] = ()
    """The value that a loop starts from, and the one that stands for it inside."""

    @property
    def outputs(self) -> list[Value]:
        return [x for x in leaves(self.result) if x]

    @property
    def inputs(self) -> list[Value]:
        inner = {*self.variables, *self.carried[1:], *(y for e in self.body for y in e.outputs)}
        found = [
            *self.carried[:1],
            *(x for each in (self, *self.body) for x in operands(each.code)),
        ]
        return [x for x in dict.fromkeys(found) if x not in inner]

    @property
    def trees(self) -> list[ast.expr]:
        carried = [Operand(each) for each in (*self.carried, *self.variables)]
        inner = [tree for each in self.body for tree in each.trees]
        return [*carried, self.code, *inner, node_of(self.result, "name")]

    @property
    def outline(self) -> object:
        return self.training, outline(self.trees)


@dataclass(eq=False)
class Module:
    kind: str
    members: list[Member] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    """They end in its `return`."""
    is_sequence: bool = False
    """Whether it just calls its members in turn."""
    is_anonymous: bool = False
    """Whether the source has no class of its own for it."""
    made: ast.expr | None = None
    """The call that makes it, once its class is known."""

    @property
    def children(self) -> list["Module"]:
        return [each.made for each in self.members if isinstance(each.made, Module)]

    def walk(self) -> Iterator["Module"]:
        for child in self.children:
            yield from child.walk()
        yield self

    def place_of(self, member: Member, sequence_part: Path) -> Path:
        return (
            (*sequence_part, str(self.members.index(member))) if self.is_sequence else member.path
        )

    def named_tensors(self, sequence_part: Path) -> Iterator[tuple[Path, Tensor]]:
        for member in self.members:
            path = self.place_of(member, sequence_part)
            if isinstance(member.made, Module):
                inner = member.made.named_tensors(sequence_part)
            else:
                inner = (
                    ((*filter(None, name.split(".")),), x) for name, x in member.tensors.items()
                )
            yield from (((*path, *own), tensor) for own, tensor in inner)
