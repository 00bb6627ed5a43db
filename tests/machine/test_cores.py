import os
import subprocess
import sys

import pytest

from crosstrain.machine.cores import claims_are_shared

# Under a name of its own, so that no job of another test has a say.
CLAIM = """
import sys
from crosstrain.machine import cores
claim = cores._claim
cores._claim = lambda name: claim(sys.argv[1] + name)
print(cores.claim_cores(1), flush=True)
sys.stdin.read()
"""


def start(name, *prefix, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*prefix, sys.executable, "-c", CLAIM, name]
    return subprocess.Popen(command, env=os.environ | variables, **pipes)


@pytest.mark.skipif(not claims_are_shared(), reason="no core is claimed in a container")
def test_two_jobs_with_their_own_temporary_folders_do_not_take_one_core(tmp_path):
    name = str(os.getpid())
    with start(name) as first:
        taken = first.stdout.readline()
        with start(name, TMPDIR=str(tmp_path)) as second:
            assert taken != "[]\n"
            assert second.stdout.readline() != taken
    with start(name) as third:
        assert third.stdout.readline() == taken


def test_a_job_in_a_container_is_not_pinned():
    apart = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--net"]
    if subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs namespaces, which `unshare` cannot make here")
    with start("pod", *apart) as job:
        assert job.stdout.readline() == "[]\n"
