"""The Spark application. It imports nothing of crosstrain, since it runs in Spark's own Python."""

import json
import os
import subprocess
import sys
from typing import Any


def main(task: Any) -> None:
    from pyspark import BarrierTaskContext, SparkContext

    def run_worker(_: object) -> Any:
        context = BarrierTaskContext.get()
        variables = {**os.environ, **task["variables"]}
        variables.pop("PYTHONPATH", None)
        if gpus := context.resources().get("gpu"):
            chosen = ",".join(gpus.addresses)
            variables.update(CUDA_VISIBLE_DEVICES=chosen, APPTAINERENV_CUDA_VISIBLE_DEVICES=chosen)
        command = [*task["command"], f"--rank={context.partitionId()}"]
        done = subprocess.run(command, cwd=task["cwd"], env=variables, capture_output=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace")[-2000:]
            raise RuntimeError(f"crosstrain ended with status {done.returncode}: {said}")
        return []

    with SparkContext() as spark:
        members = spark.parallelize(range(task["count"]), task["count"])
        members.barrier().mapPartitions(run_worker).collect()


if __name__ == "__main__":
    main(json.loads(bytes.fromhex(sys.argv[1])))
