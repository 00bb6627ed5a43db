import subprocess
import sys

from crosstrain.machine.usage import own_seconds

SPIN = "import time\nwhile time.process_time() < 0.5: pass\nprint(flush=True)\ninput()"


def test_a_childs_processor_time_is_the_runs_own_while_it_lives_and_after():
    before = own_seconds()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SPIN], **pipes) as child:
        child.stdout.readline()
        assert own_seconds() - before > 0.45
        child.communicate(b"\n")
    assert own_seconds() - before > 0.45
