"""What Kubernetes says of a Job and its pod, in its own words, and what a pod tolerates."""

from collections.abc import Iterator
from typing import Any

# A pod in one of these states waits for ever.
_STUCK = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")


def tolerating_any_value(job: Any) -> Any:
    """The official plugin tolerates a GPU node's taint only with GKE's value, `present`."""
    for toleration in job.spec.template.spec.tolerations or ():
        toleration.operator, toleration.value = "Exists", None
    return job


def state_of(pod: Any) -> Any:
    """Return the state of the job's own container, since a cluster may add others to the pod."""
    statuses = (pod.status.container_statuses or ()) if pod else ()
    return next((each.state for each in statuses if each.name == "snakemake"), None)


def has_succeeded(job: Any, pod: Any) -> bool:
    ended = getattr(state_of(pod), "terminated", None)
    return bool(job.status.succeeded or (ended and ended.exit_code == 0))


def has_failed(job: Any, pod: Any) -> bool:
    state = state_of(pod)
    is_stuck = state and state.waiting and state.waiting.reason in _STUCK
    has_ended = (state and state.terminated) or (pod and pod.status.phase == "Failed")
    return bool(job.status.failed or has_ended or is_stuck)


def reasons(job: Any, pod: Any) -> Iterator[str]:
    state = state_of(pod)
    sources = [pod and pod.status, state and state.terminated, state and state.waiting]
    if pod:
        sources += [each for each in pod.status.conditions or () if each.type == "DisruptionTarget"]
    else:
        sources += job.status.conditions or ()
    for each in filter(None, sources):
        # "Error" says only that the command failed, and the job explains that itself.
        if each.message or each.reason not in (None, "Error"):
            yield ": ".join(filter(None, (each.reason, each.message)))


def why_unscheduled(pod: Any) -> str | None:
    conditions = (pod.status.conditions or ()) if pod else ()
    return next((each.message for each in conditions if each.reason == "Unschedulable"), None)
