"""What a rule needs to know about its stage, as the functions that Snakemake calls."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosstrain.bundle import ENTRY
from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.planning import Plan
from crosstrain.pipeline.resources import threads_of
from crosstrain.pipeline.tasks import Task, log_pattern

Wildcards = Any
_PREVIEW_KEY = "again{}"


def declared_stamp(task: Task) -> str:
    """A dry run deletes nothing, so it asks for an outdated stamp under a name that is absent."""
    stamp = str(task.job.stamp)
    if task.is_pending and task.job.stamp.exists():
        return stamp.replace(task.key, _PREVIEW_KEY.format(task.key))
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

    def task(self, wildcards: Wildcards) -> Task:
        key = wildcards.key.removeprefix(_PREVIEW_KEY.format(""))
        stamp = Path(self.stamp.format(**dict(wildcards.items()) | {"key": key}))
        if stamp not in self.plan.tasks:
            raise CrosstrainError(
                f"{stamp}: the study has no such job now; if it was edited meanwhile, run it again"
            )
        return self.plan.tasks[stamp]

    def inputs(self, wildcards: Wildcards) -> list[str]:
        return [declared_stamp(task) for task in self.task(wildcards).waits_for]

    def command(self, wildcards: Wildcards) -> str:
        task = self.task(wildcards)
        # TFDS is imported by the job itself. The frameworks are imported by its workers.
        in_tfds = task.environment.name == "tfds"
        start = task.environment.command if in_tfds else [sys.executable, "-P", str(ENTRY)]
        return shlex.join([*start, "stage", str(task.job_file)])

    def threads(self, wildcards: Wildcards) -> int:
        return threads_of(self.task(wildcards))

    def priority(self, wildcards: Wildcards) -> int:
        """Below the 0 of the rules that have none, so all checks pass before anything is timed."""
        return -self.task(wildcards).turn

    def image(self, wildcards: Wildcards) -> str | None:
        return None
