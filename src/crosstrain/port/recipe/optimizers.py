"""A run's optimizer groups, in terms of a port's tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

from crosstrain.port.recipe import constructors
from crosstrain.port.recipe.fields import unused_name
from crosstrain.port.recipe.patterns import patterns_for
from crosstrain.port.recipe.rates import rate_statements
from crosstrain.port.recipe.recipe import Recipe
from crosstrain.study.optimizers import Optimizer
from crosstrain.training.specs import optimizer_groups


@dataclass(frozen=True)
class Group:
    name: str
    optimizer: Optimizer
    tensors: tuple[str, ...]
    rate: str | None
    """The name of the function that gives its learning rate, if that has a schedule."""


class Optimizers:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._target = recipe, recipe.summary.target
        run, sources = recipe.run, recipe.summary.tensors
        own = optimizer_groups(run.config, run.graph)
        places = {name: place for place, group in enumerate(own) for name in group.tensors}
        owners = {name: [places[s] for s in made if s in places] for name, made in sources.items()}
        self.straddling = [name for name, found in owners.items() if len(set(found)) > 1]
        """The port's tensors whose parts the run trained with different optimizers."""
        self.groups: list[Group] = []
        for place, (group, (name, rate)) in enumerate(zip(own, self._names(), strict=True)):
            if tensors := tuple(n for n, found in owners.items() if found[:1] == [place]):
                name = unused_name(name, [each.name for each in self.groups])
                self.groups.append(Group(name, group.optimizer, tensors, rate))

    @property
    def is_grouped(self) -> bool:
        return len(self.groups) > 1

    @property
    def is_single(self) -> bool:
        """Whether one optimizer serves. PyTorch's takes groups that differ in weight decay."""
        alike = {g.optimizer.model_dump_json(exclude={"weight_decay"}) for g in self.groups}
        return not self.is_grouped or (self._target == "torch" and len(alike) == 1)

    @property
    def patterns(self) -> dict[str, list[str]]:
        """Each group's patterns, where the first match wins. The first group takes the rest."""
        rest, *others = self.groups
        found = {}
        for place, group in enumerate(others):
            later = [name for each in (rest, *others[place + 1 :]) for name in each.tensors]
            found[group.name] = patterns_for(group.tensors, later)
        return found | {rest.name: ["*"]}

    @property
    def rates(self) -> dict[str, list[str]]:
        """The body of each function that gives a learning rate."""
        schedule, is_traced = self._recipe.schedule, self._target == "flax"
        return {
            group.rate: rate_statements(group.optimizer, schedule, is_traced=is_traced)
            for group in self.groups
            if group.rate
        }

    @property
    def scheduled(self) -> dict[str, str]:
        """The function that gives each scheduled optimizer's rate, by that one's expression."""
        return {
            "optimizer" if self.is_single else f"optimizers[{group.name!r}]": group.rate
            for group in self.groups
            if group.rate
        }

    @property
    def classes(self) -> set[str]:
        """The names of what is called to make the optimizers."""
        return {self._made(group).partition("(")[0] for group in self.groups}

    @property
    def construction(self) -> str:
        """An expression for the optimizer, or else for a mapping with each group's."""
        first, clip_norm = self.groups[0], self._recipe.experiment.optimizer.clip_norm
        several = "{" + ", ".join(f"{g.name!r}: {self._made(g)}" for g in self.groups) + "}"
        if self._target == "flax":
            links = [f"optax.partition({several}, labels)"] if self.is_grouped else _links(first)
            return _chain(
                [f"optax.clip_by_global_norm({clip_norm})", *links] if clip_norm else links
            )
        if not self.is_grouped:
            return self._made(first)
        if not self.is_single:
            return several
        decays = ((g.name, getattr(g.optimizer, "weight_decay", 0.0)) for g in self.groups[1:])
        others = (f"{{'params': groups[{name!r}], 'weight_decay': {x}}}" for name, x in decays)
        listed = ", ".join([f"{{'params': groups[{first.name!r}]}}", *others])
        return constructors.for_torch(first.optimizer, f"[{listed}]")

    def _made(self, group: Group) -> str:
        parameters = f"groups[{group.name!r}]" if self.is_grouped else "model.parameters()"
        match self._target:
            case "torch":
                return constructors.for_torch(group.optimizer, parameters)
            case "paddle":
                return constructors.for_paddle(group.optimizer, parameters)
            case "keras":
                return constructors.for_keras(group.optimizer)
            case _:
                return _chain(_links(group))

    def _names(self) -> Iterator[tuple[str, str | None]]:
        """Name each of the run's groups, and the function that gives its rate."""
        main = self._recipe.experiment.optimizer
        for number, (name, optimizer) in enumerate([("default", main), *main.groups.items()]):
            function = f"group{number}_learning_rate" if number else "learning_rate"
            rate = function if optimizer.schedule else None
            yield name, rate
            if getattr(optimizer, "weight_decay_on", "all") != "all":
                yield f"{name}, no decay" if number else "no decay", rate


def _links(group: Group) -> list[str]:
    return constructors.for_optax(group.optimizer, group.rate or repr(group.optimizer.lr))


def _chain(links: list[str]) -> str:
    return links[0] if len(links) == 1 else f"optax.chain({', '.join(links)})"
