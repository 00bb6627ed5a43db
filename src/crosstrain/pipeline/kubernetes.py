"""Fit the official Kubernetes plugin to a shared volume and to one image for each rule.

Left alone, it gives all jobs one image, copies their declared files through a storage service and
installs packages in each pod. It still builds, submits and watches the jobs.
"""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from crosstrain.environments.images import PINS, Image, registry
from crosstrain.errors import CrosstrainError
from crosstrain.pipeline.site import Site, snakemake_arguments


def prepare(images: Iterable[Image], paths: Iterable[Path], site: Site) -> None:
    from snakemake.cli import ExecutorPluginRegistry

    if site.uses_apptainer:
        raise CrosstrainError("a pod is a container already: leave Apptainer out on Kubernetes")
    plugin = ExecutorPluginRegistry().get_plugin("kubernetes")
    if not (arguments := snakemake_arguments()).dryrun:
        volumes = plugin.get_settings(arguments).persistent_volumes
        _refuse_unshared(paths, [volume.path for volume in volumes])
        _refuse_unpinned(images)
    plugin.common_settings.implies_no_shared_fs = False
    plugin.executor = _in_own_images(plugin.executor)


def _in_own_images(official: Any) -> type:
    class Executor(official):  # type: ignore[misc]
        def run_job(self, job: Any) -> None:
            self.container_image = job.container_img_url.removeprefix("docker://")
            super().run_job(job)

        def format_job_exec(self, job: Any) -> str:
            # With exec, an eviction's SIGTERM reaches the job, which saves a checkpoint.
            return f"cd {shlex.quote(str(Path.cwd()))} && exec {job.shellcmd}"

    return Executor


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
