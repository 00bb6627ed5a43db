"""How a job is started at a site: on the host, under Apptainer, or in a pod."""

import json
import os
import shlex
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from crosstrain import workspace
from crosstrain.bundle import OWN_COMMAND, PACKAGE, lock_file
from crosstrain.environments import apptainer
from crosstrain.environments.images import PINS, Image, registry
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import cache_root
from crosstrain.launch.job import SharedJob, WorkerJob, members_of
from crosstrain.launch.members import CONTAINERS_VARIABLE
from crosstrain.launch.ranks import launcher_of
from crosstrain.launch.remote import COMMAND_VARIABLE
from crosstrain.launch.specs import THREAD_VARIABLES
from crosstrain.machine.description import COMMIT_VARIABLE, IMAGE_VARIABLE, working_commit
from crosstrain.machine.gpus import refuse_unsuited_gpus, visible_gpus
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.deployment import Deployment
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import PlannedJob, uses_interpreter
from crosstrain.pipeline.resources import asked_by, gpus_of
from crosstrain.pipeline.snakemake import use_pod_executor
from crosstrain.pipeline.upstream import starting_files
from crosstrain.stages.download import DownloadJob
from crosstrain.stages.environment import EnvironmentJob
from crosstrain.study.datasets import TABLES

_image = cache(Image)


def prepare_deployment(plan: Plan, workflow: Any) -> None:
    deployment = plan.deployment
    with naming(plan.loaded.file):
        for config in plan.loaded.configs:
            asked_by(config)
        for job in (each for planned in plan.pending() for each in members_of(planned.spec.job)):
            if deployment.uses_pods and uses_interpreter(job):
                raise CrosstrainError(
                    "frameworks: a pod runs crosstrain's own image, which has no interpreter of "
                    "yours; on Kubernetes, give a `lock` in place of `python`"
                )
            # Here it comes before the download of the GPU's environment.
            if deployment.is_local and deployment.asks_for_gpu(job.config):
                refuse_unsuited_gpus(job.config, job.framework)
    _image(Environment.bundled("workflow")).tag  # noqa: B018 (refuses a bad setting at once)
    if deployment.is_local and "gpu" not in workflow.global_resources and visible_gpus():
        workflow.register_resource("gpu", len(visible_gpus()))
    if deployment.uses_pods:
        if deployment.uses_apptainer:
            raise CrosstrainError("a pod is a container already: leave Apptainer out on Kubernetes")
        volumes = use_pod_executor()
        if not workflow.output_settings.dryrun:
            _refuse_unshared([*_paths_read(plan), *_paths_written(plan)], volumes)
            pods = (
                planned for planned in plan.pending() if not _stays_on_host(planned, deployment)
            )
            _refuse_unpinned({_image(planned.environment) for planned in pods})
    elif deployment.uses_apptainer:
        apptainer.configure(_paths_read(plan), _paths_written(plan), with_gpu=bool(visible_gpus()))


def _refuse_unshared(paths: Iterable[Path], volumes: list[Path]) -> None:
    for path in filter(Path.exists, paths):
        for place in (Path(os.path.normpath(path.absolute())), path.resolve()):
            if not any(place.is_relative_to(volume) for volume in volumes):
                raise CrosstrainError(
                    f"{place}: the pods cannot see this, since it is on no shared volume "
                    f"({', '.join(map(str, volumes)) or 'none is named'}). The working directory, "
                    "$CROSSTRAIN_CACHE, the data and crosstrain itself must be on one of "
                    "--kubernetes-persistent-volumes CLAIM:PATH, mounted here at the same path."
                )


def _refuse_unpinned(images: Iterable[Image]) -> None:
    if not registry():
        raise CrosstrainError(
            "Kubernetes pulls its images from a registry: set CROSSTRAIN_REGISTRY, and run "
            "`crosstrain images --push`"
        )
    if missing := sorted(image.tag for image in images if not image.pushed_digest):
        raise CrosstrainError(
            f"{PINS} has no digest for {', '.join(missing)}. Run `crosstrain images --push` "
            "(with --lock for a lock of your own), and keep the file that it writes here."
        )


def container_of(planned: PlannedJob, deployment: Deployment) -> str | None:
    """None only for the jobs that make the others' software, or start workers elsewhere."""
    if isinstance(planned.spec.job, EnvironmentJob) or uses_interpreter(planned.spec.job):
        return None
    image = _image(planned.environment)
    if not deployment.uses_apptainer:
        return f"docker://{image.reference}" if deployment.uses_pods else f"docker://{image.tag}"
    if not deployment.leads:
        for each in (planned.environment, *filter(None, planned.member_environments)):
            _image(each).make_sif()
    return None if _launches_workers(planned) else str(_link_to(image.sif))


def command_of(planned: PlannedJob, deployment: Deployment, threads: int) -> list[str]:
    job = planned.spec.job
    if isinstance(job, EnvironmentJob) and deployment.uses_apptainer:
        lock = [] if job.lock == lock_file(job.name) else [f"--lock={job.lock}"]
        return [*OWN_COMMAND, "images", "--sif", job.name, *lock]
    if _stays_on_host(planned, deployment):
        return host_command(planned)
    variables = dict.fromkeys(THREAD_VARIABLES, str(threads)) | {
        # Snakemake makes the working directory the home, which the frameworks would litter.
        "HOME": str(cache_root() / "home"),
        "CROSSTRAIN_CACHE": str(cache_root()),
        COMMIT_VARIABLE: working_commit() or "",
    }
    if deployment.uses_pods:
        variables[IMAGE_VARIABLE] = _image(planned.environment).pushed_digest or ""
        if not gpus_of(planned, deployment):
            # The CUDA base lets a pod see its node's GPUs, even those given to other pods.
            variables["CUDA_VISIBLE_DEVICES"] = ""
    settings = [f"{name}={value}" for name, value in variables.items()]
    if isinstance(job, SharedJob) and not deployment.uses_pods:
        containers = {
            position: (
                [*apptainer.entering(_image(each).sif), "env", *settings],
                each.command_in_image,
            )
            for position, each in enumerate(planned.member_environments)
            if each
        }
        return ["env", f"{CONTAINERS_VARIABLE}={json.dumps(containers)}", *host_command(planned)]
    inside = ["env", *settings, *planned.environment.command_in_image]
    if deployment.uses_pods or not _launches_workers(planned):
        return [*inside, "stage", str(planned.job_file)]
    # srun and spark-submit are the host's, so only the agents go into containers.
    agent = shlex.join([*apptainer.entering(_image(planned.environment).sif), *inside])
    return ["env", f"{COMMAND_VARIABLE}={agent}", *host_command(planned)]


def host_command(planned: PlannedJob) -> list[str]:
    # A download imports TFDS or timm itself. The frameworks are imported by a job's workers.
    needs_its_own = (
        isinstance(planned.spec.job, DownloadJob) and planned.environment.name != "workflow"
    )
    start = planned.environment.command if needs_its_own else OWN_COMMAND
    return [*start, "stage", str(planned.job_file)]


def _launches_workers(planned: PlannedJob) -> bool:
    job = planned.spec.job
    return isinstance(job, SharedJob) or (
        isinstance(job, WorkerJob) and launcher_of(job) != "local"
    )


def _stays_on_host(planned: PlannedJob, deployment: Deployment) -> bool:
    job = planned.spec.job
    if deployment.uses_pods:
        return isinstance(job, EnvironmentJob | DownloadJob)
    return isinstance(job, EnvironmentJob) or uses_interpreter(job) or not deployment.uses_apptainer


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


def _paths_written(plan: Plan) -> list[Path]:
    """Each may be a link to another disk."""
    (cache_root() / "home").mkdir(parents=True, exist_ok=True)
    return [Path.cwd(), cache_root(), plan.results.folder.parent, plan.results.folder]


def _paths_read(plan: Plan) -> Iterator[Path]:
    yield from (PACKAGE, lock_file("job").parent)
    yield from (framework.lock for framework in plan.study.frameworks if framework.lock)
    for dataset in {config.dataset: None for config in plan.loaded.configs}:
        if dataset.manual_dir:
            yield dataset.manual_dir
        for path in dataset.local_files:
            is_beside = dataset.source in TABLES and path != dataset.root
            folders = (path.parent if is_beside else path, *path.parents)
            # A path may be a glob, or lead into an archive.
            yield from _with_linked(next(filter(Path.exists, folders)))
    for config in plan.loaded.configs:
        yield from (file for _, file in starting_files(config))
        for layer in imported_layers(config.model).values():
            yield from filter(None, [layer.lock, *(file.parent for file in layer.files)])


def _with_linked(source: Path, depth: int = 2) -> Iterator[Path]:
    """A dataset's splits and classes are often links to folders that are kept elsewhere."""
    yield source
    if depth and source.is_dir():
        for entry in os.scandir(source):
            if entry.is_dir():
                found = _with_linked(Path(entry.path), depth - 1)
                yield from (path for path in found if path.is_symlink())
