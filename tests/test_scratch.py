import subprocess
import sys

from crosstrain.scratch import remove_abandoned, scratch_folder

OWNER = """
import sys, pathlib
from crosstrain.scratch import scratch_folder
with scratch_folder(pathlib.Path.cwd()) as folder:
    print(folder.name, flush=True)
    sys.stdin.read()
"""


def test_a_killed_owners_folder_goes_and_no_other(tmp_path):
    (users := tmp_path / "crosstrain-notes").mkdir()
    (users / "owner").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=tmp_path, **pipes) as owner:
        theirs = tmp_path / owner.stdout.readline().strip()
        with scratch_folder(tmp_path) as ours:
            assert set(tmp_path.iterdir()) == {users, theirs, ours}
            owner.kill()
            owner.wait()
            remove_abandoned(tmp_path)
            assert set(tmp_path.iterdir()) == {users, ours}
    assert list(tmp_path.iterdir()) == [users]
