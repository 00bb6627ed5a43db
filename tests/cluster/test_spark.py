"""A real Spark, whose two executors are processes of their own on loopback."""

import json
import re

import pytest
from harness.group_lab import JobLab, has_ended, wait_until
from harness.lab import assert_same_training, trace_config
from harness.support import REPOSITORY, run, tiny_study, write_npz
from safetensors.numpy import load_file

from crosstrain.bundle import BACKENDS

pytestmark = pytest.mark.cluster

TRACE = REPOSITORY / "tests" / "reference" / "depthwise-cosine-smoothing"
ON_SPARK = {"workers": 2, "launcher": "spark", "spark": {"master": "local-cluster[2,1,1024]"}}
# Executors and agents have "worker" in their commands too.
WORKER_SPEC = re.compile(r"worker-\d\.json")


@pytest.mark.parametrize("framework", BACKENDS)
def test_two_executors_match_the_reference_trace(tmp_path, framework):
    lab = JobLab(tmp_path)
    outcome = lab.train(trace_config(lab, TRACE, distribute=ON_SPARK), framework)
    run(lab.command(), cwd=tmp_path)
    expected = json.loads((TRACE / "expected.json").read_text())
    assert_same_training(outcome, expected["step_losses"], load_file(TRACE / "final.safetensors"))
    assert outcome.record.placement.workers == 2
    assert not list(tmp_path.glob(".crosstrain/rendezvous/*"))


def test_a_worker_that_dies_on_its_executor_fails_the_job_and_leaves_nothing(tmp_path):
    lab = JobLab(tmp_path)
    write_npz(tmp_path / "data.npz")
    outcome = lab.train(lab.config(tiny_study(epochs=100_000, distribute=ON_SPARK)), "paddle")
    with lab.started() as job:
        wait_until(lambda: job.poll() is not None or list(outcome.checkpoints.glob("step-*")), 900)
        assert job.poll() is None, job.communicate()[0]
        started = job.children(recursive=True)
        workers = [each for each in started if WORKER_SPEC.search(" ".join(each.cmdline()))]
        executors = {next(p for p in each.parents() if p.name() == "java") for each in workers}
        assert len(executors) == 2
        next(each for each in workers if "--rank=1" in each.cmdline()).kill()
        assert "error: worker 1 was ended by SIGKILL" in job.communicate(timeout=120)[0]
        wait_until(lambda: all(map(has_ended, started)), 30)
