"""Plan the health stage of the shipped machine study."""

import json
from typing import TYPE_CHECKING

from crosstrain.bundle import MACHINE_STUDIES
from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.keys import key_of
from crosstrain.stages.health import HealthJob
from crosstrain.stages.stress import StressJob, Workload

if TYPE_CHECKING:
    from crosstrain.pipeline.plan import Plan


def plan_health(plan: "Plan") -> tuple[str, HealthJob]:
    stored = json.loads((MACHINE_STUDIES / "answers.json").read_bytes())["losses"]
    workloads, answers = [], {}
    for name, keyed in plan.experiments.items():
        if keyed.keys.job not in stored:
            raise CrosstrainError(
                f"{plan.loaded.file}: benchmark: {name} is none of the fixed workloads, so its "
                "score would match no other machine's; for workloads of your own, leave the key out"
            )
        files = {
            "data": plan.results.data(keyed.keys.data),
            "graph": plan.results.graph(keyed.keys.model),
        }
        workloads.append(Workload(setup=keyed.setup, **files))
        answers[name] = stored[keyed.keys.job]
    members = tuple(
        StressJob(**dict(workloads[0]), framework=framework, seed=0, workloads=tuple(workloads))
        for framework in plan.study.frameworks
    )
    versions = [(each.name, plan.sources.version(each)) for each in plan.study.frameworks]
    key = key_of([keyed.keys.result for keyed in plan.experiments.values()], versions)
    return key, HealthJob(members=members, answers=answers, record=plan.results.health)
