"""`launcher: slurm`: one task for each rank, in the job that this process is in, or a new one."""

import hashlib
import os
import re
import shlex
import shutil

from crosstrain import workspace
from crosstrain.errors import CrosstrainError
from crosstrain.files import replacing
from crosstrain.launch.job import WorkerJob
from crosstrain.launch.ranks import roles_of
from crosstrain.launch.remote import Launcher
from crosstrain.machine.gpus import GRANT_VARIABLES
from crosstrain.study.schema import ExperimentConfig

# A container is shown neither its task's number nor the GPUs that Slurm gave it on this node.
_PASS_ON = (
    'if [ "${NAME+set}" ]; then export APPTAINERENV_NAME="$NAME"; else unset APPTAINERENV_NAME; fi'
)
_TASK = "; ".join(
    [*(_PASS_ON.replace("NAME", n) for n in GRANT_VARIABLES), 'exec "$@" --rank="$SLURM_PROCID"']
)
_TASK_ENDED = re.compile(r"^srun: error: \S+ tasks? (?P<rank>\d+)\S* (?P<how>.+)")


def require_allocation(config: ExperimentConfig) -> None:
    if not (os.environ.get("SLURM_JOB_ID") and shutil.which("srun")):
        raise CrosstrainError(
            f"{config.place}.distribute.launcher: slurm, but this is no Slurm job; run the study "
            "with `--profile slurm`, or inside `salloc` or `sbatch`"
        )


def forget_own_gpus() -> None:
    """Jobs inherit the submitting host's variables, and would take its GPUs for a grant."""
    for name in set(GRANT_VARIABLES) - {"SLURM_JOB_ID"}:
        os.environ.pop(name, None)


def keep_configuration() -> None:
    """Snakemake's job step drops SLURM_CONF, so a wrapper first on PATH gives it back to srun."""
    file, srun = os.environ.get("SLURM_CONF"), shutil.which("srun")
    if file and srun:
        script = f'#!/bin/sh\nSLURM_CONF={shlex.quote(file)} exec {shlex.quote(srun)} "$@"\n'
        folder = workspace.WORKSPACE.absolute() / hashlib.sha256(script.encode()).hexdigest()[:12]
        if not (folder / "srun").exists():
            with replacing(folder / "srun") as draft:
                draft.write_text(script, encoding="utf-8")
                draft.chmod(0o755)
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


def launcher(job: WorkerJob, granted: int) -> Launcher:
    if not shutil.which("srun"):
        raise CrosstrainError("the slurm launcher needs `srun` on PATH, as a login node has it")
    of_task = int(os.environ.get("SLURM_CPUS_PER_TASK", granted))
    threads = min(job.config.experiment.execution.thread_limit or of_task, of_task)
    options = [f"--ntasks={len(roles_of(job))}", f"--cpus-per-task={threads}"]
    # Round the nodes, so that each has its share of the workers, who alone take GPUs.
    options += ["--distribution=cyclic"]
    options += ["--kill-on-bad-exit", "--label", "--mpi=none", "--export=ALL"]
    return Launcher(
        "srun",
        lambda each: ["srun", *options, "sh", "-c", _TASK, "sh", *each],
        threads,
        _TASK_ENDED,
    )
