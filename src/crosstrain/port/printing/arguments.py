"""Make a class's arguments of the settings in which its instances differ."""

import ast
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from crosstrain.port.printing.naming import TAKEN
from crosstrain.port.syntax import REQUIRED, Setting, code, literal, unique
from crosstrain.port.targets.target import Target

ABSENT: Any = object()
SIZE = "size"
_INPUTS, _OUTPUTS = ("in_channels", "in_features"), ("out_channels", "out_features")
_WIDTHS = (*_INPUTS, *_OUTPUTS, "channels", "features", "hidden_size", "width")
_FAMILIES = dict.fromkeys(
    (*_WIDTHS, "groups", "fan_in", "size", "length", "head_size", "heads"), SIZE
)
_FAMILIES |= dict.fromkeys(("kernel_size", "padding"), "window")
_OF_THE_MODEL = ("vocabulary", "num_outputs", "heads", "depth")
"""These are arguments of the model itself, if it has one value for them."""
_DERIVED: dict[str, dict[str, Any]] = {
    "attention_scale": {
        "(width // heads) ** minus_half": lambda width, heads: (width // heads) ** -0.5,
        "(width // heads) ** 0.5": lambda width, heads: (width // heads) ** 0.5,
    },
    "embedding_scale": {"width ** 0.5": lambda width: width**0.5},
    "count": {"heads // kv_heads": lambda heads, kv_heads: heads // kv_heads},
    "out_features": {
        "width // heads * kv_heads": lambda width, heads, kv_heads: width // heads * kv_heads
    },
}
_LARGEST_FACTOR = 8


@dataclass(eq=False)
class Argument:
    values: list[Any]
    """One for each instance."""
    settings: list[Setting] = field(default_factory=list)
    """Those that are the argument itself, and not computed from it."""
    name: str = ""
    default: Any = REQUIRED

    @property
    def family(self) -> str:
        return family_of(self.settings[0])

    @property
    def role(self) -> str:
        roles = [each.role for each in self.settings]
        return next((each for each in roles if each in _WIDTHS), roles[0])

    @property
    def is_positional(self) -> bool:
        return self.role in _WIDTHS and self.default is REQUIRED


def family_of(setting: Setting) -> str:
    return setting.family or _FAMILIES.get(setting.role, setting.role)


def _present(values: Sequence[Any]) -> list[Any]:
    return [each for each in values if each is not ABSENT]


@dataclass
class Widths:
    shared: int | None
    """The width of all the model's residual connections, if they have one."""
    literal: set[Any] = field(default_factory=set)
    """The sizes that the classes so far have as plain numbers, or as the lengths of tables."""

    def binds(self, width: int) -> bool:
        """Say whether one of those may belong to this width, and so could not follow another."""
        sizes = (n for n in self.literal if isinstance(n, int) and n > 3)
        return any(width % n == 0 or n in (2 * width, 3 * width, 4 * width) for n in sizes)


class Reference(ast.expr):
    """An argument, which the forward pass reads as an attribute."""

    def __init__(self, argument: Argument) -> None:
        self.argument = argument
        self.is_flag = all(type(each) is bool for each in _present(argument.values))

    def __deepcopy__(self, _: Any) -> "Reference":
        return self


def arguments_of(
    columns: dict[Setting, list[Any]], is_model: bool, widths: Widths, target: Target
) -> list[Argument]:
    """Give each setting its expression, from its value in each instance."""
    varying = {k: own for k, own in columns.items() if len(set(_present(own))) > 1}
    has_one_width = not any(each.role in _WIDTHS for each in varying)
    varying |= _one_width(columns, is_model, widths) if has_one_width else {}
    is_bound = is_model and widths.shared is not None and widths.binds(widths.shared)
    varying |= {k: x for k, x in columns.items() if k.role == "kv_heads" and not is_bound}
    first = next((each for each in columns if each.role in _WIDTHS), None)
    for role in _OF_THE_MODEL if is_model else ("heads",):
        own = {k: x for k, x in columns.items() if k.role == role and k.value > 1}
        if role == "heads" and is_bound:
            continue
        if role == "heads" or (
            len({k.value for k in own}) == 1 and (role != "depth" or len(own) == 1)
        ):
            varying |= own
    has_heads = any(each.role == "heads" for each in varying)
    varying |= {k: x for k, x in columns.items() if has_heads and k.role == "head_size"}

    counts = Counter((family_of(k), *own) for k, own in varying.items() if k.role in _WIDTHS)
    found: list[Argument] = []

    def rank(setting: Setting) -> Any:
        own = varying[setting]
        is_derived = setting.role in ("padding", "head_size", "fan_in", "size", "length", "groups")
        if has_one_width:
            return is_derived, setting.value if setting.role in _WIDTHS else 0
        is_input = setting is first and setting.role in _INPUTS
        return is_derived, not is_input, own.count(ABSENT), -counts[(family_of(setting), *own)]

    for setting in sorted(varying, key=rank):
        setting.expression = next(_expressions(setting, varying[setting], found), None)
        # A width that many layers have is better named than worked out each time.
        is_common = counts[(family_of(setting), *varying[setting])] > 2 and not has_one_width
        if is_common and setting.role in _WIDTHS and not isinstance(setting.expression, Reference):
            setting.expression = None
        if setting.role == "head_size" and len(set(_present(varying[setting]))) == 1:
            continue
        if not setting.expression:
            found.append(Argument(varying[setting], [setting]))
            setting.expression = Reference(found[-1])
    for setting, column in columns.items():
        # A member that only one kind of instance has still takes that instance's arguments.
        if setting not in varying and ABSENT in column and setting.role in (*_WIDTHS, "stride"):
            setting.expression = next(_expressions(setting, column, found), None)
    for setting, column in columns.items():
        if not setting.expression and (setting.family or setting.role) in _DERIVED:
            setting.expression = _derived(setting, column, found)
    widths.literal.update(k.value for k in columns if family_of(k) == SIZE and not k.expression)
    if any(k.role == "head_size" and not k.expression for k in columns):
        widths.literal.add(widths.shared)
    order = list(columns)
    for each in found:
        each.settings.sort(key=order.index)
        each.default = _default(each, is_model)
    found.sort(
        key=lambda e: (not e.is_positional, e.default is not REQUIRED, order.index(e.settings[0]))
    )
    _name(found, order, has_one_width, target)
    return found


def _one_width(
    columns: dict[Setting, list[Any]], is_model: bool, known: Widths
) -> dict[Setting, list[Any]]:
    """Take the model's shared width, or that of a class whose layers all have a multiple of it."""
    own = [k for k in columns if k.role in _WIDTHS and isinstance(k.value, int)]
    # The channels of an image are no width.
    widths = [k.value for k in own if k is not own[0] or k.role not in _INPUTS or k.value > 4]
    width = known.shared or min(widths, default=0)
    multiples = {width * factor for factor in range(1, 5)}
    is_used = widths.count(width) > 1 or any(k.role == "width" for k in own)
    is_used &= 2 * widths.count(width) >= len(widths) and multiples.issuperset(widths)
    if width < 4 or not (is_used or known.shared) or (is_model and known.binds(width)):
        return {}
    is_alike = {k: k.value in multiples for k in columns if k.role in (*_WIDTHS, "groups")}
    is_alike |= {k: k.value == width for k in columns if k.role == "size"}
    is_alike |= {k: k.value % width == 0 for k in columns if k.role == "fan_in"}
    found = {k: columns[k] for k, applies in is_alike.items() if applies}
    if not (first := next((k for k in found if k.value == width), None)):
        return {}
    first.role = first.role if first.role in _WIDTHS else "width"
    return found


def _expressions(setting: Setting, values: list[Any], known: list[Argument]) -> Iterator[ast.expr]:
    def holds(function: Any, *given: Argument) -> bool:
        rows = zip(values, *(each.values for each in given), strict=True)
        return all(
            ABSENT not in row and function(*row[1:]) == row[0]
            for row in rows
            if row[0] is not ABSENT
        )

    alike = [
        e
        for e in known
        if e.family == family_of(setting) and (e.role == "heads") == (setting.role == "heads")
    ]
    for each in alike if setting.role != "head_size" else ():
        if holds(lambda x: x, each):
            each.settings.append(setting)
            yield Reference(each)
    if setting.role == "padding":
        for each in (e for e in alike if e.role == "kernel_size"):
            if holds(lambda x: x // 2 if isinstance(x, int) else None, each):
                yield code("x // 2", x=Reference(each))
            if holds(lambda x: x[0] // 2 if isinstance(x, tuple) else None, each):
                yield code("x[0] // 2", x=Reference(each))
    numbers = [e for e in alike if all(type(x) is int for x in _present([*e.values, *values]))]
    for each in numbers if family_of(setting) == SIZE and setting.role != "heads" else ():
        if setting.role == "head_size":
            for heads in (e for e in known if e.role == "heads"):
                if holds(lambda x, count: x / count, each, heads):
                    yield code("x // heads", x=Reference(each), heads=Reference(heads))
            continue
        for k in range(2, 128 if setting.role == "fan_in" else _LARGEST_FACTOR + 1):
            if holds(lambda x, k=k: k * x, each):
                yield code("k * x", k=literal(k), x=Reference(each))
        for k in (2, 3, 4, 8, 16, 32, 64):
            if holds(lambda x, k=k: x / k, each):
                yield code("x // k", k=literal(k), x=Reference(each))


def _derived(setting: Setting, values: list[Any], known: list[Argument]) -> ast.expr | None:
    """Write what follows from a transformer's width and heads, such as its attention's scale."""
    given = {each.role: each for each in known if each.role in ("heads", "kv_heads")}
    if width := next((each for each in known if each.role in _WIDTHS), None):
        given["width"] = width
    for template, function in _DERIVED[setting.family or setting.role].items():
        names = function.__code__.co_varnames
        if not given.keys() >= set(names):
            continue
        rows = list(zip(values, *(given[name].values for name in names), strict=True))
        if all(
            ABSENT not in row and math.isclose(row[0], function(*row[1:]), rel_tol=1e-7)
            for row in rows
        ):
            parts = {name: Reference(given[name]) for name in names}
            return code(template, **parts, minus_half=ast.Name("-0.5"))
    return None


def _default(argument: Argument, is_model: bool) -> Any:
    values = _present(argument.values)
    if is_model:
        return values[0]
    if argument.role in _WIDTHS:
        return REQUIRED
    usual = [
        k.default for k in argument.settings if k.default is not REQUIRED and k.default in values
    ]
    is_common = ABSENT in argument.values or all(type(each) is bool for each in values)
    return usual[0] if usual else Counter(values).most_common(1)[0][0] if is_common else REQUIRED


def _name(
    arguments: list[Argument], order: list[Setting], has_one_width: bool, target: Target
) -> None:
    first = next((each for each in order if each.role in _WIDTHS), None)
    last = next((each for each in reversed(order) if each.role in (*_OUTPUTS, "hidden_size")), None)
    taken: list[str] = []
    for each in arguments:
        name = each.role
        if name in _WIDTHS and has_one_width:
            name = "width"
        elif name in _WIDTHS:
            is_in = first is not None and first in each.settings and first.role in _INPUTS
            is_out = last in each.settings
            kind = "channels" if any("channels" in k.role for k in each.settings) else "features"
            is_only = sum(e.role in _WIDTHS for e in arguments) == 1
            if is_in != is_out and not (is_only and kind == "features"):
                name = f"{'in' if is_in else 'out'}_{kind}"
            else:
                name = "channels" if kind == "channels" and is_in else "width"
                name = (
                    "hidden"
                    if name in taken or (not is_only and kind == "features" and not is_in)
                    else name
                )
        name = target.words.get(name, name)
        each.name = unique(f"{name}_" if name in TAKEN else name, taken)
        taken.append(each.name)
