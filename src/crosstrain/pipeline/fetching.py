"""Put all that a study takes from the network into the cache."""

import sys

from crosstrain import workspace
from crosstrain.environments.images import Image
from crosstrain.environments.interpreter import Interpreter
from crosstrain.environments.virtual import Environment, announce
from crosstrain.launch.job import LoneJob
from crosstrain.pipeline import notices
from crosstrain.pipeline.commands import run_here
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import environments_of
from crosstrain.study.loading import LoadedStudy


def fetch(loaded: LoadedStudy, in_containers: bool, for_gpus: bool) -> None:
    """What finished runs needed is fetched too, since `--fresh` or a new seed needs it again."""
    workspace.create_workspace()
    deployment = Deployment(
        "remote" if for_gpus else "local", uses_apptainer=in_containers, gives_gpus=for_gpus
    )
    with notices.hinting_at_folder(loaded):
        plan = Plan(loaded, "", deployment)
    plan.sources.packages.save()
    downloads = [each for each in plan.of_stage("download") if each.is_pending]
    wanted = environments_of(plan.jobs.values())
    # Downloads run on this host, and trackers and Spark beside the containers.
    on_host = [each.environment for each in downloads if each.environment.name != "workflow"]
    if plan.study.tracking.tensorboard or plan.study.tracking.wandb:
        on_host.append(Environment.bundled("tracking"))
    if any(config.experiment.distribute.spark for config in loaded.configs):
        on_host.append(Environment.bundled("spark"))
    on_host += [] if in_containers else wanted
    announce(on_host)
    for environment in on_host:
        environment.build()
    for environment in wanted if in_containers else ():
        Image(environment).make_sif()
    for job in (each for planned in plan.jobs.values() for each in planned.spec.job.worker_jobs):
        if job.framework.python:
            Interpreter(job.framework.backend, job.framework.python).build()
    for planned in plan.of_stage("prepare"):
        if isinstance(called := planned.spec.job, LoneJob) and called.python:
            called.environment.build()
    for planned in downloads:
        if not run_here(planned.job_file, planned.spec.job):
            sys.exit(1)
