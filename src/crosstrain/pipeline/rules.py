"""What a rule needs to know about its stage, as the functions that Snakemake calls."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.commands import command_of, container_of
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import PlannedJob, log_pattern
from crosstrain.pipeline.resources import (
    Value,
    memory_of,
    resource_names,
    resource_of,
    runtime_of,
    threads_of,
)
from crosstrain.pipeline.snakemake import as_resources

Wildcards = Any
_PREVIEW_KEY = "again{}"


def declared_stamp(planned: PlannedJob) -> str:
    """A dry run deletes nothing, so it asks for an outdated stamp under a name that is absent."""
    stamp = str(planned.spec.stamp)
    if planned.is_pending and planned.spec.stamp.exists():
        return stamp.replace(planned.key, _PREVIEW_KEY.format(planned.key))
    return stamp


@dataclass(frozen=True)
class Stage:
    plan: Plan
    name: str

    @property
    def stamp(self) -> str:
        return self.plan.patterns[self.name]

    @property
    def log(self) -> str:
        return log_pattern(self.plan.results, self.name)

    def planned(self, wildcards: Wildcards) -> PlannedJob:
        key = wildcards.key.removeprefix(_PREVIEW_KEY.format(""))
        stamp = Path(self.stamp.format(**dict(wildcards.items()) | {"key": key}))
        if stamp not in self.plan.jobs:
            raise CrosstrainError(
                f"{stamp}: the study has no such job now; if it was edited meanwhile, run it again"
            )
        return self.plan.jobs[stamp]

    def inputs(self, wildcards: Wildcards) -> list[str]:
        # A cluster job was started once its inputs were there, and its node may see others.
        awaited = self.planned(wildcards).waits_for if self.plan.deployment.leads else []
        return [declared_stamp(planned) for planned in awaited]

    def command(self, wildcards: Wildcards, threads: int) -> str:
        return shlex.join(command_of(self.planned(wildcards), self.plan.deployment, threads))

    def threads(self, wildcards: Wildcards) -> int:
        return threads_of(self.planned(wildcards), self.plan.deployment)

    def memory(self, wildcards: Wildcards, attempt: int) -> int:
        return memory_of(self.planned(wildcards), self.plan.deployment, attempt)

    def runtime(self, wildcards: Wildcards) -> int:
        return runtime_of(self.planned(wildcards))

    def priority(self, wildcards: Wildcards) -> int:
        """Below the 0 of the rules that have none, so all checks pass before anything is timed."""
        return -self.planned(wildcards).turn

    def image(self, wildcards: Wildcards) -> str | None:
        return container_of(self.planned(wildcards), self.plan.deployment)


def apply_study_resources(workflow: Any, plan: Plan) -> None:
    """Add GPUs and `execution.resources` to the rules, once they are all defined.

    A `resources:` block cannot do this: a site's set-resources would beat it, and where one
    experiment sets a resource, it would take the site's default away from the others.
    """
    _time_where_it_trains(workflow)
    names = resource_names(plan.loaded.configs)
    for rule in workflow.rules:
        if rule.name in plan.patterns:
            stage = Stage(plan, rule.name)
            of_site = {name: rule.resources.get(name) for name in names}
            chosen = {name: _resource(stage, name, of_site) for name in names}
            rule.resources.update(as_resources(chosen))


def _time_where_it_trains(workflow: Any) -> None:
    """What a site sets for `train`, such as a partition with GPUs, holds for `timing` too."""
    given = workflow.resource_settings.overwrite_resources
    train, timing = map(workflow.get_rule, ("train", "timing"))
    for name in set(given.get("train", ())).difference(given.get("timing", ())):
        timing.resources[name] = train.resources[name]


def _resource(stage: Stage, name: str, of_site: dict[str, Any]) -> Callable[..., Value]:
    def choose(
        wildcards: Wildcards, input: Any, attempt: int, threads: int, async_run: Any
    ) -> Value:
        known = {"input": input, "attempt": attempt, "threads": threads, "rulename": stage.name}

        def given(wanted: str) -> Value:
            if (resource := of_site[wanted]) is None:
                return None
            value: Value = resource.evaluate(wildcards, async_run=async_run, **known).value
            return value

        return resource_of(stage.planned(wildcards), stage.plan.deployment, name, given)

    return choose
