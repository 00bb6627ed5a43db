"""The Spark application. It imports nothing of crosstrain, since it runs in Spark's own Python."""

import json
import os
import subprocess
import sys
from typing import Any


def main(request: Any) -> None:
    from pyspark import BarrierTaskContext, SparkContext

    def run_worker(_: object) -> Any:
        context = BarrierTaskContext.get()
        variables = {**os.environ, **request["variables"]}
        variables.pop("PYTHONPATH", None)
        if gpus := context.resources().get("gpu"):
            chosen = ",".join(gpus.addresses)
            variables.update(CUDA_VISIBLE_DEVICES=chosen, APPTAINERENV_CUDA_VISIBLE_DEVICES=chosen)
        command = [*request["command"], f"--rank={context.partitionId()}"]
        done = subprocess.run(command, cwd=request["cwd"], env=variables, capture_output=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace")[-2000:]
            agent = f"the agent of rank {context.partitionId()}"
            raise RuntimeError(f"{agent} ended with status {done.returncode}: {said}")
        return []

    with SparkContext() as spark:
        ranks = spark.parallelize(range(request["count"]), request["count"])
        ranks.barrier().mapPartitions(run_worker).collect()


if __name__ == "__main__":
    main(json.loads(bytes.fromhex(sys.argv[1])))
