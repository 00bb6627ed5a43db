"""Set up where jobs will run, and stop before any starts if one of them could not."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from crosstrain.bundle import PACKAGE, lock_file
from crosstrain.environments import apptainer
from crosstrain.environments.images import PINS, Image, registry
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import cache_root
from crosstrain.launch import slurm
from crosstrain.launch.job import WorkerJob
from crosstrain.launch.ranks import launcher_of
from crosstrain.launch.specs import refuse_unsupported
from crosstrain.machine.gpus import choose_device, refuse_unsuited_gpus, visible_gpus
from crosstrain.models.model import imported_layers
from crosstrain.pipeline.commands import image_of, stays_on_host
from crosstrain.pipeline.engine.arguments import use_pod_executor
from crosstrain.pipeline.engine.workflow import Engine
from crosstrain.pipeline.plan import Plan
from crosstrain.pipeline.planned import PlannedJob, uses_interpreter
from crosstrain.pipeline.resources import asked_by
from crosstrain.study.datasets import TABLES
from crosstrain.training.specs import starting_files


def prepare_deployment(plan: Plan, engine: Engine) -> list[Path]:
    """Set up the executor while the Snakefile is parsed. Return the volumes that pods mount."""
    deployment = plan.deployment
    with naming(plan.loaded.file):
        for config in plan.loaded.configs:
            asked_by(config)
    image_of(Environment.bundled("workflow")).tag  # noqa: B018 (refuses a bad setting at once)
    if deployment.is_local and visible_gpus():
        engine.offer("gpu", len(visible_gpus()))
    if deployment.uses_apptainer:
        if deployment.uses_pods:
            raise CrosstrainError("a pod is a container already: leave Apptainer out on Kubernetes")
        apptainer.configure(_paths_read(plan), _paths_written(plan), with_gpu=bool(visible_gpus()))
    return use_pod_executor() if deployment.uses_pods else []


def refuse_what_pods_lack(plan: Plan, jobs: Iterable[PlannedJob], volumes: list[Path]) -> None:
    _refuse_unshared([*_paths_read(plan), *_paths_written(plan)], volumes)
    pods = (planned for planned in jobs if not stays_on_host(planned.spec.job, plan.deployment))
    _refuse_unpinned({image_of(planned.environment) for planned in pods})


def refuse_what_cannot_run(plan: Plan, jobs: Iterable[PlannedJob], *, starts_jobs: bool) -> None:
    deployment = plan.deployment
    with naming(plan.loaded.file):
        for planned in jobs:
            members = planned.spec.job.worker_jobs
            if deployment.uses_pods and any(map(uses_interpreter, members or [planned.spec.job])):
                raise CrosstrainError(
                    f"{'frameworks' if members else 'datasets'}: a pod runs crosstrain's own "
                    "image, which has no interpreter of yours; on Kubernetes, give a `lock` in "
                    "place of `python`"
                )
            for job in members:
                # Here it comes before the download of the GPU's environment.
                if deployment.is_local and deployment.asks_for_gpu(job.config):
                    refuse_unsuited_gpus(job.config, job.framework)
            if isinstance(own := planned.spec.job, WorkerJob):
                experiment = own.config.experiment
                if starts_jobs and launcher_of(own) == "slurm" and deployment.executor != "slurm":
                    slurm.require_allocation(own.config)
                is_here = deployment.is_local and experiment.distribute.launcher == "local"
                is_known = is_here or experiment.execution.device == "cpu"
                device = choose_device(own.config) if is_known else None
                refuse_unsupported(own.config, own.framework, device)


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


def _paths_written(plan: Plan) -> list[Path]:
    """List the folders that jobs write to, any of which may be a link to another disk."""
    (cache_root() / "home").mkdir(parents=True, exist_ok=True)
    return [Path.cwd(), cache_root(), plan.results.folder.parent, plan.results.folder]


def _paths_read(plan: Plan) -> Iterator[Path]:
    yield from (PACKAGE, lock_file("job").parent)
    yield from (framework.lock for framework in plan.study.frameworks if framework.lock)
    for dataset in {repr(each.dataset): each.dataset for each in plan.loaded.configs}.values():
        if dataset.manual_dir:
            yield dataset.manual_dir
        yield from filter(None, [dataset.lock])
        for path in _paths_among(dataset.args):
            yield from _with_linked(path)
        for path in dataset.local_files:
            is_beside = dataset.call or (dataset.source in TABLES and path != dataset.root)
            folders = (path.parent if is_beside else path, *path.parents)
            # A path may be a glob, or lead into an archive.
            found = next(filter(Path.exists, folders))
            yield from [found] if dataset.call else _with_linked(found)
    for config in plan.loaded.configs:
        yield from (file for _, file in starting_files(config))
        yield from (file.parent for _, file in config.code_files)
        yield from filter(None, (layer.lock for layer in imported_layers(config.model).values()))


def _paths_among(arguments: object) -> Iterator[Path]:
    """List the files and folders that a call's arguments name, or the folders of their globs."""
    if isinstance(arguments, dict | list):
        for each in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _paths_among(each)
    elif isinstance(arguments, str):
        path = re.sub(r"(?s)[^/]*[*?\0].*", "", arguments)
        # A separator among the arguments must not stand for the root, or for the folder above.
        if path.strip("./") and os.access(path, os.F_OK):
            yield Path(path)


def _with_linked(source: Path, depth: int = 2) -> Iterator[Path]:
    """A dataset's splits and classes are often links to folders that are kept elsewhere."""
    yield source
    if depth and source.is_dir():
        for entry in os.scandir(source):
            if entry.is_dir():
                found = _with_linked(Path(entry.path), depth - 1)
                yield from (path for path in found if path.is_symlink())
