import os
import subprocess
import sys

import pytest
from support import crosstrain

BUILD = """
from crosstrain.runtime.environments import Environment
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
