"""A Snakemake executor that runs each rule's command in the rule's image, on a shared volume.

The official Kubernetes plugin builds and submits the jobs. Left alone, it gives them all one image,
copies their files through a storage service, and ends the workflow at the first pod that fails.
"""

import json
import shlex
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.settings import CommonSettings

from snakemake_executor_plugin_crosstrain_kubernetes import pods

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
    @property
    def batchapi(self) -> Any:
        return self._batchapi

    @batchapi.setter
    def batchapi(self, api: Any) -> None:
        """Amend each Job here, since the official plugin builds and submits it in one method."""
        create = api.create_namespaced_job
        api.create_namespaced_job = lambda space, job: create(space, pods.tolerating_any_value(job))
        self._batchapi = api

    def run_job(self, job: Any) -> None:
        self.container_image = job.container_img_url.removeprefix("docker://")
        try:
            super().run_job(job)
        except WorkflowError as error:
            message = f"Kubernetes refused the job: {_answer(error)['message']}"
            self.report_job_error(SubmittedJobInfo(job), msg=message)

    def format_job_exec(self, job: Any) -> str:
        # With exec, an eviction's SIGTERM reaches the job, which saves a checkpoint.
        return f"cd {shlex.quote(str(Path.cwd()))} && exec {job.shellcmd}"

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        for submitted in active_jobs:
            async with self.status_rate_limiter:
                if self._is_active(submitted):
                    yield submitted

    def _is_active(self, submitted: Any) -> bool:
        name, ask = submitted.external_jobid, self._kubernetes_retry
        try:
            job = ask(lambda: self.batchapi.read_namespaced_job_status(name, self.namespace))
            own = f"job-name={name}"
            found = ask(
                lambda: self.kubeapi.list_namespaced_pod(self.namespace, label_selector=own)
            )
        except WorkflowError as error:
            answer = _answer(error)
            if answer["code"] not in (403, 404):
                self._warn(submitted, answer["message"])
                return True
            self.report_job_error(submitted, msg=f"Kubernetes says: {answer['message']}")
            return False
        pod = next(iter(found.items), None)
        if pods.has_succeeded(job, pod):
            self.report_job_success(submitted)
        elif pods.has_failed(job, pod):
            said = "; ".join(pods.reasons(job, pod))
            message, logs = said and f"Kubernetes says: {said}", self._save_log(pod) if pod else []
            self.report_job_error(submitted, msg=message, aux_logs=logs)
        else:
            self._warn(submitted, pods.why_unscheduled(pod))
            return True
        if not self.workflow.executor_settings.omit_job_cleanup:
            ask(partial(self.safe_delete_job, name))
        return False

    def _warn(self, submitted: Any, text: str | None) -> None:
        if text and submitted.aux.get("warning") != text:
            submitted.aux["warning"] = text
            self.logger.warning(f"{submitted.external_jobid} waits. Kubernetes says: {text}")

    def _save_log(self, pod: Any) -> list[str]:
        file, read = (
            self.log_path / f"{pod.metadata.name}.log",
            self.kubeapi.read_namespaced_pod_log,
        )
        # A pod that was evicted, or never started, has none.
        with suppress(WorkflowError):
            ask = partial(read, pod.metadata.name, self.namespace, container="snakemake")
            file.write_text(self._kubernetes_retry(ask), encoding="utf-8")
            return [str(file)]
        return []


def _answer(error: Exception) -> dict[str, Any]:
    """Find the API server's `Status` under the plugin's error, which shows all its headers."""
    with suppress(AttributeError, TypeError, ValueError):
        return dict(json.loads(error.__context__.body))  # type: ignore[union-attr]
    return {"code": None, "message": str(error)}
