"""A Snakemake executor that runs each rule's command in the rule's image, on a shared volume.

The official Kubernetes plugin builds, submits and watches the jobs. Left alone, it gives them all
one image, copies their files through a storage service and installs packages in each pod.
"""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from snakemake_interface_executor_plugins.settings import CommonSettings

# Snakemake imports every plugin when it starts, also where the `kubernetes` extra is missing.
if find_spec("snakemake_executor_plugin_kubernetes"):
    from snakemake_executor_plugin_kubernetes import Executor as Base
    from snakemake_executor_plugin_kubernetes import ExecutorSettings  # noqa: F401
else:
    from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor as Base

common_settings = CommonSettings(
    non_local_exec=True, implies_no_shared_fs=False, job_deploy_sources=False
)


class Executor(Base):  # type: ignore[misc]
    def run_job(self, job: Any) -> None:
        self.container_image = job.container_img_url.removeprefix("docker://")
        super().run_job(job)

    def format_job_exec(self, job: Any) -> str:
        # With exec, an eviction's SIGTERM reaches the job, which saves a checkpoint.
        return f"cd {shlex.quote(str(Path.cwd()))} && exec {job.shellcmd}"
