import os
import signal
import subprocess
import sys
import time

import pytest
from harness.support import TOOLS, crosstrain, tiny_study, write_npz, write_study

from crosstrain.environments.virtual import Environment
from crosstrain.models.pretrained import HUB_WEIGHTS
from crosstrain.study.schema import Framework

BUILD = """
from crosstrain.environments.virtual import Environment
environment = Environment.bundled("paddle")
environment.python.parent.mkdir(parents=True)
environment.python.touch()
(environment.folder / "complete").touch()
environment.build()
print(environment.folder, flush=True)
input()
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_environment_is_left_for_as_long_as_its_user_lives(tmp_path, cache):
    (cache / "envs/unused").mkdir(parents=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", BUILD], **pipes) as user:
        folder = user.stdout.readline().strip()
        said = crosstrain("clean", "--cache", cwd=tmp_path).stdout
        user.kill()
    assert f"{folder}  left: in use" in said
    assert (cache / folder / "complete").exists()
    assert not (cache / "envs/unused").exists()
    crosstrain("clean", "--cache", cwd=tmp_path)
    assert list(cache.iterdir()) == []


def test_a_running_study_keeps_what_its_later_jobs_need(tmp_path, cache, monkeypatch):
    folder = tmp_path / "elsewhere"
    write_study(folder, tiny_study(layers=[{"resnet18": {"pretrained": True}}]))
    write_npz(folder / "data.npz")
    weights = HUB_WEIGHTS["resnet18"].path
    environment = Environment.of(Framework(name="paddle", backend="paddle"))
    for file in (weights, environment.python, environment.folder / "complete"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    (cache / "downloads/unused").mkdir(parents=True)
    # The first job waits in its shell, so that no job is using the cache.
    (tmp_path / "wait.sh").write_text(f"touch {tmp_path}/started; sleep 600")
    monkeypatch.setenv("BASH_ENV", str(tmp_path / "wait.sh"))
    command = [TOOLS / "crosstrain", "run", "study.yaml", "--set", "execution.device=cpu"]
    with subprocess.Popen(command, cwd=folder, start_new_session=True) as study:
        try:
            while not (tmp_path / "started").exists():
                assert study.poll() is None
                time.sleep(0.1)
            crosstrain("clean", "--cache", cwd=tmp_path)
        finally:
            os.killpg(study.pid, signal.SIGKILL)
    assert weights.exists()
    assert environment.is_built
    assert not (cache / "downloads").exists()
