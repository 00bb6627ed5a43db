"""What PyTorch and Paddle share: channels come first, and the model starts its layers' tensors."""

import ast
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

from crosstrain.port.passes.layers import RECURRENT_ROLES
from crosstrain.port.program import Op, Unwritable
from crosstrain.port.starts import ONES, ZEROS, Start, Tensor
from crosstrain.port.syntax import code, literal, statements
from crosstrain.port.targets.target import Named, Target, fans_of, one_or_each, over_steps, selector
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
        start = Start("uniform", 0.0, (3 * width) ** -0.5)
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
        own = {name: x for name, x in tensors.items() if x.layer_type}
        kinds, by_type, by_name = defaultdict(set), defaultdict(list), defaultdict(list)
        for name, x in own.items():
            kinds[x.layer_type, name.rpartition(".")[2]].add(x.start)
        for name, x in own.items():
            kind = x.layer_type, name.rpartition(".")[2]
            if x.start == x.default:
                continue
            # A layer that has no bias holds None in its place.
            has_all = kind[1] != "bias" or self._count(own, *kind) == self._count(
                own, kind[0], "weight"
            )
            if (
                len(kinds[kind]) == 1
                and has_all
                and x.start.kind != "values"
                and self._count(own, *kind) > 1
            ):
                by_type[x.layer_type].append((kind[1], x))
            else:
                by_name[ast.dump(ast.Module(self.starting(x, code("tensor")), []))].append(name)
        return [*self._by_type(by_type), *self._by_name(tensors, list(by_name.values()))]

    def _count(self, tensors: Named, layer_type: str, role: str) -> int:
        return sum(
            x.layer_type == layer_type and n.endswith(f".{role}") for n, x in tensors.items()
        )

    def _by_type(self, found: dict[str, list[tuple[str, Tensor]]]) -> list[ast.stmt]:
        bodies = defaultdict[str, list[str]](list)
        made = {}
        for kind, roles in found.items():
            body = [
                e
                for role, x in dict(roles).items()
                for e in self.starting(x, code(f"layer.{role}"))
            ]
            made[key := ast.dump(ast.Module(body, []))] = body
            bodies[key].append(kind)
        tests: list[ast.stmt] = []
        for key, kinds in reversed(bodies.items()):
            tests = [ast.If(code(f"isinstance(layer, {' | '.join(kinds)})"), made[key], tests)]
        return [ast.For(code("layer"), code(self.each_layer), tests, [])] if tests else []

    def _by_name(self, tensors: Named, groups: list[list[str]]) -> list[ast.stmt]:
        names, tests = list(tensors), list[ast.stmt]()
        for group in groups:
            body = self.starting(tensors[group[0]], code("tensor"))
            tests.append(ast.If(selector(group, names), body, []))
        frozen = [name for name, x in tensors.items() if x.is_frozen and x.layer_type]
        if frozen:
            parameters = [name for name, x in tensors.items() if not x.is_statistic]
            tests.append(ast.If(selector(frozen, parameters), statements(self.freezing), []))
        tests += self.regularising(tensors)
        has_statistics = any(tensors[name].is_statistic for group in groups for name in group)
        listing = "self.state_dict().items()" if has_statistics else "self.named_parameters()"
        if has_statistics and self.name == "torch":
            listing = "self.state_dict(keep_vars=True).items()"
        return [ast.For(code("name, tensor"), code(listing), tests, [])] if tests else []

    def regularising(self, tensors: Named) -> list[ast.stmt]:
        return []


def even(padding: Any) -> Any:
    return one_or_each([before for before, _ in padding])


def reversed_pads(pads: Any) -> tuple[Any, ...]:
    """PyTorch and Paddle list the last axis's widths first."""
    widths = [width for pair in reversed(pads) for width in pair]
    while len(widths) > 2 and widths[-2:] == [0, 0]:
        del widths[-2:]
    return tuple(widths)


def resize_options(op: Op) -> dict[str, Any]:
    mode = op["kind"].removesuffix("-aligned")
    own = {"mode": literal(mode), "aligned": literal(op["kind"] != mode)}
    return own | {"factor": one_or_each(op["factors"]) if "factors" in op.args else None}
