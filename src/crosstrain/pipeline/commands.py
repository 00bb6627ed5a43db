"""How a rule starts crosstrain: on the host, under Apptainer, or in a pod."""

import json
import os
import shlex
import subprocess
import sys
import uuid
from functools import cache
from pathlib import Path

from crosstrain import workspace
from crosstrain.bundle import OWN_COMMAND
from crosstrain.environments import apptainer
from crosstrain.environments.images import Image
from crosstrain.files import cache_root
from crosstrain.launch.group import CONTAINERS_VARIABLE, member_name
from crosstrain.launch.job import THREAD_VARIABLES, Job, SharedJob, WorkerJob
from crosstrain.launch.ranks import launcher_of
from crosstrain.launch.remote import COMMAND_VARIABLE
from crosstrain.machine.description import COMMIT_VARIABLE, IMAGE_VARIABLE, working_commit
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.planned import PlannedJob, uses_interpreter
from crosstrain.pipeline.resources import gpus_of
from crosstrain.pipeline.staleness import FILLING_THE_CACHE
from crosstrain.stages.download import DownloadJob
from crosstrain.stages.environment import EnvironmentJob

image_of = cache(Image)


def container_of(planned: PlannedJob, deployment: Deployment) -> str | None:
    """None only for the jobs that make the others' software, or start workers elsewhere."""
    if isinstance(planned.spec.job, EnvironmentJob) or uses_interpreter(planned.spec.job):
        return None
    image = image_of(planned.environment)
    if not deployment.uses_apptainer:
        return f"docker://{image.reference}" if deployment.uses_pods else f"docker://{image.tag}"
    if not deployment.leads:
        for each in (planned.environment, *filter(None, planned.member_environments)):
            image_of(each).make_sif()
    return None if _launches_workers(planned) else str(_link_to(image.sif))


def command_of(planned: PlannedJob, deployment: Deployment, threads: int) -> list[str]:
    """Give the words that stand for `crosstrain` in a job's command."""
    job = planned.spec.job
    if stays_on_host(job, deployment):
        return _on_host(job)
    variables = dict.fromkeys(THREAD_VARIABLES, str(threads)) | {
        # Snakemake makes the working directory the home, which the frameworks would litter.
        "HOME": str(cache_root() / "home"),
        "CROSSTRAIN_CACHE": str(cache_root()),
        COMMIT_VARIABLE: working_commit() or "",
    }
    if deployment.uses_pods:
        variables[IMAGE_VARIABLE] = image_of(planned.environment).pushed_digest or ""
        if not gpus_of(planned, deployment):
            # The CUDA base lets a pod see its node's GPUs, even those given to other pods.
            variables["CUDA_VISIBLE_DEVICES"] = ""
    settings = [f"{name}={value}" for name, value in variables.items()]
    if isinstance(job, SharedJob) and not deployment.uses_pods:
        containers = {
            member_name(member): (
                [*apptainer.entering(image_of(each).sif), "env", *settings],
                each.command_in_image,
            )
            for member, each in zip(job.members, planned.member_environments, strict=True)
            if each
        }
        return ["env", f"{CONTAINERS_VARIABLE}={json.dumps(containers)}", *_on_host(job)]
    inside = ["env", *settings, *planned.environment.command_in_image]
    if deployment.uses_pods or not _launches_workers(planned):
        return inside
    # srun and spark-submit are the host's, so only the agents go into containers.
    agent = shlex.join([*apptainer.entering(image_of(planned.environment).sif), *inside])
    return ["env", f"{COMMAND_VARIABLE}={agent}", *_on_host(job)]


def _on_host(job: Job) -> list[str]:
    # A download imports TFDS or timm itself. The frameworks are imported by a job's workers.
    own = job.environment if isinstance(job, DownloadJob) else None
    return [*(own.command if own else OWN_COMMAND)]


def host_command(job_file: Path, job: Job) -> list[str]:
    return [*_on_host(job), "stage", str(job_file)]


def run_here(job_file: Path, job: Job) -> bool:
    """Run a job without Snakemake, and say whether it succeeded."""
    command = [*host_command(job_file, job), "--threads", str(os.cpu_count() or 1)]
    return not subprocess.run(command, stdout=sys.stderr, check=False).returncode


def _launches_workers(planned: PlannedJob) -> bool:
    job = planned.spec.job
    return isinstance(job, SharedJob) or (
        isinstance(job, WorkerJob) and launcher_of(job) != "local"
    )


def stays_on_host(job: Job, deployment: Deployment) -> bool:
    if deployment.uses_pods:
        return job.stage in FILLING_THE_CACHE
    return job.stage == "environment" or uses_interpreter(job) or not deployment.uses_apptainer


@cache
def _link_to(sif: Path) -> Path:
    """Snakemake takes no image with a space in its path, and the cache's may have one."""
    link = workspace.WORKSPACE / "images" / sif.name
    if not link.is_symlink() or link.readlink() != sif:
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_name(uuid.uuid4().hex)
        draft.symlink_to(sif)
        draft.replace(link)
    return link
