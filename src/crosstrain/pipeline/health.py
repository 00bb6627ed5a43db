"""Plan the health stage of the shipped machine study."""

import json

from crosstrain.bundle import MACHINE_STUDIES
from crosstrain.errors import CrosstrainError
from crosstrain.files import key_of
from crosstrain.pipeline.keyed import KeyedStudy
from crosstrain.timing.health import HealthJob
from crosstrain.timing.stress import StressJob, Workload


def plan_health(study: KeyedStudy) -> tuple[str, HealthJob]:
    stored = json.loads((MACHINE_STUDIES / "answers.json").read_bytes())["losses"]
    workloads, answers = [], {}
    for name, keyed in study.experiments.items():
        if keyed.keys.job not in stored:
            raise CrosstrainError(
                f"{study.loaded.file}: benchmark: {name} is none of the fixed workloads, so its "
                "score would match no other machine's; for workloads of your own, leave the key out"
            )
        workloads.append(Workload(config=keyed.config, data=keyed.data, graph=keyed.graph))
        answers[name] = stored[keyed.keys.job]
    frameworks = study.loaded.study.frameworks
    members = tuple(
        StressJob(**dict(workloads[0]), framework=framework, seed=0, workloads=tuple(workloads))
        for framework in frameworks
    )
    versions = [(each.name, study.versions[each.name]) for each in frameworks]
    key = key_of([keyed.keys.result for keyed in study.experiments.values()], versions)
    return key, HealthJob(members=members, answers=answers, record=study.results.health)
