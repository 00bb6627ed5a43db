from types import SimpleNamespace
from unittest import mock

from snakemake_executor_plugin_crosstrain_kubernetes import Executor


def test_a_pod_with_a_gpu_tolerates_the_taint_whatever_its_value():
    executor, submitted = Executor.__new__(Executor), []
    for name in ("logger", "workflow", "lock", "report_job_submission"):
        setattr(executor, name, mock.MagicMock())
    vars(executor).update(
        namespace="team", run_namespace="run", k8s_cpu_scalar=1, k8s_service_account_name=None
    )
    vars(executor).update(persistent_volumes=[], secret_envvars={}, privileged=False)
    executor.batchapi = SimpleNamespace(create_namespaced_job=lambda _, job: submitted.append(job))
    for resources in ({"gpu": 1, "gpu_manufacturer": "nvidia"}, {}):
        job = mock.Mock(resources=resources, container_img_url="image", is_containerized=False)
        executor.run_job(job)

    (toleration,), none = (job.spec.template.spec.tolerations for job in submitted)
    assert (toleration.key, toleration.operator, toleration.value) == (
        "nvidia.com/gpu",
        "Exists",
        None,
    )
    assert none is None
