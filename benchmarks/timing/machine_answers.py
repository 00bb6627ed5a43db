"""Write config/machine/answers.json: the machine study's first losses, in float64.

It runs in PyTorch's environment, and a test holds the other frameworks to what it writes.
"""

import json
import subprocess
import tempfile
from pathlib import Path

from crosstrain.bundle import MACHINE_STUDIES, PACKAGE
from crosstrain.data.digests import Digests
from crosstrain.data.prepare import prepare
from crosstrain.environments.virtual import Environment
from crosstrain.pipeline.keys import Inputs, experiment_keys
from crosstrain.study.loading import load_study
from crosstrain.timing.stress import Workload
from crosstrain.training.specs import graph_of

COMPUTE = """
import json, sys
sys.path.insert(0, sys.argv[1])
from crosstrain.results.records import Placement
from crosstrain.timing.stress import KNOWN_BATCH, Training, Workload
how = Placement(device="cpu", threads=2), KNOWN_BATCH
exact = {"precision": "float64", "preset": "stock"}
print(json.dumps({
    key: Training("torch", Workload.model_validate_json(each), *how, **exact).losses()
    for key, each in json.load(sys.stdin).items()
}))
"""


def main() -> None:
    workloads, environment = {}, Environment.bundled("torch")
    environment.build()
    with tempfile.TemporaryDirectory() as scratch:
        for file in sorted(MACHINE_STUDIES.glob("*.yaml")):
            for config in load_study(file).configs:
                source = Digests(Path(scratch, "digests")).of_source(config.dataset)
                key = experiment_keys(config, Inputs(source=source)).job
                data, graph = Path(scratch, key), Path(scratch, f"{key}.json")
                graph_of(config, prepare(config.dataset, data)).write(graph)
                workload = Workload(config=config, data=data, graph=graph)
                workloads[key] = workload.model_dump_json(exclude_none=True)
        command = [environment.python, "-c", COMPUTE, PACKAGE.parent]
        losses = json.loads(
            subprocess.check_output(command, input=json.dumps(workloads), text=True)
        )
    stored = json.dumps({"format_version": 1, "losses": losses}, indent=1)
    (MACHINE_STUDIES / "answers.json").write_text(stored + "\n")


if __name__ == "__main__":
    main()
