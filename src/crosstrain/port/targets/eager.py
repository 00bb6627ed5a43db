"""What PyTorch and Paddle share: channels come first, and the model starts its layers' tensors."""

import ast
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from crosstrain.port.passes.layers import RECURRENT_ROLES
from crosstrain.port.program import Op, Unwritable, Value, leaves
from crosstrain.port.starts import ONES, ZEROS, Start, Tensor
from crosstrain.port.syntax import literal
from crosstrain.port.targets.starting import starting_statements
from crosstrain.port.targets.target import (
    Form,
    Named,
    Target,
    fans_of,
    flattens,
    made,
    map_rank,
    one_or_each,
    over_steps,
    reshaped,
    unflattens,
)
from crosstrain.port.weights import Stored, filled

_RECURRENT = dict(
    zip(RECURRENT_ROLES, ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), strict=True)
)


class Eager(Target):
    channels_last = False
    rounds_up = stacks_states = True
    forward, is_training, identity = "forward", "self.training", "nn.Identity()"
    sequence_form = "nn.Sequential(*items)"
    statistics: ClassVar[tuple[str, str]]
    each_layer: ClassVar[str]
    freezing: ClassVar[str]

    @abstractmethod
    def default(self, op: Op, role: str) -> Start | None: ...

    @abstractmethod
    def starting(self, tensor: Tensor, place: ast.expr) -> list[ast.stmt]:
        """Write the statements that give a tensor its start."""

    def transposes(self, op: Op, pads: Any, spans: Sequence[int]) -> bool:
        pairs = zip(pads, op["strides"], strict=True)
        return all(
            isinstance(a - b, int) and a >= 0 and 0 <= a - b < step for (a, b), step in pairs
        )

    def tensors(self, op: Op) -> dict[str, Tensor]:
        weights: dict[str, Stored] = dict(op["layer"].weights)
        if op.name == "recurrent":
            return self._recurrent_tensors(op, weights)
        if op.name.endswith("norm"):
            return self._norm_tensors(op, weights)
        weight, is_matrix = weights["weight"], op.name in ("linear", "embedding")
        if op.name == "prelu":
            return {self.slope: Tensor(weight, Start("constant", 0.25))}
        own = weight.transposed(*self.matrix_order(op.name)) if is_matrix else weight
        is_turned = is_matrix and self.matrix_order("linear") == (1, 0)
        fans = fans_of(own.shape, *((0, 1) if is_turned else (1, 0)))
        found = {"weight": own} | {role: x for role, x in weights.items() if role == "bias"}
        return {role: Tensor(x, self.default(op, role), fans) for role, x in found.items()}

    slope: ClassVar[str] = "weight"

    def _norm_tensors(self, op: Op, weights: dict[str, Stored]) -> dict[str, Tensor]:
        some = next((weights[role] for role in ("weight", "bias") if role in weights), None)
        found = {}
        for role, start in (("weight", ONES), ("bias", ZEROS)):
            if role in weights or (some and self.needs(op, role)):
                assert some
                found[role] = Tensor(weights.get(role) or filled(start.mean, *some.shape), start)
        for role, name, start in zip(
            ("mean", "variance"), self.statistics, (ZEROS, ONES), strict=True
        ):
            if role in weights:
                found[name] = Tensor(weights[role], start, is_statistic=True)
        return found

    def needs(self, op: Op, role: str) -> bool:
        """Say whether a norm with a scale or a bias must have this one too."""
        return False

    def _recurrent_tensors(self, op: Op, weights: dict[str, Stored]) -> dict[str, Tensor]:
        if not op["reset_after"]:
            raise Unwritable(op, f"{self.title}'s GRU has nothing for `reset_after=False`")
        found, (rows, width) = {}, weights["recurrent_weight0"].shape
        start = recurrent_start(width)
        for side, suffix in enumerate(["_l0", "_l0_reverse"][: op["directions"]]):
            for role, name in _RECURRENT.items():
                own = weights.get(f"{role}{side}") or filled(0, rows)
                is_matrix = len(own.shape) > 1 and self.matrix_order("linear") == (0, 1)
                found[name + suffix] = Tensor(
                    own, start, fans_of(own.shape, 1, 0) if is_matrix else None
                )
        return found

    def call(self, op: Op) -> tuple[str, Any]:
        if op.name != "recurrent":
            return super().call(op)
        y, *state = op.outputs
        template = over_steps(op, "state" if op["state"] else "")
        return template, (y, tuple(state) if len(state) > 1 else state[0])

    def closing(self, tensors: Named) -> list[ast.stmt]:
        return starting_statements(tensors, self)

    def regularising(self, tensors: Named) -> list[ast.stmt]:
        return []


def recurrent_start(width: int) -> Start:
    return Start("uniform", 0.0, (3 * width) ** -0.5)


def is_instance_norm(op: Op) -> bool:
    return op.name == "group_norm" and op["groups"] == op["x"].shape[1] and 0 < map_rank(op) < 4


def even(padding: Any) -> Any:
    return one_or_each([before for before, _ in padding])


def last_first(pads: Any) -> tuple[Any, ...]:
    """PyTorch and Paddle list the last axis's widths first."""
    return tuple(width for pair in reversed(pads) for width in pair)


def reversed_pads(pads: Any) -> tuple[Any, ...]:
    """Leave out the leading axes that are not padded."""
    widths = list(last_first(pads))
    while len(widths) > 2 and widths[-2:] == [0, 0]:
        del widths[-2:]
    return tuple(widths)


def extreme(of_tensors: str, with_number: str) -> Form:
    return lambda op: of_tensors if isinstance(op["b"], Value) else with_number


def reshape(parts: str, shape: str) -> Form:
    """`parts` and `shape` are how `unflatten` and `reshape` take their lengths."""

    def form(op: Op) -> Any:
        if op["shape"] and (axis := flattens(op)):
            return made("x.flatten(axis)", op, axis=axis)
        if own := unflattens(op):
            return made(f"x.unflatten(-1, {parts})", op, x_parts=own)
        return reshaped(op, f"x.reshape({shape if op.output.rank else '[]'})", "x.squeeze(axes)")

    return form


def is_map_pad(op: Op) -> bool:
    """Say whether a padding layer can do what a pad does."""
    return 0 < map_rank(op) < 4 and not any(leaves(op["widths"][:2])) and not op["value"]


def pad_from_inside(op: Op, template: str) -> Any:
    """Both frameworks take a width for each side of each of a map's own axes, the last first."""
    name = {"edge": "replicate", "wrap": "circular"}.get(op["mode"], op["mode"])
    return made(template, op, padding=last_first(op["widths"][2:]), name=name)


def resize_options(op: Op) -> dict[str, Any]:
    mode = op["kind"].removesuffix("-aligned")
    own = {"mode": literal(mode), "aligned": literal(op["kind"] != mode)}
    return own | {"factor": one_or_each(op["factors"]) if "factors" in op.args else None}


def adaptive_pool(ending: str = "") -> Form:
    """With the ending of the layers' names, `d` or `D`, it is the layer. Otherwise the function."""

    def form(op: Op) -> Any:
        how, rank = "avg" if op["how"] == "mean" else "max", map_rank(op)
        layer = f"nn.Adaptive{how.title()}Pool{rank}{ending}(sizes)"
        return layer if ending else f"F.adaptive_{how}_pool{rank}d(x, sizes)"

    return form


def resize(start: str) -> Form:
    options = "size=sizes or None, scale_factor=factor or None, mode=mode"
    return lambda op: made(
        f"{start}{options}, align_corners=aligned or False)", op, **resize_options(op)
    )
