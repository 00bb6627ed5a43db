"""Name a module's members and arguments, as the source does wherever it has names."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from crosstrain.port.printing.modules import Member, Module
from crosstrain.port.program import Path, Value
from crosstrain.port.syntax import identifier, snake_case, unique
from crosstrain.port.targets.target import Target

_WORDS = {"batch_norm": "bn", "conv_transpose": "up", "tensor": "constant", "recurrent": "rnn"}
_WORDS |= dict.fromkeys(("layer_norm", "group_norm", "rms_norm"), "norm")
_WORDS |= dict.fromkeys(("max_pool", "avg_pool", "adaptive_pool"), "pool")
_WORDS |= dict.fromkeys(("pad_map", "pad_same"), "pad")
_WEIGHTS = ("weight", "kernel", "embedding", "embeddings")
TAKEN = frozenset(
    """
    self training rngs inputs torch nn F Tensor keras layers ops initializers regularizers tf jax
    jnp nnx paddle initializer np math load variable constant freeze resize uniform shifted Path
    len range zip sum min max int float bool input type id filter map list
    """.split()  # noqa: SIM905
)
"""The names that the printed code, or Python, has another use for."""


def _parted(label: Path) -> tuple[Path, str | None, Path]:
    """Give what comes before a path's first index, that index, and what comes after."""
    at = next((n for n, part in enumerate(label) if part.isdigit()), None)
    own = tuple(filter(None, label))
    if at is None:
        return own, None, ()
    return tuple(filter(None, label[:at])), label[at], label[at + 1 :]


def _word(member: Member) -> str:
    return _WORDS.get(member.kind, snake_case(member.kind))


def name_members(module: Module, target: Target) -> None:
    lists = defaultdict[tuple[Path, Path], list[Member]](list)
    wanted: dict[Member, Path] = {}
    for member in module.members:
        before, index, after = _parted(member.label)
        if index is None:
            is_weight = member.kind == "tensor" and len(before) > 1 and before[-1] in _WEIGHTS
            wanted[member] = before[: -1 if is_weight else None] or (_word(member),)
        else:
            lists[before, after].append(member)
    for (before, after), members in lists.items():
        kinds = {"module" if isinstance(each.made, Module) else each.kind for each in members}
        stem = before[-1:] or ("layers",)
        if len(members) > 1 and len(kinds) == 1 and kinds != {"tensor"}:
            members.sort(key=lambda each: int(_parted(each.label)[1] or 0))
            last = (_word(members[0]) if e.isdigit() else e for e in after)
            for place, member in enumerate(members):
                member.index = place
            wanted[members[0]] = (*before[:-1], "_".join((*stem, *last)))
            continue
        for member in members:
            is_alone = len(members) == 1 and before and not after
            last = (e for e in after if not e.isdigit())
            wanted[member] = (
                before if is_alone else ("_".join((*before[-1:], *([*last] or [_word(member)]))),)
            )
    _assign(wanted, target)
    for members in lists.values():
        for member in members:
            member.name = member.name or members[0].name
    # The constructor follows the forward pass, but a list is made in one place.
    order = {each.name: n for n, each in reversed(list(enumerate(module.members)))}
    if not module.is_sequence:
        module.members.sort(key=lambda each: (order[each.name], each.index or 0))


def _assign(wanted: dict[Member, Path], target: Target) -> None:
    """Take the end of a path where that is enough, and number the names that still repeat."""
    ends = Counter(path[-1] for path in set(wanted.values()))
    names = {
        e: identifier(path[-1] if ends[path[-1]] == 1 else "_".join(path))
        for e, path in wanted.items()
    }
    counts, seen, taken = Counter(names.values()), Counter[str](), set[str]()
    for member, name in names.items():
        seen[name] += 1
        if counts[name] > 1:
            name += f"{'_' if name[-1].isdigit() else ''}{seen[name]}"
        name += "_" if name in target.reserved else ""
        member.name = unique(name, taken)
        taken.add(member.name)


def argument_names(inputs: Sequence[Value], is_model: bool, target: Target) -> list[str]:
    names: list[str] = []
    for x in inputs:
        usual = {"bool": "mask", "int": "ids"}.get(x.dtype) or next(
            e for e in "xyzx" if e not in names or len(names) > 2
        )
        name = (
            identifier(x.hint, "x")
            if x.hint and (names or x.dtype != "float" or is_model)
            else usual
        )
        name = f"attention_{name}" if name == "mask" and target.name == "keras" else name
        names.append(unique("x" if name in TAKEN else name, names))
    return names
