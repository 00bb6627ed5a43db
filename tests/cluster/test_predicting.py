"""`crosstrain predict`, spread over a real Slurm's nodes and a real Spark's executors."""

import numpy as np
import pytest
from harness.support import TOOLS, run
from harness.trained_run import CLASSES, RUN, command, probabilities_in, train

pytestmark = pytest.mark.cluster

PREDICT = ("predict", RUN, "photos/test", "--top", "3", "--csv")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("trained"))
    return folder


def assert_as_on_one_worker(study, text):
    found = probabilities_in(text, CLASSES)
    expected = probabilities_in(command(*PREDICT, cwd=study).stdout, CLASSES)
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), list(expected.values()), atol=1e-5)


def test_on_two_slurm_nodes(study, slurm):
    spread = [TOOLS / "crosstrain", *PREDICT, "--workers", "2", "--launcher", "slurm"]
    assert_as_on_one_worker(study, run(slurm.on_head(*spread, cwd=study), cwd=study).stdout)
    assert [job["NodeList"] for job in slurm.jobs()] == ["node[1-2]"]


def test_on_two_spark_executors(study):
    spark = ("--launcher", "spark", "--spark-master", "local-cluster[2,1,1024]")
    assert_as_on_one_worker(study, command(*PREDICT, "--workers", "2", *spark, cwd=study).stdout)
