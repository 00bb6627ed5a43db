"""`launcher: spark`: one barrier task for each rank."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from crosstrain.backends.loopback import LOOPBACK
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.files import cache_root
from crosstrain.launch.job import WorkerJob
from crosstrain.launch.ranks import WORKER_MEMORY_MB, roles_of
from crosstrain.launch.remote import Launcher

_DRIVER = Path(__file__).with_name("spark_driver.py")
_FIND_GPUS = Path(__file__).with_name("spark_gpus.sh")
_PASSED_ON = ("CROSSTRAIN_", "APPTAINER", "SINGULARITY")
_TASK_ENDED = re.compile(r"the agent of rank (?P<rank>\d+) (?P<how>ended with status -?\d+)")


def launcher(job: WorkerJob) -> Launcher:
    experiment, count = job.config.experiment, len(roles_of(job))
    spark, place = experiment.distribute.spark, f"{job.config.place}.distribute.spark"
    assert spark
    given = {name: str(v).lower() if isinstance(v, bool) else v for name, v in spark.conf.items()}
    cpus = given.get("spark.task.cpus", str(experiment.execution.thread_limit or 1))
    if not cpus.isdecimal() or not int(cpus):
        raise CrosstrainError(f'{place}.conf: spark.task.cpus is "{cpus}", and must be a count')
    submit, python, variables = _find_spark(place)
    conf = {
        "spark.app.name": f"crosstrain {job.config.name}",
        "spark.pyspark.python": python,
        "spark.log.level": "WARN",
        "spark.task.cpus": cpus,
        "spark.executor.cores": cpus,
        "spark.executor.instances": str(count),
        "spark.cores.max": str(count * int(given.get("spark.executor.cores", cpus))),
        # Barrier mode does not work with it.
        "spark.dynamicAllocation.enabled": "false",
        # Retries are Snakemake's, which resume from a checkpoint with a new process group.
        "spark.stage.maxConsecutiveAttempts": "1",
        "spark.yarn.maxAppAttempts": "1",
        # Five minutes for the executors to arrive.
        "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "2s",
        "spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures": "150",
    }
    on_one_machine = spark.master.startswith("local")
    if on_one_machine:
        variables |= {"SPARK_LOCAL_IP": LOOPBACK, "SPARK_LOCAL_HOSTNAME": LOOPBACK}
        conf["spark.ui.enabled"] = "false"
    options = ["--master", spark.master, "--deploy-mode", spark.deploy_mode]
    for name, value in (conf | _resources(job) | given).items():
        options += ["--conf", f"{name}={value}"]
    passed = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    passed["CROSSTRAIN_CACHE"] = str(cache_root())
    if not on_one_machine:
        # An executor sees its node's GPUs, but may use only those that the driver then names.
        passed |= dict.fromkeys(("CUDA_VISIBLE_DEVICES", "APPTAINERENV_CUDA_VISIBLE_DEVICES"), "")

    def command(each: list[str]) -> list[str]:
        request = {"command": each, "count": count, "cwd": str(Path.cwd()), "variables": passed}
        # In hexadecimal, since YARN takes `}}` in an argument for a variable's end.
        return [submit, *options, str(_DRIVER), json.dumps(request).encode().hex()]

    threads = min(experiment.execution.thread_limit or int(cpus), int(cpus))
    return Launcher("spark-submit", command, threads, _TASK_ENDED, variables, on_one_machine)


def _resources(job: WorkerJob) -> dict[str, str]:
    """The worker is no part of the executor's heap, and YARN kills a container that outgrows it."""
    execution = job.config.experiment.execution
    memory = execution.resources.get("mem_mb") or execution.resources.get("mem", WORKER_MEMORY_MB)
    size = str(memory).lower().replace(" ", "").replace("i", "")
    conf = {"spark.executor.memoryOverhead": f"{size}m" if size.isdecimal() else size}
    if execution.device == "gpu" or (execution.device == "auto" and execution.resources.get("gpu")):
        conf["spark.executor.resource.gpu.amount"] = conf["spark.task.resource.gpu.amount"] = "1"
        conf["spark.executor.resource.gpu.discoveryScript"] = str(_FIND_GPUS)
    return conf


def _find_spark(place: str) -> tuple[str, str, dict[str, str]]:
    """Prefer a cluster's own Spark, since a master accepts only its own version."""
    if home := os.environ.get("SPARK_HOME"):
        submit = Path(home) / "bin" / "spark-submit"
        if not submit.exists():
            raise CrosstrainError(f"{place}: SPARK_HOME is {home}, which has no bin/spark-submit")
        return str(submit), os.environ.get("PYSPARK_PYTHON", sys.executable), {}
    if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
        raise CrosstrainError(f"{place}: Spark needs Java 17 or later, on PATH or at JAVA_HOME")
    environment = Environment.bundled("spark")
    environment.build()
    (package,) = environment.folder.glob("lib/python*/site-packages/pyspark")
    variables = {"SPARK_HOME": str(package), "SPARK_SCALA_VERSION": "2.13"}
    return str(package / "bin" / "spark-submit"), str(environment.python), variables
