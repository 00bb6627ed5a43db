"""SIGKILL to the main process alone, which can then tell its jobs nothing."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness.clusters import running
from harness.group_lab import has_ended, wait_until
from harness.support import TOOLS, crosstrain, tiny_study, write_npz, write_study


@pytest.mark.slow
def test_its_jobs_save_and_end_and_no_temporary_folder_stays(tmp_path):
    write_npz(tmp_path / "data.npz")
    write_study(tmp_path, tiny_study(epochs=1_000_000))
    command = [TOOLS / "crosstrain", "run", "study.yaml", "--cores", "1"]
    # Not in tmp_path, which is too long for a socket's name.
    with tempfile.TemporaryDirectory() as temporary:
        variables = os.environ | {"TMPDIR": temporary}
        with running(command, tmp_path / "log", cwd=tmp_path, env=variables) as main:
            wait_until(lambda: main.poll() is not None or list(tmp_path.glob("results/**/step-*")))
            assert main.poll() is None, (tmp_path / "log").read_text()
            started = psutil.Process(main.pid).children(recursive=True)
            assert list(Path(temporary).glob("crosstrain-*"))
            main.kill()
            try:
                wait_until(lambda: all(map(has_ended, started)), 25)
            finally:
                for process in started:
                    with suppress(psutil.Error):
                        process.kill()
        (log,) = tmp_path.glob("results/tiny/logs/**/train.log")
        assert "with a checkpoint saved at step" in log.read_text()
        assert list(Path(temporary).iterdir()) == []
        crosstrain(*command[1:], "--until", "check", cwd=tmp_path, env=variables)
    assert list(tmp_path.glob(".crosstrain/crosstrain-*")) == []
